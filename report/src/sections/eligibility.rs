//! Who can win nothing, and why, in the same words wherever a report says so.

use paceline_analysis::Figures;
use paceline_run::profile::Step;

use crate::layout::table::count;

/// `None` for a backend that is eligible at this load, and for live traffic, where there is nothing to win.
pub(crate) fn why_not(figures: &Figures) -> Option<String> {
    let is_live_traffic = figures.load == Step::default();
    let exclusion = figures.ineligible.as_ref().filter(|_| !is_live_traffic)?;
    Some(failures(figures).unwrap_or(exclusion.why.to_owned()))
}

pub(super) fn failures(figures: &Figures) -> Option<String> {
    let [failed, requests] = [figures.failed, figures.requests].map(count);
    (figures.failed > 0).then(|| format!("{failed} of its {requests} requests failed"))
}

/// Whether it has figures among these, and is eligible at none of their loads.
pub(crate) fn is_never_eligible<'a>(
    backend: &str,
    results: impl IntoIterator<Item = &'a Figures>,
) -> bool {
    let own = results
        .into_iter()
        .filter(|figures| figures.backend == backend);
    let verdicts = own.map(|figures| why_not(figures).is_some());
    verdicts.reduce(|all, next| all && next).unwrap_or(false)
}
