//! A model's shape, from the settings in transformers' `config.json`. A GGUF's are put in these terms too.

use std::f32::consts::TAU;

use serde::Deserialize;
use serde_json::Value;

use crate::shape::{Activation, Experts, Rope, Shape};

const ARCHITECTURES: [&str; 9] = [
    "llama",
    "mistral",
    "mixtral",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "granite",
    "granitemoe",
    "gemma3_text",
];
/// Every sixth layer of Gemma 3 sees the whole context.
const GEMMA_PATTERN: usize = 6;

#[derive(Deserialize)]
struct Sizes {
    num_hidden_layers: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    vocab_size: usize,
    max_position_embeddings: usize,
    rms_norm_eps: f32,
}

pub(super) fn shape(config: &Value, stop_tokens: Vec<u32>) -> Result<Shape, String> {
    let architecture = config["model_type"].as_str().unwrap_or("unnamed");
    if !ARCHITECTURES.contains(&architecture) {
        return Err(format!(
            "the architecture is `{architecture}`; the bundled engine runs {}",
            ARCHITECTURES.join(", ")
        ));
    }
    for (key, is_asked) in [
        (
            "hidden_act",
            config["hidden_act"]
                .as_str()
                .is_some_and(|name| name != "silu"),
        ),
        (
            "hidden_activation",
            config["hidden_activation"]
                .as_str()
                .is_some_and(|name| name != "gelu_pytorch_tanh"),
        ),
        (
            "quantization_config",
            config["quantization_config"].is_object(),
        ),
        ("use_sliding_window", config["use_sliding_window"] == true),
        (
            "use_bidirectional_attention",
            config["use_bidirectional_attention"] == true,
        ),
        (
            "final_logit_softcapping",
            config["final_logit_softcapping"].as_f64() > Some(0.0),
        ),
    ] {
        if is_asked {
            return Err(format!("the bundled engine does not support this `{key}`"));
        }
    }
    let sizes = Sizes::deserialize(config).map_err(|error| error.to_string())?;
    let hidden = sizes.hidden_size;
    let heads = sizes.num_attention_heads;
    let kv_heads = sizes.num_key_value_heads.unwrap_or(heads);
    let head_dim = sizes.head_dim.unwrap_or(hidden / heads.max(1));
    let plain = Shape::llama([
        sizes.num_hidden_layers,
        hidden,
        sizes.intermediate_size,
        heads,
        kv_heads,
        head_dim,
        sizes.vocab_size,
    ]);
    let mut shape = Shape {
        context: sizes.max_position_embeddings,
        norm_epsilon: sizes.rms_norm_eps,
        stop_tokens,
        ..plain
    };
    let whole = |key: &str| config[key].as_u64().map(|number| number as usize);
    let is_gemma = architecture == "gemma3_text";

    let settings = if config["rope_scaling"].is_null() {
        &config["rope_parameters"]
    } else {
        &config["rope_scaling"]
    };
    shape.ropes = vec![rope(
        &shape,
        number(config, "rope_theta"),
        settings.get("full_attention").unwrap_or(settings),
    )?];
    if is_gemma {
        shape.ropes.push(rope(
            &shape,
            number(config, "rope_local_base_freq"),
            &settings["sliding_attention"],
        )?);
        shape.activation = Activation::Gelu;
        shape.scales.embedding = (hidden as f32).sqrt();
    }
    let scales = &mut shape.scales;
    scales.attention = number(config, "query_pre_attn_scalar")
        .map_or(scales.attention, |size| size.sqrt().recip());
    scales.attention = number(config, "attention_multiplier").unwrap_or(scales.attention);
    scales.embedding = number(config, "embedding_multiplier").unwrap_or(scales.embedding);
    scales.residual = number(config, "residual_multiplier").unwrap_or(1.0);
    scales.logits = number(config, "logits_scaling").map_or(1.0, f32::recip);

    let experts = whole("num_local_experts")
        .or(whole("num_experts"))
        .filter(|&count| count > 0)
        .map(|count| Experts {
            count,
            used: whole("num_experts_per_tok").unwrap_or(0),
            intermediate: whole("moe_intermediate_size").unwrap_or(sizes.intermediate_size),
            renormalizes: architecture != "qwen3_moe" || config["norm_topk_prob"] == true,
        });
    for (place, layer) in shape.layers.iter_mut().enumerate() {
        let by_pattern =
            !(place + 1).is_multiple_of(whole("sliding_window_pattern").unwrap_or(GEMMA_PATTERN));
        let is_local = is_gemma
            && config["layer_types"][place]
                .as_str()
                .map_or(by_pattern, |kind| kind == "sliding_attention");
        let is_listed_dense = config["mlp_only_layers"]
            .as_array()
            .is_some_and(|dense| dense.contains(&place.into()));
        layer.window = whole("sliding_window")
            .filter(|_| is_local || matches!(architecture, "mistral" | "mixtral"));
        layer.rope = is_local.into();
        layer.has_post_norms = is_gemma;
        layer.experts = experts.filter(|_| {
            !is_listed_dense
                && (place + 1).is_multiple_of(whole("decoder_sparse_step").unwrap_or(1))
        });
    }
    shape.checked()
}

