//! All that is settled before the first request.

use std::sync::Arc;

use paceline_catalog::Config;
use paceline_protocol::{Endpoint, PromptForm};
use paceline_run::profile::Profile;
use paceline_run::store::{AnswerLine, Folder};
use paceline_workload::{Forecast, Workload};

use super::Sharding;
use super::client::BackendClient;
use crate::fidelity::{AnswerCheck, Question, Scope};

#[derive(Clone)]
pub struct RunPlan {
    pub profile: Profile,
    pub sharding: Sharding,
    pub clients: Vec<Arc<BackendClient>>,
    pub workload: Arc<Workload>,
    pub forecast: Forecast,
    pub config: Arc<Config>,
}

impl RunPlan {
    /// Whether any backend has a `command`.
    pub(super) fn starts_engines(&self) -> bool {
        self.clients.iter().any(|backend| backend.has_command())
    }

    /// Whether measurements begin at fixed times, so that shards stay in step.
    pub(super) fn has_timetable(&self) -> bool {
        self.sharding.start_of(0).is_some()
    }

    /// The short comparison of answers that goes with a bench, which one shard makes for all.
    pub fn answer_check(
        &self,
        folder: &Arc<Folder>,
        earlier: &[AnswerLine],
    ) -> Option<AnswerCheck> {
        let positions = self.profile.fidelity.positions as usize;
        let endpoint = self.workload.endpoint();
        if positions == 0 || endpoint == Endpoint::Rerank || self.sharding.shard().index != 0 {
            return None;
        }

        let takes_only_chat = |backend: &Arc<BackendClient>| backend.form() == PromptForm::Chat;
        let scope = Scope {
            questions: Question::built_in(),
            positions: if endpoint.generates() { positions } else { 0 },
            has_chat: endpoint == Endpoint::Chat || self.clients.iter().any(takes_only_chat),
            long_context: None,
            is_thorough: false,
            has_embeddings: !endpoint.generates(),
        };
        let vocabulary = self.clients[0].served.known_details().vocabulary;
        let mut check = AnswerCheck::new(scope, folder.clone());
        check.remember(earlier, vocabulary);
        Some(check)
    }
}
