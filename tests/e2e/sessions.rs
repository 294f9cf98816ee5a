//! Agents' sessions: from a trace, made up, and captured.

use serde_json::{Value, json};

use crate::harness::*;

const QUICK: &str = "--warmup 0 --positions 0";

/// Two turns, two subagents side by side, and a turn that waits for both. Its outputs tell them apart.
fn trace() -> Value {
    let request = |t: f64, tokens: u32, output: u32, hashes: &[u32]| json!({"t": t, "type": "n", "in": tokens, "out": output, "hash_ids": hashes, "api_time": 1});
    let subagent = |requests: &[Value]| json!({"t": 2.3, "type": "subagent", "requests": requests});
    json!({"block_size": 64, "hash_id_scope": "local", "requests": [
        request(0.0, 300, 4, &[1, 2, 3, 4]),
        request(1.2, 400, 5, &[1, 2, 3, 4, 5, 6]),
        subagent(&[request(0.0, 200, 6, &[20, 21, 22]), request(1.1, 260, 7, &[20, 21, 22, 23])]),
        subagent(&[request(0.0, 150, 8, &[20, 30])]),
        request(4.7, 500, 9, &[1, 2, 3, 4, 5, 7, 8]),
    ]})
}

/// When a request started and ended, in ms.
fn span(record: &Value) -> (f64, f64) {
    let at = humantime::parse_rfc3339(record["started_at"].as_str().unwrap()).unwrap();
    let start = at
        .duration_since(std::time::UNIX_EPOCH)
        .unwrap()
        .as_secs_f64()
        * 1e3;
    (start, start + number(&record["e2e_ms"]))
}

fn sorted(mut records: Vec<Value>) -> Vec<Value> {
    records.sort_by_key(|record| ["round", "seq", "turn"].map(|key| record[key].as_u64()));
    records
}

#[tokio::test]
async fn a_trace_is_replayed_with_its_order_pauses_lengths_and_shared_prefixes() {
    let place = Place::new();
    let engine = sim("--prefix-cache --ttft 300ms");
    place.write("t.json", trace().to_string());
    let summary = place.bench(
        "out",
        &format!(
            "--file t.json --rounds 1 {QUICK} --backend a={}",
            engine.url
        ),
    );

    let records = sorted(place.lines("out/requests.jsonl"));
    assert_eq!(
        column(&records, "prompt_tokens"),
        json!([300, 400, 200, 260, 150, 500])
    );
    assert_eq!(column(&records, "output_tokens"), json!([4, 5, 6, 7, 8, 9]));
    for (turn, parent, pause) in [
        (1, 0, 200.0),
        (2, 1, 100.0),
        (3, 2, 100.0),
        (4, 1, 100.0),
        (5, 3, 300.0),
    ] {
        let waited =
            span(&records[turn]).0 - span(&records[parent]).1 - number(&records[turn]["lag_ms"]);
        assert!(
            (pause - 1.0..pause + 90.0).contains(&waited),
            "turn {turn}: {waited}"
        );
    }

    // 256 + 192 + 64 + 320 of 1,810 tokens.
    let result = &summary["results"][0];
    assert_eq!(result["cache_hit_rate_possible"], 0.4597);
    assert_eq!(result["cache_hit_rate"], 0.4597);
    let whole = span(&records[5]).1 - span(&records[0]).0;
    assert_near(&result["session_ms"]["p50"], whole, 0.03);
    assert_near(
        &result["first_turn_ttft_ms"]["max"],
        number(&records[0]["ttft_ms"]),
        1e-4,
    );
    assert_eq!(
        engine.state().await["headers"]["x-session-id"]
            .as_str()
            .unwrap()
            .len(),
        16
    );
}

#[tokio::test]
async fn a_cache_too_small_for_the_sessions_shows_its_gap_even_where_replies_do_not_tell() {
    let place = Place::new();
    let ample = sim("--prefix-cache");
    let small = sim("--prefix-cache --cache-tokens 128");
    let silent = sim("--prefix-cache --dialect vllm --no-cache-report");
    place.write("t.jsonl", format!("{0}\n{0}\n", trace()));
    let backends = format!(
        "--backend a={} --backend b={} --backend c={}",
        ample.url, small.url, silent.url
    );
    let printed = place.run(
        &format!(
            "bench --out out --file t.jsonl --scale 2 --max-wait 1ms --rounds 3 {QUICK} {backends}"
        ),
        0,
    );

    let summary = place.json("out/summary.json");
    let results = items(&summary["results"]);
    assert_eq!(
        column(results, "prompt_tokens"),
        json!([21_720, 21_720, 21_720])
    );
    assert_eq!(
        column(results, "cache_hit_rate_possible"),
        json!([0.4597, 0.4597, 0.4597])
    );
    assert_eq!(results[0]["cache_hit_rate"], 0.4597);
    assert_near(&results[2]["cache_hit_rate"], 0.4597, 0.001);
    // The last turn finds nothing after the subagents, and the others at most 128 tokens.
    assert_near(&results[1]["cache_hit_rate"], 384.0 / 3620.0, 0.001);
    assert_eq!(comparison(&summary, "cache_hit_rate")["outcome"], "worse");
    assert!(
        unwrapped(&printed)
            .contains("b took 10.6% of the prompts from its cache, where 46.0% was possible"),
        "{printed}"
    );
}

