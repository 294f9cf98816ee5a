//! Grades a suite that is compared position by position.

use paceline_run::store::{Choice, Reference, Suite};
use serde::Serialize;

use super::distance::{Distance, divergence};
use super::grade::{Grade, Part, PartGrade, SAME_KL};
use super::sheet::{PromptPair, Sheet};
use crate::digits::tidy;

const WORST_POSITIONS: usize = 3;
const SHOWN_TOKENS: usize = 3;
const SHOWN_CONTEXT_CHARACTERS: usize = 60;
/// From one in this many, empty or broken answers make a backend `far`.
const BROKEN_ONE_IN: usize = 10;

#[derive(Clone, Debug, Serialize)]
pub struct Graded {
    #[serde(flatten)]
    pub distance: Distance,
    pub grade: Grade,
    /// Where the figures alone do not explain the grade.
    pub(crate) why: Option<String>,
    /// Of the longest prompt.
    pub prompt_tokens: Option<u32>,
    /// The baseline's count and this backend's, for the first prompt on which they differ.
    pub other_prompt_length: Option<[u32; 2]>,
}

/// A position, with what led up to it and each side's likeliest tokens and their probabilities.
#[derive(Clone, Debug, Serialize)]
pub struct Position {
    pub context: String,
    pub(crate) kl: Option<f64>,
    pub baseline: Vec<(String, Option<f64>)>,
    pub backend: Vec<(String, Option<f64>)>,
}

impl Graded {
    pub(super) fn new(baseline: &Sheet, own: &Sheet, suite: Suite) -> Self {
        let pairs = own.pairs_with(baseline, suite);
        let mut graded = Self {
            distance: Distance::of(&pairs),
            grade: Grade::Unknown,
            why: None,
            prompt_tokens: baseline
                .references(suite)
                .filter_map(|reference| reference.prompt_tokens)
                .max(),
            other_prompt_length: pairs.iter().find_map(other_length),
        };

        let by_divergence = graded.distance.kl.map(Grade::of_divergence);
        if let Some(why) = empty_replies(&pairs).or_else(|| broken_positions(&graded.distance)) {
            graded.grade = Grade::Far;
            graded.why = Some(why);
        } else if let Some(grade) = by_divergence
            && (grade == Grade::Far || graded.covers_half_of(baseline, suite))
        {
            graded.grade = grade;
        } else {
            graded.why = Some(graded.why_unknown(baseline, own, suite));
        }

        if suite == Suite::Chat {
            graded.note_other_lengths(&pairs);
        }
        graded
    }

    pub(super) fn as_part(&self, part: Part) -> PartGrade {
        PartGrade {
            part,
            grade: self.grade,
            why: self.why.clone(),
            is_fault: self.why.is_some(),
        }
    }

    /// Chats are compared only until they differ, so there it is the prompts that count.
    fn covers_half_of(&self, baseline: &Sheet, suite: Suite) -> bool {
        if suite == Suite::Chat {
            let answered = baseline
                .references(suite)
                .filter(|reference| !reference.choices.is_empty());
            return 2 * self.distance.scored_prompts >= answered.count();
        }
        2 * self.distance.scored >= asked_positions(baseline, suite)
    }

    fn why_unknown(&self, baseline: &Sheet, own: &Sheet, suite: Suite) -> String {
        let asked = asked_positions(baseline, suite);
        let Distance {
            positions, skipped, ..
        } = self.distance;
        if asked == 0 {
            return match baseline.failure(suite) {
                Some(failure) => format!("the baseline failed: {}", failure.why),
                None => "the baseline gave no text to compare with".to_owned(),
            };
        }

        if let Some(failure) = own.failure(suite) {
            format!("it failed: {}", failure.why)
        } else if positions > 0 && self.distance.kl.is_none() {
            "one of the two gives no top logprobs, so only the chosen tokens were compared"
                .to_owned()
        } else if let Some([expected, seen]) =
            self.other_prompt_length.filter(|_| suite != Suite::Chat)
        {
            format!(
                "it counts {seen} tokens in a prompt of {expected}, so it adds or drops a BOS, or has another tokenizer"
            )
        } else if skipped > 0 {
            format!("only {positions} of {asked} positions could be given the same prefix")
        } else {
            format!(
                "it gave logprobs at only {} of {asked} positions",
                self.distance.scored
            )
        }
    }

