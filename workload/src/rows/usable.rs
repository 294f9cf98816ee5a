//! Leaves out the rows that some backend has no room for.

use paceline_catalog::SetupError;
use paceline_run::profile::Profile;
use paceline_run::store::CacheUse;

use super::lengths::LengthCounter;
use crate::file::demand::{counted_rows, goes_through_again, spare_rows};
use crate::file::{Content, DataFile, Row};
use crate::own::sharing::{self, Overlap};
use crate::rows::constraints::Constraints;
use crate::seed::Seed;

/// Beyond this many rows, only those that might overflow are tokenized, so that a run starts soon.
const MAX_ROWS_COUNTED: usize = 10_000;

pub(crate) struct UsableRows {
    pub(crate) rows: Vec<Row>,
    /// How many were passed over on the way to them.
    pub(crate) skipped: u64,
    /// `None` without any text of the file's own.
    pub(crate) cache_use: Option<CacheUse>,
}

/// The first rows that fit every backend's context, as many as the run needs.
pub(crate) async fn usable_rows(
    file: DataFile,
    profile: &Profile,
    limits: &Constraints,
) -> Result<UsableRows, SetupError> {
    let mut rows = file.rows;
    let needed = counted_rows(profile).saturating_add(spare_rows(profile));
    let first_rows = rows.iter().take(needed as usize);
    let counts_all = first_rows
        .flat_map(Row::requests)
        .nth(MAX_ROWS_COUNTED)
        .is_none();

    // Twice as many, in case some are too long.
    let likely = needed.saturating_mul(2).min(rows.len() as u64) as usize;
    let cache_use = settle_cache_use(&mut rows[..likely], counts_all, profile, limits);
    let mut counter = LengthCounter {
        spec: &profile.workload,
        limits,
        counts_all,
        prefix_seed: (cache_use == Some(CacheUse::WithinPrefixedRounds)).then_some(Seed(0)),
        rng: Seed(profile.seed.unwrap_or(0))
            .with("output lengths", 0)
            .rng(),
    };

    let context = limits.context.map_or(u64::MAX, u64::from);
    let mut kept = 0;
    let mut skipped = 0;
    let mut longest = 0;
    for position in 0..rows.len() {
        if kept as u64 == needed {
            break;
        }

        let line = rows[position].line;
        let at_its_line = |problem| SetupError::new(format!("{}:{line}", file.name), problem);
        let tokens = counter
            .settle(&mut rows[position])
            .await
            .map_err(at_its_line)?;
        longest = longest.max(tokens);
        if tokens <= context {
            rows.swap(kept, position);
            kept += 1;
        } else {
            skipped += 1;
        }
    }

    if skipped > 0 {
        let mut problem =
            format!("too long for the shortest context among the backends, {context} tokens");
        if cache_use.is_none() {
            let scale = profile.workload.scale.unwrap_or(1.0);
            let fitting = (990.0 * scale * context as f64 / longest as f64).floor() / 1e3;
            problem += &format!("; --scale {fitting} would make them fit");
        }
        if kept == 0 {
            return Err(SetupError::new(
                file.name,
                format!("all {skipped} rows are {problem}"),
            ));
        }
        tracing::warn!("{}: {skipped} rows are skipped as {problem}", file.name);
    }
    rows.truncate(kept);
    Ok(UsableRows {
        rows,
        skipped,
        cache_use,
    })
}

/// Finds what the rows share, and from that what the engines' caches may keep.
fn settle_cache_use(
    rows: &mut [Row],
    is_thorough: bool,
    profile: &Profile,
    limits: &Constraints,
) -> Option<CacheUse> {
    let repeats = goes_through_again(profile, rows.len() as u64);
    let mut literals: Vec<_> = rows
        .iter_mut()
        .flat_map(Row::requests_mut)
        .filter_map(|request| match &mut request.content {
            Content::Literal(literal) => Some(literal),
            Content::Sizes(_) => None,
        })
        .collect();
    if literals.is_empty() {
        return None;
    }

    // An encoder has no cache.
    literals.retain(|literal| literal.script.endpoint(&profile.workload).generates());
    let overlaps = sharing::overlaps(
        literals.iter().map(|literal| literal.script.leading_text()),
        is_thorough,
    );
    for (literal, overlap) in literals.iter_mut().zip(overlaps) {
        literal.overlap = overlap;
    }

    let shares = literals
        .iter()
        .any(|literal| literal.overlap != Overlap::None || literal.turn_count() > 1);
    let shares = overlap_sessions(rows) || shares;
    // A capture's own engine has seen all of it once already.
    let is_seen_before = repeats || !profile.load.replay.is_empty();
    Some(match profile.workload.cache {
        Some(true) => CacheUse::Untouched,
        _ if !shares => CacheUse::Unneeded,
        Some(false) => CacheUse::Off,
        None if is_seen_before && limits.caches_without_salt => CacheUse::WithinPrefixedRounds,
        None => CacheUse::WithinRounds,
    })
}

/// An engine may have written the very reply that a linked request repeats, so nothing there is sure to be its own.
/// Returns whether there is any such request.
fn overlap_sessions(rows: &mut [Row]) -> bool {
    let sessions = rows.iter_mut().filter(|row| row.is_session());
    let mut found = false;
    for request in sessions.flat_map(Row::requests_mut) {
        if let Content::Literal(literal) = &mut request.content {
            literal.overlap = Overlap::Prefix { own_words: None };
            found = true;
        }
    }
    found
}
