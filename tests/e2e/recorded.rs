//! Run folders with recorded or chosen times, so that a test does not depend on this machine's speed.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::harness::*;

/// What a report needs of a run's folder.
const RUN_FILES: [&str; 7] = [
    "run.json",
    "requests.jsonl",
    "uncounted.jsonl",
    "turns.jsonl",
    "incidents.jsonl",
    "candidates.jsonl",
    "answers.jsonl",
];

/// Reports on the run `name`, as it was recorded on an idle machine, into the folder `recorded`.
/// Returns its summary.
///
/// With `RECORD` set, the test's own run in `out` first replaces the recording.
pub(crate) fn recorded(place: &Place, name: &str) -> Value {
    let recording = repository().join("tests/fixtures/recorded").join(name);
    if std::env::var_os("RECORD").is_some() {
        let _ = fs::remove_dir_all(&recording);
        copy_files(&RUN_FILES, &place.path("out"), &recording);
        let temporary = place.path("").display().to_string();
        let manifest = place.read("out/run.json").replace(&temporary, "");
        fs::write(recording.join("run.json"), manifest).unwrap();
    }

    copy_files(&RUN_FILES, &recording, &place.path("recorded"));
    place.run("report recorded", 0);
    place.json("recorded/summary.json")
}

/// Copies those of `files` that the folder `from` has.
fn copy_files(files: &[&str], from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for file in files {
        if from.join(file).exists() {
            fs::copy(from.join(file), to.join(file)).unwrap();
        }
    }
}

/// Copies the run `template` to `name`, and gives each request the TTFT that `ttft_ms` says. Its other
/// times are the same for all.
pub(crate) fn retime(place: &Place, template: &str, name: &str, ttft_ms: impl Fn(&Value) -> f64) {
    let unchanged = ["turns.jsonl", "answers.jsonl"];
    copy_files(&unchanged, &place.path(template), &place.path(name));

    // So that a folder of them has the order in which they were written.
    let mut manifest = place.json(&format!("{template}/run.json"));
    manifest["started_at"] = humantime::format_rfc3339_micros(std::time::SystemTime::now())
        .to_string()
        .into();
    place.write(&format!("{name}/run.json"), manifest.to_string());

    let mut records = place.lines(&format!("{template}/requests.jsonl"));
    for record in &mut records {
        record["ttft_ms"] = ttft_ms(record).into();
        record["tpot_ms"] = json!(1);
        record["e2e_ms"] = json!(1000);
        record["lag_ms"] = json!(0);
        record["started_at"] = json!("2026-01-01T00:00:00Z");
    }
    write_lines(place, &format!("{name}/requests.jsonl"), &records);
}

pub(crate) fn write_lines(place: &Place, name: &str, lines: &[Value]) {
    let text: String = lines.iter().map(|line| line.to_string() + "\n").collect();
    place.write(name, text);
}

pub(crate) fn round_of(record: &Value) -> usize {
    record["round"].as_u64().unwrap() as usize
}

/// Drops the rounds from `first` on, as if the run had been killed before them.
pub(crate) fn cut_short(place: &Place, run: &str, first: usize) {
    for file in ["requests.jsonl", "turns.jsonl"] {
        let name = format!("{run}/{file}");
        let mut lines = place.lines(&name);
        lines.retain(|line| round_of(line) < first);
        write_lines(place, &name, &lines);
    }
}
