//! What one row asks of an engine: a request as written, a dataset's prompt, a conversation, or only lengths.

use std::hash::{BuildHasherDefault, DefaultHasher};
use std::time::Duration;

use paceline_protocol::Endpoint;
use paceline_run::profile::Api;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::blocks::HashId;
use super::columns::{Cell, Cells, Members, Role, delay, millis, request_fields};
use super::content::Hashes;
use super::linking::Clues;
use super::{Content, Request, Rows, Sizes, chat, tracelab, weka};
use crate::own::literal::{self, Exchange, Literal, Script};
use crate::request::{Fields, raw};

const CAPTURE_FORMAT: u32 = 1;
/// In order of precedence.
const OUTPUT_KEYS: [&str; 3] = ["max_completion_tokens", "max_tokens", "max_output_tokens"];
/// The bench's to set.
const NOT_SENT: [&str; 3] = ["model", "stream", "stream_options"];

impl Rows<'_> {
    pub(super) fn read_json(&mut self, line: u32, text: &str) -> Result<(), String> {
        let invalid = |error: serde_json::Error| {
            format!(
                "is not valid JSON at column {}; each line must hold one whole row",
                error.column()
            )
        };
        if !text.starts_with('{') {
            return self.read_prompt(line, serde_json::from_str(text).map_err(invalid)?);
        }

        // Such a line is megabytes long, and is parsed only once where it can be.
        if self.has_weka_sessions {
            return self.read_weka(line, text);
        }

        let members: Members = serde_json::from_str(text).map_err(invalid)?;
        if weka::is_session(&members) {
            return self.read_weka(line, text);
        }
        let row = self.columns.read(&members, self.spec.column.as_deref());
        if tracelab::is_round(&row) {
            return self.read_round(line, &row);
        }
        if let Some(cell) = row
            .get(Role::Unsendable)
            .filter(|cell| !is_blank(cell.value))
        {
            return Err(format!(
                "`{}` would change the work, and the bench sends only text and images",
                cell.name
            ));
        }

        let body = row
            .get(Role::Body)
            .filter(|cell| cell.value.get().starts_with('{'));
        let request = match body {
            Some(body) => Some(self.as_written(&row, body)?),
            None => self.of_columns(&row)?,
        };
        let Some(request) = request else {
            self.empty += 1;
            return Ok(());
        };

        let is_bailian = members.contains_key("parent_chat_id");
        let at = row
            .get(Role::Time)
            .map(|cell| self.clock.read_json(cell, is_bailian));
        let start = at.clone().and_then(Result::ok);
        let is_recorded = (body.is_some() && start.is_some()) || request.sizes().is_some();
        if is_recorded {
            self.note_clues(&row, &request, start)?;
        } else if self.joins_conversation(&row, &request)? {
            return Ok(());
        }
        self.push(line, request, at)
    }

    /// Of the request that is about to become the next row.
    fn note_clues(
        &mut self,
        row: &Cells,
        request: &Request,
        start: Option<i64>,
    ) -> Result<(), String> {
        let hasher = BuildHasherDefault::<DefaultHasher>::new();
        let stated = |role| {
            row.get(role)
                .map(|cell| cell.parse("a whole number"))
                .transpose()
        };
        let history = request.literal().and_then(Literal::history);
        let start = start.unwrap_or(0);
        let duration = millis(row, Role::Duration)?.unwrap_or_default();
        let clues = Clues {
            row: self.rows.len(),
            start,
            end: start + duration.as_micros() as i64,
            delay: delay(row)?,
            session: row.session(),
            history: stated(Role::HistoryHash)?
                .or(history.as_ref().map(|history| history.hash(&hasher))),
            earlier_history: stated(Role::EarlierHash)?
                .or(history.and_then(|history| history.earlier_hash(&hasher))),
        };
        if clues.session.is_none() {
            refuse_a_lone_delay(clues.delay)?;
        }
        if clues.session.is_some() || clues.history.is_some() {
            self.clues.push(clues);
        }
        Ok(())
    }

    /// `None` for a row with nothing to send.
    fn of_columns(&mut self, row: &Cells) -> Result<Option<Request>, String> {
        let output = row.count(Role::OutputLength)?;
        let Some(content) = self.of_dataset(row, output)? else {
            return Ok(None);
        };
        Ok(Some(Request {
            output: output.unwrap_or(0),
            model: row
                .text(Role::Model)
                .and_then(|name| self.model_number(&name)),
            content,
        }))
    }

    pub(super) fn read_prompt(&mut self, line: u32, prompt: Box<RawValue>) -> Result<(), String> {
        self.note_layout(|| "a prompt each".to_owned());
        let script = Script::request(
            Fields::from([("prompt".to_owned(), prompt)]),
            None,
            self.spec,
        );
        let request = Request {
            output: 0,
            model: None,
            content: checked(script)?.into(),
        };
        self.push(line, request, None)
    }

    /// A line of a capture, or of the batch API.
    fn as_written(&mut self, row: &Cells, body: Cell) -> Result<Request, String> {
        if row.count(Role::Format)? > Some(CAPTURE_FORMAT) {
            return Err("was captured by a newer Paceline".to_owned());
        }

        let known = |url: String| {
            Endpoint::from_path(&url).ok_or(format!("the bench cannot send to {url:.80}"))
        };
        let endpoint = row.text(Role::Url).map(known).transpose()?;
        let members: Members = body.parse("an object")?;
        let cells = self.columns.read(&members, None);
        let output = match row.count(Role::OutputLength)? {
            None => cells.count(Role::OutputLength)?,
            generated => generated,
        };
        self.columns.unused.clear();
        self.note_layout(|| "requests, sent as written".to_owned());
        let sent = cells.0.iter().filter(|cell| {
            !NOT_SENT
                .iter()
                .chain(&OUTPUT_KEYS)
                .any(|key| cell.name == *key)
        });

        let mut fields: Fields = sent
            .map(|cell| (cell.name.to_owned(), cell.value.to_owned()))
            .collect();
        if !fields.contains_key("messages")
            && let Some(prompt) = fields.shift_remove("prompt")
        {
            fields.insert("prompt".to_owned(), prompt);
        }

        Ok(Request {
            output: output.unwrap_or(0),
            model: cells
                .text(Role::Model)
                .and_then(|name| self.model_number(&name)),
            content: checked(Script::request(fields, endpoint, self.spec))?.into(),
        })
    }

    /// `None` for a row with nothing to send.
    fn of_dataset(&mut self, row: &Cells, output: Option<u32>) -> Result<Option<Content>, String> {
        let Some(main) = main_column(row, self.spec.column.as_deref())? else {
            return self.of_trace(row, output);
        };

        let images = self.images.of_row(row)?;
        let text = main.value.get();
        let is_list = text
            .strip_prefix('[')
            .is_some_and(|rest| rest.trim_start().starts_with('{'));
        let script = match main.role {
            Role::Turns => chat::turns(main, row, images, self)?,
            Role::Conversation => chat::share_gpt(main, images)?,
            _ if is_list && text.contains("\"from\"") && !text.contains("\"role\"") => {
                chat::share_gpt(main, images)?
            }
            _ if is_list || main.role == Role::Messages => {
                Some(checked(chat::messages(main, row, images, self)?)?)
            }
            _ => {
                return Ok(self
                    .of_prompt(row, main, images)?
                    .map(checked)
                    .transpose()?
                    .map(Content::from));
            }
        };
        self.note_layout(|| format!("conversations in `{}`", main.name));
        Ok(script.map(Content::from))
    }

    /// A row whose `main` column is one prompt, one query or one text to embed. `None` if that is blank.
    fn of_prompt(
        &mut self,
        row: &Cells,
        main: Cell,
        images: Vec<String>,
    ) -> Result<Option<Script>, String> {
        if let Some(script) = self.of_encoder_input(row, main) {
            return Ok(Some(script));
        }

        self.note_layout(|| prompt_layout(row, main));
        let prompt = match main.text() {
            Some(text) if has_parts(main) => raw(&with_parts(text, row, main)),
            _ => main.value.to_owned(),
        };
        if is_blank(&prompt) && images.is_empty() {
            return Ok(None);
        }

        let mut body = request_fields(row);
        let system = row.text(Role::System);
        if system.is_some() || !images.is_empty() {
            let text: String = serde_json::from_str(prompt.get())
                .map_err(|_| format!("`{}` must be text", main.name))?;
            let system = system.map(|text| json!({"role": "system", "content": text}));
            let user = json!({"role": "user", "content": literal::content(&text, &images)});
            let messages: Vec<Value> = system.into_iter().chain([user]).collect();
            body.insert("messages".to_owned(), raw(&messages));
        } else {
            body.insert("prompt".to_owned(), prompt);
        }

        let mut script = Script::request(body, None, self.spec);
        if let Script::Request { answer, .. } = &mut script {
            *answer = row.text(Role::Answer).map(Into::into);
        }
        Ok(Some(script))
    }

    /// A request to rank or to embed, if the row is one.
    fn of_encoder_input(&mut self, row: &Cells, main: Cell) -> Option<Script> {
        if let Some(documents) = row.get(Role::Documents) {
            self.note_layout(|| format!("`{}` to rank against `{}`", documents.name, main.name));
            let mut body = request_fields(row);
            body.insert("query".to_owned(), main.value.to_owned());
            body.insert("documents".to_owned(), documents.value.to_owned());
            return Some(Script::request(body, Some(Endpoint::Rerank), self.spec));
        }

        // Datasets of prompts have an `input` too, but with one of these beside it.
        let signs_of_a_prompt = [Role::Answer, Role::Context, Role::OutputLength];
        let is_prompt = signs_of_a_prompt
            .iter()
            .any(|&role| row.get(role).is_some());
        let may_embed = matches!(self.spec.endpoint, None | Some(Api::Embeddings));
        if main.role != Role::Input || is_prompt || !may_embed {
            return None;
        }

        self.note_layout(|| format!("texts to embed in `{}`", main.name));
        let mut body = request_fields(row);
        body.insert("input".to_owned(), main.value.to_owned());
        Some(Script::request(body, None, self.spec))
    }

    fn of_trace(&mut self, row: &Cells, output: Option<u32>) -> Result<Option<Content>, String> {
        let Some(prompt) = row.count(Role::PromptLength)? else {
            return Err(format!(
                "has no column that is known to hold a prompt; name one with --column. Its columns are: {}",
                row.names()
            ));
        };
        if let Some(images) = row.get(Role::Images).filter(|cell| !is_blank(cell.value)) {
            return Err(format!(
                "`{}` needs a prompt to go with, and the row has only its length",
                images.name
            ));
        }

        self.note_layout(|| "lengths, for made-up prompts".to_owned());
        if prompt == 0 || output == Some(0) {
            return Ok(None);
        }

        let blocks = row.get(Role::Hashes).map(block_hashes).transpose()?;
        let block_tokens = row.count(Role::BlockTokens)?.unwrap_or(0);
        let hashes = blocks.filter(|blocks| !blocks.is_empty());
        Ok(Some(Content::Sizes(Sizes {
            prompt,
            node: None,
            hashes: hashes.map(|blocks| {
                Box::new(Hashes {
                    block_tokens,
                    blocks,
                })
            }),
        })))
    }

    /// Prompts with one `session_id` are one conversation. Returns whether this row went into an earlier one.
    fn joins_conversation(&mut self, row: &Cells, request: &Request) -> Result<bool, String> {
        let delay = delay(row)?;
        let session = row.session();
        let exchange = session.as_ref().and_then(|_| Exchange::of(request, delay));
        let Some((session, exchange)) = session.zip(exchange) else {
            return refuse_a_lone_delay(delay).map(|()| false);
        };

        let position = *self.sessions.entry(session).or_insert(self.rows.len());
        let Some(first) = self.rows.get_mut(position) else {
            return Ok(false);
        };

        let first = &mut first.requests_mut()[0];
        let opening = Exchange::of(first, None);
        if let Some(opening) = opening {
            first.content = Script::Dialogue {
                system: None,
                exchanges: vec![opening],
            }
            .into();
            first.output = 0;
        }

        if let Content::Literal(literal) = &mut first.content
            && let Script::Dialogue { exchanges, .. } = &mut literal.script
        {
            exchanges.push(exchange);
        }
        Ok(true)
    }
}

