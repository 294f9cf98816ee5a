//! Settles each row's lengths, and leaves out the rows that some backend has no room for.

use paceline_catalog::SetupError;
use paceline_protocol::{Endpoint, check_vocabulary};
use paceline_run::profile::Profile;
use paceline_run::store::CacheUse;

use crate::conversation::raw;
use crate::file::demand::{counted_rows, goes_through_again, spare_rows};
use crate::file::{Content, DataFile, Row};
use crate::own::literal::{self, Literal, Script};
use crate::own::sharing::{self, Overlap};
use crate::rows::constraints::Constraints;
use crate::seed::Seed;

/// Beyond this many rows, only those that might overflow are tokenized, so that a run starts soon.
const MAX_ROWS_COUNTED: usize = 10_000;
/// More than any chat template adds.
const TEMPLATE_ALLOWANCE: u64 = 512;

pub(crate) struct UsableRows {
    pub(crate) rows: Vec<Row>,
    /// How many were passed over on the way to them.
    pub(crate) skipped: u64,
    /// `None` without any text of the file's own.
    pub(crate) cache_use: Option<CacheUse>,
}

pub(crate) async fn usable_rows(
    file: DataFile,
    profile: &Profile,
    limits: &Constraints,
) -> Result<UsableRows, SetupError> {
    let spec = &profile.workload;
    let context = limits.context.map_or(u64::MAX, u64::from);
    let needed = counted_rows(profile).saturating_add(spare_rows(profile));
    let mut rows = file.rows;
    let mut kept = 0;
    let mut skipped = 0;
    let counts_all = needed.min(rows.len() as u64) <= MAX_ROWS_COUNTED as u64;
    // Twice as many, in case some are too long.
    let likely = (needed.saturating_mul(2).min(rows.len() as u64)) as usize;
    let cache_use = settle_cache_use(&mut rows[..likely], counts_all, profile, limits);
    let prefix_seed = (cache_use == Some(CacheUse::WithinPrefixedRounds)).then_some(Seed(0));
    let rng = &mut Seed(profile.seed.unwrap_or(0))
        .with("output lengths", 0)
        .rng();
    for position in 0..rows.len() {
        if kept as u64 == needed {
            break;
        }
        let row = &mut rows[position];
        let own_output =
            Some(row.output).filter(|&length| length > 0 && spec.output_tokens.is_none());
        let fits = match &mut row.content {
            Content::Sizes(sizes) => {
                row.output = own_output.unwrap_or_else(|| spec.output_lengths().draw(rng));
                let output = if !spec.default_endpoint().generates() {
                    0
                } else {
                    row.output
                };
                u64::from(sizes.prompt) + u64::from(output) <= context
            }
            Content::Literal(literal) => {
                let mut outputs = Vec::new();
                for turn in 0..literal.turn_count() {
                    let tokenizer = limits.tokenizer.as_ref().filter(|_| counts_all);
                    let stated = literal.script.stated_output(turn).or(own_output);
                    let own = match stated {
                        _ if spec.output_tokens.is_some() => None,
                        // A limit on the last turn says nothing of the earlier ones.
                        Some(_)
                            if turn + 1 == literal.turn_count()
                                || !matches!(literal.script, Script::Transcript { .. }) =>
                        {
                            stated
                        }
                        _ => literal.reply_length(turn, tokenizer).await.or(stated),
                    };
                    outputs.push(own.unwrap_or_else(|| spec.output_lengths().draw(rng)));
                }
                let longest =
                    measure(literal, outputs, prefix_seed, counts_all, profile, limits).await;
                longest.map_err(|problem| {
                    SetupError::new(format!("{}:{}", file.name, row.line), problem)
                })? <= context
            }
        };
        if fits {
            rows.swap(kept, position);
            kept += 1;
        } else {
            skipped += 1;
        }
    }
    if kept == 0 {
        return Err(SetupError::new(
            file.name,
            format!(
                "all {skipped} rows are too long for the shortest context among the backends, {context} \
                 tokens"
            ),
        ));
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
        .filter_map(|row| match &mut row.content {
            Content::Literal(literal) => Some(literal),
            Content::Sizes(_) => None,
        })
        .collect();
    literals.first()?;
    // An encoder has no cache.
    literals.retain(|literal| literal.script.endpoint(&profile.workload).generates());
    let overlaps = sharing::overlaps(
        literals.iter().map(|literal| literal.script.leading_text()),
        is_thorough,
    );
    literals
        .iter_mut()
        .zip(overlaps)
        .for_each(|(literal, overlap)| literal.overlap = overlap);
    let shares = literals
        .iter()
        .any(|literal| literal.overlap != Overlap::None || literal.turn_count() > 1);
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

/// Fills in the row's lengths, and returns the most tokens that any of its turns needs.
async fn measure(
    literal: &mut Literal,
    outputs: Vec<u32>,
    prefix_seed: Option<Seed>,
    always_count: bool,
    profile: &Profile,
    limits: &Constraints,
) -> Result<u64, String> {
    let at_most = literal.script.bytes() as u64
        + outputs.iter().map(|&length| u64::from(length)).sum::<u64>()
        + TEMPLATE_ALLOWANCE;
    let tokenizer = limits.tokenizer.as_ref().filter(|_| {
        always_count
            || limits
                .context
                .is_some_and(|context| at_most > context.into())
    });
    let mut longest = 0;
    for (turn, output) in outputs.into_iter().enumerate() {
        let (endpoint, body) = literal.body(turn, &profile.workload, prefix_seed);
        let prompts = literal::parse(endpoint, raw(&body).get())?.prompts;
        check_vocabulary(
            endpoint.input_key(),
            &prompts,
            limits.vocabulary.unwrap_or(u32::MAX),
        )
        .map_err(|error| error.message)?;
        let (tokens, is_exact) = literal::count(&prompts, &body, tokenizer).await;
        // Another API renders its messages in its own way.
        literal.lengths.push((
            Some(tokens).filter(|_| is_exact && endpoint != Endpoint::Messages),
            output,
        ));
        longest = longest.max(
            u64::from(tokens)
                + if !endpoint.generates() {
                    0
                } else {
                    output.into()
                },
        );
    }
    Ok(longest)
}
