//! Server-sent events and JSON lines, from bytes that may be split anywhere.

use crate::ApiError;

/// Splits at LF, CRLF or a lone CR.
#[derive(Debug, Default)]
pub(super) struct Lines {
    partial: Vec<u8>,
    after_cr: bool,
}

impl Lines {
    pub(super) fn feed(
        &mut self,
        mut bytes: &[u8],
        limit: usize,
        mut on_line: impl FnMut(&[u8]) -> Result<(), ApiError>,
    ) -> Result<(), ApiError> {
        while !bytes.is_empty() {
            if std::mem::take(&mut self.after_cr) && bytes[0] == b'\n' {
                bytes = &bytes[1..];
                continue;
            }

            let end = memchr::memchr2(b'\n', b'\r', bytes);
            let line = &bytes[..end.unwrap_or(bytes.len())];
            check_size(self.partial.len() + line.len(), limit)?;
            let Some(end) = end else {
                self.partial.extend_from_slice(line);
                break;
            };
            if self.partial.is_empty() {
                on_line(line)?;
            } else {
                self.partial.extend_from_slice(line);
                on_line(&self.partial)?;
                self.partial.clear();
            }
            self.after_cr = bytes[end] == b'\r';
            bytes = &bytes[end + 1..];
        }
        Ok(())
    }
}

/// Joins lines into events.
#[derive(Debug, Default)]
pub(super) struct Events {
    name: Vec<u8>,
    data: Vec<u8>,
}

impl Events {
    pub(super) fn line(
        &mut self,
        line: &[u8],
        limit: usize,
        on_event: impl FnOnce(&str, &str) -> Result<(), ApiError>,
    ) -> Result<(), ApiError> {
        if line.is_empty() {
            let data = self.data.trim_ascii();
            let result = match data {
                [] => Ok(()),
                _ => on_event(&text(&self.name), &text(data)),
            };
            self.name.clear();
            self.data.clear();
            return result;
        }

        let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line);
        let Some(colon) = memchr::memchr(b':', line) else {
            return Ok(());
        };

        let field = &line[..colon];
        let value = line[colon + 1..].trim_ascii_start();
        match field {
            b"event" => value.clone_into(&mut self.name),
            // Older llama.cpp reports a failure in a field of its own.
            b"data" | b"error" => {
                if field == b"error" {
                    field.clone_into(&mut self.name);
                }
                check_size(self.data.len() + value.len(), limit)?;
                // Data is JSON, so a space joins lines as well as a newline, and keeps it on one.
                self.data.extend_from_slice(value);
                self.data.push(b' ');
            }
            _ => {}
        }
        Ok(())
    }
}

pub(super) fn text(bytes: &[u8]) -> std::borrow::Cow<'_, str> {
    // The strict check is several times as fast.
    str::from_utf8(bytes).map_or_else(|_| String::from_utf8_lossy(bytes), Into::into)
}

fn check_size(size: usize, limit: usize) -> Result<(), ApiError> {
    if size > limit {
        return Err(ApiError::bad_reply(format!(
            "an event is larger than the limit of {limit} bytes"
        )));
    }
    Ok(())
}