    /// The model then reads other tokens, however alike the first few of its reply may be. A template
    /// changes every chat, and a tokenizer as a rule only some.
    fn note_other_lengths(&mut self, pairs: &[PromptPair]) {
        let Some([expected, seen]) = self.other_prompt_length else {
            return;
        };

        let differing = pairs.iter().filter_map(other_length).count();
        let all = pairs.len();
        let finding = if 2 * differing > all {
            format!(
                "it uses another chat template, which makes {seen} tokens of a chat where the baseline's makes {expected}"
            )
        } else {
            format!(
                "it makes prompts of another length of {differing} of {all} chats, such as {seen} tokens for \
                 {expected}, so its tokenizer or its template differs"
            )
        };

        self.grade = self.grade.max(Grade::Close);
        self.why = Some(match &self.why {
            Some(why) => format!("{why}; {finding}"),
            None => finding,
        });
    }
}

/// The baseline's count of a prompt's tokens and the backend's, if they differ.
fn other_length((reference, own): &PromptPair) -> Option<[u32; 2]> {
    let expected = reference.prompt_tokens?;
    let seen = own.prompt_tokens?;
    (expected != seen).then_some([expected, seen])
}

fn asked_positions(baseline: &Sheet, suite: Suite) -> usize {
    baseline
        .references(suite)
        .map(|reference| reference.choices.len())
        .sum()
}

fn empty_replies(pairs: &[PromptPair]) -> Option<String> {
    let only_own = pairs
        .iter()
        .filter(|(reference, own)| own.is_empty && !reference.is_empty)
        .count();
    let only_baseline = pairs
        .iter()
        .filter(|(reference, own)| reference.is_empty && !own.is_empty)
        .count();
    let all = pairs.len();
    if only_own * BROKEN_ONE_IN > all {
        Some(format!("it gave no text in {only_own} of {all} replies"))
    } else if only_baseline * BROKEN_ONE_IN > all {
        Some(format!(
            "the baseline gave no text in {only_baseline} of {all} replies"
        ))
    } else {
        None
    }
}

fn broken_positions(distance: &Distance) -> Option<String> {
    let Distance {
        broken, positions, ..
    } = distance;
    (broken * BROKEN_ONE_IN > *positions)
        .then(|| format!("it gave no text, or NaN, at {broken} of {positions} positions"))
}

/// The few positions at which the two differ most.
pub(super) fn worst_positions(pairs: &[PromptPair]) -> Vec<Position> {
    let mut differing = Vec::new();
    for &(reference, followed) in pairs {
        for (at, (expected, own)) in reference.choices.iter().zip(&followed.choices).enumerate() {
            let Some(own) = own else { continue };
            let kl = divergence(expected, own);
            if kl >= Some(SAME_KL) || own.token != expected.token {
                differing.push((kl, reference, at, own));
            }
        }
    }

    differing.sort_by(|first, second| second.0.unwrap_or(0.0).total_cmp(&first.0.unwrap_or(0.0)));

    let describe = |(kl, reference, at, own): (_, &Reference, usize, _)| Position {
        context: context_before(reference, at),
        kl,
        baseline: likeliest(&reference.choices[at]),
        backend: likeliest(own),
    };
    differing
        .into_iter()
        .take(WORST_POSITIONS)
        .map(describe)
        .collect()
}

fn context_before(reference: &Reference, position: usize) -> String {
    let mut text = reference.text.clone();
    text.extend(
        reference.choices[..position]
            .iter()
            .map(|choice| choice.token.as_str()),
    );
    let hidden = text
        .chars()
        .count()
        .saturating_sub(SHOWN_CONTEXT_CHARACTERS);
    text.chars().skip(hidden).collect()
}

fn likeliest(choice: &Choice) -> Vec<(String, Option<f64>)> {
    if choice.top.is_empty() {
        return vec![(choice.token.clone(), None)];
    }
    let with_probability =
        |(token, logprob): &(String, f64)| (token.clone(), Some(tidy(logprob.exp())));
    choice
        .top
        .iter()
        .take(SHOWN_TOKENS)
        .map(with_probability)
        .collect()
}
