//! Whether the backends did the same work, and whether the figures can be taken at face value.

use paceline_protocol::Load;
use serde::Serialize;

use super::cell::Mismatches;
use super::metric::Sample;
use super::{Cell, Entry, Run};
use crate::store::BackendFacts;

/// Any fault is warned of. From one request in this many, the verdict is withheld too.
const WITHHOLD_ONE_IN: u64 = 100;
/// A p99 needs this many samples to have one beyond it.
const SAMPLES_FOR_P99: u64 = 100;
/// Lag matters when it is above this, and above a tenth of the shortest time that it inflates.
const LAG_FLOOR_MS: f64 = 10.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Kind {
    PromptLength,
    OutputLength,
    CacheHits,
    Failures,
    ClientLag,
    ModelMismatch,
    FewSamples,
    WorkloadMismatch,
    Incomplete,
    MissingShard,
    ClockSkew,
}

impl Kind {
    pub(super) fn reason(self) -> &'static str {
        match self {
            Self::PromptLength => "the prompts were not of the same length",
            Self::OutputLength => "the outputs were not of the length asked for",
            Self::CacheHits => "a prefix cache spared an engine some of the work",
            Self::Failures => "requests failed",
            Self::ClientLag => "the bench fell behind its schedule",
            Self::ModelMismatch => "the models differ",
            Self::WorkloadMismatch => "the workloads differ",
            Self::MissingShard => "a shard is missing",
            Self::ClockSkew => "the shards were out of step",
            Self::FewSamples | Self::Incomplete => "there are too few samples",
        }
    }
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Warning {
    pub(crate) kind: Kind,
    pub(crate) backend: Option<String>,
    pub(crate) load: Option<Load>,
    pub(crate) message: String,
    pub(crate) withholds_verdict: bool,
}

impl Warning {
    pub(super) fn new(kind: Kind, cell: &Cell, message: String, withholds_verdict: bool) -> Self {
        Self { kind, backend: Some(cell.backend.clone()), load: Some(cell.load), message, withholds_verdict }
    }

    pub(super) fn of_run(kind: Kind, message: String, withholds_verdict: bool) -> Self {
        Self { kind, backend: None, load: None, message, withholds_verdict }
    }

    /// For one that holds at every load, and so is said once.
    fn at_any_load(self) -> Self {
        Self { load: None, ..self }
    }
}

/// The first reason why these two cannot be given a verdict.
pub(super) fn objection(baseline: Entry, other: Entry) -> Option<Warning> {
    together(baseline, other)
        .into_iter()
        .chain(alone(other))
        .chain(alone(baseline))
        .chain([baseline, other].into_iter().flat_map(|entry| whole_run(entry.run)))
        .find(|warning| warning.withholds_verdict)
}

pub(super) fn whole_run(run: &Run) -> Vec<Warning> {
    let named =
        |fault: &Warning| Warning { message: format!("{}: {}", run.label, fault.message), ..fault.clone() };
    run.faults.iter().map(named).collect()
}

