//! Which candidates go on after each stage of trials, and which get to the final rounds.

use paceline_analysis::{TrialStanding, trial_standings};
use paceline_run::store::Attempt;

/// How many are compared with the first candidate at the end.
pub(super) const FINALISTS: usize = 2;
pub(super) const STAGES: u32 = CUTS.len() as u32;

/// Who stays in after a stage.
struct Cut {
    /// The share of the leader's score that a candidate needs.
    least_score: f64,
    /// The share of the candidates that may stay, beyond [`FINALISTS`].
    most_candidates: f64,
}

const CUTS: [Cut; 3] = [
    Cut {
        least_score: 0.75,
        most_candidates: 1.0 / 3.0,
    },
    Cut {
        least_score: 0.85,
        most_candidates: 0.5,
    },
    Cut {
        least_score: 0.9,
        most_candidates: 0.0,
    },
];

/// Those of `names` that go on after a stage, the best first.
pub(super) fn survivors<'a>(names: &[&'a str], attempts: &[Attempt], stage: u32) -> Vec<&'a str> {
    // A resumed tune has later attempts too, and must make the same cut as before.
    let so_far: Vec<Attempt> = attempts
        .iter()
        .filter(|attempt| attempt.stage <= stage)
        .cloned()
        .collect();
    let standings = trial_standings(names, &so_far);
    let cut = &CUTS[stage as usize];

    let is_close =
        |standing: &&TrialStanding| standing.score >= cut.least_score * standings[0].score;
    let room = (standings.len() as f64 * cut.most_candidates).ceil() as usize;
    let staying = standings.iter().filter(is_close).take(room.max(FINALISTS));
    staying.map(|standing| standing.name).collect()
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
    use paceline_run::store::{FORMAT, TrialResult};

    fn measured(name: &str, score: f64, is_ineligible: bool) -> Attempt {
        let result = TrialResult::Measured {
            score,
            load: Step::default(),
            is_ineligible,
        };
        Attempt {
            format: FORMAT,
            name: name.to_owned(),
            stage: 0,
            seconds: 1.0,
            result,
        }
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
        assert_eq!(survivors(&all, &attempts, 0), ["steady", "faster"]);
    }
}
