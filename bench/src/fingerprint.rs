//! Hashes that tell whether two runs did the same work, and whether their engines were started alike.

use indexmap::IndexMap;
use paceline_catalog::{BackendConfig, Config};
use paceline_run::profile::Profile;
use paceline_workload::{DataFile, Forecast};
use serde::Serialize;
use xxhash_rust::xxh3::xxh3_64;

/// Leaves out the seed and the steps of a sweep: other prompts of the same kind are the same work, and
/// loads are matched one by one. Stored runs have it, so what goes into it must never change.
pub(crate) fn of_workload(
    profile: &Profile,
    file: Option<&DataFile>,
    corpus_digest: Option<u64>,
) -> String {
    let workload = &profile.workload;
    let load = &profile.load;
    let lengths = file
        .is_none()
        .then(|| (workload.prompt_lengths(), workload.output_lengths()));
    let rows = file.map(|file| {
        (
            file.digest,
            &workload.output_tokens,
            workload.endpoint,
            workload.cache.unwrap_or(false),
        )
    });

    let prefixes = (
        workload.prefix_tokens,
        workload.prefix_hit_rate.unwrap_or(1.0),
        workload.prefix_groups.map_or(1, u64::from),
    );
    let shape = (
        workload.default_endpoint().path(),
        workload.turn_count(),
        workload.think_time,
        &workload.extra,
    );

    let schedule = (
        load.arrivals,
        load.burstiness,
        profile.base_requests(),
        load.duration,
        load.cancel,
        load.cancel_after,
    );

    let mut bytes = to_bytes(&(lengths, rows, prefixes, shape, schedule));
    // Only where they are set, so that stored fingerprints still match.
    if corpus_digest.is_some() || workload.images.is_some() || workload.batch_size() > 1 {
        bytes.extend(to_bytes(&(
            corpus_digest,
            workload.images,
            workload.batch_size(),
        )));
    }
    let has_window = load.window == Some(true);
    if workload.agent || workload.max_wait.is_some() || workload.scale.is_some() || has_window {
        bytes.extend(to_bytes(&(
            workload.agent,
            workload.max_wait,
            workload.scale,
            has_window,
        )));
    }
    // A stored replay that asked for more than its trace held sent the trace only once.
    if !load.replay.is_empty() && Forecast::new(profile, file).loops(profile) {
        bytes.extend(b"looped");
    }
    digest(&bytes)
}

/// By backend, for those that the bench starts. The commands themselves may hold keys.
pub(crate) fn of_launches(config: &Config) -> IndexMap<String, String> {
    let named =
        |(name, backend): (&String, &BackendConfig)| Some((name.clone(), of_launch(backend)?));
    config.backends.iter().filter_map(named).collect()
}

fn of_launch(backend: &BackendConfig) -> Option<String> {
    // A bundled engine's command is of our own making, and has another port each time.
    if let Some(weights) = &backend.weights {
        let BackendConfig {
            dtype,
            device,
            kv_cache_mib,
            max_sequences,
            prefix_cache,
            ..
        } = backend;
        let mut bytes = to_bytes(&(
            weights,
            dtype,
            device,
            kv_cache_mib,
            max_sequences,
            prefix_cache,
        ));
        bytes.extend(backend.kv_dtype.iter().flat_map(|name| name.bytes()));
        return Some(digest(&bytes));
    }
    (!backend.command.is_empty()).then(|| digest(&to_bytes(&backend.command)))
}

fn to_bytes(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).unwrap_or_default()
}

fn digest(bytes: &[u8]) -> String {
    format!("{:016x}", xxh3_64(bytes))
}
