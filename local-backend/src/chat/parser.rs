//! Splits a reply's text, as it comes, into reasoning, content and tool calls.

use super::tools::Tools;

pub(super) const THINK: &str = "<think>";
pub(super) const THOUGHT: &str = "</think>";

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Piece {
    Reasoning(String),
    Content(String),
    /// Opens a call of the tool with this name.
    Call(String),
    Arguments(String),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Part {
    /// Nothing but whitespace has come.
    Start,
    Reasoning,
    Content,
    /// Before the end of a call's name.
    Name,
    Arguments {
        depth: usize,
        is_in_string: bool,
        is_escaped: bool,
    },
}

#[derive(Clone)]
pub(super) struct Parser {
    tools: Option<std::sync::Arc<Tools>>,
    may_think: bool,
    part: Part,
    /// Whether the part under way has given no text yet.
    is_fresh: bool,
    /// Whitespace next to a marker is no part of the text.
    follows_marker: bool,
    held: String,
}

impl Parser {
    pub(super) fn new(tools: Option<Tools>, may_think: bool, is_thinking: bool) -> Self {
        Self {
            tools: tools.map(Into::into),
            may_think,
            part: if is_thinking {
                Part::Reasoning
            } else {
                Part::Start
            },
            is_fresh: true,
            follows_marker: is_thinking,
            held: String::new(),
        }
    }

    pub(super) fn push(&mut self, text: &str, is_last: bool) -> Vec<Piece> {
        self.held.push_str(text);
        let mut pieces = Vec::new();
        while self.step(is_last, &mut pieces) {}
        pieces
    }

    /// Returns whether another part has begun.
    fn step(&mut self, is_last: bool, pieces: &mut Vec<Piece>) -> bool {
        let next = match self.part {
            Part::Start => self.start(is_last),
            Part::Reasoning => {
                let (text, has_ended) = self.text_before(&[THOUGHT], is_last);
                pieces.extend(text.map(Piece::Reasoning));
                has_ended.then_some(Part::Start)
            }
            Part::Content => {
                let form = self.tools.as_ref().map(|tools| tools.form);
                let openers = form
                    .filter(|form| !form.opens_reply)
                    .map_or(&[][..], |form| form.openers);
                let (text, has_ended) = self.text_before(openers, is_last);
                pieces.extend(text.map(Piece::Content));
                has_ended.then_some(Part::Name)
            }
            Part::Name => self.name().map(|name| {
                pieces.push(Piece::Call(name));
                Part::Arguments {
                    depth: 0,
                    is_in_string: false,
                    is_escaped: false,
                }
            }),
            Part::Arguments { .. } => {
                let (text, has_ended) = self.arguments();
                pieces.extend((!text.is_empty()).then_some(Piece::Arguments(text)));
                has_ended.then_some(Part::Name)
            }
        };
        if let Some(part) = next {
            self.part = part;
            self.is_fresh = true;
        }
        next.is_some()
    }

    fn start(&mut self, is_last: bool) -> Option<Part> {
        let form = self
            .tools
            .as_ref()
            .map(|tools| tools.form)
            .filter(|form| form.opens_reply);
        let call = form.map(|form| (form.openers[0], Part::Name));
        let thought = self.may_think.then_some((THINK, Part::Reasoning));
        let mut may_become_one = false;
        for (marker, part) in call.into_iter().chain(thought) {
            let text = self.held.trim_start();
            if let Some(rest) = text.strip_prefix(marker) {
                self.held = rest.to_owned();
                self.follows_marker = true;
                return Some(part);
            }
            may_become_one |= marker.starts_with(text);
        }
        (is_last || !may_become_one).then_some(Part::Content)
    }

    /// Takes the text that is sure to come before any of `markers`, and says whether one has come.
    fn text_before(&mut self, markers: &[&str], is_last: bool) -> (Option<String>, bool) {
        if self.is_fresh && self.follows_marker {
            self.held = self.held.trim_start().to_owned();
        }
        let held = &self.held;
        let found = markers
            .iter()
            .filter_map(|marker| Some((held.find(marker)?, marker.len())))
            .min();
        let may_open_one = |&start: &usize| {
            markers
                .iter()
                .any(|marker| marker.starts_with(&held[start..]))
        };
        let end = match found {
            Some((start, _)) => held[..start].trim_end().len(),
            None if is_last || markers.is_empty() => held.len(),
            None => {
                let doubtful = held
                    .char_indices()
                    .map(|(start, _)| start)
                    .find(may_open_one);
                held[..doubtful.unwrap_or(held.len())].trim_end().len()
            }
        };

        let text = held[..end].to_owned();
        self.held
            .drain(..found.map_or(end, |(start, length)| start + length));
        self.is_fresh &= text.is_empty();
        self.follows_marker |= found.is_some();
        (Some(text).filter(|text| !text.is_empty()), found.is_some())
    }

    /// The grammar has seen to it that it is one of the tools'.
    fn name(&mut self) -> Option<String> {
        let tools = self.tools.as_ref()?;
        let (before, rest) = self.held.split_once(tools.form.after_name)?;
        let names = tools.offered.iter().map(|tool| &tool.name);
        let name = names
            .filter(|name| before.ends_with(*name))
            .max_by_key(|name| name.len())?;
        self.held = rest.to_owned();
        Some(name.clone())
    }

    /// Takes what has come of one JSON object, and says whether that is all of it.
    fn arguments(&mut self) -> (String, bool) {
        let Part::Arguments {
            depth,
            is_in_string,
            is_escaped,
        } = &mut self.part
        else {
            return (String::new(), true);
        };
        let last = self.held.bytes().position(|byte| {
            match byte {
                _ if std::mem::take(is_escaped) => {}
                b'\\' => *is_escaped = true,
                b'"' => *is_in_string = !*is_in_string,
                b'{' if !*is_in_string => *depth += 1,
                b'}' if !*is_in_string => *depth = depth.saturating_sub(1),
                _ => {}
            }
            *depth == 0
        });
        let end = last.map_or(self.held.len(), |last| {
            self.held.ceil_char_boundary(last + 1)
        });
        (self.held.drain(..end).collect(), last.is_some())
    }
}
