//! Finds, measures and signals processes through `/proc`.
//!
//! A process chooses its own name, arguments and environment, so those alone prove nothing, and need not be UTF-8.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use neap_spec::hardware::HostUse;
use neap_spec::ids::TaskId;
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, SysconfVar, getuid, sysconf};

use crate::store::Store;

/// Lower user ids belong to the system, on every common distribution.
const FIRST_HUMAN_UID: u32 = 1000;

/// A command that runs this same program, even after an upgrade has replaced its file.
pub fn own_binary() -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("neap");
    command
}

pub fn all() -> impl Iterator<Item = u32> {
    numbers_in("/proc".to_owned())
}

pub fn threads(pid: u32) -> impl Iterator<Item = u32> {
    numbers_in(format!("/proc/{pid}/task"))
}

fn numbers_in(folder: String) -> impl Iterator<Item = u32> {
    fs::read_dir(folder).into_iter().flatten().flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

pub fn parent(pid: u32) -> Option<u32> {
    stat_field(pid, 1)
}

fn group(pid: u32) -> Option<u32> {
    stat_field(pid, 2)
}

fn stat_field(pid: u32, index: usize) -> Option<u32> {
    stat(pid)?.split_whitespace().nth(index)?.parse().ok()
}

/// The fields of `/proc/PID/stat` after the process's name, which may contain spaces and brackets.
fn stat(pid: u32) -> Option<String> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    String::from_utf8(stat.rsplit(|&byte| byte == b')').next()?.to_vec()).ok()
}

/// Each task, with one of its processes and the sum over the shim's descendants. A process's time includes its reaped children's.
pub fn use_by_task(store: &Store) -> Vec<(TaskId, u32, HostUse)> {
    let [ticks, page] =
        [SysconfVar::CLK_TCK, SysconfVar::PAGE_SIZE].map(|name| sysconf(name).ok().flatten().unwrap_or(1) as u64);
    let mut children: BTreeMap<u32, Vec<(u32, HostUse)>> = BTreeMap::new();
    for (pid, stat) in all().filter_map(|pid| Some((pid, stat(pid)?))) {
        let fields: Vec<u64> = stat.split_whitespace().map(|field| field.parse().unwrap_or(0)).collect();
        let (Some(times), Some(resident)) = (fields.get(11..15), fields.get(21)) else { continue };
        let used = HostUse { core_ms: times.iter().sum::<u64>() * 1000 / ticks, memory: resident * page };
        children.entry(fields[1] as u32).or_default().push((pid, used));
    }
    let shims = Vec::from_iter(children.keys().filter_map(|&pid| Some((shim_for(pid, store)?, pid))));
    let add_up = |(task, shim): (TaskId, u32)| {
        let (mut sum, mut to_visit) = (HostUse::default(), vec![shim]);
        let member = children.get(&shim).and_then(|own| own.first()).map_or(shim, |&(pid, _)| pid);
        while let Some(parent) = to_visit.pop() {
            for (pid, used) in children.remove(&parent).unwrap_or_default() {
                sum = HostUse { core_ms: sum.core_ms + used.core_ms, memory: sum.memory + used.memory };
                to_visit.push(pid);
            }
        }
        (task, member, sum)
    };
    // A child that has forked and not yet executed looks like its shim, and has been counted with it.
    shims.into_iter().map(add_up).filter(|(.., sum)| *sum != HostUse::default()).collect()
}

/// Whether the process has a handler for the signal.
pub fn catches(pid: u32, signal: Signal) -> bool {
    let caught = status_field(pid, "SigCgt:").and_then(|set| u64::from_str_radix(&set, 16).ok());
    caught.is_some_and(|set| set >> (signal as i32 - 1) & 1 == 1)
}

/// Whether the process runs neap, in this version or in one that has replaced it.
pub fn is_neap(pid: u32) -> bool {
    let name = |process: &str| {
        let path = fs::read_link(format!("/proc/{process}/exe")).ok()?;
        Some(path.file_name()?.to_string_lossy().trim_end_matches(" (deleted)").to_owned())
    };
    name(&pid.to_string()).is_some_and(|its| Some(its) == name("self"))
}

/// The real user id, which a set-user-id program does not change.
fn uid(pid: u32) -> Option<u32> {
    status_field(pid, "Uid:")?.parse().ok()
}

fn status_field(pid: u32, key: &str) -> Option<String> {
    // The kernel escapes newlines in the process's name, so the name cannot forge a line.
    let status = String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/status")).ok()?).into_owned();
    status.lines().find_map(|line| line.strip_prefix(key))?.split_whitespace().next().map(str::to_owned)
}

