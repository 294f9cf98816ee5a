//! Reads the head of a GGUF file: its metadata, and where its tensors are.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::Path;

use serde_json::{Map, Value};

/// Real metadata is about 10 MiB. A damaged length must not make us read the weights as text.
const MAX_METADATA_BYTES: u64 = 128 << 20;
const MAX_ARRAY_LENGTH: u64 = 1 << 22;
const ARRAY: u32 = 9;

const MAX_DIMENSIONS: u32 = 4;
const DEFAULT_ALIGNMENT: u64 = 32;

pub struct GgufFile {
    pub metadata: Value,
    pub tensors: HashMap<String, GgufTensor>,
}

pub struct GgufTensor {
    /// ggml's number for how it is stored.
    pub kind: u32,
    /// The outermost first.
    pub dimensions: Vec<usize>,
    /// From the start of the file.
    pub offset: u64,
}

impl GgufFile {
    pub(super) fn is_one(path: &Path) -> bool {
        File::open(path)
            .and_then(|mut file| bytes(&mut file))
            .is_ok_and(|magic| &magic == b"GGUF")
    }

    pub fn open(path: &Path) -> Result<Self, String> {
        let file = File::open(path).map_err(|error| error.to_string())?;
        if !Self::is_one(path) {
            return Err("is not a GGUF file".to_owned());
        }
        Self::read(&mut BufReader::new(file).take(MAX_METADATA_BYTES))
            .map_err(|error| format!("is a damaged GGUF file: {error}"))
    }

    fn read(file: &mut io::Take<impl Read>) -> io::Result<Self> {
        let _magic: [u8; 4] = bytes(file)?;
        let version = u32::from_le_bytes(bytes(file)?);
        if !matches!(version, 2 | 3) {
            return Err(io::Error::other(format!(
                "version {version} is not supported"
            )));
        }

        let tensor_count = length(file)?;
        let entries = (0..length(file)?).map(|_| {
            let key = string(file)?;
            let kind = u32::from_le_bytes(bytes(file)?);
            Ok((key, value(file, kind)?))
        });
        let metadata = Value::Object(entries.collect::<io::Result<Map<_, _>>>()?);
        let tensors = (0..tensor_count).map(|_| Ok((string(file)?, tensor(file)?)));
        let mut tensors: HashMap<String, GgufTensor> = tensors.collect::<io::Result<_>>()?;
        let alignment = metadata["general.alignment"]
            .as_u64()
            .filter(|bytes| bytes.is_power_of_two());
        let start = (MAX_METADATA_BYTES - file.limit())
            .next_multiple_of(alignment.unwrap_or(DEFAULT_ALIGNMENT));
        for tensor in tensors.values_mut() {
            tensor.offset = tensor.offset.saturating_add(start);
        }
        Ok(Self { metadata, tensors })
    }
}

fn tensor(file: &mut impl Read) -> io::Result<GgufTensor> {
    let rank = u32::from_le_bytes(bytes(file)?);
    if rank > MAX_DIMENSIONS {
        return Err(io::Error::other(format!("a tensor has {rank} dimensions")));
    }
    let mut dimensions = (0..rank)
        .map(|_| Ok(length(file)? as usize))
        .collect::<io::Result<Vec<_>>>()?;
    dimensions.reverse();
    Ok(GgufTensor {
        dimensions,
        kind: u32::from_le_bytes(bytes(file)?),
        offset: length(file)?,
    })
}

fn value(file: &mut impl Read, kind: u32) -> io::Result<Value> {
    Ok(match kind {
        0 => u8::from_le_bytes(bytes(file)?).into(),
        1 => i8::from_le_bytes(bytes(file)?).into(),
        2 => u16::from_le_bytes(bytes(file)?).into(),
        3 => i16::from_le_bytes(bytes(file)?).into(),
        4 => u32::from_le_bytes(bytes(file)?).into(),
        5 => i32::from_le_bytes(bytes(file)?).into(),
        6 => f32::from_le_bytes(bytes(file)?).into(),
        7 => (bytes(file)? != [0]).into(),
        8 => string(file)?.into(),
        ARRAY => match (u32::from_le_bytes(bytes(file)?), length(file)?) {
            (ARRAY, _) | (_, MAX_ARRAY_LENGTH..) => {
                return Err(io::Error::other("an array is nested or too long"));
            }
            (kind, count) => (0..count)
                .map(|_| value(file, kind))
                .collect::<io::Result<_>>()?,
        },
        10 => length(file)?.into(),
        11 => i64::from_le_bytes(bytes(file)?).into(),
        12 => f64::from_le_bytes(bytes(file)?).into(),
        _ => {
            return Err(io::Error::other(format!(
                "a value has the unknown type {kind}"
            )));
        }
    })
}

fn string(file: &mut impl Read) -> io::Result<String> {
    let size = length(file)?;
    let mut text = Vec::new();
    if file.take(size).read_to_end(&mut text)? as u64 != size {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok(String::from_utf8_lossy(&text).into_owned())
}

fn length(file: &mut impl Read) -> io::Result<u64> {
    bytes(file).map(u64::from_le_bytes)
}

fn bytes<const N: usize>(file: &mut impl Read) -> io::Result<[u8; N]> {
    let mut buffer = [0; N];
    file.read_exact(&mut buffer).map(|()| buffer)
}
