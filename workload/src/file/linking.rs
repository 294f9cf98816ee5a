//! Finds the sessions in a capture: requests with one session id, or that go on from each other's messages.

use std::collections::HashMap;
use std::time::Duration;

use super::content::{Recorded, Row, Work};
use crate::session::Link;

/// A client may send its next request just before the gateway has noted the end of the last.
const OVERLAP_MICROS: i64 = 20_000;
/// No more requests than this are under way in one session, so the search for a turn's parents ends there.
const LOOK_BACK: usize = 256;

/// What may tie a row to others.
pub(super) struct Clues {
    pub(super) row: usize,
    /// In microseconds.
    pub(super) start: i64,
    pub(super) end: i64,
    pub(super) delay: Option<Duration>,
    pub(super) session: Option<String>,
    pub(super) history: Option<u64>,
    pub(super) earlier_history: Option<u64>,
}

struct Member<'a> {
    clues: &'a Clues,
    continues: Option<usize>,
    is_continued: bool,
    /// When the first of the requests that it goes on from began.
    thread_start: i64,
}

/// A session's number, and a position in it.
type Place = (usize, usize);

/// Puts each session in the place of its first request's row.
pub(super) fn link(rows: Vec<Row>, mut clues: Vec<Clues>) -> Vec<Row> {
    clues.sort_by_key(|clues| clues.start);
    let mut sessions = group(&clues);
    sessions.retain(|members| members.len() > 1);
    if sessions.is_empty() {
        return rows;
    }

    let mut rows: Vec<Option<Row>> = rows.into_iter().map(Some).collect();
    for members in sessions {
        let mut session = Recorded::default();
        let mut opening = None;
        for (position, member) in members.iter().enumerate() {
            if let Some(Row {
                line,
                at_micros,
                work: Work::Lone(request),
            }) = rows[member.clues.row].take()
            {
                opening.get_or_insert((line, at_micros));
                session.push(request, link_of(&members, position));
            }
        }
        rows[members[0].clues.row] = opening.map(|(line, at_micros)| Row {
            line,
            at_micros,
            work: Work::Session(session.into()),
        });
    }
    rows.into_iter().flatten().collect()
}

fn group(all: &[Clues]) -> Vec<Vec<Member<'_>>> {
    let mut sessions: Vec<Vec<Member>> = Vec::new();
    let mut by_name = HashMap::new();
    let mut by_history: HashMap<_, Vec<Place>> = HashMap::new();
    for clues in all {
        let name = clues.session.as_deref();
        let candidates = clues
            .earlier_history
            .and_then(|hash| by_history.get(&(name, hash)));
        // Users who open alike are told apart by who had been answered, and had not yet gone on.
        let likelihood = |&&(session, position): &&Place| {
            let member = &sessions[session][position];
            (
                member.has_ended_by(clues.start),
                !member.is_continued,
                member.clues.start,
            )
        };
        let recent = candidates.into_iter().flatten().rev().take(LOOK_BACK);
        let continued = recent.max_by_key(likelihood).copied();

        let session = match (continued, name) {
            (Some((session, _)), _) => session,
            (None, Some(name)) => *by_name.entry(name).or_insert(sessions.len()),
            (None, None) => sessions.len(),
        };
        sessions.resize_with(sessions.len().max(session + 1), Vec::new);
        let members = &mut sessions[session];
        let mut member = Member {
            clues,
            continues: None,
            is_continued: false,
            thread_start: clues.start,
        };
        if let Some((_, position)) = continued {
            members[position].is_continued = true;
            member.continues = Some(position);
            member.thread_start = members[position].thread_start;
        }

        if let Some(hash) = clues.history {
            by_history
                .entry((name, hash))
                .or_default()
                .push((session, members.len()));
        }
        members.push(member);
    }
    sessions
}

/// A turn waits for the one that it continues, and for the subagents that came and went in between.
/// One that continues none waits for the last to have ended.
fn link_of(members: &[Member], position: usize) -> Link {
    let Member {
        clues, continues, ..
    } = members[position];
    let recent = position.saturating_sub(LOOK_BACK)..position;
    let ended = recent.filter(|&earlier| members[earlier].has_ended_by(clues.start));
    let waits_for: Vec<usize> = match continues {
        Some(continued) => {
            let is_subagents_last = |&earlier: &usize| {
                let member = &members[earlier];
                let began_since = members[continued].has_ended_by(member.thread_start);
                earlier > continued && began_since && !member.is_continued
            };
            [continued]
                .into_iter()
                .chain(ended.filter(is_subagents_last))
                .collect()
        }
        None => ended
            .max_by_key(|&earlier| members[earlier].clues.end)
            .into_iter()
            .collect(),
    };

    let ends = waits_for.iter().map(|&earlier| members[earlier].clues.end);
    let idle = clues.start - ends.fold(members[0].clues.start, i64::max);
    Link {
        pause: clues
            .delay
            .unwrap_or(Duration::from_micros(idle.max(0) as u64)),
        // Without messages to tell by, each turn is taken to go on from the last.
        continues: continues.or(waits_for
            .first()
            .copied()
            .filter(|_| clues.history.is_none())),
        waits_for,
    }
}

impl Member<'_> {
    fn has_ended_by(&self, time: i64) -> bool {
        self.clues.end <= time + OVERLAP_MICROS
    }
}
