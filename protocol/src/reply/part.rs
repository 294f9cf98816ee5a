//! One call's share of a reply: its chunks, repaired, then streamed on or gathered.

use super::from_chat::Translation;
use super::gather::{Gathered, Members};
use super::{Reply, TokenLogprob, logprobs};
use crate::json::{Object, string_body, to_raw};
use crate::upstream::{Choice, Chunk, Piece, Stencil};
use crate::{ApiError, Call, Endpoint, ErrorKind, Event, Usage};

pub(super) const STOP: &str = "\"stop\"";

#[derive(Clone, Debug, Default)]
pub(super) struct ChoiceState {
    started: bool,
    has_tool_call: bool,
    /// Whether the engine has said "stop" since a tool call began, and given no other reason after that.
    pub(super) owes_a_stop: bool,
    text_offset: usize,
    pub(super) gathered: Gathered,
    /// As it goes out, if it came whole and so needs no gathering.
    pub(super) written: Option<String>,
}

impl ChoiceState {
    /// Some servers say "stop" between the fragments of a tool call, and clients take the first reason for the end.
    fn hold_back_a_stop(&mut self, choice: &mut Choice) {
        self.has_tool_call |= choice.delta.is_set("tool_calls");
        if self.has_tool_call
            && let Some(reason) = &choice.finish_reason
        {
            self.owes_a_stop = reason == STOP;
            choice.finish_reason.take_if(|_| self.owes_a_stop);
        }
    }
}

#[derive(Debug)]
pub struct Part {
    pub(super) first_choice: usize,
    pub(super) choices: Vec<ChoiceState>,
    pub(super) counts_prompt: bool,
    pub(super) usage: Option<Usage>,
    /// The engine's own members from outside `choices`.
    pub(super) extra: Members,
    /// The whole reply of an API that passes through.
    pub(super) body: Option<String>,
    /// In its place, where the engine was asked for a chat.
    pub(super) translation: Option<Box<Translation>>,
    echo: Option<String>,
    gathered_bytes: usize,
    /// Of the last event sent, while the engine's repeat themselves.
    stencil: Option<Stencil>,
}

impl Part {
    pub fn new(call: &Call) -> Self {
        let first_choice = call.first_choice;
        let counts_prompt = call.counts_prompt;
        Self {
            first_choice,
            counts_prompt,
            echo: call.echo.clone(),
            ..Self::of_choices(call.choices)
        }
    }

    /// All of a reply, for an engine that writes its own.
    #[doc(hidden)]
    pub fn of_choices(choices: usize) -> Self {
        Self {
            first_choice: 0,
            choices: vec![ChoiceState::default(); choices],
            counts_prompt: true,
            usage: None,
            extra: Members::default(),
            body: None,
            translation: None,
            echo: None,
            gathered_bytes: 0,
            stencil: None,
        }
    }

    /// Like [`Self::push`], for what such an engine has just generated.
    #[doc(hidden)]
    pub fn push_text(
        &mut self,
        reply: &Reply,
        (index, text): (usize, &str),
        logprobs: Option<&[TokenLogprob]>,
        finish_reason: Option<&str>,
        out: &mut String,
    ) -> Result<(), ApiError> {
        let mut delta = Object::default();
        delta.set("content", text);
        self.push_delta(reply, (index, delta), logprobs, finish_reason, out)
    }

    /// The same for a chat's delta, which may hold reasoning and tool calls.
    #[doc(hidden)]
    pub fn push_delta(
        &mut self,
        reply: &Reply,
        (index, delta): (usize, Object),
        logprobs: Option<&[TokenLogprob]>,
        finish_reason: Option<&str>,
        out: &mut String,
    ) -> Result<(), ApiError> {
        let choice = Choice {
            index,
            delta,
            logprobs: logprobs.map(|entries| format!("{{\"content\":{}}}", to_raw(entries)).into()),
            finish_reason: finish_reason.map(|reason| to_raw(reason).into()),
            extra: Object::default(),
            has_token: true,
        };

        self.push_chunk(
            reply,
            Chunk {
                extra: Object::default(),
                choices: vec![choice],
                usage: None,
                is_whole: false,
            },
            out,
        )
    }

    /// Appends to `out` whatever a streaming client should be sent now.
    pub fn push(&mut self, reply: &Reply, event: Event, out: &mut String) -> Result<(), ApiError> {
        match event.0 {
            Piece::Chunk(chunk) => {
                self.stencil = None;
                self.push_chunk(reply, chunk, out)?;
            }
            Piece::Repeat { data, text } => self.push_repeat(reply, data, text, out)?,
            Piece::Verbatim { name, data } if reply.stream => {
                if !name.is_empty() {
                    out.extend(["event: ", name, "\n"]);
                }
                out.extend([
                    "data: ",
                    reply.with_own_model(data).as_deref().unwrap_or(data),
                    "\n\n",
                ]);
            }
            Piece::Body(mut body) if !reply.stream => {
                if !matches!(
                    reply.endpoint,
                    Endpoint::CountTokens | Endpoint::InputTokens | Endpoint::Compact
                ) {
                    body.set_raw("model", reply.model.as_str());
                }
                let body = self.body.insert(body.to_json());
                self.gathered_bytes += body.len();
            }
            Piece::Opaque(text) => self.gathered_bytes += self.body.insert(text.to_owned()).len(),
            _ => return Err(ApiError::bad_reply("the engine did not honour `stream`")),
        }
        Ok(())
    }

