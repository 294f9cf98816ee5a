//! Files that are one JSON document.

use std::io::Read;

use serde_json::value::RawValue;

use super::columns::{Members, Role, role_of};
use super::{Fault, Rows, unreadable, weka};

/// An array of rows, an object that holds one, or a lone row.
pub(super) fn read(mut reader: impl Read, rows: &mut Rows) -> Result<(), Fault> {
    let mut text = String::new();
    reader
        .read_to_string(&mut text)
        .map_err(|error| (1, unreadable(&error)))?;
    let invalid =
        |error: serde_json::Error| (error.line() as u32, format!("is not valid JSON: {error}"));
    let mut array = text.trim();
    if array.starts_with('{') {
        let members: Members = serde_json::from_str(&text).map_err(invalid)?;
        if weka::is_session(&members) {
            return rows.read_weka(1, array).map_err(|problem| (1, problem));
        }
        let mut lists = members.iter().filter(|(name, value)| {
            value.get().starts_with('[') && role_of(name, None).0 == Role::Other
        });
        let Some((_, list)) = lists.next().filter(|_| lists.next().is_none()) else {
            return rows.read_json(1, array).map_err(|problem| (1, problem));
        };
        array = list.get();
    } else {
        array = &text;
    }

    let elements: Vec<&RawValue> = serde_json::from_str(array).map_err(invalid)?;
    let mut line = 1;
    let mut counted = 0;
    for (index, element) in elements.into_iter().map(RawValue::get).enumerate() {
        let offset = element.as_ptr() as usize - text.as_ptr() as usize;
        line += text[counted..offset].matches('\n').count() as u32;
        counted = offset;
        rows.read_json(line, element)
            .map_err(|problem| (line, format!("entry {}: {problem}", index + 1)))?;
    }
    Ok(())
}