pub(super) fn alone(Entry { run, cell }: Entry) -> Vec<Warning> {
    let (name, load, ok) = (&cell.backend, cell.load, cell.ok());
    let facts = run.facts(name);
    let mut warnings = Vec::new();
    let mut warn = |kind, count: u64, of: u64, what: String| {
        if count > 0 {
            warnings.push(Warning::new(
                kind,
                cell,
                format!("{name} ({load}): {count} of {of} requests {what}"),
                count * WITHHOLD_ONE_IN >= of,
            ));
        }
    };
    let causes =
        cell.failures.iter().map(|(cause, (count, message))| format!("{count}× {cause}: {message:.200}"));
    warn(
        Kind::Failures,
        cell.failed(),
        cell.requests,
        format!("failed ({})", causes.collect::<Vec<_>>().join("; ")),
    );
    let Mismatches { count, example: (sent, seen) } = cell.prompt_lengths;
    warn(
        Kind::PromptLength,
        count,
        ok,
        format!(
            "had another prompt length than was sent, such as {seen} tokens for {sent}: a template, a BOS \
             or another tokenizer changed the prompt"
        ),
    );
    // Live traffic stops when it likes and is meant to hit caches.
    if run.has_rounds {
        let Mismatches { count, example: (asked, seen) } = cell.output_lengths;
        let hint = if facts.is_some_and(|facts| facts.ignores_eos_setting) {
            ": this engine ignores `ignore_eos`, and stops where the model does"
        } else {
            ""
        };
        warn(
            Kind::OutputLength,
            count,
            ok,
            format!("had another output length than was asked for, such as {seen} tokens for {asked}{hint}"),
        );
        let uncounted = "came with no token counts, so their lengths are unchecked; pass --tokenizer";
        warn(Kind::OutputLength, cell.uncounted, ok, uncounted.to_owned());
        let Mismatches { count, example: (planned, seen) } = cell.cache_hits;
        warn(
            Kind::CacheHits,
            count,
            ok,
            format!(
                "hit the prefix cache unplanned, such as {seen} tokens where {planned} could be shared: \
                 has this engine seen this seed or file before?"
            ),
        );
    }
    if facts.is_some_and(|facts| facts.always_caches)
        && run.manifest.as_ref().is_some_and(|manifest| manifest.repeats_prompts)
    {
        let message = format!(
            "{name} gets the file's prompts more than once, and its prefix cache can be neither turned off \
             nor seen; set `requests` so that rounds × requests fits the file"
        );
        warnings.push(Warning::new(Kind::CacheHits, cell, message, true).at_any_load());
    }
    warnings.extend(client_lag(cell));
    if (1..SAMPLES_FOR_P99).contains(&ok) {
        let message =
            format!("{name} has {ok} samples per load: too few for a p99, which needs {SAMPLES_FOR_P99}");
        warnings.push(Warning::new(Kind::FewSamples, cell, message, false).at_any_load());
    }
    warnings
}

fn client_lag(cell: &Cell) -> Option<Warning> {
    let lags = Sample::Sorted(&cell.lags_ms);
    let first_reply = |round: &super::cell::Round| {
        Sample::Sorted(if round.ttft_ms.is_empty() { &round.e2e_ms } else { &round.ttft_ms }).quantile(0.5)
    };
    let typical = cell.rounds.values().filter_map(first_reply).reduce(f64::min).unwrap_or(0.0);
    let (median, tail, limit) = (lags.quantile(0.5)?, lags.quantile(0.99)?, LAG_FLOOR_MS.max(typical / 10.0));
    let is_capped = cell.load.concurrency.is_some();
    let cause = if is_capped {
        "waiting for room under the concurrency cap, or for the bench"
    } else {
        "because the bench or its machine fell behind"
    };
    let message = format!(
        "{} ({}): requests went out late, {cause}: by {median:.1} ms at p50 and {tail:.1} ms at p99, which \
         the latencies include",
        cell.backend, cell.load
    );
    (tail > limit).then(|| Warning::new(Kind::ClientLag, cell, message, median > limit && !is_capped))
}

