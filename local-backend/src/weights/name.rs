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
    MlpNorm,
    Gate,
    Up,
    Down,
}

#[derive(Clone, Copy, Debug, Hash)]
pub(crate) struct Name {
    pub(super) role: Role,
    pub(super) layer: usize,
    pub(super) is_bias: bool,
}

impl Role {
    pub(super) const LAYER_MATRICES: [Self; 7] =
        [Self::Query, Self::Key, Self::Value, Self::AttentionOut, Self::Gate, Self::Up, Self::Down];

    /// `layer` means nothing to the parts outside the layers.
    pub(crate) fn of(self, layer: usize) -> Name {
        Name { role: self, layer, is_bias: false }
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
            Self::Gate => ["mlp.gate_proj", "ffn_gate"],
            Self::Up => ["mlp.up_proj", "ffn_up"],
            Self::Down => ["mlp.down_proj", "ffn_down"],
        }
    }
}

impl Name {
    pub(crate) fn bias(self) -> Self {
        Self { is_bias: true, ..self }
    }

    pub(super) fn in_safetensors(self) -> String {
        self.spelt("model.layers", self.role.stems()[0])
    }

    pub(super) fn in_gguf(self) -> String {
        self.spelt("blk", self.role.stems()[1])
    }

    fn spelt(self, layers: &str, stem: &str) -> String {
        let ending = if self.is_bias { "bias" } else { "weight" };
        match self.role {
            Role::Embedding | Role::FinalNorm | Role::Head => format!("{stem}.{ending}"),
            _ => format!("{layers}.{}.{stem}.{ending}", self.layer),
        }
    }

    pub(super) fn dimensions(self, shape: &Shape) -> Vec<usize> {
        let Shape { hidden, intermediate, heads, kv_heads, head_dim, .. } = *shape;
        let mut dimensions = match self.role {
            Role::Embedding | Role::Head => vec![shape.vocabulary, hidden],
            Role::FinalNorm | Role::AttentionNorm | Role::MlpNorm => vec![hidden],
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
