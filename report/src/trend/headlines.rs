//! What became of one backend over its runs, in sentences.

use indexmap::IndexMap;
use paceline_analysis::{Entry, Figures, SMALLEST_SHIFT, Shift, Verdict, shifts};
use paceline_run::metric::{Latency, Metric, Prominence};

use crate::layout::table::{list, number};
use crate::sections::eligibility::why_not;

/// What went wrong or changed. `runs` are one backend's at one load, the oldest first.
pub(super) fn headlines(runs: &[Entry]) -> Vec<String> {
    let latest = runs[runs.len() - 1];
    let subject = subject(latest);
    let mut sentences = Vec::new();
    if let Some(why) = why_not(&Figures::of(latest)) {
        let run = latest.run.short_name();
        sentences.push(format!(
            "{subject} was not eligible in its latest run, {run}: {why}."
        ));
    }

    let mut groups = IndexMap::<_, Vec<Shift>>::new();
    for shift in metrics().flat_map(|metric| shifts(runs, metric)) {
        let place = runs
            .iter()
            .position(|run| std::ptr::eq(run.cell, shift.entry.cell));
        let key = (place, shift.verdict == Verdict::Worse);
        groups.entry(key).or_default().push(shift);
    }
    groups.sort_unstable_keys();

    let latest_first = groups.values().rev();
    sentences.extend(latest_first.map(|shifts| describe(&subject, shifts)));
    sentences
}

fn subject(entry: Entry) -> String {
    format!("At {}, {}", entry.cell.load, entry.cell.backend)
}

/// The whole time of a request first, since "slower" most plainly means that.
fn metrics() -> impl Iterator<Item = Metric> {
    let whole = Metric::median(Latency::E2e);
    let others = Metric::at_least(Prominence::Headline).filter(move |&metric| metric != whole);
    std::iter::once(whole).chain(others)
}

/// `shifts` are all at one run, and in one direction.
fn describe(subject: &str, shifts: &[Shift]) -> String {
    let first = &shifts[0];
    let factor = first.ratio.max(first.ratio.recip());
    let direction = if first.verdict == Verdict::Worse {
        "slower"
    } else {
        "faster"
    };
    let run = first.entry.run.short_name();
    let ratios = shifts
        .iter()
        .map(|shift| format!("{} {:.2}×", shift.metric.label, shift.ratio));
    let caution = if !first.counts_runs {
        " There are too few runs to rule out that the machine changed."
    } else if !first.is_repeated {
        " No later run confirms it yet."
    } else {
        ""
    };
    format!(
        "{subject} got {factor:.1}× {direction} at {run} ({}).{caution}",
        list(ratios)
    )
}

/// For a backend without a headline. It gives both ends, since a slow drift is no shift.
pub(super) fn without_a_shift(runs: &[Entry]) -> String {
    let subject = subject(runs[0]);
    let [first, .., last] = runs else {
        return format!("{subject} has only one run.");
    };
    let mut text = format!(
        "{subject} shows no sudden and lasting change of {}% or more in {} runs.",
        SMALLEST_SHIFT * 100.0,
        runs.len()
    );

    let [first, last] = [*first, *last].map(Figures::of);
    let ends = metrics().find_map(|metric| Some((metric, first.get(metric)?, last.get(metric)?)));
    if let Some((metric, from, to)) = ends {
        let [from, to] = [from, to].map(number);
        let unit = if metric.unit == "ms" { " ms" } else { "" };
        text += &format!(" Its {} went from {from} to {to}{unit}.", metric.label);
    }
    text
}
