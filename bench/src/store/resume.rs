//! Takes up a folder that a job left unfinished.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::path::Path;

use paceline_catalog::SetupError;
use paceline_protocol::Record;
use serde_json::Value;

use super::folder::{ANSWERS, CANDIDATES, Folder, INCIDENTS, REQUESTS, TURNS, UNCOUNTED};
use super::read::StoredRun;
use crate::profile::Step;

/// Where the lines of unfinished turns go, since those turns are taken again.
const SET_ASIDE: &str = "interrupted.jsonl";

/// Whether a line stays.
type Rule<'a> = &'a dyn Fn(&[u8]) -> bool;

impl Folder {
    /// Leaves only what finished turns and attempts wrote, and returns that.
    pub(crate) fn resume(path: &Path) -> Result<(Self, StoredRun), SetupError> {
        let (folder, stored) = (Self::take(path, false)?, StoredRun::open(path)?);
        let is_finished = |line: &[u8]| {
            serde_json::from_slice(line).is_ok_and(|record: Record| {
                let place = (&record.backend, Step::of(&record), record.round);
                stored
                    .turns
                    .iter()
                    .any(|turn| (&turn.backend, turn.load, Some(turn.round)) == place)
            })
        };
        let has_answered = |line: &Value| {
            let names = stored.attempts.iter().map(|attempt| &attempt.name);
            names
                .chain(stored.turns.iter().map(|turn| &turn.backend))
                .any(|name| line["backend"] == **name)
        };
        let json = |line: &[u8]| serde_json::from_slice::<Value>(line).ok();
        let rules: [(&str, Rule); 6] = [
            (REQUESTS, &is_finished),
            (UNCOUNTED, &is_finished),
            (ANSWERS, &|line| {
                json(line).as_ref().is_some_and(has_answered)
            }),
            (INCIDENTS, &|line| {
                json(line).is_some_and(|incident| incident["kind"] != "gave-up")
            }),
            (TURNS, &|line| json(line).is_some()),
            (CANDIDATES, &|line| json(line).is_some()),
        ];
        for (name, keeps) in rules
            .into_iter()
            .filter(|(name, _)| path.join(name).exists())
        {
            sift(&path.join(name), keeps)
                .map_err(|error| SetupError::new(path.join(name).display(), error))?;
        }
        Ok((folder, StoredRun::open(path)?))
    }
}

fn sift(path: &Path, keeps: Rule) -> io::Result<()> {
    let (partial, mut others) = (path.with_extension("partial"), Vec::new());
    let mut kept = BufWriter::new(File::create(&partial)?);
    for line in BufReader::new(File::open(path)?).split(b'\n') {
        let line = [&line?[..], b"\n"].concat();
        if keeps(&line) {
            kept.write_all(&line)?
        } else {
            others.extend(line)
        }
    }
    kept.flush()?;
    if !others.is_empty() {
        File::options()
            .create(true)
            .append(true)
            .open(path.with_file_name(SET_ASIDE))?
            .write_all(&others)?;
    }
    fs::rename(partial, path)
}
