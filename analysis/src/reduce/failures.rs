//! Failed requests, counted by their cause.

use std::collections::BTreeMap;

use paceline_protocol::{ErrorKind, Record};

#[derive(Debug, Default)]
pub struct Failures {
    /// By the error's code, or by the outcome where there is no code.
    pub by_cause: BTreeMap<String, Cause>,
    /// Those in which the engine blamed the request.
    refusals: u64,
}

#[derive(Debug)]
pub struct Cause {
    pub count: u64,
    pub first_message: String,
}

impl Failures {
    pub(super) fn add(&mut self, record: &Record) {
        if matches!(
            record.error_kind,
            Some(ErrorKind::Client | ErrorKind::Unsupported)
        ) {
            self.refusals += 1;
        }

        let name = record
            .error_code
            .clone()
            .unwrap_or_else(|| record.outcome.to_string());
        let cause = self.by_cause.entry(name).or_insert_with(|| Cause {
            count: 0,
            first_message: record.error.clone().unwrap_or_default(),
        });
        cause.count += 1;
    }

    pub(super) fn count(&self) -> u64 {
        self.by_cause.values().map(|cause| cause.count).sum()
    }

    /// One of the engine's messages, if it blamed the request every time.
    pub fn refusal(&self) -> Option<&str> {
        let cause = self.by_cause.values().next()?;
        (self.refusals == self.count()).then_some(&cause.first_message)
    }
}
