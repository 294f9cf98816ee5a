//! An entry of `fidelity`: one backend's answers against the baseline's, part by part. Its grade is
//! its worst part's.

use indexmap::{IndexMap, IndexSet};
use paceline_run::store::{AnswerLine, Suite};
use serde::Serialize;

use super::distance::{Distance, six_decimals};
use super::grade::{Grade, Part, PartGrade};
use super::positions::{Graded, Position, worst_positions};
use super::sheet::{PromptPair, Sheet};
use super::tally::TaskResults;

#[derive(Clone, Debug, Serialize)]
pub struct Fidelity {
    pub baseline: String,
    pub backend: String,
    /// The worst of `parts`, or the first of those that are equally bad.
    #[serde(flatten)]
    pub overall: PartGrade,
    /// Of the first part: completions, or chat where one of the two takes nothing else.
    #[serde(flatten)]
    pub distance: Distance,
    pub(crate) prompt_tokens: Option<u32>,
    pub parts: Vec<PartGrade>,
    /// The parts that one of the two refused, or never finished.
    pub not_compared: Vec<Part>,
    pub topics: IndexMap<String, Distance>,
    pub worst: Vec<Position>,
    pub chat: Option<Graded>,
    pub long_context: Option<Graded>,
    pub under_load: Option<Graded>,
    pub tools: Option<TaskResults>,
    pub json_schema: Option<TaskResults>,
    pub embeddings: Option<Similarity>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Similarity {
    pub(crate) texts: usize,
    pub cosine_mean: f64,
    pub cosine_min: f64,
}

/// The first of `backends` is the baseline. Each of the others gets an entry, if anything was asked at all.
pub fn assess(lines: &[AnswerLine], backends: &[String]) -> Vec<Fidelity> {
    match backends.split_first() {
        Some((baseline, others)) if !lines.is_empty() => others
            .iter()
            .map(|backend| Fidelity::new(lines, baseline, backend))
            .collect(),
        _ => Vec::new(),
    }
}

impl Fidelity {
    pub(super) fn new(lines: &[AnswerLine], baseline_name: &str, backend: &str) -> Self {
        let baseline = Sheet::of(lines, baseline_name);
        let own = Sheet::of(lines, backend);
        let is_chat_only = own.was_asked(Suite::Chat) && !own.was_asked(Suite::Plain);
        let (main_suite, main_part) = if is_chat_only {
            (Suite::Chat, Part::Chat)
        } else {
            (Suite::Plain, Part::Completions)
        };

        let main = Graded::new(&baseline, &own, main_suite);
        let pairs = own.pairs_with(&baseline, main_suite);
        let graded = |suite| {
            own.was_asked(suite)
                .then(|| Graded::new(&baseline, &own, suite))
        };
        let mut fidelity = Self {
            baseline: baseline_name.to_owned(),
            backend: backend.to_owned(),
            overall: main.as_part(main_part),
            distance: main.distance,
            prompt_tokens: main.prompt_tokens,
            parts: Vec::new(),
            not_compared: Vec::new(),
            topics: by_topic(&pairs),
            worst: worst_positions(&pairs),
            chat: graded(Suite::Chat),
            long_context: graded(Suite::LongContext),
            under_load: graded(Suite::UnderLoad),
            tools: TaskResults::new(&baseline, &own, Suite::Tools),
            json_schema: TaskResults::new(&baseline, &own, Suite::Schema),
            embeddings: similarity(&baseline, &own),
        };

        let is_encoder =
            fidelity.embeddings.is_some() && baseline.references(main_suite).next().is_none();
        if !is_encoder {
            fidelity.parts.push(fidelity.overall.clone());
        }
        fidelity.add_other_parts(&baseline);
        fidelity.note_a_lost_engine(&own);
        if let Some(worst) = fidelity.parts.iter().rev().max_by_key(|part| part.grade) {
            fidelity.overall = worst.clone();
        }
        fidelity
    }

    fn add_other_parts(&mut self, baseline: &Sheet) {
        let is_chat_only = self.overall.part == Part::Chat;
        let chat = self.chat.as_ref().filter(|_| !is_chat_only);
        let by_position = [
            (Part::Chat, chat),
            (Part::LongContext, self.long_context.as_ref()),
            (Part::UnderLoad, self.under_load.as_ref()),
        ];
        self.parts.extend(
            by_position
                .iter()
                .filter_map(|(part, graded)| Some(graded.as_ref()?.as_part(*part))),
        );
        if self.chat.is_none() && baseline.failure(Suite::Chat).is_some() {
            self.not_compared.push(Part::Chat);
        }

        for (part, results) in [
            (Part::Tools, &self.tools),
            (Part::JsonSchema, &self.json_schema),
        ] {
            match results.as_ref().map(|results| results.as_part(part)) {
                Some(Some(graded)) => self.parts.push(graded),
                Some(None) => self.not_compared.push(part),
                None => {}
            }
        }

        if let Some(Similarity { cosine_mean, .. }) = self.embeddings {
            let why = format!("its embeddings have a cosine similarity of {cosine_mean:.4}");
            self.parts.push(PartGrade::explained(
                Part::Embeddings,
                Grade::of_similarity(cosine_mean),
                Some(why),
            ));
        }
    }

