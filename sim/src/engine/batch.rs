//! Continuous batching: one loop of steps, whose length depends on who is in them.

use std::collections::VecDeque;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use tokio::sync::watch;

#[derive(Clone, Copy)]
pub(crate) struct Costs {
    pub(crate) step: Duration,
    pub(crate) per_stream: Duration,
    pub(crate) prefill: Duration,
    /// How long after the first request it freezes, and for how long.
    pub(crate) stall: Option<(Duration, Duration)>,
}

struct Sequence {
    length: usize,
    /// For its prompt's length, beyond the fixed cost.
    prefill: Duration,
    generated: watch::Sender<usize>,
}

pub(crate) struct Batch(mpsc::Sender<Sequence>);

impl Batch {
    /// On a thread of its own, since the OS clock is finer than tokio's millisecond.
    pub(crate) fn start(costs: Costs) -> Self {
        let (arrivals, inbox) = mpsc::channel();
        std::thread::spawn(move || run(costs, &inbox));
        Self(arrivals)
    }

    /// How many tokens have been generated. Dropping it cancels the request.
    pub(crate) fn submit(&self, length: usize, prefill: Duration) -> watch::Receiver<usize> {
        let (generated, progress) = watch::channel(0);
        let _ = self.0.send(Sequence {
            length,
            prefill,
            generated,
        });
        progress
    }
}

fn run(costs: Costs, inbox: &mpsc::Receiver<Sequence>) {
    let mut first_request = None;
    while let Ok(first) = inbox.recv() {
        let began = *first_request.get_or_insert_with(Instant::now);
        let stall = costs
            .stall
            .map(|(after, length)| began + after..began + after + length);
        let mut waiting = VecDeque::from([first]);
        let mut running = Vec::<Sequence>::new();
        // Deadlines are absolute, so that the timer's lateness does not add up.
        let mut due = Instant::now();
        while !(waiting.is_empty() && running.is_empty()) {
            if let Some(admitted) = waiting.pop_front() {
                due += costs.prefill + admitted.prefill;
                running.push(admitted);
            }
            due += costs.step + costs.per_stream * running.len() as u32;
            if let Some(stall) = stall.as_ref().filter(|stall| stall.contains(&due)) {
                due = stall.end;
            }
            std::thread::sleep(due.saturating_duration_since(Instant::now()));
            // Before the tokens go out, so that no reply to them can race into the next step.
            waiting.extend(inbox.try_iter());
            waiting.retain(|sequence| !sequence.generated.is_closed());
            running.retain(|sequence| {
                sequence.generated.send_modify(|generated| *generated += 1);
                *sequence.generated.borrow() < sequence.length && !sequence.generated.is_closed()
            });
        }
    }
}
