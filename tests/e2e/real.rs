//! Real engines and a real model. `scripts/engines.sh` starts them and says where they are.

use paceline_catalog::LocalTokenizer;
use serde_json::{Value, json};

use crate::conformance::Subject;
use crate::harness::*;

const CAPITAL: [u32; 5] = [504, 3575, 282, 4649, 314];

fn variable(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| {
        panic!("{name} is not set: run this through scripts/ci/check-engines.sh")
    })
}

/// The names of the engines, the bundled one last, and a config with them all.
fn engines(model_settings: &str) -> (Vec<String>, String) {
    let urls = variable("ENGINE_URLS");
    let pairs: Vec<(&str, &str)> = urls
        .split(' ')
        .filter_map(|pair| pair.split_once('='))
        .collect();
    let backends: String = pairs
        .iter()
        .map(|(name, url)| format!("[backends.{name}]\nurl = '{url}'\n"))
        .collect();
    let local = format!(
        "[backends.local]\nengine = 'local'\nmodel = 'smol'\nweights = '{}'",
        variable("ENGINE_MODEL")
    );
    (
        pairs
            .iter()
            .map(|(name, _)| *name)
            .chain(["local"])
            .map(str::to_owned)
            .collect(),
        format!("[models.smol]\n{model_settings}\n{backends}{local}"),
    )
}

fn with_tokenizer() -> String {
    format!("tokenizer = '{}'\n", variable("ENGINE_MODEL"))
}

#[tokio::test]
#[ignore = "needs real engines"]
async fn every_engine_conforms_with_only_its_own_tokenizer() {
    let (names, config) = engines("");
    let gateway = gateway(&config);
    for name in &names {
        let reply = gateway
            .pinned(
                name,
                COMPLETIONS,
                json!({"prompt": CAPITAL, "temperature": 0, "max_tokens": 3}),
            )
            .await
            .json();
        assert_eq!(reply["choices"][0]["text"], " Paris. Paris", "{name}");
        assert_eq!(reply["usage"]["prompt_tokens"], 5, "{name}");

        Subject {
            gateway: &gateway,
            name,
            text: "The capital of France is",
        }
        .conforms()
        .await;
    }
}

#[tokio::test]
#[ignore = "needs real engines"]
async fn with_the_gateways_template_hi_is_31_tokens_everywhere() {
    let (names, config) = engines(&(with_tokenizer() + "template = 'gateway'"));
    let gateway = gateway(&config);
    for name in &names {
        let reply = gateway
            .pinned(
                name,
                CHAT,
                json!({"messages": user("Hi"), "temperature": 0, "max_tokens": 3}),
            )
            .await
            .json();
        assert_eq!(
            reply["choices"][0]["message"]["content"], "Hello! How",
            "{name}"
        );
        assert_eq!(reply["usage"]["prompt_tokens"], 31, "{name}");
    }
}

#[test]
#[ignore = "needs real engines"]
fn the_bench_is_exact_on_every_engine_but_ollama_and_says_why_not_there() {
    let place = Place::new();
    let (names, config) = engines(&with_tokenizer());
    place.write("c.toml", config);
    let summary = place.bench(
        "out",
        "-c c.toml --prompt-tokens 128 --output-tokens 32 --rounds 2 --requests 4 --concurrency 2 --warmup 1",
    );
    assert_eq!(column(items(&summary["results"]), "backend"), json!(names));

    for record in place.lines("out/requests.jsonl") {
        assert_eq!(record["prompt_tokens"], 128, "{record}");
    }
    for result in items(&summary["results"])
        .iter()
        .filter(|result| result["backend"] != "ollama")
    {
        assert_eq!(result["requests"], 8, "{result}");
        assert_eq!(result["exact"], 8, "{result}");
    }

    if names.iter().any(|name| name == "ollama") {
        // A row for each round: Ollama would have a repeated one in its cache.
        let rows = ["hi", "no"].map(|word| {
            format!("<|im_start|>user Say only: {word}<|im_end|> <|im_start|>assistant\n")
        });
        place.write("short.txt", rows.concat()).write(
            "p.toml",
            "backends = ['local', 'ollama']\nrounds = 2\nload.requests = 1",
        );
        let summary = place.bench(
            "short",
            "p.toml -c c.toml --file short.txt --output-tokens 200 --warmup 0 --positions 0",
        );
        let warning = items(&summary["warnings"])
            .iter()
            .find(|warning| warning["kind"] == "output-length")
            .unwrap();
        assert!(warning["backend"] == "ollama");
        assert!(
            warning["message"]
                .as_str()
                .unwrap()
                .contains("ignores `ignore_eos`")
        );

        assert_eq!(comparison(&summary, "e2e_p50")["verdict"], "not-comparable");
        assert_ne!(
            comparison(&summary, "ttft_p50")["verdict"],
            "not-comparable"
        );
    }
}

