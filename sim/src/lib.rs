//! An engine whose timing is known, which speaks each real engine's dialect and fails on demand.
//!
//! [`Options`] says how it behaves and [`serve`] runs it. It shares no code with the rest of
//! Paceline, so that it can be the judge of that code.

mod api;
mod dialect;
mod engine;
mod language;
mod words;

use std::num::NonZero;
use std::time::Duration;

use axum::serve::ListenerExt;
use clap::{Args, ValueEnum};
use humantime::parse_duration;
use tokio::net::TcpListener;

use dialect::Dialect;

#[derive(Args, Clone, Debug)]
pub struct Options {
    /// Time to the first token
    #[arg(long, default_value = "50ms", value_parser = parse_duration)]
    ttft: Duration,
    /// Time between tokens
    #[arg(long, default_value = "10ms", value_parser = parse_duration)]
    itl: Duration,
    /// Time added to the first token for each prompt token that is not cached
    #[arg(long, default_value = "0s", value_parser = parse_duration)]
    per_prompt_token: Duration,
    /// Batch continuously, in place of --ttft and --itl: each step takes this long and gives every
    /// running request a token
    #[arg(long, value_parser = parse_duration)]
    step: Option<Duration>,
    /// What each running request adds to a step
    #[arg(long, default_value = "0s", value_parser = parse_duration, requires = "step")]
    per_stream: Duration,
    /// What admitting a request adds to a step. A step admits one
    #[arg(long, default_value = "0s", value_parser = parse_duration, requires = "step")]
    prefill: Duration,
    /// Make each start faster or slower at random, by about this share
    #[arg(long, default_value = "0", value_name = "SHARE", requires = "step")]
    noise: f64,
    /// Exit at this request, as an engine that runs out of memory does; 0 is before the first
    #[arg(long, value_name = "N")]
    crash_after: Option<u64>,
    /// Take ten times as long over the first N requests
    #[arg(long, default_value = "0", value_name = "N", conflicts_with = "step")]
    slow_start: u64,
    /// Send this many tokens in each event but the first, as speculative decoding does
    #[arg(long, default_value = "1", value_name = "N")]
    tokens_per_event: NonZero<usize>,
    /// Move each logit this far up or down, as quantization does. Requests for five or more top
    /// logprobs see it
    #[arg(long, default_value = "0", value_name = "NATS")]
    distort: f64,
    /// Distort only from this position on, as a fault in long contexts does
    #[arg(long, default_value = "0", value_name = "TOKENS")]
    distort_from: usize,
    /// Think for this many tokens before a tool call or a JSON reply
    #[arg(long, default_value = "0", value_name = "TOKENS")]
    think: usize,
    /// Stream a chat's first tokens as reasoning
    #[arg(long, default_value = "0", value_name = "TOKENS")]
    reasoning: usize,
    /// The engine to imitate, faults and all
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    dialect: Dialect,
    /// The model name to list
    #[arg(long, default_value = "sim")]
    model: String,
    /// The model's size, which llama.cpp's dialects tell
    #[arg(long, value_name = "N")]
    parameters: Option<u64>,
    /// Take images, which llama.cpp's dialect otherwise answers with a 500
    #[arg(long)]
    vision: bool,
    /// Refuse these fields, as a hosted API does those that it does not know
    #[arg(long, value_name = "FIELD,...", value_delimiter = ',')]
    refuses: Vec<String>,
    /// Context length in tokens [default: no limit]
    #[arg(long)]
    context: Option<usize>,
    /// Requests served at once; the rest wait [default: no limit]
    #[arg(long)]
    slots: Option<NonZero<u32>>,
    /// Remember prompts, and report shared prefixes as cached tokens
    #[arg(long)]
    prefix_cache: bool,
    /// The most tokens that the cache holds [default: no limit]
    #[arg(long, value_name = "N", requires = "prefix_cache")]
    cache_tokens: Option<usize>,
    /// Leave cached tokens out of the usage, as vLLM does by default
    #[arg(long)]
    no_cache_report: bool,
    /// Misbehave in this way. A prompt that starts with "!NAME" asks for one too
    #[arg(long, value_enum)]
    fault: Option<Fault>,
    /// Apply --fault to every Nth request only
    #[arg(long, default_value = "1", value_name = "N")]
    fault_every: NonZero<u64>,
    /// Freeze once, this long after the first request
    #[arg(long, value_parser = parse_duration)]
    stall_after: Option<Duration>,
    /// How long that freeze lasts
    #[arg(long, default_value = "2s", value_parser = parse_duration)]
    stall_for: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Fault {
    /// Answer 500
    ServerError,
    /// Answer 500 when the first token is due
    LateError,
    /// Answer 403, as a content filter does
    Forbidden,
    /// Answer 429
    Busy,
    /// Send an error event after two tokens
    ErrorEvent,
    /// End the stream after two tokens, with no finish reason
    Truncate,
    /// Break the connection after two tokens
    Disconnect,
    /// Never send a token
    Hang,
    /// Go silent after two tokens
    Stall,
    /// Send only comments after two tokens
    Ping,
    /// Stream, even when asked for a whole reply
    AlwaysStream,
    /// Reply whole, even when asked for a stream
    NeverStream,
    /// Report no usage
    NoUsage,
    /// Stop at half the length asked for
    ShortOutput,
    /// Count one prompt token more than was sent
    ExtraToken,
    /// Report the whole prompt as cached
    Cached,
    /// Frame events with CRLF, comments and no space, three bytes at a time
    OddFraming,
    /// Send every token after the first quarter as empty text
    BlankTokens,
    /// Give empty text, as a model with a NaN in it does
    EmptyOutput,
    /// Say the same few words over and over, and report that drafts were accepted
    Loop,
    /// Give no probabilities for two tokens in three, as llama.cpp does for drafted ones
    DraftedLogprobs,
    /// List tokens without their leading space, as sglang does with a SentencePiece model
    DroppedSpaces,
    /// Leave a tool call in the text
    UnparsedCall,
    /// Reason, then call a tool
    ToolCall,
}

pub async fn serve(listener: TcpListener, options: Options) -> std::io::Result<()> {
    engine::crash_if_due(&options, 0);
    // Nagle's algorithm would hold tokens back, and the timing is the point.
    let listener = listener.tap_io(|stream| _ = stream.set_nodelay(true));
    axum::serve(listener, api::router(options)).await
}
