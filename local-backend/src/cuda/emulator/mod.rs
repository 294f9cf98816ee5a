//! Runs the kernels' own source on tensors in host memory, so that they are tested without a GPU.

use std::path::Path;
use std::process::Command;

use candle_core::{DType, Device, Tensor};
use half::bf16;
use tempfile::TempDir;

use super::Launch;
use crate::Result;

pub(super) struct Emulator {
    folder: TempDir,
}

impl Emulator {
    pub(super) fn compile(max_head_dim: usize) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/cuda/emulator/main.c");
        let compiled = Command::new("cc")
            .args(["-O1", &format!("-DMAX_HEAD_DIM={max_head_dim}")])
            .arg(source)
            .args(["-lm", "-o"])
            .arg(folder.path().join("emulator"))
            .status();
        assert!(compiled.unwrap().success());
        Self { folder }
    }

    pub(super) fn run(&self, launch: &Launch) -> Result<()> {
        let settings = self.folder.path().join("settings");
        std::fs::write(&settings, launch.settings)?;
        let file = |number: usize| self.folder.path().join(number.to_string());
        for (number, tensor) in launch.tensors.iter().enumerate() {
            std::fs::write(file(number), bytes_of(&tensor.flatten_all()?)?)?;
        }

        let status = Command::new(self.folder.path().join("emulator"))
            .arg(launch.kernel)
            .args([launch.blocks, launch.threads].map(|count| count.to_string()))
            .arg(settings)
            .args((0..launch.tensors.len()).map(file))
            .status()?;
        assert!(status.success(), "{}: {status}", launch.kernel);

        for (number, tensor) in launch.tensors.iter().enumerate() {
            let bytes = std::fs::read(file(number))?;
            let changed =
                Tensor::from_raw_buffer(&bytes, tensor.dtype(), tensor.dims(), &Device::Cpu)?;
            tensor.slice_set(&changed, 0, 0)?;
        }
        Ok(())
    }
}

fn bytes_of(tensor: &Tensor) -> Result<Vec<u8>> {
    Ok(match tensor.dtype() {
        DType::BF16 => bytemuck::cast_slice(&tensor.to_vec1::<bf16>()?).to_vec(),
        DType::F32 => bytemuck::cast_slice(&tensor.to_vec1::<f32>()?).to_vec(),
        _ => bytemuck::cast_slice(&tensor.to_vec1::<u32>()?).to_vec(),
    })
}
