use std::fmt::Display;

/// Something that the user wrote or pointed at is wrong: a config, a profile, a model, a data file.
#[derive(Debug, thiserror::Error)]
#[error("{place}: {problem}")]
pub struct SetupError {
    place: String,
    problem: String,
}

impl SetupError {
    pub fn new(place: impl Display, problem: impl Display) -> Self {
        Self {
            place: place.to_string(),
            problem: problem.to_string(),
        }
    }
}
