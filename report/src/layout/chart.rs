//! Draws one chart as SVG, with plotters, and lays a tooltip over each point.

use std::fmt::Write;
use std::ops::Range;

use minijinja::HtmlEscape;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

/// Narrow, so that its text is still legible on a phone. The legend adds to the height.
const SIZE: (u32, u32) = (400, 270);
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
        let mut drawing = String::new();
        let mut tooltips = String::new();
        self.draw(
            &mut drawing,
            &mut tooltips,
            self.extent(|at| at.0)?,
            self.extent(|at| at.1)?,
        )
        .ok()?;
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

    /// Where each series' name goes, whole, in lines that fit.
    fn legend(&self) -> Vec<(&Series, (i32, i32), Vec<String>)> {
        let mut used = 0;
        let mut top = 6;
        let place = |series: &'_ Series| {
            let lines: Vec<_> = textwrap::wrap(&series.backend, LEGEND_CHARACTERS)
                .into_iter()
                .map(String::from)
                .collect();
            let width = series.backend.chars().count() + 3;
            if used > 0 && used + width > LEGEND_CHARACTERS {
                used = 0;
                top += LINE_HEIGHT;
            }
            let corner = (8 + 8 * used as i32, top);
            used += width;
            top += LINE_HEIGHT * (lines.len() as i32 - 1);
            (corner, lines)
        };
        self.series
            .iter()
            .zip(self.series.iter().map(place))
            .map(|(series, (corner, lines))| (series, corner, lines))
            .collect()
    }

    fn draw(
        &self,
        drawing: &mut String,
        tooltips: &mut String,
        x: Range<f64>,
        y: Range<f64>,
    ) -> Result<(), Box<dyn std::error::Error>> {
        let legend = self.legend();
        let legend_height = legend
            .last()
            .map_or(0, |(_, (_, y), lines)| y + LINE_HEIGHT * lines.len() as i32)
            as u32
            + 4;
        let root =
            SVGBackend::with_string(drawing, (SIZE.0, SIZE.1 + legend_height)).into_drawing_area();
        let font = ("sans-serif", 17).into_font().color(&INK);
        let reach = x.end;
        let mut chart = ChartBuilder::on(&root)
            .margin_top(legend_height)
            .margin_right(24)
            .x_label_area_size(46)
            .y_label_area_size(66)
            .build_cartesian_2d(x, y)?;
        let (x_label, x_ticks) = match self.x {
            Axis::Linear(label) => (label, 5),
            Axis::Percentile => ("percentile", 0),
        };
        let mut mesh = chart.configure_mesh();
        mesh.x_desc(x_label)
            .y_desc(&self.y_label)
            .x_labels(x_ticks)
            .y_labels(6)
            .x_label_formatter(&tick)
            .y_label_formatter(&tick);
        mesh.label_style(font.clone())
            .axis_style(INK.mix(0.6))
            .bold_line_style(INK.mix(0.18))
            .max_light_lines(0)
            .draw()?;

        let mut last_label = i32::MIN;
        for percentile in [0.0, 50.0, 75.0, 90.0, 95.0, 99.0, 99.9, 99.99, 99.999]
            .into_iter()
            .filter(|_| x_ticks == 0)
        {
            let (x, y) = chart.backend_coord(&(nines(percentile), 0.0));
            let is_round = percentile != 75.0 && percentile != 95.0;
            if nines(percentile) <= reach
                && (x - 34 >= last_label || percentile == 50.0)
                && (is_round || reach < 2.0)
                && (percentile > 0.0 || reach < 3.0)
            {
                root.draw(&PathElement::new([(x, y), (x, y + 5)], INK))?;
                root.draw(&Text::new(
                    format!("p{percentile}"),
                    (x, y + 9),
                    font.pos(Pos::new(HPos::Center, VPos::Top)),
                ))?;
                last_label = x;
            }
        }
        for (series, (x, y), lines) in legend {
            let paint = PALETTE[series.position % PALETTE.len()];
            root.draw(&Circle::new((x, y + 5), 5, paint.filled()))?;
            for (line, below) in lines.into_iter().zip((0..).step_by(LINE_HEIGHT as usize)) {
                root.draw(&Text::new(line, (x + 10, y + below), font.clone()))?;
            }
            for stretch in series
                .marks
                .split(|mark| mark.failed)
                .filter(|_| self.has_lines)
            {
                chart.draw_series(LineSeries::new(
                    stretch.iter().map(|mark| mark.at),
                    paint.stroke_width(2),
                ))?;
            }
            let (failed, sound): (Vec<&Mark>, Vec<&Mark>) =
                series.marks.iter().partition(|mark| mark.failed);
            chart.draw_series(sound.iter().map(|mark| {
                Circle::new(
                    mark.at,
                    3,
                    paint.mix(if self.has_lines { 1.0 } else { 0.55 }).filled(),
                )
            }))?;
            chart.draw_series(
                failed
                    .iter()
                    .map(|mark| Cross::new(mark.at, 4, paint.stroke_width(2))),
            )?;
            for mark in &series.marks {
                let (x, y) = chart.backend_coord(&mark.at);
                let text = format!("{}: {}", series.backend, mark.tooltip);
                if let Some(label) = &mark.label {
                    root.draw(&Text::new(label.as_str(), (x + 5, y - 15), font.clone()))?;
                }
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
