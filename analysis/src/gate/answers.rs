//! A gate's check that each backend still gives the saved run's answers.

use super::check::{GateCheck, GateStatus};
use super::speed::name_in;
use crate::answers::{Fidelity, Grade, SAME_KL, across_runs};
use crate::read::run::Run;

/// An error says why answers were not compared, which fails nothing.
pub(super) fn checks(saved: &Run, now: &Run) -> Result<Vec<GateCheck>, &'static str> {
    let profile = now.manifest.as_ref().map(|manifest| &manifest.profile);
    if now.answers.is_empty() {
        return Err("Answers were not compared, because this run asked for none.");
    }

    let limit = profile
        .and_then(|profile| profile.fidelity.max_kl)
        .unwrap_or(SAME_KL);

    let mut checks = Vec::new();
    for backend in now.backend_names() {
        let Some(earlier_name) = name_in(saved, now, &backend) else {
            continue;
        };
        let fidelity = across_runs(&saved.answers, &earlier_name, &now.answers, &backend);
        checks.extend(fidelity.map(|fidelity| check(&fidelity, limit)));
    }
    if checks.is_empty() {
        return Err(
            "Answers were not compared, because the saved run has none. Save it again to have them checked.",
        );
    }
    Ok(checks)
}

fn check(fidelity: &Fidelity, limit: f64) -> GateCheck {
    let distance = fidelity
        .distance_in(fidelity.overall.part)
        .unwrap_or(&fidelity.distance);
    let is_unknown = fidelity.overall.grade == Grade::Unknown;
    let has_only_tokens = is_unknown && distance.kl.is_none() && distance.positions > 0;
    let may_be_within = fidelity.overall.why.is_none()
        && distance.kl_interval.is_some_and(|[low, _]| low <= limit)
        && fidelity.overall.grade != Grade::Far;

    let (status, finding) = match fidelity.excess(limit) {
        None => (GateStatus::Pass, "gives the saved run's answers".to_owned()),
        Some(_) if has_only_tokens && distance.top1 == Some(1.0) => (
            GateStatus::Pass,
            "picks the saved run's tokens, and gives no logprobs to compare".to_owned(),
        ),
        Some(why) if has_only_tokens || may_be_within => (
            GateStatus::Inconclusive,
            format!("may not give the saved run's answers: {why}"),
        ),
        Some(why) => (
            GateStatus::Fail,
            format!("does not give the saved run's answers: {why}"),
        ),
    };

    GateCheck {
        backend: Some(fidelity.backend.clone()),
        subject: Some("answers, KL divergence".to_owned()),
        before: distance.kl.map(|_| 0.0),
        after: distance.kl,
        limit: Some(limit),
        ..GateCheck::of_run(status, format!("`{}` {finding}", fidelity.backend))
    }
}
