//! Makes up a coding agent's session, with the statistics of Weka's public traces of Claude Code.

use std::sync::Arc;
use std::time::Duration;

use paceline_catalog::SetupError;
use paceline_run::profile::{Profile, WorkloadSpec};
use rand::Rng;
use rand_chacha::ChaCha8Rng;

use crate::seed::Seed;
use crate::session::{Draft, Link, Turn};
use crate::tree::{Branch, PromptTree, scaled};

/// The values at these shares of a distribution. Between two, it is spread evenly on a logarithmic scale.
const SHARES: [f64; 7] = [0.0, 0.1, 0.25, 0.5, 0.75, 0.9, 1.0];
type Quantiles = [f64; 7];

// From 710 sessions with 48,658 requests. The last of each is the 99th percentile, or what fits the context.
const TURNS: Quantiles = [3.0, 7.0, 18.0, 45.0, 94.0, 155.0, 324.0];
const FIRST_PROMPT: Quantiles = [
    12_500.0, 15_400.0, 18_600.0, 24_400.0, 103_700.0, 160e3, 190e3,
];
const GROWTH: Quantiles = [100.0, 184.0, 324.0, 646.0, 1534.0, 3510.0, 16_369.0];
const OUTPUT: Quantiles = [50.0, 105.0, 137.0, 216.0, 429.0, 899.0, 3663.0];
const PAUSE_SECONDS: Quantiles = [1.0, 4.0, 6.0, 10.0, 34.0, 171.0, 3039.0];
const SUBAGENT_TURNS: Quantiles = [2.0, 5.0, 7.0, 11.0, 13.0, 17.0, 24.0];
const SUBAGENT_FIRST_PROMPT: u32 = 10_300;
/// Of a turn's starting two subagents, which then make 1.4% of the requests.
const SUBAGENT_CHANCE: f64 = 1.0 / 1500.0;

/// The tools and system prompt, which all agents share.
const COMMON_TOKENS: u32 = 12_000;
const CONTEXT: u32 = 200_000;
/// Past this, an agent replaces its history by a summary.
const LONGEST_PROMPT: u32 = 196_000;
const AFTER_SUMMARY: u32 = 24_400;
/// However small the scale, a reply is long enough to show its pace.
const SHORTEST_OUTPUT: u32 = 8;
const SMALLEST_CONTEXT: u32 = 512;

/// Sets the scale at which agents' sessions fit `context`, unless the profile has one.
pub fn fit_agents(profile: &mut Profile, context: Option<u32>) -> Result<(), SetupError> {
    let Some(context) = context.filter(|_| profile.workload.agent) else {
        return Ok(());
    };
    let outputs = profile.workload.output_tokens.as_ref();
    let room = context.saturating_sub(outputs.map_or(SHORTEST_OUTPUT, |lengths| lengths.longest()));
    if room + SHORTEST_OUTPUT < SMALLEST_CONTEXT {
        let problem = format!(
            "needs {SMALLEST_CONTEXT} tokens for a prompt, and a backend's context is {context}"
        );
        return Err(profile.error("workload.agent", problem));
    }

    let fitting = (1e4 * f64::from(room) / f64::from(CONTEXT)).floor() / 1e4;
    if *profile.workload.scale.get_or_insert(fitting.min(1.0)) > fitting {
        let problem =
            format!("must be at most {fitting} for the shortest context, {context} tokens");
        return Err(profile.error("workload.scale", problem));
    }
    Ok(())
}

/// `lengths` seeds the session's shape, and `words` its prompts.
pub(crate) fn turns(spec: &WorkloadSpec, lengths: Seed, words: Seed) -> Vec<Turn> {
    let mut agent = Agent {
        rng: lengths.rng(),
        tree: PromptTree::salted(lengths.0),
        requests: Vec::new(),
    };
    agent.work();

    let Agent {
        mut rng,
        mut tree,
        requests,
    } = agent;
    let factor = spec.scale.unwrap_or(1.0);
    tree.scale(factor);
    let tree = Arc::new(tree);
    let turn = |Request {
                    link,
                    mut prompt,
                    output,
                }| {
        prompt.tokens = scaled(prompt.tokens, factor);
        let output = match &spec.output_tokens {
            Some(stated) => stated.draw(&mut rng),
            None => scaled(output, factor).max(SHORTEST_OUTPUT),
        };
        Turn::new(link, output, Draft::Branch(tree.clone(), prompt, words))
    };
    requests.into_iter().map(turn).collect()
}

