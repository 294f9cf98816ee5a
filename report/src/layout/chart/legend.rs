//! The names of a chart's series, above it.

use plotters::prelude::*;

use super::style::{Canvas, Drawn, LINE_CHARACTERS, LINE_HEIGHT, WIDTH, font, text_width};

/// For the dot and the space after a name.
const PADDING: i32 = 26;

/// One name, in lines that fit, and the pixel at which it begins.
struct Entry {
    left: i32,
    top: i32,
    lines: Vec<String>,
    paint: RGBColor,
}

#[derive(Default)]
pub(super) struct Legend {
    entries: Vec<Entry>,
    /// Where the next name would begin.
    left: i32,
    top: i32,
}

impl Legend {
    /// Short names share a line.
    pub(super) fn add(&mut self, name: &str, paint: RGBColor) {
        let width = text_width(name) + PADDING;
        if self.left > 0 && self.left + width > WIDTH as i32 {
            self.left = 0;
            self.top += LINE_HEIGHT;
        }

        let lines = textwrap::wrap(name, LINE_CHARACTERS);
        let further_lines = lines.len() as i32 - 1;
        self.entries.push(Entry {
            left: self.left + 8,
            top: self.top + 6,
            lines: lines.into_iter().map(String::from).collect(),
            paint,
        });
        self.left += width;
        self.top += LINE_HEIGHT * further_lines;
    }

    pub(super) fn height(&self) -> u32 {
        (self.top + LINE_HEIGHT + 12) as u32
    }

    pub(super) fn draw(&self, canvas: &Canvas) -> Drawn {
        for entry in &self.entries {
            let dot = (entry.left, entry.top + 5);
            canvas.draw(&Circle::new(dot, 5, entry.paint.filled()))?;
            let tops = (entry.top..).step_by(LINE_HEIGHT as usize);
            for (line, top) in entry.lines.iter().zip(tops) {
                canvas.draw(&Text::new(line.as_str(), (entry.left + 10, top), font()))?;
            }
        }
        Ok(())
    }
}
