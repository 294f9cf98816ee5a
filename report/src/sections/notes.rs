//! What holds for a report as a whole, beside its warnings.

use indexmap::IndexSet;
use paceline_analysis::{Run, Summary};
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
