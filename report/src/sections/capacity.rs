//! The overview's sentences on capacity and cost. A backend that is not eligible comes last, and says why.

use indexmap::IndexMap;
use paceline_analysis::{Capacity, Extent, Figures, Fleet, Summary};
use paceline_run::metric::{Count, Metric};

use super::eligibility::is_never_eligible;
use crate::layout::table::{money, paragraph};

/// With fewer, a share such as 95% is hardly measured.
const FEWEST_REQUESTS: u64 = 100;
const EVEN_ROUTING: &str = "One engine was measured on one replica's share of the sessions, so this assumes even \
                            routing, and that each replica has hardware of its own.";

pub(crate) fn capacities(summary: &Summary) -> Option<String> {
    let mut capacities: Vec<&Capacity> = summary.capacity.iter().collect();
    let is_out = |capacity: &Capacity| {
        capacity.ineligible.is_some() || is_never_eligible(&capacity.backend, &summary.results)
    };
    capacities.sort_by_key(|capacity| is_out(capacity));
    let counts_replicas = capacities.iter().any(|capacity| capacity.fleet.is_some());
    let assumption = counts_replicas.then(|| EVEN_ROUTING.to_owned());
    let sentences = capacities
        .into_iter()
        .map(|capacity| describe(capacity, is_out(capacity)));
    paragraph(sentences.chain(assumption))
}

fn describe(capacity: &Capacity, is_out: bool) -> String {
    let backend = match &capacity.ineligible {
        Some(exclusion) => format!(
            "✗ {} (not eligible, since {})",
            capacity.backend, exclusion.why
        ),
        None if is_out => format!("✗ {}", capacity.backend),
        None => capacity.backend.clone(),
    };
    let subject = match capacity.shape {
        Some(shape) => format!("At {} tokens, {backend}", String::from(shape)),
        None => backend,
    };
    let finding = match &capacity.fleet {
        Some(fleet) => replicas_needed(capacity, fleet),
        None => finding(capacity),
    };
    let mut text = format!("{subject} {finding}.");
    if capacity.extent == Extent::Found {
        text += &format!(" {}", uncertainty(capacity));
    }
    if let Some(fleet) = capacity
        .fleet
        .as_ref()
        .filter(|fleet| fleet.replicas.is_some())
    {
        if fleet.ends_with_growing_queue {
            text += " Its queue was still growing when the replay ended, so longer traffic may need more.";
        }
        if fleet.requests < FEWEST_REQUESTS {
            text += &format!(
                " That rests on only {} requests, so raise --duration.",
                fleet.requests
            );
        }
    }
    text
}

fn replicas_needed(capacity: &Capacity, fleet: &Fleet) -> String {
    let traffic = fleet.traffic;
    let too_few = capacity.failed_at.unwrap_or_default();
    let Some(replicas) = fleet.replicas else {
        return match capacity.extent {
            Extent::BelowRange => {
                format!("misses the SLO at {traffic} even with {too_few} replicas, the most tried")
            }
            _ => finding(capacity),
        };
    };

    let plural = if replicas == 1 { "" } else { "s" };
    let mut enough = format!("{replicas} replica{plural} for {traffic} within the SLO");
    if let Some((hourly, monthly)) = fleet.cost_per_hour.zip(fleet.cost_per_month) {
        enough += &format!(
            ", at {} an hour or {} a month",
            money(hourly),
            money(monthly)
        );
    }
    match capacity.extent {
        Extent::Found => format!("needs {enough}; {too_few} would miss it"),
        Extent::AboveRange if replicas == 1 => format!("needs {enough}"),
        Extent::AboveRange => format!("needs at most {enough}; no fewer were tried"),
        _ => format!("needs at most {enough}; the search was not finished"),
    }
}

fn finding(capacity: &Capacity) -> String {
    let load = |amount: f64| match (capacity.counts_users, amount) {
        (true, 1.0) => "1 user".to_owned(),
        (true, _) => format!("{amount} users"),
        (false, _) => format!("{amount} requests/s"),
    };
    let cost = capacity.cost_per_million_output_tokens;
    let cost = cost.map_or(String::new(), |cost| {
        format!(", at {} per million output tokens", money(cost))
    });
    let carried = match (capacity.rate, capacity.users) {
        (Some(rate), _) => Some(format!("meets the SLOs up to {}{cost}", load(rate))),
        (_, Some(users)) => Some(format!(
            "carries {} within the SLO{cost}",
            load(users as f64)
        )),
        (None, None) => None,
    };
    let missed = capacity.failed_at.unwrap_or_default();
    let the_slos = if capacity.counts_users { "it" } else { "them" };
    match (carried, capacity.extent) {
        (Some(carried), Extent::Found) => format!("{carried}, and misses {the_slos} at {missed}"),
        (Some(carried), Extent::Unfinished) => {
            format!("{carried}, so far: the run was not finished, so its capacity is not known")
        }
        (Some(carried), Extent::LoadNotReached) => {
            format!("{carried}; the bench could not put on the next load, so it may carry more")
        }
        (Some(carried), _) => format!("{carried}; no heavier load was tried"),
        (None, Extent::BelowRange) => {
            format!(
                "misses the SLOs at {}, the lightest load tried",
                load(missed)
            )
        }
        (None, Extent::LoadNotReached) => {
            "has no known capacity: the bench could not put on the lightest load".to_owned()
        }
        (None, _) => "has no known capacity: the run was not finished".to_owned(),
    }
}

fn uncertainty(capacity: &Capacity) -> String {
    match capacity.interval {
        [Some(low), Some(high)] => format!("Every round passed at {low}, and none at {high}."),
        [Some(low), None] => {
            format!("Every round passed at {low}, and some at every load tried above that.")
        }
        [None, Some(high)] => {
            format!("No round passed at {high}, and some failed at each lighter load.")
        }
        [None, None] => {
            "The rounds are too few, or disagree too much, to say how sure that is.".to_owned()
        }
    }
}

/// Each backend at its cheapest load, among those at which it is eligible if it has any.
pub(crate) fn costs(summary: &Summary) -> Option<String> {
    let has_figure = |metric: Metric| {
        summary
            .results
            .iter()
            .any(|figures| figures.get(metric).is_some())
    };
    let (metric, kind) = [
        (Count::OutputTokens, "output"),
        (Count::PromptTokens, "input"),
    ]
    .map(|(count, kind)| (Metric::cost_per_million(count), kind))
    .into_iter()
    .find(|&(metric, _)| has_figure(metric))?;

    let mut priced: Vec<(&Figures, f64)> = summary
        .results
        .iter()
        .filter_map(|figures| Some((figures, figures.get(metric)?)))
        .collect();
    priced.sort_by(|(first, first_cost), (second, second_cost)| {
        let rank = |figures: &Figures| (figures.load.shape, figures.ineligible.is_some());
        rank(first)
            .cmp(&rank(second))
            .then(first_cost.total_cmp(second_cost))
    });

    let mut cheapest = IndexMap::new();
    for (figures, cost) in priced {
        cheapest
            .entry((figures.load.shape, &figures.backend))
            .or_insert_with(|| price_tag(figures, cost));
    }
    let tags: Vec<String> = cheapest.into_values().collect();
    Some(format!("Per million {kind} tokens: {}.", tags.join("; ")))
}

fn price_tag(figures: &Figures, cost: f64) -> String {
    match &figures.ineligible {
        Some(exclusion) => format!(
            "✗ {} is not eligible, since {}",
            figures.backend, exclusion.why
        ),
        None => format!("{} {} ({})", figures.backend, money(cost), figures.load),
    }
}
