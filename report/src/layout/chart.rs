//! Draws one chart as SVG, with plotters, and lays a tooltip over each point.

use std::fmt::Write;
use std::ops::Range;

use minijinja::HtmlEscape;
use plotters::coord::Shift;
use plotters::coord::types::RangedCoordf64;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

/// Narrow, so that its text is still legible on a phone. The legend adds to the height.
const WIDTH: u32 = 400;
const HEIGHT: u32 = 270;
/// Okabe and Ito's palette, which readers who are colour-blind can tell apart, on light or dark.
const PALETTE: [RGBColor; 7] = [
    RGBColor(0x1B, 0x84, 0xC6),
    RGBColor(0xE6, 0x9F, 0x00),
    RGBColor(0x00, 0x9E, 0x73),
    RGBColor(0xCC, 0x79, 0xA7),
    RGBColor(0x56, 0xB4, 0xE9),
    RGBColor(0xD5, 0x5E, 0x00),
    RGBColor(0x8C, 0x8C, 0x8C),
];
/// Reads on a white page and on a black one.
const INK: RGBColor = RGBColor(0x77, 0x7F, 0x8A);
const LEGEND_CHARACTERS: usize = 46;
const LINE_HEIGHT: i32 = 19;
const PERCENTILE_LABEL_WIDTH: i32 = 34;

type Canvas<'a> = DrawingArea<SVGBackend<'a>, Shift>;
type Plot<'a, 'b> = ChartContext<'a, SVGBackend<'b>, Cartesian2d<RangedCoordf64, RangedCoordf64>>;
type Drawn = Result<(), Box<dyn std::error::Error>>;

/// One series' name, in lines that fit, and the pixel at which it begins.
struct LegendEntry {
    left: i32,
    top: i32,
    lines: Vec<String>,
}

pub(crate) struct Chart {
    /// Unique, and safe as a file name.
    pub(crate) name: String,
    pub(crate) title: String,
    pub(crate) x: Axis,
    pub(crate) y_label: String,
    pub(crate) has_lines: bool,
    pub(crate) series: Vec<Series>,
}

#[derive(Clone, Copy)]
pub(crate) enum Axis {
    Linear(&'static str),
    /// Positions count nines, which spreads out the tail: 1 is p90 and 2 is p99.
    Percentile,
}

pub(crate) struct Series {
    pub(crate) backend: String,
    /// The backend's place in the report, which fixes its colour.
    pub(crate) position: usize,
    pub(crate) marks: Vec<Mark>,
}

/// One point of a series.
pub(crate) struct Mark {
    pub(crate) at: (f64, f64),
    pub(crate) tooltip: String,
    /// Drawn as a cross, and no line goes through it.
    pub(crate) failed: bool,
    /// Written beside it.
    pub(crate) label: Option<String>,
}

impl Mark {
    pub(crate) fn new(at: (f64, f64), tooltip: String) -> Self {
        Self {
            at,
            tooltip,
            failed: false,
            label: None,
        }
    }
}

pub(crate) fn colour(position: usize) -> String {
    let RGBColor(red, green, blue) = PALETTE[position % PALETTE.len()];
    format!("#{red:02X}{green:02X}{blue:02X}")
}

impl Chart {
    /// `None` if there is nothing to draw.
    pub(crate) fn to_svg(&self) -> Option<String> {
        let x = self.extent(|(x, _)| x)?;
        let y = self.extent(|(_, y)| y)?;
        let mut drawing = String::new();
        let mut tooltips = String::new();
        self.draw(&mut drawing, &mut tooltips, x, y).ok()?;

        // plotters can write neither a title nor tooltips, so both are put into its text.
        let title = format!(" role=\"img\"><title>{}</title>", HtmlEscape(&self.title));
        let titled = drawing.replacen('>', &title, 1);
        Some(titled.replace("</svg>", &(tooltips + "</svg>")))
    }

    /// From zero, so that a small difference does not look like a large one.
    fn extent(&self, pick: fn((f64, f64)) -> f64) -> Option<Range<f64>> {
        let largest = self
            .series
            .iter()
            .flat_map(|series| &series.marks)
            .map(|mark| pick(mark.at))
            .filter(|value| value.is_finite())
            .reduce(f64::max)?;
        Some(0.0..largest.max(1e-3) * 1.06)
    }

    /// An entry for each series. Short names share a line.
    fn legend(&self) -> Vec<LegendEntry> {
        let mut entries = Vec::new();
        let mut used_characters = 0;
        let mut top = 6;
        for series in &self.series {
            let characters = series.backend.chars().count() + 3;
            if used_characters > 0 && used_characters + characters > LEGEND_CHARACTERS {
                used_characters = 0;
                top += LINE_HEIGHT;
            }

            let wrapped = textwrap::wrap(&series.backend, LEGEND_CHARACTERS);
            let entry = LegendEntry {
                left: 8 + 8 * used_characters as i32,
                top,
                lines: wrapped.into_iter().map(String::from).collect(),
            };
            used_characters += characters;
            top = entry.bottom() - LINE_HEIGHT;
            entries.push(entry);
        }
        entries
    }

