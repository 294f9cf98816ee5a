//! Bisects for the highest rate, or the most users, at which each backend meets the SLOs.

use crate::profile::{Over, SearchRange};

/// The search ends when a rate that passes and one that fails are this close.
const RESOLUTION: f64 = 1.1;

#[derive(Clone, Copy, Default)]
struct Bracket {
    passed: Option<f64>,
    failed: Option<f64>,
}

pub(crate) struct Search {
    range: SearchRange,
    brackets: Vec<Bracket>,
}

impl Search {
    pub(crate) fn new(range: SearchRange, backends: usize) -> Self {
        Self {
            range,
            brackets: vec![Bracket::default(); backends],
        }
    }

    /// The next rate, and every backend that has something to learn from it.
    pub(crate) fn next(&self) -> Option<(f64, Vec<usize>)> {
        let rate = self
            .brackets
            .iter()
            .find_map(|bracket| self.wanted(bracket))?;
        let learns = |bracket: &Bracket| {
            self.wanted(bracket).is_some()
                && bracket.passed < Some(rate)
                && bracket.failed.is_none_or(|failed| rate < failed)
        };
        Some((
            rate,
            (0..self.brackets.len())
                .filter(|&backend| learns(&self.brackets[backend]))
                .collect(),
        ))
    }

    pub(crate) fn note(&mut self, backend: usize, rate: f64, passed: bool) {
        let bracket = &mut self.brackets[backend];
        *(if passed {
            &mut bracket.passed
        } else {
            &mut bracket.failed
        }) = Some(rate);
    }

    fn wanted(&self, bracket: &Bracket) -> Option<f64> {
        let Some(low) = bracket.passed else {
            return bracket.failed.is_none().then_some(self.range.min);
        };
        let high = bracket.failed.unwrap_or(self.range.max);
        if self.range.over == Over::Users {
            let middle = (low * high).sqrt().round().max(low + 1.0);
            if middle < high && high / low > RESOLUTION.sqrt() {
                return Some(middle);
            }
        } else if high / low > RESOLUTION {
            // Three digits make a rate that reads well.
            return format!("{:.2e}", (low * high).sqrt()).parse().ok();
        }
        // The top of the range is tried last, since it is the likeliest to swamp an engine.
        (bracket.failed.is_none() && low < high).then_some(high)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_backends_capacity_is_found_in_few_steps() {
        let capacities = [7.0, 40.0, 0.5, 500.0];
        let (mut search, mut steps) = (
            Search::new(
                SearchRange {
                    min: 1.0,
                    max: 100.0,
                    over: Over::Rate,
                },
                4,
            ),
            0,
        );
        while let Some((rate, backends)) = search.next() {
            backends
                .into_iter()
                .for_each(|backend| search.note(backend, rate, rate <= capacities[backend]));
            steps += 1;
        }
        let found: Vec<f64> = search
            .brackets
            .iter()
            .map(|bracket| bracket.passed.unwrap_or(0.0))
            .collect();
        assert!(
            (6.3..=7.0).contains(&found[0]) && (36.0..=40.0).contains(&found[1]),
            "{found:?}"
        );
        assert_eq!(found[2..], [0.0, 100.0]);
        assert!(steps <= 18, "{steps} steps");
    }
}
