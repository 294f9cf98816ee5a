//! Bisects for the highest rate, the most users or the fewest replicas at which each backend meets the SLOs.

use paceline_run::profile::{Bracket, SearchRange};

/// A rate or a number of users, and whether a backend met the SLOs there.
#[derive(Clone, Copy)]
struct Probe {
    size: f64,
    is_met: bool,
}

pub(super) struct Search {
    range: SearchRange,
    /// By backend.
    probes: Vec<Vec<Probe>>,
}

impl Search {
    pub(super) fn new(range: SearchRange, backends: usize) -> Self {
        Self {
            range,
            probes: vec![Vec::new(); backends],
        }
    }

    /// The next size of load, and every backend that has something to learn from it.
    pub(super) fn next(&self) -> Option<(f64, Vec<usize>)> {
        let backends = 0..self.probes.len();
        let size = backends
            .clone()
            .find_map(|backend| self.range.next(self.bracket(backend)))?;
        let learns = |&backend: &usize| {
            let bracket = self.bracket(backend);
            self.range.next(bracket).is_some() && bracket.surrounds(size)
        };
        Some((size, backends.filter(learns).collect()))
    }

    /// Each backend with the sizes at the ends of its bracket.
    pub(super) fn ends(&self) -> impl Iterator<Item = (usize, f64)> {
        (0..self.probes.len()).flat_map(|backend| {
            let Bracket { met, missed } = self.bracket(backend);
            met.into_iter()
                .chain(missed)
                .map(move |size| (backend, size))
        })
    }

    /// Replaces what fewer rounds had shown at this size.
    pub(super) fn note(&mut self, backend: usize, size: f64, is_met: bool) {
        self.probes[backend].retain(|probe| probe.size != size);
        self.probes[backend].push(Probe { size, is_met });
    }

    fn bracket(&self, backend: usize) -> Bracket {
        let sizes = |is_met: bool| {
            let probes = self.probes[backend].iter();
            probes
                .filter(move |probe| probe.is_met == is_met)
                .map(|probe| probe.size)
        };
        let missed = sizes(false).reduce(f64::min);
        let is_below_the_miss = |size: &f64| missed.is_none_or(|missed| *size < missed);
        let met = sizes(true).filter(is_below_the_miss).reduce(f64::max);
        Bracket { met, missed }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use paceline_run::profile::Over;

    const RANGE: SearchRange = SearchRange {
        min: 1.0,
        max: 100.0,
        over: Over::Rate,
    };

    /// Returns how many loads that took.
    fn bisect(search: &mut Search, capacities: &[f64]) -> usize {
        let mut loads = 0;
        while let Some((rate, backends)) = search.next() {
            for backend in backends {
                search.note(backend, rate, rate <= capacities[backend]);
            }
            loads += 1;
        }
        loads
    }

    #[test]
    fn each_backends_capacity_is_found_in_few_steps() {
        let mut search = Search::new(RANGE, 4);
        let loads = bisect(&mut search, &[7.0, 40.0, 0.5, 500.0]);

        let found = [0, 1, 2, 3].map(|backend| search.bracket(backend).met.unwrap_or(0.0));
        assert!((6.3..=7.0).contains(&found[0]), "{found:?}");
        assert!((36.0..=40.0).contains(&found[1]), "{found:?}");
        assert_eq!(found[2..], [0.0, 100.0]);
        assert!(loads <= 18, "{loads} loads");
    }

    #[test]
    fn the_fewest_replicas_are_found_exactly() {
        let range = SearchRange {
            min: 1.0,
            max: 64.0,
            over: Over::Replicas,
        };
        for needed in 1..=65 {
            let share = f64::from(needed).recip();
            let mut search = Search::new(range, 1);
            assert!(bisect(&mut search, &[share]) <= 10);
            assert_eq!(search.bracket(0).met, (needed <= 64).then_some(share));
        }
    }

    #[test]
    fn the_search_goes_on_when_more_rounds_overturn_an_end() {
        let mut search = Search::new(RANGE, 1);
        bisect(&mut search, &[10.0]);
        assert_eq!(search.ends().next(), Some((0, 10.0)));

        search.note(0, 10.0, false);
        bisect(&mut search, &[7.0]);
        assert!((6.3..=7.0).contains(&search.bracket(0).met.unwrap()));
    }
}
