//! Checks a device against the CPU and times it, on seeded weights in real shapes.

mod agreement;
mod timing;

use candle_core::Device;
use candle_core::utils::metal_is_available;
use paceline_catalog::SetupError;

use crate::shape::Shape;
use crate::weights::Checkpoint;
use crate::{DeviceChoice, Dtype, Result, cuda, placement};

/// Every layer has the same kernels, and the CPU is slow.
const COMPARED_LAYERS: usize = 2;

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Size {
    #[value(name = "smollm2-135m")]
    SmolLm2,
    #[value(name = "qwen3-0.6b")]
    Qwen3,
    #[value(name = "llama3-8b")]
    Llama3,
}

#[derive(Debug, clap::Args)]
pub struct DeviceCheck {
    /// The model whose shape the weights take
    #[arg(long, value_enum, default_value = "llama3-8b")]
    shape: Size,
    #[arg(long, default_value = "bf16")]
    dtype: Dtype,
    /// With cpu, the GPU's code is run on the CPU for the comparison
    #[arg(long, default_value = "auto")]
    device: DeviceChoice,
    /// The longest context that is checked and timed
    #[arg(long, value_name = "TOKENS", default_value_t = 8192)]
    #[arg(value_parser = clap::value_parser!(u32).range(256..=1 << 20))]
    context: u32,
}

impl DeviceCheck {
    /// Says each finding as it is made, and returns whether the device agrees with the CPU.
    pub fn run(&self, say: impl Fn(String)) -> Result<bool, SetupError> {
        self.check(&say)
            .map_err(|error| SetupError::new("device", error))
    }

    fn check(&self, say: &dyn Fn(String)) -> Result<bool> {
        let device = self.open()?;
        if device.is_cuda() {
            say(format!("device: {}", cuda::describe(&device)?.name));
        } else {
            say(format!("device: {:?}", device.location()));
        }

        let context = self.context as usize;
        let mut checkpoint = self.checkpoint(COMPARED_LAYERS);
        let logits_agree = agreement::of_logits(&checkpoint, &device, say)?;
        let attention_agrees = agreement::of_attention(&checkpoint, &device, context, say)?;

        checkpoint = self.checkpoint(usize::MAX);
        checkpoint.shape.context = context;
        timing::run(&checkpoint, &device, say)?;
        Ok(logits_agree && attention_agrees)
    }

    /// The CPU is never a fallback here, since a pass would then be taken for the GPU's.
    fn open(&self) -> Result<Device> {
        if self.device != DeviceChoice::Auto || metal_is_available() {
            return placement::open(self.device);
        }
        cuda::open(0).map_err(|error| {
            candle_core::Error::msg(format!(
                "there is no GPU to check: {error}; `--device cpu` runs the GPU's code on the CPU"
            ))
        })
    }

    fn checkpoint(&self, most_layers: usize) -> Checkpoint {
        let mut shape = Shape::llama(match self.shape {
            Size::SmolLm2 => [30, 576, 1536, 9, 3, 64, 49_152],
            Size::Qwen3 => [28, 1024, 3072, 16, 8, 128, 151_936],
            Size::Llama3 => [32, 4096, 14_336, 32, 8, 128, 128_256],
        });
        shape.layers.truncate(most_layers);
        Checkpoint::seeded(shape, matches!(self.shape, Size::Qwen3), self.dtype.0)
    }
}