pub(super) fn together(baseline: Entry, other: Entry) -> Vec<Warning> {
    let (first, second) = (&baseline.cell.backend, &other.cell.backend);
    let mut warnings = Vec::new();
    let mut warn = |kind, message, withholds| {
        warnings.push(Warning::new(kind, other.cell, message, withholds).at_any_load())
    };
    let mut has_same_prompts = true;
    if !std::ptr::eq(baseline.run, other.run) {
        let (a, b) = (&baseline.run.label, &other.run.label);
        match baseline.run.manifest.as_ref().zip(other.run.manifest.as_ref()) {
            None => warn(
                Kind::WorkloadMismatch,
                format!("{a} and {b} cannot be paired: without run.json there is no workload fingerprint"),
                true,
            ),
            Some((x, y)) if (&x.fingerprint, x.skipped_rows) != (&y.fingerprint, y.skipped_rows) => {
                warn(
                    Kind::WorkloadMismatch,
                    format!(
                        "{a} and {b} are not paired: their workload fingerprints or skipped rows differ, \
                         so they did different work"
                    ),
                    true,
                );
            }
            Some((x, y)) if x.profile.seed != y.profile.seed => {
                has_same_prompts = false;
                warn(
                    Kind::WorkloadMismatch,
                    format!(
                        "{a} and {b} have the same workload fingerprint but different seeds, so their \
                         prompts are alike and not the same"
                    ),
                    false,
                );
            }
            Some(_) => {}
        }
    }
    if let Some((a, b)) = baseline.run.facts(first).zip(other.run.facts(second))
        && let Some(difference) = model_difference(a, b)
    {
        warn(
            Kind::ModelMismatch,
            format!("{first} and {second} seem to serve different models: {difference}"),
            true,
        );
    }
    // Catches a difference where the bench could not know the length that it sent.
    let totals = baseline.cell.rounds.iter().filter_map(|(number, a)| {
        let b = other.cell.rounds.get(number).filter(|b| a.ok == b.ok && a.is_complete && b.is_complete)?;
        a.prompt_tokens.zip(b.prompt_tokens).filter(|(a, b)| a != b)
    });
    let is_unexplained = [baseline, other]
        .iter()
        .all(|entry| entry.cell.prompt_lengths.count + entry.cell.failed() + entry.cell.cancelled == 0);
    if has_same_prompts
        && is_unexplained
        && let Some((a, b)) = totals.max_by_key(|(a, b)| a.abs_diff(*b))
    {
        let message = format!(
            "{second} counted {b} prompt tokens in a round where {first} counted {a}: their templates or \
             tokenizers differ"
        );
        warn(Kind::PromptLength, message, a.abs_diff(b) * WITHHOLD_ONE_IN >= a);
    }
    let shared_rounds = other.cell.rounds.iter().filter(|(number, round)| {
        round.is_complete && baseline.cell.rounds.get(number).is_some_and(|round| round.is_complete)
    });
    if shared_rounds.count() < 2 {
        warn(
            Kind::FewSamples,
            format!("{first} and {second} have fewer than two rounds in common, which gives no interval"),
            false,
        );
    }
    warnings
}

fn model_difference(a: &BackendFacts, b: &BackendFacts) -> Option<String> {
    // Engines pad a vocabulary by a few hundred ids.
    if let Some((x, y)) = a.vocabulary.zip(b.vocabulary).filter(|(x, y)| x.abs_diff(*y) > 1024) {
        return Some(format!("their vocabularies have {x} and {y} tokens"));
    }
    (family(&a.model) != family(&b.model)).then(|| {
        format!(
            "`{}` and `{}`. If these are one model, give it one name with --model or `model`",
            a.model, b.model
        )
    })
}

/// A model's name without its folder, publisher, file type and quantization.
fn family(name: &str) -> String {
    let name = name.rsplit(['/', '\\']).find(|part| !part.is_empty()).unwrap_or(name).to_lowercase();
    let is_packaging = |word: &str| {
        let quantization = word
            .trim_start_matches('i')
            .strip_prefix('q')
            .is_some_and(|rest| rest.starts_with(|digit: char| digit.is_ascii_digit()));
        quantization
            || ["gguf", "latest", "f16", "f32", "bf16", "fp16", "fp8", "awq", "gptq", "int4", "int8"]
                .contains(&word)
    };
    let words: Vec<&str> = name.split(|character: char| !character.is_alphanumeric()).collect();
    words
        .iter()
        .enumerate()
        .take_while(|(position, word)| *position == 0 || !is_packaging(word))
        .map(|(_, word)| *word)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::family;

    #[test]
    fn one_model_is_known_under_each_engines_name_for_it() {
        for name in [
            "/models/SmolLM2-135M-Instruct-Q4_K_M.gguf",
            "smollm2:135m-instruct-fp16",
            "smollm2-135m-instruct:latest",
        ] {
            assert_eq!(family(name), family("HuggingFaceTB/SmolLM2-135M-Instruct"), "{name}");
        }
        assert_ne!(family("Qwen/Qwen3-8B"), family("Qwen/Qwen3-14B"));
    }
}
