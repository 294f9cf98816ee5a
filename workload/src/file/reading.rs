//! How a file was read, in words, so that a misreading shows before any load is sent.

use std::collections::HashSet;

use paceline_protocol::Endpoint;
use paceline_run::profile::WorkloadSpec;
use serde_json::Value;

use super::{Content, DataFile, Request};
use crate::own::literal::BYTES_PER_TOKEN;
use crate::own::sharing::{BLOCK_BYTES, prefix_hashes};

/// The share of prefix is taken over this many rows.
const SAMPLE_ROWS: usize = 10_000;
const SHORT_CHARACTERS: usize = 100;

impl DataFile {
    /// Holds none of the file's text.
    pub fn in_one_line(&self, spec: &WorkloadSpec) -> String {
        let span = self
            .span()
            .map_or(String::new(), |span| format!("; {span}"));
        format!(
            "{}: {}; {}, to {}{span}",
            self.name,
            self.size(),
            self.layout,
            self.endpoints(spec)
        )
    }

    /// Labelled lines, for a dry run.
    pub fn in_detail(&self, spec: &WorkloadSpec) -> Vec<(&'static str, Option<String>)> {
        let listed =
            |names: &[String]| (!names.is_empty()).then(|| format!("{:.200}", names.join(", ")));
        vec![
            (
                "file",
                Some(format!(
                    "{}, and {} empty or failed ones left out",
                    self.size(),
                    self.empty_rows
                )),
            ),
            ("layout", Some(self.layout.clone())),
            ("not sent", listed(&self.unused_columns)),
            ("endpoint", Some(self.endpoints(spec))),
            (
                "models",
                self.model_mix().map(|names| {
                    format!(
                        "{names}; kept if every backend serves them all, and --model is not given"
                    )
                }),
            ),
            ("first", self.first_request(spec)),
            ("lengths", Some(self.lengths(spec))),
            ("sessions", self.sessions(spec)),
            ("span", self.span()),
            ("prefix", Some(self.shared_prefix())),
        ]
    }

    /// The first of the models, where the rows name several.
    pub fn model_mix(&self) -> Option<String> {
        (self.models.len() > 1).then(|| format!("{:.200}", self.models.join(", ")))
    }

    fn sessions(&self, spec: &WorkloadSpec) -> Option<String> {
        let sessions = self.rows.iter().filter(|row| row.is_session());
        let turns = spread(
            sessions
                .clone()
                .map(|row| row.links().len() as u32)
                .collect(),
        )?;
        let later_turns = sessions.clone().flat_map(|row| &row.links()[1..]);
        let pauses = later_turns.map(|link| spec.capped(link.pause).as_millis() as u32);
        let pauses = spread(pauses.collect()).map(|millis| format!(", with pauses of {millis} ms"));
        Some(format!(
            "{} of {turns} turns{}",
            sessions.count(),
            pauses.unwrap_or_default()
        ))
    }

    fn size(&self) -> String {
        match (self.rows.len() as u64, self.unread_rows) {
            (read, 0) if self.has_sessions() => {
                format!(
                    "{}, {} requests in {read} session(s)",
                    self.format,
                    self.requests().count()
                )
            }
            (read, 0) => format!("{}, {read} rows", self.format),
            (read, unread) => {
                format!(
                    "{}, {} rows, of which the first {read} are used",
                    self.format,
                    read + unread
                )
            }
        }
    }

    fn span(&self) -> Option<String> {
        self.span
            .map(|span| format!("{:.3} s from first to last", span.as_secs_f64()))
    }

    fn endpoints(&self, spec: &WorkloadSpec) -> String {
        let paths = self
            .requests()
            .map(|request| endpoint(request, spec).path());
        let distinct: indexmap::IndexSet<_> = paths.collect();
        distinct.into_iter().collect::<Vec<_>>().join(", ")
    }

    fn first_request(&self, spec: &WorkloadSpec) -> Option<String> {
        let literal = self.requests().next()?.literal()?;
        let mut body = serde_json::to_value(literal.body(0, spec, None).1).ok()?;
        shorten(&mut body);
        Some(format!("{:.600}", body.to_string()))
    }

