//! The range of a search for capacity, and where in it to look next.

use paceline_catalog::any_case;
use serde::{Deserialize, Serialize};

/// A search ends when a rate that meets the SLOs and one that misses them are this close.
const RESOLUTION: f64 = 1.1;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SearchRange {
    pub min: f64,
    pub max: f64,
    #[serde(default, deserialize_with = "any_case")]
    pub over: Over,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Over {
    /// Requests per second.
    #[default]
    Rate,
    #[serde(alias = "concurrency")]
    Users,
    /// That share one `rate` or `replay`. The size of such a load is one replica's share.
    Replicas,
}

/// The lightest load that missed the SLOs, and the heaviest below it that met them.
#[derive(Clone, Copy, Debug)]
pub struct Bracket {
    pub met: Option<f64>,
    pub missed: Option<f64>,
}

impl Bracket {
    pub fn surrounds(self, size: f64) -> bool {
        self.met.is_none_or(|met| met < size) && self.missed.is_none_or(|missed| size < missed)
    }
}

impl SearchRange {
    /// The sizes of its lightest load and its heaviest.
    pub fn sizes(self) -> (f64, f64) {
        match self.over {
            Over::Replicas => (self.max.recip(), self.min.recip()),
            Over::Rate | Over::Users => (self.min, self.max),
        }
    }

    /// The size of the load to try next. `None` when the search is over.
    pub fn next(self, bracket: Bracket) -> Option<f64> {
        let (lightest, heaviest) = self.sizes();
        let Some(low) = bracket.met else {
            return bracket.missed.is_none().then_some(lightest);
        };

        let high = bracket.missed.unwrap_or(heaviest);
        let middle = (low * high).sqrt();
        match self.over {
            Over::Users => {
                let users = middle.round().max(low + 1.0);
                if users < high && high / low > RESOLUTION.sqrt() {
                    return Some(users);
                }
            }
            Over::Replicas => {
                let [too_few, enough] = [high, low].map(|share| share.recip().round());
                if enough - too_few > 1.0 {
                    let replicas = middle.recip().round().clamp(too_few + 1.0, enough - 1.0);
                    return Some(replicas.recip());
                }
            }
            // Three digits make a rate that reads well.
            Over::Rate if high / low > RESOLUTION => return format!("{middle:.2e}").parse().ok(),
            Over::Rate => {}
        }
        // The top of the range is tried last, since it is the likeliest to swamp an engine.
        (bracket.missed.is_none() && low < high).then_some(high)
    }
}
