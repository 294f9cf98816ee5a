//! Which part of a run one process sent.

use std::num::NonZero;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::profile::Step;

const MAX_SHARDS: u32 = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shard {
    pub index: u32,
    pub count: NonZero<u32>,
}

impl FromStr for Shard {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let numbers = text
            .split_once('/')
            .and_then(|(index, count)| index.trim().parse().ok().zip(count.trim().parse().ok()));
        let shard = numbers.map(|(index, count)| Self { index, count });
        (shard.filter(|shard| shard.index < shard.count.get() && shard.count.get() <= MAX_SHARDS))
            .ok_or_else(|| {
                format!("`{text}` is not I/N, with I from 0 to N - 1 and N at most {MAX_SHARDS}")
            })
    }
}

impl Shard {
    pub const WHOLE: Self = Self {
        index: 0,
        count: NonZero::<u32>::MIN,
    };

    /// Requests are dealt to the streams and the streams to the shards, so all finish together.
    pub fn sends(self, seq: u64, load: Step) -> bool {
        let stream = load.concurrency.map_or(seq, |streams| seq % streams as u64);
        stream % u64::from(self.count.get()) == u64::from(self.index)
    }

    pub fn streams(self, all: usize) -> usize {
        all.saturating_sub(self.index as usize)
            .div_ceil(self.count.get() as usize)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shards_share_out_every_request_and_stream_exactly_once() {
        let shards = ["0/3", "1/3", "2/3"].map(|text| text.parse::<Shard>().unwrap());
        assert_eq!(shards.map(|shard| shard.streams(4)), [2, 1, 1]);
        for (concurrency, expected) in [(None, [4, 4, 4]), (Some(4), [6, 3, 3])] {
            let load = Step {
                concurrency,
                ..Step::default()
            };
            assert!(
                (0..12)
                    .all(|seq| shards.iter().filter(|shard| shard.sends(seq, load)).count() == 1)
            );
            assert_eq!(
                shards.map(|shard| (0..12).filter(|&seq| shard.sends(seq, load)).count()),
                expected
            );
        }
    }
}
