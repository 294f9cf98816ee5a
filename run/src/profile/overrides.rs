//! The flags that stand in for a profile, or change one.

use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Args;
use humantime_serde::re::humantime::parse_duration;
use serde::de::IntoDeserializer;
use serde::de::value::Error;

use super::{
    Api, Arrivals, Gate, Lengths, LoadSpec, Over, Profile, SearchRange, Shape, Slo, TimeUnit,
    WorkloadSpec,
};

#[derive(Args, Clone, Debug, Default, PartialEq)]
#[command(next_help_heading = "Workload and load (these override the profile)")]
pub struct Overrides {
    /// The API to call: completions, chat, embeddings or rerank [default: completions]
    #[arg(long, value_parser = parse_endpoint)]
    endpoint: Option<Api>,
    /// Exact prompt length [default: 128]
    #[arg(long, value_name = "N")]
    prompt_tokens: Option<u32>,
    /// Exact output length [default: 32]
    #[arg(long, value_name = "N")]
    output_tokens: Option<u32>,
    /// A dataset, trace or capture to send instead of synthetic prompts: a file, a folder of sessions, or hf://datasets/OWNER/NAME/PATH
    #[arg(long)]
    file: Option<PathBuf>,
    /// The file's column that holds the prompt [default: the usual names]
    #[arg(long, value_name = "NAME")]
    column: Option<String>,
    /// The unit of a trace's timestamps: s, ms, us or ns [default: what the file shows]
    #[arg(long, value_name = "UNIT")]
    time_unit: Option<TimeUnit>,
    /// The tokens that each of a trace's hashes stands for [default: what the file shows]
    #[arg(long, value_name = "N")]
    block_tokens: Option<NonZero<u32>>,
    /// Multiply a trace's lengths by this, such as 0.1, and keep what they share
    #[arg(long, value_name = "FACTOR", value_parser = parse_share)]
    scale: Option<f64>,
    /// The longest that a session pauses, such as 10s
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    max_wait: Option<Duration>,
    /// Cut prompts from real text in place of random words: `builtin`, or a text file
    #[arg(long, value_name = "FILE")]
    corpus: Option<PathBuf>,
    /// Put this many made-up pictures of 512 by 512 pixels in each request
    #[arg(long, value_name = "N")]
    images: Option<u32>,
    /// Texts to embed, or documents to rank, in each request [default: 1]
    #[arg(long, value_name = "N", alias = "batch")]
    batch_size: Option<NonZero<u32>>,
    /// How many users or sessions are under way at once; give a list to measure each. With --rate or --replay, it is an upper limit [default: 1]
    #[arg(long, value_name = "N,...", value_delimiter = ',')]
    concurrency: Vec<usize>,
    /// How many requests start each second; give a list to measure each
    #[arg(long, value_name = "R,...", value_delimiter = ',')]
    rate: Vec<f64>,
    /// Send a trace's requests at its own times, sped up by this factor
    #[arg(
        long,
        value_name = "SPEED,...",
        value_delimiter = ',',
        conflicts_with = "rate"
    )]
    replay: Vec<f64>,
    /// Measure each of these pairs of prompt and output lengths
    #[arg(long, value_name = "PROMPT:OUTPUT,...", value_delimiter = ',', conflicts_with_all = ["prompt_tokens", "output_tokens"])]
    shapes: Vec<Shape>,
    /// Measure prefill and decode after each of these lengths of cached context
    #[arg(long, value_name = "TOKENS,...", value_delimiter = ',')]
    depth: Vec<u32>,
    /// Start each user in mid-session, with its history cached, and count --requests turns [default: for a trace's sessions with --duration]
    #[arg(long)]
    window: bool,
    /// Find the most users that each backend carries within the SLO
    #[arg(long, value_name = "MIN:MAX", value_parser = parse_range, conflicts_with_all = ["concurrency", "rate", "replay"])]
    search_users: Option<(f64, f64)>,
    /// Find the highest rate that each backend carries within the SLO
    #[arg(long, value_name = "MIN:MAX", value_parser = parse_range, conflicts_with_all = ["search_users", "rate", "replay"])]
    search_rate: Option<(f64, f64)>,
    /// Find the fewest replicas of each backend that carry --rate or --replay within the SLO, by measuring one
    #[arg(long, value_name = "MIN:MAX", value_parser = parse_range, conflicts_with_all = ["search_users", "search_rate", "concurrency"])]
    search_replicas: Option<(f64, f64)>,
    /// A user's pause between a reply and the next request, such as 5s
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    think_time: Option<Duration>,
    /// The SLO's longest time to the first token, such as 500ms
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    slo_ttft: Option<Duration>,
    /// The SLO's longest time to the first token after any reasoning
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    slo_first_answer: Option<Duration>,
    /// The SLO's longest time per output token
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    slo_tpot: Option<Duration>,
    /// The SLO's longest time for a whole request
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    slo_e2e: Option<Duration>,
    /// The share of requests that must meet the SLO [default: 95%]
    #[arg(long, value_name = "SHARE", value_parser = parse_share)]
    slo_attainment: Option<f64>,
    /// How many requests each backend gets in a round; a whole session counts as one [default: two per user, 4 s of a rate, at least 20; or the whole file]
    #[arg(long, value_name = "N")]
    requests: Option<NonZero<u64>>,
    /// How long each backend is measured in a round, such as 30s
    #[arg(long, value_parser = parse_duration)]
    duration: Option<Duration>,
    /// How many times every backend is measured at each load [default: 5]
    #[arg(long, value_name = "N")]
    rounds: Option<u32>,
    /// How many requests warm each backend up [default: until its times level off]
    #[arg(long, value_name = "N")]
    warmup: Option<u64>,
    /// Runs with the same seed send the same prompts [default: random]
    #[arg(long)]
    seed: Option<u64>,
    /// Add rounds until the intervals are this narrow, such as 2%
    #[arg(long, value_parser = parse_share)]
    precision: Option<f64>,
    /// How many tokens of the backends' answers to compare; 0 skips that check [default: 256]
    #[arg(long, value_name = "N")]
    positions: Option<u32>,
    /// Let the engines reuse cached prefixes, even from earlier rounds and runs
    #[arg(long)]
    cache: bool,
    /// Start each round cold and let it drain, in place of measuring under a steady load
    #[arg(long)]
    burst: bool,
    #[command(flatten)]
    gate: GateFlags,
}