    fn lengths(&self, spec: &WorkloadSpec) -> String {
        let estimate = |bytes: usize| bytes.div_ceil(BYTES_PER_TOKEN) as u32;
        let mut prompts = Vec::new();
        let mut outputs = Vec::new();
        let mut turns = Vec::new();
        let mut has_text = false;
        for row in self.requests() {
            let own = Some(row.output).filter(|&length| length > 0);
            match &row.content {
                Content::Sizes(sizes) => {
                    prompts.push(sizes.prompt);
                    outputs.extend(own);
                }
                Content::Literal(literal) => {
                    has_text = true;
                    prompts.push(
                        literal
                            .script
                            .id_count()
                            .unwrap_or_else(|| estimate(literal.script.leading_text().len())),
                    );
                    let reply = || literal.script.reply(0).map(|reply| estimate(reply.len()));
                    outputs.extend(literal.script.stated_output(0).or(own).or_else(reply));
                    turns.push(literal.turn_count() as u32);
                }
            }
        }

        let outputs = spread(outputs)
            .filter(|_| spec.output_tokens.is_none())
            .unwrap_or(spec.output_lengths().to_string());
        let generates = self
            .requests()
            .any(|request| endpoint(request, spec).generates());
        let parts = [
            spread(prompts).map(|tokens| format!("prompts of {tokens} tokens")),
            generates.then(|| format!("outputs of {outputs}")),
            spread(turns)
                .filter(|turns| turns != "1")
                .map(|turns| format!("{turns} turns")),
            has_text.then(|| {
                format!("text is taken as {BYTES_PER_TOKEN} bytes a token until a run counts it")
            }),
        ];
        parts.into_iter().flatten().collect::<Vec<_>>().join("; ")
    }

    /// What a cache without limit would spare. Of a conversation, only the first turn is counted.
    fn shared_prefix(&self) -> String {
        let mut seen = HashSet::new();
        let mut shared = 0;
        let mut all = 0;
        for request in self
            .rows
            .iter()
            .take(SAMPLE_ROWS)
            .flat_map(|row| row.requests())
        {
            match &request.content {
                Content::Sizes(sizes) => {
                    shared += sizes
                        .branch()
                        .map_or(0, |prompt| self.tree.shared_tokens(prompt))
                        as usize;
                    all += sizes.prompt as usize;
                }
                Content::Literal(literal) => {
                    let of_history = literal.history().map(|history| history.text());
                    let text = of_history.unwrap_or_else(|| literal.script.leading_text());
                    shared += prefix_hashes(&text)
                        .filter(|&hash| !seen.insert(hash))
                        .count()
                        * BLOCK_BYTES;
                    all += text.len();
                }
            }
        }

        let blocks = self.block_tokens.map_or(String::new(), |tokens| {
            format!(", in blocks of {tokens} tokens")
        });
        format!(
            "{:.1}% of the prompts' length repeats the start of an earlier one{blocks}",
            100.0 * shared as f64 / all.max(1) as f64
        )
    }
}

fn endpoint(request: &Request, spec: &WorkloadSpec) -> Endpoint {
    let own = request
        .literal()
        .map(|literal| literal.script.endpoint(spec));
    own.unwrap_or(spec.default_endpoint())
}

fn spread(mut values: Vec<u32>) -> Option<String> {
    values.sort_unstable();
    let least = values.first()?;
    let most = values.last()?;
    Some(if least == most {
        least.to_string()
    } else {
        format!("{least} to {most} (median {})", values[values.len() / 2])
    })
}

fn shorten(value: &mut Value) {
    match value {
        Value::String(text) if text.chars().nth(SHORT_CHARACTERS).is_some() => {
            *text = format!("{text:.SHORT_CHARACTERS$}…");
        }
        Value::Array(items) => {
            if items.len() > 8 {
                items.splice(8.., ["…".into()]);
            }
            items.iter_mut().for_each(shorten);
        }
        Value::Object(members) => members.values_mut().for_each(shorten),
        _ => {}
    }
}