    fn draw(
        &self,
        drawing: &mut String,
        tooltips: &mut String,
        x: Range<f64>,
        y: Range<f64>,
    ) -> Drawn {
        let legend = self.legend();
        let legend_height = legend.last().map_or(0, LegendEntry::bottom) as u32 + 4;
        let size = (WIDTH, HEIGHT + legend_height);
        let canvas = SVGBackend::with_string(drawing, size).into_drawing_area();
        let mut plot = ChartBuilder::on(&canvas)
            .margin_top(legend_height)
            .margin_right(24)
            .x_label_area_size(46)
            .y_label_area_size(66)
            .build_cartesian_2d(x, y)?;

        self.draw_axes(&canvas, &mut plot)?;
        for (series, entry) in self.series.iter().zip(legend) {
            entry.draw(&canvas, series.paint())?;
            series.draw(&mut plot, self.has_lines)?;
            series.annotate(&canvas, &plot, tooltips)?;
        }
        Ok(canvas.present()?)
    }

    fn draw_axes(&self, canvas: &Canvas, plot: &mut Plot) -> Drawn {
        let (x_label, x_ticks) = match self.x {
            Axis::Linear(label) => (label, 5),
            Axis::Percentile => ("percentile", 0),
        };
        plot.configure_mesh()
            .x_desc(x_label)
            .y_desc(&self.y_label)
            .x_labels(x_ticks)
            .y_labels(6)
            .x_label_formatter(&tick)
            .y_label_formatter(&tick)
            .label_style(font())
            .axis_style(INK.mix(0.6))
            .bold_line_style(INK.mix(0.18))
            .max_light_lines(0)
            .draw()?;

        match self.x {
            Axis::Linear(_) => Ok(()),
            Axis::Percentile => draw_percentile_ticks(canvas, plot),
        }
    }
}

impl LegendEntry {
    fn bottom(&self) -> i32 {
        self.top + LINE_HEIGHT * self.lines.len() as i32
    }

    fn draw(self, canvas: &Canvas, paint: RGBColor) -> Drawn {
        canvas.draw(&Circle::new((self.left, self.top + 5), 5, paint.filled()))?;
        let tops = (self.top..).step_by(LINE_HEIGHT as usize);
        for (line, top) in self.lines.into_iter().zip(tops) {
            canvas.draw(&Text::new(line, (self.left + 10, top), font()))?;
        }
        Ok(())
    }
}

impl Series {
    fn paint(&self) -> RGBColor {
        PALETTE[self.position % PALETTE.len()]
    }

    fn draw(&self, plot: &mut Plot, has_lines: bool) -> Drawn {
        let stroke = self.paint().stroke_width(2);
        if has_lines {
            for stretch in self.marks.split(|mark| mark.failed) {
                let points = stretch.iter().map(|mark| mark.at);
                plot.draw_series(LineSeries::new(points, stroke))?;
            }
        }

        // Without lines there are many dots, which overlap.
        let opacity = if has_lines { 1.0 } else { 0.55 };
        let fill = self.paint().mix(opacity).filled();
        let (failed, sound): (Vec<&Mark>, Vec<&Mark>) =
            self.marks.iter().partition(|mark| mark.failed);
        plot.draw_series(sound.iter().map(|mark| Circle::new(mark.at, 3, fill)))?;
        plot.draw_series(failed.iter().map(|mark| Cross::new(mark.at, 4, stroke)))?;
        Ok(())
    }

    /// Draws the marks' labels, and adds their tooltips to `tooltips`.
    fn annotate(&self, canvas: &Canvas, plot: &Plot, tooltips: &mut String) -> Drawn {
        for mark in &self.marks {
            let (x, y) = plot.backend_coord(&mark.at);
            if let Some(label) = &mark.label {
                canvas.draw(&Text::new(label.as_str(), (x + 5, y - 15), font()))?;
            }

            let text = format!("{}: {}", self.backend, mark.tooltip);
            write!(
                tooltips,
                r#"<circle class="hit" cx="{x}" cy="{y}" r="7" fill-opacity="0"><title>{}</title></circle>"#,
                HtmlEscape(&text)
            )?;
        }
        Ok(())
    }
}

fn draw_percentile_ticks(canvas: &Canvas, plot: &Plot) -> Drawn {
    // The further the axis reaches, the more its left end is squeezed.
    let reach = plot.x_range().end;
    let is_wanted = |&percentile: &f64| match percentile {
        0.0 => reach < nines(99.9),
        75.0 | 95.0 => reach < nines(99.0),
        _ => true,
    };
    let percentiles = [0.0, 50.0, 75.0, 90.0, 95.0, 99.0, 99.9, 99.99, 99.999];

    let mut free_from = i32::MIN;
    for percentile in percentiles.into_iter().filter(is_wanted) {
        let (x, y) = plot.backend_coord(&(nines(percentile), 0.0));
        let has_room = x >= free_from || percentile == 50.0;
        if nines(percentile) > reach || !has_room {
            continue;
        }

        let centred = font().pos(Pos::new(HPos::Center, VPos::Top));
        canvas.draw(&PathElement::new([(x, y), (x, y + 5)], INK))?;
        canvas.draw(&Text::new(format!("p{percentile}"), (x, y + 9), centred))?;
        free_from = x + PERCENTILE_LABEL_WIDTH;
    }
    Ok(())
}

fn font() -> TextStyle<'static> {
    ("sans-serif", 17).into_font().color(&INK)
}

/// A percentile's place on its axis.
pub(crate) fn nines(percentile: f64) -> f64 {
    -(1.0 - percentile / 100.0).log10()
}

fn tick(&value: &f64) -> String {
    match value {
        10_000.0.. => format!("{}k", (value / 100.0).round() / 10.0),
        _ => ((value * 1e9).round() / 1e9).to_string(),
    }
}
