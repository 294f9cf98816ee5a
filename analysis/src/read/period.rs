//! The part of a gateway's log that a report is about.

use jiff::Timestamp;

/// An end that is `None` is open.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Period {
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
}

impl Period {
    pub(crate) fn overlaps(self, start: Timestamp, end: Timestamp) -> bool {
        self.since.is_none_or(|since| since <= end) && self.until.is_none_or(|until| start < until)
    }

    pub(crate) fn contains(self, at: Timestamp) -> bool {
        self.overlaps(at, at)
    }
}
