//! Joins flux-accounting's tables into a policy.

mod tables;

use std::collections::{BTreeMap, BTreeSet};

use neap_policy::{Bank, Queue, ROOT_BANK};
use tables::{AssociationRow, BankRow, QueueRow, Tables};

use super::Refusals;
use super::draft::Draft;
use crate::problems::all_or_problems;

pub fn read<'a>(files: &[(&'a str, &str)], draft: &mut Draft<'a>) -> Result<(), Refusals> {
    let mut tables = Tables::default();
    let mut refusals = Refusals::new();
    for &(file, text) in files {
        let problems = tables.read(file, text, draft).err().unwrap_or_default();
        refusals.extend(problems.into_iter().map(|problem| (file.to_owned(), problem)));
    }
    if !refusals.is_empty() {
        return Err(refusals);
    }
    let disabled_banks = add_banks(&tables.banks, draft)?;
    let (active, disabled): (Vec<_>, Vec<_>) =
        tables.associations.iter().partition(|row| row.is_active && !disabled_banks.contains(&*row.membership.bank));
    for row in disabled {
        draft.note_on(&subject(row), "Disabled associations are left out");
    }
    if tables.banks.is_empty() {
        for bank in active.iter().map(|row| &row.membership.bank) {
            draft.policy.banks.insert(bank.clone(), Bank::default());
            draft.note_on(bank, "With no table of banks, each is directly below root with one share");
        }
    }
    all_or_problems(active.iter().map(|row| draft.add_association(row.location, &row.user, row.membership.clone())))?;
    let default_banks = active.iter().filter_map(|row| Some((&*row.user, row.default_bank.as_deref()?)));
    draft.order_associations(&default_banks.collect());
    add_queues(&tables.queues, draft)?;
    if !active.is_empty() {
        open_queues_to(&active, draft);
    } else if !tables.queues.is_empty() {
        draft.note("With no associations to say who may use a queue, each is open to all");
    }
    if !draft.policy.queues.is_empty() {
        draft.note("No queue has `default`, `labels` or times, since flux-core's configuration holds those");
    }
    draft.note("unlisted_users is \"refuse\", as flux-accounting refuses a user with no association");
    Ok(())
}

fn subject(row: &AssociationRow) -> String {
    format!("{} in {}", row.user, row.membership.bank)
}

/// Returns the banks that are disabled.
fn add_banks<'a, 'r>(rows: &'r [BankRow<'a>], draft: &mut Draft<'a>) -> Result<BTreeSet<&'r str>, Refusals> {
    let (mut kept, unused): (Vec<_>, Vec<_>) = rows.iter().partition(|row| row.is_active);
    let mut unused: BTreeMap<&str, &BankRow> = unused.into_iter().map(|row| (&*row.name, row)).collect();
    for row in &kept {
        unused.remove(&*row.name);
    }
    let disabled = unused.keys().copied().collect();
    // A disabled bank stays if an active one is below it, to keep the tree whole.
    for index in 0..kept.len() {
        let mut below = kept[index];
        while let Some(parent) = below.bank.parent.as_deref().and_then(|parent| unused.remove(parent)) {
            kept.push(parent);
            below = parent;
        }
    }
    for name in unused.keys() {
        draft.note_on(name, "Disabled banks are left out");
    }
    for row in kept.iter().filter(|row| row.bank.parent.is_none() && row.name != ROOT_BANK) {
        draft.note_on(&row.name, "The top bank keeps its name, and is below neap's own bank root");
    }
    all_or_problems(kept.iter().map(|row| draft.add_bank(row.location, &row.name, row.bank.clone())))?;
    draft.check_tree()?;
    Ok(disabled)
}

fn add_queues(rows: &[QueueRow], draft: &mut Draft) -> Result<(), Refusals> {
    let lowest = rows.iter().map(|row| row.priority).fold(0, i32::min);
    if lowest < 0 {
        draft.note(&format!("Each queue's priority is {} higher, as neap's start at 0", lowest.unsigned_abs()));
    }
    if rows.iter().any(|row| row.priority != 0) {
        draft.note("A queue's priority is weighed by `queue` in [priority], and not by flux-accounting's weight");
    }
    let add = |row: &QueueRow| {
        let queue = Queue { priority: row.priority.abs_diff(lowest), limits: row.limits.clone(), ..Queue::default() };
        match draft.policy.queues.insert(row.name.clone(), queue.clone()).is_some_and(|earlier| earlier != queue) {
            true => {
                Err(row.location.refusal(format!("{:?} is defined twice, with different values; remove one", row.name)))
            }
            false => Ok(()),
        }
    };
    all_or_problems(rows.iter().map(add)).map(drop)
}

/// flux-accounting opens a queue to associations, and neap opens it to banks.
fn open_queues_to(associations: &[&AssociationRow], draft: &mut Draft) {
    let mut banks_of: BTreeMap<&String, BTreeSet<&str>> = BTreeMap::new();
    for row in associations {
        for queue in &row.queues {
            banks_of.entry(queue).or_default().insert(&row.membership.bank);
        }
    }
    let mut defined = std::mem::take(&mut draft.policy.queues);
    for (name, banks) in banks_of {
        let queue = defined.remove(name).unwrap_or_else(|| {
            draft.note_on(name, "Queues that are in no table of queues have no priority and no limits");
            Queue::default()
        });
        for row in associations.iter().filter(|row| !row.queues.contains(name)) {
            if draft.policy.lineage(&row.membership.bank).any(|bank| banks.contains(bank)) {
                let note = format!("The queue {name} opens to more users, as neap opens a queue to whole banks");
                draft.note_on(&subject(row), &note);
            }
        }
        let banks = banks.into_iter().map(str::to_owned).collect();
        draft.policy.queues.insert(name.clone(), Queue { banks, ..queue });
    }
    // The queues that are left have no banks, and an empty list would open them to everyone.
    for name in defined.keys() {
        draft.note_on(name, "Queues that no association may use are left out");
    }
}
