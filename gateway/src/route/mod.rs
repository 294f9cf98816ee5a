//! Which backend gets a request: models, policies, health and connections.

mod fleet;
mod groups;
mod health;
mod lookup;
mod node;
mod policy;
mod pool;
mod slots;
mod suspicion;
mod watch;

pub(crate) use fleet::{Fleet, Route, model_names};
pub(crate) use health::Status;
pub(crate) use node::{Node, NodeState};
pub(crate) use pool::cause_of;
pub(crate) use watch::watch;
