//! The result as it is printed.

use comfy_table::presets::UTF8_HORIZONTAL_ONLY;
use comfy_table::{Attribute, Cell, Color, ContentArrangement, TableComponent};
use paceline_analysis::{Run, Summary};

use crate::layout::table::{Table, Value};
use crate::sections::gate::GateSection;
use crate::sections::overview::Overview;
use crate::sections::{answers, figures, notes, setup, warnings};

const WIDTH: u16 = 100;
/// With more backends than this, a ratio goes under its value rather than beside it.
const MAX_WIDE_COLUMNS: usize = 3;

/// Text that fits [`WIDTH`] columns, built from the top down.
#[derive(Default)]
pub(crate) struct Screen {
    pub(crate) text: String,
    has_colour: bool,
}

pub(crate) fn render(runs: &[Run], summary: &Summary, has_colour: bool) -> String {
    let mut screen = Screen {
        text: String::new(),
        has_colour,
    };
    let has_figures = !summary.results.is_empty();
    let terms = has_figures.then(|| figures::terms(summary));
    screen.overview(&Overview::new(runs, summary), terms.as_deref());

    if let Some(tune) = &summary.tune {
        if let Some(effects) = setup::effects(tune) {
            screen.section(&effects);
        }
        screen.section(&setup::candidates(tune));
    }
    if has_figures {
        for table in figures::tables(runs, summary)
            .into_iter()
            .chain(setup::settings(runs))
        {
            screen.section(&table);
        }
        screen.paragraphs(figures::table_terms(summary).as_slice());
    } else if let Some(table) = answers::table(summary) {
        screen.answers(&table);
    } else if summary.tune.is_none() {
        screen.paragraph(
            "The baseline's answers are saved. Compare others with `paceline verify --reference`.",
        );
    }

    screen.paragraphs(&notes::closing_notes(runs, summary));
    for warning in warnings::grouped(&summary.warnings) {
        screen.paragraph(&format!("warning ({}): {}", warning.kind, warning.message));
    }
    if let Some(gate) = summary.gate.as_ref().map(GateSection::new) {
        screen.paragraph(&gate.heading);
        screen.paragraphs(&gate.checks);
        screen.paragraphs(&gate.notes);
    }
    screen.text
}

impl Screen {
    pub(crate) fn paragraph(&mut self, text: &str) {
        let options = textwrap::Options::new(WIDTH.into()).subsequent_indent("  ");
        self.text += &textwrap::fill(&printable(text), options);
        self.text.push('\n');
    }

    pub(crate) fn paragraphs(&mut self, texts: &[String]) {
        for text in texts {
            self.paragraph(text);
        }
    }

    /// A table with its sentences, and a blank line.
    pub(crate) fn section(&mut self, table: &Table) {
        self.table(table);
        self.paragraphs(&table.headlines);
        self.paragraphs(&table.notes);
        self.text.push('\n');
    }

    /// A report without figures has no `terms`, and none of the overview's lines.
    fn overview(&mut self, overview: &Overview, terms: Option<&str>) {
        self.paragraphs(&overview.conclusions);
        if let Some(command) = &overview.command {
            // Never wrapped, so that it can be copied.
            self.text += &format!("\n  {command}\n\n");
        }
        if let Some(winners) = &overview.winners {
            self.table(winners);
        }
        if let Some(terms) = terms {
            for (label, text) in &overview.lines {
                self.paragraph(&format!("{label}: {text}"));
            }
            self.paragraph(terms);
            self.text.push('\n');
        }
    }

    fn answers(&mut self, table: &Table) {
        self.table(table);
        self.paragraphs(&table.headlines);
        self.paragraph(answers::LEGEND);
        if !table.notes.is_empty() {
            self.text += "\nWhere they differ most:\n";
            self.paragraphs(&table.notes);
        }
    }

    fn table(&mut self, table: &Table) {
        let mut drawn = comfy_table::Table::new();
        drawn
            .load_preset(UTF8_HORIZONTAL_ONLY)
            .remove_style(TableComponent::HorizontalLines)
            .remove_style(TableComponent::MiddleIntersections)
            .set_content_arrangement(ContentArrangement::Dynamic)
            .set_width(WIDTH)
            .force_no_tty();
        if self.has_colour {
            drawn.enforce_styling();
        }

        let headings = std::iter::once(&table.title).chain(&table.columns);
        drawn.set_header(
            headings.map(|name| Cell::new(printable(name)).add_attribute(Attribute::Bold)),
        );

        let mut ratios = table
            .rows
            .iter()
            .flat_map(|row| &row.cells)
            .flat_map(|value| &value.ratio);
        let is_crowded =
            table.columns.len() > MAX_WIDE_COLUMNS && ratios.any(|ratio| ratio.contains('['));
        let separator = if is_crowded { "\n" } else { "  " };
        for row in &table.rows {
            let values = row.cells.iter().map(|value| cell(value, separator));
            drawn.add_row(std::iter::once(Cell::new(printable(&row.label))).chain(values));
        }
        self.text += &format!("{drawn}\n");
    }
}

/// `separator` stands between a value and its ratio.
fn cell(value: &Value, separator: &str) -> Cell {
    let mut text = printable(&value.text);
    if let Some(ratio) = &value.ratio {
        text.extend([separator, ratio]);
    }
    if value.is_winner {
        Cell::new(format!("★ {text}")).fg(Color::Green)
    } else if value.is_failure {
        Cell::new(format!("✗ {text}")).fg(Color::Red)
    } else {
        Cell::new(text)
    }
}

/// An engine's message must not be able to steer the terminal.
fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}
