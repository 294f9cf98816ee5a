//! Answers that are known to be the same, or to differ by a known amount.

use serde_json::{Value, json};

use crate::harness::*;

fn backends(engines: &[(&str, &Server)]) -> String {
    engines
        .iter()
        .map(|(name, engine)| format!(" --backend {name}={}", engine.url))
        .collect()
}

fn verify(place: &Place, arguments: &str, status: i32) -> (Value, String) {
    let _ = std::fs::remove_dir_all(place.path("out"));
    let printed = unwrapped(&place.run(&format!("verify --out out {arguments}"), status));
    (place.json("out/summary.json")["fidelity"].take(), printed)
}

/// The mean KL divergence of the simulator's distortion, over every choice of its eight signs.
fn true_kl(distortion: f64) -> f64 {
    let p = Vec::from_iter((0..8).map(|rank| 0.5f64.powi(rank + 1) / (1.0 - 0.5f64.powi(8))));
    let kl = |signs: u32| {
        let shift = |rank: usize| {
            if signs >> rank & 1 == 0 {
                distortion
            } else {
                -distortion
            }
        };
        let mean =
            |of: &dyn Fn(f64) -> f64| (0..8).map(|rank| p[rank] * of(shift(rank))).sum::<f64>();
        mean(&f64::exp).ln() - mean(&|shift| shift)
    };
    (0..256).map(kl).sum::<f64>() / 256.0
}

#[test]
fn each_distortion_gets_its_true_divergence_and_its_grade() {
    let engines = [0.0, 0.1, 0.3, 1.0].map(|nats| sim(&format!("--distort {nats}")));
    let (place, all) = (
        Place::new(),
        backends(
            &["a", "b", "c", "d"]
                .into_iter()
                .zip(&engines)
                .collect::<Vec<_>>(),
        ),
    );
    let (fidelity, printed) = verify(&place, &format!("{all} --long-context 0 --max-kl 0.1"), 1);
    assert_eq!(
        column(items(&fidelity), "grade"),
        json!(["same", "close", "far"])
    );
    for (entry, nats) in items(&fidelity).iter().zip([0.1, 0.3, 1.0]) {
        assert_near(&entry["kl"], true_kl(nats), 0.1);
        assert!(
            entry["positions"] == 512 && number(&entry["kl_interval"][1]) > number(&entry["kl"]),
            "{entry}"
        );
    }
    // At a nat either way, the first token loses where it goes down and the second or third goes up.
    assert_near(&fidelity[2]["top1"], 1.0 - 0.5 * 0.75, 0.1);
    assert!(
        printed.contains("`d` is not shown")
            && !printed.contains("`c` is not shown")
            && printed.contains("on arithmetic"),
        "{printed}"
    );
    assert_eq!(items(&fidelity[2]["worst"]).len(), 3);

    place.run("report out --out again", 1);
    assert_eq!(
        place.json("again/summary.json"),
        place.json("out/summary.json")
    );
}

#[test]
fn every_dialect_is_the_same_directly_and_through_a_gateway_but_one_without_logprobs_is_unknown() {
    let dialects = [
        "vllm",
        "llama.cpp",
        "llama.cpp-old",
        "sglang",
        "ollama",
        "openai",
        "ai-toolkit",
    ];
    let engines = dialects.map(|dialect| sim(&format!("--dialect {dialect}")));
    let all = backends(&dialects.into_iter().zip(&engines).collect::<Vec<_>>());
    let gateway = Server::start(Place::new(), &format!("serve --listen 127.0.0.1:0 {all}"));
    for target in [all, format!("--gateway {}", gateway.url)] {
        let (fidelity, _) = verify(
            &Place::new(),
            &format!("{target} --positions 32 --long-context 300"),
            0,
        );
        assert_eq!(
            column(items(&fidelity), "grade"),
            json!(["same", "same", "same", "same", "same", "unknown"]),
            "{fidelity}"
        );
        assert!(
            items(&fidelity)[..5].iter().all(|it| it["kl"] == 0.0
                && it["top1"] == 1.0
                && it["under_load"]["grade"] == "same")
        );
    }
}

