//! One figure of each backend, as bars from zero.

use plotters::prelude::*;

use super::style::{
    self, Drawing, Drawn, LINE_CHARACTERS, LINE_HEIGHT, WIDTH, font, marked, paint,
};

use crate::layout::table::number;

const THICKNESS: i32 = 16;
const SPACING: i32 = 10;
/// Leaves room for the figure after it.
const LONGEST: f64 = 300.0;

pub(crate) struct Bars {
    /// Safe as a file name.
    pub(crate) name: String,
    pub(crate) title: String,
    pub(crate) bars: Vec<Bar>,
}

pub(crate) struct Bar {
    pub(crate) backend: String,
    /// The backend's place in the report, which fixes its colour.
    pub(crate) position: usize,
    pub(crate) value: f64,
    /// Then it is hollow.
    pub(crate) is_ineligible: bool,
}

impl Bar {
    fn lines(&self) -> Vec<String> {
        let name = marked(&self.backend, self.is_ineligible);
        let lines = textwrap::wrap(&name, LINE_CHARACTERS);
        lines.into_iter().map(String::from).collect()
    }

    fn height(&self) -> i32 {
        LINE_HEIGHT * self.lines().len() as i32 + THICKNESS + SPACING
    }
}

impl Bars {
    /// `None` unless there are two to compare.
    pub(crate) fn draw(self) -> Option<Drawing> {
        if self.bars.len() < 2 {
            return None;
        }
        let mut svg = String::new();
        self.draw_into(&mut svg).ok()?;
        Some(Drawing {
            svg: style::finish(&svg, &self.title, ""),
            name: self.name,
            title: self.title,
        })
    }

    fn draw_into(&self, svg: &mut String) -> Drawn {
        let height = SPACING + self.bars.iter().map(Bar::height).sum::<i32>();
        let canvas = SVGBackend::with_string(svg, (WIDTH, height as u32)).into_drawing_area();
        let largest = self.bars.iter().map(|bar| bar.value).fold(1e-9, f64::max);

        let mut top = SPACING;
        for bar in &self.bars {
            for line in bar.lines() {
                canvas.draw(&Text::new(line, (1, top), font()))?;
                top += LINE_HEIGHT;
            }

            let colour = paint(bar.position);
            let fill = if bar.is_ineligible {
                colour.stroke_width(1)
            } else {
                colour.filled()
            };
            let end = 2 + (bar.value / largest * LONGEST) as i32;
            canvas.draw(&Rectangle::new([(1, top), (end, top + THICKNESS)], fill))?;
            canvas.draw(&Text::new(number(bar.value), (end + 6, top + 2), font()))?;
            top += THICKNESS + SPACING;
        }
        Ok(canvas.present()?)
    }
}
