//! What each of a row's columns is for, by its name.

use std::collections::HashMap;
use std::time::Duration;

use indexmap::IndexMap;
use paceline_run::profile::MAX_TOKENS;
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::request::Fields;

const MAX_DELAY_MS: f64 = 864e5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Role {
    /// The one that `column` names.
    Chosen,
    Messages,
    /// A list of who said what, as in ShareGPT.
    Conversation,
    Turns,
    /// Holds the prompt, whatever else the row has.
    Prompt,
    /// Holds the prompt, unless another like it does too.
    Question,
    /// Holds the prompt where nothing else does. Beside an instruction it is the whole example.
    Text,
    /// Follows a question. By itself, it is what an embeddings request has.
    Input,
    Context,
    Choices,
    System,
    Documents,
    Images,
    Answer,
    OutputLength,
    PromptLength,
    Hashes,
    BlockTokens,
    Time,
    Delay,
    Session,
    /// How long a captured request took.
    Duration,
    /// A capture's hash of a request's messages.
    HistoryHash,
    /// The same, for the request that this one continues.
    EarlierHash,
    /// TraceLab's: how much of the session's last prompt is kept.
    KeptTokens,
    /// TraceLab's: all of a prompt's tokens.
    TotalTokens,
    Round,
    WaitAfter,
    Events,
    /// A whole request, as in a capture.
    Body,
    Url,
    Model,
    Format,
    /// Sent as it is.
    Field,
    /// Would change the work, and cannot be sent.
    Unsendable,
    Other,
}

/// Within a role, an earlier name wins: what was generated comes before what was allowed.
const ROLES: &[(Role, &str)] = &[
    (Role::Messages, "messages"),
    (Role::Conversation, "conversations conversation"),
    (Role::Turns, "turns"),
    (
        Role::Prompt,
        "prompt prompt_token_ids input_ids text_input prompt_text",
    ),
    (
        Role::Question,
        "question instruction problem problem_statement query inputs article document",
    ),
    (Role::Text, "text token_ids tokens texts"),
    (Role::Input, "input"),
    (Role::Context, "context passage"),
    (Role::Choices, "choices options"),
    (Role::System, "system system_prompt"),
    (Role::Documents, "documents passages"),
    (
        Role::Images,
        "image images image_url image_path image_1 image_2 image_3 image_4 image_5 image_6 image_7",
    ),
    (
        Role::Answer,
        "response output completion canonical_solution solution answer reference target targets highlights summary",
    ),
    (
        Role::OutputLength,
        "output_length output_tokens output_len output_tokens_count expected_output_len generated_tokens \
         response_tokens completion_tokens max_completion_tokens max_tokens max_output_tokens max_new_tokens n_predict",
    ),
    (
        Role::PromptLength,
        "input_length input_len input_tokens prompt_len prompt_tokens context_tokens request_tokens",
    ),
    (Role::Hashes, "hash_ids"),
    (Role::BlockTokens, "block_tokens block_size"),
    (
        Role::Time,
        "at timestamp timestamp_s timestamp_ms timestamp_us timestamp_ns arrival_time time",
    ),
    (Role::Delay, "delay delay_ms"),
    (Role::Session, "session_id"),
    (Role::Duration, "duration_ms"),
    (Role::HistoryHash, "history_hash"),
    (Role::EarlierHash, "earlier_hash"),
    (Role::KeptTokens, "prefix_len prefix_tokens"),
    (Role::TotalTokens, "input_tokens_total"),
    (Role::Round, "round_idx round_index"),
    (Role::WaitAfter, "tool_wait_after_ms"),
    (Role::Events, "timing_events"),
    (Role::Body, "body"),
    (Role::Url, "url"),
    (Role::Model, "model"),
    (Role::Format, "format"),
    (
        Role::Unsendable,
        "audio audios audio_url video videos video_url",
    ),
    // OpenAI's.
    (
        Role::Field,
        "temperature top_p n stop seed suffix echo best_of logprobs top_logprobs logit_bias presence_penalty \
         frequency_penalty response_format tools tool_choice parallel_tool_calls functions function_call \
         reasoning_effort verbosity prediction service_tier prompt_cache_key dimensions encoding_format top_n",
    ),
    // llama.cpp's.
    (
        Role::Field,
        "top_k min_p typical_p top_n_sigma repeat_penalty repeat_last_n dry_multiplier dry_base dry_allowed_length \
         dry_penalty_last_n dry_sequence_breakers xtc_probability xtc_threshold mirostat mirostat_tau mirostat_eta \
         dynatemp_range dynatemp_exponent samplers grammar json_schema n_probs n_keep min_keep ignore_eos \
         cache_prompt id_slot lora reasoning_format chat_template_kwargs",
    ),
    // vLLM's, sglang's and Ollama's.
    (
        Role::Field,
        "repetition_penalty length_penalty use_beam_search min_tokens stop_token_ids stop_regex bad_words \
         allowed_token_ids include_stop_str_in_output skip_special_tokens spaces_between_special_tokens \
         add_special_tokens truncate_prompt_tokens prompt_logprobs structured_outputs guided_json guided_regex \
         guided_choice guided_grammar regex ebnf chat_template add_generation_prompt continue_final_message \
         mm_processor_kwargs priority cache_salt lora_path separate_reasoning no_stop_trim vllm_xargs think keep_alive",
    ),
];

