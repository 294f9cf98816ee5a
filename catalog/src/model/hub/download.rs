//! A download that is tried again when it breaks, and goes on from where it got to.

use std::io::{self, IsTerminal};
use std::path::Path;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use reqwest::header::{CONTENT_RANGE, ETAG, HeaderName, RANGE, RETRY_AFTER};
use reqwest::{Client, Response, StatusCode};

use super::environment;
use super::partial::PartialFile;
use crate::describe;

const SILENCE_LIMIT: Duration = Duration::from_secs(120);
/// In a row, without getting further.
const MAX_RETRIES: u32 = 4;
/// It doubles with each retry.
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

enum Failure {
    /// Another try may do better, after at least this pause.
    Passing(String, Duration),
    Lasting(String),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Lasting(format!("it cannot be saved: {error}"))
    }
}

impl From<reqwest::Error> for Failure {
    fn from(error: reqwest::Error) -> Self {
        if error.is_builder() {
            return Self::Lasting(describe(&error));
        }
        // After a redirect, the URL holds a signature.
        Self::Passing(describe(&error.without_url()), Duration::ZERO)
    }
}

struct Download<'a> {
    client: Client,
    url: &'a str,
    token: Option<String>,
    partial: PartialFile,
    bar: ProgressBar,
}

/// `name` is what the progress bar and the log call it.
pub(super) async fn download(url: &str, name: &str, path: &Path) -> Result<(), String> {
    let unwritable = |error| format!("it cannot be saved as {}: {error}", path.display());
    let Some(partial) = PartialFile::open(path).await.map_err(unwritable)? else {
        return Ok(());
    };
    let client = Client::builder()
        .connect_timeout(SILENCE_LIMIT)
        .read_timeout(SILENCE_LIMIT)
        .build()
        .map_err(|error| describe(&error))?;

    let mut download = Download {
        client,
        url,
        token: environment::token(),
        partial,
        bar: progress_bar(name),
    };
    download.with_retries(name).await?;
    download.bar.finish();
    download.partial.finish().map_err(unwritable)
}

fn progress_bar(name: &str) -> ProgressBar {
    let template = "{prefix} {wide_bar} {bytes}/{total_bytes}, {eta} left";
    let style = ProgressStyle::with_template(template).expect("the template is well formed");
    ProgressBar::no_length()
        .with_style(style)
        .with_prefix(name.to_owned())
}

impl Download<'_> {
    async fn with_retries(&mut self, name: &str) -> Result<(), String> {
        let mut furthest = self.partial.length();
        let mut retries = 0;
        loop {
            let (problem, least_pause) = match self.attempt(name).await {
                Ok(()) => return Ok(()),
                Err(Failure::Lasting(problem)) => return Err(problem),
                Err(Failure::Passing(problem, least_pause)) => (problem, least_pause),
            };
            if self.partial.length() > furthest {
                furthest = self.partial.length();
                retries = 0;
            }
            if retries == MAX_RETRIES {
                return Err(self.last_word(&problem));
            }

            let pause = (FIRST_PAUSE * 2_u32.pow(retries)).max(least_pause);
            let pause = pause.min(LONGEST_PAUSE);
            self.bar
                .suspend(|| tracing::warn!("{name}: {problem}; trying again in {pause:?}"));
            tokio::time::sleep(pause).await;
            retries += 1;
        }
    }

    fn last_word(&self, problem: &str) -> String {
        let tries = MAX_RETRIES + 1;
        match self.partial.length() {
            0 => format!("{problem}, in {tries} tries"),
            bytes => format!(
                "{problem}, in {tries} tries. {bytes} bytes are kept, and the next run goes on from there"
            ),
        }
    }

    async fn attempt(&mut self, name: &str) -> Result<(), Failure> {
        let mut response = self.ask().await?;
        if !self.partial.is_empty() && !self.is_continued_by(&response) {
            self.partial.clear()?;
            if response.status() != StatusCode::OK {
                response = self.ask().await?;
            }
        }
        if self.partial.is_empty() {
            if response.status() != StatusCode::OK {
                return Err(self.refusal(&response));
            }
            let size = response.content_length().unwrap_or(0);
            self.partial.begin(&version(&response, size))?;
        }

        if !io::stderr().is_terminal() {
            tracing::info!("downloading {name}");
        }
        let had = self.partial.length();
        self.bar
            .set_length(had + response.content_length().unwrap_or(0));
        self.bar.set_position(had);
        while let Some(bytes) = response.chunk().await? {
            self.partial.append(&bytes)?;
            self.bar.inc(bytes.len() as u64);
        }
        Ok(())
    }

    /// For all that is still missing.
    async fn ask(&self) -> Result<Response, Failure> {
        let mut request = self.client.get(self.url);
        if let Some(token) = &self.token {
            request = request.bearer_auth(token);
        }
        if !self.partial.is_empty() {
            request = request.header(RANGE, format!("bytes={}-", self.partial.length()));
        }

        let response = request.send().await?;
        let status = response.status();
        if status.is_success() || status == StatusCode::RANGE_NOT_SATISFIABLE {
            Ok(response)
        } else {
            Err(self.refusal(&response))
        }
    }

    /// Whether it is the rest of the same version of the file. `If-Range` would leave that to a mirror.
    fn is_continued_by(&self, response: &Response) -> bool {
        let had = self.partial.length();
        let size = had + response.content_length().unwrap_or(0);
        let rest = format!("bytes {had}-{}/{size}", size - 1);
        response.status() == StatusCode::PARTIAL_CONTENT
            && header(response, CONTENT_RANGE) == rest
            && self.partial.is_of(&version(response, size))
    }

    fn refusal(&self, response: &Response) -> Failure {
        let status = response.status();
        let problem = format!("the answer was {status}");
        match status.as_u16() {
            401 | 403 if self.token.is_some() => Failure::Lasting(format!(
                "{problem}. Check the name, and that your token (HF_TOKEN, or that of `hf auth login`) is \
                 valid and has been granted access"
            )),
            401 | 403 => Failure::Lasting(format!(
                "{problem}. Check the name. For a gated or private repository, set HF_TOKEN to a token \
                 that has access"
            )),
            408 | 429 | 500.. => {
                let seconds = header(response, RETRY_AFTER).parse().unwrap_or(0);
                Failure::Passing(problem, Duration::from_secs(seconds))
            }
            _ => Failure::Lasting(problem),
        }
    }
}

/// What tells one version of a file from another.
fn version(response: &Response, size: u64) -> String {
    format!("{size} {}", header(response, ETAG))
}

fn header(response: &Response, name: HeaderName) -> &str {
    let value = response.headers().get(name);
    value.and_then(|value| value.to_str().ok()).unwrap_or("")
}
