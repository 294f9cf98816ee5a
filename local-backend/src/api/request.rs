//! Checks a request against what the engine can do, and tokenizes it.

use std::sync::Arc;

use paceline_catalog::Tokenizer;
use paceline_protocol::{ApiError, Endpoint, Prompt, Request, check_ids};
use serde::Deserialize;

use crate::Engine;
use crate::run::StopRules;
use crate::sample::SamplingFields;

const UNSUPPORTED: [&str; 7] = [
    "functions",
    "suffix",
    "guided_json",
    "structured_outputs",
    "json_schema",
    "grammar",
    "use_beam_search",
];
const MAX_TOP_LOGPROBS: usize = 20;
const MAX_STOP_STRINGS: usize = 64;

#[derive(Deserialize)]
struct Stopping {
    stop: Option<Stops>,
    ignore_eos: Option<bool>,
    min_tokens: Option<usize>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "`stop` to be a string or a list of strings")]
enum Stops {
    One(String),
    Many(Vec<String>),
}

pub(crate) fn settings(
    engine: &Engine,
    request: &Request,
) -> Result<(Arc<SamplingFields>, Arc<StopRules>), ApiError> {
    let fields = &request.fields;
    if let Some(key) = UNSUPPORTED.into_iter().find(|key| fields.is_set(key)) {
        let message = format!("the bundled engine does not support `{key}`");
        return Err(ApiError::new(400, "unsupported_feature", message).with_param(key));
    }

    let json = fields.to_json();
    let mistyped = |error| {
        ApiError::new(
            400,
            "invalid_value",
            format!("a sampling setting has the wrong type: {error}"),
        )
    };
    let sampling: SamplingFields = serde_json::from_str(&json).map_err(mistyped)?;
    let stopping: Stopping = serde_json::from_str(&json).map_err(mistyped)?;
    let mut strings = match stopping.stop {
        Some(Stops::One(stop)) => vec![stop],
        Some(Stops::Many(stops)) => stops,
        None => Vec::new(),
    };
    strings.retain(|stop| !stop.is_empty());
    if strings.len() > MAX_STOP_STRINGS {
        return Err(ApiError::invalid(
            "stop",
            format!("`stop` must be at most {MAX_STOP_STRINGS} strings"),
        ));
    } else if request.max_tokens == Some(0) && !request.echo {
        return Err(ApiError::invalid(
            "max_tokens",
            "`max_tokens` must be 1 or more, unless `echo` is on",
        ));
    }

    check_ranges(&sampling, request.top_logprobs, engine.shape.vocabulary)?;
    let tokens = if stopping.ignore_eos == Some(true) {
        Vec::new()
    } else {
        engine.shape.stop_tokens.clone()
    };
    Ok((
        sampling.into(),
        StopRules {
            strings,
            tokens,
            shows_markers: request.endpoint == Endpoint::Chat,
            min_tokens: stopping.min_tokens.unwrap_or(0),
        }
        .into(),
    ))
}

fn check_ranges(
    sampling: &SamplingFields,
    top_logprobs: Option<usize>,
    vocabulary: usize,
) -> Result<(), ApiError> {
    let biases = sampling.logit_bias.iter().flatten();
    if let Some((token, _)) = biases
        .clone()
        .find(|(token, _)| **token as usize >= vocabulary)
    {
        let message = format!(
            "token id {token} in `logit_bias` is outside the vocabulary of {vocabulary} tokens"
        );
        return Err(ApiError::invalid("logit_bias", message));
    }

    let ranges = [
        ("temperature", sampling.temperature, 0.0..=100.0),
        ("top_p", sampling.top_p, 0.0..=1.0),
        ("min_p", sampling.min_p, 0.0..=1.0),
        ("presence_penalty", sampling.presence_penalty, -2.0..=2.0),
        ("frequency_penalty", sampling.frequency_penalty, -2.0..=2.0),
        (
            "repetition_penalty",
            sampling.repetition_penalty,
            0.01..=100.0,
        ),
        (
            "logprobs",
            top_logprobs.map(|count| count as f32),
            0.0..=MAX_TOP_LOGPROBS as f32,
        ),
    ];

    for (key, value, range) in ranges
        .into_iter()
        .chain(biases.map(|(_, &bias)| ("logit_bias", Some(bias), -100.0..=100.0)))
    {
        if value.is_some_and(|value| !range.contains(&value)) {
            return Err(ApiError::invalid(
                key,
                format!("`{key}` must be from {} to {}", range.start(), range.end()),
            ));
        }
    }
    Ok(())
}

pub(crate) async fn tokenize(
    engine: &Engine,
    request: &Request,
) -> Result<Vec<Arc<[u32]>>, ApiError> {
    let tokenizer = Tokenizer::Local(engine.tokenizer.clone());
    let key = request.endpoint.input_key();
    let mut prompts = Vec::new();
    for prompt in &request.prompts {
        prompts.push(match prompt {
            Prompt::Text(text) => {
                tokenizer
                    .encode_past(text, true, engine.shape.context)
                    .await?
            }
            Prompt::Tokens(ids) => ids.clone(),
        });
    }

    if request.endpoint == Endpoint::Chat {
        prompts.push(
            tokenizer
                .encode_chat_past(&request.fields, engine.shape.context)
                .await?,
        );
    }

    // Text too, since a tokenizer can have more tokens than its model.
    check_ids(
        key,
        prompts.iter().map(Vec::as_slice),
        engine.shape.vocabulary as u32,
    )?;
    let context = engine.shape.context;
    match prompts
        .iter()
        .map(Vec::len)
        .find(|length| !(1..context).contains(length))
    {
        Some(length) => {
            let message = format!(
                "the prompt has at least {length} tokens; the context length of {context} allows 1 to {}",
                context - 1
            );
            Err(ApiError::new(400, "context_length_exceeded", message).with_param(key))
        }
        None => Ok(prompts.into_iter().map(Arc::from).collect()),
    }
}
