//! The rules of a profile that its types cannot state.

use paceline_catalog::SetupError;
use paceline_protocol::Endpoint;

use super::{Arrivals, MAX_POSITIONS, Over, Profile};
use crate::metric::Metric;

/// Slower or faster than this is a slip, and would overflow a clock.
const RATES: std::ops::RangeInclusive<f64> = 1e-4..=1e7;
const MAX_CONCURRENCY: usize = 1_000_000;
const MAX_TURNS: u32 = 100;
const MAX_IMAGES: u32 = 64;
const MAX_IMAGE_SIDE: u32 = 4096;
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

impl Profile {
    pub fn check(&self) -> Result<(), SetupError> {
        let workload = &self.workload;
        let load = &self.load;
        for (key, lengths) in [
            ("workload.prompt_tokens", workload.prompt_lengths()),
            ("workload.output_tokens", workload.output_lengths()),
        ] {
            lengths
                .check()
                .map_err(|problem| self.error(key, problem))?;
        }
        if let Some(key) = RESERVED_FIELDS
            .iter()
            .find(|key| workload.extra.contains_key(**key))
        {
            return Err(self.error(
                &format!("workload.extra.{key}"),
                "is set by the bench itself",
            ));
        }
        if let Some(name) = self
            .gate
            .iter()
            .flat_map(|gate| &gate.metrics)
            .find(|name| Metric::named(name).is_none())
        {
            return Err(self.error(
                "gate.metrics",
                format!(
                    "there is no metric `{name}`; the metrics are {}",
                    Metric::ALL
                        .iter()
                        .map(|metric| metric.name)
                        .collect::<Vec<_>>()
                        .join(", ")
                ),
            ));
        }
        let schedules = [
            !load.rate.is_empty(),
            !load.replay.is_empty(),
            load.search.is_some(),
        ]
        .into_iter()
        .filter(|&given| given)
        .count();
        let is_share = |share: f64| (0.0..=1.0).contains(&share);
        let has_file = workload.file.is_some();
        let rules = [
            (
                "backends",
                !repeats(&self.backends),
                "names a backend twice",
            ),
            (
                "fidelity.positions",
                self.fidelity.positions <= MAX_POSITIONS,
                "must be at most 100,000",
            ),
            (
                "fidelity.max_kl",
                self.fidelity.max_kl.is_none_or(|nats| nats >= 0.0),
                "must be 0 or more",
            ),
            ("rounds", self.rounds > 0, "must be 1 or more"),
            (
                "seed",
                self.seed <= Some(i64::MAX as u64),
                "must be below 2^63",
            ),
            (
                "precision",
                self.precision
                    .is_none_or(|share| share > 0.0 && share < 1.0),
                "must be between 0 and 1: 0.02 is ±2%",
            ),
            (
                "precision",
                self.precision.is_none() || (3..=self.max_rounds).contains(&self.rounds),
                "needs `rounds` of 3 or more, and no more than `max_rounds`",
            ),
            (
                "workload.turns",
                workload.turn_count() <= MAX_TURNS,
                "must be at most 100",
            ),
            (
                "workload.turns",
                workload.turn_count() == 1 || workload.default_endpoint() == Endpoint::Chat,
                "needs `endpoint = \"chat\"`",
            ),
            (
                "workload.turns",
                workload.turns.is_none() || !has_file,
                "does not apply to a `file`",
            ),
            (
                "workload.prefix_tokens",
                workload.prefix_tokens == 0 || !has_file,
                "does not apply to a `file`",
            ),
            (
                "workload.prefix_tokens",
                workload.prefix_tokens < workload.prompt_lengths().longest(),
                "must be less than `prompt_tokens`, of which it is a part",
            ),
            (
                "workload.prefix_hit_rate",
                workload.prefix_hit_rate.is_none_or(is_share),
                "must be between 0 and 1",
            ),
            (
                "workload.prefix_tokens",
                workload.prefix_tokens > 0
                    || (workload.prefix_hit_rate.is_none() && workload.prefix_groups.is_none()),
                "is needed by `prefix_hit_rate` and `prefix_groups`",
            ),
            (
                "workload.column",
                workload.column.is_none() || has_file,
                "needs a `file`",
            ),
            (
                "workload.images",
                workload.images.is_none() || !has_file,
                "does not apply to a `file`, whose rows name their own",
            ),
            (
                "workload.images",
                workload.images.is_none() || workload.default_endpoint() == Endpoint::Chat,
                "needs `endpoint = \"chat\"`",
            ),
            (
                "workload.images",
                workload.images.is_none_or(|images| {
                    (1..=MAX_IMAGES).contains(&images.count)
                        && [images.width, images.height]
                            .iter()
                            .all(|side| (1..=MAX_IMAGE_SIDE).contains(side))
                }),
                "needs a `count` from 1 to 64, and sides from 1 to 4096 pixels",
            ),
            (
                "workload.batch_size",
                workload.batch_size() <= MAX_BATCH,
                "must be at most 2048",
            ),
            (
                "workload.batch_size",
                workload.batch_size() == 1
                    || !workload.default_endpoint().generates()
                    || (has_file && workload.endpoint.is_none()),
                "needs `endpoint = \"embeddings\"` or `\"rerank\"`",
            ),
            (
                "load",
                schedules <= 1,
                "takes only one of `rate`, `replay` and `search`",
            ),
            (
                "load.concurrency",
                load.concurrency
                    .iter()
                    .all(|streams| (1..=MAX_CONCURRENCY).contains(streams)),
                "must be between 1 and 1,000,000",
            ),
            (
                "load.concurrency",
                schedules == 0 || load.concurrency.len() <= 1,
                "is a cap beside `rate`, `replay` or `search`, so it cannot be a list",
            ),
            (
                "load.rate",
                load.rate.iter().all(|rate| RATES.contains(rate)),
                "must be between 0.0001 and 10,000,000",
            ),
            (
                "load.replay",
                load.replay.iter().all(|speed| RATES.contains(speed)),
                "must be between 0.0001 and 10,000,000",
            ),
            ("load", !repeats(&load.steps()), "has the same step twice"),
            (
                "load.replay",
                load.replay.is_empty() || has_file,
                "needs a `workload.file` with times in it",
            ),
            (
                "load.search",
                load.search.is_none_or(|range| {
                    RATES.contains(&range.min)
                        && RATES.contains(&range.max)
                        && range.min < range.max
                }),
                "needs 0 < min < max",
            ),
            (
                "load.search",
                load.search.is_none() || self.slo.is_some(),
                "needs an [slo] table to search by, or --slo-ttft or the like",
            ),
            (
                "load.search",
                load.search.is_none_or(|range| {
                    range.over == Over::Rate
                        || (range.min.fract() + range.max.fract() == 0.0
                            && range.max <= MAX_CONCURRENCY as f64)
                }),
                "needs whole numbers of users, up to 1,000,000",
            ),
            (
                "load.shapes",
                load.shapes.is_empty() || !has_file,
                "does not apply to a `file`, whose rows have their own lengths",
            ),
            (
                "load.shapes",
                load.shapes
                    .iter()
                    .all(|shape| workload.prefix_tokens < shape.prompt),
                "has a prompt no longer than `prefix_tokens`",
            ),
            (
                "load.arrivals",
                load.arrivals == Arrivals::Constant
                    || !load.rate.is_empty()
                    || load.search.is_some(),
                "needs a `rate` or a `search`",
            ),
            (
                "load.burstiness",
                load.burstiness.is_none_or(|spread| {
                    (1.0..=100.0).contains(&spread) && load.arrivals == Arrivals::Bursty
                }),
                "must be between 1 and 100, with `arrivals = \"bursty\"`",
            ),
            (
                "load.duration",
                load.duration.is_none_or(|duration| !duration.is_zero()),
                "must be more than zero",
            ),
            (
                "load.cancel",
                (0.0..1.0).contains(&load.cancel),
                "must be at least 0 and below 1",
            ),
            (
                "slo",
                self.slo
                    .is_none_or(|slo| slo.ttft.or(slo.tpot).or(slo.e2e).is_some()),
                "needs `ttft`, `tpot` or `e2e`",
            ),
            (
                "slo.attainment",
                self.slo.is_none_or(|slo| is_share(slo.attainment)),
                "must be between 0 and 1",
            ),
            (
                "gate",
                self.gate
                    .as_ref()
                    .is_none_or(|gate| gate.against.is_some() || self.slo.is_some()),
                "needs a saved run to be `against`, or an [slo] table",
            ),
            (
                "gate.margin",
                self.gate.as_ref().is_none_or(|gate| is_share(gate.margin)),
                "must be between 0 and 1: 0.05 is 5%",
            ),
        ];
        match rules.into_iter().find(|(_, holds, _)| !holds) {
            Some((key, _, problem)) => Err(self.error(key, problem)),
            None => Ok(()),
        }
    }
}

fn repeats<T: PartialEq>(values: &[T]) -> bool {
    values
        .iter()
        .enumerate()
        .any(|(position, value)| values[..position].contains(value))
}
