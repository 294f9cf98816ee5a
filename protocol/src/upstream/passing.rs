//! A reply that goes on to the client as it comes: sound, or events that we do not read.

use memchr::memmem;

use crate::ApiError;

/// How the streams that have a last event are known, and how that event is.
const ENDINGS: [(&str, &[&str]); 4] = [
    ("transcript.text.delta", &["transcript.text.done"]),
    ("speech.audio.delta", &["speech.audio.done"]),
    ("transcription.chunk", &["[DONE]", "\"finish_reason\":\""]),
    ("translation.chunk", &["[DONE]", "\"finish_reason\":\""]),
];
/// Longer than any of those.
const OVERLAP_BYTES: usize = 32;

#[derive(Debug, Default)]
pub(super) struct Passing {
    has_events: bool,
    /// The last bytes so far, since a word may come in two pieces.
    tail: Vec<u8>,
    awaited: Option<&'static [&'static str]>,
    has_ended: bool,
}

impl Passing {
    /// `None` for a reply that is better held until it is known to be whole.
    pub(super) fn of(content_type: &str) -> Option<Self> {
        let content_type = content_type.to_ascii_lowercase();
        let has_events = content_type.starts_with("text/event-stream");
        let is_text = content_type.starts_with("text/") || content_type.contains("json");
        (has_events || !is_text).then(|| Self {
            has_events,
            ..Self::default()
        })
    }

    pub(super) fn feed(&mut self, bytes: &[u8]) {
        if !self.has_events {
            return;
        }
        self.tail.extend_from_slice(bytes);
        let has = |word: &&str| memmem::find(&self.tail, word.as_bytes()).is_some();
        let kind = || ENDINGS.iter().find(|(sign, _)| has(sign));
        self.awaited = self.awaited.or_else(|| Some(kind()?.1));
        self.has_ended |= self.awaited.is_some_and(|endings| endings.iter().any(has));
        self.tail
            .drain(..self.tail.len().saturating_sub(OVERLAP_BYTES));
    }

    pub(super) fn check_complete(&self) -> Result<(), ApiError> {
        if self.awaited.is_some() && !self.has_ended {
            return Err(ApiError::truncated(
                "the stream broke off before its last event",
            ));
        }
        Ok(())
    }
}