/// A role, and the name's place among those that have it. Case and separators do not count.
pub(super) fn role_of(name: &str, chosen: Option<&str>) -> (Role, usize) {
    let letters = |name: &str| {
        name.to_lowercase()
            .replace(|character: char| !character.is_alphanumeric(), "")
    };
    let wanted = letters(name);
    if chosen.is_some_and(|chosen| letters(chosen) == wanted) {
        return (Role::Chosen, 0);
    }

    let place = |&(role, names): &(Role, &str)| {
        Some((
            role,
            names
                .split_whitespace()
                .position(|known| letters(known) == wanted)?,
        ))
    };
    ROLES.iter().find_map(place).unwrap_or((Role::Other, 0))
}

/// The columns that a file has had so far.
#[derive(Default)]
pub(super) struct Columns {
    roles: HashMap<String, (Role, usize)>,
    pub(super) unused: Vec<String>,
}

/// A file whose rows all have keys of their own would otherwise fill the memory with names.
const MAX_REMEMBERED: usize = 1000;

pub(super) type Members<'a> = IndexMap<std::borrow::Cow<'a, str>, &'a RawValue>;

impl Columns {
    /// Nulls are left out.
    pub(super) fn read<'a>(&mut self, members: &'a Members<'a>, chosen: Option<&str>) -> Cells<'a> {
        let cells = members
            .iter()
            .filter(|(_, value)| value.get() != "null")
            .map(|(name, &value)| {
                let (role, rank) = self.roles.get(&**name).copied().unwrap_or_else(|| {
                    let found = role_of(name, chosen);
                    if self.roles.len() < MAX_REMEMBERED {
                        self.roles.insert(name.to_string(), found);
                        self.unused
                            .extend((found.0 == Role::Other).then(|| name.to_string()));
                    }
                    found
                });

                Cell {
                    name,
                    value,
                    role,
                    rank,
                }
            });
        Cells(cells.collect())
    }
}

#[derive(Clone, Copy)]
pub(super) struct Cell<'a> {
    pub(super) name: &'a str,
    pub(super) value: &'a RawValue,
    pub(super) role: Role,
    rank: usize,
}

/// One row.
pub(super) struct Cells<'a>(pub(super) Vec<Cell<'a>>);

impl<'a> Cells<'a> {
    pub(super) fn all(&self, role: Role) -> impl Iterator<Item = Cell<'a>> {
        self.0.iter().copied().filter(move |cell| cell.role == role)
    }

    pub(super) fn get(&self, role: Role) -> Option<Cell<'a>> {
        self.all(role).min_by_key(|cell| cell.rank)
    }

    /// The best that holds text which is not blank.
    pub(super) fn text(&self, role: Role) -> Option<String> {
        let texts = self
            .all(role)
            .filter_map(|cell| Some((cell.rank, cell.text()?)));
        texts
            .filter(|(_, text)| !text.trim().is_empty())
            .min()
            .map(|(_, text)| text)
    }

    pub(super) fn count(&self, role: Role) -> Result<Option<u32>, String> {
        self.get(role).map(Cell::count).transpose()
    }

    /// As text, so that `7` and `"7"` are one session.
    pub(super) fn session(&self) -> Option<String> {
        let is_id = |cell: &&Cell| cell.name.trim().eq_ignore_ascii_case("id");
        let of_table = self
            .get(Role::KeptTokens)
            .and(self.0.iter().find(is_id).copied());
        let cell = self.get(Role::Session).or(of_table)?;
        Some(cell.value.get().trim_matches('"').to_owned())
    }

    pub(super) fn names(&self) -> String {
        self.0
            .iter()
            .map(|cell| format!("{:.40}", cell.name))
            .take(20)
            .collect::<Vec<_>>()
            .join(", ")
    }
}

impl<'a> Cell<'a> {
    pub(super) fn text(self) -> Option<String> {
        serde_json::from_str(self.value.get()).ok()
    }

    pub(super) fn parse<T: Deserialize<'a>>(self, kind: &str) -> Result<T, String> {
        serde_json::from_str(self.value.get())
            .map_err(|_| format!("`{}` must be {kind}", self.name))
    }

    /// pandas writes whole numbers as `12.0`, and some tools quote them.
    pub(super) fn count(self) -> Result<u32, String> {
        let name = self.name;
        let raw = self.value.get();
        let number = raw.trim_matches('"').parse::<f64>().ok();
        let whole = number
            .filter(|number| number.fract() == 0.0 && (0.0..=MAX_TOKENS.into()).contains(number));
        whole.map(|number| number as u32).ok_or_else(|| {
            format!("`{name}` is {raw:.40}, not a whole number from 0 to {MAX_TOKENS}")
        })
    }
}

pub(super) fn request_fields(row: &Cells) -> Fields {
    let field = |cell: Cell| {
        // Fine-tuning sets keep their tools as JSON in a string.
        let inner = cell
            .text()
            .filter(|_| cell.name == "tools")
            .and_then(|text| RawValue::from_string(text).ok());
        (
            cell.name.trim().to_lowercase().replace([' ', '-'], "_"),
            inner.unwrap_or_else(|| cell.value.to_owned()),
        )
    };

    row.all(Role::Field)
        .filter(|cell| cell.value.get() != "\"\"")
        .map(field)
        .collect()
}

pub(super) fn delay(row: &Cells) -> Result<Option<Duration>, String> {
    millis(row, Role::Delay)
}

pub(super) fn millis(row: &Cells, role: Role) -> Result<Option<Duration>, String> {
    const EXPECTED: &str = "milliseconds, up to a day's";
    let read = |cell: Cell| {
        let millis: f64 = cell.parse(EXPECTED)?;
        if !(0.0..=MAX_DELAY_MS).contains(&millis) {
            return Err(format!("`{}` must be {EXPECTED}", cell.name));
        }
        Ok(Duration::from_secs_f64(millis / 1e3))
    };
    row.get(role).map(read).transpose()
}
