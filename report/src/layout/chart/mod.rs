//! Draws one chart as SVG, with plotters, and lays a tooltip over each point.

mod axis;
mod bars;
mod labels;
mod legend;
mod plot;
mod style;

pub(crate) use axis::Axis;
pub(crate) use bars::{Bar, Bars};
pub(crate) use plot::{Chart, Mark, Series};
pub(crate) use style::{Drawing, colour};
