//! Compares a backend's answers in two runs, each of which asked the same prompts for itself.
//!
//! Each run follows its own baseline's continuation. Up to and with the first token at which the two
//! continuations differ, both runs gave the same prefixes, so those positions can be compared.

use paceline_run::store::{Answer, AnswerLine, Choice, FORMAT, Followed, Reference, Suite};

use super::fidelity::Fidelity;
use super::sheet::Sheet;

const BEFORE: &str = "the saved run";

/// `None` if the backend gave no answers in the earlier run.
pub(crate) fn across_runs(
    earlier_lines: &[AnswerLine],
    earlier_name: &str,
    later_lines: &[AnswerLine],
    later_name: &str,
) -> Option<Fidelity> {
    let earlier = Sheet::of(earlier_lines, earlier_name);
    let later = Sheet::of(later_lines, later_name);
    let mut lines = Vec::new();
    let mut add = |backend: &str, answer| {
        lines.push(AnswerLine {
            format: FORMAT,
            backend: backend.to_owned(),
            answer,
        });
    };

    for old in references(earlier_lines) {
        let Some(before) = choices_along(&earlier, old) else {
            continue;
        };

        let is_same_prompt = |new: &&Reference| {
            new.suite == old.suite && new.prompt == old.prompt && new.text == old.text
        };
        let new = references(later_lines).find(is_same_prompt);
        let shared = new.map_or(0, |new| shared_prefixes(old, new));
        let choices: Vec<Choice> = before
            .choices
            .into_iter()
            .take(shared)
            .map_while(|choice| choice)
            .collect();

        if let Some(mut after) = new.and_then(|new| choices_along(&later, new)) {
            after.choices.truncate(choices.len());
            add(later_name, Answer::Choices(after));
        }

        let reference = Reference {
            choices,
            prompt_tokens: before.prompt_tokens,
            is_empty: before.is_empty,
            ..old.clone()
        };
        add(BEFORE, Answer::Reference(reference));
    }

    for failure in later.failures() {
        add(later_name, Answer::Failure(failure.clone()));
    }
    for (backend, sheet) in [(BEFORE, &earlier), (later_name, &later)] {
        if let Some(vectors) = sheet.vectors() {
            add(
                backend,
                Answer::Embeddings {
                    vectors: vectors.clone(),
                },
            );
        }
    }
    let has_saved_answers = lines.iter().any(|line| line.backend == BEFORE);
    has_saved_answers.then(|| Fidelity::new(&lines, BEFORE, later_name))
}

fn references(lines: &[AnswerLine]) -> impl Iterator<Item = &Reference> {
    lines.iter().filter_map(|line| match &line.answer {
        Answer::Reference(reference) if matches!(reference.suite, Suite::Plain | Suite::Chat) => {
            Some(reference)
        }
        _ => None,
    })
}

/// What a backend chose along a continuation, whether it made that itself or followed it.
fn choices_along(sheet: &Sheet, reference: &Reference) -> Option<Followed> {
    let Reference { suite, prompt, .. } = *reference;
    if sheet.references(suite).any(|own| own.prompt == prompt) {
        return Some(Followed {
            suite,
            prompt,
            choices: reference.choices.iter().cloned().map(Some).collect(),
            prompt_tokens: reference.prompt_tokens,
            is_empty: reference.is_empty,
        });
    }
    sheet
        .followed(suite)
        .find(|followed| followed.prompt == prompt)
        .cloned()
}

fn shared_prefixes(first: &Reference, second: &Reference) -> usize {
    let pairs = first.choices.iter().zip(&second.choices);
    let alike = pairs
        .take_while(|(first, second)| first.token == second.token)
        .count();
    (alike + 1).min(second.choices.len())
}
