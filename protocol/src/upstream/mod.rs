//! Reads one upstream reply: finds its framing, decodes it, times it and judges how it ended.

mod answer;
mod chunk;
mod pace;
mod passing;
mod sse;
mod stencil;
mod stopwatch;
mod tracker;
mod usage;

use std::time::Instant;

pub(crate) use chunk::{Choice, Chunk};
pub(crate) use stencil::Stencil;
pub use usage::Usage;

use crate::json::Object;
use crate::{ApiError, Call, ErrorKind, Record, Wire};
use passing::Passing;
use sse::{Events, Lines};
use tracker::Tracker;

/// More of an error page than this adds nothing to the message.
const MAX_ERROR_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, Debug)]
pub struct ReplyLimits {
    pub event_bytes: usize,
    /// For a reply that has to be held whole. A stream has no limit.
    pub reply_bytes: usize,
}

impl Default for ReplyLimits {
    fn default() -> Self {
        Self {
            event_bytes: 16 << 20,
            reply_bytes: 128 << 20,
        }
    }
}

impl ReplyLimits {
    pub fn check_reply_size(&self, bytes: usize) -> Result<(), ApiError> {
        if bytes > self.reply_bytes {
            return Err(ApiError::bad_reply(format!(
                "the reply is larger than the limit of {} bytes",
                self.reply_bytes
            )));
        }
        Ok(())
    }
}

/// Something that the engine said, for [`Part::push`](crate::Part::push).
#[derive(Debug)]
pub struct Event<'a>(pub(crate) Piece<'a>);