#[test]
fn faults_in_long_contexts_tool_calls_and_empty_output_each_show() {
    let (sound, deep, mute) = (
        sim(""),
        sim("--distort 1 --distort-from 1000 --fault unparsed-call"),
        sim("--fault empty-output"),
    );
    let (fidelity, printed) = verify(
        &Place::new(),
        &(backends(&[("a", &sound), ("b", &deep), ("c", &mute)]) + " --positions 32"),
        0,
    );
    assert_eq!(
        [
            &fidelity[0]["grade"],
            &fidelity[0]["long_context"]["grade"],
            &fidelity[1]["grade"]
        ],
        ["same", "far", "far"]
    );
    let tools = &fidelity[0]["tools"];
    assert_eq!(
        [
            &tools["baseline"]["valid"],
            &tools["backend"]["valid"],
            &tools["backend"]["left_in_text"],
            &tools["calls_where_baseline_calls"]
        ],
        [6, 0, 6, 6]
    );
    assert_eq!(
        (
            &fidelity[0]["json_schema"]["backend"]["valid"],
            &fidelity[0]["embeddings"]["cosine_min"]
        ),
        (&json!(4), &json!(1.0))
    );
    assert!(
        printed.contains("calls left in the text 0 of 6 6 of 6")
            && printed.contains("it gave no text"),
        "{printed}"
    );
}

#[test]
fn a_saved_baseline_stands_in_for_an_engine_and_holds_only_the_prompts_that_were_given() {
    let (place, address) = (Place::new(), unused_address());
    place.write("mine.txt", "a secret plan\nanother secret plan");
    let engine = |options| {
        format!(
            "[backends.a]\nurl = '{address}'\ncommand = 'exec {BINARY} sim --listen {address} --ttft 0s --itl 0s {options}'"
        )
    };
    place.write("c.toml", engine("")).run(
        "verify -c c.toml --file mine.txt --positions 64 --out saved",
        0,
    );
    assert!(place.read("saved/answers.jsonl").contains("secret"));
    let (fidelity, _) = verify(
        place.write("c.toml", engine("--distort 1")),
        "-c c.toml --reference saved",
        0,
    );
    assert_eq!(
        [
            &fidelity[0]["baseline"],
            &fidelity[0]["grade"],
            &fidelity[0]["positions"]
        ],
        [&json!("a@reference"), &json!("far"), &json!(64)]
    );
    assert!(
        place
            .run("verify -c c.toml --reference mine.txt", 2)
            .contains("no baseline's answers")
    );
}

#[test]
fn a_faster_engine_with_other_answers_keeps_its_verdict_says_its_price_and_gets_no_star() {
    let (slow, fast, place) = (
        sim("--ttft 40ms"),
        sim("--ttft 5ms --distort 1"),
        Place::new(),
    );
    place.write("mine.txt", "a secret plan");
    let flags = "--file mine.txt --rounds 4 --requests 2 --warmup 0 --output-tokens 2 --positions 48 --out out";
    let printed = unwrapped(&place.run(
        &format!(
            "bench {flags} {}",
            backends(&[("f16", &slow), ("q2", &fast)])
        ),
        0,
    ));
    let summary = place.json("out/summary.json");
    assert_eq!(
        (&summary["comparisons"][0]["verdict"], warnings(&summary)),
        (&json!("better"), vec!["fidelity"])
    );
    assert!(
        printed.contains("but its answers differ from f16's: ") && !printed.contains("Greedy"),
        "{printed}"
    );
    assert!(
        place.path("out/charts/speed-against-distance.svg").exists()
            && !place.read("out/answers.jsonl").contains("secret")
    );
}
