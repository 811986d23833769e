//! Sorts job ids, and reports duplicate rows.

use std::cmp::Ordering;

use super::LeftOut;

/// Natural order: `9` comes before `10`, and `7_9` before `7_10`.
pub fn order(one: &str, other: &str) -> Ordering {
    fn parts(id: &str) -> impl Iterator<Item = Result<u64, &str>> {
        id.split(['_', '+', '#', '-']).map(|part| part.parse().map_err(|_| part))
    }
    parts(one).cmp(parts(other)).then_with(|| one.cmp(other))
}

/// The report of a duplicate row, such as overlapping exports have.
pub fn repeated(id: &str) -> LeftOut {
    LeftOut { id: id.to_owned(), reason: "it repeats another row".to_owned() }
}
