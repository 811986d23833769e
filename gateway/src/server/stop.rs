//! Tells connections that the gateway is stopping.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Poll, Waker};

use tokio::sync::Notify;

#[derive(Default)]
pub struct Stop {
    has_begun: AtomicBool,
    begun: Notify,
}

impl Stop {
    pub fn begin(&self) {
        self.has_begun.store(true, Ordering::SeqCst);
        self.begun.notify_waiters();
    }

    pub fn has_begun(&self) -> bool {
        self.has_begun.load(Ordering::SeqCst)
    }

    /// Every connection polls this whenever it wakes, so it takes the lock of `begun` only for a new waker.
    pub async fn wait(&self) {
        let (mut begun, mut known) = (pin!(self.begun.notified()), Waker::noop().clone());
        poll_fn(|context| match self.has_begun() {
            true => Poll::Ready(()),
            false if known.will_wake(context.waker()) => Poll::Pending,
            false => {
                known.clone_from(context.waker());
                begun.as_mut().poll(context)
            }
        })
        .await;
    }
}
