//! From the stored answers to an entry of `fidelity` for each backend.

use indexmap::{IndexMap, IndexSet};
use serde::Serialize;

use super::distance::{Distance, divergence};
use super::tasks::{self, Outcome};
use crate::store::{Answer, AnswerLine, Choice, Reference, Suite};

/// Mean KL divergences in nats, under which answers are the same, and close.
const SAME_KL: f64 = 0.01;
const CLOSE_KL: f64 = 0.1;
/// Likewise for mean cosine similarities, from above.
const SAME_COSINE: f64 = 0.999;
const CLOSE_COSINE: f64 = 0.99;
const WORST_POSITIONS: usize = 3;
const CONTEXT_CHARACTERS: usize = 60;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Grade {
    Same,
    Close,
    Far,
    Unknown,
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Fidelity {
    pub(crate) baseline: String,
    pub(crate) backend: String,
    #[serde(flatten)]
    pub(crate) overall: Graded,
    pub(crate) topics: IndexMap<String, Distance>,
    pub(crate) worst: Vec<Parting>,
    pub(crate) long_context: Option<Graded>,
    pub(crate) under_load: Option<Graded>,
    pub(crate) tools: Option<Tasks>,
    pub(crate) json_schema: Option<Tasks>,
    pub(crate) embeddings: Option<Similarity>,
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Graded {
    #[serde(flatten)]
    pub(crate) distance: Distance,
    pub(crate) grade: Grade,
    /// Where the figures alone do not explain the grade.
    pub(crate) why: Option<String>,
    /// Of the longest prompt.
    pub(crate) prompt_tokens: Option<u32>,
}

/// A position, with what led up to it and each side's likeliest tokens.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct Parting {
    pub(crate) context: String,
    pub(crate) kl: Option<f64>,
    pub(crate) baseline: Vec<(String, Option<f64>)>,
    pub(crate) backend: Vec<(String, Option<f64>)>,
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Tasks {
    pub(crate) asked: usize,
    pub(crate) baseline: Tally,
    pub(crate) backend: Tally,
    /// Of the tasks in which the baseline made a call, those in which this backend made one too.
    pub(crate) calls_where_baseline_calls: usize,
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Tally {
    pub(crate) answered: usize,
    /// Parsed or not.
    pub(crate) calls: usize,
    pub(crate) left_in_text: usize,
    pub(crate) valid: usize,
    pub(crate) refusal: Option<String>,
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Similarity {
    pub(crate) texts: usize,
    pub(crate) cosine_mean: f64,
    pub(crate) cosine_min: f64,
}

/// One backend's lines.
struct Sheet<'a>(Vec<&'a Answer>);

type Followed<'a> = (&'a Reference, &'a [Option<Choice>]);

/// The first of `backends` is the baseline. Each of the others gets an entry, if anything was asked at all.
pub(crate) fn assess(lines: &[AnswerLine], backends: &[String]) -> Vec<Fidelity> {
    let Some((baseline, others)) = backends.split_first().filter(|_| !lines.is_empty()) else {
        return Vec::new();
    };
    let sheet = |name: &String| {
        Sheet(
            lines
                .iter()
                .filter(|line| line.backend == *name)
                .map(|line| &line.answer)
                .collect(),
        )
    };
    let reference = sheet(baseline);
    let entry = |backend: &String| {
        let own = sheet(backend);
        let suite = if own.took(Suite::Chat) {
            Suite::Chat
        } else {
            Suite::Plain
        };
        let (followed, embeddings) = (
            own.followed(&reference, suite),
            similarity(&reference, &own),
        );
        let apart = |suite| own.took(suite).then(|| graded(&reference, &own, suite));
        let mut overall = graded(&reference, &own, suite);
        if let Some(Similarity { cosine_mean, .. }) = embeddings
            .as_ref()
            .filter(|_| reference.references(suite).next().is_none())
        {
            let grade = [(SAME_COSINE, Grade::Same), (CLOSE_COSINE, Grade::Close)]
                .into_iter()
                .find(|(least, _)| cosine_mean >= least);
            overall.grade = grade.map_or(Grade::Far, |(_, grade)| grade);
            overall.why = Some(format!(
                "its embeddings have a cosine similarity of {cosine_mean:.4}"
            ));
        }
        let topics: IndexSet<&String> = followed
            .iter()
            .map(|(reference, _)| &reference.topic)
            .collect();
        let of_topic = |topic: &String| {
            distance(
                followed
                    .iter()
                    .filter(|(reference, _)| reference.topic == *topic),
            )
        };
        Fidelity {
            baseline: baseline.clone(),
            backend: backend.clone(),
            overall,
            topics: topics
                .into_iter()
                .map(|topic| (topic.clone(), of_topic(topic)))
                .collect(),
            worst: worst(&followed),
            long_context: apart(Suite::LongContext),
            under_load: apart(Suite::UnderLoad),
            tools: compare_tasks(&reference, &own, Suite::Tools),
            json_schema: compare_tasks(&reference, &own, Suite::Schema),
            embeddings,
        }
    };
    others.iter().map(entry).collect()
}

impl Fidelity {
    /// What a gain in speed costs, if anything. It is a distance, and says nothing of which is better.
    pub(crate) fn price(&self) -> Option<String> {
        let Graded {
            distance,
            grade,
            why,
            ..
        } = &self.overall;
        let how = match grade {
            Grade::Far => "differ",
            Grade::Close => "differ a little",
            Grade::Same | Grade::Unknown => return None,
        };
        let agreement = || {
            format!(
                "{:.0}% same top token",
                distance.top1.unwrap_or(0.0) * 100.0
            )
        };
        Some(format!(
            "its answers {how} from {}'s: {}",
            self.baseline,
            why.clone().unwrap_or_else(agreement)
        ))
    }

    /// Why these answers rule a backend out: they are past `max_kl`, or without one `far`.
    pub(crate) fn objection(&self, max_kl: Option<f64>) -> Option<String> {
        match max_kl {
            Some(limit) => self.excess(limit),
            None => self.price().filter(|_| self.overall.grade == Grade::Far),
        }
    }

    /// Why it is not shown to be within a limit. The smaller suites are held to it by their intervals.
    pub(crate) fn excess(&self, max_kl: f64) -> Option<String> {
        let Graded {
            distance,
            grade,
            why,
            ..
        } = &self.overall;
        if let Some(why) = why
            .as_ref()
            .filter(|_| matches!(grade, Grade::Far | Grade::Unknown))
        {
            return Some(why.clone());
        }
        let apart = |graded: &Option<Graded>| Some(graded.as_ref()?.distance.kl_interval?[0]);
        let suites = [
            ("", distance.kl),
            (" deep in a context", apart(&self.long_context)),
            (" under load", apart(&self.under_load)),
        ];
        suites.into_iter().find_map(|(place, kl)| {
            Some(format!(
                "its KL divergence{place} is {:.4}, above {max_kl}",
                kl.filter(|&kl| kl > max_kl)?
            ))
        })
    }
}

impl<'a> Sheet<'a> {
    fn references(&self, suite: Suite) -> impl Iterator<Item = &'a Reference> {
        let suite = if suite == Suite::UnderLoad {
            Suite::Plain
        } else {
            suite
        };
        self.0.iter().filter_map(move |answer| match answer {
            Answer::Reference(reference) if reference.suite == suite => Some(reference),
            _ => None,
        })
    }

    fn followed(&self, baseline: &Self, wanted: Suite) -> Vec<Followed<'a>> {
        let references: IndexMap<usize, &Reference> = baseline
            .references(wanted)
            .map(|it| (it.prompt, it))
            .collect();
        let pair = |answer: &&'a Answer| match answer {
            Answer::Choices {
                suite,
                prompt,
                choices,
            } if *suite == wanted => Some((*references.get(prompt)?, &choices[..])),
            _ => None,
        };
        self.0.iter().filter_map(pair).collect()
    }

    fn took(&self, wanted: Suite) -> bool {
        self.0.iter().any(|answer| matches!(answer, Answer::Choices { suite, .. } | Answer::Failure { suite, .. } if *suite == wanted))
    }

    fn failure(&self, wanted: Suite) -> Option<&'a String> {
        self.0.iter().find_map(|answer| match answer {
            Answer::Failure { suite, why } if *suite == wanted => Some(why),
            _ => None,
        })
    }

    fn outcomes(&self, suite: Suite) -> Vec<Option<Outcome>> {
        let outcome = |task: &tasks::Task| {
            self.0.iter().find_map(|answer| match answer {
                Answer::Message {
                    task: name,
                    message,
                } if name == task.name => Some(task.judge(message)),
                _ => None,
            })
        };
        tasks::all()
            .iter()
            .filter(|task| task.suite == suite)
            .map(outcome)
            .collect()
    }

    fn vectors(&self) -> Option<&'a Vec<Vec<f32>>> {
        self.0.iter().find_map(|answer| {
            if let Answer::Embeddings { vectors } = answer {
                Some(vectors)
            } else {
                None
            }
        })
    }
}

