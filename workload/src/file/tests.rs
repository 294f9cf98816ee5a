//! Small files in each format, and as users' tools really save them.

use paceline_run::profile::{Profile, WorkloadSpec};
use parquet::data_type::Int64Type;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;

use super::{Content, DataFile, Row};

pub(super) fn read(name: &str, bytes: impl AsRef<[u8]>, replay: bool) -> Result<DataFile, String> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join(name), bytes).unwrap();
    let mut profile = Profile::default();
    profile.load.replay.extend(replay.then_some(1.0));
    DataFile::read(&folder.path().join(name), &profile).map_err(|error| error.to_string())
}

/// Each row's time in ms after the first, its prompt length and its output length.
fn sizes(file: &DataFile) -> Vec<(i64, u32, u32)> {
    let rows = file.rows.iter().map(|row| {
        let request = &row.requests()[0];
        let millis = (row.at_micros - file.rows[0].at_micros) / 1000;
        (millis, request.sizes().unwrap().prompt, request.output)
    });
    rows.collect()
}

/// Each turn's endpoint and body.
fn bodies(file: &mut DataFile) -> Vec<String> {
    let mut bodies = Vec::new();
    for request in file.rows.iter_mut().flat_map(Row::requests_mut) {
        let Content::Literal(literal) = &mut request.content else {
            continue;
        };
        literal.lengths = vec![(None, 2); literal.turn_count()];
        for turn in 0..literal.turn_count() {
            let (endpoint, fields) = literal.body(turn, &WorkloadSpec::default(), None);
            bodies.push(format!(
                "{endpoint:?} {}",
                serde_json::to_string(&fields).unwrap()
            ));
        }
    }
    bodies
}

#[test]
fn a_trace_reads_the_same_however_it_was_saved() {
    let azure = "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:15:46.5000000,374,44\n2023-11-16 18:15:48.0000000,1313,9\n";
    let utf16: Vec<u8> = format!("\u{feff}{}", azure.replace(',', "\t"))
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    for bytes in [
        azure.into(),
        utf16,
        azure.replace("2023-11-16", "16 Nov 2023").replace("374", "3.74E+02").into_bytes(),
        format!("\u{feff}{}", azure.replace('\n', "\r\n")).into_bytes(),
        format!("My trace,,\n\n{}\n,,\n", azure.to_lowercase()).into_bytes(),
        "sep=;\nTimestamp;Context Tokens;Generated Tokens\n16.11.2023 18:15:46,5;374,00;44\n16.11.2023 18:15:48;1.313;9".into(),
        "GeneratedTokens,ContextTokens,TIMESTAMP\n44,374,11/16/2023 6:15:46.5 PM\n9,\"1,313\",11/16/2023 6:15:48 PM".into(),
        "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16T18:15:46.5Z,374,44\n2023-11-16 19:15:48+01:00,1313,9".into(),
        "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:15:46.5 UTC,374,44\n2023-11-16 19:15:48 +01:00,1313,9".into(),
        "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n5,A,374,44,418,x\n6,A,9,0,9,x\n6.5,A,1313,9,1322,x".into(),
        "{\"timestamp\": 1500, \"input_length\": 1313, \"output_length\": 9}\r\n\r\n{\"timestamp\": 0, \"input_length\": 374.0, \"output_length\": 44, \"hash_ids\": [1]}".into(),
    ] {
        let file = read("trace.txt", &bytes, true).unwrap();
        assert_eq!(sizes(&file), [(0, 374, 44), (1500, 1313, 9)], "{}", String::from_utf8_lossy(&bytes));
    }
}

/// A Parquet file whose columns are all 64-bit.
fn parquet(schema: &str, columns: [[i64; 2]; 3]) -> Vec<u8> {
    let schema = parse_message_type(schema).unwrap().into();
    let mut file = SerializedFileWriter::new(Vec::new(), schema, Default::default()).unwrap();
    let mut group = file.next_row_group().unwrap();
    for values in columns {
        let mut column = group.next_column().unwrap().unwrap();
        column
            .typed::<Int64Type>()
            .write_batch(&values, None, None)
            .unwrap();
        column.close().unwrap();
    }
    group.close().unwrap();
    file.into_inner().unwrap()
}

