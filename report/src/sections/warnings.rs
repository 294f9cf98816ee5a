//! The audit's warnings, each said once for all the backends and loads that it holds for.

use indexmap::{IndexMap, IndexSet};
use paceline_analysis::Warning;
use serde::Serialize;

use crate::layout::table::{keyword, list};

#[derive(Serialize)]
pub(crate) struct GroupedWarning {
    pub(crate) kind: String,
    pub(crate) message: String,
    pub(crate) withholds_verdict: bool,
}

/// The loads at which each backend has a warning.
type Subjects<'a> = IndexMap<&'a str, IndexSet<String>>;

/// Those that withhold a verdict come first.
pub(crate) fn grouped(warnings: &[Warning]) -> Vec<GroupedWarning> {
    let mut groups = IndexMap::<_, Subjects>::new();
    for warning in warnings {
        let own_text = text_after_subject(warning);
        let text = own_text.unwrap_or(&warning.message);
        let subjects = groups
            .entry((warning.withholds_verdict, warning.kind, text))
            .or_default();
        if let Some(backend) = warning.backend.as_deref().filter(|_| own_text.is_some()) {
            subjects
                .entry(backend)
                .or_default()
                .extend(warning.load.map(|load| load.to_string()));
        }
    }

    groups.sort_by_cached_key(|&(withholds_verdict, kind, _), _| (!withholds_verdict, kind as u8));

    let mut grouped = Vec::new();
    for ((withholds_verdict, kind, text), subjects) in groups {
        let message = if subjects.is_empty() {
            text.to_owned()
        } else {
            format!("{}: {text}", in_words(&subjects))
        };
        grouped.push(GroupedWarning {
            kind: keyword(kind),
            message,
            withholds_verdict,
        });
    }
    grouped
}

/// What follows the backend and load, in a message that opens with them.
fn text_after_subject(warning: &Warning) -> Option<&str> {
    let backend = warning.backend.as_ref()?;
    let opening = match warning.load {
        Some(load) => format!("{backend} ({load}): "),
        None => format!("{backend}: "),
    };
    warning.message.strip_prefix(&opening)
}

/// Such as "a, b (concurrency 1); c (concurrency 1, concurrency 4)".
fn in_words(subjects: &Subjects) -> String {
    let mut backends_by_loads = IndexMap::<String, Vec<&str>>::new();
    for (backend, loads) in subjects {
        backends_by_loads
            .entry(list(loads))
            .or_default()
            .push(backend);
    }

    let phrase = |(loads, backends): (String, Vec<&str>)| {
        if loads.is_empty() {
            list(backends)
        } else {
            format!("{} ({loads})", list(backends))
        }
    };
    let phrases: Vec<String> = backends_by_loads.into_iter().map(phrase).collect();
    phrases.join("; ")
}
