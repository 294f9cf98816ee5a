//! The rules of a profile that its types cannot state.

use std::ops::RangeInclusive;

use paceline_catalog::SetupError;
use paceline_protocol::Endpoint;

use super::{
    Arrivals, FidelitySpec, Gate, ImageSpec, LoadSpec, MAX_POSITIONS, MAX_TOKENS, Over, Profile,
    SearchRange, Slo, WorkloadSpec,
};
use crate::metric::Metric;

/// Slower or faster than this is a slip, and would overflow a clock.
const RATES: RangeInclusive<f64> = 1e-4..=1e7;
const SHARES: RangeInclusive<f64> = 0.0..=1.0;
const CONCURRENCY: RangeInclusive<usize> = 1..=1_000_000;
const IMAGES: RangeInclusive<u32> = 1..=64;
const IMAGE_SIDES: RangeInclusive<u32> = 1..=4096;
const SCALES: RangeInclusive<f64> = 1e-4..=100.0;
const MAX_TURNS: u32 = 100;
const MAX_BATCH: u32 = 2048;
/// Each request's prompt and length are the workload's to decide.
const RESERVED_FIELDS: [&str; 9] = [
    "model",
    "prompt",
    "messages",
    "input",
    "max_tokens",
    "max_completion_tokens",
    "stream",
    "stream_options",
    "echo",
];

/// A rule that the value of a key breaks.
struct Violation {
    key: String,
    problem: String,
}

type Checked = Result<(), Violation>;

fn refuse(key: &str, problem: &str) -> Checked {
    Err(Violation {
        key: key.to_owned(),
        problem: problem.to_owned(),
    })
}

impl Profile {
    pub fn check(&self) -> Result<(), SetupError> {
        self.check_tables()
            .map_err(|violation| self.error(&violation.key, violation.problem))
    }

    fn check_tables(&self) -> Checked {
        self.check_top_level()?;
        self.fidelity.check()?;
        self.workload.check()?;
        self.load.check()?;
        self.check_load_suits_the_rest()?;
        self.check_depth()?;
        self.objective
            .iter()
            .try_for_each(|name| check_metric("objective", name))?;
        if let Some(slo) = self.slo {
            slo.check()?;
        }
        if let Some(gate) = &self.gate {
            gate.check(self.slo)?;
        }
        Ok(())
    }

    fn check_top_level(&self) -> Checked {
        if has_repeats(&self.backends) {
            return refuse("backends", "names a backend twice");
        }
        if self.rounds == 0 {
            return refuse("rounds", "must be 1 or more");
        }
        if self.seed > Some(i64::MAX as u64) {
            return refuse("seed", "must be below 2^63");
        }

        let Some(precision) = self.precision else {
            return Ok(());
        };
        if !(precision > 0.0 && precision < 1.0) {
            return refuse("precision", "must be between 0 and 1: 0.02 is ±2%");
        }
        if !(3..=self.max_rounds).contains(&self.rounds) {
            return refuse(
                "precision",
                "needs `rounds` of 3 or more, and no more than `max_rounds`",
            );
        }
        Ok(())
    }

    fn check_load_suits_the_rest(&self) -> Checked {
        let has_file = self.workload.file.is_some();
        if !self.load.replay.is_empty() && !has_file {
            return refuse("load.replay", "needs a `workload.file` with times in it");
        }
        if self.load.search.is_some() && self.slo.is_none() {
            return refuse(
                "load.search",
                "needs an [slo] table to search by, or --slo-ttft or the like",
            );
        }

        let shapes = &self.load.shapes;
        if !shapes.is_empty() && self.workload.agent {
            return refuse(
                "load.shapes",
                "does not apply to agents, whose sessions have their own lengths",
            );
        }
        if !shapes.is_empty() && has_file {
            return refuse(
                "load.shapes",
                "does not apply to a `file`, whose rows have their own lengths",
            );
        }
        if shapes
            .iter()
            .any(|shape| shape.prompt <= self.workload.prefix_tokens)
        {
            return refuse("load.shapes", "has a prompt no longer than `prefix_tokens`");
        }
        Ok(())
    }
}

impl Profile {
    fn check_depth(&self) -> Checked {
        let key = "load.depth";
        let Self { workload, load, .. } = self;
        if load.depth.is_empty() {
            return Ok(());
        }
        if load.depth.iter().any(|&depth| depth > MAX_TOKENS) {
            return refuse(key, &format!("must be at most {MAX_TOKENS}"));
        }
        if !load.rate.is_empty() || load.search.is_some() {
            return refuse(
                key,
                "needs a `concurrency`, since each user has a context of its own",
            );
        }
        if workload.file.is_some() || workload.agent || !workload.is_plain() {
            let problem = "needs plain made-up prompts to complete or chat on, with no `file`, `agent`, \
                           `turns`, `prefix_tokens` or `images`";
            return refuse(key, problem);
        }
        Ok(())
    }
}

