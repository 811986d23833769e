//! What a service tells systemd. Outside systemd, none of this does anything.

use std::convert::Infallible;
use std::time::Duration;

use sd_notify::NotifyState;
use tokio::time::sleep;

/// A service that waits for NATS is healthy, and must not hold up the boot, or the other servers' installation.
const READY_ANYWAY_AFTER: Duration = Duration::from_secs(15);

pub fn ready() {
    tell(&[NotifyState::Ready, NotifyState::Status("running")]);
}

/// The watchdog is fed from the service's own task, so it starves when that is blocked.
pub async fn supervised<T>(service: impl Future<Output = T>) -> T {
    tell(&[NotifyState::Status("waiting for NATS")]);
    let is_late = async {
        sleep(READY_ANYWAY_AFTER).await;
        tell(&[NotifyState::Ready]);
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
        tell(&[NotifyState::Watchdog]);
        sleep(Duration::from_micros(microseconds) / 4).await;
    }
    std::future::pending().await
}

fn tell(states: &[NotifyState]) {
    if let Err(error) = sd_notify::notify(false, states) {
        tracing::warn!("cannot notify systemd: {error}");
    }
}
