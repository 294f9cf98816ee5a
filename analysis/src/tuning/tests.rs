//! A tune's decision, on final rounds whose speeds are chosen.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use paceline_protocol::Record;
use paceline_run::profile::{Profile, Slo, Step};
use paceline_run::store::{Attempt, BackendFacts, Candidate, Manifest, RunKind, TrialResult};

use super::{TuneOutcome, Tuning};
use crate::read::run::Run;

/// How long a finalist's requests take in each of three rounds, in milliseconds.
type Rounds = [f64; 3];

const STEADY: Rounds = [100.0, 101.0, 99.0];
const ALSO_STEADY: Rounds = [100.5, 100.0, 99.5];
const ERRATIC: Rounds = [70.0, 130.0, 95.0];
const TWICE_AS_FAST: Rounds = [50.0, 51.0, 50.5];

/// A tune between `first`, which is its baseline, and `second`, with `slo_ms` as the limit on a request's time.
fn finals(first: Rounds, second: Rounds, slo_ms: Option<u64>) -> Run {
    let profile = Profile {
        slo: slo_ms.map(|millis| Slo {
            e2e: Some(Duration::from_millis(millis)),
            ..Slo::default()
        }),
        ..Profile::default()
    };
    let mut manifest = Manifest::new(RunKind::Tune, profile, Vec::new(), false);
    let mut attempts = Vec::new();
    for name in ["first", "second"] {
        manifest.backends.push(BackendFacts {
            name: name.to_owned(),
            ..BackendFacts::default()
        });
        manifest.candidates.push(candidate(name));
        attempts.push(trial(name));
    }

    let mut run = Run {
        manifest: Some(manifest),
        attempts,
        ..Run::default()
    };
    for (name, rounds) in [("first", first), ("second", second)] {
        for (round, e2e_ms) in (0..).zip(rounds) {
            for number in 0..10 {
                run.add(&request(name, round, number, e2e_ms), None);
            }
        }
    }
    run.finish();
    run
}

fn candidate(name: &str) -> Candidate {
    Candidate {
        name: name.to_owned(),
        backend: name.to_owned(),
        settings: Default::default(),
    }
}

fn trial(name: &str) -> Attempt {
    let result = TrialResult::Measured {
        score: 1.0,
        load: Step::default(),
        is_ineligible: false,
    };
    Attempt::new(name, result)
}

/// It starts when the one before it has ended.
fn request(backend: &str, round: u32, number: u32, e2e_ms: f64) -> Record {
    let since_start = SignedDuration::from_secs_f64(f64::from(number) * e2e_ms / 1e3);
    let mut record = Record::new(
        String::new(),
        backend,
        "m",
        Timestamp::UNIX_EPOCH + since_start,
    );
    record.round = Some(round);
    record.e2e_ms = Some(e2e_ms);
    record.output_tokens = Some(10);
    record
}

#[test]
fn each_outcome_has_its_winner_and_its_best() {
    use TuneOutcome::{BaselineBest, BestEligible, Equal, Gain, NoneEligible, TooNoisy};
    for (first, second, slo_ms, outcome, best) in [
        (STEADY, TWICE_AS_FAST, None, Gain, Some("second")),
        (TWICE_AS_FAST, STEADY, None, BaselineBest, Some("first")),
        (STEADY, ALSO_STEADY, None, Equal, Some("first")),
        (STEADY, ERRATIC, None, TooNoisy, Some("first")),
        (TWICE_AS_FAST, STEADY, Some(75), BestEligible, Some("first")),
        (STEADY, TWICE_AS_FAST, Some(20), NoneEligible, None),
    ] {
        let tuning = Tuning::of(&finals(first, second, slo_ms)).unwrap();
        assert_eq!(tuning.outcome, outcome, "{}", tuning.sentence);
        assert_eq!(tuning.best.as_deref(), best, "{outcome:?}");

        let winner = tuning.winner.map(|winner| winner.name);
        let is_confirmed = matches!(outcome, Gain | BaselineBest | BestEligible);
        assert_eq!(
            winner.as_deref(),
            best.filter(|_| is_confirmed),
            "{outcome:?}"
        );
    }
}

#[test]
fn the_gain_is_that_of_the_final_rounds() {
    let tuning = Tuning::of(&finals(STEADY, TWICE_AS_FAST, None)).unwrap();
    let gain = tuning.gain.unwrap();
    assert!((gain - 100.0 / 50.5).abs() < 1e-3, "{gain}");
}

#[test]
fn a_tune_that_was_stopped_chooses_nothing() {
    let mut run = finals(STEADY, TWICE_AS_FAST, None);
    run.stopped_early = true;

    let tuning = Tuning::of(&run).unwrap();
    assert_eq!(tuning.outcome, TuneOutcome::Unfinished);
    assert_eq!(tuning.best, None);
}

#[test]
fn an_untried_candidate_leaves_a_gain_standing_and_the_baseline_unconfirmed() {
    for (first, second, outcome) in [
        (STEADY, TWICE_AS_FAST, TuneOutcome::Gain),
        (TWICE_AS_FAST, STEADY, TuneOutcome::Unfinished),
    ] {
        let mut run = finals(first, second, None);
        let manifest = run.manifest.as_mut().unwrap();
        manifest.candidates.push(candidate("untried"));

        let tuning = Tuning::of(&run).unwrap();
        assert_eq!(tuning.outcome, outcome);
        assert_eq!(tuning.winner.is_some(), outcome == TuneOutcome::Gain);
        assert!(
            tuning.sentence.contains("only 2 of 3"),
            "{}",
            tuning.sentence
        );
    }
}