struct Agent {
    rng: ChaCha8Rng,
    tree: PromptTree,
    requests: Vec<Request>,
}

struct Request {
    link: Link,
    prompt: Branch,
    output: u32,
}

impl Agent {
    fn work(&mut self) {
        let common = self.tree.add_common(0, COMMON_TOKENS);
        let tokens = self.draw(FIRST_PROMPT) as u32;
        let mut latest = self.ask(Link::default(), Some(common), tokens);

        for _ in 1..self.draw(TURNS).round() as usize {
            let mut waits_for = vec![latest];
            if self.rng.random_bool(SUBAGENT_CHANCE) {
                waits_for = vec![self.subagent(latest), self.subagent(latest)];
            }
            latest = self.go_on(latest, waits_for, Some(common));
        }
    }

    /// Returns its last turn.
    fn subagent(&mut self, parent: usize) -> usize {
        let link = self.after(vec![parent]);
        let mut latest = self.ask(link, None, SUBAGENT_FIRST_PROMPT);
        for _ in 1..self.draw(SUBAGENT_TURNS).round() as usize {
            latest = self.go_on(latest, vec![latest], None);
        }
        latest
    }

    /// `common` is what outlasts a summary.
    fn go_on(&mut self, latest: usize, waits_for: Vec<usize>, common: Option<Branch>) -> usize {
        let mut link = self.after(waits_for);
        link.continues = Some(latest);
        let history = self.requests[latest].prompt;
        match history.tokens + self.draw(GROWTH) as u32 {
            tokens @ ..=LONGEST_PROMPT => self.ask(link, Some(history), tokens),
            _ => self.ask(link, common, AFTER_SUMMARY),
        }
    }

    fn after(&mut self, waits_for: Vec<usize>) -> Link {
        Link {
            waits_for,
            pause: Duration::from_secs_f64(self.draw(PAUSE_SECONDS)),
            continues: None,
        }
    }

    /// Returns the turn's position.
    fn ask(&mut self, link: Link, shared: Option<Branch>, tokens: u32) -> usize {
        let prompt = self.tree.add(shared, tokens);
        let output = self.draw(OUTPUT) as u32;
        self.requests.push(Request {
            link,
            prompt,
            output,
        });
        self.requests.len() - 1
    }

    fn draw(&mut self, values: Quantiles) -> f64 {
        let share: f64 = self.rng.random();
        let below = SHARES.partition_point(|&edge| edge <= share) - 1;
        let between = (share - SHARES[below]) / (SHARES[below + 1] - SHARES[below]);
        values[below] * (values[below + 1] / values[below]).powf(between)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each turn's prompt, the part of it that is shared, and its output.
    fn lengths(spec: &WorkloadSpec) -> Vec<[u32; 3]> {
        let turns = (0..300).flat_map(|seed| turns(spec, Seed(seed), Seed(0)));
        let of_turn = |turn: Turn| match turn.draft {
            Draft::Branch(tree, prompt, _) => [
                prompt.tokens,
                tree.shared_tokens(prompt),
                turn.output_tokens,
            ],
            _ => unreachable!(),
        };
        turns.map(of_turn).collect()
    }

    #[test]
    fn sessions_are_like_the_public_traces() {
        let lengths = lengths(&WorkloadSpec::default());
        let median = |column: usize| {
            let mut values: Vec<_> = lengths.iter().map(|turn| turn[column]).collect();
            values.sort_unstable();
            values[values.len() / 2]
        };
        let sum = |column: usize| {
            lengths
                .iter()
                .map(|turn| f64::from(turn[column]))
                .sum::<f64>()
        };

        // There, the medians are 104,644 and 216, and 97% of the prompts' tokens repeat the turn before.
        // Some of its sessions have a larger context than ours.
        assert!((80_000..110_000).contains(&median(0)), "{}", median(0));
        assert!((200..235).contains(&median(2)), "{}", median(2));
        assert!(
            (0.96..0.99).contains(&(sum(1) / sum(0))),
            "{}",
            sum(1) / sum(0)
        );
    }

    #[test]
    fn every_turn_fits_the_context_and_some_nearly_fill_it() {
        for context in [512, 8192, 131_072] {
            let mut profile = Profile::default();
            profile.workload.agent = true;
            fit_agents(&mut profile, Some(context)).unwrap();
            let needs = lengths(&profile.workload)
                .into_iter()
                .map(|[prompt, _, output]| prompt + output);
            let longest = needs.max().unwrap();
            assert!((context * 9 / 10..context).contains(&longest), "{longest}");
        }
    }
}
