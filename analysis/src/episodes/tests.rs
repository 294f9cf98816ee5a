//! Logs from a model of a gateway with three engines, in which one thing goes wrong for a minute.

use std::ops::Range;

use jiff::Timestamp;
use paceline_protocol::{Outcome, Record};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rand_distr::{Distribution, Exp, LogNormal};

use super::causes::Kind;
use super::{Episode, Traffic, find};

const LOG_SECONDS: f64 = 900.0;
const TROUBLE: Range<f64> = 400.0..460.0;
const RATE: f64 = 6.0;
const SECONDS_PER_PROMPT_TOKEN: f64 = 0.0005;
const SEEDS: Range<u64> = 0..20;

/// Each engine reads one prompt at a time, so a long one holds up those behind it.
struct Gateway {
    trouble: Option<Kind>,
    rng: ChaCha8Rng,
    free_at: [f64; 3],
    traffic: Traffic,
}

impl Gateway {
    fn episodes(trouble: Option<Kind>, seed: u64) -> Vec<Episode> {
        let mut gateway = Self {
            trouble,
            rng: ChaCha8Rng::seed_from_u64(seed),
            free_at: [0.0; 3],
            traffic: Traffic::default(),
        };
        let mut now = 0.0;
        while now < LOG_SECONDS {
            let rate = if gateway.has(Kind::ArrivalRate, now) {
                7.0 * RATE
            } else {
                RATE
            };
            now += Exp::new(rate).unwrap().sample(&mut gateway.rng);
            gateway.serve(now);
        }
        find(gateway.traffic)
    }

    fn has(&self, kind: Kind, now: f64) -> bool {
        self.trouble == Some(kind) && TROUBLE.contains(&now)
    }

    fn around(&mut self, median: f64, spread: f64) -> f64 {
        LogNormal::new(median.ln(), spread)
            .unwrap()
            .sample(&mut self.rng)
    }

    fn serve(&mut self, mut now: f64) {
        let mut engine = self.rng.random_range(0..3);
        let at = |seconds: f64| Timestamp::from_millisecond((seconds * 1e3) as i64).unwrap();
        let mut record = Record::new(String::new(), "", "m", at(now));
        record.key = Some(["web", "app"][self.rng.random_range(0..2)].to_owned());
        let arrived = now;
        if self.has(Kind::Retries, now) && engine == 0 {
            let mut failed = record.clone();
            "e0".clone_into(&mut failed.backend);
            failed.outcome = Outcome::Error;
            self.traffic.add(&failed);
            now += 2.0;
            engine = self.rng.random_range(1..3);
            record.retry = Some(1);
            record.started_at = at(now);
        }

        let is_culprit = self.has(Kind::PromptTokens, now) && self.rng.random_bool(0.08);
        let mut prompt = self.around(800.0, 0.5);
        let mut cached = if self.has(Kind::CacheHits, now) {
            0.0
        } else {
            0.8 * prompt
        };
        if is_culprit {
            (prompt, cached) = (8000.0, 0.0);
            record.key = Some("batch".to_owned());
        }
        let queued = if self.has(Kind::Queueing, now) {
            self.around(2.0, 0.5)
        } else {
            0.0
        };
        let slowdown = if self.has(Kind::Backend, now) && engine == 1 {
            5.0
        } else {
            1.0
        };
        let work = (prompt - cached) * SECONDS_PER_PROMPT_TOKEN * self.around(slowdown, 0.2);
        self.free_at[engine] = self.free_at[engine].max(arrived) + work;

        let ttft = self.free_at[engine] - arrived + queued + 0.02;
        record.backend = format!("e{engine}");
        record.prompt_tokens = Some(prompt as u32);
        record.cached_tokens = Some(cached as u32);
        record.output_tokens = Some(self.around(100.0, 0.7) as u32);
        record.queue_ms = Some((now - arrived + queued) * 1e3);
        record.ttft_ms = (!is_culprit).then_some(ttft * 1e3);
        record.tpot_ms = (!is_culprit).then(|| self.around(20.0, 0.15));
        record.e2e_ms = Some(ttft * 1e3 + 2000.0);
        self.traffic.add(&record);
    }
}

#[test]
fn the_planted_cause_is_named_first_with_its_time_and_its_culprit() {
    for (kind, culprit) in [
        (Kind::ArrivalRate, None),
        (Kind::PromptTokens, Some("batch")),
        (Kind::Backend, Some("e1")),
        (Kind::Queueing, None),
        (Kind::CacheHits, None),
        (Kind::Retries, Some("e0")),
    ] {
        let is_right = |&seed: &u64| {
            let episodes = Gateway::episodes(Some(kind), seed);
            let is_it = |episode: &Episode| {
                let start = episode.start.as_second() as f64;
                let is_planted = |cause: &super::Cause| {
                    cause.kind == kind
                        && cause.subject.values().next().map(String::as_str) == culprit
                };
                (TROUBLE.start - 15.0..TROUBLE.end).contains(&start)
                    && episode.causes.first().is_some_and(is_planted)
            };
            !episodes.is_empty() && episodes.iter().all(is_it)
        };
        let right = SEEDS.filter(is_right).count();
        println!("{kind:?}: {right} of 20");
        assert!(right >= 18, "{kind:?}: {right} of 20");
    }
}

#[test]
fn a_quiet_log_has_no_episode() {
    let quiet = SEEDS
        .filter(|&seed| Gateway::episodes(None, seed).is_empty())
        .count();
    println!("quiet: {quiet} of 20");
    assert!(quiet >= 19, "{quiet} of 20");
}
