//! The bundled engine over HTTP, on a tiny random model that each test writes.

use serde_json::{Value, json};

use crate::harness::*;

const VOCABULARY: usize = 18_001;

/// A token takes 1 KiB of KV cache.
fn write_model(place: &Place) -> &Place {
    let config = json!({
        "model_type": "llama", "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2,
        "num_attention_heads": 2, "vocab_size": VOCABULARY, "max_position_embeddings": 4096, "rms_norm_eps": 1e-5,
        "eos_token_id": 7,
    });
    let mut tensors = vec![("model.norm".to_owned(), vec![64])];
    tensors.extend(
        ["model.embed_tokens", "lm_head"].map(|name| (name.to_owned(), vec![VOCABULARY, 64])),
    );
    for layer in ["model.layers.0", "model.layers.1"] {
        let matrices = [
            "self_attn.q",
            "self_attn.k",
            "self_attn.v",
            "self_attn.o",
            "mlp.gate",
            "mlp.up",
            "mlp.down",
        ];
        tensors.extend(matrices.map(|name| (format!("{layer}.{name}_proj"), vec![64, 64])));
        tensors.extend(
            ["input", "post_attention"].map(|name| (format!("{layer}.{name}_layernorm"), vec![64])),
        );
    }

    let mut header = json!({});
    let mut data = Vec::new();
    let mut state = 1u32;
    for (name, shape) in tensors {
        let start = data.len();
        for _ in 0..shape.iter().product() {
            state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            let noise = (state >> 8) as f32 / (1 << 24) as f32 - 0.5;
            data.extend((noise + f32::from(shape.len() == 1)).to_le_bytes());
        }
        header[name + ".weight"] =
            json!({"dtype": "F32", "shape": shape, "data_offsets": [start, data.len()]});
    }

    let header = header.to_string().into_bytes();
    (place
        .write_sim_tokenizer()
        .write("words/config.json", config.to_string()))
    .write(
        "words/model.safetensors",
        [&(header.len() as u64).to_le_bytes()[..], &header, &data].concat(),
    )
}

fn engine(options: &str) -> Server {
    let place = Place::new();
    write_model(&place);
    Server::start(
        place,
        &format!("local --weights words --listen 127.0.0.1:0 {options}"),
    )
}

fn greedy(prompt: impl Into<Value>, max_tokens: u32) -> Value {
    json!({"prompt": prompt.into(), "max_tokens": max_tokens, "temperature": 0, "ignore_eos": true, "logprobs": 1})
}

fn prompt(first: u32, length: u32) -> Vec<u32> {
    (first..first + length).collect()
}

fn with(mut body: Value, more: Value) -> Value {
    body.as_object_mut()
        .unwrap()
        .extend(more.as_object().unwrap().clone());
    body
}

#[tokio::test]
async fn output_is_the_same_alone_in_a_batch_from_the_cache_and_after_preemption() {
    let engine = engine("--kv-cache-mib 1");
    let ask = async |body| {
        let mut reply = engine.post(COMPLETIONS, body).await.json();
        let last = items(&reply["choices"]).len() - 1;
        (
            reply["choices"][last]["logprobs"].take(),
            reply["usage"]["prompt_tokens_details"]["cached_tokens"].take(),
        )
    };

    let (alone, cached) = ask(greedy(prompt(100, 220), 100)).await;
    assert_eq!((items(&alone["tokens"]).len(), cached), (100, json!(0)));
    assert_eq!(
        ask(greedy(prompt(100, 220), 100)).await,
        (alone.clone(), json!(208))
    );

    let salted = |body, salt| with(body, json!({"cache_salt": salt}));
    assert_eq!(
        ask(salted(
            greedy(vec![prompt(900, 33), prompt(100, 220)], 100),
            "a"
        ))
        .await,
        (alone.clone(), json!(0))
    );
    assert_eq!(
        engine.metric("paceline_local_preemptions_total", &[]).await,
        0.0
    );

    // Four prompts fit the 1,024 tokens of cache, and their outputs do not.
    let crowd: Vec<_> = [3000, 2000, 1000, 100]
        .map(|first| prompt(first, 220))
        .into_iter()
        .collect();
    assert_eq!(ask(salted(greedy(crowd, 100), "b")).await.0, alone);
    assert!(engine.metric("paceline_local_preemptions_total", &[]).await > 0.0);

    engine
        .post(COMPLETIONS, greedy(prompt(1, 1024), 1))
        .await
        .assert_error(400, &["context length of 1024"]);
}

#[tokio::test]
async fn echo_scores_a_prompt_as_generating_it_did_and_the_cache_can_be_off() {
    let engine = engine("--no-prefix-cache");
    let generated = engine
        .post(COMPLETIONS, greedy("the cat", 300))
        .await
        .json()["choices"][0]
        .take();
    let text = format!("the cat{}", generated["text"].as_str().unwrap());
    let scored = engine
        .post(COMPLETIONS, with(greedy(&*text, 0), json!({"echo": true})))
        .await
        .json();
    let logprobs = items(&scored["choices"][0]["logprobs"]["token_logprobs"]);
    assert_eq!(logprobs[0], Value::Null);
    assert_eq!(
        &logprobs[2..],
        items(&generated["logprobs"]["token_logprobs"])
    );
    assert_eq!(scored["choices"][0]["text"], json!(text));
    assert_eq!(scored["usage"]["completion_tokens"], 0);
    let again = engine.post(COMPLETIONS, greedy(text, 1)).await.json();
    assert_eq!(again["usage"]["prompt_tokens_details"]["cached_tokens"], 0);
}

