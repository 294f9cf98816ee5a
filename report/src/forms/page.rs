//! `report.html` and `report.md`: one set of facts through two templates, each of which escapes them.

use indexmap::{IndexMap, IndexSet};
use minijinja::{AutoEscape, Environment, Value, context};
use paceline_analysis::{Run, Summary};
use paceline_run::store::RunKind;
use serde::Serialize;

use crate::layout::chart::{self, Chart};
use crate::layout::table::Table;
use crate::plan;
use crate::sections::charts::Charts;
use crate::sections::gate::GateSection;
use crate::sections::overview::Overview;
use crate::sections::{answers, figures, notes, setup, warnings};

const HTML: &str = "report.html";
const MARKDOWN: &str = "report.md";

#[derive(Serialize)]
struct Figure {
    title: String,
    /// Ours, with users' text in it already escaped.
    svg: Value,
}

/// File names and contents: the two pages, and each chart by itself.
pub(crate) fn files(
    runs: &[Run],
    summary: &Summary,
) -> Result<Vec<(String, String)>, minijinja::Error> {
    let entries = paceline_analysis::entries(runs);
    let backends: Vec<String> = runs
        .iter()
        .flat_map(Run::backend_names)
        .collect::<IndexSet<_>>()
        .into_iter()
        .collect();
    let charts = Charts {
        backends: &backends,
        entries: &entries,
        results: &summary.results,
    };
    let loads = summary.loads();
    let mut files = Vec::new();
    let mut draw = |charts| draw(charts, &mut files);
    let tails: Vec<Value> = charts
        .by_percentile(&loads)
        .into_iter()
        .map(|(load, charts)| context!(load => load.to_string(), figures => draw(charts)))
        .collect();
    let failures = entries.iter().flat_map(|entry| {
        let backend = &entry.cell.backend;
        let load = entry.cell.load.to_string();
        let causes = entry.cell.failures.by_cause.iter().take(20);
        causes.map(move |(name, cause)| {
    context!(backend, load, cause => name, count => cause.count, message => cause.first_message)
})
    });

    let colours: IndexMap<&String, String> =
        backends.iter().zip((0..).map(chart::colour)).collect();
    let facts = context! {
        backends,
        colours,
        grids => figures::tables(summary),
        answers => answers::table(summary),
        answers_legend => answers::LEGEND,
        prices => draw(charts.speed_against_distance(summary)),
        overview => Overview::new(runs, summary),
        candidates => summary.tune.as_ref().map(setup::candidates),
        effects => summary.tune.as_ref().and_then(setup::effects),
        settings => setup::settings(runs),
        legends => context!(marks => figures::MARKS, terms => figures::TERMS, ratios => figures::RATIOS),
        warnings => warnings::grouped(&summary.warnings),
        notes => notes::closing_notes(runs, summary),
        gate => summary.gate.as_ref().map(GateSection::new),
        tails,
        sweeps => if entries.len() > 1 { draw(charts.sweeps(&loads)) } else { Vec::new() },
        requests => draw(charts.requests()),
        failures => failures.collect::<Vec<_>>(),
        runs => runs.iter().map(describe).collect::<Vec<_>>(),
    };

    render(&facts, files)
}

/// Of a folder of runs: for each workload and load, its title, table and charts.
pub(crate) fn trend_files(
    sections: Vec<(String, Table, Vec<Chart>)>,
    notes: Vec<String>,
) -> Result<Vec<(String, String)>, minijinja::Error> {
    let mut files = Vec::new();
    let section =
        |(title, grid, charts)| context!(title, grid, figures => draw(charts, &mut files));
    let trend: Vec<_> = sections.into_iter().map(section).collect();
    render(&context!(trend, notes, colours => context!()), files)
}

/// Each is also a file by itself.
fn draw(charts: Vec<Chart>, files: &mut Vec<(String, String)>) -> Vec<Figure> {
    let drawn = charts
        .into_iter()
        .filter_map(|chart| Some((chart.to_svg()?, chart)));
    let figures = drawn.map(|(svg, chart)| {
        files.push((format!("charts/{}.svg", chart.name), svg.clone()));
        Figure {
            title: chart.title,
            svg: Value::from_safe_string(svg),
        }
    });
    figures.collect()
}

fn render(
    facts: &Value,
    mut files: Vec<(String, String)>,
) -> Result<Vec<(String, String)>, minijinja::Error> {
    let mut templates = Environment::new();
    templates.set_trim_blocks(true);
    templates.set_auto_escape_callback(|name| {
        if name == HTML {
            AutoEscape::Html
        } else {
            AutoEscape::None
        }
    });

    templates.add_filter("text", markdown_text);
    for (name, source) in [
        (HTML, include_str!("report.html.jinja")),
        (MARKDOWN, include_str!("report.md.jinja")),
    ] {
        files.push((
            name.to_owned(),
            templates.render_named_str(name, source, facts)? + "\n",
        ));
    }
    Ok(files)
}

fn describe(run: &Run) -> Value {
    let Some(manifest) = &run.manifest else {
        return context!(label => run.label);
    };

    // The profile has the names as they were, before any renaming for this report.
    let targets = manifest
        .profile
        .backends
        .iter()
        .zip(&manifest.backends)
        .map(|(name, backend)| {
            if manifest.through_gateway {
                ["--gateway".to_owned(), backend.url.clone()]
            } else {
                ["--backend".to_owned(), format!("{name}={}", backend.url)]
            }
        });

    let model = manifest
        .profile
        .model
        .iter()
        .map(|model| ["--model".to_owned(), model.clone()]);
    let targets = match manifest.arguments.clone() {
        stored if stored.is_empty() => targets
            .chain(model)
            .collect::<IndexSet<_>>()
            .into_iter()
            .flatten()
            .collect(),
        stored => stored,
    };

    let profile = std::path::absolute(&run.label)
        .unwrap_or_default()
        .join("profile.toml")
        .display()
        .to_string();
    let positions = manifest.profile.fidelity.positions.to_string();
    let job = match manifest.kind {
        RunKind::Bench => vec!["bench", &profile],
        RunKind::Tune => vec!["tune", &profile],
        RunKind::Verify => vec!["verify", "--positions", &positions],
    };
    let words = ["paceline"]
        .into_iter()
        .chain(job)
        .chain(targets.iter().map(String::as_str));
    context! {
        label => run.label,
        manifest,
        date => manifest.started_at.strftime("%Y-%m-%d %H:%M UTC").to_string(),
        workload => if manifest.kind == RunKind::Verify { "A comparison of answers".to_owned() } else { plan::workload(&manifest.profile) },
        profile => toml::to_string(&manifest.profile).unwrap_or_default(),
        command => shlex::try_join(words).unwrap_or_default(),
    }
}

/// Keeps a name or a message from becoming markup, a link, a mention or another table cell.
fn markdown_text(text: &str) -> String {
    let mut escaped = String::new();
    for character in text.chars() {
        match character {
            '\\' | '`' | '*' | '_' | '[' | ']' | '<' | '>' | '|' | '&' | '~' | '#' | '!' | '$' => {
                escaped.extend(['\\', character]);
            }
            '@' => escaped.push_str("@\u{2060}"),
            _ if character.is_control() => escaped.push(' '),
            _ => escaped.push(character),
        }
    }
    escaped
}
