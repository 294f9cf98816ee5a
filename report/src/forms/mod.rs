//! The forms that a report takes: the terminal, HTML, Markdown, and files for other tools.

pub(crate) mod export;
pub(crate) mod output;
pub(crate) mod page;
pub(crate) mod terminal;
