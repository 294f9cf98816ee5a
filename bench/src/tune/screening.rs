//! Which combinations to try, of a table that has too many to try them all.
//!
//! Each change is tried alone, then in random mixtures until its effect is known. The changes that help are
//! then put together.

use paceline_analysis::{Effect, effects, trial_standings};
use paceline_run::store::{Attempt, Candidate};
use paceline_workload::Seed;
use rand::seq::SliceRandom;
use toml::Value;

use super::selection::WORTHWHILE;

/// Up to this many combinations are all tried.
pub(super) const MOST_UNSCREENED: usize = 32;
/// Each has half as many mixtures as there are changes.
pub(super) const BATCHES: u64 = 4;
pub(super) const CONTENDERS: usize = 3;
/// A change that alone keeps less of the start's score than this would only slow the mixtures down.
const LEAST_SHARE: f64 = 0.6;

pub(super) struct Screening<'a> {
    /// Of every table.
    pub(super) candidates: &'a [Candidate],
    pub(super) start: &'a Candidate,
}

impl<'a> Screening<'a> {
    /// One for each of the `starts`.
    pub(super) fn of_each(candidates: &'a [Candidate], starts: &[String]) -> Vec<Self> {
        let starts = candidates.iter().filter(|it| starts.contains(&it.name));
        starts.map(|start| Self { candidates, start }).collect()
    }

    pub(super) fn most_trials(single_changes: usize) -> usize {
        // The best so far has had its first.
        single_changes + BATCHES as usize * single_changes.div_ceil(2) + 2 * CONTENDERS - 1
    }

    /// Of a whole tune, if half of the trials that may be needed to settle things are.
    pub(super) fn likely_trials(candidates: &'a [Candidate], starts: &[String]) -> usize {
        let screenings = Self::of_each(candidates, starts);
        let of_screening = |screening: &Self| {
            let single_changes = screening.single_changes().len();
            single_changes.midpoint(Self::most_trials(single_changes))
        };
        let is_screened =
            |it: &&Candidate| screenings.iter().any(|own| own.start.backend == it.backend);
        let others = candidates.len() - candidates.iter().filter(is_screened).count();
        screenings.iter().map(of_screening).sum::<usize>() + others + others / 2
    }

    /// The start, and each candidate that differs from it in one setting.
    pub(super) fn single_changes(&self) -> Vec<&'a str> {
        let mut names = vec![self.start.name.as_str()];
        let neighbours = self.neighbours().map(|it| it.name.as_str());
        names.extend(neighbours.filter(|name| *name != self.start.name));
        names
    }

    /// Each value that is still in appears equally often. Empty once more trials would settle nothing.
    pub(super) fn mixtures(&self, attempts: &[Attempt], seed: Seed) -> Vec<&'a str> {
        let effects = self.effects(attempts);
        let is_known = |effect: &Effect| effect.helps() || effect.hurts() || effect.is_negligible();
        if !effects.is_empty() && effects.iter().all(is_known) {
            return Vec::new();
        }

        let score = |it: &Candidate| Some(trial_standings(&[&it.name], attempts).first()?.score);
        let least = LEAST_SHARE * score(self.start).unwrap_or(0.0);
        let still_in: Vec<&Candidate> = self
            .neighbours()
            .filter(|it| score(it) >= Some(least))
            .collect();
        let count = self.neighbours().count().div_ceil(2);

        let mut rng = seed.rng();
        let mut mixtures = vec![self.start.clone(); count];
        for (setting, first) in &self.start.settings {
            let others = still_in.iter().map(|it| &it.settings[setting]);
            let mut values: Vec<&Value> = others
                .filter(|value| *value != first)
                .chain([first])
                .collect();
            values.shuffle(&mut rng);
            mixtures.shuffle(&mut rng);
            for (mixture, &value) in mixtures.iter_mut().zip(values.iter().cycle()) {
                mixture.settings[setting] = value.clone();
            }
        }
        mixtures.iter().filter_map(|it| self.name_of(it)).collect()
    }

    /// The start with the changes that are shown to help, then with all that seem to, and the best so far.
    pub(super) fn contenders(&self, attempts: &[Attempt]) -> Vec<&'a str> {
        let own = self
            .candidates
            .iter()
            .filter(|it| it.backend == self.start.backend);
        let own: Vec<&str> = own.map(|it| it.name.as_str()).collect();
        let best_so_far = trial_standings(&own, attempts)
            .first()
            .map(|best| best.name);
        let found = [
            self.with_changes(attempts, Effect::helps),
            self.with_changes(attempts, |effect| effect.ratio > 1.0),
            best_so_far,
        ];

        let mut names = Vec::new();
        for name in found.into_iter().flatten() {
            if !names.contains(&name) {
                names.push(name);
            }
        }
        names
    }

    /// The first of the `contenders`, and another if that did clearly better.
    pub(super) fn survivors(contenders: &[&'a str], attempts: &[Attempt]) -> Vec<&'a str> {
        let standings = trial_standings(contenders, attempts);
        let plainest = standings.iter().find(|it| it.name == contenders[0]);
        match (standings.first(), plainest) {
            (Some(leader), Some(plainest))
                if (1.0..WORTHWHILE).contains(&(leader.score / plainest.score)) =>
            {
                vec![plainest.name]
            }
            (Some(leader), Some(plainest)) if leader.name != plainest.name => {
                vec![leader.name, plainest.name]
            }
            (leader, _) => leader.map(|leader| leader.name).into_iter().collect(),
        }
    }

    fn neighbours(&self) -> impl Iterator<Item = &'a Candidate> {
        self.candidates
            .iter()
            .filter(|it| it.is_next_to(self.start))
    }

    fn effects(&self, attempts: &[Attempt]) -> Vec<Effect> {
        effects(self.candidates, self.start, attempts)
    }

    fn with_changes(
        &self,
        attempts: &[Attempt],
        is_wanted: fn(&Effect) -> bool,
    ) -> Option<&'a str> {
        let mut effects = self.effects(attempts);
        effects.sort_by(|first, second| first.ratio.total_cmp(&second.ratio));
        let mut changed = self.start.clone();
        for effect in effects.into_iter().filter(is_wanted) {
            changed.settings[&effect.setting] = effect.value;
        }
        self.name_of(&changed)
    }

    fn name_of(&self, wanted: &Candidate) -> Option<&'a str> {
        let is_it =
            |it: &&Candidate| it.backend == wanted.backend && it.settings == wanted.settings;
        Some(&self.candidates.iter().find(is_it)?.name)
    }
}