    pub fn set_usage(&mut self, usage: Option<Usage>) {
        self.usage = usage;
    }

    /// Bytes held until the reply is complete.
    pub fn buffered(&self) -> usize {
        self.gathered_bytes
    }

    fn push_repeat(
        &mut self,
        reply: &Reply,
        data: &str,
        text: &str,
        out: &mut String,
    ) -> Result<(), ApiError> {
        // No JSON has this in it.
        const HOLE: &str = "\0";
        if self.stencil.is_none() {
            let mut chunk = Chunk::from_openai(Object::parse(data).unwrap_or_default(), false)?;
            chunk.choices[0].index = 0;
            if !reply.stream || reply.heading.is_some() {
                return self.push_chunk(reply, chunk, out);
            }
            let mut event = String::new();
            chunk.choices[0].delta.replace("content", HOLE);
            self.push_chunk(reply, chunk, &mut event)?;
            self.stencil = event
                .matches(HOLE)
                .next()
                .and_then(|hole| Stencil::cut(&event, hole));
        }

        if let Some(stencil) = &self.stencil {
            stencil.fill(text, out);
        }
        Ok(())
    }

    fn push_chunk(
        &mut self,
        reply: &Reply,
        mut chunk: Chunk,
        out: &mut String,
    ) -> Result<(), ApiError> {
        if let Some(heading) = &reply.heading {
            let begin = || Box::new(Translation::new(reply.endpoint, reply.stream));
            let translation = self.translation.get_or_insert_with(begin);
            for choice in &chunk.choices {
                translation.push(heading, choice, out);
            }
            self.gathered_bytes = translation.buffered();
            return Ok(());
        }

        for choice in &mut chunk.choices {
            self.repair(reply, choice)?;
        }
        if reply.stream && !chunk.choices.is_empty() {
            let first_choice = self.first_choice;
            let choices = chunk.choices.into_iter().map(|choice| Choice {
                index: first_choice + choice.index,
                ..choice
            });
            reply.write_event(out, choices, |out| chunk.extra.write_members(out));
            return Ok(());
        }

        self.extra.update(&chunk.extra);
        for mut choice in chunk.choices {
            let members = choice.delta.members().chain(choice.extra.members());
            self.gathered_bytes += members.map(|(_, raw)| raw.len()).sum::<usize>();
            self.gathered_bytes += choice.logprobs.as_deref().map_or(0, str::len);
            let state = &mut self.choices[choice.index];
            if chunk.is_whole
                && choice.delta.raw("content").is_some()
                && !choice.delta.is_set("tool_calls")
            {
                choice.index += self.first_choice;
                reply.write_choice(state.written.insert(String::new()), choice);
            } else {
                state.gathered.add(choice);
            }
        }
        Ok(())
    }

    fn repair(&mut self, reply: &Reply, choice: &mut Choice) -> Result<(), ApiError> {
        let state = &mut self.choices[choice.index];
        let first = !std::mem::replace(&mut state.started, true);
        let top = reply.top_logprobs.unwrap_or(usize::MAX);
        if reply.endpoint == Endpoint::Chat {
            if first && choice.delta.raw("role").is_none() {
                choice.delta.set("role", "assistant");
            } else if !first {
                choice.delta.remove("role");
            }
            number_tool_calls(&mut choice.delta);
            if reply.stream {
                state.hold_back_a_stop(choice);
            }
            choice.logprobs = choice
                .logprobs
                .take()
                .map(|raw| logprobs::as_chat(raw, top))
                .transpose()?;
            return Ok(());
        }

        choice.delta.remove("role");
        if first && let Some(prompt) = &self.echo {
            let text = choice
                .delta
                .raw("content")
                .and_then(string_body)
                .unwrap_or_default();
            let mut joined = to_raw(prompt);
            joined.insert_str(joined.len() - 1, text);
            choice.delta.set_raw("content", joined);
        }

        if first
            && reply.scores_prompt
            && !choice
                .logprobs
                .as_deref()
                .is_some_and(logprobs::covers_prompt)
        {
            let message =
                "it does not support prompt logprobs (`echo` with `logprobs`): its reply had none";
            return Err(ApiError::new(400, "unsupported_feature", message)
                .with_param("echo")
                .with_kind(ErrorKind::Unsupported));
        }

        if reply.keeps_logprobs {
            return Ok(());
        }
        let as_legacy = |raw| logprobs::as_legacy(raw, top, &mut state.text_offset);
        choice.logprobs = choice.logprobs.take().map(as_legacy).transpose()?;
        Ok(())
    }
}

/// A whole reply's tool calls have no `index`, and clients need one in a stream.
fn number_tool_calls(delta: &mut Object) {
    let Some(mut calls) = delta.get::<Vec<Object>>("tool_calls") else {
        return;
    };
    if calls.iter().all(|call| call.raw("index").is_some()) {
        return;
    }
    let numbered = calls.iter_mut().enumerate().map(|(index, call)| {
        call.set("index", index);
        call.to_json()
    });
    let numbered = format!("[{}]", numbered.collect::<Vec<_>>().join(","));
    delta.set_raw("tool_calls", numbered);
}
