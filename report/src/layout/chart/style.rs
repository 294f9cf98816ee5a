//! The sizes, colours and font that all charts share.

use minijinja::HtmlEscape;
use plotters::coord::Shift;
use plotters::prelude::*;

/// Narrow, so that its text is still legible on a phone.
pub(super) const WIDTH: u32 = 400;
pub(super) const LINE_HEIGHT: i32 = 19;
/// Of a digit, with a little to spare.
const CHARACTER_WIDTH: i32 = 8;
/// How many fit a line.
pub(super) const LINE_CHARACTERS: usize = 44;
/// Reads on a white page and on a black one.
pub(super) const INK: RGBColor = RGBColor(0x77, 0x7F, 0x8A);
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

pub(super) type Canvas<'a> = DrawingArea<SVGBackend<'a>, Shift>;
pub(super) type Drawn = Result<(), Box<dyn std::error::Error>>;

pub(crate) struct Drawing {
    /// Unique, and safe as a file name.
    pub(crate) name: String,
    pub(crate) title: String,
    pub(crate) svg: String,
}

/// `position` is a backend's place in the report.
pub(super) fn paint(position: usize) -> RGBColor {
    PALETTE[position % PALETTE.len()]
}

pub(crate) fn colour(position: usize) -> String {
    let RGBColor(red, green, blue) = paint(position);
    format!("#{red:02X}{green:02X}{blue:02X}")
}

pub(super) fn font() -> TextStyle<'static> {
    ("sans-serif", 17).into_font().color(&INK)
}

pub(super) fn text_width(text: &str) -> i32 {
    text.chars().count() as i32 * CHARACTER_WIDTH
}

/// plotters can write neither a title nor tooltips, so both are put into its text.
pub(super) fn finish(drawing: &str, title: &str, tooltips: &str) -> String {
    let title = format!(" role=\"img\"><title>{}</title>", HtmlEscape(title));
    let titled = drawing.replacen('>', &title, 1);
    titled.replace("</svg>", &format!("{tooltips}</svg>"))
}

/// A backend's name as a chart shows it.
pub(super) fn marked(backend: &str, is_ineligible: bool) -> String {
    if is_ineligible {
        format!("✗ {backend} (not eligible)")
    } else {
        backend.to_owned()
    }
}
