//! A run's progress on stderr: a live line on a terminal, and one plain line per measurement otherwise.

use std::io::{IsTerminal, Write, stderr};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressStyle};
use paceline_bench::{Progress, Throughput, TurnStart};
use paceline_protocol::{Outcome, Record};

const REDRAW: Duration = Duration::from_millis(200);

#[derive(Default)]
pub(crate) struct Display(Mutex<State>);

#[derive(Default)]
struct State {
    measurement: Option<Measurement>,
    measurements_done: u32,
    time_in_measurements: Duration,
}

struct Measurement {
    plan: TurnStart,
    bar: ProgressBar,
    started: Instant,
    drawn: Instant,
    conversations: u64,
    ok: u64,
    failed: u64,
    generates: bool,
    throughput: Option<Throughput>,
    /// TTFT, or the whole time of a reply that has none.
    first_reply_ms: f64,
}

impl Display {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Progress for Display {
    fn turn_started(&self, plan: &TurnStart) {
        let style = ProgressStyle::with_template("{prefix} {bar:12} {wide_msg}")
            .unwrap_or_else(|_| ProgressStyle::default_bar());
        let bar = ProgressBar::new(1000)
            .with_style(style)
            .with_prefix(format!(
                "round {}/{} {}",
                plan.round, plan.rounds, plan.backend
            ));
        bar.enable_steady_tick(REDRAW);
        let now = Instant::now();
        self.state().measurement = Some(Measurement {
            plan: plan.clone(),
            bar,
            started: now + plan.starts_in,
            drawn: now,
            conversations: 0,
            ok: 0,
            failed: 0,
            generates: false,
            throughput: None,
            first_reply_ms: 0.0,
        });
    }

    fn request_finished(&self, record: &Record) {
        let State {
            measurement: Some(measurement),
            measurements_done,
            time_in_measurements,
        } = &mut *self.state()
        else {
            return;
        };
        measurement.conversations +=
            u64::from(measurement.plan.counts_turns || record.turn.unwrap_or(0) == 0);
        match record.outcome {
            Outcome::Ok => {
                measurement.ok += 1;
                measurement.generates |= record.inputs.is_none();
                measurement.first_reply_ms += record.ttft_ms.or(record.e2e_ms).unwrap_or(0.0);
            }
            Outcome::Cancelled => {}
            _ => measurement.failed += 1,
        }

        if measurement.drawn.elapsed() >= REDRAW && stderr().is_terminal() {
            measurement.drawn = Instant::now();
            let done = measurement.share_done().max(1e-3);
            let per_measurement = (*time_in_measurements + measurement.started.elapsed())
                .div_f64(f64::from(*measurements_done) + done);
            let left = per_measurement.mul_f64(measurement.plan.turns_left as f64 + 1.0 - done);
            measurement.bar.set_position((done * 1000.0) as u64);
            measurement.bar.set_message(format!(
                "{:#} left, {}",
                HumanDuration(left),
                measurement.figures()
            ));
        }
    }

    fn turn_measured(&self, throughput: &Throughput) {
        if let Some(measurement) = &mut self.state().measurement {
            measurement.throughput = Some(*throughput);
        }
    }

    fn turn_finished(&self) {
        let mut state = self.state();
        let Some(measurement) = state.measurement.take() else {
            return;
        };
        measurement.bar.finish_and_clear();
        state.measurements_done += 1;
        state.time_in_measurements += measurement.started.elapsed();
        let TurnStart {
            backend,
            step: load,
            round,
            rounds,
            ..
        } = &measurement.plan;

        let _ = writeln!(
            stderr(),
            "round {round}/{rounds}, {load}, {backend}: {}",
            measurement.figures()
        );
    }
}

impl Measurement {
    fn share_done(&self) -> f64 {
        let by_count = self
            .plan
            .conversations
            .map(|total| self.conversations as f64 / total as f64);
        let by_time = self
            .plan
            .duration
            .map(|duration| self.started.elapsed().div_duration_f64(duration));
        by_count
            .into_iter()
            .chain(by_time)
            .fold(0.0, f64::max)
            .min(1.0)
    }

    fn figures(&self) -> String {
        let mut parts = vec![format!("{} ok", self.ok)];
        parts.extend((self.failed > 0).then(|| format!("{} failed", self.failed)));
        if self.ok > 0 {
            if let Some(throughput) = self.throughput {
                parts.extend(
                    throughput
                        .requests_per_s
                        .map(|rate| format!("{rate:.1} req/s")),
                );
                parts.extend(
                    throughput
                        .inputs_per_s
                        .map(|rate| format!("{rate:.1} inputs/s")),
                );
                parts.extend(
                    throughput
                        .output_tokens_per_s
                        .filter(|_| self.generates)
                        .map(|rate| format!("{rate:.0} tok/s")),
                );

                let read = if self.generates { "prompt" } else { "input" };
                parts.extend(
                    throughput
                        .prompt_tokens_per_s
                        .map(|rate| format!("{rate:.0} {read} tokens/s")),
                );
            }

            let wait = if self.generates { "TTFT" } else { "time" };
            parts.push(format!(
                "mean {wait} {:.0} ms",
                self.first_reply_ms / self.ok as f64
            ));
        }
        parts.join(", ")
    }
}