#[derive(Debug)]
pub(crate) enum Piece<'a> {
    Chunk(Chunk<'a>),
    /// The last chunk again, but for its text, which is a JSON string within `data`.
    Repeat {
        data: &'a str,
        text: &'a str,
    },
    /// An event of an API that passes through.
    Verbatim {
        name: &'a str,
        data: &'a str,
    },
    /// A whole reply of such an API.
    Body(Object<'a>),
    /// A whole reply that need not be JSON.
    Opaque(&'a str),
    /// A piece of one that is not held.
    Bytes(&'a [u8]),
}

impl Event<'_> {
    /// If it is a piece of a reply that goes on as it comes.
    #[doc(hidden)]
    pub fn as_bytes(&self) -> Option<&[u8]> {
        match self.0 {
            Piece::Bytes(bytes) => Some(bytes),
            _ => None,
        }
    }
}

/// Told by the first byte, since engines stream when asked not to and mislabel what they send.
#[derive(Debug)]
enum Framing {
    Unknown,
    Whole(Vec<u8>),
    Events(Lines, Events),
    JsonLines(Lines),
    Passing(Passing),
    Error(u16, Vec<u8>),
}

#[derive(Debug)]
pub struct Reader {
    framing: Framing,
    tracker: Tracker,
    limits: ReplyLimits,
}

impl Reader {
    pub fn new(call: &Call, start: Instant, limits: ReplyLimits) -> Self {
        let is_opaque = matches!(call.wire, Wire::OpenAi(endpoint) if endpoint.has_opaque_reply());
        Self {
            framing: if is_opaque {
                Framing::Whole(Vec::new())
            } else {
                Framing::Unknown
            },
            tracker: Tracker::new(call, start),
            limits,
        }
    }

    pub fn status(&mut self, status: u16) {
        if !(200..300).contains(&status) {
            self.framing = Framing::Error(status, Vec::new());
        }
    }

    /// For a successful reply of an endpoint whose replies may be anything.
    #[doc(hidden)]
    pub fn content_type(&mut self, content_type: &str) {
        self.tracker.expects_json = content_type.starts_with("application/json");
        if let Some(passing) = Passing::of(content_type) {
            self.framing = Framing::Passing(passing);
        }
    }

    pub fn feed(
        &mut self,
        mut bytes: &[u8],
        now: Instant,
        mut sink: impl FnMut(Event) -> Result<(), ApiError>,
    ) -> Result<(), ApiError> {
        let tracker = &mut self.tracker;
        let limits = self.limits;
        if let Framing::Unknown = self.framing {
            bytes = bytes.trim_ascii_start();
            self.framing = match bytes.first() {
                None => return Ok(()),
                Some(b'{') if tracker.wire == Wire::OllamaGenerate && tracker.expects_stream => {
                    Framing::JsonLines(Lines::default())
                }
                Some(b'{' | b'[') => Framing::Whole(Vec::new()),
                Some(_) => Framing::Events(Lines::default(), Events::default()),
            };
        }

        match &mut self.framing {
            Framing::Events(lines, events) => lines.feed(bytes, limits.event_bytes, |line| {
                events.line(line, limits.event_bytes, |name, data| {
                    tracker.event(name, data, now, &mut sink)
                })
            }),
            Framing::JsonLines(lines) => lines.feed(bytes, limits.event_bytes, |line| match line {
                [] => Ok(()),
                _ => tracker.event("", &sse::text(line), now, &mut sink),
            }),
            Framing::Error(status, body) if body.len() > MAX_ERROR_BYTES => {
                Err(ApiError::from_engine(*status, body))
            }
            Framing::Whole(body) | Framing::Error(_, body) => {
                limits.check_reply_size(body.len() + bytes.len())?;
                body.extend_from_slice(bytes);
                Ok(())
            }
            Framing::Passing(passing) => {
                passing.feed(bytes);
                tracker.events += 1;
                sink(Event(Piece::Bytes(bytes)))
            }
            Framing::Unknown => Ok(()),
        }
    }

    /// The body is over, cleanly or not. Succeeds if what came before is a complete answer.
    pub fn end(
        &mut self,
        now: Instant,
        mut sink: impl FnMut(Event) -> Result<(), ApiError>,
    ) -> Result<(), ApiError> {
        self.tracker.stopwatch.stop(now);
        match &mut self.framing {
            Framing::Error(status, body) => return Err(ApiError::from_engine(*status, body)),
            Framing::Passing(passing) => return passing.check_complete(),
            Framing::Whole(body) => {
                let body = std::mem::take(body);
                self.tracker.whole(&sse::text(&body), &mut sink)?;
            }
            // The last event may lack its blank line. If it is cut short, so is the stream.
            _ => match self.feed(b"\n\n", now, sink) {
                Err(error) if error.kind != ErrorKind::BadReply => return Err(error),
                _ => {}
            },
        }
        self.tracker.check_complete()
    }

    /// Whether the stream has said that it is over.
    pub fn is_done(&self) -> bool {
        self.tracker.done
    }

    /// Whether output has begun, so that the wait for more is the idle timeout's.
    pub fn has_token(&self) -> bool {
        let is_passing = matches!(self.framing, Framing::Passing(_));
        self.tracker.stopwatch.has_token() || (is_passing && self.tracker.events > 0)
    }

    /// The events so far, but for comments and pings.
    pub fn event_count(&self) -> u64 {
        self.tracker.events
    }

    /// The events so far that held output, which is one token each on most engines.
    #[doc(hidden)]
    pub fn token_events(&self) -> u32 {
        self.tracker.stopwatch.events()
    }

    /// Under which the engine may have stored a reply of the Responses API.
    pub fn response_id(&self) -> Option<&str> {
        self.tracker.response_id.as_deref()
    }

    /// Bytes held until the reply is complete.
    pub fn buffered(&self) -> usize {
        if let Framing::Whole(body) = &self.framing {
            body.len()
        } else {
            0
        }
    }

    pub fn usage(&self) -> Option<&Usage> {
        self.tracker.usage.as_ref()
    }

    /// Supplies a tokenizer's counts, for an engine that gave none.
    pub fn set_counted_usage(&mut self, prompt: u32, output: u32) {
        self.tracker.usage = Some(Usage::counted(prompt, output));
    }

    /// What each choice said, unless there was too much of it to keep.
    pub fn texts(&self) -> Option<Vec<String>> {
        self.tracker.texts()
    }

    /// Writes the counts and times into `record`. `now` ends a request that has not ended yet.
    pub fn write_to(&mut self, record: &mut Record, now: Instant) {
        let usage = self.tracker.usage.as_ref();
        record.prompt_tokens = usage.and_then(Usage::prompt);
        record.output_tokens = usage.and_then(Usage::output);
        record.cached_tokens = usage.and_then(Usage::cached);
        record.token_source = usage.map(Usage::source);
        (record.draft_tokens, record.draft_tokens_accepted) = self.tracker.drafts.unzip();
        self.tracker.write_times(record, now);
    }
}