#[tokio::test]
async fn requests_stop_and_sample_as_asked_or_are_refused_by_name() {
    let engine = engine("--dtype Q8_0");
    let ask = async |more| {
        engine
            .post(COMPLETIONS, with(json!({"prompt": "the cat"}), more))
            .await
    };
    for (more, tokens) in [
        (json!({}), 1),
        (json!({"min_tokens": 4}), 5),
        (json!({"ignore_eos": true}), 16),
    ] {
        assert_eq!(
            ask(with(more, json!({"logit_bias": {"7": 100}})))
                .await
                .json()["usage"]["completion_tokens"],
            tokens
        );
    }

    let seeded = async || {
        column(
            items(&ask(json!({"seed": 5, "n": 2})).await.json()["choices"]),
            "text",
        )
    };
    let texts = seeded().await;
    assert!(texts == seeded().await);
    assert!(texts[0] != texts[1]);

    for (more, word) in [
        (json!({"tools": [{}]}), "`tools`"),
        (
            json!({"logit_bias": {"99999": 1}}),
            "outside the vocabulary",
        ),
        (json!({"repetition_penalty": 0}), "`repetition_penalty`"),
        (json!({"max_tokens": 0}), "`max_tokens`"),
    ] {
        ask(more).await.assert_error(400, &[word]);
    }

    let picture = json!([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]);
    engine
        .post(CHAT, json!({"messages": picture}))
        .await
        .assert_error(400, &["image"]);
}

#[tokio::test]
async fn a_full_queue_refuses_and_leaving_frees_it_with_the_blocks() {
    let engine = engine("--max-sequences 2");
    let body = with(greedy("the cat", 4000), json!({"stream": true, "n": 4096}));
    let open = async || engine.request(COMPLETIONS, &body).send().await.unwrap();
    let streams = [open().await, open().await];
    engine
        .until_metric("paceline_local_sequences_running", &[], 2.0)
        .await;
    Reply::read(open().await)
        .await
        .assert_error(429, &["queue"]);
    drop(streams);
    for gauge in [
        "sequences_running",
        "sequences_waiting",
        "kv_cache_usage_ratio",
    ] {
        engine
            .until_metric(&format!("paceline_local_{gauge}"), &[], 0.0)
            .await;
    }
    assert_eq!(open().await.status(), 200);
}

#[test]
fn the_bench_is_exact_on_it_and_reads_its_metrics() {
    let engine = engine("");
    let place = Place::new();
    let summary = place.bench(
        "out",
        &format!("--backend a={} --rounds 1 --requests 2", engine.url),
    );
    assert_eq!(summary["results"][0]["exact"], 2);
    assert_eq!(summary["results"][0]["engine"]["cache_hit_tokens"], 0.0);
}

#[test]
fn a_model_that_cannot_be_run_is_refused_with_the_cause() {
    let place = Place::new();
    let refusal = |options: &str| {
        place.run(
            &format!("local --listen 127.0.0.1:0 --weights {options}"),
            2,
        )
    };
    let config = write_model(&place).read("words/config.json");
    assert!(refusal("words --kv-cache-mib 99999999").contains("too little memory"));

    for (from, to, cause) in [
        ("llama", "gpt2", "the architecture is `gpt2`"),
        (
            "layers\":2",
            "layers\":3",
            "`model.layers.2.self_attn.q_proj.weight` is missing",
        ),
        (
            "intermediate_size\":64",
            "intermediate_size\":96",
            "is [64, 64], and the model's settings make it [96, 64]",
        ),
        ("heads\":2", "heads\":0", "cannot be right"),
        (
            "\"eos",
            "\"rope_scaling\":{\"type\":\"longrope\"},\"eos",
            "`longrope` RoPE scaling",
        ),
    ] {
        place.write("words/config.json", config.replace(from, to));
        assert!(refusal("words").contains(cause), "{}", refusal("words"));
    }

    let weights = std::fs::read(place.path("words/model.safetensors")).unwrap();
    place
        .write("words/config.json", config)
        .write("words/model.safetensors", &weights[..9000]);
    assert!(refusal("words").contains("model.safetensors: is a damaged safetensors file"));

    place.write(
        "cut.gguf",
        b"GGUF\x03\0\0\0\xff\xff\xff\xff\xff\xff\xff\x0f",
    );
    assert!(refusal("cut.gguf").contains("damaged"));
}

#[tokio::test]
async fn sigterm_lets_a_stream_finish() {
    let mut engine = engine("");
    let body = with(
        greedy(prompt(100, 4), 200),
        json!({"stream": true, "logprobs": null}),
    );
    let stream = engine
        .request("/v1/completions", &body)
        .send()
        .await
        .unwrap();
    engine.process.signal(rustix::process::Signal::TERM);
    let reply = Reply::read(stream).await;
    assert_eq!(
        reply.chunks().last().unwrap()["choices"][0]["finish_reason"],
        "length"
    );
    assert_eq!(engine.process.exit_code().await, Some(0));
}

#[tokio::test]
async fn a_prompt_far_past_the_context_is_refused_without_tokenizing_it_all() {
    let reply = engine("")
        .post("/v1/completions", json!({"prompt": "ba ".repeat(8 << 20)}))
        .await;
    reply.assert_error(400, &["at least", "4096"]);
    let counted: u32 = reply
        .text
        .split(' ')
        .find_map(|word| word.parse().ok())
        .unwrap();
    assert!(counted < 1 << 20, "{counted}");
}
