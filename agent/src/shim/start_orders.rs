//! The orders that reach a shim before its task's command has started.

use std::time::{Duration, Instant};

use neap_spec::exit::{Exit, ExitCause};

use super::control::{Order, StopOrder};
use super::lease::{Lease, uptime};
use super::task::ShimTask;

pub struct StartOrders {
    pub lease: Option<Lease>,
    pub time_limit: Option<Duration>,
    /// The time limit counts from here, so it covers the pull of an image.
    pub began: Instant,
}

impl StartOrders {
    pub fn new(task: ShimTask) -> Self {
        Self { lease: task.record.lease, time_limit: task.record.assignment.time_limit, began: Instant::now() }
    }

    /// Takes the orders that are waiting. The error is the exit of a task that is not to start after all.
    pub fn take(&mut self, task: ShimTask) -> Result<(), Exit> {
        let mut is_returned = task.signals.take();
        while let Some(order) = Order::read(task.control) {
            match order {
                Order::Stop(StopOrder { is_return: true, .. }) => is_returned = true,
                Order::Stop(_) => return Err(Exit::without_code(ExitCause::Stopped, "stopped before it started")),
                Order::Renew(heard) => self.lease.iter_mut().for_each(|lease| lease.renew(heard)),
                Order::Limit(limit) => self.time_limit = Some(limit),
                Order::Reason(_) | Order::ImagePinned => {}
            }
        }
        if is_returned {
            return Err(Exit::without_code(ExitCause::Returned, "not started, because the node was shutting down"));
        }
        if self.lease.is_some_and(|lease| uptime() >= lease.stop_at()) {
            return Err(Exit::without_code(ExitCause::Returned, "not started, because its lease had run out"));
        }
        Ok(())
    }
}
