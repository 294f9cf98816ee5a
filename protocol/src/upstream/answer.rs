//! When a reply's answer begins, which is after any reasoning.
//!
//! An engine without a reasoning parser leaves the thoughts in the text, between tags. Those count as
//! reasoning too, or that engine would seem to answer at once.

use std::time::Instant;

const OPENING_TAG: &str = "<think>";
const CLOSING_TAG: &str = "</think>";

#[derive(Debug, Default)]
pub(super) struct Answer {
    pub(super) follows_reasoning: bool,
    pub(super) began: Option<Instant>,
    tags: Tags,
}

#[derive(Debug, Default, PartialEq)]
enum Tags {
    #[default]
    Unseen,
    Open,
    Closed,
}

impl Answer {
    pub(super) fn tool_call(&mut self, now: Instant) {
        self.began.get_or_insert(now);
    }

    /// The text is still escaped as JSON.
    pub(super) fn text(&mut self, mut text: &str, now: Instant) {
        if self.tags != Tags::Closed && text.contains('<') {
            // Some templates put the opening tag in the prompt, so the closing one is the first sign.
            if let Some((_, rest)) = text.split_once(CLOSING_TAG) {
                self.follows_reasoning = true;
                self.tags = Tags::Closed;
                self.began = None;
                text = rest;
            } else if self.began.is_none() && text.contains(OPENING_TAG) {
                self.follows_reasoning = true;
                self.tags = Tags::Open;
            }
        }

        if self.began.is_none() && self.tags != Tags::Open && !is_blank(text) {
            self.began = Some(now);
        }
    }
}

fn is_blank(escaped: &str) -> bool {
    escaped.split("\\n").all(|line| line.trim().is_empty())
}
