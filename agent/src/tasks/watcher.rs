//! Follows one task to its end, and cleans up if its shim dies first.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::fs::{self, File};
use std::sync::Arc;
use std::time::Duration;

use neap_protocol::wire::Health;
use neap_spec::exit::{Exit, ExitCause};
use neap_spec::hardware::Fault;
use neap_spec::ids::TaskId;
use nix::sys::signal::Signal;
use tokio::process::Child;
use tokio::sync::mpsc::UnboundedSender;
use tokio::time::{Instant, sleep};

use super::environment;
use crate::health::Prober;
use crate::launcher::process::Shim;
use crate::launcher::systemd::Unit;
use crate::processes;
use crate::shim::OUTLIVED_SIGKILL;
use crate::shim::agent_socket::Word;
use crate::shim::control::Control;
use crate::store::{Store, boot_id};

pub const RESTARTED: &str = "the node restarted";

pub enum Change {
    Running,
    Health(Health),
    /// A replica is to be stopped for this reason, and so restarted.
    Unhealthy(String),
    /// It has outlived SIGKILL. It is over for its job, and still holds its GPUs.
    Stuck(Exit),
    /// Its prolog or epilog has failed. This comes before its end, so that the node is drained first.
    Alarm(Fault),
    /// Its shim can take another task. This too comes before its end.
    Free(Shim),
    Ended(Exit),
}

/// The agent's child, for a task that this run of it started.
pub enum Starter {
    Shim(Shim),
    /// With an end of the FIFO, which keeps orders until the shim has opened its own.
    SystemdRun(Child, File),
}

pub struct Watcher {
    pub store: Store,
    pub changes: UnboundedSender<(TaskId, Change)>,
    pub task: TaskId,
    pub journal: String,
    pub boot: String,
    pub unit: Option<Unit>,
}

impl Watcher {
    pub async fn run(
        self,
        control: Option<Arc<Control>>,
        starter: Option<Starter>,
        stuck_after: Duration,
        prober: Option<Prober>,
    ) {
        tokio::select! {
            exit = self.until_gone(control, starter, stuck_after) => self.tell(Change::Ended(exit)),
            never = self.tell_if_stuck() => match never {},
            never = self.tell_health(prober) => match never {},
        }
    }

    async fn tell_health(&self, prober: Option<Prober>) -> Infallible {
        if let Some(prober) = prober {
            self.tell(Change::Unhealthy(prober.run(|health| self.tell(Change::Health(health))).await));
        }
        std::future::pending().await
    }

    fn tell(&self, change: Change) {
        // Nobody listens once the agent is exiting.
        let _ = self.changes.send((self.task, change));
    }

    async fn until_gone(&self, control: Option<Arc<Control>>, starter: Option<Starter>, stuck_after: Duration) -> Exit {
        let mut complaint = None;
        match starter {
            Some(Starter::Shim(shim)) => self.follow_shim(shim).await,
            Some(Starter::SystemdRun(child, fifo)) => complaint = self.follow_systemd_run(child, fifo).await,
            None => {}
        }
        if let Some(control) = control {
            control.closed().await;
        }
        match self.store.read_exit(self.task) {
            Ok((exit, alarm)) => {
                alarm.into_iter().for_each(|fault| self.tell(Change::Alarm(fault)));
                exit
            }
            Err(_) => self.clean_up_after_shim(stuck_after, complaint).await,
        }
    }

    async fn follow_shim(&self, mut shim: Shim) {
        while let Some(word) = shim.next_word().await {
            match word {
                Word::Started => self.tell(Change::Running),
                Word::Free => return self.tell(Change::Free(shim)),
            }
        }
    }

    /// Returns its complaint, if it has one.
    async fn follow_systemd_run(&self, child: Child, fifo: File) -> Option<String> {
        let failure = child.wait_with_output().await.ok().filter(|ended| !ended.status.success());
        drop(fifo);
        // It may have lost touch with systemd, and the unit have started all the same.
        if failure.is_none() || matches!(Control::connect(&self.store.control(self.task)), Ok(Some(_))) {
            self.tell(Change::Running);
        }
        Some(String::from_utf8_lossy(&failure?.stderr).lines().next()?.chars().take(500).collect())
    }

    async fn survivors(&self) -> BTreeSet<u32> {
        let (cgroup, marker) = (self.unit.as_ref().map(Unit::cgroup), environment::marker(&self.journal, self.task));
        let user = self.store.read_uid(self.task).unwrap_or(nix::unistd::getuid().as_raw());
        let search = move || match cgroup {
            Some(cgroup) => processes::in_cgroup(&cgroup),
            None => processes::marked_with(&marker, user),
        };
        // Reading a process's environment can block.
        tokio::task::spawn_blocking(search).await.unwrap_or_default()
    }

    async fn tell_if_stuck(&self) -> Infallible {
        loop {
            sleep(Duration::from_secs(1)).await;
            if let Ok(exit) = self.store.read_stuck(self.task) {
                self.tell(Change::Stuck(exit));
                return std::future::pending().await;
            }
        }
    }

    /// The shim left no exit record, so the task's processes may still hold its GPUs.
    async fn clean_up_after_shim(&self, stuck_after: Duration, complaint: Option<String>) -> Exit {
        // A unit that is still on its way then starts nothing.
        let _ = fs::remove_file(self.store.control(self.task));
        let (mut stuck_at, mut pause) = (Some(Instant::now() + stuck_after), Duration::from_millis(50));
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
        } else if let Some(complaint) = complaint {
            Exit::without_code(ExitCause::NodeFault, format!("systemd did not start it: {complaint}"))
        } else {
            Exit::without_code(ExitCause::NodeFault, "its shim died before starting it")
        };
        record_exit(&self.store, &self.journal, self.task, &exit);
        exit
    }
}

pub fn record_exit(store: &Store, journal: &str, task: TaskId, exit: &Exit) {
    if let Err(error) = store.write_exit(journal, task, exit.clone(), None).and_then(|()| store.sync_exit(task)) {
        tracing::error!("cannot record the end of task {task} in {}: {error}", store.root().display());
    }
}
