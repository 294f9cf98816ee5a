//! What a run is: the profile that asks for it, the metrics that it reports, and the folder that it leaves.
//!
//! A [`profile::Profile`] says what to send. A [`store::Folder`] takes the facts as they happen, and a
//! [`store::StoredRun`] reads them back. The crate sends nothing and decides nothing.
//!
//! Only what `paceline-bench` re-exports is a stable API.

mod error;
pub mod metric;
pub mod profile;
pub mod store;

pub use error::BenchError;
