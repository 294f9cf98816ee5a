//! How many tokens each of a trace's hashes stands for.

use super::{Content, Row};

/// Mooncake's.
pub(super) const USUAL: u32 = 512;

/// Gives a size to the rows that state none, and returns it. The number of hashes against the length tells.
pub(super) fn settle(rows: &mut [Row], stated: Option<u32>) -> Result<Option<u32>, String> {
    let mut open: Vec<_> = rows
        .iter_mut()
        .filter_map(|row| match &mut row.content {
            Content::Sizes(sizes) if sizes.block_tokens == 0 && !sizes.blocks.is_empty() => {
                Some(sizes)
            }
            _ => None,
        })
        .collect();

    if open.is_empty() {
        return Ok(None);
    }
    let size = stated.map_or_else(
        || {
            infer(
                open.iter()
                    .map(|sizes| (sizes.prompt, sizes.blocks.len() as u32)),
            )
        },
        Ok,
    )?;

    for sizes in &mut open {
        sizes.block_tokens = size;
    }
    Ok(Some(size))
}

/// From pairs of a length and a number of hashes. A last, partial block may have a hash or not.
fn infer(rows: impl Iterator<Item = (u32, u32)>) -> Result<u32, String> {
    let mut least_if_whole = 1;
    let mut least = 1;
    let mut most = u32::MAX;
    for (tokens, hashes) in rows {
        least_if_whole = least_if_whole.max(tokens / (hashes + 1) + 1);
        least = least.max(tokens.div_ceil(hashes));
        most = most.min((tokens - 1).checked_div(hashes - 1).unwrap_or(u32::MAX));
    }

    let only_power = |from: u32| {
        let power = from.next_power_of_two();
        (power <= most && most / 2 < power).then_some(power)
    };
    let found = (least_if_whole..=most).contains(&USUAL).then_some(USUAL);
    let only_size = (least == most).then_some(least);
    found.or(only_size).or(only_power(least)).or(only_power(least_if_whole)).ok_or_else(|| {
        "its lengths and `hash_ids` do not show how many tokens a hash stands for; set `block_tokens`"
            .to_owned()
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_size_is_found_where_the_rows_leave_only_one() {
        for (rows, size) in [
            (&[(6755, 14), (300, 1)][..], Some(512)),
            (&[(128, 8)], Some(16)),
            (&[(1000, 15), (700, 10)], Some(64)),
            (&[(300, 3), (301, 4)], Some(100)),
            (&[(4000, 1)], None),
            (&[(128, 8), (128, 2)], None),
        ] {
            assert_eq!(super::infer(rows.iter().copied()).ok(), size, "{rows:?}");
        }
    }
}
