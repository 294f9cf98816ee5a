//! How much work was done in how much time.
//!
//! Under a steady load that is all the work inside a window, whichever request it was for. Otherwise
//! it is all of a round's, from the first start to the last end.

use std::ops::Range;

use paceline_protocol::{Outcome, Record};
use paceline_run::metric::Count;
use paceline_run::store::Window;

#[derive(Clone, Copy, Debug)]
pub struct Flow {
    span: Span,
    /// Of the sessions' first requests, as they were sent.
    arrivals_span: Span,
    is_windowed: bool,
    pub(crate) arrivals: f64,
    /// Requests, as shares of those that straddle an edge.
    pub(crate) requests: f64,
    /// Those of them that followed a pause to think.
    pub(crate) later_turns: f64,
    /// `None` if any request's count is unknown.
    prompt_tokens: Option<f64>,
    output_tokens: Option<f64>,
    inputs: Option<f64>,
    /// The time that requests were in flight, added up.
    pub(crate) busy_seconds: f64,
}

/// In microseconds since 1970.
#[derive(Clone, Copy, Debug)]
struct Span {
    start: i64,
    end: i64,
}

impl Span {
    const EMPTY: Self = Self {
        start: i64::MAX,
        end: i64::MIN,
    };

    fn cover(&mut self, start: i64, end: i64) {
        self.start = self.start.min(start);
        self.end = self.end.max(end);
    }

    fn micros(self) -> i64 {
        self.end.saturating_sub(self.start).max(0)
    }

    fn seconds(self) -> f64 {
        self.micros() as f64 / 1e6
    }
}

impl Default for Flow {
    fn default() -> Self {
        Self {
            span: Span::EMPTY,
            arrivals_span: Span::EMPTY,
            is_windowed: false,
            arrivals: 0.0,
            requests: 0.0,
            later_turns: 0.0,
            prompt_tokens: Some(0.0),
            output_tokens: Some(0.0),
            inputs: None,
            busy_seconds: 0.0,
        }
    }
}

impl Flow {
    pub fn set_window(&mut self, window: Window) {
        self.span = Span {
            start: window.start.as_microsecond(),
            end: window.end.as_microsecond(),
        };
        self.is_windowed = true;
    }

    /// Adds the part of a request that lies in the window, or all of it if there is no window.
    pub fn add(&mut self, record: &Record, window: Option<Window>) {
        let start = record.started_at.as_microsecond();
        let timestamp = |ms: f64| start.saturating_add((ms * 1e3) as i64);
        let e2e_ms = record.e2e_ms.unwrap_or(0.0);

        // In milliseconds from the request's start, as the record's own times are.
        let counted = if let Some(window) = window {
            self.set_window(window);
            let since_start = |edge: i64| edge.saturating_sub(start) as f64 / 1e3;
            since_start(self.span.start)..since_start(self.span.end)
        } else {
            self.span.cover(start, timestamp(e2e_ms));
            f64::MIN..f64::MAX
        };
        self.busy_seconds += overlap(&(0.0..e2e_ms), &counted) / 1e3;

        let lag_ms = record.lag_ms.unwrap_or(0.0);
        if opens_a_session(record) && counted.contains(&lag_ms) {
            let sent = timestamp(lag_ms);
            self.arrivals_span.cover(sent, sent);
            self.arrivals += 1.0;
        }

        if record.outcome == Outcome::Ok {
            self.add_success(record, Shares::within(record, &counted));
        }
    }

    fn add_success(&mut self, record: &Record, shares: Shares) {
        self.requests += shares.output;
        if record.turn > Some(0) {
            self.later_turns += shares.output;
        }

        let add =
            |sum: Option<f64>, count: Option<u32>, share| Some(sum? + f64::from(count?) * share);
        self.prompt_tokens = add(self.prompt_tokens, record.prompt_tokens, shares.prefill);
        self.output_tokens = add(self.output_tokens, record.output_tokens, shares.output);
        if let Some(inputs) = record.inputs {
            *self.inputs.get_or_insert(0.0) += f64::from(inputs) * shares.output;
        }
    }

    pub fn started_micros(&self) -> i64 {
        self.span.start
    }

    pub fn seconds(&self) -> f64 {
        self.span.seconds()
    }

    pub(crate) fn is_windowed(&self) -> bool {
        self.is_windowed
    }

    /// It does not know the SLOs, so every request is good.
    pub fn per_second(&self, count: Count) -> Option<f64> {
        self.rate_of(match count {
            Count::Requests | Count::GoodRequests => self.requests,
            Count::Inputs => self.inputs?,
            Count::PromptTokens => self.prompt_tokens?,
            Count::OutputTokens => self.output_tokens?,
        })
    }

    pub(crate) fn rate_of(&self, amount: f64) -> Option<f64> {
        (self.seconds() > 0.0).then(|| amount / self.seconds())
    }

    /// How many gaps between arrivals [`Self::arrival_seconds`] spans.
    pub(crate) fn arrival_gaps(&self) -> f64 {
        if self.is_windowed {
            self.arrivals
        } else {
            (self.arrivals - 1.0).max(0.0)
        }
    }

    pub(crate) fn arrival_seconds(&self) -> f64 {
        if self.is_windowed {
            self.span.seconds()
        } else {
            self.arrivals_span.seconds()
        }
    }

