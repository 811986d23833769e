//! Finds what a unit really enforces here. Where the kernel lacks a controller, systemd accepts its settings, and
//! does nothing.

use std::fs::{self, File};
use std::io;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use neap_spec::ids::TaskId;
use nix::sched::CpuSet;

use super::firewall::Rules;
use super::private_tmp::{ActingAs, Named, Namespaces};
use super::sandbox::on_own_thread;
use super::{Cpus, cgroup};
use crate::launcher::systemd::{UnitMaker, removal_at_stop};
use crate::shim::Stage;
use crate::store::Store;

const MEMORY: u64 = 256 << 20;
const PATIENCE: Duration = Duration::from_secs(60);
const NO_CONTROLLER: &str = "systemd lacks the cgroup controllers for it here; boot with cgroup v2 alone";
/// Any two but root's will do.
const UIDS: [u32; 2] = [65_533, 65_534];

/// Returns what is not enforced, and why.
pub async fn run(units: &UnitMaker, store: &Store, cpus: &Cpus) -> Result<Vec<(String, String)>> {
    let properties = [
        "Type=oneshot".to_owned(),
        format!("Environment={}={}", Stage::VARIABLE, Stage::TRIAL),
        "DevicePolicy=strict".to_owned(),
        "DeviceAllow=/dev/null rw".to_owned(),
        format!("AllowedCPUs={}", cpus.0.first().unwrap_or(&0)),
        format!("MemoryMax={MEMORY}"),
        removal_at_stop(&tmp_prefix(store)),
    ];
    let mut command = units.trial().command(&properties, store, TaskId(0));
    let ended = tokio::time::timeout(PATIENCE, command.output()).await.context("systemd does not answer")?;
    let ended = ended.context("cannot run systemd-run")?;
    ensure!(ended.status.success(), "{}", String::from_utf8_lossy(&ended.stderr).trim());
    let found = fs::read_to_string(store.trial())?;
    Ok(found.lines().filter_map(|line| line.split_once(' ')).map(|(what, why)| (what.into(), why.into())).collect())
}

/// Two agents may share a host.
fn tmp_prefix(store: &Store) -> String {
    format!("neap-trial-{:08x}-", crc32fast::hash(store.root().as_os_str().as_encoded_bytes()))
}

/// Runs inside the trial's unit.
pub fn look_around(store: &Store) -> io::Result<()> {
    let is_filtered = File::open("/dev/zero").is_err_and(|error| error.kind() == io::ErrorKind::PermissionDenied);
    Cpus((0..CpuSet::count()).collect()).pin_this_process()?;
    let found = [
        ("GPUs", is_filtered),
        ("cores", Cpus::of_this_process().0.len() == 1),
        ("memory", cgroup::memory_limit() == Some(MEMORY)),
    ];
    let limits = found.into_iter().filter(|&(_, holds)| !holds).map(|(what, _)| format!("{what} {NO_CONTROLLER}\n"));
    let tried = [("ports", try_firewall()), ("tmp", try_namespaces(tmp_prefix(store)))];
    let failures = tried.into_iter().filter_map(|(what, outcome)| Some(format!("{what} {:#}\n", outcome.err()?)));
    fs::write(store.trial(), limits.chain(failures).collect::<String>())
}

fn try_firewall() -> Result<()> {
    let rules = Rules { uid: UIDS[0], closed_port: None, peers_port: None, open_port: None, admits_other_hosts: false };
    let (_firewall, listener) = (rules.install()?, TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?);
    let address = listener.local_addr()?;
    let gets_in = |uid| {
        let _user = ActingAs::user(uid, uid);
        TcpStream::connect_timeout(&address, Duration::from_secs(2)).is_ok()
    };
    ensure!(
        UIDS.map(gets_in) == [true, false],
        "nftables does not tell users or units apart here; in a container, that takes Linux 6.12"
    );
    Ok(())
}

fn try_namespaces(prefix: String) -> Result<()> {
    let made = on_own_thread(PATIENCE / 2, move || Namespaces::create(&prefix, &Named::default()));
    made.context("/tmp does not answer")?.context("a task cannot have mounts of its own here").map(drop)
}
