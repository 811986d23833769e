//! Lends the cores that nobody has reserved to the tasks that gave no `--cores`, by their share of the node's GPUs.

use std::collections::{BTreeMap, BTreeSet};

use neap_spec::ids::TaskId;
use tokio::sync::watch;

use super::Cpus;
use crate::launcher::systemd::Unit;
use crate::processes;
use crate::store::Store;

/// One task's claim on the node's CPUs.
pub struct Claim<'a> {
    /// Those that it is charged for.
    pub own: &'a [usize],
    /// The CPUs near each of its GPUs. Empty unless it borrows.
    pub near: Vec<&'a [usize]>,
    pub borrowed: &'a [usize],
}

/// What each claim borrows, on a node that offers this many cores and GPUs. A task keeps what it has where it can.
pub fn lend(cpus: &Cpus, cores: usize, gpus: usize, claims: &[Claim]) -> Vec<Vec<usize>> {
    let mut taken: BTreeSet<usize> = claims.iter().flat_map(|claim| claim.own).copied().collect();
    let reserved: usize = claims.iter().filter(|claim| claim.near.is_empty()).map(|claim| claim.own.len()).sum();
    let cores = cores.min(cpus.0.len());
    let mut spare = cores.saturating_sub(taken.len());
    let mut loans: Vec<(usize, Vec<usize>)> = Vec::new();
    for claim in claims {
        let share = cores.saturating_sub(reserved) * claim.near.len() / gpus.max(1);
        let count = if claim.own.is_empty() { 0 } else { share.saturating_sub(claim.own.len()).min(spare) };
        spare -= count;
        loans.push((count, claim.borrowed.iter().copied().filter(|&cpu| taken.insert(cpu)).take(count).collect()));
    }
    for (claim, (count, kept)) in claims.iter().zip(&mut loans) {
        let more = cpus.choose(*count - kept.len(), &claim.near, &taken);
        taken.extend(&more);
        kept.extend(more);
        kept.sort_unstable();
    }
    loans.into_iter().map(|(_, loan)| loan).collect()
}

/// All the CPUs of each running task that borrows, with its unit if that holds it to them.
pub type Allotments = BTreeMap<TaskId, (Vec<usize>, Option<Unit>)>;

/// Moves tasks as their allotments change. It runs beside the agent's loop, which must not wait for systemd.
pub async fn keep_pinned(store: Store, mut wanted: watch::Receiver<Allotments>) {
    let mut done = Allotments::new();
    while wanted.changed().await.is_ok() {
        let next = wanted.borrow_and_update().clone();
        for (&task, (cpus, unit)) in &next {
            if done.get(&task).is_some_and(|(had, _)| had == cpus) {
                continue;
            }
            if let Some(unit) = unit {
                unit.allow_cpus(cpus).await;
            }
            let (store, cpus) = (store.clone(), Cpus(cpus.clone()));
            let _ = tokio::task::spawn_blocking(move || pin(task, &store, &cpus)).await;
        }
        done = next;
    }
}

/// Twice, for the threads that were started meanwhile. Any may have ended since it was found.
fn pin(task: TaskId, store: &Store, cpus: &Cpus) {
    for _ in 0..2 {
        processes::of_task(task, store)
            .into_iter()
            .flat_map(processes::threads)
            .for_each(|thread| _ = cpus.pin(thread));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_task_borrows_its_gpus_share_and_gives_way_to_a_reservation() {
        let cpus = Cpus((0..16).collect());
        let (left, right): (Vec<usize>, Vec<usize>) = (0..16).partition(|&cpu| cpu < 8);
        let borrower = |own, near, gpus, borrowed| Claim { own, near: vec![near; gpus], borrowed };
        let loans = lend(&cpus, 16, 4, &[borrower(&[0], &left[..], 1, &[]), borrower(&[8, 9], &right[..], 2, &[])]);
        assert_eq!(loans, [vec![1, 2, 3], vec![10, 11, 12, 13, 14, 15]]);

        let reserved = Claim { own: &[3, 4, 5, 6, 7, 13, 14, 15], near: Vec::new(), borrowed: &[] };
        let claims = [borrower(&[0], &left, 1, &loans[0]), borrower(&[8, 9], &right, 2, &loans[1]), reserved];
        assert_eq!(lend(&cpus, 16, 4, &claims), [vec![1], vec![10, 11], vec![]]);
        assert_eq!(lend(&cpus, 8, 4, &claims[..1]), [vec![1]], "the node offers only half of its cores");
    }
}