fn distance<'a>(followed: impl Iterator<Item = &'a Followed<'a>>) -> Distance {
    Distance::of(followed.map(|(reference, own)| (&reference.choices[..], *own)))
}

fn graded(baseline: &Sheet, own: &Sheet, suite: Suite) -> Graded {
    let distance = distance(own.followed(baseline, suite).iter());
    let asked: usize = baseline
        .references(suite)
        .map(|reference| reference.choices.len())
        .sum();
    let unknown = |why: String| (Grade::Unknown, Some(why));
    let Distance {
        positions,
        broken,
        scored,
        skipped,
        ..
    } = distance;
    let (grade, why) = match distance.kl {
        _ if asked == 0 => unknown(match baseline.failure(suite) {
            Some(why) => format!("the baseline failed: {why}"),
            None => "the baseline gave no text to compare with".to_owned(),
        }),
        _ if broken * 10 > positions => (
            Grade::Far,
            Some(format!(
                "it gave no text, or NaN, at {broken} of {positions} positions"
            )),
        ),
        Some(CLOSE_KL..) => (Grade::Far, None),
        // What could not be checked is never passed.
        Some(kl) if 2 * scored >= asked => (
            if kl < SAME_KL {
                Grade::Same
            } else {
                Grade::Close
            },
            None,
        ),
        _ if let Some(why) = own.failure(suite) => unknown(format!("it failed: {why}")),
        None if positions > 0 => unknown(
            "one of the two gives no top logprobs, so only the chosen tokens were compared"
                .to_owned(),
        ),
        _ if skipped > 0 => unknown(format!(
            "only {positions} of {asked} positions could be given the same prefix"
        )),
        _ => unknown("it was not asked".to_owned()),
    };
    Graded {
        distance,
        grade,
        why,
        prompt_tokens: baseline
            .references(suite)
            .filter_map(|it| it.prompt_tokens)
            .max(),
    }
}

