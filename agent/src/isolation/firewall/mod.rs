//! Blocks other users from a task's TCP ports, with an nftables table for each shim, whose sets describe its task.
//!
//! The table has the `owner` flag, and the shim holds the netlink socket that created it. So the table lasts exactly as
//! long as the shim, whatever happens to the agent, and not even `nft flush ruleset` removes it.

mod sets;

use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use neap_spec::environment::SYSTEM_PATH;
use nix::libc::{IPPROTO_TCP, NETLINK_NETFILTER};
use rustix::net::{AddressFamily, sockopt};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use self::sets::Element;
use super::cgroup::MOUNT;
use super::task_cgroup::Subtree;

const START_TIMEOUT: Duration = Duration::from_secs(30);

/// Who may connect to the listeners in the shim's unit. On this host, only `uid` and root may.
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

pub struct Firewall {
    /// The netlink socket that owns the table.
    socket: OwnedFd,
    table: String,
}

/// A task's rules, which last until this is dropped.
pub struct Guard<'a> {
    firewall: &'a Firewall,
    elements: Vec<Element>,
}

impl Firewall {
    pub fn install(cgroups: &Subtree) -> Result<Self> {
        let folder =
            cgroups.unified().context("this host has no cgroup v2; boot with systemd.unified_cgroup_hierarchy=1")?;
        let table = table(&cgroups.unit, folder.strip_prefix(MOUNT)?);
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
        Ok(Self { socket: socket?, table: cgroups.unit.clone() })
    }

    pub fn guard(&self, rules: &Rules) -> io::Result<Guard<'_>> {
        let of = |set, key: &[u8]| Element { set, key: key.to_vec(), value: None };
        let own_label = label(rules.uid).to_ne_bytes();
        let mut elements = vec![
            Element { value: Some(own_label.to_vec()), ..of("labels", &rules.uid.to_ne_bytes()) },
            of("admitted", &own_label),
        ];
        let ports = [
            ("open", rules.open_port),
            ("closed", rules.closed_port),
            ("for_peers", rules.peers_port),
            ("tunnelled", rules.closed_port.filter(|_| rules.open_port.is_some())),
        ];
        elements.extend(ports.into_iter().filter_map(|(set, port)| Some(of(set, &port?.to_be_bytes()))));
        elements.extend((!rules.admits_other_hosts).then(|| of("only_local", &[IPPROTO_TCP as u8])));
        sets::add(&self.socket, &self.table, &elements).map(|()| Guard { firewall: self, elements })
    }
}

impl Drop for Guard<'_> {
    fn drop(&mut self) {
        // Otherwise this user could reach the next task. The table goes with the shim.
        sets::remove(&self.firewall.socket, &self.firewall.table, &self.elements).expect("the table is this shim's");
    }
}

/// An incoming packet has no user id, so the first packet of each local connection is labelled on its way out. The label
/// goes in the packet's priority, which loopback ignores; a mark would clash with VPNs and Kubernetes.
///
/// Known ports are also matched by number, since a connection that reuses one in TIME_WAIT matches no cgroup. A tunnelled
/// port must be the task's, or another user who bound it while it was free would receive the replica's requests.
fn table(name: &str, cgroup: &Path) -> String {
    let level = cgroup.strip_prefix("unified").unwrap_or(cgroup).components().count();
    let (root, cgroup) = (format!("{:x}:{:x}", label(0) >> 16, label(0) & 0xffff), cgroup.display());
    let (listener, reject) = (format!("socket cgroupv2 level {level}"), "reject with tcp reset");
    format!(
        "table inet {name} {{
            flags owner
            map labels {{ typeof meta skuid : meta priority; }}
            set admitted {{ typeof meta priority; }}
            set open {{ type inet_service; }}
            set closed {{ type inet_service; }}
            set for_peers {{ type inet_service; }}
            set tunnelled {{ type inet_service; }}
            set only_local {{ type inet_proto; }}
            chain label {{
                type filter hook postrouting priority 500
                oif != lo accept
                tcp flags & (syn | ack) == syn meta skuid 0 meta priority set {root}
                tcp flags & (syn | ack) == syn meta priority set meta skuid map @labels
            }}
            chain admit {{
                type filter hook input priority 0
                meta l4proto != tcp accept
                tcp flags & (syn | ack) != syn accept
                tcp dport @tunnelled {listener} != \"{cgroup}\" {reject}
                iif lo meta priority {root} accept
                iif lo meta priority @admitted accept
                tcp dport @open accept
                tcp dport @closed {reject}
                iif lo tcp dport @for_peers {reject}
                iif lo {listener} \"{cgroup}\" {reject}
                meta l4proto @only_local {listener} \"{cgroup}\" meta l4proto tcp {reject}
            }}
        }}\n"
    )
}

/// A user's label. It is far above the priorities, 0 to 6, that users can set on a socket.
fn label(uid: u32) -> u32 {
    uid ^ 0xc000_0000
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
