//! Fair Tree: ranks associations by shares and usage, comparing their banks first and then the associations themselves.

use std::collections::BTreeMap;

use neap_policy::{Policy, ROOT_BANK};
use neap_spec::job::Association;

/// Weights this close count as equal, since only rounding separates them.
const TOLERANCE: f64 = 1e-9;

#[derive(Clone, Copy)]
pub enum Member<'a> {
    Bank(&'a str),
    User(&'a Association),
}

#[derive(Clone, Copy)]
pub struct Branch<'a> {
    pub member: Member<'a>,
    pub shares: u32,
    pub usage: f64,
    /// Its fractions of all the shares and usage under the same parent.
    pub part_of_shares: f64,
    pub part_of_usage: f64,
}

impl Branch<'_> {
    fn weight(&self) -> f64 {
        if self.shares == 0 { 0.0 } else { self.part_of_shares / self.part_of_usage }
    }
}

/// The children of each bank. A bank with no association below it is left out.
pub struct FairTree<'a>(BTreeMap<&'a str, Vec<Branch<'a>>>);

impl<'a> FairTree<'a> {
    pub fn new(policy: &'a Policy, usage: impl Iterator<Item = (&'a Association, f64)>) -> Self {
        let (mut tree, mut banks) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, f64>::new());
        let mut add = |parent, member, shares: Option<u32>, usage| {
            let branch = Branch { member, shares: shares.unwrap_or(1), usage, part_of_shares: 0.0, part_of_usage: 0.0 };
            tree.entry(parent).or_default().push(branch);
        };
        for (association, usage) in usage {
            let shares = policy.membership(association).and_then(|each| each.shares);
            add(&*association.bank, Member::User(association), shares, usage);
            policy.lineage(&association.bank).for_each(|bank| *banks.entry(bank).or_default() += usage);
        }
        for (bank, usage) in banks {
            if let Some(parent) = policy.lineage(bank).nth(1) {
                add(parent, Member::Bank(bank), policy.banks.get(bank).and_then(|each| each.shares), usage);
            }
        }
        let part = |own: f64, all: f64| if own > 0.0 { own / all } else { 0.0 };
        for siblings in tree.values_mut() {
            let shares: f64 = siblings.iter().map(|each| f64::from(each.shares)).sum();
            let usage: f64 = siblings.iter().map(|each| each.usage).sum();
            for each in siblings {
                (each.part_of_shares, each.part_of_usage) = (part(each.shares.into(), shares), part(each.usage, usage));
            }
        }
        Self(tree)
    }

    pub fn children(&self, bank: &str) -> &[Branch<'a>] {
        self.0.get(bank).map_or(&[], Vec::as_slice)
    }

    /// Each association's fair share. Of N associations, the first gets N/N and the last 1/N.
    pub fn ranks(&self) -> BTreeMap<Association, f64> {
        let count = self.0.values().flatten().filter(|each| matches!(each.member, Member::User(_))).count();
        let mut ranks = BTreeMap::new();
        // A user who is tied with a bank gets the same value as that bank's first user.
        let mut tied_with = None;
        let mut ties = vec![vec![Member::Bank(ROOT_BANK)]];
        while let Some(tie) = ties.pop() {
            let (ranked, mut pooled) = (ranks.len(), Vec::<&Branch>::new());
            let value = tied_with.unwrap_or((count - ranked) as f64 / count as f64);
            for member in tie {
                match member {
                    Member::User(association) => drop(ranks.insert(association.clone(), value)),
                    Member::Bank(bank) => pooled.extend(self.children(bank)),
                }
            }
            tied_with = (!pooled.is_empty()).then_some(value);
            pooled.sort_by(|one, other| one.weight().total_cmp(&other.weight()));
            let groups = pooled.chunk_by(|lower, higher| lower.weight() >= higher.weight() * (1.0 - TOLERANCE));
            ties.extend(groups.map(|group| group.iter().map(|each| each.member).collect()));
        }
        ranks
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each user is a bank, shares and usage. The banks 1, 2 and 3 have 1000, 100 and 10 shares.
    fn ranks(users: &[(&str, u32, f64)]) -> Vec<f64> {
        let banks = [(1, 1000), (2, 100), (3, 10)];
        let mut text = banks.map(|(name, shares)| format!("[[bank]]\nname = '{name}'\nshares = {shares}\n")).concat();
        for (user, (bank, shares, _)) in users.iter().enumerate() {
            text += &format!("[[association]]\nuser = '{user}'\nbank = '{bank}'\nshares = {shares}\n");
        }
        let policy = Policy::parse(&text).unwrap();
        let associations: Vec<Association> = policy.associations().collect();
        let usage = associations.iter().zip(users.iter().map(|&(.., usage)| usage));
        FairTree::new(&policy, usage).ranks().into_values().collect()
    }

    #[test]
    fn ranks_are_those_of_flux_accounting() {
        let first = [("1", 10_000, 100.0), ("1", 1000, 11.0), ("1", 100_000, 10.0)];
        let others = [("2", 100_000, 8.0), ("2", 10_000, 3.0), ("3", 100, 0.0), ("3", 10, 1.0)];
        assert_eq!(ranks(&[&first[..], &others].concat()), [2.0, 1.0, 3.0, 5.0, 4.0, 7.0, 6.0].map(|rank| rank / 7.0));
    }

    #[test]
    fn tied_users_share_the_higher_value_and_tied_banks_pool_their_children() {
        let first = [("1", 10_000, 100.0), ("1", 1000, 10.0), ("1", 100_000, 10.0)];
        let second = [("2", 10_000, 10.0), ("2", 1000, 1.0), ("2", 100_000, 1.0)];
        let users = [&first[..], &second, &[("3", 100, 0.0), ("3", 10, 1.0)]].concat();
        assert_eq!(ranks(&users), [0.5, 0.5, 0.75, 0.5, 0.5, 0.75, 1.0, 0.875]);
    }

    #[test]
    fn no_shares_is_last_even_with_no_usage() {
        assert_eq!(ranks(&[("1", 0, 0.0), ("1", 1, 5.0)]), [0.5, 1.0]);
    }

    #[test]
    fn a_user_tied_with_a_bank_gets_the_value_of_its_first() {
        assert_eq!(ranks(&[("root", 10, 3.0), ("3", 1, 1.0), ("3", 1, 2.0)]), [1.0, 1.0, 1.0 / 3.0]);
    }
}
