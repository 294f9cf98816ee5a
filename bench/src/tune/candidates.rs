//! The config's tables as a tune's candidates, and the first of each that starts.

use std::sync::Arc;

use paceline_catalog::{Backend, BackendConfig};
use paceline_launch::Supervisor;
use paceline_load::drive::{self, BackendClient};
use paceline_run::BenchError;
use paceline_run::profile::Profile;
use paceline_run::store::{Attempt, Candidate, TrialResult};

use super::screening::MOST_UNSCREENED;

/// For each table of the config, its first combination that starts.
#[derive(Default)]
pub(super) struct FirstStarts {
    pub(super) probed: Vec<Arc<BackendClient>>,
    /// The name of each that came before one of those, and why it did not start.
    pub(super) failures: Vec<(String, String)>,
}

impl FirstStarts {
    pub(super) async fn find(
        candidates: &[Arc<Backend>],
        earlier: &[Attempt],
        profile: &Profile,
        supervisor: &mut Supervisor,
    ) -> Result<Self, BenchError> {
        let is_same_table = |first: &Arc<Backend>, second: &Arc<Backend>| {
            let written = &first.config.written;
            !written.settings.is_empty() && written.name == second.config.written.name
        };
        let has_failed = |name: &str| {
            earlier.iter().any(|attempt| {
                attempt.name == name && matches!(attempt.result, TrialResult::Failed { .. })
            })
        };

        let mut first = Self::default();
        for table in candidates.chunk_by(is_same_table) {
            // If the user's own command does not start, no flag of ours is the cure.
            let worth_a_try = if table[0].config.written.is_auto {
                &table[..1]
            } else {
                table
            };
            for backend in worth_a_try
                .iter()
                .filter(|backend| !has_failed(&backend.name))
            {
                match drive::probe(backend, profile, &[], supervisor).await {
                    Ok(client) => {
                        first.probed.push(client);
                        break;
                    }
                    Err(error) => {
                        let why = supervisor.with_end_of_log(&error.to_string(), backend);
                        first.failures.push((backend.name.clone(), why));
                    }
                }
            }
        }

        if first.probed.is_empty() {
            let why = first.failures.first().map_or("", |(_, why)| why);
            return Err(BenchError::Failed(format!(
                "no candidate starts; the first: {why}"
            )));
        }
        Ok(first)
    }
}

pub(super) fn as_candidate(name: &str, config: &BackendConfig) -> Candidate {
    let table = Some(config.written.name.as_str()).filter(|table| !table.is_empty());
    Candidate {
        name: name.to_owned(),
        backend: table.unwrap_or(name).to_owned(),
        settings: config.written.settings.clone(),
    }
}

/// Whether the table of the candidate `name` is screened.
pub(super) fn is_screened(name: &str, config: &BackendConfig, all: &[Candidate]) -> bool {
    let table = as_candidate(name, config).backend;
    let combinations = all.iter().filter(|it| it.backend == table).count();
    combinations > MOST_UNSCREENED || (config.written.is_auto && combinations > 1)
}

/// What starts it, as a line for a shell.
pub(super) fn command_line(config: &BackendConfig) -> Option<String> {
    match &config.launch_command()[..] {
        [] => None,
        [shell, flag, line] if shell == "sh" && flag == "-c" => Some(line.clone()),
        words => shlex::try_join(words.iter().map(String::as_str)).ok(),
    }
}
