//! A model's tensors: what each file format calls them, and how large they must be.

use crate::shape::Shape;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Role {
    Embedding,
    FinalNorm,
    Head,
    AttentionNorm,
    Query,
    Key,
    Value,
    QueryNorm,
    KeyNorm,
    AttentionOut,
    PostAttentionNorm,
    MlpNorm,
    PostMlpNorm,
    Router,
    Gate,
    Up,
    Down,
}

#[derive(Clone, Copy, Debug, Hash)]
pub(crate) struct Name {
    pub(super) role: Role,
    pub(super) layer: usize,
    pub(super) is_bias: bool,
    pub(super) expert: Option<usize>,
}

impl Role {
    /// `layer` means nothing to the parts outside the layers.
    pub(crate) fn of(self, layer: usize) -> Name {
        Name {
            role: self,
            layer,
            is_bias: false,
            expert: None,
        }
    }

    /// In safetensors, and in GGUF.
    fn stems(self) -> [&'static str; 2] {
        match self {
            Self::Embedding => ["model.embed_tokens", "token_embd"],
            Self::FinalNorm => ["model.norm", "output_norm"],
            Self::Head => ["lm_head", "output"],
            Self::AttentionNorm => ["input_layernorm", "attn_norm"],
            Self::Query => ["self_attn.q_proj", "attn_q"],
            Self::Key => ["self_attn.k_proj", "attn_k"],
            Self::Value => ["self_attn.v_proj", "attn_v"],
            Self::QueryNorm => ["self_attn.q_norm", "attn_q_norm"],
            Self::KeyNorm => ["self_attn.k_norm", "attn_k_norm"],
            Self::AttentionOut => ["self_attn.o_proj", "attn_output"],
            Self::MlpNorm => ["post_attention_layernorm", "ffn_norm"],
            Self::PostAttentionNorm => ["post_attention_layernorm", "post_attention_norm"],
            Self::PostMlpNorm => ["post_feedforward_layernorm", "post_ffw_norm"],
            Self::Router => ["mlp.gate", "ffn_gate_inp"],
            Self::Gate => ["mlp.gate_proj", "ffn_gate"],
            Self::Up => ["mlp.up_proj", "ffn_up"],
            Self::Down => ["mlp.down_proj", "ffn_down"],
        }
    }
}

impl Name {
    pub(crate) fn bias(self) -> Self {
        Self {
            is_bias: true,
            ..self
        }
    }

    pub(crate) fn of_expert(self, expert: Option<usize>) -> Self {
        Self { expert, ..self }
    }

    pub(super) fn in_safetensors(self, architecture: &str) -> String {
        let stem = self.role.stems()[0];
        let stem = match (architecture, self.role, self.expert) {
            ("gemma3_text", Role::MlpNorm, _) => "pre_feedforward_layernorm",
            ("granitemoe", Role::Router, _) => "block_sparse_moe.router.layer",
            ("granitemoe", Role::Down, Some(_)) => "block_sparse_moe.output_linear",
            ("granitemoe", _, Some(_)) => "block_sparse_moe.input_linear",
            ("granitemoehybrid", Role::Down, None) => "shared_mlp.output_linear",
            ("granitemoehybrid", Role::Gate | Role::Up, None) => "shared_mlp.input_linear",
            ("mixtral", Role::Router, _) => "block_sparse_moe.gate",
            ("mixtral", role, Some(expert)) => {
                let number =
                    1 + usize::from(role == Role::Down) + 2 * usize::from(role == Role::Up);
                &format!("block_sparse_moe.experts.{expert}.w{number}")
            }
            (_, _, Some(expert)) => &stem.replace("mlp.", &format!("mlp.experts.{expert}.")),
            _ => stem,
        };
        self.spelt("model.layers", stem)
    }

    /// All of a layer's experts are one tensor.
    pub(super) fn in_gguf(self) -> String {
        self.spelt(
            "blk",
            &[self.role.stems()[1], self.expert.map_or("", |_| "_exps")].concat(),
        )
    }

    fn spelt(self, layers: &str, stem: &str) -> String {
        let ending = if self.is_bias { "bias" } else { "weight" };
        match self.role {
            Role::Embedding | Role::FinalNorm | Role::Head => format!("{stem}.{ending}"),
            _ => format!("{layers}.{}.{stem}.{ending}", self.layer),
        }
    }

    pub(super) fn dimensions(self, shape: &Shape) -> Vec<usize> {
        let Shape {
            hidden,
            heads,
            kv_heads,
            head_dim,
            ..
        } = *shape;
        let experts = shape.layers.get(self.layer).and_then(|layer| layer.experts);
        let intermediate = experts.map_or(shape.intermediate, |experts| experts.intermediate);
        let mut dimensions = match self.role {
            Role::Embedding | Role::Head => vec![shape.vocabulary, hidden],
            Role::FinalNorm
            | Role::AttentionNorm
            | Role::MlpNorm
            | Role::PostAttentionNorm
            | Role::PostMlpNorm => vec![hidden],
            Role::Router => vec![experts.map_or(0, |experts| experts.count), hidden],
            Role::QueryNorm | Role::KeyNorm => vec![head_dim],
            Role::Query => vec![heads * head_dim, hidden],
            Role::Key | Role::Value => vec![kv_heads * head_dim, hidden],
            Role::AttentionOut => vec![hidden, heads * head_dim],
            Role::Gate | Role::Up => vec![intermediate, hidden],
            Role::Down => vec![hidden, intermediate],
        };

        if self.is_bias {
            dimensions.truncate(1);
        }
        dimensions
    }
}
