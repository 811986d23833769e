//! The shims that wait for a task. Giving a task to one is many times quicker than starting a shim.

use std::collections::BTreeSet;
use std::fs::File;
use std::future::ready;
use std::sync::{Arc, Mutex, MutexGuard};

use futures_util::future::BoxFuture;
use neap_protocol::wire::Role;
use neap_spec::ids::TaskId;
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;

use super::{Launching, OnStart};
use crate::shim::agent_socket::{self, ShimMessage};
use crate::store::TaskRecord;

const MAX_IDLE: usize = 16;

/// Starts a shim, and returns the socket to it. The shim exits once that is closed and it has no task.
type StartShim = dyn Fn() -> BoxFuture<'static, Result<UnixStream, String>> + Send + Sync;

#[derive(Clone)]
pub struct Pool {
    start_shim: Arc<StartShim>,
    /// How many shims to start ahead of need.
    spares: usize,
    shims: Arc<Mutex<Shims>>,
}

#[derive(Default)]
struct Shims {
    /// Each idle shim, and its last task.
    idle: Vec<(UnixStream, Option<TaskId>)>,
    starting: usize,
    /// The tasks whose exits the journal lacks. Their shims may have to sync those, and so get no other task.
    unforgotten: BTreeSet<TaskId>,
}

impl Pool {
    pub fn new(spares: usize, start_shim: Arc<StartShim>) -> Self {
        let pool = Self { start_shim, spares, shims: Arc::default() };
        pool.replenish();
        pool
    }

    fn shims(&self) -> MutexGuard<'_, Shims> {
        self.shims.lock().expect("a panic ends the process")
    }

    pub fn launch(&self, record: &TaskRecord, fifo: File, on_start: OnStart) -> Launching {
        let task = record.assignment.task;
        self.shims().unforgotten.insert(task);
        // The firewall takes any socket from the shim's cgroup for the replica's, even one that an earlier task passed on.
        let needs_unused = record.sandbox.tunnel.is_some() && matches!(record.assignment.role, Role::Replica { .. });
        // An idle shim may have been killed.
        let mut idle = std::iter::from_fn(|| self.take(needs_unused));
        if let Some(shim) = idle.find(|shim| agent_socket::send_task(shim, task, &fifo).is_ok()) {
            tokio::spawn(self.clone().follow(shim, task, on_start));
            return Box::pin(ready(Ok(())));
        }
        let (pool, starting) = (self.clone(), (self.start_shim)());
        Box::pin(async move {
            let shim = starting.await?;
            agent_socket::send_task(&shim, task, &fifo).map_err(|error| format!("its shim has gone: {error}"))?;
            tokio::spawn(pool.follow(shim, task, on_start));
            Ok(())
        })
    }

    pub fn forget(&self, task: TaskId) {
        self.shims().unforgotten.remove(&task);
    }

    fn take(&self, needs_unused: bool) -> Option<UnixStream> {
        let Shims { idle, unforgotten, .. } = &mut *self.shims();
        let suits = |last: Option<TaskId>| last.is_none_or(|last| !needs_unused && !unforgotten.contains(&last));
        let at = idle.iter().rposition(|&(_, last)| suits(last))?;
        Some(idle.remove(at).0)
    }

    async fn follow(self, mut shim: UnixStream, task: TaskId, on_start: OnStart) {
        while let Some(message) = shim.read_u8().await.ok().and_then(ShimMessage::from_byte) {
            match message {
                ShimMessage::Started => {
                    on_start();
                    // Only now, or starting another shim would delay this task.
                    self.replenish();
                }
                ShimMessage::Idle => return self.add(shim, Some(task)),
            }
        }
    }

    fn add(&self, shim: UnixStream, last_task: Option<TaskId>) {
        let idle = &mut self.shims().idle;
        idle.extend((idle.len() < MAX_IDLE).then_some((shim, last_task)));
    }

    fn replenish(&self) {
        let mut shims = self.shims();
        while shims.idle.len() + shims.starting < self.spares {
            shims.starting += 1;
            let (pool, starting) = (self.clone(), (self.start_shim)());
            tokio::spawn(async move {
                // A failure recurs when a task needs a shim, and is reported then.
                starting.await.into_iter().for_each(|shim| pool.add(shim, None));
                pool.shims().starting -= 1;
            });
        }
    }
}
