//! A run's folder. Each line is written as soon as it is known, so a killed run loses nothing.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use paceline_catalog::SetupError;
use paceline_protocol::{Load, Record};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use sysinfo::{CpuRefreshKind, MemoryRefreshKind, RefreshKind, System};

use crate::load::EngineLoad;
use crate::shard::Shard;
use crate::{BenchError, Profile};

pub(crate) const FORMAT: u32 = 1;
pub(crate) const REQUESTS: &str = "requests.jsonl";
pub(crate) const TURNS: &str = "turns.jsonl";
pub(crate) const MANIFEST: &str = "run.json";
const PROFILE: &str = "profile.toml";

/// `run.json`: all that is needed to judge and repeat a run. No keys, and no commands, which may hold keys.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub(crate) format: u32,
    pub(crate) paceline: String,
    pub(crate) started_at: Timestamp,
    /// Equal for runs of the same workload and schedule, whatever their seeds.
    pub(crate) fingerprint: String,
    pub(crate) profile: Profile,
    pub(crate) backends: Vec<BackendFacts>,
    pub(crate) through_gateway: bool,
    pub(crate) hardware: Hardware,
    pub(crate) skipped_rows: u64,
    /// Whether a file's own text is sent more than once.
    pub(crate) repeats_prompts: bool,
    pub(crate) shard: Shard,
    /// Of a shard's machine, ahead of the first backend that tells its time.
    pub(crate) clock_offset_ms: Option<f64>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct BackendFacts {
    pub(crate) name: String,
    pub(crate) url: String,
    pub(crate) engine: String,
    pub(crate) version: Option<String>,
    pub(crate) model: String,
    pub(crate) upstream_model: String,
    pub(crate) prompts: String,
    pub(crate) context: Option<u32>,
    pub(crate) vocabulary: Option<u32>,
    pub(crate) ignores_eos_setting: bool,
    pub(crate) always_caches: bool,
}

/// Of the machine that ran the bench, which need not be the engines'.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Hardware {
    pub(crate) os: Option<String>,
    pub(crate) cpu: Option<String>,
    pub(crate) cores: usize,
    pub(crate) memory_gib: f64,
    pub(crate) gpus: Vec<String>,
}

impl Hardware {
    pub(crate) fn here() -> Self {
        let system = System::new_with_specifics(
            RefreshKind::nothing()
                .with_cpu(CpuRefreshKind::nothing())
                .with_memory(MemoryRefreshKind::nothing().with_ram()),
        );
        let cards = fs::read_dir("/proc/driver/nvidia/gpus").into_iter().flatten().flatten();
        let gpus = cards.filter_map(|card| {
            let facts = fs::read_to_string(card.path().join("information")).ok()?;
            facts.lines().find_map(|line| Some(line.strip_prefix("Model:")?.trim().to_owned()))
        });
        Self {
            os: System::long_os_version(),
            cpu: system.cpus().first().map(|cpu| cpu.brand().trim().to_owned()),
            cores: system.cpus().len(),
            memory_gib: (system.total_memory() as f64 / f64::from(1 << 30) * 10.0).round() / 10.0,
            gpus: gpus.collect(),
        }
    }
}

/// A line of `turns.jsonl`: one backend got through one round.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct FinishedTurn {
    pub(crate) format: u32,
    pub(crate) backend: String,
    pub(crate) load: Load,
    pub(crate) round: u32,
    pub(crate) started_at: Timestamp,
    pub(crate) engine: Option<EngineLoad>,
}

pub(crate) struct Folder {
    pub(crate) path: PathBuf,
    requests: Mutex<File>,
    was_created: bool,
}

/// A path under `runs/` that is not taken.
pub fn new_folder_name() -> PathBuf {
    let stamp = Timestamp::now().strftime("%Y-%m-%d_%H-%M-%S").to_string();
    let numbered = (2..).map(|number| format!("{stamp}_{number}"));
    let mut paths = std::iter::once(stamp.clone()).chain(numbered).map(|name| Path::new("runs").join(name));
    paths.find(|path| !path.exists()).unwrap_or_default()
}

impl Folder {
    pub(crate) fn create(path: &Path) -> Result<Self, SetupError> {
        let was_created = !path.exists();
        let taken =
            [REQUESTS, MANIFEST, TURNS, "summary.json"].into_iter().find(|name| path.join(name).exists());
        if let Some(name) = taken {
            return Err(SetupError::new(
                path.display(),
                format!("already holds a run ({name}), which is never overwritten; choose another --out"),
            ));
        }
        let requests = fs::create_dir_all(path).and_then(|()| File::create_new(path.join(REQUESTS)));
        let requests = requests.map_err(|error| SetupError::new(path.display(), error))?;
        Ok(Self { path: path.to_owned(), requests: Mutex::new(requests), was_created })
    }

    pub(crate) fn describe(&self, manifest: &Manifest) -> Result<(), BenchError> {
        let write = || {
            fs::write(self.path.join(MANIFEST), serde_json::to_string_pretty(manifest)? + "\n")?;
            let profile = toml::to_string(&manifest.profile).map_err(io::Error::other)?;
            // The user's own profile may be here under this name; `run.json` has the resolved one too.
            match File::create_new(self.path.join(PROFILE)) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
                file => file?.write_all(profile.as_bytes()),
            }
        };
        write().map_err(|error| self.unwritable(&error))
    }

    pub(crate) fn record(&self, record: &Record) -> Result<(), BenchError> {
        line(record)
            .and_then(|line| self.requests.lock().write_all(&line))
            .map_err(|error| self.unwritable(&error))
    }

    pub(crate) fn finish_turn(&self, turn: &FinishedTurn) -> Result<(), BenchError> {
        let append =
            || File::options().create(true).append(true).open(self.path.join(TURNS))?.write_all(&line(turn)?);
        append().map_err(|error| self.unwritable(&error))
    }

    fn unwritable(&self, error: &io::Error) -> BenchError {
        BenchError::Failed(format!("cannot write to {}: {error}", self.path.display()))
    }
}

impl Drop for Folder {
    /// A run that never began leaves its `--out` free for the next try.
    fn drop(&mut self) {
        if !self.path.join(MANIFEST).exists() {
            let _ = fs::remove_file(self.path.join(REQUESTS));
            if self.was_created {
                let _ = fs::remove_dir(&self.path);
            }
        }
    }
}

fn line(value: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(value)?;
    line.push(b'\n');
    Ok(line)
}
