//! One gate for a pull request: speed and answers against a saved run, or a folder of them.

use serde_json::Value;

use crate::harness::*;
use crate::recorded::*;

/// A run of three rounds at one user, as the folder `real`.
fn template(place: &Place, options: &str) {
    let engine = sim("");
    place.bench(
        "real",
        &format!(
            "--rounds 3 --requests 1 {options} --backend a={}",
            engine.url
        ),
    );
}

fn write_run(place: &Place, name: &str, ttfts_ms: [f64; 3]) {
    retime(place, "real", name, |record| ttfts_ms[round_of(record)]);
}

fn gate_of(place: &Place, run: &str) -> Value {
    place.json(&format!("{run}/summary.json"))["gate"].take()
}

#[test]
fn a_gate_fails_on_what_is_shown_and_says_what_would_settle_the_rest() {
    let place = Place::new();
    template(&place, "");
    write_run(&place, "saved", [100.0; 3]);
    let noisy = [80.0, 114.0, 163.0];
    for (name, times, flags, outcome, opening, said) in [
        (
            "same",
            [101.0, 99.0, 100.0],
            "",
            "pass",
            "## PASS: ",
            "Gate: pass",
        ),
        (
            "noisy",
            noisy,
            "",
            "inconclusive",
            "## PASS, but inconclusive: ",
            "rounds in both runs would settle it",
        ),
        (
            "strict",
            noisy,
            "--strict",
            "fail",
            "## FAIL: ",
            "TTFT p50 is 14.1% worse",
        ),
        (
            "slower",
            [129.0, 130.0, 131.0],
            "",
            "fail",
            "## FAIL: ",
            "TTFT p50 is 30.0% worse",
        ),
    ] {
        write_run(&place, name, times);
        let arguments = format!("report {name} --gate saved --margin 10% {flags}");
        let printed = unwrapped(&place.run(&arguments, i32::from(outcome == "fail")));
        assert!(printed.contains(said), "{printed}");
        assert!(
            printed.contains("A single saved run cannot show"),
            "{printed}"
        );
        assert_eq!(gate_of(&place, name)["outcome"], outcome);

        let comment = place.read(&format!("{name}/report.md"));
        assert!(comment.starts_with(opening), "{comment}");
        assert!(comment.contains(&said.replace('_', "\\_")), "{comment}");
    }

    let row =
        "| a, concurrency 1: TTFT p50, ms | 100 | 130 | 110 | 1.30× \\[1.28, 1.32\\] | ✗ FAIL |";
    assert!(
        place.read("slower/report.md").contains(row),
        "{}",
        place.read("slower/report.md")
    );
}

#[test]
fn a_run_that_lacks_a_saved_load_or_was_not_finished_fails() {
    let place = Place::new();
    let engine = sim("");
    let work = format!(
        "--rounds 3 --requests 2 --output-tokens 2 --burst --backend a={}",
        engine.url
    );
    place.bench("saved", &format!("{work} --concurrency 1,2"));
    let printed = place.run(
        &format!("bench {work} --concurrency 1 --out new --gate saved --margin 100%"),
        1,
    );
    assert!(
        unwrapped(&printed)
            .contains("`a` at concurrency 2 is in the saved run, and was not measured"),
        "{printed}"
    );

    retime(&place, "saved", "whole", |_| 100.0);
    retime(&place, "saved", "cut", |_| 100.0);
    cut_short(&place, "cut", 2);
    assert!(
        place
            .run("report cut --gate whole", 1)
            .contains("the run was not finished")
    );
}

#[test]
fn a_folder_of_earlier_runs_shows_how_much_runs_differ_and_a_regression_does_not_join_them() {
    let place = Place::new();
    template(&place, "");
    for (night, level) in [100.0, 112.0, 91.0, 108.0, 95.0, 104.0, 90.0]
        .into_iter()
        .enumerate()
    {
        write_run(&place, &format!("runs/{night}"), [level; 3]);
    }
    write_run(&place, "usual", [110.0; 3]);
    place.run("report usual --gate runs/6", 1);
    place.run("report usual --gate runs --margin 40%", 0);
    assert_eq!(gate_of(&place, "usual")["outcome"], "pass");

    place.run("report usual --gate runs", 0);

    for name in ["runs/slow", "runs/still-slow"] {
        write_run(&place, name, [150.0; 3]);
        let printed = unwrapped(&place.run(&format!("report {name} --gate runs"), 1));
        assert!(
            printed.contains("how much 7 earlier runs differed"),
            "{printed}"
        );
    }
}

#[test]
fn one_command_repeats_the_saved_work_and_checks_its_answers_too() {
    let place = Place::new();
    let gated = |out: &str, options: &str, flags: &str, status| {
        let engine = sim(options);
        let arguments = format!(
            "bench --gate saved --margin 50% --out {out} --backend a={} {flags}",
            engine.url
        );
        unwrapped(&place.run(&arguments, status))
    };

    // Far slower than the others, so that speed decides nothing.
    let slow = sim("--ttft 100ms --itl 20ms");
    place.bench(
        "saved",
        &format!(
            "--rounds 3 --requests 1 --warmup 1 --output-tokens 3 --positions 64 --backend a={}",
            slow.url
        ),
    );

    let printed = gated("same", "", "", 0);
    assert!(
        printed.contains("pass: `a` gives the saved run's answers"),
        "{printed}"
    );
    assert_eq!(
        place.json("same/run.json")["fingerprint"],
        place.json("saved/run.json")["fingerprint"]
    );

    for (out, options) in [
        ("close", "--distort 0.3"),
        ("far", "--distort 2"),
        ("mute", "--fault empty-output"),
    ] {
        gated(out, options, "", 1);
        let comment = place.read(&format!("{out}/report.md"));
        assert!(
            comment.contains("does not give the saved run's answers"),
            "{comment}"
        );
        assert!(comment.starts_with("## FAIL"), "{comment}");
    }
    gated("allowed", "--distort 0.3", "--max-kl 0.1", 0);
}

#[test]
fn a_gate_holds_a_run_to_its_slos_in_the_report_too() {
    let place = Place::new();
    let engine = sim("--ttft 30ms");
    for (out, limit, status) in [("roomy", "10s", 0), ("tight", "20ms", 1)] {
        place.write("p.toml", format!("[gate]\n[slo]\nttft = '{limit}'"));
        let work = "--requests 2 --rounds 2 --output-tokens 2 --positions 0";
        place.run(
            &format!("bench p.toml {work} --out {out} --backend a={}", engine.url),
            status,
        );
        assert!(
            place
                .run(&format!("report {out}"), status)
                .contains("% of requests met the SLOs")
        );
    }
}
