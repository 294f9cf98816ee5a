//! One point of a sweep: a load, and perhaps the lengths and the depth that go with it.

use std::fmt;
use std::str::FromStr;

use paceline_protocol::{Load, Record};
use serde::{Deserialize, Serialize};

use super::MAX_TOKENS;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Step {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub concurrency: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rate: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replay: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shape: Option<Shape>,
    /// The tokens of cached context before each prompt.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub depth: Option<u32>,
    /// The engine gets the share of the rate or the replay that one of this many would.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replicas: Option<u32>,
}

impl Step {
    pub fn of(record: &Record) -> Self {
        let Load {
            concurrency,
            rate,
            replay,
        } = record.load.unwrap_or_default();
        Self {
            concurrency,
            rate,
            replay,
            shape: record
                .shape
                .map(|[prompt, output]| Shape { prompt, output }),
            depth: record.depth,
            replicas: record.replicas,
        }
    }

    pub fn stamp(self, record: &mut Record) {
        record.load = Some(self.load());
        record.shape = self.shape.map(|shape| [shape.prompt, shape.output]);
        record.depth = self.depth;
        record.replicas = self.replicas;
    }

    pub fn load(self) -> Load {
        Load {
            concurrency: self.concurrency,
            rate: self.rate,
            replay: self.replay,
        }
    }

    /// Grows with the engine's work: its rate, speed of replay or users, or one replica's share.
    pub fn size(self) -> f64 {
        self.replicas
            .map_or(self.number(), |replicas| f64::from(replicas).recip())
    }

    /// What tells it from the other loads of its sweep or search.
    pub fn number(self) -> f64 {
        let users = self.concurrency.map(|users| users as f64);
        let replicas = self.replicas.map(f64::from);
        let number = replicas.or(self.rate).or(self.replay).or(users);
        number.unwrap_or(0.0)
    }

    /// The engine gets one session in this many.
    pub fn stride(self) -> u64 {
        self.replicas.map_or(1, u64::from)
    }

    /// The rate that reaches the engine.
    pub fn own_rate(self) -> Option<f64> {
        Some(self.rate? / self.stride() as f64)
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.load().fmt(f)?;
        match self.replicas {
            Some(1) => f.write_str(" on 1 replica")?,
            Some(replicas) => write!(f, " over {replicas} replicas")?,
            None => {}
        }
        if let Some(shape) = self.shape {
            write!(f, ", {} tokens", String::from(shape))?;
        }
        self.depth
            .map_or(Ok(()), |depth| write!(f, ", depth {depth}"))
    }
}

/// Written as `PROMPT:OUTPUT`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Shape {
    pub prompt: u32,
    pub output: u32,
}

impl FromStr for Shape {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let length = |text: &str| {
            text.trim()
                .parse()
                .ok()
                .filter(|tokens| (1..=MAX_TOKENS).contains(tokens))
        };
        let read = text
            .split_once([':', 'x', 'X', '/'])
            .and_then(|(prompt, output)| {
                Some(Self {
                    prompt: length(prompt)?,
                    output: length(output)?,
                })
            });
        read.ok_or_else(|| {
            format!("a shape is PROMPT:OUTPUT, such as 2048:256, each from 1 to {MAX_TOKENS}")
        })
    }
}

impl TryFrom<String> for Shape {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Shape> for String {
    fn from(shape: Shape) -> Self {
        format!("{}:{}", shape.prompt, shape.output)
    }
}
