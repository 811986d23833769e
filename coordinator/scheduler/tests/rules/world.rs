//! A scheduler, nodes that obey its commands, and a clock.

use std::collections::BTreeMap;
use std::time::Duration;

use neap_protocol::codec;
use neap_protocol::wire::{AgentId, Assignment, Command, Health, TaskReport, TaskStatus, Uptime};
use neap_scheduler::{Event, Readings, Scheduler, view};
use neap_spec::amount::Amount;
use neap_spec::capability::Capabilities;
use neap_spec::exit::{Exit, ExitCause};
use neap_spec::hardware::{Gpu, GpuActivity, GpuCondition, Hardware, HostUse, Instance};
use neap_spec::ids::{JobId, NodeName, TaskId};
use neap_spec::units::Time;

const IDLE_AFTER: Duration = Duration::from_secs(300);

#[derive(Default)]
pub struct World {
    pub scheduler: Scheduler,
    pub nodes: BTreeMap<NodeName, Node>,
    pub now: Time,
    journal: Vec<(Time, Vec<Event>)>,
    /// The job of each task that a node has started.
    pub starts: Vec<JobId>,
    /// The job of each task that a node has been told to stop.
    pub stops: Vec<JobId>,
    /// The requests on each replica, as a gateway last reported them.
    pub loads: BTreeMap<TaskId, u32>,
    /// Whether gateways are still trying new versions. Otherwise each passes as soon as it is ready.
    pub are_trials_open: bool,
    /// What the nodes read of each job's tasks. Of any other job they read nothing.
    pub work: BTreeMap<JobId, Load>,
}

#[derive(Default)]
pub struct Load {
    /// In per cent, on the first `gpus` of each task's GPUs, or on all.
    pub utilisation: Option<u32>,
    pub gpus: Option<u32>,
    pub gpu_memory: Option<u64>,
    /// How many cores each task has kept busy since it started.
    pub cores: Option<u32>,
    pub memory: u64,
}

pub struct Node {
    pub hardware: Hardware,
    pub agent: AgentId,
    pub is_silent: bool,
    /// Whether every launch here fails through the node's fault.
    pub is_sick: bool,
    pub processes: BTreeMap<TaskId, Process>,
    ended: BTreeMap<TaskId, Exit>,
}

pub struct Process {
    pub assignment: Assignment,
    pub is_told_to_stop: bool,
    pub is_ready: bool,
    started_at: Time,
}

pub fn exit(cause: ExitCause, code: i32) -> Exit {
    Exit::with_code(cause, code)
}

impl Node {
    /// Gives the GPUs these sizes in turn, in GiB.
    pub fn give_memory(&mut self, sizes: &[u64]) {
        let gpus = self.hardware.gpus.iter_mut().flatten();
        gpus.zip(sizes.iter().cycle()).for_each(|(gpu, size)| gpu.memory = Some(size << 30));
    }

    /// Splits a GPU into MIG instances, whose profiles are like `1g.10gb`.
    pub fn split(&mut self, index: usize, profiles: &[&str]) {
        let Hardware { gpus: Some(gpus), instances, .. } = &mut self.hardware else { panic!("the node has no GPUs") };
        for profile in profiles {
            let (parent, memory) = (&gpus[index], profile[3..profile.len() - 2].parse::<u64>().unwrap() << 30);
            let size = Amount::ratio(memory, parent.memory.unwrap());
            instances.push(Gpu {
                uuid: format!("MIG-{}-{}", parent.uuid, instances.len()),
                index: (gpus.len() + instances.len()) as u32,
                memory: Some(memory),
                instance: Some(Instance { profile: profile.to_string(), parent: parent.uuid.clone(), size }),
                ..parent.clone()
            });
        }
        gpus[index].condition = GpuCondition::Mig;
    }

    pub fn end(&mut self, task: TaskId, exit: Exit) {
        self.processes.remove(&task);
        self.ended.insert(task, exit);
    }
}

impl World {
    /// The nodes are called n1, n2 and so on.
    pub fn add_node(&mut self, models: &[&str], cores: u32, memory: u64) -> NodeName {
        let name = NodeName::try_from(format!("n{}", self.nodes.len() + 1)).unwrap();
        let gpu = |(index, model): (u32, &&str)| Gpu {
            uuid: format!("{name}-{index}"),
            index,
            model: model.to_string(),
            ..Gpu::default()
        };
        let gpus = Some((0..).zip(models).map(gpu).collect());
        let hardware = Hardware {
            address: name.to_string(),
            cores,
            memory,
            gpus,
            simulated: true,
            capabilities: Capabilities::all(),
            ..Hardware::default()
        };
        let agent = AgentId { folder: name.to_string(), boot: String::new(), started: Uptime(0) };
        let (processes, ended) = Default::default();
        self.nodes.insert(name.clone(), Node { hardware, agent, is_silent: false, is_sick: false, processes, ended });
        name
    }

    pub fn pass_time(&mut self, duration: Duration) {
        self.now = self.now + duration;
        self.scheduler.advance(self.now);
    }

