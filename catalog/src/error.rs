use std::fmt::Display;
use std::io;

/// Something that the user wrote or pointed at is wrong: a config, a profile, a model, a data file.
#[derive(Debug, thiserror::Error)]
#[error("{place}: {problem}")]
pub struct SetupError {
    place: String,
    problem: String,
    is_lack_of_space: bool,
}

impl SetupError {
    pub fn new(place: impl Display, problem: impl Display) -> Self {
        Self {
            place: place.to_string(),
            problem: problem.to_string(),
            is_lack_of_space: false,
        }
    }

    #[doc(hidden)]
    pub fn unwritable(place: impl Display, error: &io::Error) -> Self {
        use io::ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};
        Self {
            is_lack_of_space: matches!(error.kind(), StorageFull | QuotaExceeded | FileTooLarge),
            ..Self::new(place, error)
        }
    }

    /// Then the user's input was right after all.
    #[doc(hidden)]
    pub fn is_lack_of_space(&self) -> bool {
        self.is_lack_of_space
    }
}
