//! How long a run is likely to take, and how much warm-up its work can bear.

use std::time::Duration;

use paceline_run::profile::{Profile, SearchRange, Step, users};

use super::size::SessionSize;
use crate::file::DataFile;

/// The warm-up may take this share of the counted work that follows it.
const WARM_UP_SHARE: f64 = 0.25;
/// Or this many tokens, which is little for any engine.
const WARM_UP_TOKENS: f64 = 16_384.0;
/// About how many loads a bisection tries.
const SEARCHED_LOADS: usize = 7;
/// The requests that each user sends to bring a steady load up and to keep it there.
const UNCOUNTED_TURNS: f64 = 2.0;
/// A rate's lead-in and its end take about this many sessions' time.
const RATE_MARGIN: f64 = 4.0;

/// As one user sees it.
#[derive(Clone, Copy, Debug)]
pub struct Speed {
    pub prompt_tokens_per_s: f64,
    pub output_tokens_per_s: f64,
}

impl Speed {
    /// For a plan that has reached no engine.
    pub const ASSUMED: Self = Self {
        prompt_tokens_per_s: 2000.0,
        output_tokens_per_s: 50.0,
    };
}

#[derive(Clone, Copy, Debug)]
pub struct Forecast {
    /// `None` where each load's lengths give it.
    size: Option<SessionSize>,
    rows: Option<u64>,
    /// Between two sessions of a replay at its own speed.
    gap_seconds: f64,
}

impl Forecast {
    pub fn new(profile: &Profile, file: Option<&DataFile>) -> Self {
        let has_own_lengths = file.is_some() || profile.workload.agent;
        Self {
            size: has_own_lengths.then(|| SessionSize::of(&profile.workload, file)),
            rows: file.map(|file| file.row_count() as u64),
            gap_seconds: file.map_or(0.0, |file| {
                file.period().as_secs_f64() / file.row_count() as f64
            }),
        }
    }

    /// What a round counts: sessions, or in a window turns. `None` where only a duration limits it.
    pub fn counted(&self, profile: &Profile, load: Step) -> Option<u64> {
        // A trace whose rows all come at once cannot fill a duration.
        let cannot_loop = load.replay.is_some() && self.gap_seconds == 0.0;
        let whole_file = self
            .rows
            .filter(|_| profile.load.duration.is_none() || cannot_loop);
        profile.requests(load).or(whole_file)
    }

    /// Whether a replay goes through its trace more than once.
    pub fn loops(&self, profile: &Profile) -> bool {
        let rows = self.rows.unwrap_or(u64::MAX) as f64;
        let loads = loads(profile);
        let mut replays = loads.iter().filter(|load| load.replay.is_some());
        replays.any(|&load| self.scheduled(profile, load) > rows)
    }

    /// The time that all the measurements take, and the speeds that this rests on.
    pub fn in_words(&self, profile: &Profile, backends: usize, speed: Speed) -> String {
        let of_one = self.time(profile, speed);
        let time = match of_one.as_secs_f64() * backends as f64 {
            seconds @ ..100.0 => format!("{:.0} s", seconds.max(1.0)),
            seconds @ ..6000.0 => format!("{:.0} min", seconds / 60.0),
            seconds => format!("{:.1} h", seconds / 3600.0),
        };
        let mut speeds = format!("{:.0} prompt", speed.prompt_tokens_per_s);
        if self.size(profile, Step::default()).output > 1.0 {
            speeds += &format!(" and {:.0} output", speed.output_tokens_per_s);
        }
        format!("about {time}, at {speeds} tokens/s")
    }

    /// Of the measurements of one backend.
    fn time(&self, profile: &Profile, speed: Speed) -> Duration {
        let of_round: f64 = loads(profile)
            .iter()
            .map(|&load| self.seconds(profile, load, speed))
            .sum();
        Duration::try_from_secs_f64(of_round * f64::from(profile.rounds)).unwrap_or(Duration::MAX)
    }

    /// The most requests that a warm-up should send before this many rounds at `load`.
    pub fn warm_up_requests(&self, profile: &Profile, load: Step, rounds: u32) -> u64 {
        let size = self.size(profile, load);
        let mut of_each = size.new_tokens + size.output;
        if profile.load.is_windowed(load) {
            of_each /= size.turns;
        }
        let by_time = || {
            profile.load.duration.unwrap_or_default().as_secs_f64()
                * Speed::ASSUMED.prompt_tokens_per_s
        };
        let of_round = self
            .counted(profile, load)
            .map_or_else(by_time, |count| count as f64 * of_each);
        let allowed = WARM_UP_TOKENS.max(WARM_UP_SHARE * of_round * f64::from(rounds));
        ((allowed / size.first_prompt.max(1.0)) as u64).max(1)
    }

    fn size(&self, profile: &Profile, load: Step) -> SessionSize {
        let made_up = || SessionSize::of(&profile.workload.shaped(load.shape), None);
        self.size.unwrap_or_else(made_up)
    }

    /// How many sessions a rate or a replay starts.
    fn scheduled(&self, profile: &Profile, load: Step) -> f64 {
        let count = self
            .counted(profile, load)
            .map_or(f64::INFINITY, |count| count as f64);
        count.min(limit_seconds(profile) / self.gap(load))
    }

    fn gap(&self, load: Step) -> f64 {
        load.rate
            .map_or(self.gap_seconds / load.replay.unwrap_or(1.0), f64::recip)
    }

    fn seconds(&self, profile: &Profile, load: Step, speed: Speed) -> f64 {
        let size = self.size(profile, load);
        let work =
            size.new_tokens / speed.prompt_tokens_per_s + size.output / speed.output_tokens_per_s;
        let mut session = work + size.pause_seconds / load.replay.unwrap_or(1.0);
        let is_steady = profile.load.is_steady(load);
        let Some(users) = users(&load) else {
            let margin = if is_steady { RATE_MARGIN } else { 1.0 };
            return self.scheduled(profile, load) * self.gap(load) + margin * session;
        };

        if profile.thinks_between_conversations(load) {
            session += profile.workload.think_time.as_secs_f64();
        }
        let turn = session / size.turns;
        let uncounted = if is_steady {
            UNCOUNTED_TURNS * turn
        } else {
            0.0
        };
        let count = self.counted(profile, load);
        let each = count.map_or(f64::INFINITY, |count| count.div_ceil(users as u64) as f64);
        if !profile.load.is_windowed(load) {
            return (each * session).min(limit_seconds(profile) + session) + uncounted;
        }
        let history = load.depth.map_or(size.prompts / size.turns, f64::from);
        history / speed.prompt_tokens_per_s + (each * turn).min(limit_seconds(profile)) + uncounted
    }
}

/// With stand-ins for those of a search.
fn loads(profile: &Profile) -> Vec<Step> {
    let spec = &profile.load;
    let mut loads = spec.steps();
    if let Some((lightest, heaviest)) = spec.search.map(SearchRange::sizes) {
        let middle = (lightest * heaviest).sqrt();
        for shape in spec.each_shape() {
            loads.extend([spec.searched(middle, shape); SEARCHED_LOADS]);
        }
    }
    loads
}

fn limit_seconds(profile: &Profile) -> f64 {
    profile
        .load
        .duration
        .map_or(f64::INFINITY, |duration| duration.as_secs_f64())
}
