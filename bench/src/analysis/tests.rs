//! Verdicts on simulated timings with noise and drift, through the same code as a real run's.

use jiff::Timestamp;
use paceline_protocol::Record;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rand_distr::StandardNormal;

use super::{Entry, GateOutcome, Run, Sample, Verdict, gate, interval, verdict};
use crate::metric::{Latency, Metric};

const TRIALS: u64 = 1000;

/// Each turn is off by 3% at random, each request by 5%, and the machine slows by 1% a turn.
fn simulate(seed: u64, slowdown: f64, rounds: u32) -> Run {
    simulate_all(seed, &[("a", 1.0), ("b", slowdown)], rounds)
}

fn simulate_all(seed: u64, engines: &[(&str, f64)], rounds: u32) -> Run {
    let (mut rng, mut run, mut drift) = (ChaCha8Rng::seed_from_u64(seed), Run::default(), 1.0);
    let mut noise = |size: f64| (size * rng.sample::<f64, _>(StandardNormal)).exp();
    for round in 0..rounds {
        for place in 0..engines.len() {
            let (name, speed) = engines[(place + round as usize) % engines.len()];
            drift *= 1.01;
            let level = 100.0 * speed * drift * noise(0.03);
            for _ in 0..20 {
                let mut record = Record::new(String::new(), name, "m", Timestamp::UNIX_EPOCH);
                (record.round, record.load, record.ttft_ms) = (
                    Some(round),
                    Some(Default::default()),
                    Some(level * noise(0.05)),
                );
                run.add(&record, None);
            }
        }
    }
    run.finish();
    run
}

fn share_of(wanted: &[Verdict], slowdown: f64) -> f64 {
    let verdicts = (0..TRIALS).map(|seed| {
        let run = simulate(seed, slowdown, 5);
        let [a, b] = [0, 1].map(|position| Entry {
            run: &run,
            cell: &run.cells[position],
        });
        verdict::compare(a, b, Metric::median(Latency::Ttft))
            .unwrap()
            .verdict
    });
    let share = verdicts.filter(|verdict| wanted.contains(verdict)).count() as f64 / TRIALS as f64;
    println!("{wanted:?} at {slowdown}×: {share}");
    share
}

/// 5%, and two standard errors of a share of 1,000 trials.
const FALSE_VERDICT_LIMIT: f64 = 0.064;

#[test]
fn equal_engines_seldom_get_a_verdict() {
    assert!(
        share_of(
            &[Verdict::Better, Verdict::Worse, Verdict::NotComparable],
            1.0
        ) <= FALSE_VERDICT_LIMIT
    );
}

#[test]
fn four_equal_engines_seldom_have_a_winner_and_a_faster_one_is_found() {
    let share = |speed| {
        let winners = (0..TRIALS).filter_map(|seed| {
            let run = simulate_all(seed, &[("a", 1.0), ("b", 1.0), ("c", speed), ("d", 1.0)], 5);
            super::ranking::rank(
                &Vec::from_iter(run.entries()),
                Metric::median(Latency::Ttft),
            )?
            .winner
        });
        let share = winners
            .filter(|winner| speed == 1.0 || winner == "c")
            .count() as f64
            / TRIALS as f64;
        println!("a winner among four, one at {speed}×: {share}");
        share
    };
    assert!(share(1.0) <= 0.05 && share(0.85) >= 0.9);
}

#[test]
fn a_tenth_slower_is_nearly_always_found() {
    assert!(share_of(&[Verdict::Worse], 1.1) >= 0.9);
}

#[test]
fn a_gate_of_a_tenth_passes_an_unchanged_engine_and_fails_one_a_fifth_slower() {
    let failures = |slowdown| {
        let fails = |&seed: &u64| {
            let run = simulate(seed, slowdown, 5);
            let [saved, now] = [0, 1].map(|position| Entry {
                run: &run,
                cell: &run.cells[position],
            });
            gate::compare(saved, now, Metric::median(Latency::Ttft), 0.1)
                .unwrap()
                .outcome
                == GateOutcome::Fail
        };
        let share = (0..TRIALS).filter(fails).count() as f64 / TRIALS as f64;
        println!("a gate of 10% fails at {slowdown}×: {share}");
        share
    };
    assert!(failures(1.0) <= 0.05 && failures(1.1) <= FALSE_VERDICT_LIMIT && failures(1.2) >= 0.9);
}

#[test]
fn going_on_until_the_interval_is_narrow_reaches_it_and_adds_no_false_verdicts() {
    let mut false_verdicts = 0;
    for seed in 0..TRIALS {
        let mut logs = ChaCha8Rng::seed_from_u64(seed)
            .sample_iter(StandardNormal)
            .map(|noise: f64| 0.04 * noise);
        let mut seen: Vec<f64> = logs.by_ref().take(5).collect();
        seen.extend(logs.take((interval::rounds_for(&seen, 0.02) as usize).saturating_sub(5)));
        let (ratio, Some([low, high])) = interval::ratio(&seen, Some(5)).unwrap() else {
            panic!("no interval")
        };
        assert!(high / ratio <= 1.02 + 1e-9);
        false_verdicts += u64::from(!(low..=high).contains(&1.0));
    }
    println!("false verdicts with a precision target: {false_verdicts} of {TRIALS}");
    assert!(false_verdicts as f64 / TRIALS as f64 <= FALSE_VERDICT_LIMIT);
}

#[test]
fn the_interval_matches_a_worked_example() {
    // Mean log -0.2, s 0.1, t(4) 2.7764: exp(-0.2 ± 0.12417).
    let logs = [-0.3, -0.3, -0.2, -0.1, -0.1];
    let (ratio, Some([low, high])) = interval::ratio(&logs, None).unwrap() else {
        panic!("no interval")
    };
    assert!(
        [(ratio, 0.81873), (low, 0.72313), (high, 0.92697)]
            .iter()
            .all(|(seen, expected)| (seen - expected).abs() < 1e-4)
    );
    assert_eq!(interval::ratio(&logs[..1], None).unwrap().1, None);
}

#[test]
fn percentiles_interpolate_between_samples() {
    let sample = Sample::Sorted(&[10.0, 20.0, 30.0, 50.0]);
    assert_eq!(
        [0.0, 0.5, 1.0].map(|quantile| sample.quantile(quantile)),
        [Some(10.0), Some(25.0), Some(50.0)]
    );
    assert_eq!(Sample::Sorted(&[]).quantile(0.5), None);
}
