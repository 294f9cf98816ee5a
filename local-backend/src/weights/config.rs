//! A model's shape, from the settings in transformers' `config.json`. A GGUF's are put in these terms too.

use std::f32::consts::TAU;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::shape::{Activation, Experts, Rope, Shape};

const ARCHITECTURES: [&str; 10] = [
    "llama",
    "mistral",
    "mixtral",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "granite",
    "granitemoe",
    GRANITE_4,
    GEMMA,
];
const GRANITE_4: &str = "granitemoehybrid";
const GEMMA: &str = "gemma3_text";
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

/// A Gemma 3 that takes images has its text model's settings apart, and leaves out those that are the default.
pub(super) fn of_the_text_model(config: &Value) -> Value {
    if config["model_type"] != "gemma3" {
        return config.clone();
    }
    let mut text = json!({
        "vocab_size": 262_208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
        "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256,
        "max_position_embeddings": 131_072, "rms_norm_eps": 1e-6, "sliding_window": 4096,
        "quantization_config": config["quantization_config"],
    });
    if config["text_config"]["rope_parameters"].is_null() {
        text["rope_theta"] = 1e6.into();
    }
    for (key, value) in config["text_config"].as_object().into_iter().flatten() {
        text[key] = value.clone();
    }
    text["model_type"] = GEMMA.into();
    text
}

pub(super) fn shape(config: &Value, stop_tokens: Vec<u32>) -> Result<Shape, String> {
    let architecture = config["model_type"].as_str().unwrap_or("unnamed");
    check_support(config, architecture)?;

    let sizes = Sizes::deserialize(config).map_err(|error| error.to_string())?;
    let heads = sizes.num_attention_heads;
    let plain = Shape::llama([
        sizes.num_hidden_layers,
        sizes.hidden_size,
        whole(config, "shared_intermediate_size")
            .filter(|_| architecture == GRANITE_4)
            .unwrap_or(sizes.intermediate_size),
        heads,
        sizes.num_key_value_heads.unwrap_or(heads),
        sizes.head_dim.unwrap_or(sizes.hidden_size / heads.max(1)),
        sizes.vocab_size,
    ]);

    let mut shape = Shape {
        context: sizes.max_position_embeddings,
        norm_epsilon: sizes.rms_norm_eps,
        stop_tokens,
        ..plain
    };

    let is_gemma = architecture == GEMMA;
    if is_gemma {
        shape.activation = Activation::Gelu;
        shape.scales.embedding = (sizes.hidden_size as f32).sqrt();
    }
    shape.ropes = ropes(&shape, config, is_gemma)?;
    set_scales(&mut shape, config);
    set_attention(&mut shape, config, architecture);
    set_experts(&mut shape, config, architecture, sizes.intermediate_size);
    shape.checked()
}

/// Refuses what the engine would otherwise compute wrongly, in silence.
fn check_support(config: &Value, architecture: &str) -> Result<(), String> {
    if !ARCHITECTURES.contains(&architecture) {
        return Err(format!(
            "the architecture is `{architecture}`; the bundled engine runs {}",
            ARCHITECTURES.join(", ")
        ));
    }

    let mut layers = config["layer_types"].as_array().into_iter().flatten();
    let is_dense_attention = config["layer_types"].is_array()
        && layers.all(|kind| kind == "attention" || kind == "full_attention")
        && config["num_local_experts"] == 0
        && config["position_embedding_type"] == "rope";
    if architecture == GRANITE_4 && !is_dense_attention {
        return Err("of Granite 4, the bundled engine runs only the dense models with RoPE and no Mamba layers".to_owned());
    }

    for (key, value) in config.as_object().into_iter().flatten() {
        let is_unsupported = match key.as_str() {
            "hidden_act" => value.is_string() && value != "silu",
            "hidden_activation" => value.is_string() && value != "gelu_pytorch_tanh",
            "quantization_config" => value.is_object(),
            "use_sliding_window" | "use_bidirectional_attention" => value == true,
            "final_logit_softcapping" => value.as_f64() > Some(0.0),
            _ => false,
        };
        if is_unsupported {
            return Err(format!("the bundled engine does not support this `{key}`"));
        }
    }
    Ok(())
}

/// The one for layers that see the whole context, and for Gemma a second for those with a window.
fn ropes(shape: &Shape, config: &Value, is_gemma: bool) -> Result<Vec<Rope>, String> {
    let settings = match &config["rope_scaling"] {
        Value::Null => &config["rope_parameters"],
        older_name => older_name,
    };
    let global = settings.get("full_attention").unwrap_or(settings);
    let mut ropes = vec![rope(shape, number(config, "rope_theta"), global)?];
    if is_gemma {
        let theta = number(config, "rope_local_base_freq");
        ropes.push(rope(shape, theta, &settings["sliding_attention"])?);
    }
    Ok(ropes)
}

fn set_scales(shape: &mut Shape, config: &Value) {
    let scales = &mut shape.scales;
    if let Some(size) = number(config, "query_pre_attn_scalar") {
        scales.attention = size.sqrt().recip();
    }
    scales.attention = number(config, "attention_multiplier").unwrap_or(scales.attention);
    scales.embedding = number(config, "embedding_multiplier").unwrap_or(scales.embedding);
    scales.residual = number(config, "residual_multiplier").unwrap_or(1.0);
    scales.logits = number(config, "logits_scaling").map_or(1.0, f32::recip);
}

/// Gives each layer its window, its RoPE and its norms.
fn set_attention(shape: &mut Shape, config: &Value, architecture: &str) {
    let is_gemma = architecture == GEMMA;
    let are_all_windowed = matches!(architecture, "mistral" | "mixtral");
    let pattern = whole(config, "sliding_window_pattern").unwrap_or(GEMMA_PATTERN);
    for (place, layer) in shape.layers.iter_mut().enumerate() {
        let is_local = match config["layer_types"][place].as_str() {
            _ if !is_gemma => false,
            Some(kind) => kind == "sliding_attention",
            None => !(place + 1).is_multiple_of(pattern),
        };
        layer.window = whole(config, "sliding_window").filter(|_| is_local || are_all_windowed);
        layer.rope = is_local.into();
        layer.has_post_norms = is_gemma;
    }
}

/// An expert is as wide as a dense layer, `dense_size`, unless the config says otherwise.
fn set_experts(shape: &mut Shape, config: &Value, architecture: &str, dense_size: usize) {
    let count = whole(config, "num_local_experts").or(whole(config, "num_experts"));
    let experts = count.filter(|&count| count > 0).map(|count| Experts {
        count,
        used: whole(config, "num_experts_per_tok").unwrap_or(0),
        intermediate: whole(config, "moe_intermediate_size").unwrap_or(dense_size),
        renormalizes: architecture != "qwen3_moe" || config["norm_topk_prob"] == true,
    });

    let step = whole(config, "decoder_sparse_step").unwrap_or(1);
    let dense_layers = config["mlp_only_layers"].as_array();
    for (place, layer) in shape.layers.iter_mut().enumerate() {
        let is_listed_dense = dense_layers.is_some_and(|dense| dense.contains(&place.into()));
        let is_sparse = !is_listed_dense && (place + 1).is_multiple_of(step);
        layer.experts = experts.filter(|_| is_sparse);
    }
}

fn whole(settings: &Value, key: &str) -> Option<usize> {
    settings[key].as_u64().map(|value| value as usize)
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
