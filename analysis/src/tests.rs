//! Verdicts on simulated timings with noise and drift, through the same code as a real run's.

use std::sync::LazyLock;

use jiff::Timestamp;
use paceline_protocol::Record;
use paceline_run::metric::{Latency, Metric};
use paceline_run::profile::{Profile, Step};
use paceline_run::store::{EngineStart, Manifest, RunKind};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rand_distr::StandardNormal;

use crate::compare::{Coverage, Decision, compare_with_history};
use crate::results::ranking::rank;
use crate::{Entry, Margin, Run, Sample, Verdict, shifts};

const TRIALS: u64 = 1000;
/// 5%, and two standard errors of a share of 1,000 trials.
const FALSE_VERDICT_LIMIT: f64 = 0.064;
const ROUNDS: u32 = 5;

static MANIFEST: LazyLock<Manifest> =
    LazyLock::new(|| Manifest::new(RunKind::Bench, Profile::default(), Vec::new(), false));

/// How far things differ by chance, each as a share.
#[derive(Clone, Copy)]
struct Machine {
    measurement_noise: f64,
    start_noise: f64,
    run_noise: f64,
    /// How much slower it gets with each measurement.
    drift: f64,
    /// Which start of an engine serves each round.
    starts: [u32; ROUNDS as usize],
}

const DRIFTING: Machine = Machine {
    measurement_noise: 0.03,
    start_noise: 0.0,
    run_noise: 0.0,
    drift: 0.01,
    starts: [0, 1, 2, 3, 4],
};
const LUCKY_STARTS: Machine = Machine {
    measurement_noise: 0.005,
    start_noise: 0.1,
    drift: 0.0,
    ..DRIFTING
};

impl Machine {
    /// One backend for each slowdown, named by its position.
    fn run(self, seed: u64, slowdowns: &[f64]) -> Run {
        let mut rng = ChaCha8Rng::seed_from_u64(seed);
        let mut noise = |size: f64| (size * rng.sample::<f64, _>(StandardNormal)).exp();
        let mut timing = 100.0 * noise(self.run_noise);
        let mut luck = vec![[0.0; ROUNDS as usize]; slowdowns.len()];
        for start in luck.iter_mut().flatten() {
            *start = noise(self.start_noise);
        }

        let mut run = Run {
            manifest: Some(MANIFEST.clone()),
            ..Run::default()
        };
        for round in 0..ROUNDS {
            let start = self.starts[round as usize];
            for place in 0..slowdowns.len() {
                let backend = (place + round as usize) % slowdowns.len();
                timing *= 1.0 + self.drift;
                let level = timing
                    * slowdowns[backend]
                    * luck[backend][start as usize]
                    * noise(self.measurement_noise);
                for _ in 0..20 {
                    run.add(&record(backend, round, level * noise(0.05)), None);
                }
                run.cells[backend]
                    .rounds
                    .get_mut(&round)
                    .unwrap()
                    .engine_start = Some(EngineStart(start));
            }
        }
        run.finish();
        run
    }

    fn decide(self, seed: u64, slowdown: f64, margin: Margin) -> Decision {
        let run = self.run(seed, &[1.0, slowdown]);
        let entries: Vec<Entry> = run.entries().collect();
        compare_with_history(&[], entries[0], entries[1], ttft(), margin).unwrap()
    }

    fn share_of(self, verdicts: &[Verdict], slowdown: f64, margin: Margin) -> f64 {
        let label = format!(
            "{verdicts:?} at {slowdown}×, {margin:?}, start noise {}",
            self.start_noise
        );
        share(&label, |seed| {
            verdicts.contains(&self.decide(seed, slowdown, margin).verdict)
        })
    }
}

fn record(backend: usize, round: u32, ttft_ms: f64) -> Record {
    let mut record = Record::new(
        String::new(),
        &backend.to_string(),
        "m",
        Timestamp::UNIX_EPOCH,
    );
    record.round = Some(round);
    record.ttft_ms = Some(ttft_ms);
    Step::default().stamp(&mut record);
    record
}

fn ttft() -> Metric {
    Metric::median(Latency::Ttft)
}

fn share(label: &str, holds: impl Fn(u64) -> bool) -> f64 {
    let share = (0..TRIALS).filter(|&seed| holds(seed)).count() as f64 / TRIALS as f64;
    println!("{label}: {share}");
    share
}

const A_DIFFERENCE: &[Verdict] = &[Verdict::Better, Verdict::Worse];

#[test]
fn equal_engines_seldom_get_a_verdict() {
    for machine in [DRIFTING, LUCKY_STARTS] {
        assert!(machine.share_of(A_DIFFERENCE, 1.0, Margin::ANY_DIFFERENCE) <= 0.05);
    }
}

