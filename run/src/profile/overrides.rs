//! The flags that stand in for a profile, or change one.

use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Args;
use humantime_serde::re::humantime::parse_duration;
use serde::de::IntoDeserializer;
use serde::de::value::Error;

use super::{Api, Gate, ImageSpec, Lengths, Over, Profile, SearchRange, Shape, Slo, TimeUnit};

#[derive(Args, Clone, Debug, Default, PartialEq)]
#[command(next_help_heading = "Workload and load (these override the profile)")]
pub struct Overrides {
    /// completions, chat, embeddings or rerank
    #[arg(long, value_parser = parse_endpoint)]
    endpoint: Option<Api>,
    /// Exact prompt length [default: 128]
    #[arg(long, value_name = "N")]
    prompt_tokens: Option<u32>,
    /// Exact output length [default: 32]
    #[arg(long, value_name = "N")]
    output_tokens: Option<u32>,
    /// A dataset, trace or capture to send instead of synthetic prompts: a path, or hf://datasets/OWNER/NAME/PATH
    #[arg(long)]
    file: Option<PathBuf>,
    /// The file's column that holds the prompt [default: the usual names]
    #[arg(long, value_name = "NAME")]
    column: Option<String>,
    /// What a trace's times count: s, ms, us or ns [default: what the file shows]
    #[arg(long, value_name = "UNIT")]
    time_unit: Option<TimeUnit>,
    /// The tokens that each of a trace's hashes stands for [default: what the file shows]
    #[arg(long, value_name = "N")]
    block_tokens: Option<NonZero<u32>>,
    /// Cut prompts from real text in place of random words: `builtin`, or a text file
    #[arg(long, value_name = "FILE")]
    corpus: Option<PathBuf>,
    /// Put this many made-up pictures of 512 by 512 pixels in each request
    #[arg(long, value_name = "N")]
    images: Option<u32>,
    /// Texts to embed, or documents to rank, in each request [default: 1]
    #[arg(long, value_name = "N", alias = "batch")]
    batch_size: Option<NonZero<u32>>,
    /// Requests at once; a list is a sweep. With --rate or --replay, a cap [default: 1]
    #[arg(long, value_name = "N,...", value_delimiter = ',')]
    concurrency: Vec<usize>,
    /// Requests per second; a list is a sweep
    #[arg(long, value_name = "R,...", value_delimiter = ',')]
    rate: Vec<f64>,
    /// Keep the file's own times, sped up by this
    #[arg(
        long,
        value_name = "SPEED,...",
        value_delimiter = ',',
        conflicts_with = "rate"
    )]
    replay: Vec<f64>,
    /// Sweep these prompt and output lengths
    #[arg(long, value_name = "PROMPT:OUTPUT,...", value_delimiter = ',', conflicts_with_all = ["prompt_tokens", "output_tokens"])]
    shapes: Vec<Shape>,
    /// Find the most users that each backend carries within the SLO
    #[arg(long, value_name = "MIN:MAX", value_parser = parse_range, conflicts_with_all = ["concurrency", "rate", "replay"])]
    search_users: Option<(f64, f64)>,
    /// Find the highest rate that each backend carries within the SLO
    #[arg(long, value_name = "MIN:MAX", value_parser = parse_range, conflicts_with_all = ["search_users", "rate", "replay"])]
    search_rate: Option<(f64, f64)>,
    /// A user's pause between a reply and the next request, such as 5s
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    think_time: Option<Duration>,
    /// The SLO's longest time to the first token, such as 500ms
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    slo_ttft: Option<Duration>,
    /// The SLO's longest time per output token
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    slo_tpot: Option<Duration>,
    /// The SLO's longest time for a whole request
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    slo_e2e: Option<Duration>,
    /// The share of requests that must meet the SLO [default: 95%]
    #[arg(long, value_name = "SHARE", value_parser = parse_share)]
    slo_attainment: Option<f64>,
    /// Requests per round and backend [default: two per user, 4 s of a rate, at least 20; or the whole file]
    #[arg(long, value_name = "N")]
    requests: Option<NonZero<u64>>,
    /// Time per round and backend, such as 30s
    #[arg(long, value_parser = parse_duration)]
    duration: Option<Duration>,
    /// [default: 5]
    #[arg(long, value_name = "N")]
    rounds: Option<u32>,
    /// Requests that warm each backend up [default: until its times level off]
    #[arg(long, value_name = "N")]
    warmup: Option<u64>,
    /// [default: random]
    #[arg(long)]
    seed: Option<u64>,
    /// Add rounds until the intervals are this narrow, such as 2%
    #[arg(long, value_parser = parse_share)]
    precision: Option<f64>,
    /// Token positions at which the backends' answers are compared; 0 for none [default: 256]
    #[arg(long, value_name = "N")]
    positions: Option<u32>,
    /// Leave the engines' prefix caches alone, between rounds and runs too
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
        let workload = &mut self.workload;
        let load = &mut self.load;
        workload.endpoint = flags.endpoint.or(workload.endpoint);
        if flags.file.is_some() {
            workload.file = flags.file;
            workload.prompt_tokens = None;
            workload.output_tokens = None;
        }
        workload.column = flags.column.or(workload.column.take());
        workload.time_unit = flags.time_unit.or(workload.time_unit);
        workload.block_tokens = flags.block_tokens.or(workload.block_tokens);
        workload.corpus = flags.corpus.or(workload.corpus.take());
        workload.images = flags
            .images
            .map(|count| ImageSpec {
                count,
                ..workload.images.unwrap_or_default()
            })
            .or(workload.images);
        workload.batch_size = flags.batch_size.or(workload.batch_size);
        workload.prompt_tokens = flags
            .prompt_tokens
            .map(Lengths::Fixed)
            .or(workload.prompt_tokens.take());
        workload.output_tokens = flags
            .output_tokens
            .map(Lengths::Fixed)
            .or(workload.output_tokens.take());
        let has_cap = !flags.concurrency.is_empty();
        // These replace the profile's load as a whole: its concurrency must not turn into a cap.
        if !(flags.concurrency.is_empty() && flags.rate.is_empty() && flags.replay.is_empty()) {
            if flags.rate.is_empty() {
                (load.arrivals, load.burstiness) = Default::default();
            }
            load.concurrency = flags.concurrency;
            load.rate = flags.rate;
            load.replay = flags.replay;
            load.search = None;
        }
        let sought = flags
            .search_users
            .map(|range| (range, Over::Users))
            .or(flags.search_rate.map(|range| (range, Over::Rate)));
        if let Some(((min, max), over)) = sought {
            load.rate = Vec::new();
            load.replay = Vec::new();
            load.search = Some(SearchRange { min, max, over });
            load.concurrency.retain(|_| has_cap);
        }
        if !flags.shapes.is_empty() {
            load.shapes = flags.shapes;
        }
        workload.think_time = flags.think_time.unwrap_or(workload.think_time);
        if flags
            .slo_ttft
            .or(flags.slo_tpot)
            .or(flags.slo_e2e)
            .is_some()
            || flags.slo_attainment.is_some()
        {
            let own = self.slo.unwrap_or_default();
            self.slo = Some(Slo {
                ttft: flags.slo_ttft.or(own.ttft),
                tpot: flags.slo_tpot.or(own.tpot),
                e2e: flags.slo_e2e.or(own.e2e),
                attainment: flags.slo_attainment.unwrap_or(own.attainment),
            });
        }
        if flags.requests.is_some() || flags.duration.is_some() {
            load.requests = flags.requests;
            load.duration = flags.duration;
        }
        workload.cache = flags.cache.then_some(true).or(workload.cache);
        self.fidelity.positions = flags.positions.unwrap_or(self.fidelity.positions);
        load.steady = flags.burst.then_some(false).or(load.steady);
        Self {
            model: model.or(self.model),
            rounds: flags.rounds.unwrap_or(self.rounds),
            warmup: flags.warmup.or(self.warmup),
            seed: flags.seed.or(self.seed),
            precision: flags.precision.or(self.precision),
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