impl FidelitySpec {
    fn check(self) -> Checked {
        if self.positions > MAX_POSITIONS {
            return refuse("fidelity.positions", "must be at most 100,000");
        }
        if self.max_kl.is_some_and(|nats| nats < 0.0 || nats.is_nan()) {
            return refuse("fidelity.max_kl", "must be 0 or more");
        }
        Ok(())
    }
}

impl WorkloadSpec {
    fn check(&self) -> Checked {
        if let Err(problem) = self.prompt_lengths().check() {
            return refuse("workload.prompt_tokens", &problem);
        }
        if let Err(problem) = self.output_lengths().check() {
            return refuse("workload.output_tokens", &problem);
        }
        if let Some(field) = RESERVED_FIELDS
            .iter()
            .find(|&&field| self.extra.contains_key(field))
        {
            return refuse(
                &format!("workload.extra.{field}"),
                "is set by the bench itself",
            );
        }

        self.check_turns()?;
        self.check_prefix()?;
        self.check_sessions()?;
        if self.column.is_some() && self.file.is_none() {
            return refuse("workload.column", "needs a `file`");
        }
        if let Some(images) = self.images {
            self.check_images(images)?;
        }
        self.check_batch()
    }

    /// Whether each session is one request for generated text, and shares nothing.
    fn is_plain(&self) -> bool {
        let has_extras = self.turn_count() > 1 || self.prefix_tokens > 0 || self.images.is_some();
        self.default_endpoint().generates() && !has_extras
    }

    fn check_sessions(&self) -> Checked {
        if self.scale.is_some_and(|scale| !SCALES.contains(&scale)) {
            return refuse(
                "workload.scale",
                "must be between 0.0001 and 100: 0.1 is a tenth",
            );
        }
        if self.scale.is_some() && self.file.is_none() && !self.agent {
            return refuse(
                "workload.scale",
                "needs a trace as the `file`, or the `agent` profile",
            );
        }
        let has_prompts = self.file.is_some() || self.prompt_tokens.is_some();
        if self.agent && (has_prompts || !self.is_plain()) {
            let problem = "makes its own prompts to complete or chat on, so it takes no `file`, `prompt_tokens`, \
                           `turns`, `prefix_tokens` or `images`; `scale` changes their lengths";
            return refuse("workload.agent", problem);
        }
        Ok(())
    }

    fn check_turns(&self) -> Checked {
        let key = "workload.turns";
        if self.turn_count() > MAX_TURNS {
            return refuse(key, "must be at most 100");
        }
        if self.turn_count() > 1 && self.default_endpoint() != Endpoint::Chat {
            return refuse(key, "needs `endpoint = \"chat\"`");
        }
        if self.turns.is_some() && self.file.is_some() {
            return refuse(key, "does not apply to a `file`");
        }
        Ok(())
    }

    fn check_prefix(&self) -> Checked {
        let key = "workload.prefix_tokens";
        if self.prefix_tokens > 0 && self.file.is_some() {
            return refuse(key, "does not apply to a `file`");
        }
        if self.prefix_tokens >= self.prompt_lengths().longest() {
            return refuse(
                key,
                "must be less than `prompt_tokens`, of which it is a part",
            );
        }

        if self
            .prefix_hit_rate
            .is_some_and(|share| !SHARES.contains(&share))
        {
            return refuse("workload.prefix_hit_rate", "must be between 0 and 1");
        }

        let needs_a_prefix = self.prefix_hit_rate.is_some() || self.prefix_groups.is_some();
        if needs_a_prefix && self.prefix_tokens == 0 {
            return refuse(key, "is needed by `prefix_hit_rate` and `prefix_groups`");
        }
        Ok(())
    }

    fn check_images(&self, images: ImageSpec) -> Checked {
        let key = "workload.images";
        if self.file.is_some() {
            return refuse(key, "does not apply to a `file`, whose rows name their own");
        }
        if self.default_endpoint() != Endpoint::Chat {
            return refuse(key, "needs `endpoint = \"chat\"`");
        }

        let sides_fit = IMAGE_SIDES.contains(&images.width) && IMAGE_SIDES.contains(&images.height);
        if !IMAGES.contains(&images.count) || !sides_fit {
            return refuse(
                key,
                "needs a `count` from 1 to 64, and sides from 1 to 4096 pixels",
            );
        }
        Ok(())
    }

