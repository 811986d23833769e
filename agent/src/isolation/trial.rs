//! Finds what a unit really enforces here. Where the kernel lacks a controller, systemd accepts its settings, and
//! does nothing.

use std::fs::{self, File};
use std::io;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use neap_common::ids::TaskId;
use nix::sched::CpuSet;

use super::unit::UnitMaker;
use super::{Cpus, cgroup};
use crate::shim::Stage;
use crate::store::Store;

const MEMORY: u64 = 256 << 20;
const PATIENCE: Duration = Duration::from_secs(60);

/// Returns what is not enforced.
pub async fn run(units: &UnitMaker, store: &Store, cpus: &Cpus) -> Result<Vec<String>> {
    let properties = [
        "Type=oneshot".to_owned(),
        format!("Environment={}={}", Stage::VARIABLE, Stage::TRIAL),
        "DevicePolicy=strict".to_owned(),
        "DeviceAllow=/dev/null rw".to_owned(),
        format!("AllowedCPUs={}", cpus.0.first().unwrap_or(&0)),
        format!("MemoryMax={MEMORY}"),
    ];
    let mut command = units.trial().command(&properties, store, TaskId(0));
    let ended = tokio::time::timeout(PATIENCE, command.output()).await.context("systemd does not answer")?;
    let ended = ended.context("cannot run systemd-run")?;
    ensure!(ended.status.success(), "{}", String::from_utf8_lossy(&ended.stderr).trim());
    Ok(fs::read_to_string(store.trial())?.split_whitespace().map(str::to_owned).collect())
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
    let unenforced: Vec<&str> = found.into_iter().filter(|&(_, holds)| !holds).map(|(what, _)| what).collect();
    fs::write(store.trial(), unenforced.join(" "))
}
