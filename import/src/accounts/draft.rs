//! The policy that an import is building, with notes on what it could not carry over.

use std::collections::{BTreeMap, BTreeSet};

use neap_policy::{Bank, Membership, Policy, ROOT_BANK, UnlistedUsers};
use neap_spec::text::printable;

use super::{Imported, Refusal, Refusals};
use crate::problems::{all_or_problems, problem};

const MAX_NAMES_SHOWN: usize = 3;

#[derive(Clone, Copy)]
pub struct Location<'a> {
    pub file: &'a str,
    pub line: usize,
}

impl Location<'_> {
    pub fn refusal(self, message: impl AsRef<str>) -> Refusal {
        (self.file.to_owned(), problem(self.line, message))
    }
}

#[derive(Default)]
pub struct Draft<'a> {
    pub policy: Policy,
    bank_locations: BTreeMap<String, Location<'a>>,
    /// Each note, and the users, banks or files that it applies to.
    notes: BTreeMap<String, BTreeSet<String>>,
}

impl<'a> Draft<'a> {
    pub fn note(&mut self, sentence: &str) {
        self.notes.entry(sentence.to_owned()).or_default();
    }

    pub fn note_on(&mut self, subject: &str, sentence: &str) {
        self.notes.entry(sentence.to_owned()).or_default().insert(subject.to_owned());
    }

    pub fn add_bank(&mut self, location: Location<'a>, name: &str, mut bank: Bank) -> Result<(), Refusal> {
        if name == ROOT_BANK && bank.parent.is_some() {
            return Err(location.refusal("in neap, the bank \"root\" is the top of the tree; rename this one"));
        }
        bank.parent.take_if(|parent| parent == ROOT_BANK);
        if self.policy.banks.get(name).is_some_and(|earlier| *earlier != bank) {
            return Err(location.refusal(format!("{name:?} is defined twice, with different values; remove one")));
        }
        self.bank_locations.insert(name.to_owned(), location);
        self.policy.banks.insert(name.to_owned(), bank);
        Ok(())
    }

    /// Checks that the banks form a tree. Until then, `Policy::lineage` may loop for ever.
    pub fn check_tree(&self) -> Result<(), Refusals> {
        let banks = &self.policy.banks;
        let check = |(name, &location): (&String, &Location)| {
            if let Some(parent) = &banks[name].parent {
                self.check_bank(location, parent)?;
            }
            match self.policy.lineage(name).skip(1).take(banks.len()).any(|above| above == name) {
                true => Err(location.refusal(format!("{name:?} is below itself in a cycle; give it another parent"))),
                false => Ok(()),
            }
        };
        all_or_problems(self.bank_locations.iter().map(check)).map(drop)
    }

    pub fn check_bank(&self, location: Location, bank: &str) -> Result<(), Refusal> {
        match bank == ROOT_BANK || self.policy.banks.contains_key(bank) {
            true => Ok(()),
            false => Err(location.refusal(format!("{bank:?} is not defined; add it, or correct the spelling"))),
        }
    }

    pub fn add_association(&mut self, location: Location, user: &str, new: Membership) -> Result<(), Refusal> {
        self.check_bank(location, &new.bank)?;
        let memberships = self.policy.users.entry(user.to_owned()).or_default();
        match memberships.iter().find(|earlier| earlier.bank == new.bank) {
            Some(earlier) if *earlier != new => {
                let message = format!("{user} is in {:?} twice, with different values; remove one", new.bank);
                return Err(location.refusal(message));
            }
            Some(_) => {}
            None => memberships.push(new),
        }
        Ok(())
    }

    /// Puts each user's default bank first.
    pub fn order_associations(&mut self, default_banks: &BTreeMap<&str, &str>) {
        let mut users = std::mem::take(&mut self.policy.users);
        for (user, memberships) in &mut users {
            let wanted = default_banks.get(&**user).copied();
            match memberships.iter().position(|each| Some(&*each.bank) == wanted) {
                Some(index) => memberships[..=index].rotate_right(1),
                None if wanted.is_none() && memberships.len() == 1 => {}
                None => self.note_on(user, "Where the default bank is not given or not in use, the first listed is it"),
            }
        }
        self.policy.users = users;
    }

    pub fn finish(mut self) -> Result<Imported, String> {
        if self.policy.banks.is_empty() && self.policy.users.is_empty() && self.policy.queues.is_empty() {
            return Err("there are no banks, users or queues here; name the files that have them".to_owned());
        }
        self.policy.scheduling.unlisted_users = UnlistedUsers::Refuse;
        if self.policy.users.is_empty() {
            self.note("No user is listed, so nobody can submit until the policy has an [[association]]");
        }
        match Policy::parse(&self.policy.to_toml()) {
            Ok(policy) if policy == self.policy => {
                Ok(Imported { policy, not_carried: self.notes.iter().map(sentence).collect() })
            }
            Ok(_) => Err("the policy made from this does not read back the same; report this as a bug".to_owned()),
            Err(problems) => Err(format!("the policy made from this is not valid: {}", problems[0].message)),
        }
    }
}

fn sentence((note, subjects): (&String, &BTreeSet<String>)) -> String {
    let shown = subjects.iter().take(MAX_NAMES_SHOWN).cloned().collect::<Vec<_>>().join(", ");
    printable(&match subjects.len() {
        0 => format!("{note}."),
        1..=MAX_NAMES_SHOWN => format!("{note} ({shown})."),
        count => format!("{note} ({count} in all: {shown}, ...)."),
    })
}
