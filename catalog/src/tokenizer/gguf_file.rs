//! Reads the metadata at the head of a GGUF file, and none of its tensors.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::Path;

use serde_json::{Map, Value};

/// Real metadata is about 10 MiB. A damaged length must not make us read the weights as text.
const MAX_METADATA_BYTES: u64 = 128 << 20;
const MAX_ARRAY_LENGTH: u64 = 1 << 22;
const ARRAY: u32 = 9;

pub(super) fn is_gguf(path: &Path) -> bool {
    File::open(path).and_then(|mut file| bytes(&mut file)).is_ok_and(|magic| &magic == b"GGUF")
}

pub(super) fn read_metadata(path: &Path) -> Result<Value, String> {
    let read = || -> io::Result<Value> {
        let file = &mut BufReader::new(File::open(path)?.take(MAX_METADATA_BYTES));
        let _magic: [u8; 4] = bytes(file)?;
        let version = u32::from_le_bytes(bytes(file)?);
        if !matches!(version, 2 | 3) {
            return Err(io::Error::other(format!("version {version} is not supported")));
        }
        let _tensors = length(file)?;
        let entries = (0..length(file)?).map(|_| {
            let (key, kind) = (string(file)?, u32::from_le_bytes(bytes(file)?));
            Ok((key, value(file, kind)?))
        });
        entries.collect::<io::Result<Map<_, _>>>().map(Value::Object)
    };
    read().map_err(|error| format!("is a damaged GGUF file: {error}"))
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
            (kind, count) => (0..count).map(|_| value(file, kind)).collect::<io::Result<_>>()?,
        },
        10 => length(file)?.into(),
        11 => i64::from_le_bytes(bytes(file)?).into(),
        12 => f64::from_le_bytes(bytes(file)?).into(),
        _ => return Err(io::Error::other(format!("a value has the unknown type {kind}"))),
    })
}

fn string(file: &mut impl Read) -> io::Result<String> {
    let (size, mut text) = (length(file)?, Vec::new());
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
