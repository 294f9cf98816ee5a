//! Which candidates go on after each stage of trials, and which get to the final rounds.

use paceline_analysis::{TrialStanding, trial_noise, trial_standings};
use paceline_run::store::Attempt;

/// How many are compared with the first candidate at the end.
pub(super) const FINALISTS: usize = 2;
pub(super) const STAGES: u32 = 5;
/// A smaller gain is not worth more trials.
pub(super) const WORTHWHILE: f64 = 1.03;

/// Those of `names` that go on after a stage, the best first: whoever may yet prove clearly better than
/// the leader, and the next best unless it is shown to be behind.
pub(super) fn survivors<'a>(names: &[&'a str], attempts: &[Attempt], stage: u32) -> Vec<&'a str> {
    // A resumed tune has later attempts too, and must make the same cut as before.
    let so_far: Vec<Attempt> = attempts
        .iter()
        .filter(|attempt| attempt.stage <= stage)
        .cloned()
        .collect();
    let standings = trial_standings(names, &so_far);
    let noise = trial_noise(&so_far);

    let stays = |&(place, standing): &(usize, &TrialStanding)| {
        let ratio = if place < FINALISTS { 1.0 } else { WORTHWHILE };
        standing.may_reach(&standings[0], ratio, noise)
    };
    let staying = standings.iter().enumerate().filter(stays);
    staying.map(|(_, standing)| standing.name).collect()
}

/// The baseline, which is the first of `all` that never failed, and then the best of the `survivors`.
/// The baseline always gets a rival if there is one, since trials alone confirm nothing.
pub(super) fn finalists<'a>(
    all: &[&'a str],
    survivors: &[&'a str],
    attempts: &[Attempt],
) -> Vec<&'a str> {
    let best_first: Vec<&str> = trial_standings(all, attempts)
        .iter()
        .map(|standing| standing.name)
        .collect();
    let Some(&baseline) = all.iter().find(|name| best_first.contains(name)) else {
        return Vec::new();
    };

    let mut finalists = vec![baseline];
    finalists.extend(
        survivors
            .iter()
            .take(FINALISTS)
            .filter(|&&name| name != baseline),
    );
    if finalists.len() == 1 {
        finalists.extend(best_first.iter().find(|&&name| name != baseline));
    }
    finalists
}

#[cfg(test)]
mod tests {
    use super::*;
    use paceline_run::profile::Step;
    use paceline_run::store::TrialResult;

    fn measured(name: &str, score: f64, is_ineligible: bool) -> Attempt {
        let result = TrialResult::Measured {
            score,
            load: Step::default(),
            is_ineligible,
        };
        Attempt::new(name, result)
    }

    #[test]
    fn a_baseline_far_ahead_still_meets_the_next_best() {
        let all = ["first", "slow", "slower"];
        let attempts = [
            measured("first", 9.0, false),
            measured("slow", 2.0, false),
            measured("slower", 1.0, false),
        ];
        let survivors = survivors(&all, &attempts, 0);
        assert_eq!(survivors, ["first"]);
        assert_eq!(finalists(&all, &survivors, &attempts), ["first", "slow"]);
    }

    #[test]
    fn a_candidate_that_keeps_the_slo_goes_before_faster_ones_that_miss_it() {
        let all = ["first", "fast", "faster", "steady"];
        let attempts = [
            measured("first", 8.0, true),
            measured("fast", 9.0, true),
            measured("faster", 10.0, true),
            measured("steady", 2.0, false),
        ];
        assert_eq!(survivors(&all, &attempts, 0)[..2], ["steady", "faster"]);
    }

    #[test]
    fn nobody_is_dropped_until_the_trials_show_that_it_cannot_be_clearly_best() {
        let all = ["a", "b", "c", "d", "slow"];
        let stage_of = |scores: [f64; 5]| {
            let scored = all.into_iter().zip(scores);
            scored.map(|(name, score)| measured(name, score, false))
        };
        let after = |second: [f64; 5]| {
            let first = stage_of([100.0, 99.9, 99.0, 92.0, 60.0]);
            let attempts: Vec<_> = first.chain(stage_of(second)).collect();
            assert_eq!(survivors(&all, &attempts[..5], 0), all[..4]);
            survivors(&all, &attempts, 0)
        };
        assert_eq!(after([100.5, 100.4, 99.4, 92.3, 60.0]), ["a", "b"]);
        assert_eq!(
            after([112.0, 90.0, 110.0, 105.0, 66.0]),
            ["a", "c", "d", "b"]
        );
    }
}