fn refuse_a_lone_delay(delay: Option<Duration>) -> Result<(), String> {
    if delay.is_none_or(|delay| delay.is_zero()) {
        return Ok(());
    }
    let problem = "`delay` is kept only between the turns of a session: prompts with one `session_id`, or \
                   `turns`. Give each row a `timestamp` instead, or remove it";
    Err(problem.to_owned())
}

/// 32 bits of each halve the memory of a long trace. A collision would have to be at the same place after the same prefix.
fn block_hashes(cell: Cell) -> Result<Box<[u32]>, String> {
    let hashes: Vec<i128> = cell.parse("").or_else(|_| {
        let hashes: Vec<HashId> = cell.parse("a list of whole numbers or strings")?;
        Ok::<_, String>(hashes.into_iter().map(|HashId(hash)| hash.into()).collect())
    })?;
    Ok(hashes
        .into_iter()
        .map(|hash| (hash ^ (hash >> 32)) as u32)
        .collect())
}

impl Exchange {
    /// Of a row that is one question and nothing more.
    fn of(request: &Request, delay: Option<Duration>) -> Option<Self> {
        let Script::Request { body, answer, .. } = &request.literal()?.script else {
            return None;
        };
        let body: Value = serde_json::from_str(body.get()).ok()?;
        let said = body.get("prompt").or(body["messages"]
            .get(1)
            .is_none()
            .then_some(&body["messages"][0]["content"]))?;
        let parts = said.as_array().into_iter().flatten();
        let images = parts
            .clone()
            .filter_map(|part| Some(part["image_url"]["url"].as_str()?.to_owned()))
            .collect();
        let question = said
            .as_str()
            .or(parts.filter_map(|part| part["text"].as_str()).next())?
            .to_owned();
        (body.as_object()?.len() == 1).then(|| Self {
            question,
            images,
            reply: answer.as_deref().map(str::to_owned),
            output: Some(request.output).filter(|&length| length > 0),
            delay,
        })
    }
}

