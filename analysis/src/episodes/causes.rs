//! What differed during an episode from the rest of the log.

use std::collections::BTreeMap;

use serde::Serialize;

use super::totals::{Breakdown, Moments, Source, Totals};
use super::traffic::{Traffic, Try, Wait};
use super::usual::{UsualRanges, quantile};
use super::words::{amount, duration};
use crate::digits::tidy;

/// A figure differs if it is this many times the usual one, and this many standard errors from it.
const NOTABLE_RATIO: f64 = 1.4;
const STANDARD_ERRORS: f64 = 4.0;
/// A key or a model is named if it brought this share of the extra load, and twice its usual share.
const MAIN_SHARE: f64 = 0.6;
const FEWEST_REQUESTS: f64 = 5.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Kind {
    Retries,
    ArrivalRate,
    PromptTokens,
    OutputTokens,
    CacheHits,
    Backend,
    Queueing,
}

#[derive(Clone, Debug, Serialize)]
pub(super) struct Cause {
    pub(super) kind: Kind,
    /// The key, model or backend that it was mostly about.
    #[serde(flatten)]
    pub(super) subject: BTreeMap<&'static str, String>,
    during: f64,
    /// For a backend, that of its peers at the time.
    usual: f64,
    pub(super) sentence: String,
}

impl Cause {
    fn new(kind: Kind, during: f64, usual: f64, sentence: String) -> Self {
        Self {
            kind,
            subject: BTreeMap::new(),
            during: tidy(during),
            usual: tidy(usual),
            sentence,
        }
    }

    /// By how much it multiplied the engines' work.
    fn weight(&self) -> f64 {
        match self.kind {
            Kind::CacheHits => (1.0 - self.during) / (1.0 - self.usual),
            _ => self.during / self.usual,
        }
    }
}

pub(super) struct Contrast<'a> {
    pub(super) traffic: &'a Traffic,
    pub(super) ranges: &'a UsualRanges,
    pub(super) wait: Wait,
    /// Of the episode itself.
    pub(super) tries: &'a [Try],
    /// With the moments before it, in which what set it off arrived.
    pub(super) during: Breakdown,
    pub(super) usual: &'a Breakdown,
}

