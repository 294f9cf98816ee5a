//! `report.html` and `report.md`: one set of facts through two templates, each of which escapes them.

use indexmap::{IndexMap, IndexSet};
use minijinja::{AutoEscape, Environment, Value, context};
use paceline_analysis::{Run, Summary};
use paceline_run::store::RunKind;
use serde::Serialize;

use crate::layout::chart::{self, Bars, Chart, Drawing};
use crate::layout::table::Table;
use crate::plan;
use crate::sections::charts::Charts;
use crate::sections::eligibility::is_never_eligible;
use crate::sections::failures::failures;
use crate::sections::gate::GateSection;
use crate::sections::overview::Overview;
use crate::sections::{answers, figures, lead, notes, repeat, setup, warnings};

const HTML: &str = "report.html";
const MARKDOWN: &str = "report.md";

#[derive(Serialize)]
struct Figure {
    title: String,
    /// Ours, with users' text in it already escaped.
    svg: Value,
}

/// Of a folder of runs: one workload at one load.
pub(crate) struct TrendSection {
    pub(crate) title: String,
    pub(crate) headlines: Vec<String>,
    pub(crate) steady: Vec<String>,
    pub(crate) table: Table,
    pub(crate) charts: Vec<Chart>,
}

/// The charts that a page shows, each of which is also a file by itself.
#[derive(Default)]
struct Gallery {
    files: Vec<(String, String)>,
}

impl Gallery {
    fn add(&mut self, drawing: Drawing) -> Figure {
        let name = format!("charts/{}.svg", drawing.name);
        self.files.push((name, drawing.svg.clone()));
        Figure {
            title: drawing.title,
            svg: Value::from_safe_string(drawing.svg),
        }
    }

    fn draw(&mut self, charts: Vec<Chart>) -> Vec<Figure> {
        let drawings = charts.into_iter().filter_map(Chart::draw);
        drawings.map(|drawing| self.add(drawing)).collect()
    }

    /// All of a report's, under the names that the template has for them.
    fn of_report(&mut self, runs: &[Run], summary: &Summary, backends: &[String]) -> Value {
        let entries = paceline_analysis::entries(runs);
        let charts = Charts {
            backends,
            entries: &entries,
            summary,
        };
        let loads = summary.loads();
        let tails: Vec<Value> = charts
            .by_percentile(&loads)
            .into_iter()
            .map(|(load, charts)| context!(load => load.to_string(), figures => self.draw(charts)))
            .collect();
        let mut requests = self.draw(charts.requests());
        let mut sweeps = Vec::new();
        if entries.len() > 1 {
            sweeps = self.draw(charts.sweeps(&loads));
        }

        let is_about_loads = loads.len() > 1 && summary.tune.is_none();
        let lead = if is_about_loads && !sweeps.is_empty() {
            Some(sweeps.remove(0))
        } else {
            let bars = lead::bars(summary, backends).and_then(Bars::draw);
            bars.map(|bars| self.add(bars)).or_else(|| requests.pop())
        };
        sweeps.extend(self.draw(charts.speed_against_distance()));
        context!(lead, sweeps, tails, requests)
    }
}

/// File names and contents: the two pages, and each chart by itself.
pub(crate) fn files(
    runs: &[Run],
    summary: &Summary,
) -> Result<Vec<(String, String)>, minijinja::Error> {
    let names: IndexSet<String> = runs.iter().flat_map(Run::backend_names).collect();
    let backends: Vec<String> = names.into_iter().collect();
    let colours: IndexMap<&String, String> =
        backends.iter().zip((0..).map(chart::colour)).collect();
    let mut ineligible = backends.clone();
    ineligible.retain(|backend| is_never_eligible(backend, &summary.results));

    let mut gallery = Gallery::default();
    let facts = context! {
        backends,
        colours,
        ineligible,
        charts => gallery.of_report(runs, summary, &backends),
        grids => figures::tables(runs, summary),
        answers => answers::table(summary),
        answers_legend => answers::LEGEND,
        overview => Overview::new(runs, summary),
        candidates => summary.tune.as_ref().map(setup::candidates),
        effects => summary.tune.as_ref().and_then(setup::effects),
        settings => setup::settings(runs),
        terms => figures::terms(summary),
        table_terms => figures::table_terms(summary),
        warnings => warnings::grouped(&summary.warnings),
        notes => notes::closing_notes(runs, summary),
        gates => GateSection::all(runs, summary),
        failures => failures(runs, summary),
        runs => runs.iter().map(describe).collect::<Vec<_>>(),
    };
    render(&facts, gallery.files)
}

pub(crate) fn trend_files(
    sections: Vec<TrendSection>,
    notes: Vec<String>,
) -> Result<Vec<(String, String)>, minijinja::Error> {
    let mut gallery = Gallery::default();
    let section = |section: TrendSection| {
        context! {
            title => section.title,
            headlines => section.headlines,
            steady => section.steady,
            grid => section.table,
            figures => gallery.draw(section.charts),
        }
    };
    let trend: Vec<_> = sections.into_iter().map(section).collect();
    let facts = context!(trend, notes, colours => context!(), ineligible => [(); 0]);
    render(&facts, gallery.files)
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

    context! {
        label => run.label,
        manifest,
        date => manifest.started_at.strftime("%Y-%m-%d %H:%M UTC").to_string(),
        workload => if manifest.kind == RunKind::Verify { "A comparison of answers".to_owned() } else { plan::workload(&manifest.profile) },
        profile => toml::to_string(&manifest.profile).unwrap_or_default(),
        command => repeat::command(run, manifest),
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
