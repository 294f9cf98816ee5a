//! Each warning is provoked, and none appears on a clean run.

use serde_json::{Value, json};

use crate::harness::*;
use crate::recorded::recorded;

const ENOUGH: &str = "--concurrency 5 --requests 60";

/// Benches a sound engine `a` against an engine `b` that has `options`.
fn against_a_sound_engine(place: &Place, options: &str, arguments: &str) -> Value {
    let sound = sim("--ttft 5ms");
    let other = sim(&format!("--ttft 5ms {options}"));
    let work = "--rounds 2 --prompt-tokens 40 --output-tokens 30";
    let backends = format!("--backend a={} --backend b={}", sound.url, other.url);
    place.bench("out", &format!("{work} {arguments} {backends}"))
}

#[test]
fn a_clean_run_has_no_warning() {
    let place = Place::new();
    let live = against_a_sound_engine(&place, "--prefix-cache --dialect llama.cpp", ENOUGH);
    assert_eq!(warnings_on_work(&live), [""; 0]);

    let summary = recorded(&place, "clean");
    assert_eq!(summary["warnings"], json!([]));
    assert_ne!(summary["comparisons"][0]["verdict"], "not-comparable");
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
        let summary = against_a_sound_engine(&Place::new(), options, ENOUGH);
        assert_eq!(warnings_on_work(&summary), [kind], "{options}");
        let ttft = &summary["comparisons"][0];
        assert_eq!(ttft["verdict"], "not-comparable", "{options}");
        assert_eq!(ttft["outcome"], "unfair", "{options}");

        let mut warnings = items(&summary["warnings"]).iter();
        let warning = warnings.find(|warning| warning["kind"] == kind).unwrap();
        assert_eq!(warning["backend"], "b", "{options}");
    }
}

#[test]
fn few_samples_are_told_of_and_keep_their_verdict() {
    let place = Place::new();
    let live = against_a_sound_engine(&place, "", "--requests 3 --positions 0");
    assert_eq!(warnings_on_work(&live), [""; 0]);

    let summary = recorded(&place, "few-samples");
    assert_eq!(
        column(items(&summary["warnings"]), "kind"),
        json!(vec!["few-samples"; 2])
    );
    assert_ne!(summary["comparisons"][0]["verdict"], "not-comparable");
}

#[test]
fn a_late_client_is_told_of() {
    let work = "--rate 100000 --concurrency 2 --requests 60";
    let summary = against_a_sound_engine(&Place::new(), "", work);
    assert_eq!(summary["warnings"][0]["kind"], "client-lag", "{summary}");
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
