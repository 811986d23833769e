//! The real [`Host`]: this machine's GPUs, disk and shims.

use std::collections::BTreeMap;
use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::time::Duration;

use neap_common::hardware::{Gpu, GpuCondition};
use neap_common::ids::{NodeName, TaskId};
use neap_common::job::{Exit, ExitCause, Program};
use neap_common::wire::{Assignment, Commands, Role, Uptime};

use crate::discovery::Discovery;
use crate::environment;
use crate::lease::{self, Lease};
use crate::node::{Condition, Host, Memory};
use crate::reconcile::KnownTask;
use crate::store::{self, Store, TaskRecord};
use crate::tasks::Tasks;

pub struct Machine {
    pub name: NodeName,
    pub output_cap: u64,
    pub stuck_after: Duration,
    pub store: Store,
    pub tasks: Tasks,
    pub discovery: Discovery,
}

impl Machine {
    fn usable_gpu(&self, uuid: &str) -> Option<Gpu> {
        let mut gpus = self.discovery.snapshot().0.gpus?.into_iter();
        gpus.find(|gpu| gpu.uuid == uuid && gpu.condition == GpuCondition::Usable)
    }
}

impl Host for Machine {
    fn uptime(&self) -> Uptime {
        lease::uptime()
    }

    fn condition(&self) -> Condition {
        let (mut hardware, activity, note) = self.discovery.snapshot();
        let stuck: Vec<TaskId> = self.tasks.stuck().collect();
        for gpu in hardware.gpus.iter_mut().flatten() {
            if self.tasks.holder(&gpu.uuid).is_some_and(|task| stuck.contains(&task)) {
                gpu.condition = GpuCondition::Stuck;
            }
        }
        let outlived = |task| format!("task {task} has outlived SIGKILL; if it never ends, reboot the node");
        Condition { hardware, activity, note: stuck.first().map(outlived).or(note), unfit: self.store.disk_problem() }
    }

    fn tasks(&self) -> &BTreeMap<TaskId, KnownTask> {
        self.tasks.known()
    }

    fn has_had(&self, journal: &str, task: TaskId) -> bool {
        self.store.output(journal, task).exists()
    }

    fn is_free(&self, gpu: &str) -> bool {
        self.usable_gpu(gpu).is_some() && self.tasks.holder(gpu).is_none()
    }

    fn start(&mut self, list: &Commands, assignment: &Assignment, program: &Program) {
        let indices: Option<Vec<u32>> = assignment.gpus.iter().map(|gpu| Some(self.usable_gpu(gpu)?.index)).collect();
        let refusal = match (indices, assignment.role.clone()) {
            (None, _) => "the driver has stopped answering".to_owned(),
            (_, Role::Replica { port, .. } | Role::Rank { rank: 0, master_port: port, .. }) if is_taken(port) => {
                format!("another program has port {port}")
            }
            (Some(indices), _) => {
                let lease = assignment.lease.zip(list.heard.as_ref());
                return self.tasks.start(TaskRecord {
                    format: store::FORMAT,
                    journal: list.journal.clone(),
                    version: list.version,
                    boot: store::boot_id(),
                    assignment: assignment.clone(),
                    program: environment::prepare(program, assignment, &self.name, &list.journal, &indices),
                    output_cap: self.output_cap,
                    lease: lease.map(|(length, heard)| Lease { heard: heard.at, length }),
                    stuck_after: Some(self.stuck_after),
                });
            }
        };
        let exit = Exit::without_code(ExitCause::Returned, format!("not started, because {refusal}"));
        self.answer(&list.journal, assignment.task, exit);
    }

    fn stop(&mut self, task: TaskId, grace: Option<Duration>) {
        self.tasks.stop(task, grace);
    }

    fn renew(&mut self, task: TaskId, heard: Uptime) {
        self.tasks.renew(task, heard);
    }

    fn answer(&mut self, journal: &str, task: TaskId, exit: Exit) {
        self.tasks.answer(journal, task, exit);
    }

    fn forget(&mut self, task: TaskId) {
        self.tasks.forget(task);
    }

    fn set_journal(&mut self, journal: &str) -> io::Result<()> {
        self.store.set_journal(journal)
    }

    fn note_positions(&mut self, memory: &Memory) {
        // A full disk is reported by `condition`.
        let _ = self.store.write_positions(memory);
    }
}

fn is_taken(port: u16) -> bool {
    TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse)
}
