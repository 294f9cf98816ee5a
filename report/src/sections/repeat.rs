//! The command that makes a run again.

use indexmap::IndexSet;
use paceline_analysis::Run;
use paceline_run::store::{Manifest, RunKind};

pub(crate) fn command(run: &Run, manifest: &Manifest) -> String {
    let profile = std::path::absolute(&run.label).unwrap_or_default();
    let profile = profile.join("profile.toml").display().to_string();
    let (job, work) = match manifest.kind {
        RunKind::Bench => ("bench", vec![profile]),
        RunKind::Tune => ("tune", vec![profile]),
        RunKind::Verify => ("verify", verify_flags(manifest)),
    };
    let targets = targets(manifest);
    let arguments = work.iter().chain(&targets).map(String::as_str);
    shlex::try_join(["paceline", job].into_iter().chain(arguments)).unwrap_or_default()
}

/// A run that did not store them has some in its profile.
fn verify_flags(manifest: &Manifest) -> Vec<String> {
    if !manifest.verify_flags.is_empty() {
        return manifest.verify_flags.clone();
    }
    let fidelity = manifest.profile.fidelity;
    let workload = &manifest.profile.workload;
    let file = workload.file.as_ref();
    let flags = [
        ("--positions", Some(fidelity.positions.to_string())),
        ("--max-kl", fidelity.max_kl.map(|nats| nats.to_string())),
        ("--file", file.map(|path| path.display().to_string())),
        ("--column", workload.column.clone()),
    ];
    let given = flags
        .into_iter()
        .filter_map(|(flag, value)| Some([flag.to_owned(), value?]));
    given.flatten().collect()
}

/// The arguments that say which backends there are.
fn targets(manifest: &Manifest) -> Vec<String> {
    if !manifest.arguments.is_empty() {
        return manifest.arguments.clone();
    }

    // The profile has the names as they were, before any renaming for this report.
    let named = manifest.profile.backends.iter().zip(&manifest.backends);
    let backends = named.map(|(name, backend)| {
        if manifest.through_gateway {
            ["--gateway".to_owned(), backend.url.clone()]
        } else {
            ["--backend".to_owned(), format!("{name}={}", backend.url)]
        }
    });
    let model = manifest.profile.model.iter();
    let model = model.map(|model| ["--model".to_owned(), model.clone()]);
    let distinct: IndexSet<_> = backends.chain(model).collect();
    distinct.into_iter().flatten().collect()
}
