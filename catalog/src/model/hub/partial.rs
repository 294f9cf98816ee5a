//! A file that is being downloaded. It has another name until it is whole, and outlasts the process.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

const LOCK_POLL: Duration = Duration::from_millis(200);

pub(super) struct PartialFile {
    /// Locked for as long as it is open.
    file: File,
    length: u64,
    destination: PathBuf,
}

impl PartialFile {
    /// Waits for anyone else who is downloading it. `None` if they finished.
    pub(super) async fn open(destination: &Path) -> io::Result<Option<Self>> {
        fs::create_dir_all(destination.with_file_name(""))?;
        let mut options = File::options();
        let file = options
            .create(true)
            .append(true)
            .open(bytes_path(destination))?;
        loop {
            match file.try_lock() {
                Ok(()) => break,
                Err(TryLockError::WouldBlock) => tokio::time::sleep(LOCK_POLL).await,
                // Some clusters' file systems have no locks.
                Err(TryLockError::Error(_)) => break,
            }
        }
        if destination.is_file() {
            return Ok(None);
        }

        Ok(Some(Self {
            length: file.metadata()?.len(),
            file,
            destination: destination.to_owned(),
        }))
    }

    pub(super) fn length(&self) -> u64 {
        self.length
    }

    pub(super) fn is_empty(&self) -> bool {
        self.length == 0
    }

    pub(super) fn clear(&mut self) -> io::Result<()> {
        self.length = 0;
        self.file.set_len(0)
    }

    /// Notes which version of the file the bytes will be of.
    pub(super) fn begin(&self, version: &str) -> io::Result<()> {
        fs::write(version_path(&self.destination), version)
    }

    pub(super) fn is_of(&self, version: &str) -> bool {
        fs::read_to_string(version_path(&self.destination)).is_ok_and(|noted| noted == version)
    }

    pub(super) fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.length += bytes.len() as u64;
        self.file.write_all(bytes)
    }

    pub(super) fn finish(self) -> io::Result<()> {
        if self.file.metadata()?.len() != self.length {
            self.file.set_len(0)?;
            return Err(io::Error::other("another process wrote to it as well"));
        }
        fs::rename(bytes_path(&self.destination), &self.destination)?;
        fs::remove_file(version_path(&self.destination))
    }
}

fn bytes_path(destination: &Path) -> PathBuf {
    destination.with_added_extension("incomplete")
}

fn version_path(destination: &Path) -> PathBuf {
    destination.with_added_extension("incomplete-version")
}
