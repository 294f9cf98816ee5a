//! Starts `paceline` processes on free loopback ports, and talks to them.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use reqwest::header::HeaderMap;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tempfile::TempDir;

pub(crate) const BINARY: &str = env!("CARGO_BIN_EXE_paceline");
pub(crate) const COMPLETIONS: &str = "/v1/completions";
pub(crate) const CHAT: &str = "/v1/chat/completions";
/// Only ever reached by a test that is failing.
const PATIENCE: Duration = Duration::from_secs(120);

/// A temporary folder in which commands run.
pub(crate) struct Place(TempDir);

impl Place {
    pub(crate) fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub(crate) fn write(&self, name: &str, text: impl AsRef<[u8]>) -> &Self {
        let path = self.path(name);
        std::fs::create_dir_all(path.with_file_name("")).unwrap();
        std::fs::write(path, text).unwrap();
        self
    }

    #[track_caller]
    pub(crate) fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
    }

    pub(crate) fn json(&self, name: &str) -> Value {
        serde_json::from_str(&self.read(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
    }

    /// The whole lines of a JSONL file.
    pub(crate) fn lines(&self, name: &str) -> Vec<Value> {
        self.read(name)
            .split_inclusive('\n')
            .filter(|line| line.ends_with('\n'))
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }

    /// For a file that is being waited for.
    pub(crate) fn lines_so_far(&self, name: &str) -> Vec<Value> {
        if self.path(name).exists() {
            self.lines(name)
        } else {
            Vec::new()
        }
    }

    pub(crate) fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(BINARY);
        command
            .args(arguments.split_whitespace())
            .current_dir(&self.0)
            .env("UPSTREAM_KEY", "upstream-secret")
            .env_remove("RUST_LOG");
        command
    }

    /// Runs to the end, expects `status`, and returns stdout and then stderr.
    pub(crate) fn run(&self, arguments: &str, status: i32) -> String {
        let output = self.command(arguments).output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert_eq!(
            output.status.code(),
            Some(status),
            "paceline {arguments}\n{text}"
        );
        text
    }

    /// Runs a bench into `out`, and returns its summary.
    pub(crate) fn bench(&self, out: &str, arguments: &str) -> Value {
        self.run(&format!("bench --out {out} {arguments}"), 0);
        self.json(&format!("{out}/summary.json"))
    }

    /// How many processes have this folder as their working directory.
    pub(crate) fn processes(&self) -> usize {
        let folder = self.path("").canonicalize().unwrap();
        let all = std::fs::read_dir("/proc").unwrap().flatten();
        let folders = all.filter_map(|process| process.path().join("cwd").read_link().ok());
        folders.filter(|theirs| *theirs == folder).count()
    }

    pub(crate) async fn until_no_process(&self) {
        let is_empty = async || (self.processes() == 0).then_some(());
        eventually("every process has ended", is_empty).await;
    }

    /// A tokenizer folder that agrees with the simulator's own: a word is a token.
    pub(crate) fn write_sim_tokenizer(&self) -> &Self {
        let spell = |id: u32| {
            std::iter::successors(Some(id), |rest| (rest / 26).checked_sub(1))
                .map(|rest| char::from(b'a' + (rest % 26) as u8))
                .collect::<String>()
        };
        let vocab: Value = (0..18_000)
            .map(|id| (spell(id), id))
            .chain([("<unk>".to_owned(), 18_000)])
            .collect();
        let template = "<system> Be brief. {% for m in messages %}<{{ m.role }}> {{ m.content }} {% endfor %}<assistant>";
        std::fs::create_dir_all(self.path("words")).unwrap();
        let model = json!({"type": "WordLevel", "vocab": vocab, "unk_token": "<unk>"});
        self.write(
            "words/tokenizer.json",
            json!({"pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model}).to_string(),
        )
        .write(
            "words/tokenizer_config.json",
            json!({"chat_template": template}).to_string(),
        )
    }
}

pub(crate) struct Process {
    pub(crate) child: Child,
    log: Arc<Mutex<String>>,
}

impl Process {
    /// The receiver gets the address that it says it listens on.
    pub(crate) fn start(mut command: Command) -> (Self, mpsc::Receiver<String>) {
        let mut child = command
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let stderr = child.stderr.take().unwrap();
        let log = Arc::<Mutex<String>>::default();
        let (found, address) = mpsc::channel();
        let kept = log.clone();
        std::thread::spawn(move || {
            for line in BufReader::new(stderr).lines().map_while(Result::ok) {
                kept.lock().unwrap().extend([&line, "\n"]);
                if let Some(start) = line.find("listening on http") {
                    let _ = found.send(
                        line[start + "listening on ".len()..]
                            .split('"')
                            .next()
                            .unwrap()
                            .to_owned(),
                    );
                }
            }
        });
        (Self { child, log }, address)
    }

    pub(crate) fn log(&self) -> String {
        self.log.lock().unwrap().clone()
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub(crate) async fn exit_code(&mut self) -> Option<i32> {
        eventually("the process exits", async || self.child.try_wait().unwrap())
            .await
            .code()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub(crate) struct Server {
    pub(crate) url: String,
    pub(crate) process: Process,
    pub(crate) place: Place,
    pub(crate) client: reqwest::Client,
}

/// With no delays, unless `options` sets them.
pub(crate) fn sim(options: &str) -> Server {
    let defaults = ["--listen 127.0.0.1:0", "--ttft 0ms", "--itl 0ms"]
        .into_iter()
        .filter(|default| !options.contains(default.split(' ').next().unwrap()));
    Server::start(
        Place::new(),
        &format!("sim {} {options}", defaults.collect::<Vec<_>>().join(" ")),
    )
}

/// The config of a backend for the model `sim`, which is not probed.
pub(crate) fn backend(name: &str, url: &str) -> String {
    format!("[backends.{name}]\nengine = 'openai'\nmodel = 'sim'\nurl = '{url}'\n")
}

/// The config of a simulator that the bench starts itself.
pub(crate) fn managed_sim(name: &str, options: &str) -> String {
    let address = unused_address();
    let command = format!("exec {BINARY} sim --listen {address} {options}");
    format!("[backends.{name}]\nurl = '{address}'\ncommand = '{command}'\n")
}

pub(crate) fn gateway(config: &str) -> Server {
    gateway_in(Place::new(), config)
}

/// Logs its requests to `log.jsonl`.
pub(crate) fn gateway_in(place: Place, config: &str) -> Server {
    place.write(
        "config.toml",
        format!("request_log = 'log.jsonl'\n{config}"),
    );
    Server::start(place, "serve -c config.toml --listen 127.0.0.1:0")
}

/// A loopback address that refuses connections, and that no other test will be given meanwhile.
pub(crate) fn unused_address() -> String {
    static NEXT: std::sync::atomic::AtomicU16 = std::sync::atomic::AtomicU16::new(0);
    // Below the range from which the kernel hands out ports.
    let ports = std::iter::repeat_with(|| {
        20_000
            + (std::process::id() % 100) as u16 * 100
            + NEXT.fetch_add(1, std::sync::atomic::Ordering::Relaxed)
    });
    ports
        .map(|port| format!("127.0.0.1:{port}"))
        .find(|address| std::net::TcpListener::bind(address).is_ok())
        .unwrap()
}

impl Server {
    pub(crate) fn start(place: Place, arguments: &str) -> Self {
        let command = place.command(arguments);
        Self::from_command(place, command)
    }

    pub(crate) fn from_command(place: Place, command: Command) -> Self {
        let (process, address) = Process::start(command);
        let url = address
            .recv_timeout(PATIENCE * 3)
            .unwrap_or_else(|_| panic!("it did not start:\n{}", process.log()));
        Self {
            url,
            process,
            place,
            client: reqwest::Client::builder()
                .no_proxy()
                .tls_built_in_root_certs(false)
                .timeout(PATIENCE)
                .build()
                .unwrap(),
        }
    }

    pub(crate) fn address(&self) -> &str {
        self.url.split("://").nth(1).unwrap()
    }

    pub(crate) fn request(&self, path: &str, body: &Value) -> reqwest::RequestBuilder {
        self.client.post(format!("{}{path}", self.url)).json(body)
    }

    pub(crate) async fn post(&self, path: &str, body: Value) -> Reply {
        Reply::of(self.request(path, &body)).await
    }

    pub(crate) async fn pinned(&self, backend: &str, path: &str, body: Value) -> Reply {
        Reply::of(
            self.request(path, &body)
                .header("x-paceline-backend", backend),
        )
        .await
    }

    pub(crate) async fn get(&self, path: &str) -> Reply {
        Reply::of(self.client.get(format!("{}{path}", self.url))).await
    }

    /// A stream that has begun and will take `tokens` tokens to end.
    pub(crate) async fn open_stream(&self, prompt: &str, tokens: u32) -> reqwest::Response {
        self.request(
            COMPLETIONS,
            &json!({"prompt": prompt, "stream": true, "max_tokens": tokens}),
        )
        .send()
        .await
        .unwrap()
    }

    /// A simulator's counts, and the latest request that it got.
    pub(crate) async fn state(&self) -> Value {
        self.get("/sim/state").await.json()
    }

    pub(crate) async fn last_body(&self) -> Value {
        serde_json::from_str(self.state().await["body"].as_str().unwrap()).unwrap()
    }

    pub(crate) async fn until_running(&self, count: u64) {
        eventually(&format!("{count} requests are running"), async || {
            (self.state().await["running"] == count).then_some(())
        })
        .await;
    }

    /// The sum of the series whose line starts with `name` and holds all of `labels`.
    pub(crate) async fn metric(&self, name: &str, labels: &[&str]) -> f64 {
        self.metric_so_far(name, labels)
            .await
            .unwrap_or_else(|| panic!("there is no series {name} {labels:?}"))
    }

    async fn metric_so_far(&self, name: &str, labels: &[&str]) -> Option<f64> {
        let page = self.get("/metrics").await.text;
        let lines = page.lines().filter(|line| {
            line.starts_with(name) && labels.iter().all(|label| line.contains(label))
        });
        lines
            .map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
            .reduce(|a, b| a + b)
    }

    pub(crate) async fn until_metric(&self, name: &str, labels: &[&str], value: f64) {
        eventually(&format!("{name} {labels:?} is {value}"), async || {
            self.metric_so_far(name, labels)
                .await
                .filter(|&seen| seen == value)
        })
        .await;
    }

    pub(crate) async fn until_logged(&self, text: &str, times: usize) {
        eventually(&format!("the log says {text:?}"), async || {
            (self.process.log().matches(text).count() >= times).then_some(())
        })
        .await;
    }

    /// The request log, once it has at least `count` lines.
    pub(crate) async fn records(&self, count: usize) -> Vec<Value> {
        eventually(&format!("{count} records are logged"), async || {
            Some(self.place.lines("log.jsonl")).filter(|lines| lines.len() >= count)
        })
        .await
    }
}

#[derive(Debug)]
pub(crate) struct Reply {
    pub(crate) status: u16,
    pub(crate) headers: HeaderMap,
    pub(crate) text: String,
}

impl Reply {
    pub(crate) async fn of(request: reqwest::RequestBuilder) -> Self {
        Self::read(request.send().await.unwrap()).await
    }

    pub(crate) async fn read(response: reqwest::Response) -> Self {
        Self {
            status: response.status().as_u16(),
            headers: response.headers().clone(),
            text: response.text().await.unwrap(),
        }
    }

    pub(crate) fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    pub(crate) fn backend(&self) -> &str {
        assert_eq!(self.status, 200, "{}", self.text);
        self.header("x-paceline-backend").unwrap()
    }

    #[track_caller]
    pub(crate) fn json(&self) -> Value {
        assert_eq!(self.status, 200, "{}", self.text);
        serde_json::from_str(&self.text).unwrap()
    }

    /// A stream's chunks, after checking that exactly one `[DONE]` ends it.
    #[track_caller]
    pub(crate) fn chunks(&self) -> Vec<Value> {
        let events = self
            .text
            .strip_suffix("data: [DONE]\n\n")
            .unwrap_or_else(|| panic!("{self:?}"))
            .split_terminator("\n\n");
        events
            .map(|event| serde_json::from_str(event.strip_prefix("data: ").unwrap()).unwrap())
            .collect()
    }

    /// Checks the status, the envelope, and that the message has each of `words`.
    #[track_caller]
    pub(crate) fn assert_error(&self, status: u16, words: &[&str]) {
        assert_eq!(self.status, status, "{:.500}", self.text);
        let error = serde_json::from_str::<Value>(&self.text).unwrap()["error"].take();
        assert_eq!(
            error.as_object().unwrap().keys().collect::<Vec<_>>(),
            ["message", "type", "param", "code"]
        );
        assert!(
            words
                .iter()
                .all(|word| error["message"].as_str().unwrap().contains(word)),
            "{error} lacks one of {words:?}"
        );
    }
}

pub(crate) async fn eventually<T>(what: &str, mut check: impl AsyncFnMut() -> Option<T>) -> T {
    let started = std::time::Instant::now();
    while started.elapsed() < PATIENCE / 4 {
        if let Some(found) = check().await {
            return found;
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    panic!("it never came to pass that {what}");
}

pub(crate) fn hello() -> Value {
    json!({"prompt": "hello", "max_tokens": 3})
}

pub(crate) fn user(text: &str) -> Value {
    json!([{"role": "user", "content": text}])
}

/// One member of each element.
pub(crate) fn column<'a>(rows: impl IntoIterator<Item = &'a Value>, key: &str) -> Value {
    rows.into_iter().map(|row| row[key].clone()).collect()
}

#[track_caller]
pub(crate) fn number(value: &Value) -> f64 {
    value
        .as_f64()
        .unwrap_or_else(|| panic!("{value} is not a number"))
}

/// The kinds of a summary's warnings, but for the one that every short run has.
pub(crate) fn warnings(summary: &Value) -> Vec<&str> {
    let kinds = items(&summary["warnings"])
        .iter()
        .filter_map(|warning| warning["kind"].as_str());
    kinds.filter(|kind| *kind != "few-samples").collect()
}

/// The same, without those that a busy machine can cause.
pub(crate) fn warnings_on_work(summary: &Value) -> Vec<&str> {
    const ON_TIMING: [&str; 4] = [
        "client-lag",
        "load-not-reached",
        "overloaded",
        "still-warming",
    ];
    let mut kinds = warnings(summary);
    kinds.retain(|kind| !ON_TIMING.contains(kind));
    kinds
}

/// The first comparison on a metric.
#[track_caller]
pub(crate) fn comparison<'a>(summary: &'a Value, metric: &str) -> &'a Value {
    items(&summary["comparisons"])
        .iter()
        .find(|comparison| comparison["metric"] == metric)
        .expect("the metric is compared")
}

#[track_caller]
pub(crate) fn assert_near(value: &Value, truth: f64, share: f64) {
    assert!(
        (number(value) / truth - 1.0).abs() <= share,
        "{value} is not within {share} of {truth}"
    );
}

/// With each run of spaces and line breaks as one space.
pub(crate) fn unwrapped(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

pub(crate) fn items(value: &Value) -> &[Value] {
    value
        .as_array()
        .unwrap_or_else(|| panic!("{value} is not an array"))
}

pub(crate) fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}
