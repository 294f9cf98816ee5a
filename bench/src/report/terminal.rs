//! The result as it is printed.

use comfy_table::presets::UTF8_HORIZONTAL_ONLY;
use comfy_table::{Attribute, Cell, CellAlignment, Color, ContentArrangement, Table, TableComponent};

use super::answers;
use super::grid::{self, Grid, Value};
use crate::analysis::{Run, Summary};

const WIDTH: usize = 100;
/// With more backends than this, a ratio goes under its value rather than beside it.
const MAX_WIDE_COLUMNS: usize = 3;

pub(super) fn render(runs: &[Run], summary: &Summary, colour: bool) -> String {
    let mut out = String::new();
    let grids = grid::grids(summary);
    for grid in &grids {
        out += &format!("{}\n", table(grid, colour));
        out.extend(grid.headlines.iter().chain(&grid.notes).map(|sentence| wrap(sentence)));
        out.push('\n');
    }
    if grids.iter().flat_map(|grid| &grid.rows).flat_map(|row| &row.cells).any(|value| value.ratio.is_some())
    {
        out += "★ marks a clear winner. Ratios are to the baseline, with their 95% intervals.\n";
    }
    match answers::grid(summary) {
        // Beside a bench's tables, a sentence for each is enough.
        Some(grid) if !grids.is_empty() => out.extend(grid.headlines.iter().map(|sentence| wrap(sentence))),
        Some(grid) => {
            out += &format!("{}\n", table(&grid, colour));
            out.extend(grid.headlines.iter().map(|sentence| wrap(sentence)));
            out += &(wrap(answers::LEGEND)
                + if grid.notes.is_empty() { "" } else { "\nWhere they part most:\n" });
            out.extend(grid.notes.iter().map(|sentence| wrap(sentence)));
        }
        None if grids.is_empty() => {
            out += "The baseline's answers are saved. Compare others with `paceline verify --reference`.\n"
        }
        None => {}
    }
    out.extend(grid::closing_notes(runs, summary).iter().map(|note| wrap(note)));
    for warning in &summary.warnings {
        out += &wrap(&format!(
            "warning ({}): {}",
            serde_json::json!(warning.kind).as_str().unwrap_or_default(),
            warning.message
        ));
    }
    out.extend(grid::gate_lines(summary).iter().map(|line| wrap(line)));
    out
}

fn table(grid: &Grid, colour: bool) -> Table {
    let mut table = Table::new();
    table
        .load_preset(UTF8_HORIZONTAL_ONLY)
        .set_content_arrangement(ContentArrangement::Dynamic)
        .set_width(WIDTH as u16)
        .force_no_tty();
    table.remove_style(TableComponent::HorizontalLines).remove_style(TableComponent::MiddleIntersections);
    if colour {
        table.enforce_styling();
    }
    table.set_header(
        [&grid.load]
            .into_iter()
            .chain(&grid.backends)
            .map(|name| Cell::new(printable(name)).add_attribute(Attribute::Bold)),
    );
    let separator = if grid.backends.len() > MAX_WIDE_COLUMNS { "\n" } else { "  " };
    for row in &grid.rows {
        let cell = |value: &Value| {
            let star = if value.is_winner { "★ " } else { "" };
            let cell = Cell::new(format!(
                "{star}{}{}",
                value.text,
                value.ratio.as_ref().map_or(String::new(), |ratio| format!("{separator}{ratio}"))
            ));
            if value.is_winner { cell.fg(Color::Green) } else { cell }
        };
        table.add_row([Cell::new(&row.label)].into_iter().chain(row.cells.iter().map(cell)));
    }
    table.column_iter_mut().skip(1).for_each(|column| column.set_cell_alignment(CellAlignment::Left));
    table
}

fn wrap(text: &str) -> String {
    textwrap::fill(&printable(text), textwrap::Options::new(WIDTH).subsequent_indent("  ")) + "\n"
}

/// An engine's message must not be able to steer the terminal.
fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}