#[tokio::test]
async fn agents_fit_the_context_and_every_backend_gets_the_same_turns_after_their_history() {
    let place = Place::new();
    let quick = sim("--prefix-cache --context 4096");
    let slow = sim("--prefix-cache --context 8192 --dialect llama.cpp --ttft 20ms");
    let arguments = format!(
        "agent --max-wait 5ms --rounds 2 {QUICK} --backend a={} --backend b={}",
        quick.url, slow.url
    );
    let summary = place.bench("out", &arguments);

    let records = sorted(place.lines("out/requests.jsonl"));
    let [of_quick, of_slow] = ["a", "b"].map(|backend| {
        let own = records.iter().filter(|record| record["backend"] == backend);
        ["seq", "turn", "prompt_tokens", "output_tokens"].map(|key| column(own.clone(), key))
    });
    assert_eq!(of_quick, of_slow);
    for result in items(&summary["results"]) {
        assert_eq!([&result["requests"], &result["exact"]], [64, 64]);
        assert!(number(&result["cache_hit_rate_possible"]) > 0.9, "{result}");
        assert_near(
            &result["cache_hit_rate"],
            number(&result["cache_hit_rate_possible"]),
            0.01,
        );
    }
    assert!(warnings_on_work(&summary).is_empty(), "{summary}");

    // The scale that was fitted is part of the run, so a gate repeats it on an engine with more room.
    assert_eq!(
        place.json("out/run.json")["profile"]["workload"]["scale"],
        0.0204
    );
    place
        .command(&format!(
            "bench --out again --gate out --backend b={}",
            slow.url
        ))
        .output()
        .unwrap();
    assert_eq!(
        place.json("again/run.json")["fingerprint"],
        place.json("out/run.json")["fingerprint"]
    );
}

#[tokio::test]
async fn a_duration_is_a_window_on_sessions_that_would_take_hours() {
    let place = Place::new();
    let engine = sim("--prefix-cache");
    let round = |number: u32| format!("a,{number},{},10,2,50\n", 100 + 10 * number);
    let rounds: String = (0..3000).map(round).collect();
    place.write(
        "t.csv",
        "session_id,round_idx,prefix_len,input_len,output_len,tool_wait_after_ms\n".to_owned()
            + &rounds,
    );
    for users in [1, 3] {
        let out = format!("out{users}");
        let arguments = format!(
            "--file t.csv --scale 0.1 --concurrency {users} --duration 500ms --rounds 1 {QUICK} --backend a={}",
            engine.url
        );
        let result = &place.bench(&out, &arguments)["results"][0];
        assert!(
            (1..=11 * users).contains(&result["requests"].as_u64().unwrap()),
            "{result}"
        );
        assert!(number(&result["cache_hit_rate"]) > 0.9, "{result}");
        assert_eq!(result["session_ms"]["p50"], Value::Null);
    }
}

#[tokio::test]
async fn a_captured_agent_is_replayed_as_a_session_in_full_or_as_lengths() {
    for lengths_only in [false, true] {
        let engine = sim("--prefix-cache --dialect vllm");
        let gateway = gateway(&format!(
            "capture = {{ path = 'seen.jsonl', lengths_only = {lengths_only} }}\n[backends.a]\nurl = '{}'",
            engine.url
        ));
        let mut messages = vec![json!({"role": "system", "content": "a b ".repeat(150)})];
        for step in ["read", "edit", "test"] {
            messages.push(json!({"role": "user", "content": format!("{step} ").repeat(40)}));
            gateway
                .post(CHAT, json!({"messages": messages, "max_tokens": 2}))
                .await
                .json();
            messages.push(json!({"role": "assistant", "content": "done"}));
        }
        let place = &gateway.place;
        eventually("all are captured", async || {
            (place.lines_so_far("seen.jsonl").len() == 3).then_some(())
        })
        .await;

        let summary = place.bench(
            "out",
            &format!(
                "--file seen.jsonl --rounds 2 {QUICK} --backend a={}",
                engine.url
            ),
        );
        let records = place.lines("out/requests.jsonl");
        assert_eq!(column(&records, "turn"), json!([0, 1, 2, 0, 1, 2]));
        assert_eq!(
            column(&records[..3], "prompt_tokens"),
            json!([346, 389, 432])
        );
        assert_eq!(
            column(&records[3..], "cached_tokens_possible"),
            json!([0, 346, 389])
        );
        assert_eq!(column(&records[3..], "cached_tokens"), json!([0, 336, 384]));
        assert!(warnings_on_work(&summary).is_empty(), "{summary}");
    }
}

