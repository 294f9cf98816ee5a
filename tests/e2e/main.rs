//! The binary, run as users run it. Tests marked `ignore` need real engines: see `scripts/ci/check-engines.sh`.

mod api;
mod audit;
mod bench;
mod caches;
mod combinations;
mod conformance;
mod depth;
mod eligibility;
mod energy;
#[cfg(feature = "local")]
mod engine;
mod figures;
mod fleet;
mod formats;
mod gate;
mod giving_up;
mod harness;
mod launching;
mod limits;
mod operation;
mod real;
mod recorded;
mod replays;
mod reports;
mod resuming;
mod routing;
mod runs;
mod security;
mod sessions;
mod shards;
mod starting;
mod tune;
mod verdicts;
mod verify;
mod workloads;