/// The column that holds what the model reads.
fn main_column<'a>(row: &Cells<'a>, chosen: Option<&str>) -> Result<Option<Cell<'a>>, String> {
    if let Some(name) = chosen {
        let missing = || format!("has no column `{name}`; its columns are: {}", row.names());
        return row.get(Role::Chosen).map(Some).ok_or_else(missing);
    }

    // Some datasets count their turns and tokens under these names.
    let holds_text = |cell: &Cell| cell.value.get().starts_with(['"', '[']);
    let certain = row
        .get(Role::Messages)
        .or(row.get(Role::Conversation))
        .or(row.get(Role::Turns).filter(holds_text))
        .or(row.get(Role::Prompt));
    if certain.is_some() {
        return Ok(certain);
    }

    // Beside an `instruction`, a `text` is the whole example with its answer.
    let is_example = row
        .all(Role::Question)
        .any(|cell| cell.name.eq_ignore_ascii_case("instruction"));
    let text = row.get(Role::Text).filter(|_| !is_example);
    let possible: Vec<Cell> = row
        .all(Role::Question)
        .chain(text)
        .filter(holds_text)
        .collect();
    match possible[..] {
        [] => Ok(row.get(Role::Input)),
        [only] => Ok(Some(only)),
        [first, second, ..] => Err(format!(
            "both `{}` and `{}` could be the prompt; choose with --column. Its columns are: {}",
            first.name,
            second.name,
            row.names()
        )),
    }
}

