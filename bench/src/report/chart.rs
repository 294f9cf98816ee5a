//! Draws one chart as SVG, with plotters, and lays a tooltip over each point.

use std::fmt::Write;
use std::ops::Range;

use minijinja::HtmlEscape;
use plotters::prelude::*;

use super::grid::number;

const SIZE: (u32, u32) = (520, 320);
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
const LEGEND_COLUMNS: usize = 3;

pub(super) struct Chart {
    /// Unique, and safe as a file name.
    pub(super) name: String,
    pub(super) title: String,
    pub(super) x: Axis,
    pub(super) y_label: &'static str,
    pub(super) has_lines: bool,
    pub(super) series: Vec<Series>,
}

#[derive(Clone, Copy)]
pub(super) enum Axis {
    Linear(&'static str),
    /// Positions count nines, which spreads out the tail: 1 is p90 and 2 is p99.
    Percentile,
}

pub(super) struct Series {
    pub(super) backend: String,
    /// The backend's place in the report, which fixes its colour.
    pub(super) position: usize,
    pub(super) marks: Vec<Mark>,
}

pub(super) struct Mark {
    pub(super) at: (f64, f64),
    pub(super) tooltip: String,
    pub(super) failed: bool,
}

pub(super) fn colour(position: usize) -> String {
    let RGBColor(red, green, blue) = PALETTE[position % PALETTE.len()];
    format!("#{red:02X}{green:02X}{blue:02X}")
}

impl Chart {
    /// `None` if there is nothing to draw.
    pub(super) fn to_svg(&self) -> Option<String> {
        let (mut drawing, mut tooltips) = (String::new(), String::new());
        self.draw(&mut drawing, &mut tooltips, self.extent(|at| at.0)?, self.extent(|at| at.1)?).ok()?;
        let title = format!("<title>{}</title>", HtmlEscape(&self.title));
        Some(
            drawing
                .replacen('>', &format!(" role=\"img\">{title}"), 1)
                .replace("</svg>", &(tooltips + "</svg>")),
        )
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

    fn draw(
        &self,
        drawing: &mut String,
        tooltips: &mut String,
        x: Range<f64>,
        y: Range<f64>,
    ) -> Result<(), Box<dyn std::error::Error>> {
        let root = SVGBackend::with_string(drawing, SIZE).into_drawing_area();
        let font = ("sans-serif", 16).into_font().color(&INK);
        let legend_height = 20 * self.series.len().div_ceil(LEGEND_COLUMNS) as u32 + 10;
        let nines = x.end;
        let mut chart = ChartBuilder::on(&root)
            .margin_top(legend_height)
            .margin_right(24)
            .x_label_area_size(46)
            .y_label_area_size(68)
            .build_cartesian_2d(x, y)?;
        let x_text = |&value: &f64| match self.x {
            Axis::Linear(_) => tick(&value),
            Axis::Percentile if value.fract() == 0.0 => format!("p{}", percentile(value)),
            Axis::Percentile => String::new(),
        };
        let (x_label, x_ticks) = match self.x {
            Axis::Linear(label) => (label, 6),
            Axis::Percentile => ("percentile", nines as usize + 2),
        };
        let mut mesh = chart.configure_mesh();
        mesh.x_desc(x_label)
            .y_desc(self.y_label)
            .x_labels(x_ticks)
            .y_labels(6)
            .x_label_formatter(&x_text)
            .y_label_formatter(&tick);
        mesh.label_style(font.clone())
            .axis_style(INK.mix(0.6))
            .bold_line_style(INK.mix(0.18))
            .max_light_lines(0)
            .draw()?;

        for (place, series) in self.series.iter().enumerate() {
            let paint = PALETTE[series.position % PALETTE.len()];
            let corner =
                (74 + (place % LEGEND_COLUMNS) as i32 * 145, 10 + (place / LEGEND_COLUMNS) as i32 * 20);
            root.draw(&Circle::new(corner, 5, paint.filled()))?;
            root.draw(&Text::new(
                format!("{:.18}", series.backend),
                (corner.0 + 10, corner.1 - 5),
                font.clone(),
            ))?;
            if self.has_lines {
                chart.draw_series(LineSeries::new(
                    series.marks.iter().map(|mark| mark.at),
                    paint.stroke_width(2),
                ))?;
            }
            let (failed, sound): (Vec<&Mark>, Vec<&Mark>) = series.marks.iter().partition(|mark| mark.failed);
            chart.draw_series(sound.iter().map(|mark| {
                Circle::new(mark.at, 3, paint.mix(if self.has_lines { 1.0 } else { 0.55 }).filled())
            }))?;
            chart.draw_series(failed.iter().map(|mark| Cross::new(mark.at, 4, paint.stroke_width(2))))?;
            for mark in &series.marks {
                let ((x, y), text) =
                    (chart.backend_coord(&mark.at), format!("{}: {}", series.backend, mark.tooltip));
                write!(
                    tooltips,
                    r#"<circle class="hit" cx="{x}" cy="{y}" r="7" fill-opacity="0"><title>{}</title></circle>"#,
                    HtmlEscape(&text)
                )?;
            }
        }
        Ok(root.present()?)
    }
}

/// The percentile that has this many nines.
fn percentile(nines: f64) -> f64 {
    ((1.0 - 10f64.powf(-nines)) * 1e6).round() / 1e4
}

fn tick(&value: &f64) -> String {
    match value {
        10_000.0.. => format!("{}k", (value / 100.0).round() / 10.0),
        _ => number(value).parse::<f64>().unwrap_or(value).to_string(),
    }
}
