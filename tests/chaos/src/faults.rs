//! Injects faults: it kills and freezes services, and partitions the network.

use std::fs::File;
use std::io::Write;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use fastrand::Rng;
use neap_spec::units::Time;
use nix::sys::signal::Signal;

use crate::cluster::{Cluster, HOSTS, NODE_LOST_AFTER, address, run};

const MAX_CONCURRENT_FAULTS: usize = 3;

#[derive(Clone, Copy, Debug)]
enum Fault {
    Kill,
    Freeze,
    /// Drops all packets to and from the host.
    CutOff,
    /// Drops only the packets to one NATS server.
    CutFrom(&'static str),
}

pub struct Outage {
    pub host: &'static str,
    pub length: Duration,
    pub at: Time,
    fault: Fault,
    ends_at: Instant,
}

impl Outage {
    pub fn is_kill(&self) -> bool {
        matches!(self.fault, Fault::Kill)
    }
}

impl Fault {
    fn begin(self, cluster: &Cluster, host: &'static str) -> Result<()> {
        match self {
            Self::Kill => cluster.signal(host, Signal::SIGKILL),
            Self::Freeze => cluster.signal(host, Signal::SIGSTOP),
            Self::CutOff => run(&format!("ip link set {host} nomaster")),
            Self::CutFrom(other) => run(&format!("ip -n {host} route add blackhole {}", address(other))),
        }
    }

    fn end(self, cluster: &Cluster, host: &'static str) -> Result<()> {
        match self {
            Self::Kill => cluster.start_service(host),
            Self::Freeze => cluster.signal(host, Signal::SIGCONT),
            Self::CutOff => run(&format!("ip link set {host} master switch")),
            Self::CutFrom(other) => run(&format!("ip -n {host} route delete blackhole {}", address(other))),
        }
    }
}

/// Injects random faults until `end`, and heals them all before it returns.
pub fn inject(cluster: &Cluster, mut random: Rng, end: Instant) -> Result<Vec<Outage>> {
    let mut log = File::create(cluster.folder.join("faults.log"))?;
    let (mut current, mut ended, mut next) = (Vec::<Outage>::new(), Vec::new(), Instant::now());
    let began = Instant::now();
    while Instant::now() < end || !current.is_empty() {
        let now = Instant::now();
        for outage in current.extract_if(.., |outage| now >= outage.ends_at.min(end)) {
            outage.fault.end(cluster, outage.host)?;
            ended.push(outage);
        }
        let host = HOSTS[random.usize(..HOSTS.len())];
        // Chance must not leave a short run with too few faults.
        let is_behind = 4 * (current.len() + ended.len()) < (now - began).as_secs() as usize;
        let is_due = now < end && (now >= next || is_behind);
        if is_due && current.len() < MAX_CONCURRENT_FAULTS && current.iter().all(|each| each.host != host) {
            let other = HOSTS[..3].iter().cycle().skip(random.usize(..3)).find(|other| **other != host).expect("three");
            let fault =
                [Fault::Kill, Fault::Kill, Fault::Freeze, Fault::CutOff, Fault::CutFrom(other)][random.usize(..5)];
            // Now and then a node is down for longer than `node_lost_after`.
            let is_long = HOSTS[5..10].contains(&host)
                && random.u8(..8) == 0
                && current.iter().all(|each| each.length < NODE_LOST_AFTER);
            let length =
                Duration::from_millis(random.u64(..9_000)) + if is_long { NODE_LOST_AFTER } else { Duration::ZERO };
            writeln!(log, "{} {host}: {fault:?} for {length:?}", Time::now().rfc3339())?;
            current.push(Outage { host, length, at: Time::now(), fault, ends_at: now + length });
            fault.begin(cluster, host)?;
            next = now + Duration::from_millis(random.u64(..6_000));
        }
        sleep(Duration::from_millis(20));
    }
    HOSTS.into_iter().try_for_each(|host| cluster.signal(host, Signal::SIGCONT))?;
    Ok(ended)
}

/// Prints the time from a fault of the leader until a change is answered, on a cluster with no other fault.
pub fn time_takeovers(cluster: &Cluster, trials: u64) -> Result<()> {
    for fault in [Fault::Kill, Fault::Freeze, Fault::CutOff] {
        let mut times = Vec::new();
        for _ in 0..trials {
            cluster.await_nodes()?;
            let leader = if cluster.is_leading("c1")? { "c1" } else { "c2" };
            let began = Instant::now();
            fault.begin(cluster, leader)?;
            ensure!(cluster.neap("undrain n1").status()?.success(), "nobody took over from {leader} after {fault:?}");
            times.push(format!("{:.1} s", began.elapsed().as_secs_f64()));
            fault.end(cluster, leader)?;
            // The old leader needs time to find that it is now a standby.
            sleep(Duration::from_secs(2));
        }
        println!("takeover after {fault:?}: {}", times.join(", "));
    }
    Ok(())
}