/// Whether the process belongs to a system account, or to the agent's.
pub fn is_trusted(pid: u32) -> bool {
    uid(pid).is_some_and(|uid| uid < FIRST_HUMAN_UID || uid == getuid().as_raw())
}

fn words(pid: u32, file: &str) -> Vec<Vec<u8>> {
    let bytes = fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default();
    bytes.split(|&byte| byte == 0).map(<[u8]>::to_vec).collect()
}

pub fn descendants(roots: &[u32]) -> BTreeSet<u32> {
    let mut children: BTreeMap<u32, Vec<u32>> = BTreeMap::new();
    for (pid, parent) in all().filter_map(|pid| Some((pid, parent(pid)?))) {
        children.entry(parent).or_default().push(pid);
    }
    let (mut found, mut to_visit) = (BTreeSet::new(), roots.to_vec());
    while let Some(pid) = to_visit.pop() {
        to_visit.extend(children.remove(&pid).into_iter().flatten().filter(|&child| found.insert(child)));
    }
    found
}

pub fn own_descendants() -> BTreeSet<u32> {
    descendants(&[std::process::id()])
}

/// Whether the process descends from this one.
pub fn is_descendant(pid: u32) -> bool {
    ancestors(pid).any(|ancestor| ancestor == std::process::id())
}

fn ancestors(pid: u32) -> impl Iterator<Item = u32> {
    std::iter::successors(parent(pid), |&pid| parent(pid)).take(4096)
}

/// The user's processes that were started with `NAME=VALUE`, and their descendants.
pub fn marked_with(variable: &str, user: u32) -> BTreeSet<u32> {
    let is_marked = |&pid: &u32| words(pid, "environ").iter().any(|each| each == variable.as_bytes());
    let marked: Vec<u32> = all().filter(|&pid| uid(pid) == Some(user)).filter(is_marked).collect();
    descendants(&marked).into_iter().chain(marked).collect()
}

/// Signals the processes' whole groups, once each, so that the kernel includes children forked meanwhile. A task has
/// its own session, so its groups contain nobody else but its shim.
pub fn signal(pids: &BTreeSet<u32>, signal: Signal) {
    let own_group = group(std::process::id());
    let target = |&pid: &u32| match group(pid)? {
        group if group > 1 && Some(group) != own_group => Some(-(group as i32)),
        _ => Some(pid as i32),
    };
    for target in pids.iter().filter_map(target).collect::<BTreeSet<_>>() {
        // It may have exited since it was found.
        let _ = kill(Pid::from_raw(target), signal);
    }
}

/// The task whose shim, with this state folder, is an ancestor of the process.
pub fn task_of(pid: u32, store: &Store) -> Option<TaskId> {
    ancestors(pid).find_map(|ancestor| shim_for(ancestor, store))
}

pub fn of_task(task: TaskId, store: &Store) -> BTreeSet<u32> {
    descendants(&all().filter(|&pid| shim_for(pid, store) == Some(task)).collect::<Vec<_>>())
}

/// The task of which this process is the shim. Anyone can copy a shim's arguments, but cannot open the task's FIFO.
/// The process in the task's named unit matches too, which does no harm: it has no children.
fn shim_for(pid: u32, store: &Store) -> Option<TaskId> {
    uid(pid).filter(|&uid| uid == getuid().as_raw())?;
    let is_shim = |words: &[Vec<u8>]| matches!(words, [_, verb, folder, ..] if verb == b"shim" && folder == store.root().as_os_str().as_bytes());
    is_shim(&words(pid, "cmdline")).then_some(())?;
    let identity = |path: &Path| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
    fs::read_dir(format!("/proc/{pid}/fd")).ok()?.flatten().map(|file| file.path()).find_map(|file| {
        let task = TaskId(fs::read_link(&file).ok()?.file_stem()?.to_str()?.parse().ok()?);
        (identity(&file)? == identity(&store.control(task))?).then_some(task)
    })
}

/// The file name that the process was started under.
pub fn program(pid: u32) -> Option<String> {
    let path = String::from_utf8_lossy(words(pid, "cmdline").first()?).into_owned();
    // Some programs rewrite their arguments into one string.
    let name = path.split(" -").next()?.rsplit('/').next()?;
    (!name.is_empty()).then(|| name.chars().take(64).collect())
}

/// Whether the agent runs in a container. NVML then gives the host's process ids, which mean nothing in this `/proc`.
pub fn has_own_pid_namespace() -> bool {
    const FIRST_NAMESPACE: &str = "pid:[4026531836]";
    fs::read_link("/proc/self/ns/pid").is_ok_and(|link| link != Path::new(FIRST_NAMESPACE))
}
