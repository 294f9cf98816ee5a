//! Writes down one backend's answers and failures, and knows when to stop asking it.

use paceline_protocol::{ApiError, ErrorKind};
use paceline_run::BenchError;
use paceline_run::store::{ANSWERS, Answer, AnswerLine, FORMAT, Failure, Folder, Suite};

/// A suite ends at this many failures in a row.
const MAX_FAILURES: usize = 3;

pub(super) struct Recorder<'a> {
    backend: &'a str,
    folder: &'a Folder,
    /// It has stopped answering, so nothing more is asked.
    pub(super) is_lost: bool,
    failures_in_a_row: usize,
}

impl<'a> Recorder<'a> {
    pub(super) fn new(backend: &'a str, folder: &'a Folder) -> Self {
        Self {
            backend,
            folder,
            is_lost: false,
            failures_in_a_row: 0,
        }
    }

    pub(super) fn begin_suite(&mut self) {
        self.failures_in_a_row = 0;
    }

    pub(super) fn may_go_on(&self) -> bool {
        !self.is_lost && self.failures_in_a_row < MAX_FAILURES
    }

    /// Gives back a success, and writes down a failure.
    pub(super) fn accept<T>(
        &mut self,
        suite: Suite,
        result: Result<T, ApiError>,
    ) -> Result<Option<T>, BenchError> {
        let error = match result {
            Ok(value) => {
                self.failures_in_a_row = 0;
                return Ok(Some(value));
            }
            Err(error) => error,
        };
        self.failures_in_a_row += 1;

        // One broken connection may be chance.
        let is_gone = error.kind == ErrorKind::Network && self.failures_in_a_row > 1;
        self.is_lost |= is_gone || error.kind == ErrorKind::Timeout;
        let why = format!("{:.200}", error.message);
        self.write(Answer::Failure(Failure {
            suite,
            why,
            is_unanswered: self.is_lost,
        }))?;
        Ok(None)
    }

    pub(super) fn write(&self, answer: Answer) -> Result<(), BenchError> {
        let line = AnswerLine {
            format: FORMAT,
            backend: self.backend.to_owned(),
            answer,
        };
        self.folder.append(ANSWERS, &line)
    }
}