#[test]
fn rounds_that_share_a_start_count_as_one_sample() {
    let sharing = Machine {
        starts: [0, 1, 1, 2, 2],
        ..LUCKY_STARTS
    };
    assert!(sharing.share_of(A_DIFFERENCE, 1.0, Margin::ANY_DIFFERENCE) <= 0.05);
    assert_eq!(sharing.decide(0, 1.0, Margin::ANY_DIFFERENCE).samples, 3);

    let never_restarted = Machine {
        starts: [0; 5],
        ..LUCKY_STARTS
    };
    assert_eq!(
        never_restarted
            .decide(0, 1.0, Margin::ANY_DIFFERENCE)
            .coverage,
        Coverage::Processes
    );
}

#[test]
fn a_true_difference_of_three_times_the_noise_is_mostly_found() {
    assert!(DRIFTING.share_of(&[Verdict::Worse], 1.1, Margin::ANY_DIFFERENCE) >= 0.8);
    assert!(LUCKY_STARTS.share_of(&[Verdict::Worse], 1.3, Margin::ANY_DIFFERENCE) >= 0.8);
}

#[test]
fn four_equal_engines_seldom_have_a_winner_and_a_faster_one_is_found() {
    let winner = |seed, slowdown| {
        let run = DRIFTING.run(seed, &[1.0, 1.0, slowdown, 1.0]);
        let entries: Vec<Entry> = run.entries().collect();
        rank(&entries, ttft())?.winner
    };
    assert!(
        share("a winner among four equals", |seed| winner(seed, 1.0)
            .is_some())
            <= 0.05
    );
    assert!(
        share("the winner at 0.85×", |seed| winner(seed, 0.85).as_deref()
            == Some("2"))
            >= 0.9
    );
}

#[test]
fn a_gate_of_a_tenth_passes_an_unchanged_engine_and_fails_one_a_fifth_slower() {
    let failures =
        |slowdown| DRIFTING.share_of(&[Verdict::Worse], slowdown, Margin::Regression(0.1));
    assert!(failures(1.0) <= 0.05);
    assert!(failures(1.1) <= FALSE_VERDICT_LIMIT);
    assert!(failures(1.2) >= 0.9);
}

#[test]
fn a_gate_learns_from_earlier_runs_how_much_runs_differ() {
    let moody = Machine {
        run_noise: 0.1,
        measurement_noise: 0.01,
        drift: 0.0,
        ..DRIFTING
    };
    let failures = |saved_runs: u64, slowdown: f64| {
        share(
            &format!("a gate on {saved_runs} runs fails at {slowdown}×"),
            |seed| {
                let earlier: Vec<Run> = (0..saved_runs)
                    .map(|number| moody.run(seed * 100 + number, &[1.0]))
                    .collect();
                let now = moody.run(seed * 100 + 99, &[slowdown]);
                let earlier: Vec<Entry> = earlier.iter().flat_map(Run::entries).collect();
                let after = now.entries().next().unwrap();
                let decision = compare_with_history(
                    &earlier[1..],
                    earlier[0],
                    after,
                    ttft(),
                    Margin::Regression(0.05),
                );
                decision.unwrap().verdict == Verdict::Worse
            },
        )
    };
    assert!(failures(1, 1.0) > 0.2, "one run cannot know");
    assert!(failures(8, 1.0) <= 0.05);
    assert!(failures(8, 1.6) >= 0.9);
}

/// The nights at which a trend of twelve nightly runs finds a shift.
fn shifted_nights(seed: u64, slowdown: impl Fn(u64) -> f64) -> Vec<(usize, Verdict)> {
    let nightly = Machine {
        run_noise: 0.05,
        drift: 0.0,
        ..DRIFTING
    };
    let runs: Vec<Run> = (0..12)
        .map(|night| nightly.run(seed * 12 + night, &[slowdown(night)]))
        .collect();
    let entries: Vec<Entry> = runs.iter().flat_map(Run::entries).collect();
    let night_of = |entry: Entry| runs.iter().position(|run| std::ptr::eq(run, entry.run));
    shifts(&entries, ttft())
        .into_iter()
        .map(|shift| (night_of(shift.entry).unwrap(), shift.verdict))
        .collect()
}

#[test]
fn a_trend_finds_the_night_of_a_lasting_change_and_seldom_one_that_is_not_there() {
    let of_200 = |holds: &dyn Fn(u64) -> bool| (0..200).filter(|&seed| holds(seed)).count();
    let in_steady_runs = of_200(&|seed| !shifted_nights(seed, |_| 1.0).is_empty());
    let one_slow_night = |night| if night == 6 { 1.5 } else { 1.0 };
    let after_one_slow_night = of_200(&|seed| !shifted_nights(seed, one_slow_night).is_empty());
    let slower_from_then_on = |night| if night >= 6 { 1.5 } else { 1.0 };
    let found =
        of_200(&|seed| shifted_nights(seed, slower_from_then_on).contains(&(6, Verdict::Worse)));

    println!("false: {in_steady_runs} and {after_one_slow_night}; found: {found}");
    assert!(in_steady_runs <= 10 && after_one_slow_night <= 10);
    assert!(found >= 190);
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
