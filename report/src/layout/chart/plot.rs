//! Points and lines on two axes.

use std::fmt::Write;

use minijinja::HtmlEscape;
use plotters::coord::types::RangedCoordf64;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::axis::{Axis, Scale, from_zero, tick};
use super::labels::Room;
use super::legend::Legend;
use super::style::{self, Canvas, Drawing, Drawn, INK, WIDTH, font, marked, paint};

/// The legend adds to it.
const HEIGHT: u32 = 270;

type Plot<'a, 'b> = ChartContext<'a, SVGBackend<'b>, Cartesian2d<RangedCoordf64, RangedCoordf64>>;

pub(crate) struct Chart {
    /// Unique, and safe as a file name.
    pub(crate) name: String,
    pub(crate) title: String,
    pub(crate) x: Axis,
    pub(crate) y_label: String,
    pub(crate) has_lines: bool,
    pub(crate) series: Vec<Series>,
}

pub(crate) struct Series {
    pub(crate) backend: String,
    /// The backend's place in the report, which fixes its colour.
    pub(crate) position: usize,
    /// At every load or run that the chart shows.
    pub(crate) is_ineligible: bool,
    pub(crate) marks: Vec<Mark>,
}

/// One point of a series.
pub(crate) struct Mark {
    pub(crate) at: (f64, f64),
    pub(crate) tooltip: String,
    /// Drawn as a cross, and no line goes through it.
    pub(crate) failed: bool,
    /// Written beside it, if there is room.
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

    fn place(&self, scale: &Scale) -> (f64, f64) {
        ((scale.place)(self.at.0), self.at.1)
    }
}

impl Chart {
    /// `None` if there is nothing to draw.
    pub(crate) fn draw(mut self) -> Option<Drawing> {
        for series in &mut self.series {
            let is_finite = |mark: &Mark| mark.at.0.is_finite() && mark.at.1.is_finite();
            series.marks.retain(is_finite);
        }
        let scale = self.x.fit(self.marks().map(|mark| mark.at.0).collect())?;

        let mut svg = String::new();
        let mut tooltips = String::new();
        self.draw_into(&mut svg, &mut tooltips, &scale).ok()?;
        Some(Drawing {
            svg: style::finish(&svg, &self.title, &tooltips),
            name: self.name,
            title: self.title,
        })
    }

    pub(crate) fn marks(&self) -> impl Iterator<Item = &Mark> {
        self.series.iter().flat_map(|series| &series.marks)
    }

    fn draw_into(&self, svg: &mut String, tooltips: &mut String, scale: &Scale) -> Drawn {
        let mut legend = Legend::default();
        for series in &self.series {
            let name = marked(&series.backend, series.is_ineligible);
            legend.add(&name, paint(series.position));
        }

        let highest = self.marks().map(|mark| mark.at.1).fold(0.0, f64::max);
        let size = (WIDTH, HEIGHT + legend.height());
        let canvas = SVGBackend::with_string(svg, size).into_drawing_area();
        let mut plot = ChartBuilder::on(&canvas)
            .margin_top(legend.height())
            .margin_right(24)
            .x_label_area_size(50)
            .y_label_area_size(78)
            .build_cartesian_2d(scale.range.clone(), from_zero(highest))?;

        legend.draw(&canvas)?;
        self.draw_axes(&canvas, &mut plot, scale)?;
        for series in &self.series {
            series.draw(&mut plot, scale, self.has_lines)?;
            series.write_tooltips(&plot, scale, tooltips)?;
        }
        self.draw_labels(&canvas, &plot, scale)?;
        Ok(canvas.present()?)
    }

    fn draw_axes(&self, canvas: &Canvas, plot: &mut Plot, scale: &Scale) -> Drawn {
        plot.configure_mesh()
            .x_desc(&scale.label)
            .y_desc(&self.y_label)
            .x_labels(if scale.ticks.is_some() { 0 } else { 5 })
            .y_labels(6)
            .x_label_formatter(&tick)
            .y_label_formatter(&tick)
            .label_style(font())
            .axis_style(INK.mix(0.6))
            .bold_line_style(INK.mix(0.18))
            .max_light_lines(0)
            .draw()?;

        let mut room = Room::default();
        for (value, text) in scale.ticks.iter().flatten() {
            let (x, y) = plot.backend_coord(&((scale.place)(*value), 0.0));
            if let Some(middle) = room.centred((x, y), text) {
                let centred = font().pos(Pos::new(HPos::Center, VPos::Top));
                canvas.draw(&PathElement::new([(x, y), (x, y + 5)], INK))?;
                canvas.draw(&Text::new(text.as_str(), (middle, y + 9), centred))?;
            }
        }
        Ok(())
    }

    fn draw_labels(&self, canvas: &Canvas, plot: &Plot, scale: &Scale) -> Drawn {
        let (across, down) = plot.plotting_area().get_pixel_range();
        let mut room = Room::within(across.start, down.start - 8, down.end);
        let point = |mark: &Mark| plot.backend_coord(&mark.place(scale));
        for mark in self.marks() {
            room.take_point(point(mark));
        }

        for mark in self.marks() {
            if let Some(label) = &mark.label
                && let Some((left, top)) = room.beside(point(mark), label)
            {
                canvas.draw(&Text::new(label.as_str(), (left, top + 3), font()))?;
            }
        }
        Ok(())
    }
}

impl Series {
    fn draw(&self, plot: &mut Plot, scale: &Scale, has_lines: bool) -> Drawn {
        let colour = paint(self.position);
        let stroke = colour.stroke_width(2);
        if has_lines {
            for stretch in self.marks.split(|mark| mark.failed) {
                let points = stretch.iter().map(|mark| mark.place(scale));
                plot.draw_series(LineSeries::new(points, stroke))?;
            }
        }

        // Without lines there are many dots, which overlap.
        let opacity = if has_lines { 1.0 } else { 0.55 };
        let fill = colour.mix(opacity).filled();
        let (failed, sound): (Vec<&Mark>, Vec<&Mark>) =
            self.marks.iter().partition(|mark| mark.failed);
        let dot = |mark: &Mark| Circle::new(mark.place(scale), 3, fill);
        let cross = |mark: &Mark| Cross::new(mark.place(scale), 4, stroke);
        plot.draw_series(sound.into_iter().map(dot))?;
        plot.draw_series(failed.into_iter().map(cross))?;
        Ok(())
    }

    fn write_tooltips(&self, plot: &Plot, scale: &Scale, tooltips: &mut String) -> Drawn {
        for mark in &self.marks {
            let (x, y) = plot.backend_coord(&mark.place(scale));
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
