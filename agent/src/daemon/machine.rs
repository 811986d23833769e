//! The real [`Host`]: this machine's GPUs, disk and tasks.

use std::collections::BTreeMap;
use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use neap_protocol::credential::Credential;
use neap_protocol::tunnel::AuthorityKey;
use neap_protocol::wire::{Assignment, Commands, Health, Role, Uptime};
use neap_spec::capability::Capabilities;
use neap_spec::exit::{Exit, ExitCause, StopReason};
use neap_spec::hardware::GpuCondition;
use neap_spec::ids::{NodeName, TaskId};
use neap_spec::program::Program;
use tokio::sync::watch;

use super::cores::Allotments;
use super::host_use::Sampler;
use crate::dialect::InstalledDialect;
use crate::discovery::{Discovery, SeenGpu};
use crate::image;
use crate::isolation::{Isolation, Protection};
use crate::launcher::{Launcher, Launchers};
use crate::node::reconcile::KnownTask;
use crate::node::{Host, HostStatus, JournalState};
use crate::scripts::TaskScripts;
use crate::shim::environment;
use crate::shim::lease::{self, Lease};
use crate::store::{self, Store, TaskRecord};
use crate::tasks::Tasks;
use crate::tasks::watcher::TaskEvent;

/// How long an exit waits for the task's GPUs to be seen clean. After that it is reported, and the GPUs stay out of
/// service until they are clean.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a failed task's exit waits for the driver to answer. A GPU fault that kills a job can stall the driver too.
const FAULT_CHECK_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Machine {
    pub name: NodeName,
    pub output_cap: u64,
    pub stuck_after: Duration,
    pub scripts: TaskScripts,
    pub store: Store,
    pub tasks: Tasks,
    pub discovery: Discovery,
    pub isolation: Isolation,
    pub dialect: InstalledDialect,
    pub launchers: Launchers,
    pub images: image::Settings,
    /// Whether the node has the tools for images, which may be installed at any time.
    pub runs_images: Arc<AtomicBool>,
    pub host_use: Sampler,
    pub allotments: watch::Sender<Allotments>,
    /// Exits that wait for a GPU probe, so that one report has the exit, any fault that caused it, and the freed GPUs.
    pub handovers: BTreeMap<TaskId, (Exit, Instant)>,
}

impl Machine {
    pub fn note(&mut self, task: TaskId, event: TaskEvent) {
        let TaskEvent::Ended(exit) = event else { return self.tasks.note(task, event) };
        self.discovery.release(self.tasks.gpus_of(task));
        self.handovers.insert(task, (exit, Instant::now()));
        if self.tasks.known().get(&task).is_some_and(|known| known.is_replica) {
            self.tasks.note(task, TaskEvent::Health(Health::default()));
        }
    }

    pub fn finish_handovers(&mut self) {
        for (task, (exit, ended)) in std::mem::take(&mut self.handovers) {
            let is_clean = self.tasks.gpus_of(task).iter().all(|gpu| self.discovery.is_clean(gpu));
            let is_in_doubt = exit.is_own_failure() && !self.discovery.has_seen_since(self.tasks.gpus_of(task), ended);
            if is_clean || ended.elapsed() >= if is_in_doubt { FAULT_CHECK_TIMEOUT } else { HANDOVER_TIMEOUT } {
                self.tasks.note(task, TaskEvent::Ended(exit));
            } else {
                self.handovers.insert(task, (exit, ended));
            }
        }
    }

    fn guards_ports(&self) -> bool {
        self.launchers.preferred().enforces(Protection::Ports)
    }

    fn image_settings(&self, assignment: &Assignment, credential: Option<&Credential>) -> image::Settings {
        let sockets = credential.iter().flat_map(|each| &each.urls).filter_map(|url| url.strip_prefix("unix:"));
        let mut settings = image::Settings { sockets: sockets.map(Into::into).collect(), ..self.images.clone() };
        if assignment.gpus.is_empty() || self.discovery.hardware.simulated {
            settings.cdi_folders.clear();
        }
        settings
    }

