//! Which turn waits for which, for how long, and what they share, in each format that has sessions.

use serde_json::{Value, json};

use super::DataFile;
use super::tests::read;

/// Each session's turns, as `WAITS+PAUSE_MS SHARED/PROMPT`.
fn sessions(file: &DataFile) -> Vec<String> {
    let describe = |row: &super::Row| {
        let mut turns = Vec::new();
        for (position, request) in row.requests().iter().enumerate() {
            let link = row.links().get(position).cloned().unwrap_or_default();
            let mut words = format!("{:?}+{:.0}", link.waits_for, link.pause.as_secs_f64() * 1e3);
            if let Some(prompt) = request.sizes().and_then(|sizes| sizes.branch()) {
                words += &format!(" {}/{}", file.tree.shared_tokens(prompt), prompt.tokens);
            }
            turns.push(words);
        }
        turns.join("; ")
    };
    file.rows.iter().map(describe).collect()
}

fn of_lines(lines: &[Value]) -> Vec<String> {
    let text: String = lines.iter().map(|line| format!("{line}\n")).collect();
    sessions(&read("a.jsonl", text, false).unwrap())
}

/// It takes two seconds, and has five tokens after its blocks of ten.
fn request(t: f64, hashes: &[u32]) -> Value {
    json!({"t": t, "type": "n", "in": 10 * hashes.len() + 5, "out": 3, "hash_ids": hashes, "api_time": 2})
}

fn subagent(t: f64, status: &str, requests: &[Value]) -> Value {
    json!({"t": t, "type": "subagent", "status": status, "requests": requests})
}

fn weka(requests: &[Value]) -> Value {
    json!({"block_size": 10, "hash_id_scope": "local", "requests": requests})
}

#[test]
fn a_parent_waits_for_its_subagents_and_their_time_is_no_pause_of_its_own() {
    let mut resumed = request(20.0, &[1, 2, 3]);
    resumed["think_time"] = 18.into();
    for offset in [0.0, 10.0] {
        let inner = [request(offset, &[7, 8]), request(offset + 3.0, &[7, 8, 9])];
        let trace = weka(&[
            request(0.0, &[1, 2]),
            subagent(10.0, "completed", &inner),
            subagent(11.0, "async_launched", &[request(offset * 1.1, &[7, 5])]),
            resumed.clone(),
        ]);
        let expected =
            "[]+0 0/25; [0]+8000 0/25; [1]+1000 20/35; [0]+9000 10/25; [0, 2]+5000 20/35";
        assert_eq!(of_lines(&[trace]), [expected]);
    }
}

#[test]
fn where_one_clock_shows_that_work_ran_side_by_side_it_does_again() {
    let marked = weka(&[
        request(0.0, &[1]),
        subagent(
            3.0,
            "completed",
            &[request(3.0, &[7]), request(9.0, &[7, 8])],
        ),
        request(4.0, &[1, 2]),
        request(12.0, &[1, 2, 3]),
    ]);
    let unmarked = weka(&[
        request(0.0, &[1]),
        request(5.0, &[1, 2]),
        request(5.5, &[7]),
        request(9.0, &[1, 2, 3]),
    ]);
    assert_eq!(
        of_lines(&[marked, unmarked]),
        [
            "[]+0 0/15; [0]+1000 0/15; [1]+4000 10/25; [0]+2000 10/25; [3, 2]+1000 20/35",
            "[]+0 0/15; [0]+3000 10/25; [0]+3500 0/15; [1, 2]+1500 20/35",
        ]
    );
}

#[test]
fn hashes_may_be_strings_and_only_global_ones_are_shared_between_sessions() {
    let local = weka(&[request(0.0, &[1, 2])]);
    let mut global = local.clone();
    global["hash_id_scope"] = "global".into();
    global["requests"][0]["hash_ids"] = json!(["a1", "b2"]);
    assert_eq!(
        of_lines(&[local.clone(), local, global.clone(), global]),
        ["[]+0 0/25", "[]+0 0/25", "[]+0 0/25", "[]+0 20/25"]
    );

    let row = |hashes| json!({"input_length": 20, "output_length": 1, "block_size": 10, "hash_ids": hashes});
    assert_eq!(
        of_lines(&[row(["a", "b"]), row(["a", "c"])]),
        ["[]+0 0/20", "[]+0 10/20"]
    );
}

#[test]
fn a_session_reads_the_same_indented_on_one_line_or_in_a_folder() {
    let trace = weka(&[request(0.0, &[1]), request(5.0, &[1, 2])]);
    let on_one_line = read("a.json", trace.to_string(), false).unwrap();
    let indented = read("a.json", format!("{trace:#}"), false).unwrap();
    assert_eq!(sessions(&indented), ["[]+0 0/15; [0]+3000 10/25"]);
    assert_eq!(indented.digest, on_one_line.digest);

    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("b.json"), trace.to_string()).unwrap();
    std::fs::write(
        folder.path().join("a.json"),
        weka(&[request(0.0, &[1])]).to_string(),
    )
    .unwrap();
    std::fs::write(folder.path().join("README.md"), "Traces").unwrap();
    let both = DataFile::read(folder.path(), &Default::default()).unwrap();
    assert_eq!(sessions(&both), ["[]+0 0/15", "[]+0 0/15; [0]+3000 10/25"]);
}

