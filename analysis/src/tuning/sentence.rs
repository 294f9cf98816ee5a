//! A tune's conclusion, in words.

use super::finals::{Conclusion, Finalist, Finals, TuneOutcome};
use crate::compare::EQUAL_WITHIN;

/// `objective` is the label of what the tune maximizes.
pub(super) fn conclusion(finals: &Finals, conclusion: &Conclusion, objective: &str) -> String {
    let baseline = finals.baseline;
    let best = conclusion.best.map_or(baseline, |best| best.name);
    let Some(challenger) = conclusion.challenger else {
        return without_a_challenger(finals, conclusion.outcome);
    };

    let name = challenger.name;
    let figures = figures(finals, challenger, objective);
    let baseline_is_out =
        why_out(finals, baseline).map(|why| format!("{baseline} is not eligible: {why}."));

    let mut sentences = vec![match conclusion.outcome {
        TuneOutcome::Gain => format!("{name} wins, with {figures}."),
        TuneOutcome::BaselineBest => {
            format!("{baseline}, the first candidate, stays best: the next, {name}, has {figures}.")
        }
        TuneOutcome::Equal => {
            let percent = EQUAL_WITHIN * 100.0;
            format!(
                "{best} is kept, since it ties with the next to within {percent}%: {name} has {figures}."
            )
        }
        TuneOutcome::TooNoisy => {
            format!("{best} is kept, since the rest is too noisy to tell: {name} has {figures}.")
        }
        TuneOutcome::Unfinished => {
            format!("Not finished, so nothing is confirmed. So far, {name} has {figures}.")
        }
        TuneOutcome::BestEligible | TuneOutcome::NoneEligible => {
            format!("{best} is the best of the eligible candidates; {name} has {figures}.")
        }
    }];

    sentences.extend(baseline_is_out);
    if best == name
        && let Some(other) = finals.level_with(challenger)
    {
        sentences.push(format!("{name} is not shown to beat {}.", other.name));
    }

    let rounds = challenger
        .over_baseline
        .as_ref()
        .and_then(|decision| decision.rounds_to_settle);
    sentences.extend(rounds.map(|rounds| format!("About {rounds} rounds would settle it.")));
    sentences.join(" ")
}

fn without_a_challenger(finals: &Finals, outcome: TuneOutcome) -> String {
    let Finals { baseline, load, .. } = finals;
    match outcome {
        TuneOutcome::NoneEligible => {
            let first = &finals.finalists[0];
            let why = why_out(finals, first.name).unwrap_or_default();
            format!(
                "No candidate is eligible at {load}, so none is chosen. For {}, {why}. Try a lighter load or a looser SLO.",
                first.name
            )
        }
        TuneOutcome::Unfinished => "Not finished, so nothing is confirmed.".to_owned(),
        TuneOutcome::TooNoisy => format!(
            "{baseline} is kept, since the rest is too noisy to tell: it met the SLO at {load}, and the others missed it only in some rounds."
        ),
        _ => format!(
            "{baseline}, the first candidate, is the only one that proved eligible at {load}."
        ),
    }
}

fn why_out<'a>(finals: &'a Finals, name: &str) -> Option<&'a str> {
    match finals.named(name) {
        Some(finalist) => Some(&finalist.exclusion.as_ref()?.detail),
        None => Some("it got no final round"),
    }
}

/// Such as "1.30× the goodput/s of a at concurrency 4 (95% interval 1.20–1.40, 5 starts of each)".
fn figures(finals: &Finals, challenger: &Finalist, objective: &str) -> String {
    let Finals { baseline, load, .. } = finals;
    let Some(decision) = &challenger.over_baseline else {
        return format!("no figure to set against {baseline}'s at {load}");
    };
    let evidence = match &decision.reason {
        Some(reason) => reason.in_words().to_owned(),
        None => decision.evidence(),
    };
    match decision.ratio {
        Some(ratio) => format!("{ratio:.2}× the {objective} of {baseline} at {load} ({evidence})"),
        None => format!(
            "some {objective} at {load}, where {baseline} had rounds with none ({evidence})"
        ),
    }
}
