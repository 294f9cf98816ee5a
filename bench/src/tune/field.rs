//! Which candidates are still in the running.

use crate::store::{Attempt, Showing};

/// How many meet the first candidate at the end.
pub(super) const FINALISTS: usize = 2;
/// For each stage: the share of the leader's score that keeps a candidate in, and the most of the field that stays.
const CUTS: [(f64, f64); 3] = [(0.75, 1.0 / 3.0), (0.85, 0.5), (0.9, 0.0)];
pub(super) const STAGES: u32 = CUTS.len() as u32;

/// Those of `names` that have never failed, best first by the mean of their trials up to `stage`.
pub(super) fn standings<'a>(
    names: &[&'a str],
    attempts: &[Attempt],
    stage: u32,
) -> Vec<(&'a str, f64)> {
    let mean = |&name: &&'a str| {
        let own = attempts
            .iter()
            .filter(|attempt| attempt.name == name && attempt.stage <= stage);
        let score = |attempt: &Attempt| {
            if let Showing::Measured { score, .. } = attempt.result {
                Some(score)
            } else {
                None
            }
        };
        let scores: Vec<f64> = own.map(score).collect::<Option<_>>()?;
        (!scores.is_empty()).then(|| (name, scores.iter().sum::<f64>() / scores.len() as f64))
    };
    let mut standings = Vec::from_iter(names.iter().filter_map(mean));
    standings.sort_by(|a, b| b.1.total_cmp(&a.1));
    standings
}

/// Those that go on after a stage.
pub(super) fn survivors<'a>(names: &[&'a str], attempts: &[Attempt], stage: u32) -> Vec<&'a str> {
    let (standings, (share, kept)) = (standings(names, attempts, stage), CUTS[stage as usize]);
    let close = standings
        .iter()
        .filter(|(_, score)| *score >= share * standings[0].1);
    close
        .take(((standings.len() as f64 * kept).ceil() as usize).max(FINALISTS))
        .map(|(name, _)| *name)
        .collect()
}
