//! The self-test, which finds out what a shim in a unit really enforces on this host. It tries each limit from the inside.

use std::fs::{self, File};
use std::io;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sched::CpuSet;

use super::firewall::Rules;
use super::private_tmp::{ActingAs, JobPaths, Namespaces};
use super::{CgroupPlan, Cpus, Protection, Unit, run_with_timeout};
use crate::store::Store;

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

/// Runs the checks, and writes a line for each that fails.
pub fn run(store: &Store) -> Result<()> {
    let unit = &Unit::enter()?;
    let tried = [
        (Protection::Gpus, try_device_filter(unit)),
        (Protection::Cores, try_cpus(unit).ok().context(NO_CONTROLLER)),
        (Protection::Memory, try_memory_limit(unit).ok().context(NO_CONTROLLER)),
        (Protection::Ports, try_firewall(unit)),
        (Protection::Tmp, try_namespaces(Unit::tmp_prefix(&unit.cgroups.unit, "neap-trial-"))),
    ];
    let failures =
        tried.into_iter().filter_map(|(what, outcome)| Some(format!("{} {:#}\n", what.name(), outcome.err()?)));
    Ok(fs::write(store.self_test_result(), failures.collect::<String>())?)
}

fn named(name: &str) -> CgroupPlan {
    CgroupPlan { name: name.to_owned(), ..CgroupPlan::default() }
}

fn try_device_filter(unit: &Unit) -> Result<()> {
    let cgroup = unit.cgroups.create(&CgroupPlan { devices: Some(vec!["/dev/null".into()]), ..named("gpus") }, &[])?;
    let opens = cgroup.visit(|| ["/dev/null", "/dev/zero"].map(|device| File::open(device).is_ok()))?;
    ensure!(opens == [true, false], "a device filter has no effect here");
    Ok(())
}

fn try_cpus(unit: &Unit) -> Result<()> {
    let first = Cpus::of_this_process().0.first().copied();
    let cgroup = unit.cgroups.create(&CgroupPlan { confines_cpus: true, ..named("cores") }, first.as_slice())?;
    let widest = || Cpus((0..CpuSet::count()).collect()).pin_this_process().map(|()| Cpus::of_this_process().0.len());
    ensure!(cgroup.visit(widest)?? == 1);
    Ok(())
}

fn try_memory_limit(unit: &Unit) -> io::Result<()> {
    unit.cgroups.create(&CgroupPlan { memory: Some(256 << 20), ..named("memory") }, &[])?.limit_memory()
}

fn try_firewall(unit: &Unit) -> Result<()> {
    let rules = Rules { uid: UIDS[0], closed_port: None, peers_port: None, open_port: None, admits_other_hosts: false };
    let (_guard, listener) = (unit.firewall()?.guard(&rules)?, TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?);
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