    fn check_batch(&self) -> Checked {
        let key = "workload.batch_size";
        if self.batch_size() > MAX_BATCH {
            return refuse(key, "must be at most 2048");
        }

        let rows_choose_the_endpoint = self.file.is_some() && self.endpoint.is_none();
        let generates = self.default_endpoint().generates() && !rows_choose_the_endpoint;
        if self.batch_size() > 1 && generates {
            return refuse(key, "needs `endpoint = \"embeddings\"` or `\"rerank\"`");
        }
        Ok(())
    }
}

impl LoadSpec {
    fn check(&self) -> Checked {
        self.check_steps()?;
        if let Some(range) = self.search {
            range.check()?;
        }
        self.check_arrivals()?;

        if self.duration.is_some_and(|duration| duration.is_zero()) {
            return refuse("load.duration", "must be more than zero");
        }
        if !(0.0..1.0).contains(&self.cancel) {
            return refuse("load.cancel", "must be at least 0 and below 1");
        }
        Ok(())
    }

    fn check_steps(&self) -> Checked {
        let is_one_schedule = self.schedules().count() == 1 && self.concurrency.is_empty();
        if self.searches_replicas() && !is_one_schedule {
            let problem = "over replicas needs the traffic that they must carry: one `rate` or one \
                           `replay` (--rate or --replay), and no `concurrency`";
            return refuse("load.search", problem);
        }

        let schedules = usize::from(!self.rate.is_empty())
            + usize::from(!self.replay.is_empty())
            + usize::from(self.search.is_some() && !self.searches_replicas());
        if schedules > 1 {
            return refuse("load", "takes only one of `rate`, `replay` and `search`");
        }

        if !self
            .concurrency
            .iter()
            .all(|users| CONCURRENCY.contains(users))
        {
            return refuse("load.concurrency", "must be between 1 and 1,000,000");
        }
        if schedules == 1 && self.concurrency.len() > 1 {
            return refuse(
                "load.concurrency",
                "is a cap beside `rate`, `replay` or `search`, so it cannot be a list",
            );
        }

        for (key, values) in [("load.rate", &self.rate), ("load.replay", &self.replay)] {
            if !values.iter().all(|value| RATES.contains(value)) {
                return refuse(key, "must be between 0.0001 and 10,000,000");
            }
        }
        if has_repeats(&self.steps()) {
            return refuse("load", "has the same step twice");
        }
        Ok(())
    }

    fn check_arrivals(&self) -> Checked {
        let has_a_rate = !self.rate.is_empty() || (self.search.is_some() && self.replay.is_empty());
        if self.arrivals != Arrivals::Constant && !has_a_rate {
            return refuse("load.arrivals", "needs a `rate` or a `search`");
        }
        if let Some(burstiness) = self.burstiness
            && (!(1.0..=100.0).contains(&burstiness) || self.arrivals != Arrivals::Bursty)
        {
            return refuse(
                "load.burstiness",
                "must be between 1 and 100, with `arrivals = \"bursty\"`",
            );
        }
        Ok(())
    }
}

impl SearchRange {
    fn check(self) -> Checked {
        let Self { min, max, over } = self;
        if !(RATES.contains(&min) && RATES.contains(&max) && min < max) {
            return refuse("load.search", "needs 0 < min < max");
        }

        let are_whole = min.fract() == 0.0 && max.fract() == 0.0;
        if over != Over::Rate && !(are_whole && CONCURRENCY.contains(&(max as usize))) {
            return refuse(
                "load.search",
                "needs whole numbers of users or replicas, up to 1,000,000",
            );
        }
        Ok(())
    }
}

impl Slo {
    fn check(self) -> Checked {
        if self
            .ttft
            .or(self.first_answer)
            .or(self.tpot)
            .or(self.e2e)
            .is_none()
        {
            return refuse("slo", "needs `ttft`, `first_answer`, `tpot` or `e2e`");
        }
        if !SHARES.contains(&self.attainment) {
            return refuse("slo.attainment", "must be between 0 and 1");
        }
        Ok(())
    }
}

impl Gate {
    fn check(&self, slo: Option<Slo>) -> Checked {
        for name in &self.metrics {
            check_metric("gate.metrics", name)?;
        }
        if self.against.is_none() && slo.is_none() {
            return refuse(
                "gate",
                "needs a saved run to be `against`, or an [slo] table",
            );
        }
        if !SHARES.contains(&self.margin) {
            return refuse("gate.margin", "must be between 0 and 1: 0.05 is 5%");
        }
        Ok(())
    }
}

fn check_metric(key: &str, name: &str) -> Checked {
    Metric::parse(name).map_or_else(|problem| refuse(key, &problem), |_| Ok(()))
}

fn has_repeats<T: PartialEq>(values: &[T]) -> bool {
    (1..values.len()).any(|position| values[..position].contains(&values[position]))
}
