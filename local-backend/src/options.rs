//! What a user can choose about the engine.

use std::num::NonZero;
use std::str::FromStr;

use candle_core::quantized::GgmlDType;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, clap::Args)]
#[non_exhaustive]
pub struct Options {
    /// auto (as stored), f32, f16, bf16, q8_0, q4_0, q4_1, q5_0, q5_1, or q2_k to q6_k
    #[arg(long, default_value = "auto")]
    pub dtype: Dtype,
    /// auto, cpu, cuda, cuda:N or metal
    #[arg(long, default_value = "auto")]
    pub device: DeviceChoice,
    /// The KV cache's size [default: 32,768 tokens or half of the free memory; on CUDA, four fifths of the free memory]
    #[arg(long, value_name = "MIB")]
    pub kv_cache_mib: Option<NonZero<usize>>,
    /// How the KV cache is held on the CPU: auto (F16, or F32 for such weights), f32, f16 or q8_0
    #[arg(long, default_value = "auto")]
    pub kv_dtype: KvDtype,
    /// How many choices are generated at once [default: 64]
    #[arg(long, value_name = "N")]
    pub max_sequences: Option<NonZero<usize>>,
    /// Compute every prompt in full
    #[arg(long)]
    pub no_prefix_cache: bool,
}

/// How the weights are held. By default, as they are stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Dtype(pub(crate) Option<GgmlDType>);

const DTYPES: [(&str, Option<GgmlDType>); 14] = [
    ("auto", None),
    ("f32", Some(GgmlDType::F32)),
    ("f16", Some(GgmlDType::F16)),
    ("bf16", Some(GgmlDType::BF16)),
    ("q8_0", Some(GgmlDType::Q8_0)),
    ("q4_0", Some(GgmlDType::Q4_0)),
    ("q4_1", Some(GgmlDType::Q4_1)),
    ("q5_0", Some(GgmlDType::Q5_0)),
    ("q5_1", Some(GgmlDType::Q5_1)),
    ("q2_k", Some(GgmlDType::Q2K)),
    ("q3_k", Some(GgmlDType::Q3K)),
    ("q4_k", Some(GgmlDType::Q4K)),
    ("q5_k", Some(GgmlDType::Q5K)),
    ("q6_k", Some(GgmlDType::Q6K)),
];

impl FromStr for Dtype {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let found = DTYPES
            .iter()
            .find(|(known, _)| known.eq_ignore_ascii_case(name));
        let unknown = || {
            format!(
                "`{name}` is not one of {}",
                DTYPES.map(|(known, _)| known).join(", ")
            )
        };
        found.map(|&(_, kind)| Self(kind)).ok_or_else(unknown)
    }
}

/// How the KV cache is held.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct KvDtype(pub(crate) Option<GgmlDType>);

impl FromStr for KvDtype {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        use GgmlDType::{F16, F32, Q8_0};
        match name.parse() {
            Ok(Dtype(kind @ (None | Some(F32 | F16 | Q8_0)))) => Ok(Self(kind)),
            _ => Err(format!("`{name}` is not one of auto, f32, f16, q8_0")),
        }
    }
}

/// Where the model runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeviceChoice {
    /// A GPU if this build and this machine have one.
    #[default]
    Auto,
    Cpu,
    Cuda(usize),
    Metal,
}

impl FromStr for DeviceChoice {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name.to_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(0)),
            "metal" => Ok(Self::Metal),
            other => (other
                .strip_prefix("cuda:")
                .and_then(|number| number.parse().ok())
                .map(Self::Cuda))
            .ok_or_else(|| format!("`{name}` is not one of auto, cpu, cuda, cuda:N, metal")),
        }
    }
}
