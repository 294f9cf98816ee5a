//! What each value of a setting was worth in a tune's trials, if the settings' effects multiply.

use paceline_run::store::{Attempt, Candidate, TrialResult};
use serde::Serialize;
use statrs::distribution::{ContinuousCDF, StudentsT};

use super::least_squares;
use crate::compare::EQUAL_WITHIN;
use crate::digits::tidy;

/// The chance that any of one table's intervals misses the truth.
const ERROR_RATE: f64 = 0.05;

#[derive(Clone, Debug, Serialize)]
pub struct Effect {
    pub backend: String,
    pub setting: String,
    pub value: toml::Value,
    /// The value that it is set against.
    pub baseline_value: toml::Value,
    /// Above 1 is better.
    pub ratio: f64,
    /// `None` if the trials were too few to show their noise.
    pub interval: Option<[f64; 2]>,
}

impl Effect {
    pub fn helps(&self) -> bool {
        self.interval.is_some_and(|[low, _]| low > 1.0)
    }

    pub fn hurts(&self) -> bool {
        self.interval.is_some_and(|[_, high]| high < 1.0)
    }

    pub fn is_negligible(&self) -> bool {
        let most = 1.0 + EQUAL_WITHIN;
        self.interval
            .is_some_and(|[low, high]| low > 1.0 / most && high < most)
    }
}

/// Against `baseline`, among the candidates of its table. Empty if the trials cannot tell the settings apart.
pub fn effects(
    candidates: &[Candidate],
    baseline: &Candidate,
    attempts: &[Attempt],
) -> Vec<Effect> {
    let mut trials: Vec<(&Candidate, f64)> = Vec::new();
    for candidate in candidates
        .iter()
        .filter(|it| it.backend == baseline.backend)
    {
        for attempt in attempts.iter().filter(|it| it.name == candidate.name) {
            if let TrialResult::Measured { score, .. } = attempt.result
                && score > 0.0
            {
                trials.push((candidate, score.ln()));
            }
        }
    }

    let mut changes: Vec<(&String, &toml::Value)> = Vec::new();
    for (setting, first) in &baseline.settings {
        for value in trials.iter().filter_map(|(it, _)| it.settings.get(setting)) {
            if value != first && !changes.contains(&(setting, value)) {
                changes.push((setting, value));
            }
        }
    }

    let row = |&(candidate, outcome): &(&Candidate, f64)| {
        let has = |&(setting, value): &(&String, &toml::Value)| {
            f64::from(candidate.settings.get(setting) == Some(value))
        };
        (changes.iter().map(has).chain([1.0]).collect(), outcome)
    };
    let Some(fit) = least_squares::fit(&trials.iter().map(row).collect::<Vec<_>>()) else {
        return Vec::new();
    };

    let tail = ERROR_RATE / 2.0 / changes.len().max(1) as f64;
    let student = StudentsT::new(0.0, 1.0, fit.degrees_of_freedom as f64).ok();
    let reach = student.map(|student| student.inverse_cdf(1.0 - tail));
    let effect = |(column, &(setting, value)): (usize, &(&String, &toml::Value))| {
        let centre = fit.coefficients[column];
        let errors = fit.standard_errors.as_ref();
        let margin = errors
            .zip(reach)
            .map(|(errors, reach)| errors[column] * reach);
        Effect {
            backend: baseline.backend.clone(),
            setting: setting.clone(),
            value: value.clone(),
            baseline_value: baseline.settings[setting].clone(),
            ratio: tidy(centre.exp()),
            interval: margin
                .map(|margin| [centre - margin, centre + margin].map(|end| tidy(end.exp()))),
        }
    };
    changes.iter().enumerate().map(effect).collect()
}