/// Whether other columns can add to the prompt in `main`.
fn has_parts(main: Cell) -> bool {
    matches!(main.role, Role::Question | Role::Input)
}

/// In words, which columns give the prompt and the output's length.
fn prompt_layout(row: &Cells, main: Cell) -> String {
    let is_used = |cell: &&Cell| match cell.role {
        Role::System | Role::Images => true,
        Role::Context | Role::Input | Role::Choices => has_parts(main) && cell.role != main.role,
        _ => false,
    };
    let used = [&main].into_iter().chain(row.0.iter().filter(is_used));
    let names: Vec<String> = used.map(|cell| format!("`{}`", cell.name)).collect();
    let mut layout = format!("prompts from {}", names.join(" and "));

    let answer = row.text(Role::Answer).and(row.get(Role::Answer));
    if let Some(cell) = row.get(Role::OutputLength).or(answer) {
        layout += &format!(", and the output's length from `{}`", cell.name);
    }
    layout
}

/// A passage, the question, what it is asked about, and the answers to choose from.
fn with_parts(question: String, row: &Cells, main: Cell) -> String {
    let input = row.text(Role::Input).filter(|_| main.role != Role::Input);
    let choices = row
        .get(Role::Choices)
        .and_then(|cell| cell.parse::<Vec<String>>("").ok())
        .map(|choices| {
            ('A'..)
                .zip(choices)
                .map(|(letter, choice)| format!("{letter}. {choice}"))
                .collect::<Vec<_>>()
                .join("\n")
        });

    let parts = [row.text(Role::Context), Some(question), input, choices];
    parts
        .into_iter()
        .flatten()
        .filter(|part| !part.is_empty())
        .collect::<Vec<_>>()
        .join("\n\n")
}

fn is_blank(value: &RawValue) -> bool {
    let text = value.get();
    text == "[]"
        || text
            .strip_prefix('"')
            .is_some_and(|rest| rest.trim_start() == "\"")
}

fn checked(script: Script) -> Result<Script, String> {
    if let Script::Request { endpoint, body, .. } = &script {
        literal::parse(*endpoint, body.get())?;
    }
    Ok(script)
}
