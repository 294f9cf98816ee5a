//! A resumed run is of the same engines, and forgets no failure.

use crate::harness::*;
use crate::recorded::cut_short;

const WORK: &str = "--rounds 3 --requests 5 --output-tokens 2 --warmup 0 --positions 0";

#[test]
fn a_run_is_not_resumed_with_an_edited_command() {
    let place = Place::new();
    let config = managed_sim("a", "--step 1ms");
    place
        .write("c.toml", &config)
        .bench("out", &format!("-c c.toml {WORK}"));
    cut_short(&place, "out", 1);

    place.write("c.toml", config.replace("1ms", "2ms"));
    let printed = unwrapped(&place.run("bench --resume out", 2));
    assert!(
        printed.contains("is not started as it was when the run began"),
        "{printed}"
    );
    assert_eq!(place.lines("out/turns.jsonl").len(), 1);

    place.write("c.toml", config).run("bench --resume out", 0);
    assert_eq!(place.lines("out/turns.jsonl").len(), 3);
}

#[test]
fn the_failures_of_a_crash_are_still_counted_after_resuming() {
    let place = Place::new();
    let address = unused_address();
    let crashing = sim(&format!("--listen {address} --crash-after 8"));
    place.run(
        &format!("bench --out out --backend a={} {WORK}", crashing.url),
        1,
    );
    let failed = place.json("out/summary.json")["results"][0]["failed"].take();
    assert_eq!(failed, 3);

    let _restarted = sim(&format!("--listen {address}"));
    let printed = unwrapped(&place.run("bench --resume out", 0));
    assert!(
        printed.contains("before the run was resumed, `a` was given up on"),
        "{printed}"
    );
    let result = &place.json("out/summary.json")["results"][0];
    assert_eq!([&result["failed"], &result["exact"]], [3, 15]);
}
