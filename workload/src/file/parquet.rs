//! Parquet, as the hub's datasets are. Only as much is read as a run can use.

use std::fs::File;

use jiff::Timestamp;
use parquet::basic::{LogicalType, TimeUnit};
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::{Field, Row};
use serde_json::Value;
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
    let in_nanoseconds = nanosecond_columns(&table);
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

        let row = row.map_err(|error| (number, broken(error)))?;
        let text = to_json(&row, &in_nanoseconds)
            .map_err(|problem| (number, problem))?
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

/// The reader gives these timestamps as plain numbers.
fn nanosecond_columns(table: &SerializedFileReader<File>) -> Vec<&str> {
    let columns = table.metadata().file_metadata().schema().get_fields();
    let in_nanoseconds = columns.iter().filter(|column| {
        matches!(
            column.get_basic_info().logical_type_ref(),
            Some(LogicalType::Timestamp(timestamp)) if timestamp.unit == TimeUnit::NANOS
        )
    });
    in_nanoseconds.map(|column| column.name()).collect()
}

fn to_json(row: &Row, in_nanoseconds: &[&str]) -> Result<Value, String> {
    let member = |(name, field): (&String, &Field)| {
        let instant = match *field {
            Field::TimestampMillis(millis) => Timestamp::from_millisecond(millis),
            Field::TimestampMicros(micros) => Timestamp::from_microsecond(micros),
            Field::Long(nanos) if in_nanoseconds.contains(&name.as_str()) => {
                Timestamp::from_nanosecond(nanos.into())
            }
            _ => return Ok((name.clone(), field.to_json_value())),
        };
        let instant = instant.map_err(|_| format!("the time in `{name}` is out of range"))?;
        Ok((name.clone(), instant.to_string().into()))
    };
    row.get_column_iter().map(member).collect()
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