fn number(settings: &Value, key: &str) -> Option<f32> {
    settings[key].as_f64().map(|value| value as f32)
}

fn rope(shape: &Shape, theta: Option<f32>, settings: &Value) -> Result<Rope, String> {
    let theta = theta.or(number(settings, "rope_theta")).unwrap_or(10_000.0);
    if theta <= 1.0 {
        return Err(format!("`rope_theta` is {theta}, which cannot be right"));
    }
    let setting = |key: &str| number(settings, key).ok_or(format!("RoPE scaling lacks `{key}`"));
    let mut rope = Rope::unscaled(theta, shape.head_dim);
    // For each pair, the share of its frequency that is kept. The rest is slowed by the factor.
    let kept: Vec<f32> = match settings["rope_type"]
        .as_str()
        .or(settings["type"].as_str())
        .unwrap_or("default")
    {
        // Dynamic scaling begins only beyond the context length.
        "default" | "dynamic" | "none" => return Ok(rope),
        "linear" => vec![0.0; rope.frequencies.len()],
        "llama3" => {
            let original = setting("original_max_position_embeddings")?;
            let low = setting("low_freq_factor")?;
            let high = setting("high_freq_factor")?;
            rope.frequencies
                .iter()
                .map(|frequency| (original * frequency / TAU - low) / (high - low))
                .collect()
        }
        "yarn" => {
            let original =
                setting("original_max_position_embeddings").unwrap_or(shape.context as f32);
            let factor = setting("factor")?;
            let lengthening = |strength: f32| 0.1 * strength * factor.max(1.0).ln() + 1.0;
            let strengths = number(settings, "mscale")
                .zip(number(settings, "mscale_all_dim"))
                .filter(|&(own, all)| own != 0.0 && all != 0.0);
            let by_default = strengths.map_or(lengthening(1.0), |(own, all)| {
                lengthening(own) / lengthening(all)
            });
            rope.magnitude = setting("attention_factor").unwrap_or(by_default);
            // The pair that makes this many turns within the original context.
            let pair = |turns: f32| {
                shape.head_dim as f32 * (original / (turns * TAU)).ln() / (2.0 * theta.ln())
            };
            let first = pair(setting("beta_fast").unwrap_or(32.0));
            let last = pair(setting("beta_slow").unwrap_or(1.0));
            let (first, last) = if settings["truncate"] == false {
                (first, last)
            } else {
                (first.floor(), last.ceil())
            };
            let first = first.max(0.0);
            let last = last.min(shape.head_dim as f32 - 1.0);
            (0..rope.frequencies.len())
                .map(|pair| 1.0 - (pair as f32 - first) / (last - first).max(1e-3))
                .collect()
        }
        other => {
            return Err(format!(
                "the bundled engine does not support `{other}` RoPE scaling"
            ));
        }
    };
    let factor = setting("factor")?;
    for (frequency, kept) in rope.frequencies.iter_mut().zip(kept) {
        *frequency *= kept.clamp(0.0, 1.0) + (1.0 - kept.clamp(0.0, 1.0)) / factor;
    }
    Ok(rope)
}
