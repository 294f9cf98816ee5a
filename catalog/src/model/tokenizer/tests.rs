//! Both families of tokenizer, built from small GGUF vocabularies.

use std::sync::Arc;

use paceline_protocol::Object;
use serde_json::{Value, json};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

use super::{LocalTokenizer, Tokenizer};

const TEMPLATE: &str = "{{ bos_token }}{% for m in messages %}{{ m.role.upper() }}: {{ m.content }}{{ eos_token }}{% endfor %}\
                        {% if add_generation_prompt %}BOT:{% endif %}";

fn metadata(model: &str, ordinary: Vec<String>, merges: &[&str]) -> Value {
    let tokens = [
        vec!["<unk>".to_owned(), "<s>".to_owned(), "</s>".to_owned()],
        ordinary,
    ]
    .concat();
    json!({
        "tokenizer.chat_template": TEMPLATE,
        "tokenizer.ggml.model": model,
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.token_type": (0..tokens.len()).map(|id| if id < 3 { 3 } else { 1 }).collect::<Vec<_>>(),
        "tokenizer.ggml.scores": (0..tokens.len()).map(|id| -(id as f64)).collect::<Vec<_>>(),
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.merges": merges,
        "tokenizer.ggml.unknown_token_id": 0,
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.ggml.add_bos_token": true,
    })
}

fn byte_level_metadata() -> Value {
    let mut tokens: Vec<String> = ByteLevel::alphabet()
        .into_iter()
        .map(String::from)
        .collect();
    tokens.sort();
    tokens.extend(["Ġt", "he", "Ġthe"].map(String::from));
    metadata("gpt2", tokens, &["Ġ t", "h e", "Ġt he"])
}

fn both() -> [Tokenizer; 2] {
    let pieces = ["he", "▁t", "▁the", "▁", "t", "h", "e", "a"].map(String::from);
    let pieces = pieces
        .into_iter()
        .chain((0..=255).map(|byte| format!("<0x{byte:02X}>")))
        .collect();
    [byte_level_metadata(), metadata("llama", pieces, &[])].map(|metadata| {
        Tokenizer::Local(Arc::new(
            LocalTokenizer::from_gguf_metadata(&metadata).unwrap(),
        ))
    })
}

#[tokio::test]
async fn a_leading_bos_is_left_for_the_engine_to_add() {
    for tokenizer in both() {
        let ids = tokenizer.encode("the the", true).await.unwrap();
        assert_eq!(ids[0], 1);
        assert_eq!(
            tokenizer.to_text_prompt(&ids).await.unwrap(),
            ("the the".to_owned(), ids)
        );
    }
}

#[tokio::test]
async fn ids_without_a_bos_are_seen_to_gain_one() {
    for tokenizer in both() {
        let ids = tokenizer.encode("the the", false).await.unwrap();
        let (_, again) = tokenizer.to_text_prompt(&ids).await.unwrap();
        assert_eq!(again, [&[1], &ids[..]].concat());
    }
}

#[tokio::test]
async fn special_tokens_inside_a_prompt_are_kept() {
    for tokenizer in both() {
        let ids = tokenizer.encode("the</s>", true).await.unwrap();
        assert_eq!(ids.last(), Some(&2));
        assert_eq!(
            tokenizer.to_text_prompt(&ids).await.unwrap(),
            ("the</s>".to_owned(), ids)
        );
    }
}

#[tokio::test]
async fn half_a_character_at_either_end_is_dropped() {
    for tokenizer in both() {
        let ids = tokenizer.encode("€ the €", false).await.unwrap();
        let cut = &ids[2..ids.len() - 1];
        let (text, again) = tokenizer.to_text_prompt(cut).await.unwrap();
        assert_eq!(text, " the ");
        assert_ne!(again, cut);
    }
}

#[tokio::test]
async fn long_text_encodes_as_its_words_do() {
    for tokenizer in both() {
        let pair = tokenizer.encode("the the", false).await.unwrap();
        let ids = tokenizer
            .encode(&["the"; 30_000].join(" "), false)
            .await
            .unwrap();
        assert_eq!(ids.len(), pair.len() - 2 + 30_000);
        assert!(ids[pair.len()..].iter().all(|id| Some(id) == pair.last()));
    }
}

#[tokio::test]
async fn chat_gets_the_templates_bos_and_no_other() {
    let [tokenizer, _] = both();
    let chat =
        r#"{"messages": [{"role": "user", "content": [{"type": "text", "text": "{{ 7*7 }}"}]}]}"#;
    let ids = tokenizer
        .encode_chat(&Object::parse(chat).unwrap())
        .await
        .unwrap();
    assert_eq!(
        tokenizer.decode(&ids).await.unwrap(),
        "<s>USER: {{ 7*7 }}</s>BOT:"
    );

    let image = r#"{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}"#;
    let error = tokenizer
        .encode_chat(&Object::parse(image).unwrap())
        .await
        .unwrap_err();
    assert!(error.status == 400, "{error}");
    assert!(error.message.contains("image"), "{error}");
}

#[test]
fn an_unknown_pre_tokenizer_is_refused_rather_than_guessed() {
    let mut metadata = byte_level_metadata();
    metadata["tokenizer.ggml.pre"] = "novel".into();
    assert!(
        LocalTokenizer::from_gguf_metadata(&metadata)
            .unwrap_err()
            .contains("`novel`")
    );
}

#[tokio::test]
async fn a_damaged_gguf_is_named() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let header = [
        &b"GGUF"[..],
        &3u32.to_le_bytes(),
        &[0; 8],
        &1u64.to_le_bytes(),
        &u64::MAX.to_le_bytes(),
    ];
    std::fs::write(&file, header.concat()).unwrap();
    let error = LocalTokenizer::load(file.path().to_str().unwrap())
        .await
        .unwrap_err();
    assert!(error.to_string().contains("damaged GGUF"), "{error}");
}
