//! The mean size of a workload's sessions.

use std::time::Duration;

use paceline_run::profile::{Lengths, WorkloadSpec};

use crate::file::{Content, DataFile, Row};
use crate::invented::agent;
use crate::own::literal::BYTES_PER_TOKEN;
use crate::seed::Seed;
use crate::session::Draft;

const SAMPLES: u64 = 200;

/// Lengths are in tokens.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct SessionSize {
    pub(super) turns: f64,
    pub(super) first_prompt: f64,
    /// Of all its turns.
    pub(super) prompts: f64,
    /// Those that a cache cannot spare.
    pub(super) new_tokens: f64,
    pub(super) output: f64,
    pub(super) pause_seconds: f64,
}

impl SessionSize {
    pub(super) fn of(spec: &WorkloadSpec, file: Option<&DataFile>) -> Self {
        match file {
            Some(file) => Self::of_file(spec, file),
            None if spec.agent => Self::of_agents(spec),
            None => Self::of_made_up(spec),
        }
    }

    fn of_made_up(spec: &WorkloadSpec) -> Self {
        let question = mean(spec.prompt_lengths()) * f64::from(spec.batch_size());
        let output = default_output(spec);
        let mut size = Self {
            first_prompt: question,
            ..Self::default()
        };
        size.add_turn(
            question,
            f64::from(spec.prefix_tokens),
            output,
            Duration::ZERO,
        );
        for earlier in 1..spec.turn_count() {
            let prompt = question + f64::from(earlier) * (question + output);
            size.add_turn(
                prompt,
                prompt - question - output,
                output,
                spec.capped(spec.think_time),
            );
        }
        size
    }

    fn of_agents(spec: &WorkloadSpec) -> Self {
        let mut total = Self::default();
        for sample in 0..SAMPLES {
            for turn in agent::turns(spec, Seed(sample), Seed(0)) {
                let Draft::Branch(tree, prompt, _) = turn.draft else {
                    continue;
                };
                if turn.link.waits_for.is_empty() {
                    total.first_prompt += f64::from(prompt.tokens);
                }
                let shared = tree.shared_tokens(prompt).into();
                let pause = spec.capped(turn.link.pause);
                total.add_turn(
                    prompt.tokens.into(),
                    shared,
                    turn.output_tokens.into(),
                    pause,
                );
            }
        }
        total.divided_by(SAMPLES as f64)
    }

    fn of_file(spec: &WorkloadSpec, file: &DataFile) -> Self {
        let default_output = default_output(spec);
        let mut total = Self::default();
        for row in &file.rows {
            total.add_row(row, file, spec, default_output);
        }
        total.divided_by(file.rows.len() as f64)
    }

    fn add_row(&mut self, row: &Row, file: &DataFile, spec: &WorkloadSpec, default_output: f64) {
        let mut prompts = Vec::new();
        for (position, request) in row.requests().iter().enumerate() {
            let link = row.links().get(position);
            let pause = spec.capped(link.map_or(Duration::ZERO, |link| link.pause));
            let is_stated = request.output > 0 && spec.output_tokens.is_none();
            let output = if is_stated {
                request.output.into()
            } else {
                default_output
            };
            match &request.content {
                Content::Sizes(sizes) => {
                    let shared = sizes
                        .branch()
                        .map_or(0, |prompt| file.tree.shared_tokens(prompt));
                    prompts.push(sizes.prompt.into());
                    self.add_turn(sizes.prompt.into(), shared.into(), output, pause);
                }
                Content::Literal(literal) => {
                    let script = &literal.script;
                    let prompt = (script.bytes() / BYTES_PER_TOKEN) as f64;
                    let shared = link.and_then(|link| Some(prompts[link.continues?]));
                    prompts.push(prompt);
                    for turn in 0..literal.turn_count() {
                        let reply = script.reply(turn).filter(|_| spec.output_tokens.is_none());
                        let output =
                            reply.map_or(output, |text| (text.len() / BYTES_PER_TOKEN) as f64);
                        if turn == 0 {
                            self.add_turn(prompt, shared.unwrap_or(0.0), output, pause);
                        } else {
                            let pause = spec.capped(script.delay(turn).unwrap_or(spec.think_time));
                            self.add_turn(prompt, prompt, output, pause);
                        }
                    }
                }
            }
        }
        self.first_prompt += prompts[0];
    }

    fn add_turn(&mut self, prompt: f64, shared: f64, output: f64, pause: Duration) {
        self.turns += 1.0;
        self.prompts += prompt;
        self.new_tokens += (prompt - shared).max(0.0);
        self.output += output;
        self.pause_seconds += pause.as_secs_f64();
    }

    pub(super) fn divided_by(self, count: f64) -> Self {
        Self {
            turns: self.turns / count,
            first_prompt: self.first_prompt / count,
            prompts: self.prompts / count,
            new_tokens: self.new_tokens / count,
            output: self.output / count,
            pause_seconds: self.pause_seconds / count,
        }
    }
}

fn default_output(spec: &WorkloadSpec) -> f64 {
    if spec.default_endpoint().generates() {
        mean(spec.output_lengths())
    } else {
        0.0
    }
}

fn mean(lengths: &Lengths) -> f64 {
    let rng = &mut Seed(0).rng();
    let total: f64 = (0..SAMPLES).map(|_| f64::from(lengths.draw(rng))).sum();
    total / SAMPLES as f64
}
