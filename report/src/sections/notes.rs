//! What holds for a report as a whole, beside its warnings.

use humantime_serde::re::humantime::format_duration;
use indexmap::IndexSet;
use paceline_analysis::{Run, Summary};
use paceline_run::profile::Profile;
use paceline_run::store::CacheUse;

pub(crate) fn closing_notes(runs: &[Run], summary: &Summary) -> Vec<String> {
    let mut notes = IndexSet::new();
    if summary.skipped_rows > 0 {
        let rows = summary.skipped_rows;
        notes.insert(format!(
            "{rows} rows were too long for the model, and were skipped for every backend."
        ));
    }
    for cache_use in runs
        .iter()
        .filter_map(|run| run.manifest.as_ref()?.cache_use)
    {
        notes.extend(cache_note(cache_use).map(str::to_owned));
    }
    for manifest in runs.iter().filter_map(|run| run.manifest.as_ref()) {
        let Profile { workload, load, .. } = &manifest.profile;
        if let Some(scale) = workload.scale.filter(|&scale| scale != 1.0) {
            notes.insert(format!(
                "Prompts and outputs were {scale} times their real length."
            ));
        }
        if let Some(longest) = workload.max_wait {
            notes.insert(format!(
                "No pause was longer than {}.",
                format_duration(longest)
            ));
        }
        if load.window == Some(true) && load.steps().iter().any(|&step| load.is_windowed(step)) {
            let window = "Each user joined a session midway, with its history cached. A session's time \
                          is that of its counted turns.";
            notes.insert(window.to_owned());
        }
        if let Some(mix) = manifest.model_mix.as_ref().filter(|mix| mix.is_kept) {
            notes.insert(format!(
                "Each request went to the model that its row names: {}.",
                mix.names
            ));
        }
    }
    notes.into_iter().collect()
}

fn cache_note(cache_use: CacheUse) -> Option<&'static str> {
    Some(match cache_use {
        CacheUse::Unneeded => return None,
        CacheUse::Off => {
            "The file's prompts share text, and `cache = false` kept the engines from reusing it."
        }
        CacheUse::WithinRounds => {
            "Prefix caches could reuse what the file's prompts share within a round, and not across rounds."
        }
        CacheUse::WithinPrefixedRounds => {
            "Prefix caches could reuse what the file's prompts share within a round. An engine takes no cache \
             salt, so each round put a few digits of its own before every prompt; --cache sends them as written."
        }
        CacheUse::Untouched => {
            "Prefix caches were left alone, so a prompt that an engine had seen before cost it little."
        }
    })
}