    /// Joins flows that followed one another.
    pub(crate) fn end_to_end<'a>(flows: impl Iterator<Item = &'a Self>) -> Self {
        let mut all = Self {
            span: Span { start: 0, end: 0 },
            ..Self::default()
        };
        for flow in flows {
            all.span.end = all.span.end.saturating_add(flow.span.micros());
            all.absorb(flow, 1.0);
        }
        all
    }

    /// Adds another shard's rates to these. Each shard has a window of its own.
    pub(crate) fn beside(mut self, other: Self) -> Self {
        self.absorb(&other, other.rate_of(self.seconds()).unwrap_or(0.0));
        self
    }

    fn absorb(&mut self, other: &Self, scale: f64) {
        self.arrivals += other.arrivals * scale;
        self.requests += other.requests * scale;
        self.later_turns += other.later_turns * scale;
        self.busy_seconds += other.busy_seconds * scale;
        let add = |sum: Option<f64>, more: Option<f64>| Some(sum? + more? * scale);
        self.prompt_tokens = add(self.prompt_tokens, other.prompt_tokens);
        self.output_tokens = add(self.output_tokens, other.output_tokens);
        self.inputs = add(self.inputs.or(Some(0.0)), other.inputs).or(self.inputs);
    }
}

fn opens_a_session(record: &Record) -> bool {
    // Where a turn becomes several calls, a record's id ends in a dot and the call's number.
    let is_first_call = record
        .id
        .rsplit_once('.')
        .is_none_or(|(_, call)| call == "0");
    is_first_call && record.turn.unwrap_or(0) == 0
}

/// How much of a request's work falls in a stretch of time, from 0 to 1.
#[derive(Clone, Copy)]
struct Shares {
    prefill: f64,
    output: f64,
}

impl Shares {
    /// `counted` is in milliseconds from the request's start.
    ///
    /// A token counts as made over the gap before it. An engine gives all its streams their tokens at
    /// once, so counting arrivals would gain or lose a whole step at each edge.
    fn within(record: &Record, counted: &Range<f64>) -> Self {
        let end = record.e2e_ms.unwrap_or(0.0);
        if counted.start <= 0.0 && end <= counted.end {
            return Self {
                prefill: 1.0,
                output: 1.0,
            };
        }

        // Under a rate most of the wait may be a queue, in which no work is done.
        let first_token = record.ttft_ms.unwrap_or(end);
        let is_queued = record.load.is_some_and(|load| load.rate.is_some());
        let prefill_start = if is_queued { first_token } else { 0.0 };
        let prefill = share_within(prefill_start..first_token, counted);
        if record.gaps_ms.is_empty() {
            return Self {
                prefill,
                output: prefill,
            };
        }

        // The gaps of several choices overlap, so they are squeezed into the time that they had.
        let gaps = record.gaps_ms.iter().map(|&gap| f64::from(gap));
        let squeeze = ((end - first_token) / gaps.clone().sum::<f64>()).min(1.0);
        let mut gap_start = first_token;
        let mut gaps_within = 0.0;
        for gap in gaps {
            let gap_end = gap_start + gap * squeeze;
            gaps_within += share_within(gap_start..gap_end, counted);
            gap_start = gap_end;
        }

        // The prefill makes the first token, and decoding the rest.
        let decode = gaps_within / record.gaps_ms.len() as f64;
        let tokens = f64::from(record.output_tokens.unwrap_or(0).max(2));
        let output = (prefill + decode * (tokens - 1.0)) / tokens;
        Self { prefill, output }
    }
}

/// Work that takes no time is either all within or not at all.
fn share_within(work: Range<f64>, counted: &Range<f64>) -> f64 {
    let length = work.end - work.start;
    if length > 0.0 {
        overlap(&work, counted) / length
    } else {
        f64::from(counted.start < work.end && work.end <= counted.end)
    }
}

fn overlap(first: &Range<f64>, second: &Range<f64>) -> f64 {
    (first.end.min(second.end) - first.start.max(second.start)).max(0.0)
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;

    use super::*;

    #[test]
    fn a_request_across_the_windows_edge_counts_for_its_tokens_inside() {
        let at = |millis| Timestamp::from_millisecond(millis).unwrap();
        let mut record = Record::new("t0-u1".to_owned(), "a", "m", at(0));
        record.ttft_ms = Some(100.0);
        record.gaps_ms = vec![10.0; 9];
        record.e2e_ms = Some(190.0);
        record.prompt_tokens = Some(1000);
        record.output_tokens = Some(10);
        for (start, end, prompt, output) in [
            (0, 1000, 1000.0, 10.0),
            (145, 1145, 0.0, 4.5),
            (-950, 50, 500.0, 0.5),
        ] {
            let mut flow = Flow::default();
            flow.add(
                &record,
                Some(Window {
                    start: at(start),
                    end: at(end),
                }),
            );
            let rates = [Count::PromptTokens, Count::OutputTokens]
                .map(|count| flow.per_second(count).unwrap());
            assert!(
                (rates[0] - prompt).abs() + (rates[1] - output).abs() < 1e-9,
                "{rates:?}"
            );
        }
    }
}