    /// An engine that hung or died was asked nothing more, so what it had got right settles nothing.
    fn note_a_lost_engine(&mut self, own: &Sheet) {
        let Some(failure) = own.failures().find(|failure| failure.is_unanswered) else {
            return;
        };

        let part = match failure.suite {
            Suite::Plain => Part::Completions,
            Suite::Chat => Part::Chat,
            Suite::LongContext => Part::LongContext,
            Suite::UnderLoad => Part::UnderLoad,
            Suite::Tools => Part::Tools,
            Suite::Schema => Part::JsonSchema,
            Suite::Embeddings => Part::Embeddings,
        };
        let unknown = PartGrade::explained(
            part,
            Grade::Unknown,
            Some(format!("it stopped answering: {}", failure.why)),
        );
        self.not_compared.retain(|&other| other != part);
        match self.parts.iter_mut().find(|graded| graded.part == part) {
            Some(graded) if graded.grade < Grade::Unknown => *graded = unknown,
            Some(_) => {}
            None => self.parts.push(unknown),
        }
    }

    /// `None` for a part that is not compared position by position.
    pub fn distance_in(&self, part: Part) -> Option<&Distance> {
        let graded = match part {
            Part::Completions => return Some(&self.distance),
            Part::Chat => &self.chat,
            Part::LongContext => &self.long_context,
            Part::UnderLoad => &self.under_load,
            Part::Tools | Part::JsonSchema | Part::Embeddings => return None,
        };
        Some(&graded.as_ref()?.distance)
    }

    /// The worst part's name after a space, where there is more than one part.
    pub fn place_of_worst(&self) -> String {
        self.place_of(self.overall.part)
    }

    fn place_of(&self, part: Part) -> String {
        if self.parts.len() > 1 {
            format!(" {}", part.phrase())
        } else {
            String::new()
        }
    }

    /// What a gain in speed costs, if anything. It is a distance, and says nothing of which is better.
    pub fn price(&self) -> Option<String> {
        let how = match self.overall.grade {
            Grade::Far => "differ",
            Grade::Close => "differ a little",
            Grade::Same | Grade::Unknown => return None,
        };
        let agreement = || {
            let top1 = self
                .distance_in(self.overall.part)
                .and_then(|distance| distance.top1);
            format!("{:.0}% same top token", top1.unwrap_or(0.0) * 100.0)
        };

        let evidence = self.overall.why.clone().unwrap_or_else(agreement);
        Some(format!(
            "its answers {how} from {}'s{}: {evidence}",
            self.baseline,
            self.place_of_worst()
        ))
    }

    /// Why these answers rule a backend out: they are past `max_kl`, or without one `far`.
    pub fn objection(&self, max_kl: Option<f64>) -> Option<String> {
        match max_kl {
            Some(limit) => self.excess(limit),
            None => self.price().filter(|_| self.overall.grade == Grade::Far),
        }
    }

    /// Why it is not shown to be within a limit in every part.
    pub fn excess(&self, max_kl: f64) -> Option<String> {
        let mut grades = std::iter::once(&self.overall).chain(&self.parts);
        grades.find_map(|graded| self.excess_in(graded, max_kl))
    }

    fn excess_in(&self, graded: &PartGrade, max_kl: f64) -> Option<String> {
        let place = self.place_of(graded.part);
        if graded.is_fault
            && let Some(why) = &graded.why
        {
            return Some(match place.trim_start() {
                "" => why.clone(),
                place => format!("{place}, {why}"),
            });
        }

        let kl = self.distance_in(graded.part)?.kl?;
        (kl > max_kl).then(|| format!("its KL divergence{place} is {kl:.4}, above {max_kl}"))
    }
}

fn by_topic(pairs: &[PromptPair]) -> IndexMap<String, Distance> {
    let topics: IndexSet<&String> = pairs
        .iter()
        .map(|(reference, _)| &reference.topic)
        .collect();
    let with_distance = |topic: &String| {
        let of_topic = pairs
            .iter()
            .filter(|(reference, _)| reference.topic == *topic);
        (topic.clone(), Distance::of(of_topic))
    };
    topics.into_iter().map(with_distance).collect()
}

fn similarity(baseline: &Sheet, own: &Sheet) -> Option<Similarity> {
    let pairs = baseline.vectors()?.iter().zip(own.vectors()?);
    let cosines: Vec<f64> = pairs
        .map(|(expected, seen)| cosine(expected, seen))
        .collect();
    Some(Similarity {
        texts: cosines.len(),
        cosine_min: six_decimals(cosines.iter().copied().reduce(f64::min)?),
        cosine_mean: six_decimals(cosines.iter().sum::<f64>() / cosines.len() as f64),
    })
}

/// Vectors of other lengths, or with a NaN, have nothing in common.
fn cosine(first: &[f32], second: &[f32]) -> f64 {
    let dot = |a: &[f32], b: &[f32]| -> f64 {
        a.iter()
            .zip(b)
            .map(|(&a, &b)| f64::from(a) * f64::from(b))
            .sum()
    };
    let cosine = dot(first, second) / (dot(first, first) * dot(second, second)).sqrt();
    if first.len() == second.len() && cosine.is_finite() {
        cosine
    } else {
        0.0
    }
}
