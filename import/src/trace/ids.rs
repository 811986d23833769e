//! The order of ids, and rows that repeat one.

use std::cmp::Ordering;

use super::LeftOut;

/// `9` comes before `10`, and `7_9` before `7_10`.
pub fn order(one: &str, other: &str) -> Ordering {
    fn parts(id: &str) -> impl Iterator<Item = Result<u64, &str>> {
        id.split(['_', '+', '#', '-']).map(|part| part.parse().map_err(|_| part))
    }
    parts(one).cmp(parts(other)).then_with(|| one.cmp(other))
}

/// Exports that overlap have some jobs twice.
pub fn repeated(id: &str) -> LeftOut {
    LeftOut { id: id.to_owned(), reason: "it repeats another row".to_owned() }
}