#[derive(Args, Clone, Debug, Default, PartialEq)]
pub struct GateFlags {
    /// A saved run, or a folder of earlier runs. Exit with 1 if this run is shown to be slower by more
    /// than --margin, gives other answers, or misses its SLOs
    #[arg(long, value_name = "RUN_DIR")]
    gate: Option<PathBuf>,
    /// How much slower a run may be and still pass the gate [default: 5%]
    #[arg(long, value_parser = parse_share, requires = "gate")]
    margin: Option<f64>,
    /// Fail the gate also when the runs are too noisy to tell
    #[arg(long)]
    strict: bool,
}

impl Overrides {
    /// The saved run of `--gate`, if there are no flags but the gate's.
    #[doc(hidden)]
    pub fn lone_gate(&self) -> Option<&Path> {
        let only_the_gate = Self {
            gate: self.gate.clone(),
            ..Self::default()
        };
        self.gate.gate.as_deref().filter(|_| *self == only_the_gate)
    }

    fn change_workload(&self, workload: &mut WorkloadSpec) {
        // A file's rows have lengths of their own.
        if self.file.is_some() {
            workload.file = self.file.clone();
            workload.agent = false;
            workload.prompt_tokens = None;
            workload.output_tokens = None;
        }
        if let Some(tokens) = self.prompt_tokens {
            workload.prompt_tokens = Some(Lengths::Fixed(tokens));
        }

        if let Some(tokens) = self.output_tokens {
            workload.output_tokens = Some(Lengths::Fixed(tokens));
        }
        if let Some(count) = self.images {
            workload.images.get_or_insert_default().count = count;
        }
        if self.cache {
            workload.cache = Some(true);
        }

        workload.endpoint = self.endpoint.or(workload.endpoint);
        workload.column = self.column.clone().or(workload.column.take());
        workload.time_unit = self.time_unit.or(workload.time_unit);
        workload.block_tokens = self.block_tokens.or(workload.block_tokens);
        workload.corpus = self.corpus.clone().or(workload.corpus.take());
        workload.batch_size = self.batch_size.or(workload.batch_size);
        workload.scale = self.scale.or(workload.scale);
        workload.max_wait = self.max_wait.or(workload.max_wait);
        workload.think_time = self.think_time.unwrap_or(workload.think_time);
    }

