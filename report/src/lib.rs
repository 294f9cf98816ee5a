//! Shows the conclusions of `analysis` in the terminal, and as Markdown, HTML and CSV.
//!
//! A [`Report`] is about runs that are compared side by side, and a [`Trend`] about runs over time.
//! Both lay decisions out, and make none.
//!
//! Only what `paceline-bench` re-exports is a stable API.

mod forms;
mod layout;
mod plan;
mod report;
mod sections;
mod trend;

pub use plan::plan;
pub use report::Report;
pub use trend::Trend;
