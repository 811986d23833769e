//! Keeps the members of the Unix groups that banks name in the policy, so that the scheduler looks nothing up.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use neap_policy::Policy;
use neap_scheduler::{AuditEvent, Scheduler};
use neap_spec::text::counted;
use tokio::process::Command;

use crate::engine::Handle;

const REFRESH_INTERVAL: Duration = Duration::from_secs(60);
/// A directory server may never answer.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(10);

type Groups = BTreeMap<String, BTreeSet<String>>;

pub fn named_in(policy: &Policy) -> BTreeSet<String> {
    policy.banks.values().filter_map(|bank| bank.group.clone()).collect()
}

/// Returns the users of each group that the host knows, including those whose primary group it is.
pub async fn look_up(names: &BTreeSet<String>) -> Groups {
    if names.is_empty() {
        return Groups::new();
    }
    let (Some(groups), Some(users)) = tokio::join!(getent("group", names.iter()), getent("passwd", [].iter())) else {
        return Groups::new();
    };
    let users: Vec<Vec<&str>> = users.lines().map(|line| line.split(':').collect()).collect();
    let members = |line: &str| {
        let [name, _, id, listed] = line.split(':').collect::<Vec<_>>()[..] else { return None };
        let primary = users.iter().filter(|fields| fields.get(3) == Some(&id)).map(|fields| fields[0]);
        let members = listed.split(',').chain(primary).filter(|user| !user.is_empty()).map(str::to_owned);
        Some((name.to_owned(), members.collect()))
    };
    groups.lines().filter_map(members).filter(|(name, _)| names.contains(name)).collect()
}

/// It runs in a process of its own, since the name service can hang, and a thread cannot be killed.
async fn getent(database: &str, keys: impl Iterator<Item = &String>) -> Option<String> {
    let output = Command::new("getent").args(["--", database]).args(keys).kill_on_drop(true).output();
    Some(String::from_utf8_lossy(&tokio::time::timeout(LOOKUP_TIMEOUT, output).await.ok()?.ok()?.stdout).into_owned())
}

/// A group that is not found keeps its members, since a directory server's outage looks the same.
pub fn fill_in(policy: &mut Policy, found: &Groups, known: &Groups) {
    let members = |name: String| found.get(&name).or(known.get(&name)).cloned().map(|users| (name, users));
    policy.groups = named_in(policy).into_iter().filter_map(members).collect();
}

pub async fn refresh_forever(engine: Handle) {
    loop {
        tokio::time::sleep(REFRESH_INTERVAL).await;
        let Ok(names) = engine.read_state(|state| Ok(named_in(state.policy()))).await else { continue };
        let found = look_up(&names).await;
        if !found.is_empty() {
            let _ = engine.change(move |scheduler, _| Ok(refresh(scheduler, &found)), |_, _| Ok(())).await;
        }
    }
}

/// Returns whether any group had changed.
fn refresh(scheduler: &mut Scheduler, found: &Groups) -> bool {
    let known = scheduler.state().policy().groups.clone();
    let changed = found.iter().filter(|&(name, users)| known.get(name).is_some_and(|old| old != users));
    let changes =
        Vec::from_iter(changed.map(|(name, users)| format!("{name} has {}", counted(users.len() as u64, "user"))));
    if !changes.is_empty() {
        let mut policy = scheduler.state().policy().clone();
        fill_in(&mut policy, found, &known);
        scheduler.set_policy(policy);
        scheduler.record(AuditEvent::automatic("group-changed", changes.join(", ")));
    }
    !changes.is_empty()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_bank_follows_its_group_and_keeps_its_members_while_the_group_is_not_found() {
        let mut policy = Policy::parse("[[bank]]\nname = 'ml'\ngroup = 'root'").unwrap();
        fill_in(&mut policy, &[("root".into(), ["gone".into()].into())].into(), &Groups::new());
        let mut scheduler = Scheduler::default();
        scheduler.set_policy(policy);
        let bank_of = |scheduler: &Scheduler, user| scheduler.state().policy().association(user, None).unwrap().bank;
        assert!(!refresh(&mut scheduler, &look_up(&["no-such-group".into()].into()).await));
        assert_eq!(&*bank_of(&scheduler, "gone"), "ml");
        // The group `root` is only the primary group of the user `root`.
        assert!(refresh(&mut scheduler, &look_up(&["root".into(), "no-such-group".into()].into()).await));
        assert_eq!((&*bank_of(&scheduler, "root"), &*bank_of(&scheduler, "gone")), ("ml", "default"));
    }
}