    /// Returns a new task's record and its launcher, or the exit to report if it cannot start.
    fn prepare(
        &self,
        list: &Commands,
        assignment: &Assignment,
        program: &Program,
    ) -> Result<(TaskRecord, Arc<dyn Launcher>), Exit> {
        let returned = |reason: &str| Exit::without_code(ExitCause::Returned, format!("not started, because {reason}"));
        let required = Capabilities::required_by(program);
        let launcher = self
            .launchers
            .choose(required)
            .ok_or_else(|| returned(&format!("the node does not support {required}")))?;
        let gpus: Option<Vec<&SeenGpu>> =
            assignment.gpus.iter().map(|gpu| self.discovery.usable(gpu, &self.tasks)).collect();
        let gpus = gpus.ok_or_else(|| returned("the driver has stopped answering"))?;
        let ports = match &assignment.role {
            Role::Replica { port, part, .. } => {
                [Some(*port), part.as_ref().filter(|part| part.rank == 0).map(|part| part.master_port)]
            }
            Role::Rank { rank, master_port, .. } => [(*rank == 0).then_some(*master_port), None],
        };
        if let Some(port) = ports.into_iter().flatten().find(|&port| is_taken(port)) {
            return Err(returned(&format!("another program has port {port}")));
        }
        let (isolation, devices) = (&self.isolation, Vec::from_iter(gpus.iter().filter_map(|seen| seen.devices())));
        let is_filtered = launcher.enforces(Protection::Gpus) && !self.discovery.hardware.simulated;
        if is_filtered && devices.len() < gpus.len() {
            let problem = "the driver does not tell its GPUs' device numbers; set `confine = false` in agent.toml";
            return Err(Exit::without_code(ExitCause::NodeFault, problem));
        }
        let name = |(at, seen): (u32, &&SeenGpu)| match seen.gpu.instance {
            Some(_) => seen.gpu.uuid.clone(),
            None => if is_filtered { at } else { seen.gpu.index }.to_string(),
        };
        let names: Vec<String> = (0..).zip(&gpus).map(name).collect();
        let (cpus, borrowed_cpus) = self.choose_cpus(assignment);
        // Under a device filter CUDA numbers the GPUs in PCI order, and `NEAP_GPU_UUIDS` must match.
        let mut assignment = assignment.clone();
        if is_filtered && gpus.iter().all(|seen| seen.gpu.instance.is_none()) {
            assignment
                .gpus
                .sort_by_key(|uuid| gpus.iter().find(|seen| seen.gpu.uuid == *uuid).map(|seen| seen.gpu.index));
        }
        let program = environment::prepare(program, &assignment, &self.name, &list.journal, &names, isolation.run_as);
        let credential = list.credentials.iter().find(|(task, _)| *task == assignment.task).map(|(_, own)| own.clone());
        let record = TaskRecord {
            images: Some(self.image_settings(&assignment, credential.as_ref())),
            driver_limits_memory: assignment.gpu_memory.is_some()
                && launcher.enforces(Protection::Gpus)
                && gpus.iter().any(|seen| seen.can_limit_memory),
            format: store::FORMAT,
            journal: list.journal.clone(),
            version: list.version,
            boot: store::boot_id().to_owned(),
            program: self.dialect.adapt(program, &assignment),
            credential,
            output_cap: self.output_cap,
            lease: assignment.lease.map(|length| Lease { heard: list.heard.at, length }),
            stuck_after: self.stuck_after,
            user: isolation.user(&assignment),
            cpus,
            borrowed_cpus,
            launcher_state: launcher.prepare(&assignment, &devices.concat()),
            scripts: self.scripts.clone(),
            sandbox: isolation.plan_sandbox(list, &assignment, |protection| launcher.enforces(protection)),
            assignment,
        };
        Ok((record, launcher.clone()))
    }
}

impl Host for Machine {
    fn uptime(&self) -> Uptime {
        lease::uptime()
    }