    /// Runs a round if one is due, as the coordinator does. Returns the events that would go to the journal.
    pub fn commit(&mut self) -> Vec<Event> {
        if self.scheduler.is_round_due() {
            self.scheduler.round();
        }
        let events = self.scheduler.take_changes().events;
        self.journal.push((self.now, events.clone()));
        events
    }

    /// Replaces the scheduler with one that knows only what was stored.
    pub fn restart(&mut self, from_snapshot: bool) {
        if from_snapshot {
            let stored = codec::encode(&self.scheduler.state().snapshot());
            self.scheduler = Scheduler::from_snapshot(codec::decode(&stored).unwrap());
        } else {
            self.scheduler = Scheduler::default();
            self.journal.iter().for_each(|(at, events)| self.scheduler.replay(*at, events));
        }
        self.scheduler.advance(self.now);
        self.scheduler.round();
    }

    /// Gives a node its commands. A task that is told to stop runs on until the test ends it.
    pub fn deliver(&mut self, name: &NodeName) {
        let node = self.nodes.get_mut(name).unwrap();
        for command in view::commands(self.scheduler.state(), name) {
            let assignments = match command {
                Command::Start(assignment) => vec![*assignment],
                Command::Resize { replicas, .. } => replicas,
                Command::Preempt { task, .. } => {
                    if let Some(process) = node.processes.get_mut(&task) {
                        self.stops.extend((!process.is_told_to_stop).then_some(process.assignment.job));
                        process.is_told_to_stop = true;
                    } else {
                        node.ended.entry(task).or_insert(Exit::without_code(ExitCause::Stopped, "never started"));
                    }
                    continue;
                }
            };
            for assignment in assignments {
                if node.is_sick && !node.processes.contains_key(&assignment.task) {
                    node.end(assignment.task, Exit::without_code(ExitCause::NodeFault, "Input/output error"));
                } else if !node.ended.contains_key(&assignment.task) && !node.processes.contains_key(&assignment.task) {
                    self.starts.push(assignment.job);
                    let process = Process { assignment, is_told_to_stop: false, is_ready: false, started_at: self.now };
                    node.processes.insert(process.assignment.task, process);
                }
            }
        }
    }

    pub fn report(&mut self, name: &NodeName) {
        let node = self.nodes.get_mut(name).unwrap();
        if node.is_silent {
            return self.scheduler.set_silent(name);
        }
        let running = node.processes.iter().map(|(&task, process)| {
            let health = Some(Health { ready: process.is_ready, ..Health::default() });
            TaskReport { task, status: TaskStatus::Running, job: None, health, found_digest: None }
        });
        let ended = std::mem::take(&mut node.ended).into_iter();
        let tasks: Vec<_> = running
            .chain(ended.map(|(task, exit)| TaskReport {
                task,
                status: TaskStatus::Ended(exit),
                job: None,
                health: None,
                found_digest: None,
            }))
            .collect();
        let (mut gpus, mut host) = (BTreeMap::new(), BTreeMap::new());
        for (&task, Process { assignment, started_at, .. }) in &node.processes {
            let Some(load) = self.work.get(&assignment.job) else { continue };
            for (at, uuid) in (0..).zip(&assignment.gpus) {
                let utilisation =
                    load.utilisation.map(|percent| if load.gpus.is_none_or(|used| at < used) { percent } else { 0 });
                let gpu: &mut GpuActivity = gpus.entry(uuid.clone()).or_default();
                (gpu.utilisation, gpu.memory_used) = (gpu.utilisation.max(utilisation), load.gpu_memory);
            }
            let core_ms = load.cores.map(|cores| self.now.since(*started_at).as_millis() as u64 * u64::from(cores));
            host.extend(core_ms.map(|core_ms| (task, HostUse { core_ms, memory: load.memory })));
        }
        if !self.work.is_empty() {
            self.scheduler.node_measured(name, &Readings { tasks: &tasks, gpus: &gpus, host: &host }, IDLE_AFTER);
        }
        self.scheduler.node_reported(name, &node.agent, &node.hardware, None, &tasks);
        self.scheduler.pass_trials(|_| !self.are_trials_open);
    }

    /// Runs until nothing more happens. Tasks obey a stop at once, unless their job `lingers`.
    pub fn settle(&mut self, lingers: impl Fn(JobId) -> bool) -> Vec<Event> {
        let mut journal = Vec::new();
        loop {
            for name in self.nodes.keys().cloned().collect::<Vec<_>>() {
                if !self.nodes[&name].is_silent {
                    self.deliver(&name);
                }
                let node = self.nodes.get_mut(&name).unwrap();
                let stopped =
                    node.processes.iter().filter(|(_, each)| each.is_told_to_stop && !lingers(each.assignment.job));
                for task in stopped.map(|(&task, _)| task).collect::<Vec<_>>() {
                    node.end(task, exit(ExitCause::Stopped, 143));
                }
                self.report(&name);
            }
            let events = self.commit();
            if events.is_empty() {
                return journal;
            }
            journal.extend(events);
        }
    }
}
