//! What `--dry-run` prints.

use humantime_serde::re::humantime::format_duration;
use paceline_run::profile::{Arrivals, Over, Profile};
use paceline_workload::DataFile;

pub fn plan(
    profile: &Profile,
    file: Option<&DataFile>,
    backends: &[String],
    fingerprint: &str,
) -> String {
    let load = &profile.load;
    let mut loads: Vec<String> = load.steps().iter().map(ToString::to_string).collect();
    loads.extend(load.search.map(|range| {
        format!(
            "a search from {} to {} {}",
            range.min,
            range.max,
            if range.over == Over::Users {
                "users"
            } else {
                "requests/s"
            }
        )
    }));
    loads.extend(
        (load.arrivals != Arrivals::Constant).then(|| format!("{:?} arrivals", load.arrivals)),
    );
    let whole_file = file
        .filter(|_| load.duration.is_none())
        .map(|file| file.row_count() as u64);
    let steps = load
        .steps()
        .into_iter()
        .chain(load.search.map(|range| load.searched(range.min, None)));
    let counts: Option<Vec<u64>> = steps
        .map(|step| profile.requests(step).or(whole_file))
        .collect();
    let range = |counts: &Vec<u64>| match (counts.iter().min()?, counts.iter().max()?) {
        (fewest, most) if fewest == most => Some(format!("{most} requests")),
        (fewest, most) => Some(format!("{fewest} to {most} requests")),
    };
    let each = [
        counts.as_ref().and_then(range),
        load.duration
            .map(|duration| format_duration(duration).to_string()),
    ];
    let more = profile.precision.map_or(String::new(), |precision| {
        format!(
            ", and up to {} for ±{}%",
            profile.max_rounds,
            precision * 100.0
        )
    });
    let total = counts.filter(|_| load.search.is_none()).map(|counts| {
        let measurements = u64::from(profile.rounds) * backends.len() as u64;
        counts
            .into_iter()
            .fold(0u64, u64::saturating_add)
            .saturating_mul(measurements)
    });
    let is_steady =
        load.search.is_some() || load.steps().into_iter().any(|step| load.is_steady(step));
    let warm_up = profile
        .warmup
        .map_or("a warm-up until times level off".to_owned(), |count| {
            format!("{count} warm-up requests per backend")
        });
    let lines = [
        (
            "backends",
            Some(format!(
                "{} (the first is the baseline)",
                backends.join(", ")
            )),
        ),
        ("workload", Some(workload(profile))),
    ];
    let of_load = [
        ("load", Some(loads.join("; "))),
        (
            "each turn",
            Some(
                each.into_iter()
                    .flatten()
                    .collect::<Vec<_>>()
                    .join(", for at most "),
            ),
        ),
        (
            "rounds",
            Some(format!("{}{more}, after {warm_up}", profile.rounds)),
        ),
        (
            "in all",
            total.map(|total| {
                format!(
                    "{total} requests{}",
                    if is_steady {
                        ", and uncounted ones that keep the load steady"
                    } else {
                        ""
                    }
                )
            }),
        ),
        ("seed", profile.seed.map(|seed| seed.to_string())),
        ("fingerprint", Some(fingerprint.to_owned())),
    ];
    lines
        .into_iter()
        .chain(
            file.into_iter()
                .flat_map(|file| file.in_detail(&profile.workload)),
        )
        .chain(of_load)
        .filter_map(|(label, value)| Some(format!("{label:<12}{}\n", value?)))
        .collect()
}

pub(crate) fn workload(profile: &Profile) -> String {
    let spec = &profile.workload;
    if let Some(file) = &spec.file {
        return file
            .file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned();
    }
    let endpoint = spec.default_endpoint();
    let parts = [
        Some(match &profile.load.shapes[..] {
            [] => format!(
                "{}: {} prompt tokens",
                endpoint.path(),
                spec.prompt_lengths()
            ),
            shapes => format!(
                "{}: {} prompt:output tokens",
                endpoint.path(),
                shapes
                    .iter()
                    .map(|&shape| String::from(shape))
                    .collect::<Vec<_>>()
                    .join(", ")
            ),
        }),
        (spec.prefix_tokens > 0).then(|| format!("{} of them shared", spec.prefix_tokens)),
        spec.corpus.as_ref().map(|corpus| {
            format!(
                "cut from the corpus {}",
                corpus.file_name().unwrap_or_default().display()
            )
        }),
        spec.images.map(|images| {
            format!(
                "{} image(s) of {}×{}",
                images.count, images.width, images.height
            )
        }),
        (spec.batch_size() > 1).then(|| format!("in batches of {}", spec.batch_size())),
        (endpoint.generates() && profile.load.shapes.is_empty())
            .then(|| format!("{} output tokens", spec.output_lengths())),
        (spec.turn_count() > 1).then(|| format!("{} turns", spec.turn_count())),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}
