//! What `--dry-run` prints.

use humantime_serde::re::humantime::format_duration;
use paceline_run::profile::{Arrivals, LoadSpec, Over, Profile};
use paceline_workload::{DataFile, Forecast, Speed};

/// One labelled line for each fact about the run that `profile` describes.
pub fn plan(
    profile: &Profile,
    file: Option<&DataFile>,
    backends: &[String],
    fingerprint: &str,
) -> String {
    let names = format!("{} (the first is the baseline)", backends.join(", "));
    let mut lines = vec![
        ("backends", Some(names)),
        ("workload", Some(workload(profile))),
    ];
    if let Some(file) = file {
        lines.extend(file.in_detail(&profile.workload));
    }

    let forecast = Forecast::new(profile, file);
    let requests = requests_at_each_load(profile, &forecast);
    let has_turns = profile.workload.agent || file.is_some_and(DataFile::has_sessions);
    let has_window = profile
        .load
        .steps()
        .iter()
        .any(|&step| profile.load.is_windowed(step));
    let unit = if has_turns && !has_window {
        "whole session(s)"
    } else {
        "requests"
    };
    let mut each_round = length_of_a_round(&requests, unit, &profile.load);
    if has_turns && has_window {
        each_round += ", from the middle of each user's session";
    }
    if has_turns && !has_window && profile.load.duration.is_none() {
        each_round += "; --duration, --max-wait and --scale make that shorter";
    }
    if forecast.loops(profile) {
        each_round += ", for which the trace is looped";
    }
    lines.extend([
        ("load", Some(loads(&profile.load))),
        ("each round", Some(each_round)),
        ("rounds", Some(rounds(profile))),
        ("in all", total(profile, &requests, unit, backends.len())),
        (
            "time",
            Some(forecast.in_words(profile, backends.len(), Speed::ASSUMED)),
        ),
        ("seed", profile.seed.map(|seed| seed.to_string())),
        ("fingerprint", Some(fingerprint.to_owned())),
    ]);

    let line = |(label, value): (&str, Option<String>)| Some(format!("{label:<12}{}\n", value?));
    lines.into_iter().filter_map(line).collect()
}

fn loads(load: &LoadSpec) -> String {
    let mut parts: Vec<String> = load.steps().iter().map(ToString::to_string).collect();
    if let Some(range) = load.search {
        let unit = match range.over {
            Over::Users => "users".to_owned(),
            Over::Rate => "requests/s".to_owned(),
            Over::Replicas => format!("replicas, which share {}", load.searched(1.0, None).load()),
        };
        parts.push(format!(
            "a search from {} to {} {unit}",
            range.min, range.max
        ));
    }

    if load.arrivals != Arrivals::Constant {
        parts.push(format!("{:?} arrivals", load.arrivals));
    }
    parts.join("; ")
}

/// For one backend in one round. Empty where only a duration limits the rounds.
fn requests_at_each_load(profile: &Profile, forecast: &Forecast) -> Vec<u64> {
    let load = &profile.load;

    let mut steps = load.steps();
    steps.extend(
        load.search
            .map(|range| load.searched(range.sizes().0, None)),
    );
    let requests = |step| forecast.counted(profile, step);
    steps.into_iter().filter_map(requests).collect()
}

fn length_of_a_round(requests: &[u64], unit: &str, load: &LoadSpec) -> String {
    let mut limits = Vec::new();
    match requests.iter().min().zip(requests.iter().max()) {
        Some((fewest, most)) if fewest == most => limits.push(format!("{most} {unit}")),
        Some((fewest, most)) => limits.push(format!("{fewest} to {most} {unit}")),
        None => {}
    }
    if let Some(duration) = load.duration {
        limits.push(format_duration(duration).to_string());
    }
    let each = if load.searches_replicas() {
        " in all, of which each backend gets one replica's share"
    } else {
        " per backend and load"
    };
    limits.join(", for at most ") + each
}

fn rounds(profile: &Profile) -> String {
    let mut rounds = profile.rounds.to_string();
    if let Some(precision) = profile.precision {
        rounds += &format!(
            ", and up to {} for ±{}%",
            profile.max_rounds,
            precision * 100.0
        );
    }
    match profile.warmup {
        Some(count) => format!("{rounds}, after {count} warm-up requests per backend"),
        None => format!("{rounds}, after a warm-up until times level off"),
    }
}

/// `None` where that is not known beforehand.
fn total(profile: &Profile, requests: &[u64], unit: &str, backends: usize) -> Option<String> {
    let load = &profile.load;
    if requests.is_empty() || load.search.is_some() {
        return None;
    }

    let of_one_round = requests.iter().copied().fold(0, u64::saturating_add);
    let total = of_one_round.saturating_mul(u64::from(profile.rounds) * backends as u64);
    let mut words = format!("{total} {unit}");
    if load.steps().into_iter().any(|step| load.is_steady(step)) {
        words += ", and uncounted ones that keep the load steady";
    }
    Some(words)
}

/// The workload in a few words.
pub(crate) fn workload(profile: &Profile) -> String {
    let spec = &profile.workload;
    if let Some(file) = &spec.file {
        return file.file_name().unwrap_or_default().display().to_string();
    }

    let endpoint = spec.default_endpoint();
    if spec.agent {
        let scale = spec
            .scale
            .map_or("fitted to the context".to_owned(), |scale| {
                format!("at a scale of {scale}")
            });
        return format!("{}: coding agents' sessions, {scale}", endpoint.path());
    }
    let shapes: Vec<String> = profile
        .load
        .shapes
        .iter()
        .copied()
        .map(String::from)
        .collect();
    let lengths = if shapes.is_empty() {
        format!("{} prompt tokens", spec.prompt_lengths())
    } else {
        format!("{} prompt:output tokens", shapes.join(", "))
    };

    let mut parts = vec![format!("{}: {lengths}", endpoint.path())];
    if spec.prefix_tokens > 0 {
        parts.push(format!("{} of them shared", spec.prefix_tokens));
    }
    if let Some(corpus) = &spec.corpus {
        let name = corpus.file_name().unwrap_or_default();
        parts.push(format!("cut from the corpus {}", name.display()));
    }
    if let Some(images) = spec.images {
        parts.push(format!(
            "{} image(s) of {}×{}",
            images.count, images.width, images.height
        ));
    }

    if spec.batch_size() > 1 {
        parts.push(format!("in batches of {}", spec.batch_size()));
    }
    if endpoint.generates() && shapes.is_empty() {
        parts.push(format!("{} output tokens", spec.output_lengths()));
    }
    if spec.turn_count() > 1 {
        parts.push(format!("{} turns", spec.turn_count()));
    }
    parts.join(", ")
}
