//! Numbers as spreadsheets save them.

/// Its decimal mark may be a point or a comma.
pub(super) fn decimal(cell: &str) -> Option<f64> {
    cell.replacen(',', ".", 1).parse().ok()
}

/// A count is whole, so `1,313` and `1.313` are both thousands and `374,00` is not. `2.000` could be either.
pub(super) fn formatted_count(cell: &str) -> Option<u32> {
    if cell.contains(['e', 'E']) {
        let number: f64 = cell.replace(',', ".").parse().ok()?;
        return (number >= 0.0 && number.fract() == 0.0).then_some(number as u32);
    }

    let separators = [',', '.', ' ', '\'', '’', '\u{a0}', '\u{202f}'];
    let groups: Vec<&str> = cell.split(separators).collect();
    let is_empty_fraction =
        |digits: &str| digits.len() != 3 && digits.bytes().all(|digit| digit == b'0');
    let whole = match groups[..] {
        [_, "000"] if cell.contains('.') => return None,
        [_, .., last] if is_empty_fraction(last) => &groups[..groups.len() - 1],
        _ => &groups[..],
    };
    if whole[1..].iter().any(|thousands| thousands.len() != 3) {
        return None;
    }
    whole.concat().parse().ok()
}
