//! The time per output token, where events and tokens need not be one to one.
//!
//! An engine may pack several tokens into an event, or count tokens that it never shows. Where the
//! stream does not tell when those were made, there is no figure.

/// No language takes more tokens for a word than this, on average over a reply.
const MAX_TOKENS_PER_WORD: u32 = 3;
/// Nor is any vocabulary's average token as long as this.
const MAX_BYTES_PER_TOKEN: usize = 12;

/// What a reply said, and what its usage counted.
pub(super) struct Output<'a> {
    /// Without reasoning that was counted apart and not shown.
    pub(super) tokens: u32,
    /// Of each choice, JSON-escaped. Empty if it was not kept.
    pub(super) texts: Vec<&'a str>,
    /// What the first event with a token held.
    pub(super) opening: &'a str,
    /// Some event held two words.
    pub(super) has_phrase: bool,
}

pub(super) struct Timing<'a> {
    pub(super) events: u32,
    pub(super) choices: u32,
    pub(super) gaps_ms: &'a [f32],
    /// From the first event with a token to the last, summed over the choices.
    pub(super) decoding_ms: f64,
    /// From that last one to the finish reason.
    pub(super) closing_ms: f64,
}

impl Output<'_> {
    /// Whether the text is more than this many events can hold at a token each.
    pub(super) fn is_packed(&self, events: u32) -> bool {
        self.outnumbers(events)
            && (self.has_phrase
                || self.words() > events + events / 10
                || self.bytes() > events as usize * MAX_BYTES_PER_TOKEN)
    }

    /// An end-of-sequence token, or the odd half of a character, has no event and changes little.
    fn outnumbers(&self, events: u32) -> bool {
        self.tokens.saturating_sub(events) > (self.tokens / 32).max(1)
    }

    /// Whether the text is long enough for all the tokens to be in it.
    fn shows_all(&self) -> bool {
        self.tokens <= self.words().saturating_mul(MAX_TOKENS_PER_WORD)
            || self.tokens as usize <= self.bytes() / 2
    }

    fn bytes(&self) -> usize {
        self.texts.iter().map(|text| text.len()).sum()
    }

    fn words(&self) -> u32 {
        self.texts.iter().map(|text| words(text)).sum()
    }
}

pub(super) fn per_token(timing: &Timing, output: &Output, is_packed: bool) -> Option<f64> {
    let mean = |millis: f64, in_first_events: u32| {
        let later_tokens = output
            .tokens
            .checked_sub(in_first_events)
            .filter(|&tokens| tokens > 0)?;
        (!timing.gaps_ms.is_empty()).then(|| millis / f64::from(later_tokens))
    };
    if is_packed {
        let all = output.words();
        let first = words(output.opening);
        let in_first = if first > 1 {
            (u64::from(first) * u64::from(output.tokens) / u64::from(all.max(first))) as u32
        } else {
            1
        };
        return mean(
            timing.decoding_ms,
            in_first.max(1).saturating_mul(timing.choices),
        )
        .filter(|_| output.shows_all());
    }

    if output.tokens <= timing.events {
        return mean(timing.decoding_ms, timing.choices);
    }
    // Tokens made after the last one shown hold up the finish reason.
    let to_the_finish = mean(timing.decoding_ms + timing.closing_ms, timing.choices)?;
    if !output.outnumbers(timing.events) {
        return Some(to_the_finish);
    }

    // Any made before the first one shown would make the pace seem quicker than the gaps are.
    let mut gaps = timing.gaps_ms.to_vec();
    let quartile = gaps.len() / 4;
    let quick_gap = *gaps.select_nth_unstable_by(quartile, f32::total_cmp).1;
    Some(to_the_finish).filter(|&tpot| tpot >= 0.9 * f64::from(quick_gap))
}

/// Fewer than the text has tokens. Scripts without spaces count a word for every two characters.
fn words(escaped: &str) -> u32 {
    let text: String = serde_json::from_str(&format!("\"{escaped}\"")).unwrap_or_default();
    let runs = text
        .split(|character: char| !character.is_alphanumeric())
        .filter(|run| !run.is_empty());
    runs.map(|run| {
        (run.chars()
            .filter(|&character| character >= '\u{2e80}')
            .count() as u32
            / 2)
        .max(1)
    })
    .sum()
}
