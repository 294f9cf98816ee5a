//! Nearly every event of a stream is the one before it with other text. Seeing that takes two
//! comparisons, where parsing it takes half of what the gateway spends on an event.

use serde::de::IgnoredAny;

/// Some JSON with a hole where one string was.
#[derive(Debug)]
pub(crate) struct Stencil {
    around: String,
    hole: usize,
}

impl Stencil {
    /// `string` is a slice of `json`. Returns `None` if it is not.
    pub(crate) fn cut(json: &str, string: &str) -> Option<Self> {
        let hole = string.as_ptr().addr().checked_sub(json.as_ptr().addr())?;
        Some(Self {
            around: [json.get(..hole)?, json.get(hole + string.len()..)?].concat(),
            hole,
        })
    }

    /// The string in the hole, with its quotes, if `json` is the same around it and it is not empty.
    pub(super) fn read<'a>(&self, json: &'a str) -> Option<&'a str> {
        let (before, after) = self.around.split_at(self.hole);
        let string = json.strip_prefix(before)?.strip_suffix(after)?;
        let inside = string
            .strip_prefix('"')?
            .strip_suffix('"')
            .filter(|inside| !inside.is_empty())?;
        let is_plain = inside
            .bytes()
            .all(|byte| byte >= b' ' && byte != b'"' && byte != b'\\');
        (is_plain || serde_json::from_str::<IgnoredAny>(string).is_ok()).then_some(string)
    }

    pub(crate) fn fill(&self, string: &str, out: &mut String) {
        let (before, after) = self.around.split_at(self.hole);
        out.extend([before, string, after]);
    }
}

#[cfg(test)]
mod tests {
    use super::Stencil;

    #[test]
    fn only_one_whole_string_fits_the_hole() {
        let json = r#"{"text":"a","more":"b"}"#;
        let stencil = Stencil::cut(json, &json[8..11]).unwrap();
        let fits = |string: &str| stencil.read(&json.replacen("\"a\"", string, 1)).is_some();
        assert!([r#""é c""#, r#""\"\n\u00e9""#].into_iter().all(fits));
        assert!(
            ![
                r#""""#,
                "null",
                r#""a","finish_reason":"stop""#,
                r#""a\""#,
                r#""\x""#,
                "\""
            ]
            .into_iter()
            .any(fits)
        );
        assert!(stencil.read(r#"{"text":"a","more":"c"}"#).is_none());
    }
}
