//! A tensor as bytes in host memory, on its way from a file to a device.

use candle_core::quantized::{GgmlDType, QStorage, QTensor};
use candle_core::{DType, Device, Tensor};
use rayon::prelude::*;

use crate::Result;

/// Converting this many numbers at a time keeps the F32 copy small.
const CONVERTED_AT_ONCE: usize = 1 << 20;

/// Row after row. No kind of quantization mixes rows, so they can be moved as bytes.
pub(crate) struct Weights {
    pub(crate) kind: GgmlDType,
    pub(crate) columns: usize,
    pub(crate) bytes: Vec<u8>,
}

pub(crate) fn byte_count(kind: GgmlDType, numbers: usize) -> usize {
    numbers / kind.block_size() * kind.type_size()
}

impl Weights {
    pub(crate) fn row_bytes(&self) -> usize {
        byte_count(self.kind, self.columns)
    }

    pub(crate) fn rows(&self) -> usize {
        self.bytes.len() / self.row_bytes()
    }

    /// Joins the neighbours that are of one kind.
    pub(crate) fn stack(mut parts: Vec<Self>) -> Vec<Self> {
        parts.dedup_by(|later, earlier| {
            let is_alike = later.kind == earlier.kind;
            if is_alike {
                earlier.bytes.append(&mut later.bytes);
            }
            is_alike
        });
        parts
    }

    pub(crate) fn to_quantized(&self, device: &Device) -> Result<QTensor> {
        QTensor::new(
            QStorage::from_data(self.bytes[..].into(), device, self.kind)?,
            (self.rows(), self.columns),
        )
    }

    /// Floats stay as they are stored, and the quantized kinds become F32.
    pub(crate) fn to_tensor(&self, device: &Device) -> Result<Tensor> {
        let dtype = match self.kind {
            GgmlDType::F32 => DType::F32,
            GgmlDType::F16 => DType::F16,
            GgmlDType::BF16 => DType::BF16,
            _ => return self.to_quantized(device)?.dequantize(device),
        };
        Tensor::from_raw_buffer(&self.bytes, dtype, &[self.rows(), self.columns], device)
    }

    pub(super) fn to_floats(&self) -> Result<Vec<f32>> {
        self.to_tensor(&Device::Cpu)?
            .to_dtype(DType::F32)?
            .flatten_all()?
            .to_vec1()
    }

    pub(crate) fn converted(&self, kind: GgmlDType) -> Result<Self> {
        let rows_at_once = CONVERTED_AT_ONCE.div_ceil(self.columns);
        let mut bytes = vec![0; byte_count(kind, self.rows() * self.columns)];
        let sources = self.bytes.par_chunks(rows_at_once * self.row_bytes());
        let targets = bytes.par_chunks_mut(byte_count(kind, rows_at_once * self.columns));
        sources.zip(targets).try_for_each(|(source, target)| {
            let piece = Self {
                bytes: source.to_vec(),
                ..*self
            };
            let converted = QTensor::quantize(&piece.to_tensor(&Device::Cpu)?, kind)?;
            converted.data().map(|data| target.copy_from_slice(&data))
        })?;

        Ok(Self {
            kind,
            columns: self.columns,
            bytes,
        })
    }
}
