//! Notifications for systemd: readiness, the watchdog, and a socket to keep. Outside systemd they do nothing.

use std::convert::Infallible;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use sd_notify::NotifyState;
use tokio::time::sleep;

/// When to report readiness without NATS. Waiting for it must not hold up the boot, or the installation of other
/// servers.
const READY_ANYWAY_AFTER: Duration = Duration::from_secs(15);
const SOCKET_NAME: NotifyState = NotifyState::FdName("listener");

pub fn ready() {
    notify(&[NotifyState::Ready, NotifyState::Status("running")]);
}

/// Asks systemd to wait this much longer for the service to stop.
pub fn extend_timeout(by: Duration) {
    // `NotifyState::ExtendTimeoutUsec` holds at most 71 minutes.
    notify(&[NotifyState::Custom(&format!("EXTEND_TIMEOUT_USEC={}", by.as_micros()))]);
}

/// Has systemd keep a socket open through a restart or a crash, and pass it to the next process.
pub fn keep_socket(socket: BorrowedFd) {
    if let Err(error) = sd_notify::notify_with_fds(false, &[NotifyState::FdStore, SOCKET_NAME], &[socket]) {
        tracing::warn!("cannot give systemd the socket, so a restart will refuse connections: {error}");
    }
}

pub fn release_socket() {
    notify(&[NotifyState::FdStoreRemove, SOCKET_NAME]);
}

/// Runs a service under systemd's watchdog. The notifications share the service's task, so they stop if it blocks.
pub async fn supervised<T>(service: impl Future<Output = T>) -> T {
    notify(&[NotifyState::Status("waiting for NATS")]);
    let is_late = async {
        sleep(READY_ANYWAY_AFTER).await;
        notify(&[NotifyState::Ready]);
        std::future::pending::<Infallible>().await
    };
    tokio::select! {
        outcome = service => outcome,
        never = is_late => match never {},
        never = feed_watchdog() => match never {},
    }
}

async fn feed_watchdog() -> Infallible {
    let mut microseconds = 0;
    while sd_notify::watchdog_enabled(false, &mut microseconds) {
        notify(&[NotifyState::Watchdog]);
        sleep(Duration::from_micros(microseconds) / 4).await;
    }
    std::future::pending().await
}

fn notify(states: &[NotifyState]) {
    if let Err(error) = sd_notify::notify(false, states) {
        tracing::warn!("cannot notify systemd: {error}");
    }
}
