//! Whether two backends serve one model.

use paceline_run::store::BackendFacts;

/// A file that repeats a small model's tied embedding counts a fifth more parameters.
const SAME_SIZE: f64 = 1.25;

/// Engines pad a vocabulary by a few hundred ids.
const VOCABULARY_PADDING: u32 = 1024;

/// In words, what shows that the two serve different models.
pub(super) fn difference(baseline: &BackendFacts, other: &BackendFacts) -> Option<String> {
    if let Some((first, second)) = baseline.vocabulary.zip(other.vocabulary)
        && first.abs_diff(second) > VOCABULARY_PADDING
    {
        return Some(format!(
            "their vocabularies have {first} and {second} tokens"
        ));
    }

    let millions = |facts: &BackendFacts| Some(facts.parameters? as f64 / 1e6);
    if let Some((first, second)) = millions(baseline).zip(millions(other))
        && first.max(second) > SAME_SIZE * first.min(second)
    {
        return Some(format!("they have {first:.0}M and {second:.0}M parameters"));
    }

    // Files that one `vary` lists are meant as forms of one model, whatever they are called.
    let are_variants = baseline.variant_of.is_some() && baseline.variant_of == other.variant_of;
    if are_variants || family(&baseline.model) == family(&other.model) {
        return None;
    }
    Some(format!(
        "`{}` and `{}`. If these are one model, give it one name with --model or `model`",
        baseline.model, other.model
    ))
}

/// A model's name without its folder, publisher, file type and quantization.
fn family(name: &str) -> String {
    let name = name
        .rsplit(['/', '\\'])
        .find(|part| !part.is_empty())
        .unwrap_or(name)
        .to_lowercase();
    let is_packaging = |word: &str| {
        let quantization = word
            .trim_start_matches('i')
            .strip_prefix('q')
            .is_some_and(|rest| rest.starts_with(|digit: char| digit.is_ascii_digit()));
        quantization
            || [
                "gguf", "latest", "f16", "f32", "bf16", "fp16", "fp8", "awq", "gptq", "int4",
                "int8",
            ]
            .contains(&word)
    };

    let words: Vec<&str> = name
        .split(|character: char| !character.is_alphanumeric())
        .collect();
    words
        .iter()
        .enumerate()
        .take_while(|(position, word)| *position == 0 || !is_packaging(word))
        .map(|(_, word)| *word)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::family;

    #[test]
    fn one_model_is_known_under_each_engines_name_for_it() {
        for name in [
            "/models/SmolLM2-135M-Instruct-Q4_K_M.gguf",
            "smollm2:135m-instruct-fp16",
            "smollm2-135m-instruct:latest",
        ] {
            assert_eq!(
                family(name),
                family("HuggingFaceTB/SmolLM2-135M-Instruct"),
                "{name}"
            );
        }
        assert_ne!(family("Qwen/Qwen3-8B"), family("Qwen/Qwen3-14B"));
    }
}