#[tokio::test]
async fn the_prefix_policy_keeps_a_named_session_on_one_engine_and_spreads_those_that_open_alike() {
    let engines = [sim(""), sim("")];
    let backends = backend("a", &engines[0].url) + &backend("b", &engines[1].url);
    let gateway = gateway(&format!("[models.sim]\npolicy = 'prefix'\n{backends}"));
    let mut homes = [String::new(), String::new()];
    for (prompt, homes) in ["one", "two"].into_iter().zip(&mut homes) {
        for session in 0..24 {
            let request = gateway.request(COMPLETIONS, &json!({"prompt": prompt}));
            let reply = Reply::of(request.header("x-session-id", session)).await;
            *homes += reply.header("x-paceline-backend").unwrap();
        }
    }
    assert_eq!(homes[0], homes[1]);
    assert!(
        homes[0].contains('a') && homes[0].contains('b'),
        "{homes:?}"
    );
}

#[tokio::test]
async fn the_first_answer_comes_after_reasoning_and_replies_that_never_reach_it_void_its_verdict() {
    let place = Place::new();
    let direct = sim("--itl 2ms");
    let thinker = sim("--itl 2ms --reasoning 10");
    let arguments = format!(
        "--rounds 3 {QUICK} --backend a={} --backend b={}",
        direct.url, thinker.url
    );
    place.write(
        "p.toml",
        "[workload]\nendpoint = 'chat'\noutput_tokens = { min = 5, max = 15 }",
    );
    let summary = place.bench("out", &format!("p.toml {arguments}"));

    for record in place.lines("out/requests.jsonl") {
        let expected = match (
            record["backend"] == "a",
            items(&record["gaps_ms"]).get(..10),
        ) {
            (true, _) => Some(0.0),
            (false, gaps) => gaps.map(|gaps| gaps.iter().map(number).sum()),
        };
        let after_ttft = record["first_answer_ms"]
            .as_f64()
            .map(|ms| ms - number(&record["ttft_ms"]));
        assert_eq!(after_ttft.is_some(), expected.is_some(), "{record}");
        assert!(
            (after_ttft.unwrap_or(0.0) - expected.unwrap_or(0.0)).abs() < 0.1,
            "{record}"
        );
    }
    assert!(warnings(&summary).contains(&"unanswered"));
    assert_eq!(
        comparison(&summary, "first_answer_p50")["outcome"],
        "unfair"
    );
    assert_ne!(comparison(&summary, "ttft_p50")["outcome"], "unfair");

    let gateway = gateway(&backend("b", &thinker.url));
    for max_tokens in [5, 15] {
        gateway
            .post(
                CHAT,
                json!({"messages": user("hi"), "max_tokens": max_tokens, "stream": true}),
            )
            .await;
    }
    gateway
        .until_metric("paceline_time_to_first_token_seconds_count", &[], 2.0)
        .await;
    gateway
        .until_metric("paceline_time_to_first_answer_seconds_count", &[], 1.0)
        .await;
}

#[tokio::test]
async fn a_tune_can_seek_the_best_hit_rate_or_the_shortest_session() {
    let place = Place::new();
    let small = sim("--prefix-cache --cache-tokens 128 --per-prompt-token 1ms");
    let ample = sim("--prefix-cache --per-prompt-token 1ms");
    place.write(
        "t.csv",
        "session_id,prefix_len,input_len,output_len\na,0,256,2\na,256,1,2\na,257,1,2\na,258,1,2",
    );
    for objective in ["cache_hit_rate", "session_p50"] {
        let backends = format!(
            "--backend small={} --backend ample={}",
            small.url, ample.url
        );
        place.run(&format!("tune --out {objective} --objective {objective} --file t.csv --rounds 4 {QUICK} {backends}"), 0);
        let tune = &place.json(&format!("{objective}/summary.json"))["tune"];
        let [small, ample] =
            [0, 1].map(|position| number(&tune["candidates"][position]["final_score"]));
        if objective == "cache_hit_rate" {
            assert_eq!(tune["best"], "ample");
            assert_eq!([small, ample], [0.3728, 0.7456]);
        } else {
            assert!(small > 640.0 && ample > 256.0, "{tune}");
        }
    }
}
