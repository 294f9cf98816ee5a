//! The `[load]` table.

use std::num::NonZero;
use std::time::Duration;

use paceline_catalog::any_case;
use serde::{Deserialize, Deserializer, Serialize};

use super::{Over, SearchRange, Shape, Step};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct LoadSpec {
    #[serde(
        deserialize_with = "one_or_many",
        skip_serializing_if = "Vec::is_empty"
    )]
    pub concurrency: Vec<usize>,
    #[serde(
        deserialize_with = "one_or_many",
        skip_serializing_if = "Vec::is_empty"
    )]
    pub rate: Vec<f64>,
    #[serde(
        deserialize_with = "one_or_many",
        skip_serializing_if = "Vec::is_empty"
    )]
    pub replay: Vec<f64>,
    pub search: Option<SearchRange>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub shapes: Vec<Shape>,
    #[serde(
        deserialize_with = "one_or_many",
        skip_serializing_if = "Vec::is_empty"
    )]
    pub depth: Vec<u32>,
    /// Whether users join their sessions midway, and only a window of turns is counted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub window: Option<bool>,
    #[serde(deserialize_with = "any_case")]
    pub arrivals: Arrivals,
    pub burstiness: Option<f64>,
    /// Whether random arrivals are scaled so that each round has just the rate asked for.
    pub exact_rate: Option<bool>,
    pub steady: Option<bool>,
    pub requests: Option<NonZero<u64>>,
    #[serde(with = "humantime_serde")]
    pub duration: Option<Duration>,
    pub cancel: f64,
    #[serde(with = "humantime_serde")]
    pub cancel_after: Option<Duration>,
}

impl LoadSpec {
    /// The loads of the sweep. A search finds its own.
    pub fn steps(&self) -> Vec<Step> {
        let mut depths: Vec<_> = self.depth.iter().copied().map(Some).collect();
        if depths.is_empty() {
            depths.push(None);
        }

        let mut steps = Vec::new();
        for shape in self.each_shape() {
            for &depth in &depths {
                let loads = self.loads().into_iter();
                steps.extend(loads.map(|load| Step {
                    shape,
                    depth,
                    ..load
                }));
            }
        }
        steps
    }

    /// Drops the steps of the sweep that are not wanted.
    pub fn keep(&mut self, is_wanted: impl Fn(Step) -> bool) {
        let sizes: Vec<_> = self
            .steps()
            .into_iter()
            .filter(|&step| is_wanted(step))
            .map(Step::size)
            .collect();
        if self.rate.is_empty() && self.replay.is_empty() {
            self.concurrency
                .retain(|&users| sizes.contains(&(users as f64)));
        }
        self.rate.retain(|rate| sizes.contains(rate));
        self.replay.retain(|speed| sizes.contains(speed));
    }

    /// A lone `None` where lengths are not swept.
    pub fn each_shape(&self) -> impl Iterator<Item = Option<Shape>> {
        self.shapes
            .iter()
            .copied()
            .map(Some)
            .chain(self.shapes.is_empty().then_some(None))
    }

    /// The load of this size in a search.
    pub fn searched(&self, size: f64, shape: Option<Shape>) -> Step {
        match self.search.map(|range| range.over) {
            Some(Over::Users) => Step {
                concurrency: Some(size as usize),
                shape,
                ..Step::default()
            },
            Some(Over::Replicas) => Step {
                replicas: Some(size.recip().round() as u32),
                shape,
                ..self.schedules().next().unwrap_or_default()
            },
            _ => Step {
                shape,
                ..self.at_rate(size)
            },
        }
    }

    pub fn searches_replicas(&self) -> bool {
        self.search
            .is_some_and(|range| range.over == Over::Replicas)
    }

    pub(crate) fn schedules(&self) -> impl Iterator<Item = Step> {
        let rates = self.rate.iter().map(|&rate| self.at_rate(rate));
        rates.chain(self.replay.iter().map(|&speed| self.at_speed(speed)))
    }

    fn loads(&self) -> Vec<Step> {
        if self.search.is_some() {
            return Vec::new();
        }
        let scheduled: Vec<Step> = self.schedules().collect();
        if !scheduled.is_empty() {
            return scheduled;
        }

        let with_users = |users| Step {
            concurrency: Some(users),
            ..Step::default()
        };
        if self.concurrency.is_empty() {
            return vec![with_users(1)];
        }
        self.concurrency.iter().copied().map(with_users).collect()
    }

    fn at_speed(&self, speed: f64) -> Step {
        Step {
            concurrency: self.concurrency.first().copied(),
            replay: Some(speed),
            ..Step::default()
        }
    }

    /// Whether uncounted requests bring this load up and keep it there. One user and a trace need none.
    pub fn is_steady(&self, load: Step) -> bool {
        self.steady == Some(true)
            && load.replay.is_none()
            && (load.rate.is_some() || load.concurrency > Some(1))
    }

    /// Whether each user keeps to sessions of its own, whose prefixes are cached beforehand.
    pub fn is_windowed(&self, load: Step) -> bool {
        users(&load).is_some() && (self.window == Some(true) || load.depth.is_some())
    }

    /// The most users of any step. A rate has one, as far as can be known.
    pub fn most_users(&self) -> usize {
        self.steps().iter().filter_map(users).max().unwrap_or(1)
    }

    /// The standard deviation of the gaps between arrivals, over their mean.
    pub fn gap_spread(&self) -> f64 {
        match self.arrivals {
            Arrivals::Constant => 0.0,
            Arrivals::Poisson => 1.0,
            Arrivals::Bursty => self.burstiness.unwrap_or(3.0),
        }
    }

    pub(crate) fn at_rate(&self, rate: f64) -> Step {
        Step {
            concurrency: self.concurrency.first().copied(),
            rate: Some(rate),
            ..Step::default()
        }
    }
}

/// How many send one request after another. `None` for a load that keeps a schedule.
pub fn users(load: &Step) -> Option<usize> {
    load.concurrency
        .filter(|_| load.rate.is_none() && load.replay.is_none())
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Arrivals {
    #[default]
    Constant,
    Poisson,
    Bursty,
}

/// A list is a sweep.
fn one_or_many<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    deserializer: D,
) -> Result<Vec<T>, D::Error> {
    #[derive(Deserialize)]
    #[serde(
        untagged,
        expecting = "must be a number (for concurrency and depth, a whole one), or a list of them"
    )]
    enum Values<T> {
        One(T),
        Many(Vec<T>),
    }
    match Values::deserialize(deserializer)? {
        Values::One(value) => Ok(vec![value]),
        Values::Many(values) if values.is_empty() => {
            Err(serde::de::Error::custom("the list is empty"))
        }
        Values::Many(values) => Ok(values),
    }
}
