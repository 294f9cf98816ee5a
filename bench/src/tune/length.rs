//! How long a trial and a final round are.

use std::num::NonZero;
use std::time::Duration;

use paceline_run::profile::{Profile, Step, users};
use paceline_run::store::TrialLength;
use paceline_workload::{Forecast, Seed};

const FEWEST_TRIAL_REQUESTS: u64 = 6;
/// Of the time that a trial may take. The rest goes to the start, the answers, the warm-up and the drain.
const MEASURED_SHARE: f64 = 0.4;
const SHORTEST_TRIAL: Duration = Duration::from_millis(200);

/// Half a round.
pub(super) fn of_a_trial(profile: &Profile, forecast: &Forecast) -> TrialLength {
    let halved = |count: u64| (count / 2).max(fewest_requests(profile)).min(count);
    TrialLength {
        requests: forecast.counted(profile, heaviest(profile)).map(halved),
        duration: profile.load.duration.map(|duration| duration / 2),
    }
}

/// For the first trial, which has `time` for all its loads, and shows how much fits in that.
pub(super) fn within(time: Duration, wanted: TrialLength, profile: &Profile) -> TrialLength {
    let loads = profile.load.steps().len().max(1) as f64;
    let most = time.mul_f64(MEASURED_SHARE / loads).max(SHORTEST_TRIAL);
    TrialLength {
        duration: Some(wanted.duration.map_or(most, |wanted| wanted.min(most))),
        ..wanted
    }
}

/// What every later trial sends, if the `first` had time for only `finished` requests at some load.
pub(super) fn after_the_first(first: TrialLength, finished: u64, profile: &Profile) -> TrialLength {
    match first.requests {
        Some(wanted) if profile.load.duration.is_none() => TrialLength {
            requests: Some(finished.max(fewest_requests(profile)).min(wanted)),
            duration: None,
        },
        _ => first,
    }
}

/// One round, with prompts that no other stage has.
pub(super) fn trial_profile(profile: &Profile, length: TrialLength, stage: u32) -> Profile {
    let mut short = Profile {
        rounds: 1,
        precision: None,
        gate: None,
        ..with_length(profile, length)
    };
    short.seed = profile
        .seed
        .map(|seed| Seed(seed).with("stage", stage.into()).0 >> 32);
    short
}

/// At one load. Where the budget has `shortened` the trials, a round is at most twice as long as those.
pub(super) fn final_profile(
    profile: &Profile,
    forecast: &Forecast,
    load: Step,
    shortened: Option<TrialLength>,
) -> Profile {
    let mut profile = profile.clone();
    profile.load.keep(|step| step == load);
    let Some(trial) = shortened else {
        return profile;
    };
    let most = forecast.counted(&profile, load).unwrap_or(u64::MAX);
    let doubled = TrialLength {
        requests: trial.requests.map(|count| most.min(count * 2)),
        duration: trial.duration.map(|duration| duration * 2),
    };
    with_length(&profile, doubled)
}

fn with_length(profile: &Profile, length: TrialLength) -> Profile {
    let mut short = profile.clone();
    short.warmup = profile.warmup.or(Some(most_users(profile).max(2)));
    short.load.requests = length.requests.and_then(NonZero::new);
    short.load.duration = length.duration;
    short
}

fn heaviest(profile: &Profile) -> Step {
    let loads = profile.load.steps().into_iter();
    let heaviest = loads.max_by(|a, b| a.size().total_cmp(&b.size()));
    heaviest.unwrap_or_default()
}

fn most_users(profile: &Profile) -> u64 {
    users(&heaviest(profile)).unwrap_or(0) as u64
}

fn fewest_requests(profile: &Profile) -> u64 {
    FEWEST_TRIAL_REQUESTS.max(most_users(profile))
}
