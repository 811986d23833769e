//! The signals that ask a foreground command to stop.

use std::io;

use futures_util::future::select_all;
use nix::sys::signal::Signal;
use tokio::signal::unix::{self, SignalKind};

pub struct StopSignals(Vec<(Signal, unix::Signal)>);

impl StopSignals {
    pub fn listen() -> io::Result<Self> {
        Self::listen_with(&[])
    }

    /// Listens for the `others` too.
    pub fn listen_with(others: &[Signal]) -> io::Result<Self> {
        let hangup = Some(Signal::SIGHUP).filter(|_| !is_under_nohup());
        let listen = |signal: Signal| Ok((signal, unix::signal(SignalKind::from_raw(signal as i32))?));
        let all = [Signal::SIGINT, Signal::SIGTERM].into_iter().chain(hangup).chain(others.iter().copied());
        all.map(listen).collect::<io::Result<_>>().map(Self)
    }

    pub async fn next(&mut self) -> Signal {
        let (_, index, _) = select_all(self.0.iter_mut().map(|(_, stream)| Box::pin(stream.recv()))).await;
        self.0[index].0
    }
}

/// Whether SIGHUP is ignored. It is signal 1, and so the lowest bit of the mask.
fn is_under_nohup() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    ignored.is_some_and(|set| set & 1 == 1)
}
