//! The figures that a run reports, as a table. A new one is a new row.

use serde::{Serialize, Serializer};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Latency {
    Ttft,
    Itl,
    Tpot,
    E2e,
    /// To the first token after any reasoning.
    FirstAnswer,
    /// Of the turns that open a session.
    FirstTurnTtft,
    LaterTurnTtft,
    /// From a session's first counted turn to the end of its last, pauses included.
    Session,
}

/// What a rate counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Count {
    Requests,
    /// Requests that met the SLOs.
    GoodRequests,
    /// Texts embedded or ranked.
    Inputs,
    PromptTokens,
    OutputTokens,
}

/// How a round gives a figure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Percentile(Latency, u8),
    PerSecond(Count),
    /// What a million of them cost.
    CostPerMillion(Count),
    /// How many of them one unit of money buys.
    PerUnitOfCost(Count),
    JoulesPer(Count),
    /// The share of the prompts' tokens that came from the cache.
    CacheHitRate,
    /// At a depth: the median of a prompt's own tokens over its TTFT.
    PrefillSpeed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Better {
    Lower,
    Higher,
}

/// Each is all that the ones before it are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd)]
pub enum Prominence {
    /// In the files, with no verdict: it moves with another metric that has one.
    Reported,
    /// Gets a verdict.
    Compared,
    /// Has a line in the side-by-side table.
    Shown,
    /// What a gate and a precision target look at, and what a report leads with.
    Headline,
}

/// What makes a comparison unfair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flaw {
    /// Voids every metric.
    UnequalWork,
    /// A lone user's replies were of other lengths than asked. With more users that changes the load.
    OutputLengths,
    /// A queue grew through the round.
    GrowingQueue,
    /// Events hold different numbers of tokens.
    TokenPacking,
    /// Replies ended while they were still reasoning.
    Unanswered,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Metric {
    pub name: &'static str,
    pub label: &'static str,
    pub unit: &'static str,
    pub better: Better,
    pub source: Source,
    pub prominence: Prominence,
    voided_by: &'static [Flaw],
}

const PACE: &[Flaw] = &[Flaw::GrowingQueue];
const GAPS: &[Flaw] = &[Flaw::GrowingQueue, Flaw::TokenPacking];
const ANSWER: &[Flaw] = &[Flaw::GrowingQueue, Flaw::Unanswered];
const WHOLE_REPLY: &[Flaw] = &[Flaw::GrowingQueue, Flaw::OutputLengths];
const THROUGHPUT: &[Flaw] = &[Flaw::OutputLengths];

impl Metric {
    pub const ALL: &[Self] = {
        use Count::{GoodRequests, Inputs, OutputTokens, PromptTokens, Requests};
        use Latency::{E2e, FirstAnswer, FirstTurnTtft, Itl, LaterTurnTtft, Session, Tpot, Ttft};
        use Prominence::{Compared, Headline, Reported, Shown};
        &[
            time("ttft_p50", "TTFT p50", Ttft, 50, Headline, PACE),
            time("ttft_p90", "TTFT p90", Ttft, 90, Compared, PACE),
            time("ttft_p99", "TTFT p99", Ttft, 99, Shown, PACE),
            time(
                "first_turn_ttft_p50",
                "first turns' TTFT p50",
                FirstTurnTtft,
                50,
                Shown,
                PACE,
            ),
            time(
                "later_turn_ttft_p50",
                "later turns' TTFT p50",
                LaterTurnTtft,
                50,
                Shown,
                PACE,
            ),
            time(
                "later_turn_ttft_p90",
                "later turns' TTFT p90",
                LaterTurnTtft,
                90,
                Shown,
                PACE,
            ),
            time(
                "first_answer_p50",
                "first answer p50",
                FirstAnswer,
                50,
                Shown,
                ANSWER,
            ),
            time(
                "first_answer_p90",
                "first answer p90",
                FirstAnswer,
                90,
                Compared,
                ANSWER,
            ),
            time(
                "first_answer_p99",
                "first answer p99",
                FirstAnswer,
                99,
                Compared,
                ANSWER,
            ),
            time("itl_p50", "ITL p50", Itl, 50, Shown, GAPS),
            time("itl_p99", "ITL p99", Itl, 99, Shown, GAPS),
            time("tpot_p50", "TPOT p50", Tpot, 50, Headline, PACE),
            time("tpot_p90", "TPOT p90", Tpot, 90, Compared, PACE),
            time("tpot_p99", "TPOT p99", Tpot, 99, Compared, PACE),
            time("e2e_p50", "end-to-end p50", E2e, 50, Headline, WHOLE_REPLY),
            time("e2e_p90", "end-to-end p90", E2e, 90, Compared, WHOLE_REPLY),
            time("e2e_p99", "end-to-end p99", E2e, 99, Shown, WHOLE_REPLY),
            time(
                "session_p50",
                "session p50",
                Session,
                50,
                Shown,
                WHOLE_REPLY,
            ),
            time(
                "session_p90",
                "session p90",
                Session,
                90,
                Compared,
                WHOLE_REPLY,
            ),
            Self {
                name: "prefill_tokens_per_s",
                label: "prefill tokens/s",
                unit: "1/s",
                better: Better::Higher,
                source: Source::PrefillSpeed,
                prominence: Shown,
                voided_by: PACE,
            },
            rate(
                "output_tokens_per_s",
                "output tokens/s",
                OutputTokens,
                Headline,
                THROUGHPUT,
            ),
            rate("requests_per_s", "requests/s", Requests, Shown, THROUGHPUT),
            rate("inputs_per_s", "inputs/s", Inputs, Shown, &[]),
            rate(
                "goodput_per_s",
                "goodput/s",
                GoodRequests,
                Shown,
                WHOLE_REPLY,
            ),
            rate(
                "prompt_tokens_per_s",
                "prompt tokens/s",
                PromptTokens,
                Reported,
                THROUGHPUT,
            ),
            Self {
                name: "cache_hit_rate",
                label: "cache hit rate",
                unit: "share",
                better: Better::Higher,
                source: Source::CacheHitRate,
                prominence: Shown,
                voided_by: &[],
            },
            expense(
                "cost_per_million_output_tokens",
                "cost per million output tokens",
                "$",
                Source::CostPerMillion(OutputTokens),
            ),
            expense(
                "cost_per_million_prompt_tokens",
                "cost per million input tokens",
                "$",
                Source::CostPerMillion(PromptTokens),
            ),
            expense(
                "joules_per_output_token",
                "joules per output token",
                "J",
                Source::JoulesPer(OutputTokens),
            ),
        ]
    };