#[tokio::test]
#[ignore = "needs real engines"]
async fn a_ggufs_tokenizer_matches_llama_cpps() {
    let tokenizer = LocalTokenizer::load(&variable("ENGINE_GGUF"))
        .await
        .unwrap();
    let text = std::fs::read_to_string(repository().join("README.md")).unwrap()
        + "<|im_start|>naïve 日本語 😀  12345\n\n\t x";
    let theirs = gateway(&engines("").1)
        .pinned("llama", "/tokenize", json!({"prompt": text}))
        .await
        .json()["tokens"]
        .take();
    let ids = tokenizer.encode(&text, true).unwrap();
    assert_eq!(Value::from(ids.clone()), theirs);
    assert_eq!(tokenizer.decode(&ids).unwrap(), text);
}

#[tokio::test]
#[ignore = "downloads tokenizers"]
async fn synthetic_text_is_token_exact_with_byte_level_and_sentencepiece_tokenizers() {
    let engine = sim("--dialect ollama");
    let place = Place::new();
    for (out, source) in [
        ("bpe", "openai-community/gpt2"),
        ("sentencepiece", "FacebookAI/xlm-roberta-base"),
    ] {
        place.bench(out, &format!("--prompt-tokens 512 --output-tokens 1 --rounds 1 --requests 200 --tokenizer {source} --backend a={}", engine.url));
        let sent = engine.last_body().await["prompt"].take();
        assert_eq!(
            LocalTokenizer::load(source)
                .await
                .unwrap()
                .encode(sent.as_str().unwrap(), true)
                .unwrap()
                .len(),
            512
        );
    }
}

#[test]
#[ignore = "needs real engines"]
fn three_ggufs_are_graded_same_close_and_far() {
    let place = Place::new();
    let home = variable("ENGINES_HOME");
    let address = unused_address();
    let backend = |kind: &str| {
        let server = format!(
            "{home}/llama/bin/llama-server -m {home}/smol-{kind}.gguf -t 2 --port {}",
            &address[10..]
        );
        format!("[backends.{kind}]\nurl = '{address}'\nmodel = 'smol'\ncommand = 'exec {server}'\n")
    };

    let bundled = format!(
        "[backends.bundled]\nengine = 'local'\nweights = '{}'",
        variable("ENGINE_GGUF")
    );
    place.write(
        "c.toml",
        ["f16", "q8_0", "q4_k_m", "q2_k"].map(backend).concat() + &bundled,
    );
    let printed = place.run("verify -c c.toml --quick --positions 256 --out out", 0);
    let grades = column(items(&place.json("out/summary.json")["fidelity"]), "grade");
    assert_eq!(grades, json!(["same", "close", "far", "same"]), "{printed}");
}

#[test]
#[ignore = "needs real engines"]
fn a_gguf_with_the_wrong_chat_template_is_far_and_fails_a_limit() {
    let place = Place::new();
    let address = unused_address();
    let port = address.rsplit(':').next().unwrap();
    let server = format!(
        "{}/llama/bin/llama-server -m {} -t 2 --port {port}",
        variable("ENGINES_HOME"),
        variable("ENGINE_GGUF")
    );
    let backend = |(name, flags)| {
        format!("[backends.{name}]\nurl = '{address}'\ncommand = 'exec {server} {flags}'\n")
    };
    place.write(
        "c.toml",
        [
            ("right", ""),
            ("wrong", "--chat-template llama2 --no-jinja"),
        ]
        .map(backend)
        .concat(),
    );

    let printed = unwrapped(&place.run("verify -c c.toml --quick --positions 32 --max-kl 0.01", 1));
    assert!(
        printed.contains("wrong's answers are far from right's in chat"),
        "{printed}"
    );
}
