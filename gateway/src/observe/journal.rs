//! A file of JSON lines, written on its own thread: a slow or full disk costs lines, never requests.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc;
use std::time::Duration;

use paceline_catalog::Limits;
use prometheus::IntCounter;
use tokio::sync::oneshot;

use crate::budget::{Budget, Reservation};

const MAX_QUEUED_BYTES: usize = 64 << 20;
/// A disk that hangs must not keep the process from exiting.
const FLUSH_PATIENCE: Duration = Duration::from_secs(2);

enum Message {
    Line(String, Reservation),
    Switch(Option<Destination>),
    Flush(oneshot::Sender<()>),
}

pub(crate) struct Journal {
    messages: mpsc::Sender<Message>,
    queued_bytes: Budget,
    is_on: AtomicBool,
    dropped: IntCounter,
}

impl Journal {
    pub(crate) fn start(dropped: IntCounter) -> Self {
        let (messages, inbox) = mpsc::channel();
        let counter = dropped.clone();
        std::thread::spawn(move || write_all(&inbox, &counter));
        Self {
            messages,
            queued_bytes: Budget::default(),
            is_on: AtomicBool::new(false),
            dropped,
        }
    }

    pub(crate) fn switch_to(&self, destination: Option<Destination>) {
        self.is_on.store(destination.is_some(), Relaxed);
        let _ = self.messages.send(Message::Switch(destination));
    }

    pub(crate) fn write(&self, line: impl FnOnce() -> String) {
        if !self.is_on.load(Relaxed) {
            return;
        }
        let line = line() + "\n";
        let mut reserved = self.queued_bytes.reserve_up_to(MAX_QUEUED_BYTES);
        if reserved.resize(line.len()).is_err()
            || self.messages.send(Message::Line(line, reserved)).is_err()
        {
            self.dropped.inc();
        }
    }

    pub(crate) async fn flush(&self) {
        let (done, flushed) = oneshot::channel();
        let _ = self.messages.send(Message::Flush(done));
        let _ = tokio::time::timeout(FLUSH_PATIENCE, flushed).await;
    }
}

fn write_all(inbox: &mpsc::Receiver<Message>, dropped: &IntCounter) {
    let mut destination = None::<Destination>;
    let mut was_failing = false;
    for message in inbox {
        match (message, &mut destination) {
            (Message::Line(line, _reserved), Some(destination)) => {
                let error = destination.append(line.as_bytes()).err();
                if let Some(error) = &error {
                    dropped.inc();
                    if !was_failing {
                        tracing::warn!(
                            "lines of {} are being lost: {error}",
                            destination.path.display()
                        );
                    }
                }
                was_failing = error.is_some();
            }
            (Message::Line(..), None) => {}
            (Message::Switch(next), _) => destination = next,
            (Message::Flush(done), _) => _ = done.send(()),
        }
    }
}

pub(crate) struct Destination {
    path: PathBuf,
    file: File,
    rotate_at: u64,
    older_files: u32,
}

impl Destination {
    pub(crate) fn open(path: &Path, limits: &Limits) -> io::Result<Self> {
        Ok(Self {
            path: path.to_owned(),
            file: open(path)?,
            rotate_at: limits.log_bytes,
            older_files: limits.log_files,
        })
    }

    fn append(&mut self, line: &[u8]) -> io::Result<()> {
        // Asked each time, since logrotate may have cut the file. A pipe or device has no length.
        let mut length = self.file.metadata()?.len();
        if length > 0 && length + line.len() as u64 > self.rotate_at {
            self.rotate()?;
            length = 0;
        }
        // Half a line would spoil the next one too.
        self.file
            .write_all(line)
            .inspect_err(|_| _ = self.file.set_len(length))
    }

    /// `x.jsonl` becomes `x.jsonl.1`, and so on up to the oldest, which is replaced.
    fn rotate(&mut self) -> io::Result<()> {
        let numbered = |number: u32| match number {
            0 => self.path.clone(),
            _ => self.path.with_added_extension(number.to_string()),
        };
        let kept = (0..self.older_files.max(1))
            .take_while(|&number| numbered(number).exists())
            .count() as u32;
        for number in (0..kept).rev() {
            fs::rename(numbered(number), numbered(number + 1))?;
        }
        self.file = open(&self.path)?;
        Ok(())
    }
}

/// Readable by its owner alone, since a capture holds prompts.
fn open(path: &Path) -> io::Result<File> {
    File::options()
        .create(true)
        .append(true)
        .mode(0o600)
        .open(path)
}