    pub fn at_least(prominence: Prominence) -> impl Iterator<Item = Self> + Clone {
        Self::ALL
            .iter()
            .copied()
            .filter(move |metric| metric.prominence >= prominence)
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL
            .iter()
            .copied()
            .find(|metric| metric.name.eq_ignore_ascii_case(name))
    }

    pub fn parse(name: &str) -> Result<Self, String> {
        Self::named(name).ok_or_else(|| {
            let known: Vec<&str> = Self::ALL.iter().map(|metric| metric.name).collect();
            format!(
                "there is no metric `{name}`; the metrics are {}",
                known.join(", ")
            )
        })
    }

    /// A value as a score, of which more is better. It also turns a score back into a value.
    pub fn as_score(self, value: f64) -> f64 {
        match self.better {
            Better::Lower => value.recip(),
            Better::Higher => value,
        }
    }

    pub fn median(latency: Latency) -> Self {
        Self::of(Source::Percentile(latency, 50))
    }

    pub fn per_second(count: Count) -> Self {
        Self::of(Source::PerSecond(count))
    }

    pub fn cost_per_million(count: Count) -> Self {
        Self::of(Source::CostPerMillion(count))
    }

    /// What a tune maximizes where its candidates have a cost. It has no row, since only a tune shows it.
    pub fn per_unit_of_cost(count: Count) -> Self {
        let label = match count {
            Count::Requests => "requests per $",
            Count::GoodRequests => "good requests per $",
            Count::Inputs => "inputs per $",
            Count::PromptTokens => "prompt tokens per $",
            Count::OutputTokens => "output tokens per $",
        };
        Self {
            label,
            unit: "1/$",
            source: Source::PerUnitOfCost(count),
            ..Self::per_second(count)
        }
    }

    /// Whether it is an amount of these, for some time or money.
    pub fn counts(self, count: Count) -> bool {
        self.source == Source::PerSecond(count) || self.source == Source::PerUnitOfCost(count)
    }

    pub fn of(source: Source) -> Self {
        *Self::ALL
            .iter()
            .find(|metric| metric.source == source)
            .expect("every median, rate and cost has a row")
    }

    /// The label, with the unit where that does not say it.
    pub fn heading(self) -> String {
        format!(
            "{}{}",
            self.label,
            if self.unit == "ms" { ", ms" } else { "" }
        )
    }

    pub fn is_voided_by(self, flaw: Flaw) -> bool {
        flaw == Flaw::UnequalWork || self.voided_by.contains(&flaw)
    }

    /// By what share a ratio of two values is a change for the worse. Negative if for the better.
    pub fn worse_by(self, ratio: f64) -> f64 {
        match self.better {
            Better::Lower => ratio - 1.0,
            Better::Higher => 1.0 - ratio,
        }
    }
}

const fn time(
    name: &'static str,
    label: &'static str,
    latency: Latency,
    percentile: u8,
    prominence: Prominence,
    voided_by: &'static [Flaw],
) -> Metric {
    let source = Source::Percentile(latency, percentile);
    Metric {
        name,
        label,
        unit: "ms",
        better: Better::Lower,
        source,
        prominence,
        voided_by,
    }
}

const fn rate(
    name: &'static str,
    label: &'static str,
    count: Count,
    prominence: Prominence,
    voided_by: &'static [Flaw],
) -> Metric {
    let source = Source::PerSecond(count);
    Metric {
        name,
        label,
        unit: "1/s",
        better: Better::Higher,
        source,
        prominence,
        voided_by,
    }
}

const fn expense(
    name: &'static str,
    label: &'static str,
    unit: &'static str,
    source: Source,
) -> Metric {
    Metric {
        name,
        label,
        unit,
        better: Better::Lower,
        source,
        prominence: Prominence::Shown,
        voided_by: THROUGHPUT,
    }
}

impl Latency {
    pub const ALL: [Self; 8] = [
        Self::Ttft,
        Self::Itl,
        Self::Tpot,
        Self::E2e,
        Self::FirstAnswer,
        Self::FirstTurnTtft,
        Self::LaterTurnTtft,
        Self::Session,
    ];
    /// Those that every streamed reply has, each with its name in a file and its label.
    pub const CHARTED: [(Self, &str, &str); 4] = [
        (Self::Ttft, "ttft", "TTFT"),
        (Self::Itl, "itl", "ITL"),
        (Self::Tpot, "tpot", "TPOT"),
        (Self::E2e, "e2e", "end-to-end"),
    ];
}

impl Serialize for Metric {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name)
    }
}
