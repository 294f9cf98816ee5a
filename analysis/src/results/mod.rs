//! The entries of `summary.json`, each of which is derived from runs that have been read.

pub(crate) mod agreement;
pub(crate) mod capacity;
pub(crate) mod comparison;
pub(crate) mod figures;
pub(crate) mod ranking;
pub(crate) mod shift;
