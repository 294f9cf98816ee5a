//! Whether the latencies of a round on a schedule kept rising, as they do behind a growing queue.

/// Enough to see a trend in, and few enough to compare all pairs.
const MAX_POINTS: usize = 64;
/// Mann and Kendall's statistic, in standard deviations, that chance reaches once in a hundred times.
const SIGNIFICANT: f64 = 2.3;
/// An engine that is 2% short of the rate falls behind by this much.
const SMALLEST_SLOPE: f64 = 0.02;
const SMALLEST_RISE_MS: f64 = 10.0;

/// One request.
pub(crate) struct Point {
    pub(crate) start_ms: f64,
    pub(crate) latency_ms: f64,
}

/// `points` are in order of start. `by_chance_ms` is how far random arrivals alone can move the wait.
pub(crate) fn is_rising(points: &[Point], by_chance_ms: f64) -> bool {
    let stride = points.len().div_ceil(MAX_POINTS).max(1);
    let points: Vec<&Point> = points.iter().step_by(stride).collect();
    let [first, .., last] = points[..] else {
        return false;
    };

    // Mann and Kendall's test: do more pairs rise than chance would have it?
    let mut slopes = slopes_of_all_pairs(&points);
    let concordance: f64 = slopes
        .iter()
        .map(|&slope| if slope > 0.0 { 1.0 } else { -1.0 })
        .sum();
    let count = points.len() as f64;
    let deviation = (count * (count - 1.0) * (2.0 * count + 5.0) / 18.0).sqrt();
    if concordance < SIGNIFICANT * deviation {
        return false;
    }

    // Theil and Sen's slope is the median, which a stall does not move.
    let middle = slopes.len() / 2;
    let (_, &mut slope, _) = slopes.select_nth_unstable_by(middle, f64::total_cmp);
    let rise_ms = slope * (last.start_ms - first.start_ms);
    slope >= SMALLEST_SLOPE && rise_ms >= by_chance_ms.max(SMALLEST_RISE_MS)
}

/// For a trace, whose own bursts come and go: its second half rises, or all of it does and its last
/// quarter is the slowest.
pub(crate) fn is_rising_at_the_end(points: &[Point]) -> bool {
    let median = |quarter: &[Point]| {
        let mut latencies: Vec<f64> = quarter.iter().map(|point| point.latency_ms).collect();
        latencies.sort_by(f64::total_cmp);
        latencies[latencies.len() / 2]
    };
    let medians: Vec<f64> = points
        .rchunks(points.len().div_ceil(4).max(1))
        .map(median)
        .collect();
    let ends_slowest = medians.iter().all(|&other| other <= medians[0]);
    is_rising(&points[points.len() / 2..], 0.0) || (ends_slowest && is_rising(points, 0.0))
}

fn slopes_of_all_pairs(points: &[&Point]) -> Vec<f64> {
    let mut slopes = Vec::new();
    for (position, earlier) in points.iter().enumerate() {
        for later in &points[position + 1..] {
            let between_ms = later.start_ms - earlier.start_ms;
            if between_ms > 0.0 {
                slopes.push((later.latency_ms - earlier.latency_ms) / between_ms);
            }
        }
    }
    slopes
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};

    use super::*;

    /// Of 200 rounds of 100 Poisson arrivals at one server that takes 100 ms.
    fn rising_rounds(gap_ms: f64) -> usize {
        let is_overloaded = |&seed: &u64| {
            let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(seed);
            let mut now = 0.0;
            let mut free_at = 0.0f64;
            let points: Vec<_> = (0..100)
                .map(|_| {
                    now += gap_ms * rng.sample::<f64, _>(rand_distr::Exp1);
                    free_at = free_at.max(now) + 100.0;
                    Point {
                        start_ms: now,
                        latency_ms: free_at - now,
                    }
                })
                .collect();
            is_rising(&points, 3.0 * gap_ms)
        };
        (0..200).filter(is_overloaded).count()
    }

    #[test]
    fn a_queue_that_grows_is_told_from_one_that_only_wanders() {
        assert!(rising_rounds(100.0 / 0.6) <= 4);
        assert!(rising_rounds(100.0 / 1.4) >= 190);
        let stalled: Vec<_> = (0..100)
            .map(|at| Point {
                start_ms: f64::from(at) * 25.0,
                latency_ms: if at > 85 { 900.0 } else { 20.0 },
            })
            .collect();
        assert!(!is_rising(&stalled, 0.0));
    }
}
