//! Builds a `tokenizer.json` from GGUF metadata: byte-level BPE, or SentencePiece.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::template::ChatTemplate;

const UNKNOWN: u64 = 2;
const CONTROL: u64 = 3;
const USER_DEFINED: u64 = 4;

const GPT2_WORDS: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)";

const SPACES: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";

/// GGUF stores only the name of the rule that splits text before merging.
fn split_patterns(name: &str) -> Option<Vec<String>> {
    let with_digits = |digits: &str| {
        format!(
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        )
    };
    let owned = |patterns: &[&str]| patterns.iter().map(|&pattern| pattern.to_owned()).collect();

    // Words are cut where lower case turns to upper.
    let by_case = |ending: &str, digits: &str| {
        let lead = r"[^\r\n\p{L}\p{N}]?";
        let upper = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]";
        let lower = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]";
        format!(
            r"{lead}{upper}*{lower}+{ending}|{lead}{upper}+{lower}*{ending}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}"
        )
    };
    Some(match name {
        "gpt-4o" | "llama4" => vec![by_case("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", r"\p{N}{1,3}")],
        "tekken" | "pixtral" => vec![by_case("", r"\p{N}")],
        "qwen35" => vec![
            with_digits(r"\p{N}")
                .replace(r"?\p{L}+", r"?[\p{L}\p{M}]+")
                .replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}"),
        ],
        "deepseek-v3" => {
            let words =
                r"[[:punct:]][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*";
            owned(&[
                r"\p{N}{1,3}",
                "[\u{4e00}-\u{9fa5}\u{3040}-\u{30ff}]+",
                &format!("{words}|{SPACES}"),
            ])
        }
        "default" => owned(&[
            r"[\p{P}\$\+<=>\^~\|]+",
            GPT2_WORDS,
            r"\p{N}+",
            "[0-9][0-9][0-9]",
        ]),
        "gpt-2" | "mpt" | "olmo" | "phi-2" => owned(&[GPT2_WORDS]),
        "smollm" | "starcoder" | "refact" | "command-r" => owned(&[r"\p{N}", GPT2_WORDS]),
        "llama-bpe" | "llama3" | "llama-v3" | "dbrx" | "smaug-bpe" | "glm4" => {
            vec![with_digits(r"\p{N}{1,3}")]
        }
        "qwen2" | "deepseek-r1-qwen" | "stablelm2" => vec![with_digits(r"\p{N}")],
        _ => return None,
    })
}

struct Metadata<'a>(&'a Value);

impl<'a> Metadata<'a> {
    fn get(&self, key: &str) -> &'a Value {
        &self.0[format!("tokenizer.ggml.{key}")]
    }

    /// The id and text of the `bos`, `eos` or `unknown` token.
    fn special(&self, role: &str) -> Option<(usize, &'a str)> {
        let id = self.get(&format!("{role}_token_id")).as_u64()? as usize;
        Some((id, self.get("tokens")[id].as_str()?))
    }
}

pub(super) fn template(metadata: &Value) -> Option<ChatTemplate> {
    let text = |role| Metadata(metadata).special(role).map(|(_, text)| text);
    let source = metadata["tokenizer.chat_template"].as_str()?.to_owned();
    Some(ChatTemplate::new(
        source,
        &json!({"bos_token": text("bos"), "eos_token": text("eos")}),
    ))
}

