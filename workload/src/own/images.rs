//! Pictures for a request: made up from a seed, or read from beside a file.

use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use paceline_run::BenchError;
use paceline_run::profile::ImageSpec;
use rand::Rng;
use serde_json::Value;

use crate::request::{Fields, raw};

/// Squares of one colour keep the file as small as a photograph's, where noise would not.
const SQUARE_PIXELS: usize = 8;
const SIGNATURES: [(&[u8], &str); 4] = [
    (b"\x89PNG", "image/png"),
    (b"\xff\xd8\xff", "image/jpeg"),
    (b"GIF8", "image/gif"),
    (b"RIFF", "image/webp"),
];

/// A PNG of random colours, as a data URL.
pub(crate) fn invent(spec: ImageSpec, rng: &mut impl Rng) -> String {
    let width = spec.width as usize;
    let height = spec.height as usize;
    let mut pixels = Vec::with_capacity(3 * width * height);
    for top in (0..height).step_by(SQUARE_PIXELS) {
        let squares = (0..width.div_ceil(SQUARE_PIXELS))
            .flat_map(|_| rng.random::<[u8; 3]>().repeat(SQUARE_PIXELS));
        let line: Vec<_> = squares.collect();
        pixels.extend(line[..3 * width].repeat(SQUARE_PIXELS.min(height - top)));
    }

    let mut file = Vec::new();
    let mut encoder = png::Encoder::new(&mut file, spec.width, spec.height);
    encoder.set_color(png::ColorType::Rgb);
    encoder.set_compression(png::Compression::Fast);
    encoder
        .write_header()
        .and_then(|mut writer| writer.write_image_data(&pixels))
        .expect("the size was checked");
    data_url("image/png", &file)
}

/// Puts each local image's bytes in place of its path.
pub(crate) fn inline(body: &mut Fields, folder: &Path) -> Result<(), BenchError> {
    let Some(written) = body
        .get_mut("messages")
        .filter(|messages| messages.get().contains("image_url"))
    else {
        return Ok(());
    };

    let mut messages: Vec<Value> = serde_json::from_str(written.get()).unwrap_or_default();
    let parts = messages
        .iter_mut()
        .filter_map(|message| message.get_mut("content")?.as_array_mut())
        .flatten();
    for url in parts.filter_map(|part| part.pointer_mut("/image_url/url")) {
        let Some(path) = url
            .as_str()
            .filter(|url| is_local(url))
            .map(|name| folder.join(name))
        else {
            continue;
        };
        let bytes = std::fs::read(&path)
            .map_err(|error| BenchError::Failed(format!("{}: {error}", path.display())))?;
        *url = media_type(&bytes).map_or(url.take(), |kind| data_url(kind, &bytes).into());
    }
    *written = raw(&messages);
    Ok(())
}

pub(crate) fn is_local(url: &str) -> bool {
    !url.starts_with("data:") && !url.contains("://") && media_type_of_base64(url).is_none()
}

pub(crate) fn media_type(head: &[u8]) -> Option<&'static str> {
    SIGNATURES
        .iter()
        .find(|(signature, _)| head.starts_with(signature))
        .map(|(_, kind)| *kind)
}

pub(crate) fn media_type_of_base64(text: &str) -> Option<&'static str> {
    media_type(&BASE64_STANDARD.decode(text.get(..32)?).ok()?)
}

fn data_url(media_type: &str, bytes: &[u8]) -> String {
    format!("data:{media_type};base64,{}", BASE64_STANDARD.encode(bytes))
}
