//! Blocks other users from a task's TCP ports, with an nftables table for each task.
//!
//! The table has the `owner` flag, and the shim holds the netlink socket that created it. So the table lasts exactly as
//! long as the shim, whatever happens to the agent, and not even `nft flush ruleset` removes it.

use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, bail, ensure};
use neap_spec::environment::SYSTEM_PATH;
use nix::libc::NETLINK_NETFILTER;
use rustix::net::{AddressFamily, sockopt};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use super::cgroup::task_cgroup_name;

const START_TIMEOUT: Duration = Duration::from_secs(30);

/// Who may connect to the listeners in this process's cgroup. On this host, only `uid` and root may.
pub struct Rules {
    pub uid: u32,
    /// A port that is closed to other hosts too.
    pub closed_port: Option<u16>,
    /// A port that is open to other hosts, for the job's other ranks.
    pub peers_port: Option<u16>,
    /// A port that is open to everyone.
    pub open_port: Option<u16>,
    /// Whether other hosts may connect to the remaining ports.
    pub admits_other_hosts: bool,
}

/// The netlink socket that owns the rules. Closing it removes them, which takes the kernel some milliseconds.
pub type Firewall = OwnedFd;

impl Rules {
    pub fn install(&self) -> Result<Firewall> {
        let table = self.table(&Cgroup::own()?);
        let mut command = Command::new("nft");
        command.args(["--file", "-"]).env_clear().env("PATH", SYSTEM_PATH);
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped());
        let mut nft = command.spawn().context("cannot run nft; install nftables")?;
        let socket = copy_socket(&mut nft);
        if let (Ok(_), Some(mut input)) = (&socket, nft.stdin.take()) {
            // If nft has exited, its error is reported below.
            let _ = input.write_all(table.as_bytes());
        }
        let ended = nft.wait_with_output()?;
        let complaint = String::from_utf8_lossy(&ended.stderr);
        ensure!(
            ended.status.success(),
            "nft failed ({}); it takes nftables 1.0 and Linux 5.13",
            complaint.lines().next().unwrap_or_default()
        );
        socket
    }

    /// The nftables table. An incoming packet has no user id, so the first packet of each local connection is labelled
    /// on its way out. The label goes in the packet's priority, which loopback ignores; a mark would clash with VPNs
    /// and Kubernetes.
    ///
    /// Known ports are also matched by number, since a connection that reuses one in TIME_WAIT matches no cgroup.
    fn table(&self, Cgroup { level, path, unit }: &Cgroup) -> String {
        let (root, user, uid) = (label(0), label(self.uid), self.uid);
        let rule = |port: Option<u16>, start: &str, verdict: &str| {
            port.map(|port| format!("{start} tcp dport {port} {verdict}")).unwrap_or_default()
        };
        let (reject, local) = ("reject with tcp reset", "iif lo");
        let open = rule(self.open_port, "", "accept");
        let (closed, peers) = (rule(self.closed_port, "", reject), rule(self.peers_port, local, reject));
        // Otherwise another user who bound the replica's port while it was free would receive its requests.
        let squatted = format!("socket cgroupv2 level {level} != \"{path}\" {reject}");
        let squatted = rule(self.closed_port.filter(|_| self.open_port.is_some()), "", &squatted);
        let origin = if self.admits_other_hosts { local } else { "" };
        format!(
            "table inet {unit} {{
                flags owner
                chain label {{
                    type filter hook postrouting priority 500
                    oif != lo accept
                    tcp flags & (syn | ack) == syn meta skuid 0 meta priority set {root}
                    tcp flags & (syn | ack) == syn meta skuid {uid} meta priority set {user}
                }}
                chain admit {{
                    type filter hook input priority 0
                    meta l4proto != tcp accept
                    tcp flags & (syn | ack) != syn accept
                    {squatted}
                    iif lo meta priority {{ {root}, {user} }} accept
                    {open}
                    {closed}
                    {peers}
                    {origin} socket cgroupv2 level {level} \"{path}\" {reject}
                }}
            }}\n"
        )
    }
}

/// A user's label. It is far above the priorities, 0 to 6, that users can set on a socket.
fn label(uid: u32) -> String {
    let priority = uid ^ 0xc000_0000;
    format!("{:x}:{:x}", priority >> 16, priority & 0xffff)
}

/// Duplicates the netlink socket of `nft`, which opens it before reading its input.
fn copy_socket(nft: &mut Child) -> Result<OwnedFd> {
    let (process, began) = (pidfd_open(Pid::from_child(nft), PidfdFlags::empty())?, Instant::now());
    let is_netfilter = |socket: &OwnedFd| {
        let protocol = sockopt::socket_protocol(socket).ok().flatten().map(|protocol| protocol.as_raw().get());
        sockopt::socket_domain(socket) == Ok(AddressFamily::NETLINK) && protocol == Some(NETLINK_NETFILTER as u32)
    };
    while nft.try_wait()?.is_none() && began.elapsed() < START_TIMEOUT {
        for descriptor in 3..16 {
            match pidfd_getfd(&process, descriptor, PidfdGetfdFlags::empty()) {
                Ok(socket) if is_netfilter(&socket) => return Ok(socket),
                Ok(_) | Err(rustix::io::Errno::BADF | rustix::io::Errno::SRCH) => {}
                Err(error) => return Err(io::Error::from(error)).context("cannot take over nft's socket"),
            }
        }
        thread::sleep(Duration::from_micros(500));
    }
    let _ = nft.kill();
    bail!("nft opened no socket")
}

struct Cgroup {
    level: usize,
    /// The path below `/sys/fs/cgroup`, as `nft` expects it.
    path: String,
    /// The last part of the path, without `.service`.
    unit: String,
}

impl Cgroup {
    fn own() -> Result<Self> {
        let membership = fs::read_to_string("/proc/self/cgroup")?;
        let path = membership.lines().find_map(|line| line.strip_prefix("0::/"));
        let path = path.context("this host has no cgroup v2; boot with systemd.unified_cgroup_hierarchy=1")?;
        let unit = task_cgroup_name(path).context("it is in no unit")?;
        let is_hybrid = Path::new("/sys/fs/cgroup/unified/cgroup.procs").exists();
        let top = if is_hybrid { "unified/" } else { "" };
        Ok(Self { level: path.split('/').count(), path: format!("{top}{path}"), unit: unit.to_owned() })
    }
}
