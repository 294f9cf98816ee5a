//! An evenly spread sample of requests, for charts with one point for each.

use paceline_protocol::Record;

/// Between this many requests and twice as many are kept.
const MIN_POINTS: usize = 400;
/// Of the longest prompts, which a sample would miss.
const LONGEST: usize = 40;

#[derive(Debug, Default)]
pub struct Scatter {
    pub points: Vec<Point>,
    /// The longest first.
    pub longest_prompts: Vec<Point>,
    requests_seen: u64,
    /// How often every second point has been dropped.
    halvings: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Point {
    pub started_micros: i64,
    pub prompt_tokens: Option<u32>,
    pub ttft_ms: Option<f64>,
    pub e2e_ms: Option<f64>,
    pub failed: bool,
}

impl Scatter {
    pub(super) fn add(&mut self, record: &Record, failed: bool) {
        let point = Point {
            started_micros: record.started_at.as_microsecond(),
            prompt_tokens: record.prompt_tokens.or(record.prompt_tokens_sent),
            ttft_ms: record.ttft_ms,
            e2e_ms: record.e2e_ms,
            failed,
        };
        if self.requests_seen.is_multiple_of(1 << self.halvings) {
            self.points.push(point);
        }
        let is_as_long = |other: &Point| other.prompt_tokens >= point.prompt_tokens;
        let place = self.longest_prompts.partition_point(is_as_long);
        self.longest_prompts.insert(place, point);
        self.longest_prompts.truncate(LONGEST);

        self.requests_seen += 1;

        if self.points.len() == 2 * MIN_POINTS {
            self.points = self.points.iter().copied().step_by(2).collect();
            self.halvings += 1;
        }
    }
}