fn worst(followed: &[Followed]) -> Vec<Parting> {
    let positions = followed.iter().flat_map(|&(reference, own)| {
        let pairs = reference.choices.iter().zip(own).enumerate();
        pairs.filter_map(move |(at, (expected, own))| {
            Some((
                divergence(expected, own.as_ref()?),
                reference,
                at,
                own.as_ref()?,
            ))
        })
    });
    let mut parted = Vec::from_iter(positions.filter(|(kl, reference, at, own)| {
        *kl >= Some(SAME_KL) || own.token != reference.choices[*at].token
    }));
    parted.sort_by(|a, b| b.0.unwrap_or(0.0).total_cmp(&a.0.unwrap_or(0.0)));
    let likeliest = |choice: &Choice| match choice.top.is_empty() {
        true => vec![(choice.token.clone(), None)],
        false => choice
            .top
            .iter()
            .take(3)
            .map(|(token, logprob)| (token.clone(), Some((logprob.exp() * 1e4).round() / 1e4)))
            .collect(),
    };
    let describe = |&(kl, reference, at, own): &(Option<f64>, &Reference, usize, &Choice)| {
        let before = reference.choices[..at]
            .iter()
            .fold(reference.text.clone(), |text, choice| text + &choice.token);
        let context = before
            .chars()
            .skip(before.chars().count().saturating_sub(CONTEXT_CHARACTERS))
            .collect();
        Parting {
            context,
            kl,
            baseline: likeliest(&reference.choices[at]),
            backend: likeliest(own),
        }
    };
    parted.iter().take(WORST_POSITIONS).map(describe).collect()
}

fn compare_tasks(baseline: &Sheet, own: &Sheet, suite: Suite) -> Option<Tasks> {
    let is_call = |outcome: &Option<Outcome>| {
        suite == Suite::Tools && outcome.is_some_and(|outcome| outcome != Outcome::Nothing)
    };
    let tally = |sheet: &Sheet| {
        let outcomes = sheet.outcomes(suite);
        let count = |wanted| {
            outcomes
                .iter()
                .filter(|&&outcome| outcome == Some(wanted))
                .count()
        };
        Tally {
            answered: outcomes.iter().flatten().count(),
            calls: outcomes.iter().filter(|outcome| is_call(outcome)).count(),
            left_in_text: count(Outcome::LeftInText),
            valid: count(Outcome::Valid),
            refusal: sheet.failure(suite).cloned(),
        }
    };
    let (expected, backend) = (baseline.outcomes(suite), tally(own));
    (backend.answered > 0 || backend.refusal.is_some()).then(|| Tasks {
        asked: expected.len(),
        calls_where_baseline_calls: expected
            .iter()
            .zip(own.outcomes(suite))
            .filter(|(a, b)| is_call(a) && is_call(b))
            .count(),
        baseline: tally(baseline),
        backend,
    })
}

fn similarity(baseline: &Sheet, own: &Sheet) -> Option<Similarity> {
    let dot = |a: &[f32], b: &[f32]| {
        a.iter()
            .zip(b)
            .map(|(&a, &b)| f64::from(a) * f64::from(b))
            .sum::<f64>()
    };
    // Vectors of other lengths, or with a NaN, have nothing in common.
    let cosine = |(a, b): (&Vec<f32>, &Vec<f32>)| {
        Some(dot(a, b) / (dot(a, a) * dot(b, b)).sqrt())
            .filter(|cosine| a.len() == b.len() && cosine.is_finite())
            .unwrap_or(0.0)
    };
    let cosines = Vec::from_iter(baseline.vectors()?.iter().zip(own.vectors()?).map(cosine));
    let rounded = |value: f64| (value * 1e6).round() / 1e6;
    Some(Similarity {
        texts: cosines.len(),
        cosine_min: rounded(cosines.iter().copied().reduce(f64::min)?),
        cosine_mean: rounded(cosines.iter().sum::<f64>() / cosines.len() as f64),
    })
}