#[cfg(test)]
mod tests {
    use paceline_run::profile::Step;
    use paceline_run::store::TrialResult;
    use rand::Rng;

    use super::*;

    /// What turning each of ten settings on does to the score.
    const WORTH: [f64; 10] = [1.0, 1.4, 1.0, 1.0, 0.8, 1.0, 1.0, 1.15, 1.0, 1.0];

    fn true_score(candidate: &Candidate) -> f64 {
        let are_on = candidate
            .settings
            .values()
            .map(|value| value.as_bool().unwrap());
        are_on
            .zip(WORTH)
            .map(|(is_on, worth)| if is_on { worth } else { 1.0 })
            .product()
    }

    #[test]
    fn three_of_ten_settings_are_named_and_put_together_in_a_few_dozen_trials() {
        let combination = |bits: usize| Candidate {
            name: bits.to_string(),
            backend: "a".to_owned(),
            settings: (0..10)
                .map(|bit| (bit.to_string(), (bits >> bit & 1 == 1).into()))
                .collect(),
        };
        let candidates: Vec<Candidate> = (0..1024).map(combination).collect();
        let screening = Screening {
            candidates: &candidates,
            start: &candidates[0],
        };

        let is_right = |&seed: &u64| {
            let mut rng = Seed(seed).rng();
            let mut trial = |name: &str| {
                let result = TrialResult::Measured {
                    score: true_score(&candidates[name.parse::<usize>().unwrap()])
                        * rng.random_range(0.95..1.05),
                    load: Step::default(),
                    is_ineligible: false,
                };
                Attempt::new(name, result)
            };
            let mut attempts: Vec<_> = screening
                .single_changes()
                .into_iter()
                .map(&mut trial)
                .collect();
            for batch in 0..BATCHES {
                let mixtures = screening.mixtures(&attempts, Seed(seed).with("batch", batch));
                attempts.extend(mixtures.into_iter().map(&mut trial));
            }
            assert!(attempts.len() <= 35);

            let effects = screening.effects(&attempts);
            let named = effects.iter().filter(|it| it.helps() || it.hurts());
            named.map(|it| it.setting.as_str()).eq(["1", "4", "7"])
                && screening.contenders(&attempts)[0] == "130"
        };
        let right = (0..100).filter(is_right).count();
        assert!(right >= 90, "{right} of 100");
    }
}
