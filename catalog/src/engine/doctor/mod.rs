//! Tries each feature on a real engine, bare, and says what the gateway does about the result.

mod checks;
mod extras;
mod findings;

use std::sync::Arc;

use paceline_protocol::{ApiError, PromptForm};
use serde_json::json;

use super::backend::Backend;
use checks::{FeatureChecks, TEXT, TOKENIZER_SAMPLE, text_of};
pub use findings::{Agreement, Diagnosis, Finding, Health};

pub async fn diagnose(backends: &[Arc<Backend>]) -> (Vec<Diagnosis>, Agreement) {
    let mut all = Vec::new();
    // One at a time: they may share a machine.
    for backend in backends {
        let mut diagnosis = Diagnosis {
            backend: backend.name.clone(),
            ..Diagnosis::default()
        };
        diagnosis.error = examine(backend, &mut diagnosis)
            .await
            .err()
            .map(|error| error.message);
        all.push(diagnosis);
    }

    let agreement = Agreement {
        tokenizer: agree(all.iter().filter_map(|diagnosis| diagnosis.sample_tokens)),
        template: agree(all.iter().filter_map(|diagnosis| diagnosis.chat_tokens)),
        greedy_output: agree(
            all.iter()
                .filter_map(|diagnosis| diagnosis.greedy_output.as_ref()),
        ),
    };
    (all, agreement)
}

fn agree<T: PartialEq>(values: impl Iterator<Item = T>) -> Option<bool> {
    let values: Vec<T> = values.collect();
    (values.len() > 1).then(|| values.iter().all(|value| *value == values[0]))
}

async fn examine(backend: &Backend, diagnosis: &mut Diagnosis) -> Result<(), ApiError> {
    let identity = backend.identify().await?;
    let [served] = &identity.served[..] else {
        let names = identity
            .served
            .iter()
            .map(|served| served.name.as_str())
            .collect::<Vec<_>>()
            .join(", ");
        let message = format!(
            "backend `{}` serves {names}: which should be tried? Choose one with --model",
            backend.name
        );
        return Err(ApiError::invalid("model", message));
    };

    let details = served.details().await?;
    diagnosis.engine = Some(served.dialect.engine);
    diagnosis.version = identity.version.clone();
    diagnosis.model = Some(served.name.clone());
    diagnosis.context = details.context;
    diagnosis.vocabulary = details.vocabulary;

    let mut checks = FeatureChecks {
        served,
        findings: Vec::new(),
    };
    if checks.embeds_only().await {
        diagnosis.findings = checks.findings;
        return Ok(());
    }
    if served.dialect.prompts != PromptForm::Chat {
        let sample = checks
            .as_gateway_would(json!({"prompt": TOKENIZER_SAMPLE, "max_tokens": 1}))
            .await?;
        diagnosis.sample_tokens = sample["usage"]["prompt_tokens"]
            .as_u64()
            .or(sample["prompt_eval_count"].as_u64());
        let greedy = checks
            .as_gateway_would(json!({"prompt": TEXT, "max_tokens": 8, "temperature": 0}))
            .await?;
        diagnosis.greedy_output = text_of(&greedy)
            .or(greedy["response"].as_str())
            .map(str::to_owned);
    }

    checks.prompts(diagnosis.sample_tokens).await;
    checks.lengths(details.context).await;
    checks.replies().await;
    diagnosis.chat_tokens = checks.chat_template().await;
    checks.stream().await;
    checks.extras().await;
    diagnosis.findings = checks.findings;
    Ok(())
}
