//! The comparison of answers, as a table and sentences.

use indexmap::IndexSet;
use paceline_analysis::{
    Distance, Fidelity, Grade, Graded, Part, Position, Summary, Tally, TaskResults,
};

use crate::layout::table::{Row, Table, Value, keyword, list, paragraph, percent};

pub(crate) const LEGEND: &str = "A backend's grade is that of its worst part. KL is the mean divergence from the \
    baseline's next-token probabilities, in nats: under 0.01 is `same`, and under 0.1 `close`. It is a \
    distance, and does not say which model is better.";

/// The grades of the backends that the report shows, in a sentence or a few.
pub(crate) fn overview(summary: &Summary) -> Option<String> {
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

    let name = |fidelity: &&Fidelity| match fidelity.overall.grade {
        Grade::Same => fidelity.backend.clone(),
        _ => format!("{}{}", fidelity.backend, fidelity.place_of_worst()),
    };
    let of_grade = |(grade, words)| {
        let names = list(
            shown
                .iter()
                .filter(|fidelity| fidelity.overall.grade == grade)
                .map(name),
        );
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

/// One backend's grade, the part that earned it, and that part's figures.
fn sentence(fidelity: &Fidelity) -> String {
    let Fidelity {
        backend,
        baseline,
        overall,
        ..
    } = fidelity;
    let place = fidelity.place_of_worst();
    let claim = match overall.grade {
        Grade::Same => format!("{backend} gives the same answers as {baseline}"),
        Grade::Close => format!("{backend}'s answers are close to {baseline}'s{place}"),
        Grade::Far => format!("{backend}'s answers are far from {baseline}'s{place}"),
        Grade::Unknown => format!("Whether {backend} gives {baseline}'s answers{place} is unknown"),
    };

    let figures = fidelity.distance_in(overall.part).and_then(figures);
    let evidence: Vec<String> = overall.why.clone().into_iter().chain(figures).collect();
    let mut text = format!("{claim}: {}.", evidence.join("; "));

    let as_bad = fidelity
        .parts
        .iter()
        .filter(|part| part.grade == overall.grade && part.part != overall.part);
    let other_places = list(as_bad.map(|part| part.part.phrase()));
    if overall.grade != Grade::Same && !other_places.is_empty() {
        text += &format!(
            " The grade is also `{}` {other_places}.",
            keyword(overall.grade)
        );
    }

    if !fidelity.not_compared.is_empty() {
        let places = list(fidelity.not_compared.iter().map(|part| part.phrase()));
        text += &format!(
            " They were not compared {places}, which one of the two refused or did not finish."
        );
    }
    text
}

fn figures(distance: &Distance) -> Option<String> {
    let top1 = distance.top1? * 100.0;
    let kl = kl_with_interval(distance).map_or(String::new(), |kl| format!(", KL {kl}"));
    Some(format!(
        "{top1:.0}% same top token{kl}, over {} positions",
        distance.positions
    ))
}

fn kl_with_interval(distance: &Distance) -> Option<String> {
    let kl = distance.kl?;
    let digits = if kl < 0.01 { 4 } else { 3 };
    Some(match distance.kl_interval {
        Some([low, high]) => format!("{kl:.digits$} [{low:.digits$}, {high:.digits$}]"),
        None => format!("{kl:.digits$}"),
    })
}

/// Such as "96%, KL 0.0028".
fn brief(distance: &Distance) -> Option<String> {
    let top1 = distance.top1? * 100.0;
    let kl = distance
        .kl
        .map_or(String::new(), |kl| format!(", KL {kl:.4}"));
    Some(format!("{top1:.0}%{kl}"))
}

fn grade_and_brief(graded: &Graded) -> String {
    let grade = keyword(graded.grade);
    match brief(&graded.distance) {
        Some(figures) => format!("{grade}: {figures}"),
        None => grade,
    }
}

/// A column per backend, the baseline's with only what it did by itself. A tune has a table of its own.
pub(crate) fn table(summary: &Summary) -> Option<Table> {
    let first = summary
        .fidelity
        .first()
        .filter(|_| summary.tune.is_none())?;
    let mut rows = Rows {
        backends: &summary.fidelity,
        rows: Vec::new(),
    };
    rows.add_main_part();
    rows.add_other_parts();
    rows.add_tasks();
    rows.add("embeddings' cosine", None, |fidelity| {
        let similarity = fidelity.embeddings.as_ref()?;
        Some(format!(
            "{:.4}, at least {:.4}",
            similarity.cosine_mean, similarity.cosine_min
        ))
    });

    let mut columns = vec![first.baseline.clone()];
    columns.extend(
        summary
            .fidelity
            .iter()
            .map(|fidelity| fidelity.backend.clone()),
    );
    let mut table = Table::new("answers", columns, rows.rows);
    for fidelity in &summary.fidelity {
        table.headlines.push(sentence(fidelity));
        table.notes.extend(
            fidelity
                .worst
                .iter()
                .map(|position| describe(fidelity, position)),
        );
    }
    Some(table)
}

struct Rows<'a> {
    backends: &'a [Fidelity],
    rows: Vec<Row>,
}

impl Rows<'_> {
    /// Unless no backend has a text for it.
    fn add(
        &mut self,
        label: &str,
        baseline: Option<String>,
        text: impl Fn(&Fidelity) -> Option<String>,
    ) {
        if let Some(mut row) = Row::of_texts(label, self.backends.iter().map(text)) {
            row.cells.insert(0, Value::or_dash(baseline));
            self.rows.push(row);
        }
    }

    fn add_main_part(&mut self) {
        self.add("grade", Some("baseline".to_owned()), |fidelity| {
            Some(keyword(fidelity.overall.grade))
        });
        self.add("worst part", None, |fidelity| {
            let stands_out = fidelity.parts.len() > 1 && fidelity.overall.grade != Grade::Same;
            stands_out.then(|| keyword(fidelity.overall.part).replace('_', " "))
        });
        self.add("completions", None, |fidelity| {
            let graded = fidelity
                .parts
                .iter()
                .find(|graded| graded.part == Part::Completions)?;
            (fidelity.parts.len() > 1).then(|| keyword(graded.grade))
        });

        self.add("same top token", None, |fidelity| {
            fidelity.distance.top1.map(percent)
        });
        self.add("KL, nats", None, |fidelity| {
            kl_with_interval(&fidelity.distance)
        });
        self.add("positions", None, |fidelity| match fidelity.distance {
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

        let topics: IndexSet<&String> = self
            .backends
            .iter()
            .flat_map(|fidelity| fidelity.topics.keys())
            .collect();
        if topics.len() > 1 {
            for topic in topics {
                self.add(&format!("on {topic}"), None, |fidelity| {
                    brief(fidelity.topics.get(topic)?)
                });
            }
        }
    }

    fn add_other_parts(&mut self) {
        self.add("in chat", None, |fidelity| {
            fidelity.chat.as_ref().map(grade_and_brief)
        });
        self.add("a chat's length", None, |fidelity| {
            let [expected, seen] = fidelity.chat.as_ref()?.other_prompt_length?;
            Some(format!("{seen} tokens for {expected}"))
        });

        let depth = self
            .backends
            .iter()
            .find_map(|fidelity| fidelity.long_context.as_ref()?.prompt_tokens);
        let label = depth.map_or("in a long context".to_owned(), |tokens| {
            format!("after {tokens} tokens")
        });
        self.add(&label, None, |fidelity| {
            fidelity.long_context.as_ref().map(grade_and_brief)
        });
        self.add("under load", None, |fidelity| {
            fidelity.under_load.as_ref().map(grade_and_brief)
        });
    }

    fn add_tasks(&mut self) {
        self.add_count("tool calls made", Part::Tools, |tally| tally.calls);
        self.add_count("calls left in the text", Part::Tools, |tally| {
            tally.left_in_text
        });
        self.add_count("calls parsed and valid", Part::Tools, |tally| tally.valid);
        self.add("calls where the baseline calls", None, |fidelity| {
            let tools = fidelity
                .tools
                .as_ref()
                .filter(|tools| tools.baseline.calls > 0)?;
            Some(format!(
                "{} of {}",
                tools.calls_where_baseline_calls, tools.baseline.calls
            ))
        });
        self.add_count("JSON that fits its schema", Part::JsonSchema, |tally| {
            tally.valid
        });
    }

    fn add_count(&mut self, label: &str, part: Part, count: fn(&Tally) -> usize) {
        let text = |tally: &Tally, asked: usize| match tally.answered {
            0 => "refused".to_owned(),
            _ => format!("{} of {asked}", count(tally)),
        };
        let any = self
            .backends
            .iter()
            .find_map(|fidelity| task_results(fidelity, part));
        let baseline = any.map(|results| text(&results.baseline, results.asked));
        self.add(label, baseline, |fidelity| {
            task_results(fidelity, part).map(|results| text(&results.backend, results.asked))
        });
    }
}

fn task_results(fidelity: &Fidelity, part: Part) -> Option<&TaskResults> {
    if part == Part::Tools {
        fidelity.tools.as_ref()
    } else {
        fidelity.json_schema.as_ref()
    }
}

fn describe(fidelity: &Fidelity, position: &Position) -> String {
    let with_odds = |(token, share): &(String, Option<f64>)| match share {
        Some(share) => format!("{token:?} {:.0}%", share * 100.0),
        None => format!("{token:?}"),
    };
    format!(
        "After …{:?}, {} has {}; {} has {}.",
        position.context,
        fidelity.baseline,
        list(position.baseline.iter().map(with_odds)),
        fidelity.backend,
        list(position.backend.iter().map(with_odds)),
    )
}
