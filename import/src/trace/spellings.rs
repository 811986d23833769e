//! Merges names that differ only in letter case, as when a spreadsheet capitalises a retyped cell.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::TraceJob;

/// Gives each user, bank and queue its commonest spelling, and says which were changed.
pub fn unify(jobs: &mut [TraceJob]) -> Vec<String> {
    let mut notes = unify_column("user", jobs.iter_mut().filter_map(|job| job.user.as_mut()).collect());
    notes.extend(unify_column("bank", jobs.iter_mut().filter_map(|job| job.bank.as_mut()).collect()));
    notes.extend(unify_column("queue", jobs.iter_mut().filter_map(|job| job.queue.as_mut()).collect()));
    notes
}

fn unify_column(column: &str, mut names: Vec<&mut String>) -> Vec<String> {
    let mut notes = Vec::new();
    names.sort_by_cached_key(|name| name.to_lowercase());
    for alike in names.chunk_by_mut(|one, other| one == other || one.to_lowercase() == other.to_lowercase()) {
        let mut counts: BTreeMap<&str, usize> = BTreeMap::new();
        alike.iter().for_each(|name| *counts.entry(name).or_default() += 1);
        let mut spellings: Vec<(usize, String)> =
            counts.into_iter().map(|(name, count)| (count, name.into())).collect();
        // In a tie, lower case wins.
        spellings.sort_by_key(|spelling| Reverse(spelling.clone()));
        if let [(_, commonest), others @ ..] = &spellings[..]
            && !others.is_empty()
        {
            notes.extend(others.iter().map(|(_, other)| format!("the {column} {other:?} is taken for {commonest:?}")));
            alike.iter_mut().for_each(|name| name.clone_from(commonest));
        }
    }
    notes
}