    fn status(&self) -> HostStatus {
        let (mut hardware, activity, note) = self.discovery.snapshot(&self.tasks);
        (hardware.alarm, hardware.unenforced) = (self.tasks.alarm.clone(), self.launchers.unenforced.clone());
        hardware.capabilities = self.launchers.capabilities();
        hardware.capabilities.set(Capabilities::IMAGE, self.runs_images.load(Ordering::Relaxed));
        if self.guards_ports() && self.tasks.has_open_replica() {
            hardware.unenforced.push(Protection::Ports.name().to_owned());
        }
        let stuck: Vec<TaskId> = self.tasks.stuck().collect();
        for gpu in hardware.gpus.iter_mut().flatten().chain(&mut hardware.instances) {
            if self.tasks.holders(&gpu.uuid).any(|(task, _)| stuck.contains(&task)) {
                gpu.condition = GpuCondition::Stuck;
            }
        }
        let outlived = |task| format!("task {task} has outlived SIGKILL; if it never ends, reboot the node");
        HostStatus {
            hardware,
            activity,
            host_use: self.host_use.latest(self.tasks.has_live()),
            note: stuck.first().map(outlived).or(note),
            unfit: self.store.disk_problem(),
            awaiting_driver: self.discovery.is_awaiting_driver(),
        }
    }

    fn tasks(&self) -> &BTreeMap<TaskId, KnownTask> {
        self.tasks.known()
    }

    fn has_seen(&self, journal: &str, task: TaskId) -> bool {
        self.store.output(journal, task).exists()
    }

    fn is_free(&self, gpu: &str, share: Option<u64>) -> bool {
        let all_shares: Option<u64> = self.tasks.holders(gpu).map(|(_, share)| share).chain([share]).sum();
        let has_room = |seen: &SeenGpu| all_shares.map_or(!self.tasks.is_held(gpu), |all| Some(all) <= seen.gpu.memory);
        self.discovery.usable(gpu, &self.tasks).is_some_and(has_room)
    }

    fn start(&mut self, list: &Commands, assignment: &Assignment, program: &Program) {
        match self.prepare(list, assignment, program) {
            Ok((record, launcher)) => self.tasks.start(record, launcher),
            Err(exit) => self.record_exit(&list.journal, assignment.task, exit),
        }
    }

    fn stop(&mut self, task: TaskId, grace: Option<Duration>, reason: Option<StopReason>) {
        if let Some(reason) = reason {
            self.tasks.explain_stop(task, reason);
        }
        self.tasks.stop(task, grace);
    }

    fn renew_lease(&mut self, task: TaskId, heard: Uptime) {
        self.tasks.renew_lease(task, heard);
    }

    fn set_time_limit(&mut self, task: TaskId, limit: Duration) {
        self.tasks.set_time_limit(task, limit);
    }

    fn pin_image(&mut self, task: TaskId, digest: &str) {
        self.tasks.pin_image(task, digest);
    }

    fn record_exit(&mut self, journal: &str, task: TaskId, exit: Exit) {
        self.tasks.record_exit(journal, task, exit);
    }

    fn forget(&mut self, task: TaskId) {
        self.tasks.forget(task);
        self.launchers.forget(task);
    }

    fn set_journal(&mut self, journal: &str) -> io::Result<()> {
        self.store.set_journal(journal)
    }

    fn set_cluster_size(&mut self, nodes: u32) {
        if neap_service::reconnect::set_cluster_size(nodes) {
            // Without it, the next agent only connects with less care.
            let _ = self.store.write_cluster_size(nodes);
        }
    }

    fn set_out_of_service(&mut self, gpus: &[String]) {
        self.discovery.out_of_service = gpus.to_vec();
    }

    fn set_authority_key(&mut self, authority: &AuthorityKey) {
        if self.guards_ports() && self.store.read_authority().as_ref() != Some(authority) {
            // If this fails, the next list of commands tries again.
            let _ = self.store.write_authority(authority);
        }
    }

    fn save_journal_state(&mut self, state: &JournalState) {
        // `status` reports a full disk.
        let _ = self.store.write_journal_state(state);
    }
}

fn is_taken(port: u16) -> bool {
    TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse)
}
