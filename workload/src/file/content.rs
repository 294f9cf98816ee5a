//! What a file holds once it has been read: a row for each session.

use std::slice;

use xxhash_rust::xxh3::Xxh3;

use crate::own::literal::{Literal, Script};
use crate::session::Link;
use crate::tree::{Branch, NodeId};

/// Kept small: a trace has millions.
#[derive(Debug)]
pub(crate) struct Row {
    pub(crate) line: u32,
    /// 0 unless the file is replayed.
    pub(crate) at_micros: i64,
    pub(crate) work: Work,
}

#[derive(Debug)]
pub(crate) enum Work {
    Lone(Request),
    Session(Box<Recorded>),
}

/// A session that a trace recorded, or that was found in a capture.
#[derive(Debug, Default)]
pub(crate) struct Recorded {
    pub(crate) requests: Vec<Request>,
    /// One for each request.
    pub(crate) links: Vec<Link>,
}

#[derive(Debug)]
pub(crate) struct Request {
    /// 0 where the file does not say.
    pub(crate) output: u32,
    /// Its position among those that the file names.
    pub(crate) model: Option<u16>,
    pub(crate) content: Content,
}

#[derive(Debug)]
pub(crate) enum Content {
    Sizes(Sizes),
    Literal(Box<Literal>),
}

/// A prompt of which only the length is known, and perhaps what it shares with others.
#[derive(Debug)]
pub(crate) struct Sizes {
    pub(crate) prompt: u32,
    /// In the file's tree of prompts.
    pub(crate) node: Option<NodeId>,
    /// They give way to a `node` when the whole file has been read.
    pub(super) hashes: Option<Box<Hashes>>,
}

#[derive(Debug)]
pub(super) struct Hashes {
    /// 0 until it is known.
    pub(super) block_tokens: u32,
    pub(super) blocks: Box<[u32]>,
}

impl From<Script> for Content {
    fn from(script: Script) -> Self {
        Self::Literal(Box::new(Literal {
            script,
            lengths: Vec::new(),
            overlap: Default::default(),
        }))
    }
}

impl From<Branch> for Content {
    fn from(Branch { node, tokens }: Branch) -> Self {
        Self::Sizes(Sizes {
            prompt: tokens,
            node: Some(node),
            hashes: None,
        })
    }
}

impl Sizes {
    pub(crate) fn branch(&self) -> Option<Branch> {
        Some(Branch {
            node: self.node?,
            tokens: self.prompt,
        })
    }
}

impl Request {
    pub(crate) fn literal(&self) -> Option<&Literal> {
        match &self.content {
            Content::Literal(literal) => Some(literal),
            Content::Sizes(_) => None,
        }
    }

    pub(crate) fn sizes(&self) -> Option<&Sizes> {
        match &self.content {
            Content::Sizes(sizes) => Some(sizes),
            Content::Literal(_) => None,
        }
    }

    pub(super) fn sizes_mut(&mut self) -> Option<&mut Sizes> {
        match &mut self.content {
            Content::Sizes(sizes) => Some(sizes),
            Content::Literal(_) => None,
        }
    }
}

impl Recorded {
    /// Returns the turn's position.
    pub(super) fn push(&mut self, request: Request, link: Link) -> usize {
        self.requests.push(request);
        self.links.push(link);
        self.links.len() - 1
    }
}

impl Row {
    pub(crate) fn is_session(&self) -> bool {
        matches!(self.work, Work::Session(_))
    }

    /// There is at least one.
    pub(crate) fn requests(&self) -> &[Request] {
        match &self.work {
            Work::Lone(request) => slice::from_ref(request),
            Work::Session(session) => &session.requests,
        }
    }

    pub(crate) fn requests_mut(&mut self) -> &mut [Request] {
        match &mut self.work {
            Work::Lone(request) => slice::from_mut(request),
            Work::Session(session) => &mut session.requests,
        }
    }

    /// Empty for a lone request.
    pub(crate) fn links(&self) -> &[Link] {
        match &self.work {
            Work::Lone(_) => &[],
            Work::Session(session) => &session.links,
        }
    }

    /// Stored runs have the digest, so what goes into it must never change.
    pub(super) fn add_to_digest(&self, hasher: &mut Xxh3) {
        for request in self.requests() {
            hasher.update(&request.output.to_le_bytes());
            match &request.content {
                Content::Sizes(sizes) => {
                    let blocks = sizes.hashes.iter().flat_map(|hashes| &hashes.blocks);
                    for number in [sizes.prompt].iter().chain(blocks) {
                        hasher.update(&number.to_le_bytes());
                    }
                }
                Content::Literal(literal) => {
                    literal
                        .script
                        .visit_text(|text| hasher.update(text.as_bytes()));
                }
            }
        }

        for link in self.links() {
            hasher.update(&link.pause.as_micros().to_le_bytes());
            for &position in &link.waits_for {
                hasher.update(&(position as u64).to_le_bytes());
            }
        }
    }
}
