//! The files that a run leaves for people and other tools. `scripts/ci/check_pages.py` opens them in a browser.

use std::fmt::Write;

use serde_json::json;

use crate::harness::*;

const HOSTILE: &str = "=<img/src=x>|@me";

#[test]
fn every_form_has_the_same_figure_and_a_name_stays_text_in_each() {
    let engine = sim("--ttft 2ms");
    let place = Place::new();
    place.write(
        "c.toml",
        backend("a", &engine.url) + &backend(&format!("'{HOSTILE}'"), &engine.url),
    );
    let printed = place.run(
        "bench -c c.toml --out out --concurrency 1,2 --rounds 2 --requests 3",
        0,
    );
    assert!(
        printed
            .lines()
            .filter(|line| !line.starts_with("round ") && !line.contains(" INFO "))
            .all(|line| line.chars().count() <= 100),
        "{printed}"
    );

    assert!(!printed.contains('\x1b'), "{printed}");

    let ttft = place.json("out/summary.json")["results"][1]["ttft_ms"]["p50"]
        .as_f64()
        .unwrap();
    assert!(
        place
            .read("out/results.csv")
            .contains(&format!("\n'{HOSTILE},1,,,6,0,6,ttft_p50,{ttft:?},ms,a,"))
    );
    assert!(
        place
            .read("out/report.md")
            .contains("| a | =\\<img/src=x\\>\\|@\u{2060}me |")
    );

    for name in [
        "report.html",
        "charts/throughput-against-latency.svg",
        "charts/ttft-by-percentile-2.svg",
        "charts/timeline.svg",
    ] {
        let text = place.read(&format!("out/{name}"));
        assert!(text.contains("&lt;img"), "{name}");
        assert!(!text.contains("<img"), "{name}");
    }

    assert!(
        !place.read("out/report.html").contains("&lt;b"),
        "our own markup was escaped"
    );
    // Two backends, two loads, two rounds and four latencies.
    assert_eq!(
        place
            .read("out/latencies.hlog")
            .lines()
            .filter(|line| line.starts_with("Tag=") && line.contains(",HISTF"))
            .count(),
        32
    );
}

#[test]
fn a_long_log_gives_exact_percentiles_and_a_small_page() {
    let place = Place::new();
    let mut log = String::new();
    for number in 0..=20_000 {
        let record = json!({
            "format": 1, "id": "x", "backend": "a", "model": "m", "started_at": "2026-01-01T00:00:00Z", "outcome": "ok",
            "prompt_tokens": 5, "output_tokens": 3, "ttft_ms": number * 7919 % 20_001, "e2e_ms": 1.0, "gaps_ms": [1.0, 2.0],
        });
        writeln!(log, "{record}").unwrap();
    }

    place
        .write("log.jsonl", log)
        .run("report log.jsonl --out out", 0);
    let result = &place.json("out/summary.json")["results"][0];
    assert_eq!(
        result["ttft_ms"],
        json!({"mean": 10_000.0, "p50": 10_000.0, "p90": 18_000.0, "p99": 19_800.0, "max": 20_000.0})
    );
    assert_eq!(result["tpot_ms"]["p50"], 1.5);
    assert!((10_000..500_000).contains(&place.read("out/report.html").len()));
}
