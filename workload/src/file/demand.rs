//! How many of a file's rows a run takes.

use paceline_run::profile::Profile;

/// The fewest conversations in a batch of a warm-up that goes on until times level off.
pub const WARM_UP_BATCH: usize = 8;
/// About how many uncounted conversations a steady round has for each user.
const UNCOUNTED_PER_USER: u64 = 4;

/// How many rows the counted requests of a run take, if they never start over.
pub(crate) fn counted_rows(profile: &Profile) -> u64 {
    profile.base_requests().map_or(u64::MAX, |requests| {
        requests.saturating_mul(profile.most_rounds().into())
    })
}

/// Twice those that a run of a stated length takes, in case some are too long.
pub(crate) fn wanted_rows(profile: &Profile) -> u64 {
    profile.base_requests().map_or(0, |_| {
        counted_rows(profile)
            .saturating_add(spare_rows(profile))
            .saturating_mul(2)
    })
}

/// The rows that a run would like for its warm-up and its uncounted requests.
pub(crate) fn spare_rows(profile: &Profile) -> u64 {
    let load = &profile.load;
    let users = profile.load.most_users().max(WARM_UP_BATCH) as u64;
    let is_steady =
        load.search.is_some() || load.steps().into_iter().any(|step| load.is_steady(step));
    let per_round = if is_steady {
        UNCOUNTED_PER_USER * users
    } else {
        0
    };
    profile
        .warmup
        .unwrap_or(users)
        .saturating_add(per_round * u64::from(profile.most_rounds()))
}

/// Whether counted requests will send a row that has been sent before, from a file of this many.
pub(crate) fn goes_through_again(profile: &Profile, rows: u64) -> bool {
    let load = &profile.load;
    let rounds = profile.most_rounds();
    // Without a count, a round takes the whole file, or as much as it has time for.
    let per_round = profile
        .base_requests()
        .unwrap_or(if load.duration.is_some() {
            u64::MAX
        } else {
            rows
        });

    let starts_over = load.steps().len() != 1 || (rounds > 1 && !load.replay.is_empty());
    starts_over
        || per_round
            .saturating_mul(rounds.into())
            .saturating_add(spare_rows(profile).min(1))
            > rows
}
