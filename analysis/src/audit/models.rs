//! Whether two backends serve one model.

use paceline_run::store::BackendFacts;

/// A file that repeats a small model's tied embedding counts a fifth more parameters.
const SAME_SIZE: f64 = 1.25;

pub(super) fn difference(a: &BackendFacts, b: &BackendFacts) -> Option<String> {
    // Engines pad a vocabulary by a few hundred ids.
    if let Some((x, y)) = a
        .vocabulary
        .zip(b.vocabulary)
        .filter(|(x, y)| x.abs_diff(*y) > 1024)
    {
        return Some(format!("their vocabularies have {x} and {y} tokens"));
    }
    let sizes = a
        .parameters
        .zip(b.parameters)
        .map(|(x, y)| (x as f64 / 1e6, y as f64 / 1e6));
    if let Some((x, y)) = sizes.filter(|(x, y)| x.max(*y) > SAME_SIZE * x.min(*y)) {
        return Some(format!("they have {x:.0}M and {y:.0}M parameters"));
    }
    // Files that one `vary` lists are meant as forms of one model, whatever they are called.
    let are_variants = a.variant_of.is_some() && a.variant_of == b.variant_of;
    (family(&a.model) != family(&b.model) && !are_variants).then(|| {
        format!(
            "`{}` and `{}`. If these are one model, give it one name with --model or `model`",
            a.model, b.model
        )
    })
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