#[test]
fn parquet_timestamps_are_replayed_in_every_unit() {
    for (unit, per_milli) in [("MILLIS", 1), ("MICROS", 1000), ("NANOS", 1_000_000)] {
        let schema = format!(
            "message trace {{ required int64 TIMESTAMP (TIMESTAMP({unit}, false)); \
             required int64 ContextTokens; required int64 GeneratedTokens; }}"
        );
        let times = [1_700_158_546_500, 1_700_158_548_000].map(|millis| millis * per_milli);
        let bytes = parquet(&schema, [times, [374, 1313], [44, 9]]);
        let file = read("trace.parquet", bytes, true).unwrap();
        assert_eq!(sizes(&file), [(0, 374, 44), (1500, 1313, 9)], "{unit}");
    }
}

#[test]
fn text_ids_requests_and_conversations_are_told_apart() {
    let user = |text: &str| format!(r#"{{"role":"user","content":"{text}"}}"#);
    let chat = |messages: &[&str]| format!(r#"Chat {{"messages":[{}]}}"#, messages.join(","));
    for (text, expected) in [
        (
            "[INST] one\r\n\r\ntwo, three\n",
            vec![
                r#"Completions {"prompt":"[INST] one"}"#.to_owned(),
                r#"Completions {"prompt":"two, three"}"#.to_owned(),
            ],
        ),
        (
            "[1,2]\n[3]",
            vec![
                r#"Completions {"prompt":[1,2]}"#.to_owned(),
                r#"Completions {"prompt":[3]}"#.to_owned(),
            ],
        ),
        (
            r#"{"input_ids": [7], "max_tokens": 3}"#,
            vec![r#"Completions {"prompt":[7]}"#.to_owned()],
        ),
        (
            r#"{"custom_id": "a", "url": "/v1/embeddings", "body": {"model": "m", "input": "x"}}"#,
            vec![r#"Embeddings {"input":"x"}"#.to_owned()],
        ),
        (
            r#"{"turns": ["a", "b"]}"#,
            vec![
                chat(&[&user("a")]),
                chat(&[
                    &user("a"),
                    r#"{"role":"assistant","content":"Here is"}"#,
                    &user("b"),
                ]),
            ],
        ),
        (
            r#"[{"conversations": [{"from": "gpt", "value": "x"}, {"from": "Human", "value": "a"}, {"from": "gpt", "value": "y"}, {"from": "human", "value": "b"}]}]"#,
            vec![
                chat(&[&user("a")]),
                chat(&[
                    &user("a"),
                    r#"{"role":"assistant","content":"y"}"#,
                    &user("b"),
                ]),
            ],
        ),
    ] {
        assert_eq!(bodies(&mut read("data", text, false).unwrap()), expected);
    }
}

#[test]
fn a_bad_csv_row_is_named_by_file_line_and_cause() {
    let header = "TIMESTAMP,ContextTokens,GeneratedTokens";
    for (name, text, expected) in [
        (
            "a.csv",
            format!("{header}\n1,2,3\n\n\n2,x,3\n3,2,3\n"),
            "a.csv:5: the prompt length is \"x\"",
        ),
        (
            "a.csv",
            format!("{header}\r\n1,2,3\r\n2,2,-3\r\n"),
            "a.csv:3: the output length",
        ),
        (
            "a.csv",
            format!("{header}\n1,2,3\n2,2.000,3"),
            "a.csv:3: the prompt length",
        ),
        (
            "a.csv",
            format!("{header}\n01/02/2024 10:00:00,2,3\n"),
            "a.csv:2: the date \"01/02/2024\" could have the day or the month first",
        ),
        (
            "a.csv",
            format!("{header}\n15:46.7,2,3\n"),
            "a.csv:2: the time \"15:46.7\"",
        ),
        (
            "a.csv",
            format!("{header}\n1,2,3\nTotal,2,3\n"),
            "a.csv:3: has no time",
        ),
        (
            "a.csv",
            header.replace(',', ";") + "\n1.185;2;3",
            "a.csv:2: the time \"1.185\" could have",
        ),
        (
            "a.csv",
            "when,in,out\n1,2,3".to_owned(),
            "a.csv:1: has no header",
        ),
    ] {
        let error = read(name, &text, true).err().unwrap_or_default();
        assert!(error.contains(expected), "{text}: {error}");
    }
}

#[test]
fn a_bad_row_of_another_kind_is_named_by_file_line_and_cause() {
    for (name, text, expected) in [
        (
            "a",
            "{\"prompt\": \"a\", \"at\": 1}\n{\"prompt\": \"b".to_owned(),
            "a:2: is not valid JSON",
        ),
        (
            "a",
            "{\"prompt\": [1, -2]}".to_owned(),
            "a:1: token id -2 at `prompt[1]` is negative",
        ),
        (
            "a",
            r#"{"Frage": "a", "id": 1}"#.to_owned(),
            "--column. Its columns are: Frage, id",
        ),
        (
            "a",
            r#"{"question": "a", "text": "b"}"#.to_owned(),
            "both `question` and `text` could be",
        ),
        (
            "a",
            r#"{"text": "a", "audio": "a.wav"}"#.to_owned(),
            "`audio` would change the work",
        ),
        (
            "a",
            r#"{"text": "a", "delay": 50}"#.to_owned(),
            "`delay` is kept only between",
        ),
        (
            "a",
            r#"{"text": "a", "image": "a"}"#.to_owned(),
            "is not a PNG",
        ),
        (
            "a.csv",
            "prompt\none, two".to_owned(),
            "a.csv:2: has 2 cells",
        ),
        (
            "a",
            r#"{"input_length": 9, "timestamp": 0.5}"#.to_owned()
                + "\n"
                + r#"{"input_length": 9, "timestamp": 2}"#,
            "set `time_unit`",
        ),
        (
            "a",
            r#"{"input_length": 4000, "timestamp": 0, "hash_ids": [1]}"#.to_owned(),
            "set `block_tokens`",
        ),
        (
            "a",
            "[\n{\"turns\": [\"a\"], \"at\": 1},\n{\"turns\": 3}]".to_owned(),
            "a:3: entry 2: has no column",
        ),
        ("a", "just text".to_owned(), "a:1: has no time"),
    ] {
        let error = read(name, &text, true).err().unwrap_or_default();
        assert!(error.contains(expected), "{text}: {error}");
    }
}

#[test]
fn a_dataset_gives_its_prompt_its_request_fields_and_nothing_else() {
    let prompt = |text: &str| format!(r#"Completions {{"prompt":"{text}"}}"#);
    for (name, text, expected) in [
        (
            "a",
            r#"{"Question": "q", "choices": ["x", "y"], "answer": 1, "subject": "s"}"#,
            prompt(r"q\n\nA. x\nB. y"),
        ),
        (
            "a",
            r#"{"instruction": "i", "input": "x", "output": "o", "text": "all"}"#,
            prompt(r"i\n\nx"),
        ),
        (
            "a",
            r#"{"input": "q", "context": "c", "answers": ["a"]}"#,
            prompt(r"c\n\nq"),
        ),
        (
            "a.json",
            "{\n\"version\": 1, \"data\": [{\"problem\": \"p\"}]}",
            prompt("p"),
        ),
        (
            "a.csv",
            "My prompts;\r\n;\r\nID;Prompt\r\n1;\"one;\r\ntwo\"\r\n;\r\n",
            prompt(r"one;\ntwo"),
        ),
        (
            "a",
            r#"{"id": 3, "top_k": 4, "text": "t"}"#,
            r#"Completions {"top_k":4,"prompt":"t"}"#.to_owned(),
        ),
        (
            "a",
            r#"{"query": "q", "passages": ["d"]}"#,
            r#"Rerank {"query":"q","documents":["d"]}"#.to_owned(),
        ),
        (
            "a",
            r#"{"url": "/v1/responses", "body": {"input": "x", "mine": 1}}"#,
            r#"Responses {"input":"x","mine":1}"#.to_owned(),
        ),
    ] {
        assert_eq!(bodies(&mut read(name, text, false).unwrap()), [expected]);
    }
}

#[test]
fn a_sessions_rows_are_one_conversation_with_their_own_delays_and_lengths() {
    let row =
        |session, more| format!("{{\"session_id\": \"{session}\", \"text\": \"t\", {more}}}\n");
    let text = row("a", r#""output_length": 5"#)
        + &row("b", r#""delay": 0"#)
        + &row("a", r#""delay": 20"#);
    let file = read("a", text, false).unwrap();
    let first = file.rows[0].requests()[0].literal().unwrap();
    assert_eq!((file.rows.len(), first.turn_count()), (2, 2));
    assert_eq!(first.script.stated_output(0), Some(5));
    assert_eq!(
        first.script.delay(1).map(|delay| delay.as_millis()),
        Some(20)
    );
}

#[test]
fn an_archive_that_unpacks_past_the_limit_is_refused() {
    use std::io::Write;
    let mut member = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::best());
    member.write_all(&b"a\n".repeat(1 << 19)).unwrap();
    let error = read("a.gz", member.finish().unwrap().repeat(2000), false)
        .err()
        .unwrap_or_default();
    assert!(error.contains("more than the limit of 512 MiB"), "{error}");
}