pub(super) fn tokenizer_json(metadata: &Value) -> Result<Value, String> {
    let metadata = Metadata(metadata);
    let tokens: Vec<&str> = metadata
        .get("tokens")
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(Value::as_str)
        .collect();
    if tokens.is_empty() {
        return Err("has no tokenizer in it".to_owned());
    }

    let ids: HashMap<&str, usize> = tokens.iter().copied().zip(0..).collect();
    let unsupported = |what: String| {
        format!("has {what}, which cannot be read from a GGUF; give the model's tokenizer.json")
    };
    let (mut tokenizer, adds_bos) = match metadata.get("model").as_str().unwrap_or_default() {
        "gpt2" => {
            let name = metadata.get("pre").as_str().unwrap_or("default");
            let patterns = split_patterns(name)
                .ok_or_else(|| unsupported(format!("the pre-tokenizer `{name}`")))?;
            let adds_bos = ["llama-bpe", "llama3", "llama-v3", "tekken", "pixtral"].contains(&name);
            (
                byte_level(&metadata, patterns, adds_bos || name == "glm4"),
                adds_bos,
            )
        }
        "llama" => (sentencepiece(&metadata, &tokens, &ids, true), true),
        // SentencePiece's spaces and bytes, with merges of its own.
        "gemma4" => {
            let mut tokenizer = sentencepiece(&metadata, &[], &ids, false);
            tokenizer["model"]["merges"] =
                byte_level(&metadata, Vec::new(), false)["model"]["merges"].take();
            (tokenizer, true)
        }
        other => return Err(unsupported(format!("a `{other}` tokenizer"))),
    };

    let kinds = metadata.get("token_type");
    let added = tokens.iter().enumerate().filter_map(|(id, token)| {
        let kind = kinds[id]
            .as_u64()
            .filter(|kind| [UNKNOWN, CONTROL, USER_DEFINED].contains(kind))?;
        Some(json!({
            "id": id, "content": token, "special": kind != USER_DEFINED,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        }))
    });

    tokenizer["added_tokens"] = added.collect();
    tokenizer["model"]["vocab"] = json!(ids);
    tokenizer["post_processor"] = framing(&metadata, adds_bos);
    Ok(tokenizer)
}

fn byte_level(metadata: &Metadata, patterns: Vec<String>, whole_words_first: bool) -> Value {
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
    let splits = patterns.iter().map(|pattern| {
        let pattern = json!({"Regex": pattern});
        json!({"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": false})
    });
    let merges = metadata
        .get("merges")
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(|merge| merge.as_str()?.split_once(' '));

    json!({
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splits.chain([bytes.clone()]).collect::<Vec<_>>()},
        "decoder": bytes,
        "model": {"type": "BPE", "merges": merges.collect::<Vec<_>>(), "ignore_merges": whole_words_first},
    })
}

/// SentencePiece's BPE joins the pair whose result scores best, so the scores order the merges.
fn sentencepiece(
    metadata: &Metadata,
    tokens: &[&str],
    ids: &HashMap<&str, usize>,
    adds_space: bool,
) -> Value {
    let scores = metadata.get("scores");
    let mut merges = Vec::new();
    for (id, token) in tokens.iter().enumerate() {
        let halves = token
            .char_indices()
            .skip(1)
            .map(|(at, _)| token.split_at(at));
        let known =
            halves.filter(|(left, right)| ids.contains_key(left) && ids.contains_key(right));
        merges.extend(known.map(|pair| (scores[id].as_f64().unwrap_or(0.0), pair)));
    }

    merges.sort_by(|a, b| b.0.total_cmp(&a.0));
    let replace = |from: &str, to: &str| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
    let mut normalizers = vec![replace(" ", "▁")];
    let mut decoders = vec![
        replace("▁", " "),
        json!({"type": "ByteFallback"}),
        json!({"type": "Fuse"}),
    ];
    if metadata
        .get("add_space_prefix")
        .as_bool()
        .unwrap_or(adds_space)
    {
        normalizers.push(json!({"type": "Prepend", "prepend": "▁"}));
        decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
    }

    json!({
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {
            "type": "BPE", "byte_fallback": true, "unk_token": metadata.special("unknown").map(|(_, text)| text),
            "merges": merges.into_iter().map(|(_, pair)| pair).collect::<Vec<_>>(),
        },
    })
}

fn framing(metadata: &Metadata, bos_by_default: bool) -> Value {
    let mut sequence = vec![json!({"Sequence": {"id": "A", "type_id": 0}})];
    let mut special_tokens = json!({});
    for (role, by_default) in [("bos", bos_by_default), ("eos", false)] {
        let wanted = metadata
            .get(&format!("add_{role}_token"))
            .as_bool()
            .unwrap_or(by_default);
        if let Some((id, text)) = metadata.special(role).filter(|_| wanted) {
            let position = if role == "bos" { 0 } else { sequence.len() };
            sequence.insert(
                position,
                json!({"SpecialToken": {"id": role, "type_id": 0}}),
            );
            special_tokens[role] = json!({"id": role, "ids": [id], "tokens": [text]});
        }
    }
    json!({"type": "TemplateProcessing", "single": sequence, "pair": sequence, "special_tokens": special_tokens})
}
