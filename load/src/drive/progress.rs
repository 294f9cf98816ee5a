//! What a run tells of itself as it goes.

use std::time::Duration;

use paceline_protocol::{Load, Record};

/// Hears of a run as it goes. A "turn" here is one measurement: one backend at one load in one round.
pub trait Progress: Send + Sync {
    fn turn_started(&self, turn: &TurnStart);
    /// For counted requests only.
    fn request_finished(&self, record: &Record);
    /// Just before a turn finishes, with the figures that the report will have for it.
    fn turn_measured(&self, _throughput: &Throughput) {}
    fn turn_finished(&self);
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TurnStart {
    pub backend: String,
    pub load: Load,
    /// The load in words, with the lengths where those are swept.
    pub step: String,
    /// Counted from 1.
    pub round: u32,
    pub rounds: u32,
    /// How many sessions, where that is fixed.
    pub conversations: Option<u64>,
    /// Whether `conversations` counts each request of a session.
    pub counts_turns: bool,
    pub duration: Option<Duration>,
    /// The wait for its place in a timetable.
    pub starts_in: Duration,
    /// Turns after this one, as far as they are planned.
    pub turns_left: usize,
}

#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Throughput {
    pub requests_per_s: Option<f64>,
    /// Texts embedded or ranked.
    pub inputs_per_s: Option<f64>,
    pub prompt_tokens_per_s: Option<f64>,
    pub output_tokens_per_s: Option<f64>,
}