    fn change_load(&self, load: &mut LoadSpec) {
        // These replace the profile's load as a whole: its concurrency must not turn into a cap.
        if !self.concurrency.is_empty() || !self.rate.is_empty() || !self.replay.is_empty() {
            load.concurrency = self.concurrency.clone();
            load.rate = self.rate.clone();
            load.replay = self.replay.clone();
            load.search = load.search.filter(|range| range.over == Over::Replicas);
            if self.rate.is_empty() {
                load.arrivals = Arrivals::default();
                load.burstiness = None;
            }
        }

        if let Some(range) = self.search() {
            load.concurrency = self.concurrency.clone();
            if range.over != Over::Replicas {
                load.rate = Vec::new();
                load.replay = Vec::new();
            }
            load.search = Some(range);
        }

        if !self.shapes.is_empty() {
            load.shapes = self.shapes.clone();
        }
        if !self.depth.is_empty() {
            load.depth = self.depth.clone();
        }
        if self.window {
            load.window = Some(true);
        }
        if self.requests.is_some() || self.duration.is_some() {
            load.requests = self.requests;
            load.duration = self.duration;
        }
        if self.burst {
            load.steady = Some(false);
        }
    }

    fn search(&self) -> Option<SearchRange> {
        let range = |over| move |(min, max)| SearchRange { min, max, over };
        let users = self.search_users.map(range(Over::Users));
        let rate = self.search_rate.map(range(Over::Rate));
        users
            .or(rate)
            .or(self.search_replicas.map(range(Over::Replicas)))
    }

    /// These flags over the SLO that a profile has.
    fn slo_over(&self, own: Option<Slo>) -> Option<Slo> {
        let any_limit = self
            .slo_ttft
            .or(self.slo_first_answer)
            .or(self.slo_tpot)
            .or(self.slo_e2e);
        if any_limit.is_none() && self.slo_attainment.is_none() {
            return own;
        }

        let own = own.unwrap_or_default();
        Some(Slo {
            ttft: self.slo_ttft.or(own.ttft),
            first_answer: self.slo_first_answer.or(own.first_answer),
            tpot: self.slo_tpot.or(own.tpot),
            e2e: self.slo_e2e.or(own.e2e),
            attainment: self.slo_attainment.unwrap_or(own.attainment),
        })
    }
}

impl GateFlags {
    #[doc(hidden)]
    pub fn are_given(&self) -> bool {
        self.gate.is_some() || self.strict
    }

    /// These flags over the gate that a profile has.
    #[doc(hidden)]
    pub fn over(&self, own: Option<Gate>) -> Option<Gate> {
        let strict = self.strict || own.as_ref().is_some_and(|gate| gate.strict);
        let margin = self.margin.unwrap_or(Gate::default().margin);
        let given = self.gate.clone().map(|against| Gate {
            against: Some(against),
            margin,
            ..Gate::default()
        });
        given
            .or(own)
            .or(strict.then(Gate::default))
            .map(|gate| Gate { strict, ..gate })
    }
}

impl Profile {
    /// `model` is the one to ask for, where a backend serves several.
    pub fn with(mut self, flags: Overrides, model: Option<String>) -> Self {
        flags.change_workload(&mut self.workload);
        flags.change_load(&mut self.load);
        self.fidelity.positions = flags.positions.unwrap_or(self.fidelity.positions);
        Self {
            model: model.or(self.model),
            rounds: flags.rounds.unwrap_or(self.rounds),
            warmup: flags.warmup.or(self.warmup),
            seed: flags.seed.or(self.seed),
            precision: flags.precision.or(self.precision),
            slo: flags.slo_over(self.slo),
            gate: flags.gate.over(self.gate),
            ..self
        }
    }
}

fn parse_endpoint(name: &str) -> Result<Api, Error> {
    paceline_catalog::any_case(name.into_deserializer())
}

fn parse_share(text: &str) -> Result<f64, std::num::ParseFloatError> {
    text.strip_suffix('%').map_or_else(
        || text.parse(),
        |percent| Ok(percent.trim().parse::<f64>()? / 100.0),
    )
}

fn parse_range(text: &str) -> Result<(f64, f64), &'static str> {
    let ends = text.split_once("..").or(text.split_once([':', '-', ',']));
    ends.and_then(|(min, max)| min.trim().parse().ok().zip(max.trim().parse().ok()))
        .ok_or("write it as MIN:MAX, such as 1:64")
}
