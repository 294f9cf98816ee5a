//! The order of a round's measurements, chosen so that drift in the machine favours no backend and no load.

/// Which measurements of a round follow one another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Grouping {
    /// The backends alternate at one load, so that what is compared is close in time.
    ByLoad,
    /// One backend has all its loads, so that a round starts each engine only once.
    ByBackend,
}

/// Orders `measurements`, each a backend at a load. The backends rotate from round to round, and the loads
/// run forwards and backwards by turns.
pub(super) fn measurements_of_round<B: Copy + PartialEq, L: Copy + PartialEq>(
    round: u32,
    measurements: &[(B, L)],
    grouping: Grouping,
) -> Vec<(B, L)> {
    let mut backends = distinct(measurements.iter().map(|&(backend, _)| backend));
    let shift = round as usize % backends.len().max(1);
    backends.rotate_left(shift);

    let mut loads = distinct(measurements.iter().map(|&(_, load)| load));
    if round % 2 == 1 {
        loads.reverse();
    }

    let mut ordered = measurements.to_vec();
    ordered.sort_by_cached_key(|(backend, load)| {
        let backend_place = backends.iter().position(|other| other == backend);
        let load_place = loads.iter().position(|other| other == load);
        match grouping {
            Grouping::ByLoad => (load_place, backend_place),
            Grouping::ByBackend => (backend_place, load_place),
        }
    });
    ordered
}

fn distinct<T: PartialEq>(items: impl Iterator<Item = T>) -> Vec<T> {
    let mut seen = Vec::new();
    for item in items {
        if !seen.contains(&item) {
            seen.push(item);
        }
    }
    seen
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_backend_and_load_has_the_same_mean_place_in_time() {
        for grouping in [Grouping::ByLoad, Grouping::ByBackend] {
            let all = [(0, 0), (0, 1), (0, 2), (1, 0), (1, 1), (1, 2)];
            let measurements =
                (0..4).flat_map(|round| measurements_of_round(round, &all, grouping));
            let mut sums_of_places = [[0; 3]; 2];
            for (place, (backend, load)) in measurements.enumerate() {
                sums_of_places[backend][load] += place;
            }
            assert_eq!(sums_of_places, [[46; 3]; 2], "{grouping:?}");
        }
    }
}
