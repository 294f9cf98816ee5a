//! Completions as Ollama's `/api/generate` takes them: the only way to give it a prompt as written.

use serde_json::Value;

use crate::json::Object;

/// OpenAI's names and Ollama's for the settings that move into `options`.
const OPTIONS: [(&str, &str); 12] = [
    ("max_tokens", "num_predict"),
    ("temperature", "temperature"),
    ("top_p", "top_p"),
    ("top_k", "top_k"),
    ("min_p", "min_p"),
    ("typical_p", "typical_p"),
    ("seed", "seed"),
    ("stop", "stop"),
    ("frequency_penalty", "frequency_penalty"),
    ("presence_penalty", "presence_penalty"),
    ("repetition_penalty", "repeat_penalty"),
    ("repeat_penalty", "repeat_penalty"),
];

pub(super) fn rewrite(body: &mut Object) {
    let own_options = body.take("options").unwrap_or_default();
    let mut options = Object::parse(&own_options).unwrap_or_default();
    for (ours, theirs) in OPTIONS {
        match body.take(ours) {
            Some(stop) if ours == "stop" && stop.starts_with('"') => {
                options.set_raw(theirs, format!("[{stop}]"));
            }
            Some(value) => options.set_raw(theirs, value),
            None => {}
        }
    }

    // OpenAI's defaults. Ollama's own repeat penalty would change even a greedy output.
    for key in ["temperature", "top_p", "repeat_penalty"] {
        if options.raw(key).is_none() {
            options.set(key, 1);
        }
    }
    body.set_raw("options", options.to_json());
    match body.get::<Value>("response_format") {
        Some(format) if format["type"] == "json_object" => body.set("format", "json"),
        Some(format) if format["type"] == "json_schema" => {
            body.set("format", &format["json_schema"]["schema"]);
        }
        _ => {}
    }

    // Or it takes what looks like thinking out of the text, even of a raw prompt.
    body.set("think", false);
    body.set("raw", true);
    body.set("truncate", false);
}
