//! Shares the unreserved CPUs among the tasks that gave no `--cores`, in proportion to their GPUs.

use std::collections::BTreeSet;

use super::Cpus;

/// One task's claim on the node's CPUs.
pub struct Claim<'a> {
    /// The CPUs that the task has reserved.
    pub own: &'a [usize],
    /// The CPUs near each of the task's GPUs. Empty if it may not borrow.
    pub near: Vec<&'a [usize]>,
    pub borrowed: &'a [usize],
}

/// The CPUs that each claim borrows, on a node with this many cores and GPUs. A task keeps its current ones if it can.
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