#[test]
fn tracelabs_table_and_its_rounds_give_the_same_session() {
    let expected = ["[]+0 0/100; [0]+300 100/150; [1]+2000 40/60"];
    for table in [
        "session_id,round_idx,prefix_len,input_len,output_len,tool_wait_after_ms\na,0,0,100,9,300\na,1,109,41,9,2000\na,2,40,20,9,0",
        "ID;input_len;output_len;arrival_time;round_idx;tool_wait_after_ms;prefix_len\n7;20;9;5;2;0;40\n7;100;9;5;0;300,0;0\n7;41,00;9;5;1;2000;109",
    ] {
        assert_eq!(sessions(&read("a.csv", table, true).unwrap()), expected);
    }

    let round = |total: u32, prefix: u32, sent: f64, ended: f64| {
        let event = |kind, second: f64| json!({"event_type": kind, "timestamp": format!("2026-06-01T05:40:{second:06.3}Z")});
        let events = [
            event("tool_result", 0.0),
            event("tool_result", sent),
            event("text", ended),
            event("usage_report", 59.0),
        ];
        json!({"session_id": "a", "input_tokens_total": total, "prefix_tokens": prefix, "output_tokens": 9, "timing_events": events})
    };
    assert_eq!(
        of_lines(&[
            round(100, 80, 1.0, 2.0),
            round(150, 109, 2.3, 5.0),
            round(60, 40, 7.0, 8.0)
        ]),
        expected
    );
}

#[test]
fn a_time_whose_separator_is_unclear_is_never_guessed() {
    let table = |arrival: &str, wait: &str| {
        let header = "session_id;arrival_time;prefix_len;input_len;output_len;tool_wait_after_ms";
        format!("{header}\na;0;0;100;9;0\nb;{arrival};0;100;9;{wait}\nc;5;0;100;9;0")
    };
    let span = |arrival| read("a.csv", table(arrival, "0"), false).unwrap().span;
    assert_eq!(span("2500"), Some(std::time::Duration::from_millis(2500)));

    for unclear in ["2,500", "2.500"] {
        assert_eq!(span(unclear), None);
        for (text, replay) in [(table(unclear, "0"), true), (table("1", unclear), false)] {
            let error = read("a.csv", text, replay).err().unwrap();
            assert!(error.contains(":3: the time"), "{error}");
            assert!(error.contains("thousands separator"), "{error}");
        }
    }
}

/// It takes a second. The messages are the user's and the model's by turns.
fn captured(second: u32, session: Option<&str>, messages: &[&str]) -> Value {
    let roles = ["user", "assistant"].into_iter().cycle();
    let messages: Value = roles
        .zip(messages)
        .map(|(role, text)| json!({"role": role, "content": text}))
        .collect();
    let body = json!({"system": "Be brief. ".repeat(50), "messages": messages});
    let at = format!("2026-01-01T12:00:{second:02}Z");
    json!({"format": 1, "at": at, "duration_ms": 1000, "session_id": session, "url": "/v1/messages", "body": body})
}

#[test]
fn a_capture_is_linked_by_its_messages_and_a_system_prompt_links_nothing() {
    let lines = [
        captured(0, None, &["a"]),
        captured(1, None, &["b"]),
        captured(3, None, &["a", "ok", "a2"]),
        captured(4, None, &["c"]),
        captured(9, None, &["a", "ok", "a2", "ok", "a3"]),
    ];
    assert_eq!(
        of_lines(&lines),
        ["[]+0; [0]+2000; [1]+5000", "[]+0", "[]+0"]
    );
}

#[test]
fn a_session_header_takes_in_subagents_which_run_side_by_side() {
    let session = Some("s");
    let lines = [
        captured(0, session, &["main"]),
        captured(2, session, &["left"]),
        captured(2, session, &["right"]),
        captured(4, session, &["left", "ok", "more"]),
        captured(6, session, &["main", "ok", "results"]),
        captured(7, Some("other"), &["main", "ok", "results"]),
    ];
    assert_eq!(
        of_lines(&lines),
        ["[]+0; [0]+1000; [0]+1000; [1]+1000; [0, 2, 3]+1000", "[]+0"]
    );
}

#[test]
fn a_bad_session_is_named_by_its_line_and_cause() {
    let sound = weka(&[request(0.0, &[1])]);
    for (key, value, expected) in [
        ("in", json!(-5), "a.jsonl:2: needs `in`"),
        ("t", json!(1e300), "a.jsonl:2: `t` is 1e300"),
        ("hash_ids", json!([{}]), "a whole number or a string"),
    ] {
        let mut broken = sound.clone();
        broken["requests"][0][key] = value;
        let error = read("a.jsonl", format!("{sound}\n{broken}"), false)
            .err()
            .unwrap();
        assert!(error.contains(expected), "{error}");
    }
}
