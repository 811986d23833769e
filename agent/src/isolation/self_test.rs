//! The self-test, which finds out what a launcher really enforces on this host.
//!
//! systemd, for one, accepts a limit whose cgroup controller the kernel lacks, and ignores it. So the launcher runs
//! `neap shim` with one CPU, [`MEMORY_LIMIT`] and no access to `/dev/zero`, and that process checks each from the
//! inside.

use std::fs::{self, File};
use std::io;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sched::CpuSet;

use super::firewall::Rules;
use super::private_tmp::{ActingAs, JobPaths, Namespaces};
use super::{Cpus, Protection, cgroup, run_with_timeout};
use crate::store::Store;

pub const MEMORY_LIMIT: u64 = 256 << 20;
pub const TIMEOUT: Duration = Duration::from_secs(60);
const NO_CONTROLLER: &str = "systemd lacks the cgroup controllers for it here; boot with cgroup v2 alone";
/// Any two user ids but root's will do.
const UIDS: [u32; 2] = [65_533, 65_534];

/// Reads the result of the last self-test: what is not enforced, and why.
pub fn read_failures(store: &Store) -> io::Result<Vec<(Protection, String)>> {
    let failure = |line: &str| {
        let (name, reason) = line.split_once(' ')?;
        Some((Protection::ALL.into_iter().find(|each| each.name() == name)?, reason.to_owned()))
    };
    Ok(fs::read_to_string(store.self_test_result())?.lines().filter_map(failure).collect())
}

/// The prefix of the test's private `/tmp`. It differs between agents, since two may share a host.
pub fn tmp_prefix(store: &Store) -> String {
    format!("neap-trial-{:08x}-", crc32fast::hash(store.root().as_os_str().as_encoded_bytes()))
}

/// Runs the checks from inside the confinement, and writes a line for each that fails.
pub fn run(store: &Store) -> io::Result<()> {
    let is_filtered = File::open("/dev/zero").is_err_and(|error| error.kind() == io::ErrorKind::PermissionDenied);
    Cpus((0..CpuSet::count()).collect()).pin_this_process()?;
    let found = [
        (Protection::Gpus, is_filtered),
        (Protection::Cores, Cpus::of_this_process().0.len() == 1),
        (Protection::Memory, cgroup::memory_limit() == Some(MEMORY_LIMIT)),
    ];
    let limits =
        found.into_iter().filter(|&(_, holds)| !holds).map(|(what, _)| format!("{} {NO_CONTROLLER}\n", what.name()));
    let tried = [(Protection::Ports, try_firewall()), (Protection::Tmp, try_namespaces(tmp_prefix(store)))];
    let failures =
        tried.into_iter().filter_map(|(what, outcome)| Some(format!("{} {:#}\n", what.name(), outcome.err()?)));
    fs::write(store.self_test_result(), limits.chain(failures).collect::<String>())
}

fn try_firewall() -> Result<()> {
    let rules = Rules { uid: UIDS[0], closed_port: None, peers_port: None, open_port: None, admits_other_hosts: false };
    let (_firewall, listener) = (rules.install()?, TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?);
    let address = listener.local_addr()?;
    let can_connect = |uid| {
        let _user = ActingAs::user(uid, uid);
        TcpStream::connect_timeout(&address, Duration::from_secs(2)).is_ok()
    };
    ensure!(
        UIDS.map(can_connect) == [true, false],
        "nftables does not tell users or units apart here; in a container, that takes Linux 6.12"
    );
    Ok(())
}

fn try_namespaces(prefix: String) -> Result<()> {
    let made = run_with_timeout(TIMEOUT / 2, move || Namespaces::create(&prefix, &JobPaths::default()));
    made.ok().context("/tmp does not answer")?.context("a task cannot have mounts of its own here").map(drop)
}
