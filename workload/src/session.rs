//! What a workload gives the bench to send. A lone prompt, a chat, and an agent with subagents are all sessions.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use crate::request::Body;
use crate::seed::Seed;
use crate::tree::{Branch, PromptTree};

pub struct Session {
    /// Each waits only for earlier ones.
    pub turns: Vec<Turn>,
    /// For routers. `None` for a lone request.
    pub id: Option<u64>,
    /// What an engine should have cached before a user's first session.
    pub(crate) context: Option<Turn>,
}

/// One request of a session. Its prompt is written only when it is needed, since a long session's would fill the memory.
#[derive(Clone)]
pub struct Turn {
    pub link: Link,
    pub output_tokens: u32,
    /// Its position among the models that the file names.
    pub model: Option<usize>,
    /// `None` leaves the engine's cache alone.
    pub cache_scope: Option<CacheScope>,
    pub(crate) draft: Draft,
}

/// How a turn follows others, each named by its position in the session.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Link {
    pub waits_for: Vec<usize>,
    /// From the end of the last of those, or else from the session's start.
    pub pause: Duration,
    /// The turn whose prompt this one's opens with.
    pub(crate) continues: Option<usize>,
}

#[derive(Clone)]
pub(crate) enum Draft {
    Written(Box<Body>),
    /// Made-up words, from this seed.
    Branch(Arc<PromptTree>, Branch, Seed),
    /// A file's own text.
    Own {
        row: usize,
        /// Among the requests that were linked into the row.
        request: usize,
        /// Among the turns of that request's script.
        turn: usize,
        prefix_seed: Option<Seed>,
    },
}

/// Which earlier requests one may find in a prefix cache: those of the same scope.
#[derive(Clone, Copy)]
pub struct CacheScope {
    pub id: Seed,
    /// Whether any other request that came before can be in it.
    pub is_shared: bool,
}

impl Link {
    /// Of the turn at this position in a plain conversation.
    pub(crate) fn in_a_row(position: usize, pause: Duration) -> Self {
        let previous = position.checked_sub(1);
        Self {
            waits_for: previous.into_iter().collect(),
            pause: previous.map_or(Duration::ZERO, |_| pause),
            continues: previous,
        }
    }
}

impl Turn {
    pub(crate) fn new(link: Link, output_tokens: u32, draft: Draft) -> Self {
        Self {
            link,
            output_tokens,
            model: None,
            cache_scope: None,
            draft,
        }
    }
}

impl Session {
    /// The requests that put into a cache what the turns from `first` on would find there.
    pub fn primers(&self, first: usize) -> Vec<Turn> {
        let continued = self.turns[first..]
            .iter()
            .filter_map(|turn| turn.link.continues);
        let skipped: BTreeSet<usize> = continued.filter(|&position| position < first).collect();
        let skipped = skipped.into_iter().map(|position| &self.turns[position]);
        let primer = |(position, turn): (usize, &Turn)| Turn {
            link: Link::in_a_row(position, Duration::ZERO),
            output_tokens: 1,
            ..turn.clone()
        };
        self.context
            .iter()
            .chain(skipped)
            .enumerate()
            .map(primer)
            .collect()
    }
}
