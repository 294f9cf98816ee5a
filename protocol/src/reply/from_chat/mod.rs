//! A chat's reply as one of the Messages or the Responses API, streamed or whole.

mod messages;
mod responses;
mod transcript;

use serde_json::Value;

use crate::upstream::Choice;
use crate::{Endpoint, Usage};
pub(super) use transcript::Heading;
use transcript::{Api, Transcript};

#[derive(Debug)]
pub(super) struct Translation {
    endpoint: Endpoint,
    is_stream: bool,
    transcript: Transcript,
    events_sent: u64,
}

impl Translation {
    pub(super) fn new(endpoint: Endpoint, is_stream: bool) -> Self {
        Self {
            endpoint,
            is_stream,
            transcript: Transcript::default(),
            events_sent: 0,
        }
    }

    pub(super) fn push(&mut self, heading: &Heading, choice: &Choice, out: &mut String) {
        let changes = self.transcript.add(choice, &heading.id);
        if !self.is_stream {
            return;
        }
        for change in changes {
            self.send(
                heading,
                self.api().events(heading, &self.transcript, change),
                out,
            );
        }
    }

    /// Its text is held to the end, since the last events repeat it.
    pub(super) fn buffered(&self) -> usize {
        self.transcript
            .blocks
            .iter()
            .map(|block| block.text.len())
            .sum()
    }

    /// The end of a stream, or all of a whole reply.
    pub(super) fn finish(mut self, heading: &Heading, usage: Option<Usage>) -> String {
        self.transcript.usage = usage;
        if !self.is_stream {
            return self.api().whole(heading, &self.transcript).to_string();
        }
        let mut events = Vec::new();
        if let Some(change) = self.transcript.close() {
            events = self.api().events(heading, &self.transcript, change);
        }
        events.extend(self.api().closing(heading, &self.transcript));
        let mut out = String::new();
        self.send(heading, events, &mut out);
        out
    }

    fn api(&self) -> &'static dyn Api {
        match self.endpoint {
            Endpoint::Messages => &messages::Messages,
            _ => &responses::Responses,
        }
    }

    /// The opening waits for the first token, since until then another backend can be tried.
    fn send(&mut self, heading: &Heading, events: Vec<Value>, out: &mut String) {
        let opening = (self.events_sent == 0).then(|| self.api().opening(heading));
        for mut event in opening.into_iter().flatten().chain(events) {
            if self.endpoint == Endpoint::Responses {
                event["sequence_number"] = self.events_sent.into();
            }
            self.events_sent += 1;
            *out += &format!(
                "event: {}\ndata: {event}\n\n",
                event["type"].as_str().unwrap_or_default()
            );
        }
    }
}
