//! The comparison of answers, as a table and sentences.

use super::table::{Row, Table, Value, list, paragraph};
use crate::analysis::Summary;
use crate::fidelity::{Distance, Fidelity, Grade, Graded, Parting, Tally};

pub(super) const LEGEND: &str = "KL is the mean divergence from the baseline's next-token probabilities, in nats: under 0.01 is \
    `same`, and under 0.1 `close`. It is a distance, and does not say which model is better.";

pub(super) fn grade_word(grade: Grade) -> &'static str {
    ["same", "close", "far", "unknown"][grade as usize]
}

/// The grades of the backends that the report shows, in a sentence or a few.
pub(super) fn overview(summary: &Summary) -> Option<String> {
    let is_shown = |fidelity: &&Fidelity| {
        summary.results.is_empty()
            || summary
                .results
                .iter()
                .any(|figures| figures.backend == fidelity.backend)
    };
    let shown: Vec<&Fidelity> = summary.fidelity.iter().filter(is_shown).collect();
    if let [only] = shown[..] {
        return Some(sentence(only));
    }
    let of_grade = |(grade, words)| {
        let matching = shown
            .iter()
            .filter(|fidelity| fidelity.overall.grade == grade);
        let names = list(matching.map(|fidelity| &fidelity.backend));
        (!names.is_empty()).then(|| format!("{words} {}'s: {names}.", shown[0].baseline))
    };
    let grades = [
        (Grade::Same, "The same as"),
        (Grade::Close, "Close to"),
        (Grade::Far, "Far from"),
        (Grade::Unknown, "Not known to be"),
    ];
    paragraph(grades.into_iter().filter_map(of_grade))
}

/// One backend's answers in a sentence.
pub(super) fn sentence(fidelity: &Fidelity) -> String {
    let Fidelity {
        backend,
        baseline,
        overall:
            Graded {
                distance,
                grade,
                why,
                ..
            },
        ..
    } = fidelity;
    let claim = match grade {
        Grade::Same => format!("{backend} gives the same answers as {baseline}"),
        Grade::Close => format!("{backend}'s answers are close to {baseline}'s"),
        Grade::Far => format!("{backend}'s answers are far from {baseline}'s"),
        Grade::Unknown => format!("Whether {backend} gives {baseline}'s answers is unknown"),
    };
    let figures = distance.top1.map(|top1| {
        let kl = distance
            .kl
            .map_or(String::new(), |_| format!(", KL {}", kl(distance)));
        format!(
            "{:.0}% same top token{kl}, over {} positions",
            top1 * 100.0,
            distance.positions
        )
    });
    format!(
        "{claim}: {}.",
        Vec::from_iter(why.clone().into_iter().chain(figures)).join("; ")
    )
}

fn kl(distance: &Distance) -> String {
    let digits = if distance.kl < Some(0.01) { 4 } else { 3 };
    let interval = distance.kl_interval.map_or(String::new(), |[low, high]| {
        format!(" [{low:.digits$}, {high:.digits$}]")
    });
    distance
        .kl
        .map_or("–".to_owned(), |kl| format!("{kl:.digits$}{interval}"))
}

fn brief(distance: &Distance) -> Option<String> {
    Some(format!(
        "{:.0}%{}",
        distance.top1? * 100.0,
        distance
            .kl
            .map_or(String::new(), |kl| format!(", KL {kl:.4}"))
    ))
}

