//! Watches one task until it ends, and cleans up if its shim dies first.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::fs;
use std::sync::Arc;
use std::time::Duration;

use neap_protocol::wire::Health;
use neap_spec::exit::{Exit, ExitCause};
use neap_spec::hardware::Fault;
use neap_spec::ids::TaskId;
use nix::sys::signal::Signal;
use tokio::sync::mpsc::UnboundedSender;
use tokio::time::{Instant, sleep};

use crate::health::HealthCheck;
use crate::launcher::{Launching, TaskHandle};
use crate::processes;
use crate::shim::OUTLIVED_SIGKILL;
use crate::shim::control::Control;
use crate::store::{Store, boot_id};

pub const RESTARTED: &str = "the node restarted";

/// An event in a task's life, sent from its watcher to the agent's loop.
pub enum TaskEvent {
    Running,
    Health(Health),
    /// The shim has found this digest for its image, and waits to be told which to use.
    DigestFound(String),
    /// The replica has failed its health checks for this reason, and is to be restarted.
    Unhealthy(String),
    /// The task has survived SIGKILL. Its job counts it as ended, but it still holds its GPUs.
    Stuck(Exit),
    /// The prolog or epilog has failed. This precedes `Ended`, so that the node is drained before it is reused.
    Alarm(Fault),
    Ended(Exit),
}

pub struct Watcher {
    pub store: Store,
    pub events: UnboundedSender<(TaskId, TaskEvent)>,
    pub task: TaskId,
    pub journal: String,
    pub boot: String,
    pub handle: Arc<dyn TaskHandle>,
    pub stuck_after: Duration,
    pub finds_digest: bool,
}

impl Watcher {
    pub async fn run(
        self,
        control: Option<Arc<Control>>,
        launching: Option<Launching>,
        health_check: Option<HealthCheck>,
    ) {
        tokio::select! {
            exit = self.wait_for_exit(control, launching) => self.notify(TaskEvent::Ended(exit)),
            never = self.watch_for_stuck() => match never {},
            never = self.watch_for_digest() => match never {},
            never = self.watch_health(health_check) => match never {},
        }
    }

    async fn watch_health(&self, health_check: Option<HealthCheck>) -> Infallible {
        if let Some(health_check) = health_check {
            self.notify(TaskEvent::Unhealthy(health_check.run(|health| self.notify(TaskEvent::Health(health))).await));
        }
        std::future::pending().await
    }

    async fn watch_for_digest(&self) -> Infallible {
        let began = Instant::now();
        while self.finds_digest && self.store.read_pinned_digest(self.task).is_none() {
            if let Some(digest) = self.store.read_found_digest(self.task) {
                self.notify(TaskEvent::DigestFound(digest));
                break;
            }
            // A folder answers within milliseconds, and a registry may take seconds.
            sleep((began.elapsed() / 50).clamp(Duration::from_millis(1), Duration::from_millis(100))).await;
        }
        std::future::pending().await
    }

    fn notify(&self, event: TaskEvent) {
        // Nobody listens once the agent is exiting.
        let _ = self.events.send((self.task, event));
    }

    async fn wait_for_exit(&self, control: Option<Arc<Control>>, launching: Option<Launching>) -> Exit {
        let if_never_started = match launching {
            Some(launching) => {
                let problem = launching.await.err().unwrap_or_else(|| "its shim died before starting it".to_owned());
                Exit::without_code(ExitCause::NodeFault, problem)
            }
            // The last agent may have exited while the task waited for a shim, which is no fault of the node.
            None => Exit::without_code(ExitCause::Returned, "not started, because the agent was restarted"),
        };
        if let Some(control) = control {
            control.closed().await;
        }
        match self.store.read_exit(self.task) {
            Ok((exit, alarm)) => {
                alarm.into_iter().for_each(|fault| self.notify(TaskEvent::Alarm(fault)));
                exit
            }
            Err(_) => self.clean_up_after_shim(if_never_started).await,
        }
    }

    async fn survivors(&self) -> BTreeSet<u32> {
        let handle = self.handle.clone();
        tokio::task::spawn_blocking(move || handle.processes()).await.unwrap_or_default()
    }

    async fn watch_for_stuck(&self) -> Infallible {
        loop {
            sleep(Duration::from_secs(1)).await;
            if let Ok(exit) = self.store.read_stuck(self.task) {
                self.notify(TaskEvent::Stuck(exit));
                return std::future::pending().await;
            }
        }
    }

    /// Kills what a shim has left behind without an exit record, since those processes may still hold the GPUs.
    async fn clean_up_after_shim(&self, if_never_started: Exit) -> Exit {
        // A shim of release 3afa9a4 may still be on its way. It opens the FIFO itself, and without it starts nothing.
        let _ = fs::remove_file(self.store.control(self.task));
        let (mut stuck_at, mut pause) = (Some(Instant::now() + self.stuck_after), Duration::from_millis(50));
        loop {
            let survivors = self.survivors().await;
            if survivors.is_empty() {
                break;
            }
            processes::signal(&survivors, Signal::SIGKILL);
            if stuck_at.is_some_and(|at| Instant::now() >= at)
                && self.store.write_stuck(self.task, Exit::without_code(ExitCause::Lost, OUTLIVED_SIGKILL)).is_ok()
            {
                (stuck_at, pause) = (None, Duration::from_secs(2));
            }
            sleep(pause).await;
        }
        let exit = if self.boot != boot_id() {
            Exit::without_code(ExitCause::Lost, RESTARTED)
        } else if self.store.output(&self.journal, self.task).exists() {
            Exit::without_code(ExitCause::Lost, "its shim was killed, so its processes were too")
        } else {
            if_never_started
        };
        store_exit(&self.store, &self.journal, self.task, &exit);
        exit
    }
}

pub fn store_exit(store: &Store, journal: &str, task: TaskId, exit: &Exit) {
    if let Err(error) = store.write_exit(journal, task, exit.clone(), None).and_then(|()| store.sync_exit(task)) {
        tracing::error!("cannot record the end of task {task} in {}: {error}", store.root().display());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct NoProcesses;

    impl TaskHandle for NoProcesses {
        fn processes(&self) -> BTreeSet<u32> {
            BTreeSet::new()
        }

        fn set_cpus(&self, _: &[usize]) {}
    }

    async fn cause_without_a_shim(launching: Option<Launching>) -> ExitCause {
        let folder = tempfile::tempdir().unwrap();
        let watcher = Watcher {
            store: Store::create(folder.path()).unwrap(),
            events: tokio::sync::mpsc::unbounded_channel().0,
            task: TaskId(1),
            journal: "j".to_owned(),
            boot: boot_id().to_owned(),
            handle: Arc::new(NoProcesses),
            stuck_after: Duration::ZERO,
            finds_digest: false,
        };
        watcher.wait_for_exit(None, launching).await.cause
    }

    #[tokio::test]
    async fn a_task_that_no_shim_began_is_the_nodes_fault_unless_it_was_adopted() {
        let launched: Launching = Box::pin(std::future::ready(Ok(())));
        assert_eq!(cause_without_a_shim(Some(launched)).await, ExitCause::NodeFault);
        assert_eq!(cause_without_a_shim(None).await, ExitCause::Returned);
    }
}
