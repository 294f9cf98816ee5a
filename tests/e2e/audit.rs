//! Each warning is provoked, and none appears on a clean run.

use serde_json::{Value, json};

use crate::harness::*;

/// The kinds of warning, and the verdict on TTFT, when an engine with `options` meets a sound one.
fn audit(options: &str, arguments: &str) -> (Value, Value) {
    let sound = sim("--ttft 5ms");
    let other = sim(&format!("--ttft 5ms {options}"));
    let place = Place::new();
    let arguments = format!(
        "--rounds 2 --prompt-tokens 40 --output-tokens 30 {arguments} --backend a={} --backend b={}",
        sound.url, other.url
    );
    let summary = place.bench("out", &arguments);
    let warnings = items(&summary["warnings"]);
    assert!(warnings.iter().all(|warning| warning["backend"] == "b"
        || matches!(
            warning["kind"].as_str(),
            Some("few-samples" | "client-lag" | "load-not-reached" | "overloaded")
        )));

    let mut kinds: Vec<Value> = warnings
        .iter()
        .map(|warning| warning["kind"].clone())
        .collect();
    kinds.dedup();
    (kinds.into(), summary["comparisons"][0]["verdict"].clone())
}

const ENOUGH: &str = "--concurrency 5 --requests 60";

#[test]
fn a_clean_run_has_no_warning() {
    let (kinds, verdict) = audit("--prefix-cache --dialect llama.cpp", ENOUGH);
    assert_eq!(kinds, json!([]));
    assert_ne!(verdict, "not-comparable");
}

#[test]
fn unequal_work_is_named_and_gets_no_verdict() {
    for (options, kind) in [
        ("--fault extra-token", "prompt-length"),
        ("--fault short-output", "output-length"),
        ("--dialect ollama", "output-length"),
        ("--fault cached", "cache-hits"),
        ("--fault busy --fault-every 10", "failures"),
        ("--fault truncate --fault-every 10", "failures"),
        ("--model other", "model-mismatch"),
    ] {
        assert_eq!(
            audit(options, ENOUGH),
            (json!([kind]), json!("not-comparable")),
            "{options}"
        );
    }
}

#[test]
fn few_samples_and_a_late_client_are_told_of() {
    let (kinds, verdict) = audit("", "--requests 3");
    assert!(kinds == json!(["few-samples"]));
    assert!(verdict != "not-comparable");
    assert_eq!(
        audit("", "--rate 100000 --concurrency 2 --requests 60").0[0],
        "client-lag"
    );
}

#[test]
fn an_engine_that_answers_nothing_fails_the_job_and_does_not_look_fast() {
    let sound = sim("");
    let broken = sim("--fault server-error");
    let place = Place::new();
    place.write(
        "c.toml",
        backend("a", &sound.url) + &backend("b", &broken.url),
    );
    assert!(
        place
            .run("bench smoke -c c.toml --out out", 1)
            .contains("backend `b` answered nothing")
    );

    let summary = place.json("out/summary.json");
    assert_eq!(summary["results"][1]["failures"], json!({"engine_500": 12}));
    assert_eq!(summary["results"][1]["e2e_ms"]["p50"], Value::Null);
    assert_eq!(
        column(items(&summary["comparisons"]), "verdict"),
        json!(vec!["not-comparable"; 4])
    );
}
