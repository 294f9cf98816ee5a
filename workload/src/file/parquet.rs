//! Parquet, as the hub's datasets are. Only as much is read as a run can use.

use std::fs::File;

use parquet::file::reader::{FileReader, SerializedFileReader};
use xxhash_rust::xxh3::Xxh3;

use super::{Fault, MAX_UNPACKED_BYTES, Rows};

/// Prompts are read until there are this many, or this much of them, unless the run asks for more.
pub(super) const ENOUGH_ROWS: usize = 100_000;
const ENOUGH_BYTES: usize = 64 << 20;
/// Prose packs to a third, and a repetitive table to a fiftieth.
const MAX_PACKING: i64 = 1000;

/// Returns how many rows were left unread, and a digest that does not depend on that.
pub(super) fn read(file: File, wanted: u64, rows: &mut Rows) -> Result<(u64, u64), Fault> {
    let broken = |error| format!("cannot be read as Parquet: {error}");
    let table = SerializedFileReader::new(file).map_err(|error| (1, broken(error)))?;
    check_unpacked_size(&table).map_err(|problem| (1, problem))?;

    let all = table.metadata().file_metadata().num_rows() as u64;
    let mut bytes = 0;
    let mut digest = Xxh3::new();
    let records = table
        .get_row_iter(None)
        .map_err(|error| (1, broken(error)))?;
    for (number, row) in (1..).zip(records.with_batch_size(64)) {
        let holds_text = rows
            .rows
            .last()
            .is_some_and(|row| row.requests()[0].literal().is_some());
        let is_enough = holds_text
            && !rows.needs_times
            && (rows.rows.len() >= ENOUGH_ROWS || bytes >= ENOUGH_BYTES);
        if is_enough && rows.rows.len() as u64 >= wanted {
            return Ok((all.saturating_sub(u64::from(number) - 1), digest.digest()));
        }

        let text = row
            .map_err(|error| (number, broken(error)))?
            .to_json_value()
            .to_string();
        rows.read_json(number, &text)
            .map_err(|problem| (number, problem))?;
        if !is_enough {
            bytes += text.len();
            digest.update(text.as_bytes());
        }
    }
    Ok((0, digest.digest()))
}

fn check_unpacked_size(table: &SerializedFileReader<File>) -> Result<(), String> {
    let groups = table.metadata().row_groups();
    for chunk in groups.iter().flat_map(|group| group.columns()) {
        let size = chunk.uncompressed_size();
        if size > MAX_UNPACKED_BYTES as i64 && size / MAX_PACKING > chunk.compressed_size() {
            let column = chunk.column_path();
            return Err(format!(
                "column {column} unpacks to more than the limit of 512 MiB"
            ));
        }
    }
    Ok(())
}