impl Contrast<'_> {
    /// The likeliest first. More work slows a backend, and a slow backend fills the queue, so they come in that order.
    pub(super) fn causes(&self) -> Vec<Cause> {
        let of_work = [
            self.arrival_rate(),
            self.lengths(Kind::PromptTokens, "prompts", |it| it.prompt_tokens),
            self.lengths(Kind::OutputTokens, "replies", |it| it.output_tokens),
            self.cache_hits(),
        ];
        let mut of_work: Vec<Cause> = of_work.into_iter().flatten().collect();
        of_work.sort_by(|first, second| second.weight().total_cmp(&first.weight()));

        let retries = self.retries().into_iter();
        retries
            .chain(of_work)
            .chain(self.backend())
            .chain(self.queueing())
            .collect()
    }

    fn arrival_rate(&self) -> Option<Cause> {
        let usual = self.usual.all.requests / self.usual.seconds;
        let during = self.during.all.requests / self.during.seconds;
        let standard_error = (usual / self.during.seconds).sqrt();
        let sentence = format!(
            "{} requests a second arrived, against {} usually",
            amount(during),
            amount(usual)
        );
        let mut cause = Cause::new(Kind::ArrivalRate, during, usual, sentence);
        self.name_the_source(&mut cause, |it| it.requests);
        is_higher(during, usual, standard_error).then_some(cause)
    }

    /// The wait behind other requests grows with the squares of their lengths, so a few long ones count.
    fn lengths(&self, kind: Kind, what: &str, pick: fn(Totals) -> Moments) -> Option<Cause> {
        let usual = pick(self.usual.all);
        let during = pick(self.during.all);
        let is_beyond_chance =
            during.mean() > usual.mean() + STANDARD_ERRORS * usual.standard_error(during.count);
        let is_notable = during.root_mean_square() > NOTABLE_RATIO * usual.root_mean_square();
        if !(is_beyond_chance && is_notable) {
            return None;
        }

        let sentence = format!(
            "{what} had {} tokens on average, against {} usually",
            amount(during.mean()),
            amount(usual.mean())
        );
        let mut cause = Cause::new(kind, during.mean(), usual.mean(), sentence);
        if let Some(theirs) = self.name_the_source(&mut cause, |it| pick(it).squares) {
            cause.sentence += &format!(", which had {}", amount(pick(theirs).mean()));
        }
        Some(cause)
    }

    fn cache_hits(&self) -> Option<Cause> {
        let usual = self.usual.all.cached_share;
        let during = self.during.all.cached_share;
        let sentence = format!(
            "{:.0}% of a prompt came from the cache, against {:.0}% usually",
            100.0 * during.mean(),
            100.0 * usual.mean()
        );
        let missed = |share: Moments| 1.0 - share.mean();
        let differs = is_higher(
            missed(during),
            missed(usual),
            usual.standard_error(during.count),
        );
        differs.then(|| Cause::new(Kind::CacheHits, during.mean(), usual.mean(), sentence))
    }

    /// Names the key, or else the model, that brought most of the extra load.
    fn name_the_source(&self, cause: &mut Cause, load: impl Fn(Totals) -> f64) -> Option<Totals> {
        let extra =
            |during, usual| load(during) / self.during.seconds - load(usual) / self.usual.seconds;
        let of_all = extra(self.during.all, self.usual.all);
        let main = self.during.by_source.iter().find(|&(&source, &during)| {
            let usual = self.usual.of_source(source);
            let usual_share = load(usual) / load(self.usual.all);
            let least = MAIN_SHARE.max(2.0 * usual_share).min(0.9);
            of_all > 0.0 && usual_share < 0.75 && extra(during, usual) / of_all >= least
        });
        let (&source, &totals) = main?;
        let (what, number) = match source {
            Source::Key(number) => ("key", number),
            Source::Model(number) => ("model", number),
        };
        let name = self.traffic.name(number);
        cause.sentence += &format!(
            ", mostly from the {} requests of {what} `{name}`",
            totals.requests
        );
        cause.subject.insert(what, name.to_owned());
        Some(totals)
    }

    /// Only if they were a fair part of the slow requests.
    fn retries(&self) -> Option<Cause> {
        let share = |totals: Totals| totals.retries / totals.requests.max(1.0);
        let during = share(self.during.all);
        let usual = share(self.usual.all);
        let standard_error = (usual.max(0.01) / self.during.all.requests).sqrt();
        let slow_retries = self.slow().filter(|one| one.is_retry).count();
        if !is_higher(during, usual, standard_error) || slow_retries * 5 < self.slow().count() {
            return None;
        }

        let sentence = format!(
            "{:.0}% of requests were retried, against {:.0}% usually",
            100.0 * during,
            100.0 * usual
        );
        let mut cause = Cause::new(Kind::Retries, during, usual, sentence);
        let failed = self.tries.iter().filter(|one| one.has_failed);
        if let Some(backend) = majority(failed.map(|one| one.backend)) {
            let name = self.traffic.name(backend);
            cause.sentence += &format!(", mostly after failures on backend `{name}`");
            cause.subject.insert("backend", name.to_owned());
        }
        Some(cause)
    }

    /// Against the other backends of its models, and leaving out the gateway's queue and earlier tries.
    fn backend(&self) -> Option<Cause> {
        let own_wait_ms = |one: &Try| {
            let queued = if self.wait == Wait::Tpot {
                0.0
            } else {
                one.queue_ms
            };
            Some(one.wait_ms(self.wait).filter(|_| !one.is_retry)? - f64::from(queued))
        };
        let was_slow =
            |one: &&Try| own_wait_ms(one) > self.ranges.get(one, self.wait).map(|it| it.p95_ms);
        let timed = || self.tries.iter().filter(|one| own_wait_ms(one).is_some());
        let backend = majority(timed().filter(was_slow).map(|one| one.backend))?;
        let model = majority(
            timed()
                .filter(|one| one.backend == backend)
                .map(|one| one.model),
        );

        let alike = timed().filter(|one| model.is_none_or(|model| one.model == model));
        let (own, peers): (Vec<&Try>, Vec<&Try>) = alike.partition(|one| one.backend == backend);
        let slow_share =
            |all: &[&Try]| all.iter().copied().filter(was_slow).count() as f64 / all.len() as f64;
        let median =
            |all: &[&Try]| quantile(all.iter().copied().filter_map(own_wait_ms).collect(), 0.5);
        let stands_out = slow_share(&own) >= (2.0 * slow_share(&peers)).max(0.3)
            && median(&own) >= NOTABLE_RATIO * median(&peers);
        if (peers.len() as f64) < FEWEST_REQUESTS || !stands_out {
            return None;
        }

        let name = self.traffic.name(backend);
        let sentence = format!(
            "backend `{name}` took {} in the median, where its peers took {}",
            duration(median(&own)),
            duration(median(&peers))
        );
        let mut cause = Cause::new(Kind::Backend, median(&own), median(&peers), sentence);
        cause.subject.insert("backend", name.to_owned());
        Some(cause)
    }

    fn queueing(&self) -> Option<Cause> {
        let median = |pick: &dyn Fn(&Try) -> Option<f64>| {
            quantile(self.slow().filter_map(pick).collect(), 0.5)
        };
        let queued_ms = median(&|one| Some(one.queue_ms.into()));
        let extra_ms =
            median(&|one| Some(one.wait_ms(self.wait)? - self.ranges.get(one, self.wait)?.p50_ms));
        let sentence = format!(
            "the slow requests waited {} in the gateway's queue",
            duration(queued_ms)
        );
        let explains = self.wait != Wait::Tpot && queued_ms >= extra_ms / 2.0;
        explains.then(|| {
            Cause::new(
                Kind::Queueing,
                queued_ms,
                self.usual.all.queue_ms.mean(),
                sentence,
            )
        })
    }

    pub(super) fn slow(&self) -> impl Iterator<Item = &Try> {
        self.tries
            .iter()
            .filter(|one| self.ranges.is_slow(one, self.wait))
    }
}

fn is_higher(during: f64, usual: f64, standard_error: f64) -> bool {
    during > NOTABLE_RATIO * usual && during > usual + STANDARD_ERRORS * standard_error
}

/// The one that more than half are.
fn majority(numbers: impl Iterator<Item = u32>) -> Option<u32> {
    let mut counts = BTreeMap::<u32, usize>::new();
    for number in numbers {
        *counts.entry(number).or_default() += 1;
    }
    let all: usize = counts.values().sum();
    counts
        .into_iter()
        .find_map(|(number, count)| (2 * count > all).then_some(number))
}
