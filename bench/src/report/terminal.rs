//! The result as it is printed.

use comfy_table::presets::UTF8_HORIZONTAL_ONLY;
use comfy_table::{
    Attribute, Cell, CellAlignment, Color, ContentArrangement, Table, TableComponent,
};

use super::grid::{self, Grid, Value};
use super::{answers, glance, setup};
use crate::analysis::{Run, Summary};

const WIDTH: usize = 100;
/// With more backends than this, a ratio goes under its value rather than beside it.
const MAX_WIDE_COLUMNS: usize = 3;

pub(super) fn render(runs: &[Run], summary: &Summary, colour: bool) -> String {
    let (glance, grids) = (glance::glance(runs, summary), grid::grids(summary));
    let mut out = String::from_iter(glance.conclusion.iter().map(|sentence| wrap(sentence)));
    out.extend(
        glance
            .winners
            .iter()
            .map(|grid| format!("{}\n", table(grid, colour))),
    );
    if !grids.is_empty() {
        out.extend(
            glance
                .lines
                .iter()
                .map(|(label, text)| wrap(&format!("{label}: {text}"))),
        );
        out += &(wrap(&[grid::MARKS, grid::TERMS].join(" ")) + "\n");
    }
    let tables = summary
        .tune
        .iter()
        .map(setup::candidates)
        .chain(grids)
        .chain(setup::settings(runs).filter(|_| !summary.results.is_empty()));
    out.extend(tables.map(|grid| section(&grid, colour)));
    match answers::grid(summary) {
        _ if !summary.results.is_empty() => out += &wrap(grid::RATIOS),
        Some(grid) => {
            out += &format!("{}\n", table(&grid, colour));
            out.extend(grid.headlines.iter().map(|sentence| wrap(sentence)));
            out += &(wrap(answers::LEGEND)
                + if grid.notes.is_empty() {
                    ""
                } else {
                    "\nWhere they part most:\n"
                });
            out.extend(grid.notes.iter().map(|sentence| wrap(sentence)));
        }
        None if summary.tune.is_none() => {
            out += "The baseline's answers are saved. Compare others with `paceline verify --reference`.\n"
        }
        None => {}
    }
    out.extend(
        grid::closing_notes(runs, summary)
            .iter()
            .map(|note| wrap(note)),
    );
    out.extend(
        glance::cautions(&summary.warnings)
            .iter()
            .map(|it| wrap(&format!("warning ({}): {}", it.kind, it.message))),
    );
    out.extend(grid::gate_lines(summary).iter().map(|line| wrap(line)));
    out
}

pub(super) fn section(grid: &Grid, colour: bool) -> String {
    format!(
        "{}\n{}\n",
        table(grid, colour),
        String::from_iter(
            grid.headlines
                .iter()
                .chain(&grid.notes)
                .map(|sentence| wrap(sentence))
        )
    )
}

fn table(grid: &Grid, colour: bool) -> Table {
    let mut table = Table::new();
    table
        .load_preset(UTF8_HORIZONTAL_ONLY)
        .set_content_arrangement(ContentArrangement::Dynamic)
        .set_width(WIDTH as u16)
        .force_no_tty();
    table
        .remove_style(TableComponent::HorizontalLines)
        .remove_style(TableComponent::MiddleIntersections);
    if colour {
        table.enforce_styling();
    }
    table.set_header(
        [&grid.title]
            .into_iter()
            .chain(&grid.columns)
            .map(|name| Cell::new(printable(name)).add_attribute(Attribute::Bold)),
    );
    let has_intervals = grid
        .rows
        .iter()
        .flat_map(|row| &row.cells)
        .any(|value| value.ratio.as_ref().is_some_and(|it| it.contains('[')));
    let separator = if grid.columns.len() > MAX_WIDE_COLUMNS && has_intervals {
        "\n"
    } else {
        "  "
    };
    for row in &grid.rows {
        let cell = |value: &Value| {
            let star = if value.is_winner {
                "★ "
            } else if value.is_failure {
                "✗ "
            } else {
                ""
            };
            let cell = Cell::new(format!(
                "{star}{}{}",
                printable(&value.text),
                value
                    .ratio
                    .as_ref()
                    .map_or(String::new(), |ratio| format!("{separator}{ratio}"))
            ));
            if value.is_winner {
                cell.fg(Color::Green)
            } else if value.is_failure {
                cell.fg(Color::Red)
            } else {
                cell
            }
        };
        table.add_row(
            [Cell::new(printable(&row.label))]
                .into_iter()
                .chain(row.cells.iter().map(cell)),
        );
    }
    table
        .column_iter_mut()
        .skip(1)
        .for_each(|column| column.set_cell_alignment(CellAlignment::Left));
    table
}

pub(super) fn wrap(text: &str) -> String {
    textwrap::fill(
        &printable(text),
        textwrap::Options::new(WIDTH).subsequent_indent("  "),
    ) + "\n"
}

/// An engine's message must not be able to steer the terminal.
fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}
