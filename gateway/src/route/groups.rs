//! The groups of the engines that the gateway starts. They last through reloads.

use std::collections::HashMap;
use std::sync::Arc;

use paceline_catalog::Backend;
use paceline_launch::Group;

#[derive(PartialEq, Eq, Hash)]
enum Name {
    Shared(String),
    /// A backend that names no group.
    Alone(String),
}

pub(crate) struct Groups(HashMap<Name, (Group, Vec<Arc<Backend>>)>);

impl Groups {
    /// Starts nothing yet, since the config may still be refused.
    pub(super) fn new(backends: &[Arc<Backend>], old: Option<&Self>) -> Self {
        let mut groups = HashMap::new();
        for backend in backends {
            let Some(name) = name_of(backend) else {
                continue;
            };
            let (_, members) = groups.entry(name).or_insert_with_key(|name| {
                let earlier = old.and_then(|old| old.0.get(name));
                let group = earlier.map_or_else(Group::spawn, |(group, _)| group.clone());
                (group, Vec::new())
            });
            members.push(backend.clone());
        }
        Self(groups)
    }

    pub(super) fn of(&self, backend: &Backend) -> Option<Group> {
        let (group, _) = self.0.get(&name_of(backend)?)?;
        Some(group.clone())
    }

    pub(crate) fn activate(&self) {
        for (group, members) in self.0.values() {
            group.set_members(members.clone());
        }
    }

    /// Lets the engines of the groups that `newer` lacks stop, once they are idle.
    pub(crate) fn make_way_for(&self, newer: &Self) {
        for (name, (group, _)) in &self.0 {
            if !newer.0.contains_key(name) {
                group.set_members(Vec::new());
            }
        }
    }

    pub(crate) async fn close(&self) {
        futures::future::join_all(self.0.values().map(|(group, _)| group.close())).await;
    }
}

fn name_of(backend: &Backend) -> Option<Name> {
    let config = &backend.config;
    config.is_started_by_serve().then(|| match &config.group {
        Some(group) => Name::Shared(group.clone()),
        None => Name::Alone(backend.name.clone()),
    })
}