/// A column per backend, the baseline's with only what it did by itself.
pub(super) fn table(summary: &Summary) -> Option<Table> {
    // A tune's many candidates have a table of their own.
    let (all, first) = (
        &summary.fidelity,
        summary
            .fidelity
            .first()
            .filter(|_| summary.tune.is_none())?,
    );
    let mut rows = Vec::new();
    let mut row =
        |label: &str, baseline: Option<String>, text: &dyn Fn(&Fidelity) -> Option<String>| {
            let texts = Vec::from_iter(all.iter().map(text));
            if texts.iter().any(Option::is_some) {
                let cells = [baseline].into_iter().chain(texts).map(Value::or_dash);
                rows.push(Row {
                    label: label.to_owned(),
                    cells: cells.collect(),
                });
            }
        };
    row("grade", Some("baseline".to_owned()), &|it| {
        Some(grade_word(it.overall.grade).to_owned())
    });
    row("same top token", None, &|it| {
        Some(format!("{:.1}%", it.overall.distance.top1? * 100.0))
    });
    row("KL, nats", None, &|it| {
        it.overall.distance.kl.map(|_| kl(&it.overall.distance))
    });
    row("positions", None, &|it| match it.overall.distance {
        Distance {
            positions: 0,
            skipped: 0,
            ..
        } => None,
        Distance {
            positions,
            skipped: 0,
            ..
        } => Some(positions.to_string()),
        Distance {
            positions, skipped, ..
        } => Some(format!("{positions}, and {skipped} skipped")),
    });
    let topics: indexmap::IndexSet<&String> = all.iter().flat_map(|it| it.topics.keys()).collect();
    for topic in topics.iter().filter(|_| topics.len() > 1) {
        row(&format!("on {topic}"), None, &|it| {
            brief(it.topics.get(*topic)?)
        });
    }
    let apart = |graded: &Graded| {
        [
            Some(grade_word(graded.grade).to_owned()),
            brief(&graded.distance),
        ]
        .into_iter()
        .flatten()
        .collect::<Vec<_>>()
        .join(": ")
    };
    let depth = all
        .iter()
        .find_map(|it| it.long_context.as_ref()?.prompt_tokens);
    row(
        &depth.map_or("in a long context".to_owned(), |tokens| {
            format!("after {tokens} tokens")
        }),
        None,
        &|it| it.long_context.as_ref().map(apart),
    );
    row("under load", None, &|it| it.under_load.as_ref().map(apart));
    let mut tasks = |label: &str,
                     of: fn(&Fidelity) -> Option<(&Tally, &Tally, usize)>,
                     count: fn(&Tally) -> usize| {
        let text = |tally: &Tally, asked| {
            if tally.answered == 0 {
                "refused".to_owned()
            } else {
                format!("{} of {asked}", count(tally))
            }
        };
        let baseline = all
            .iter()
            .find_map(of)
            .map(|(baseline, _, asked)| text(baseline, asked));
        row(label, baseline, &|it| {
            of(it).map(|(_, own, asked)| text(own, asked))
        });
    };
    let tools: fn(&Fidelity) -> Option<(&Tally, &Tally, usize)> = |it| {
        it.tools
            .as_ref()
            .map(|it| (&it.baseline, &it.backend, it.asked))
    };
    tasks("tool calls made", tools, |tally| tally.calls);
    tasks("calls left in the text", tools, |tally| tally.left_in_text);
    tasks("calls parsed and valid", tools, |tally| tally.valid);
    tasks(
        "JSON that fits its schema",
        |it| {
            it.json_schema
                .as_ref()
                .map(|it| (&it.baseline, &it.backend, it.asked))
        },
        |tally| tally.valid,
    );
    row("calls where the baseline calls", None, &|it| {
        let tools = it.tools.as_ref().filter(|tools| tools.baseline.calls > 0)?;
        Some(format!(
            "{} of {}",
            tools.calls_where_baseline_calls, tools.baseline.calls
        ))
    });
    row("embeddings' cosine", None, &|it| {
        it.embeddings
            .as_ref()
            .map(|it| format!("{:.4}, at least {:.4}", it.cosine_mean, it.cosine_min))
    });
    Some(Table {
        title: "answers".to_owned(),
        columns: [&first.baseline]
            .into_iter()
            .chain(all.iter().map(|it| &it.backend))
            .cloned()
            .collect(),
        rows,
        headlines: all.iter().map(sentence).collect(),
        sentences: Vec::new(),
        notes: all
            .iter()
            .flat_map(|it| it.worst.iter().map(move |parting| describe(it, parting)))
            .collect(),
    })
}

fn describe(fidelity: &Fidelity, parting: &Parting) -> String {
    let list = |tokens: &[(String, Option<f64>)]| {
        let each = tokens.iter().map(|(token, share)| {
            format!(
                "{token:?}{}",
                share.map_or(String::new(), |share| format!(" {:.0}%", share * 100.0))
            )
        });
        Vec::from_iter(each).join(", ")
    };
    let (baseline, own) = (list(&parting.baseline), list(&parting.backend));
    format!(
        "After …{:?}, {} has {baseline}; {} has {own}.",
        parting.context, fidelity.baseline, fidelity.backend
    )
}
