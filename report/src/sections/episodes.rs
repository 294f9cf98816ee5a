//! What the report on a gateway's log leads with: when it was slow, and what else differed then.

use std::cmp::Reverse;

use paceline_analysis::{Episode, Run, Summary, period};

use crate::layout::table::count;

const MOST_SHOWN: usize = 5;

/// Labelled paragraphs. Empty unless there is a log.
pub(super) fn lines(runs: &[Run], summary: &Summary) -> Vec<(&'static str, String)> {
    let logs = runs.iter().filter(|run| !run.has_rounds);
    let mut lines: Vec<_> = logs.filter_map(|log| Some(("Log", extent(log)?))).collect();
    if lines.is_empty() {
        return lines;
    }

    let mut episodes: Vec<&Episode> = summary.episodes.iter().collect();
    episodes.sort_by_key(|episode| Reverse(episode.slow_requests));
    let shown = episodes.iter().take(MOST_SHOWN);
    lines.extend(shown.map(|episode| ("Episode", episode.sentence.clone())));

    let caution = "What differed at the same time is a lead, and no proof of the cause.";
    lines.push(("Episodes", match episodes.len() {
        0 => "None was found in which requests waited much longer than they usually do in this log.".to_owned(),
        1..=MOST_SHOWN => caution.to_owned(),
        count => format!("These are the largest of {count}, and summary.json has them all. {caution}"),
    }));
    lines
}

fn extent(log: &Run) -> Option<String> {
    let [first, last] = log.span?;
    let requests: u64 = log.cells.iter().map(|cell| cell.requests).sum();
    let failed: u64 = log.cells.iter().map(|cell| cell.failed()).sum();
    Some(format!(
        "{} requests from {}, of which {} failed.",
        count(requests),
        period(first, last),
        count(failed)
    ))
}
