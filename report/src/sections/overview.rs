//! What a report leads with: who wins, by how much, with which answers, at what cost, and whether to believe it.

use indexmap::{IndexMap, IndexSet};
use paceline_analysis::{
    CandidateStatus, Coverage, EQUAL_WITHIN, Figures, Ranking, Run, Standing, Summary, Tuning,
};
use paceline_run::metric::{Metric, Source};
use paceline_run::profile::{Step, users};
use serde::Serialize;

use super::{answers, capacity, eligibility, episodes, lead};
use crate::layout::table::{NO_VALUE, Row, Table, Value, keyword, list, paragraph, percent};

/// Caching in whole blocks costs short prompts this much of their hit rate.
const NOTABLE_CACHE_GAP: f64 = 0.1;

#[derive(Serialize)]
pub(crate) struct Overview {
    /// The answer, in a sentence or a few.
    pub(crate) conclusions: Vec<String>,
    /// What starts the candidate that a tune keeps.
    pub(crate) command: Option<String>,
    /// Whether a tune wrote `best.toml`.
    pub(crate) has_config: bool,
    /// A row for each load, and a column for each leading metric.
    pub(crate) winners: Option<Table>,
    /// Labelled paragraphs.
    pub(crate) lines: Vec<(&'static str, String)>,
}

impl Overview {
    pub(crate) fn new(runs: &[Run], summary: &Summary) -> Self {
        let leading = lead::leading_rankings(summary);
        let lines = [
            ("Left out", left_out(&leading, summary)),
            ("Answers", answers::overview(summary)),
            ("Cache", cache_gaps(summary)),
            ("Capacity", capacity::capacities(summary)),
            ("Cost", capacity::costs(summary)),
            ("Setup", paragraph(runs.iter().flat_map(too_few_slots))),
            ("Intervals", coverage(runs, summary)),
            ("Trust", trust(runs, summary, &leading)),
        ];

        Self {
            conclusions: lead::conclusions(runs, summary),
            command: summary
                .tune
                .as_ref()
                .and_then(|tune| tune.command.as_deref())
                .map(on_one_line),
            has_config: summary
                .tune
                .as_ref()
                .is_some_and(|tune| tune.best.is_some()),
            winners: winners(&leading, summary).filter(|_| summary.tune.is_none()),
            lines: episodes::lines(runs, summary)
                .into_iter()
                .chain(
                    lines
                        .into_iter()
                        .filter_map(|(label, text)| Some((label, text?))),
                )
                .collect(),
        }
    }
}

fn on_one_line(command: &str) -> String {
    let joined = command.trim().replace("\\\n", " ");
    joined.replace('\n', "; ").replace(char::is_control, " ")
}

fn winners(rankings: &[&Ranking], summary: &Summary) -> Option<Table> {
    let mut metrics = Metric::ALL.to_vec();
    metrics.retain(|&metric| rankings.iter().any(|ranking| ranking.metric == metric));
    let mut loads = summary.loads();
    loads.retain(|&load| rankings.iter().any(|ranking| ranking.load == load));

    let row = |load: Step| {
        let cell = |&metric: &Metric| {
            let ranking = rankings
                .iter()
                .find(|ranking| ranking.load == load && ranking.metric == metric);
            ranking.map_or(Value::text(NO_VALUE), |ranking| winner_cell(ranking))
        };
        Row {
            label: load.to_string(),
            cells: metrics.iter().map(cell).collect(),
        }
    };

    let headings = metrics
        .iter()
        .map(|metric| metric.label.to_owned())
        .collect();
    let rows = loads.into_iter().map(row).collect();
    (!rankings.is_empty()).then(|| Table::new("winner, against the next best", headings, rows))
}

fn winner_cell(ranking: &Ranking) -> Value {
    let first = ranking.order.first().map_or("", String::as_str);
    let is_about_all = ranking.tied.len() + 1 == ranking.order.len() && ranking.left_out.is_empty();
    let among_the_best = |words: String| {
        if is_about_all {
            words
        } else {
            format!("{words}: {first}, {}", list(&ranking.tied))
        }
    };

    let text = match ranking.standing {
        Standing::Winner => {
            let ratio = ranking.ratio.map(|ratio| format!("{ratio:.2}×"));
            return Value {
                is_winner: true,
                ratio,
                ..Value::text(first)
            };
        }
        Standing::Equal => among_the_best(format!("equal within {}%", EQUAL_WITHIN * 100.0)),
        Standing::TooNoisy => among_the_best("too noisy to tell".to_owned()),
        Standing::Unfinished => "not finished".to_owned(),
        Standing::Unfair => "no verdict".to_owned(),
        Standing::OnlyOneEligible => format!("only {first}"),
        Standing::NoneEligible => "none eligible".to_owned(),
    };
    Value::text(text)
}

fn left_out(rankings: &[&Ranking], summary: &Summary) -> Option<String> {
    let mut loads_by_reason = IndexMap::<_, IndexSet<String>>::new();
    for ranking in rankings {
        for absent in &ranking.left_out {
            let figures = summary.figures_of(&absent.backend, ranking.load);
            let why = figures.and_then(eligibility::failures);
            let why = why.unwrap_or(absent.exclusion.why.to_owned());
            loads_by_reason
                .entry((&absent.backend, why))
                .or_default()
                .insert(ranking.load.to_string());
        }
    }

    // A lone backend has no ranking.
    for figures in summary.results.iter().filter(|_| rankings.is_empty()) {
        if let Some(why) = eligibility::why_not(figures) {
            let loads = loads_by_reason.entry((&figures.backend, why)).or_default();
            loads.insert(figures.load.to_string());
        }
    }

    let sentences = loads_by_reason
        .iter()
        .map(|((backend, why), loads)| format!("{backend} at {}: {why}.", list(loads)));
    paragraph(sentences)
}

/// For each backend, the load at which its cache fell furthest short.
fn cache_gaps(summary: &Summary) -> Option<String> {
    let mut widest = IndexMap::<&String, (f64, String)>::new();
    for figures in &summary.results {
        let Figures { backend, load, .. } = figures;
        let hit_rate = figures.get(Metric::of(Source::CacheHitRate));
        let Some((hit_rate, possible)) = hit_rate.zip(figures.cache_hit_rate_possible) else {
            continue;
        };
        let gap = possible - hit_rate;
        if gap
            > widest
                .get(backend)
                .map_or(NOTABLE_CACHE_GAP, |(widest, _)| *widest)
        {
            let sentence = format!(
                "At {load}, {backend} took {} of the prompts from its cache, where {} was possible.",
                percent(hit_rate),
                percent(possible)
            );
            widest.insert(backend, (gap, sentence));
        }
    }
    let gaps = paragraph(widest.into_values().map(|(_, sentence)| sentence))?;
    Some(gaps + " The difference is what more KV memory or better routing would save.")
}

fn too_few_slots(run: &Run) -> impl Iterator<Item = String> {
    run.backend_names().into_iter().filter_map(|name| {
        let slots = run.facts(&name)?.reported.get("slots")?.as_u64()?;
        let own_cells = run.cells.iter().filter(|cell| cell.backend == name);
        let most_users = own_cells.filter_map(|cell| users(&cell.load)).max()?;
        let manifest = run.manifest.as_ref()?;
        let are_always_busy = manifest.profile.workload.think_time.is_zero() && !manifest.has_recorded_sessions;
        (most_users as u64 > slots && are_always_busy).then(|| {
            format!(
                "{name} has slots for only {slots} of its {most_users} users, so the rest wait in its queue."
            )
        })
    })
}

/// What the intervals count, and what they cannot.
fn coverage(runs: &[Run], summary: &Summary) -> Option<String> {
    let with_interval = summary
        .comparisons
        .iter()
        .filter(|comparison| comparison.interval.is_some());
    let mut text = match with_interval.map(|comparison| comparison.covers).min()? {
        Coverage::Starts | Coverage::Runs => "They count the differences between starts of each engine.",
        Coverage::Processes if runs.iter().any(|run| run.has_rounds) => {
            "They hold for these engine processes only, since an engine was not restarted between rounds. \
             Another start can differ by more; give each backend a `command`, and the bench counts that too."
        }
        Coverage::Processes => "They hold for these engine processes only. Another start can differ by more.",
    }
    .to_owned();

    if runs.len() > 1 {
        text += " They do not count changes in the machine between these separate runs.";
    }
    Some(text)
}

fn trust(runs: &[Run], summary: &Summary, leading: &[&Ranking]) -> Option<String> {
    let is_only_a_log = runs.iter().all(|run| !run.has_rounds) && summary.comparisons.is_empty();
    if summary.results.is_empty() || is_only_a_log {
        return None;
    }

    let kinds = |withholds_verdict: bool| {
        let warnings = summary
            .warnings
            .iter()
            .filter(|warning| warning.withholds_verdict == withholds_verdict);
        list(
            warnings
                .map(|warning| keyword(warning.kind))
                .collect::<IndexSet<_>>(),
        )
    };

    let grave = kinds(true);
    let mild = kinds(false);
    let of_audit = if !grave.is_empty() {
        format!(
            "Some verdicts are withheld, because the comparison was not fair. The warnings below say why ({grave})."
        )
    } else if !mild.is_empty() {
        format!(
            "The audit found nothing that makes the main figures unfair. Its other warnings are below ({mild})."
        )
    } else {
        "The audit found no failures, and no sign of unequal work.".to_owned()
    };
    let of_trials = summary.tune.as_ref().and_then(failed_candidates);
    paragraph(
        withheld_stars(leading)
            .into_iter()
            .chain(of_trials)
            .chain([of_audit]),
    )
}

fn withheld_stars(leading: &[&Ranking]) -> Option<String> {
    let uncontested = leading.iter().filter(|ranking| ranking.order.len() < 2);
    let loads: IndexSet<String> = uncontested.map(|it| it.load.to_string()).collect();
    if !loads.is_empty() {
        let loads = list(loads);
        return Some(format!(
            "Stars are withheld at {loads}, where fewer than two backends are eligible."
        ));
    }
    let has_left_out = leading.iter().any(|ranking| !ranking.left_out.is_empty());
    has_left_out
        .then(|| "Stars are withheld from those left out, however fast they are.".to_owned())
}

fn failed_candidates(tune: &Tuning) -> Option<String> {
    let statuses = tune.candidates.iter().map(|result| result.status);
    let failed = statuses
        .filter(|&status| status == CandidateStatus::Failed)
        .count();
    let all = tune.candidates.len();
    (failed > 0).then(|| {
        format!(
            "{failed} of the {all} candidates failed, and the audit is of the final rounds only."
        )
    })
}
