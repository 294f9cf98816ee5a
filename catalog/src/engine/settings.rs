//! What an engine tells of how it is set up.

use indexmap::IndexMap;
use serde_json::{Value, json};

use super::{MetricsPage, Served};

impl Served {
    /// Only the members that the dialect names: a whole reply may hold keys and paths.
    #[doc(hidden)]
    pub async fn settings(&self) -> IndexMap<String, Value> {
        let mut found = IndexMap::new();
        for &(name, route, member) in self.dialect.quirks.settings {
            let pick = |reply: Value| reply.pointer(member).cloned();
            let value = match route {
                "/metrics" => MetricsPage::fetch(&self.link)
                    .await
                    .and_then(|page| Some(page.label(member)?.into())),
                "/api/show" => self
                    .link
                    .post(route, &json!({"model": self.upstream}))
                    .await
                    .ok()
                    .and_then(pick),
                _ => self.link.get(route).await.ok().and_then(pick),
            };

            found.extend(
                value
                    .filter(|value| !value.is_null())
                    .map(|value| (name.to_owned(), value)),
            );
        }
        found
    }
}
