//! One of several processes that send a run's load together. Each takes a share of the same seeded
//! requests, and a timetable keeps them on the same backend and round with no coordinator.

use std::time::{Duration, Instant};

use humantime_serde::re::humantime::parse_duration;
use jiff::Timestamp;
use jiff::fmt::rfc2822::DateTimeParser;
use paceline_catalog::{Link, SetupError};
use paceline_run::profile::Profile;
use paceline_run::store::Shard;
use reqwest::Method;

/// The variables with this process's number and with how many there are. Slurm sets its second only
/// under `srun`; Kubernetes has none, so the Job must.
const SCHEDULERS: [[&str; 2]; 2] = [
    ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS"],
    ["JOB_COMPLETION_INDEX", "PACELINE_SHARDS"],
];

#[derive(clap::Args, Clone, Debug, Default)]
#[command(next_help_heading = "Load from several machines")]
pub struct Sharding {
    /// Send share I of N, counting from 0 [default: from Slurm or a Kubernetes indexed Job]
    #[arg(long, value_name = "I/N")]
    shard: Option<Shard>,
    /// When the first measurement begins: RFC 3339, or seconds since 1970
    #[arg(long, value_name = "TIME", value_parser = parse_time, requires = "turn_every")]
    start_at: Option<Timestamp>,
    /// From the start of one measurement to the next; longer than any measurement takes
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, requires = "start_at")]
    turn_every: Option<Duration>,
}

fn parse_time(text: &str) -> Result<Timestamp, jiff::Error> {
    text.parse()
        .map_or_else(|_| text.parse(), Timestamp::from_second)
}

impl Sharding {
    /// Takes the shard from the scheduler, unless `--shard` gave it. All of a job's tasks have the
    /// same arguments, so this then returns a subfolder for this one's run.
    pub fn ask_scheduler(&mut self) -> Result<Option<String>, SetupError> {
        if self.shard.is_some() {
            return Ok(None);
        }
        for [index, count] in SCHEDULERS {
            match [index, count].map(std::env::var) {
                [Ok(own), Ok(all)] => {
                    let shard: Shard = format!("{own}/{all}")
                        .parse()
                        .map_err(|problem| SetupError::new(format!("{index}/{count}"), problem))?;
                    self.shard = Some(shard).filter(|&shard| shard != Shard::WHOLE);
                    return Ok(self.shard.map(|shard| format!("shard-{}", shard.index)));
                }
                [Ok(_), Err(_)] if count == "PACELINE_SHARDS" => {
                    return Err(SetupError::new(
                        count,
                        "must be set to the indexed Job's `completions`",
                    ));
                }
                _ => {}
            }
        }
        Ok(None)
    }

    #[doc(hidden)]
    pub fn shard(&self) -> Shard {
        self.shard.unwrap_or(Shard::WHOLE)
    }

    /// When the measurement that follows `measurements_done` others begins, if there is a timetable.
    pub(crate) fn start_of(&self, measurements_done: u64) -> Option<Timestamp> {
        self.start_at?
            .checked_add(
                self.turn_every?
                    .checked_mul(measurements_done.try_into().ok()?)?,
            )
            .ok()
    }

    /// Refuses what shards cannot do together, and gives them one seed.
    #[doc(hidden)]
    pub fn settle(&self, profile: &mut Profile) -> Result<(), SetupError> {
        if self.start_at.is_some_and(|start| start < Timestamp::now()) {
            return Err(SetupError::new("--start-at", "has passed already"));
        }

        let count = u64::from(self.shard().count.get());
        if count == 1 {
            return Ok(());
        }
        profile.seed = profile
            .seed
            .or(self.start_at.map(|start| start.as_second().unsigned_abs()));
        let decides_alone = "needs every shard's results, which one shard does not have".to_owned();
        let too_few = format!("must be at least the number of shards, {count}");
        let faults = [
            (
                "seed",
                profile.seed.is_none(),
                "must be the same for all shards: give it, or --start-at".to_owned(),
            ),
            (
                "precision",
                profile.precision.is_some(),
                decides_alone.clone(),
            ),
            (
                "load.search",
                profile.load.search.is_some(),
                decides_alone.clone(),
            ),
            ("gate", profile.gate.is_some(), decides_alone),
            (
                "load.requests",
                profile.load.steps().into_iter().any(|load| {
                    profile
                        .requests(load)
                        .is_some_and(|requests| requests < count)
                }),
                too_few.clone(),
            ),
            (
                "load.concurrency",
                profile.load.steps().iter().any(|load| {
                    load.concurrency
                        .is_some_and(|streams| (streams as u64) < count)
                }),
                too_few,
            ),
        ];

        faults
            .into_iter()
            .find(|(_, holds, _)| *holds)
            .map_or(Ok(()), |(key, _, problem)| Err(profile.error(key, problem)))
    }
}

/// How far this machine's clock is ahead of a server's, in milliseconds. A `Date` header counts
/// whole seconds, so this waits to see it tick.
pub async fn clock_offset_ms(link: &Link) -> Option<f64> {
    const PATIENCE: Duration = Duration::from_secs(3);
    let ask = async || {
        let response = link
            .request(Method::GET, "/v1/models")
            .timeout(PATIENCE)
            .send()
            .await
            .ok()?;
        DateTimeParser::new()
            .parse_timestamp(response.headers().get("date")?.as_bytes())
            .ok()
    };

    let began = Instant::now();
    let first = ask().await?;
    while began.elapsed() < PATIENCE {
        tokio::time::sleep(Duration::from_millis(20)).await;
        let date = ask().await?;
        if date != first {
            return Some(Timestamp::now().duration_since(date).as_millis() as f64);
        }
    }
    None
}
