//! The Unix accounts behind neap's users, since Slurm shows and accepts their numbers.

use std::cell::RefCell;
use std::collections::BTreeMap;

use nix::unistd::{Group, Uid, User};

/// The number that is shown for a user who has no account on this host. It is `nobody`'s.
const UNKNOWN: u32 = 65_534;

#[derive(Clone)]
pub struct Account {
    pub uid: u32,
    pub gid: u32,
    pub group: String,
}

pub fn account(user: &str) -> Account {
    // A look-up may go to a directory server, and a list has few users.
    thread_local!(static KNOWN: RefCell<BTreeMap<String, Account>> = const { RefCell::new(BTreeMap::new()) });
    KNOWN.with_borrow_mut(|known| known.entry(user.to_owned()).or_insert_with(|| look_up(user)).clone())
}

fn look_up(user: &str) -> Account {
    let Ok(Some(User { uid, gid, .. })) = User::from_name(user) else {
        return Account { uid: UNKNOWN, gid: UNKNOWN, group: "nobody".to_owned() };
    };
    let group = Group::from_gid(gid).ok().flatten().map_or_else(|| gid.to_string(), |group| group.name);
    Account { uid: uid.as_raw(), gid: gid.as_raw(), group }
}

/// Replaces each user id in a list with its name.
pub fn names(users: Vec<String>) -> Vec<String> {
    let name = |user: &str| Some(User::from_uid(Uid::from_raw(user.parse().ok()?)).ok()??.name);
    users.into_iter().map(|user| name(&user).unwrap_or(user)).collect()
}
