//! The account that a task runs as, from this node's user database.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::ffi::CString;
use std::io;
use std::time::{Duration, Instant};

use neap_spec::exit::{Exit, ExitCause};
use neap_spec::text::OsText;
use nix::errno::Errno;
use nix::sys::prctl::set_dumpable;
use nix::sys::signal::{SigSet, SigmaskHow};
use nix::unistd::{Gid, Uid, User, geteuid, getgrouplist, setgid, setgroups, setuid};
use serde::{Deserialize, Serialize};

use super::run_with_timeout;

/// A directory service such as LDAP can hang.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(30);
/// Within this time, a burst of one user's short tasks asks it only once.
const RECALLED_FOR: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WantedUser {
    pub name: String,
    pub allow_root: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Account {
    pub name: String,
    pub uid: u32,
    pub(super) gid: u32,
    groups: Vec<u32>,
    pub home: OsText,
    pub shell: OsText,
}

impl WantedUser {
    /// Looks the user up. This blocks, so the shim calls it, not the agent.
    pub fn account(&self) -> Result<Account, Exit> {
        let name = &self.name;
        let nodes_fault = |problem| Exit::without_code(ExitCause::NodeFault, problem);
        let jobs_fault = |problem| Exit::without_code(ExitCause::LaunchFailed, problem);
        match look_up_or_recall(name) {
            Err(error) => Err(nodes_fault(format!("cannot look up the user {name}: {error}; check `id {name}` there"))),
            Ok(None) => Err(jobs_fault(format!("this node has no user {name}; an administrator must add the account"))),
            Ok(Some(account)) if !geteuid().is_root() && account.uid != geteuid().as_raw() => {
                Err(nodes_fault(format!(
                    "the agent is not root, so it cannot run a job as {name}; start it as root, or set \
                 `run_as = \"agent\"` in agent.toml to run every job under its account"
                )))
            }
            Ok(Some(account)) if account.uid == 0 && !self.allow_root => Err(jobs_fault(
                "jobs do not run as root; submit as another user or with `--user NAME`, or set `allow_root = true` \
                 in agent.toml"
                    .to_owned(),
            )),
            Ok(Some(account)) => Ok(account),
        }
    }
}

fn look_up_or_recall(name: &str) -> io::Result<Option<Account>> {
    thread_local!(static LAST: RefCell<Option<(Instant, Account)>> = const { RefCell::new(None) });
    let last = LAST.take().filter(|(at, account)| at.elapsed() < RECALLED_FOR && account.name == name);
    let (wanted, now) = (name.to_owned(), Instant::now());
    let found = match last {
        Some(last) => Some(last),
        None => run_with_timeout(LOOKUP_TIMEOUT, move || look_up(&wanted))??.map(|account| (now, account)),
    };
    LAST.set(found.clone());
    Ok(found.map(|(_, account)| account))
}

fn look_up(name: &str) -> nix::Result<Option<Account>> {
    let user = match User::from_name(name) {
        // getpwnam(3) allows these for a name that is not there.
        Ok(None) | Err(Errno::ENOENT | Errno::ESRCH) => return Ok(None),
        Ok(Some(user)) => user,
        Err(error) => return Err(error),
    };
    let groups = getgrouplist(&CString::new(user.name.clone()).map_err(|_| Errno::EINVAL)?, user.gid)?;
    Ok(Some(Account {
        name: user.name,
        uid: user.uid.as_raw(),
        gid: user.gid.as_raw(),
        groups: groups.into_iter().map(Gid::as_raw).collect(),
        home: user.dir.into_os_string().into(),
        shell: user.shell.into_os_string().into(),
    }))
}

impl Account {
    /// The account's groups, each once, and its own first.
    pub fn all_groups(&self) -> Vec<u32> {
        let others = BTreeSet::from_iter(self.groups.iter().copied().filter(|&gid| gid != self.gid));
        [self.gid].into_iter().chain(others).collect()
    }

    /// Switches to this account permanently: as root, `setuid` also sets the saved id and clears every capability.
    pub fn assume(&self) -> nix::Result<()> {
        if geteuid().is_root() {
            setgroups(&self.groups.iter().copied().map(Gid::from_raw).collect::<Vec<_>>())?;
            setgid(Gid::from_raw(self.gid))?;
        }
        // The user could otherwise ask for a core dump, of memory that came from the shim.
        let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        setuid(Uid::from_raw(self.uid))?;
        set_dumpable(false)?;
        mask.thread_set_mask()
    }
}
