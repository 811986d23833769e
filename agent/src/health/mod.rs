//! Health checks for a replica: whether it is ready, and when to give up on it.

use std::collections::BTreeSet;
use std::io;
use std::time::Duration;

use neap_protocol::wire::Health;
use neap_service::host::host_and_port;
use neap_service::listeners;
use neap_spec::ids::TaskId;
use neap_spec::serving::Probe;
use neap_spec::units::format_duration;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout};

use crate::processes;
use crate::store::Store;

/// Checks start at this interval and slow down, so that a replica that starts quickly is not kept waiting.
const MIN_INTERVAL: Duration = Duration::from_millis(20);
const INTERVAL: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(5);
/// A busy server can be slow over a check, so a ready replica stays ready until this many in a row are.
const MAX_SLOW_CHECKS: u32 = 3;
const MAX_RESPONSE_SIZE: u64 = 64 << 10;

pub struct HealthCheck {
    pub task: TaskId,
    pub store: Store,
    /// The node's address, as gateways use it.
    pub address: String,
    pub port: u16,
    pub probe: Probe,
}

enum Failure {
    NotListening,
    Slow,
    Other(String),
}

impl HealthCheck {
    /// Checks the replica, and calls `notify` on each change. Returns only if it must be restarted, with the reason.
    pub async fn run(self, notify: impl Fn(Health)) -> String {
        let (began, mut ready_at) = (Instant::now(), None);
        let (mut own_sockets, mut reported) = (BTreeSet::new(), None::<Health>);
        let mut slow_checks = 0;
        loop {
            let is_ready = reported.as_ref().is_some_and(|reported| reported.ready);
            let found = self.check(&mut own_sockets, is_ready).await;
            slow_checks = if matches!(found, Err(Failure::Slow)) { slow_checks + 1 } else { 0 };
            if is_ready && (1..MAX_SLOW_CHECKS).contains(&slow_checks) {
                continue;
            }
            let is_still_starting = ready_at.is_none() && matches!(found, Err(Failure::NotListening));
            let problem = found.err().map(|failure| match failure {
                Failure::NotListening => format!("it does not listen on $PORT ({})", self.port),
                Failure::Slow => format!("it did not answer within {}", format_duration(TIMEOUT)),
                Failure::Other(problem) => problem,
            });
            ready_at = if problem.is_none() { Some(Instant::now()) } else { ready_at };
            // The shim opens the tunnel before the replica starts.
            let find_tunnel =
                || reported.as_ref().and_then(|reported| reported.tunnel).or_else(|| self.store.read_tunnel(self.task));
            let tunnel = problem.is_none().then(find_tunnel).flatten();
            let health =
                Health { ready: problem.is_none(), problem: problem.clone().filter(|_| !is_still_starting), tunnel };
            if reported.as_ref() != Some(&health) {
                notify(reported.insert(health).clone());
            }
            let (since, limit, flag) = match ready_at {
                None => (began, self.probe.startup_limit, "--startup-limit"),
                Some(at) => (at, self.probe.unready_limit, "--unready-limit"),
            };
            if let Some(problem) = problem.filter(|_| self.probe.path.is_some() && since.elapsed() >= limit) {
                return format!("stopped after {} without being ready ({flag}): {problem}", format_duration(limit));
            }
            let interval = if ready_at.is_some() { INTERVAL } else { began.elapsed() / 8 };
            sleep(interval.clamp(MIN_INTERVAL, INTERVAL)).await;
        }
    }

    async fn check(&self, own_sockets: &mut BTreeSet<u64>, is_ready: bool) -> Result<(), Failure> {
        let sockets = listeners::on_port(self.port);
        if sockets.is_empty() {
            return Err(Failure::NotListening);
        }
        if !sockets.is_subset(own_sockets) {
            let (task, store) = (self.task, self.store.clone());
            let search = move || listeners::sockets_of(&processes::of_task(task, &store));
            *own_sockets = &tokio::task::spawn_blocking(search).await.unwrap_or_default() & &sockets;
            if *own_sockets != sockets {
                return Err(Failure::Other(format!("a program outside the job listens on its port, {}", self.port)));
            }
        } else if is_ready && self.probe.path.is_none() {
            // Some servers log each connection that sends nothing as an error.
            return Ok(());
        }
        timeout(TIMEOUT, self.request()).await.map_err(|_| Failure::Slow)?.map_err(Failure::Other)
    }

    async fn request(&self) -> Result<(), String> {
        let Self { address, port, .. } = self;
        let mut stream = TcpStream::connect((address.as_str(), *port)).await.map_err(|error| match error.kind() {
            io::ErrorKind::ConnectionRefused => {
                format!("it listens on port {port}, but not at {address}; have it listen on 0.0.0.0")
            }
            _ => format!("cannot reach {address}:{port}: {error}"),
        })?;
        let Some(path) = &self.probe.path else { return Ok(()) };
        let host = host_and_port(address, *port);
        let request = format!("GET {path} HTTP/1.1\r\nHost: {host}\r\nUser-Agent: neap\r\nConnection: close\r\n\r\n");
        let mut start = [0; "HTTP/1.1 200".len()];
        let exchange = async { stream.write_all(request.as_bytes()).await.and(stream.read_exact(&mut start).await) };
        exchange.await.map_err(|_| format!("it closed the connection without answering GET {path}"))?;
        // Read the rest, since a server logs an error if the connection closes in mid-response.
        tokio::spawn(timeout(TIMEOUT, async move {
            tokio::io::copy(&mut stream.take(MAX_RESPONSE_SIZE), &mut tokio::io::sink()).await
        }));
        let status = str::from_utf8(&start).ok().and_then(|line| line.strip_prefix("HTTP/1.")?.get(2..)?.parse().ok());
        match status {
            Some(200u16) => Ok(()),
            Some(status) => Err(format!("GET {path} answered {status}")),
            None => Err(format!("its answer to GET {path} is not HTTP")),
        }
    }
}
