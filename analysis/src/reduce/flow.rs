//! How much work was done in how much time.
//!
//! Under a steady load that is all the work inside a window, whichever request it was for. Otherwise
//! it is all of a round's, from the first start to the last end.

use paceline_protocol::{Outcome, Record};
use paceline_run::metric::Count;
use paceline_run::store::Window;

#[derive(Clone, Copy, Debug)]
pub struct Flow {
    /// In microseconds.
    span: (i64, i64),
    /// Of the conversations' first requests, as they were sent.
    arrivals_span: (i64, i64),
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

const NO_SPAN: (i64, i64) = (i64::MAX, i64::MIN);

impl Default for Flow {
    fn default() -> Self {
        Self {
            span: NO_SPAN,
            arrivals_span: NO_SPAN,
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
        self.span = (window.start.as_microsecond(), window.end.as_microsecond());
        self.is_windowed = true;
    }

    pub fn add(&mut self, record: &Record, window: Option<Window>) {
        let start = record.started_at.as_microsecond();
        let e2e_ms = record.e2e_ms.unwrap_or(0.0);
        match window {
            Some(window) => self.set_window(window),
            None => {
                self.span = (
                    self.span.0.min(start),
                    self.span.1.max(start.saturating_add((e2e_ms * 1e3) as i64)),
                )
            }
        }
        // From here on, times are milliseconds from the request's start.
        let [from, to] =
            [self.span.0, self.span.1].map(|edge| edge.saturating_sub(start) as f64 / 1e3);
        let (from, to) = if window.is_some() {
            (from, to)
        } else {
            (f64::MIN, f64::MAX)
        };
        self.busy_seconds += (e2e_ms.min(to) - from.max(0.0)).max(0.0) / 1e3;
        let lag_ms = record.lag_ms.unwrap_or(0.0);
        let is_later_turn = record.turn > Some(0);
        let is_first_call = record
            .id
            .rsplit_once('.')
            .is_none_or(|(_, call)| call == "0");
        if !is_later_turn && is_first_call && (from..to).contains(&lag_ms) {
            let sent = start.saturating_add((lag_ms * 1e3) as i64);
            self.arrivals_span = (
                self.arrivals_span.0.min(sent),
                self.arrivals_span.1.max(sent),
            );
            self.arrivals += 1.0;
        }
        if record.outcome != Outcome::Ok {
            return;
        }
        let (prefill, all) = shares_within(record, from, to);
        self.requests += all;
        self.later_turns += if is_later_turn { all } else { 0.0 };
        let add =
            |sum: Option<f64>, count: Option<u32>, share| Some(sum? + f64::from(count?) * share);
        self.prompt_tokens = add(self.prompt_tokens, record.prompt_tokens, prefill);
        self.output_tokens = add(self.output_tokens, record.output_tokens, all);
        self.inputs = add(self.inputs.or(Some(0.0)), record.inputs, all).or(self.inputs);
    }

    pub fn started_micros(&self) -> i64 {
        self.span.0
    }

    pub fn seconds(&self) -> f64 {
        self.span.1.saturating_sub(self.span.0).max(0) as f64 / 1e6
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

    /// Gaps between arrivals, and the seconds that they took.
    pub(crate) fn offered(&self) -> (f64, f64) {
        match self.is_windowed {
            true => (self.arrivals, self.seconds()),
            false => (
                (self.arrivals - 1.0).max(0.0),
                self.arrivals_span
                    .1
                    .saturating_sub(self.arrivals_span.0)
                    .max(0) as f64
                    / 1e6,
            ),
        }
    }

    /// Flows that followed one another.
    pub(crate) fn end_to_end<'a>(flows: impl Iterator<Item = &'a Self>) -> Self {
        flows.fold(
            Self {
                span: (0, 0),
                ..Self::default()
            },
            |mut all, flow| {
                all.span.1 = all
                    .span
                    .1
                    .saturating_add(flow.span.1.saturating_sub(flow.span.0).max(0));
                all.absorb(flow, 1.0);
                all
            },
        )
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

/// The shares of a request's prefill and of its output that fall between two times.
///
/// A token counts as made over the gap before it. An engine gives all its streams their tokens at
/// once, so counting arrivals would gain or lose a whole step at each edge.
fn shares_within(record: &Record, from: f64, to: f64) -> (f64, f64) {
    let share = |start: f64, end: f64| match end - start {
        length if length > 0.0 => (end.min(to) - start.max(from)).max(0.0) / length,
        _ => f64::from(u8::from(from < end && end <= to)),
    };
    let end = record.e2e_ms.unwrap_or(0.0);
    if from <= 0.0 && end <= to {
        return (1.0, 1.0);
    }
    let first = record.ttft_ms.unwrap_or(end);
    // Under a rate most of the wait may be a queue, in which no work is done.
    let is_queued = record.load.is_some_and(|load| load.rate.is_some());
    let prefill = share(if is_queued { first } else { 0.0 }, first);
    let gaps = record.gaps_ms.iter().map(|&gap| f64::from(gap));
    if gaps.len() == 0 {
        return (prefill, prefill);
    }
    // The gaps of several choices overlap.
    let scale = ((end - first) / gaps.clone().sum::<f64>()).min(1.0);
    let mut at = first;
    let decode = gaps.map(|gap| {
        let next = at + gap * scale;
        share(std::mem::replace(&mut at, next), next)
    });
    let decode = decode.sum::<f64>() / record.gaps_ms.len() as f64;
    let tokens = f64::from(record.output_tokens.unwrap_or(0).max(2));
    (prefill, (prefill + decode * (tokens - 1.0)) / tokens)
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
