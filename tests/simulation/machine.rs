//! A simulated node: its disk, and its processes with their shims' timers. These outlive the agent.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use neap_agent::{JournalState, Lease};
use neap_protocol::wire::{Assignment, Uptime};
use neap_spec::capability::Capabilities;
use neap_spec::exit::{Exit, ExitCause};
use neap_spec::hardware::{Gpu, Hardware};
use neap_spec::ids::{NodeName, TaskId};
use tokio::sync::mpsc;
use tokio::time::Instant;

use crate::agent::Message;
use crate::replica::Replica;
use crate::world::{Service, Until, World};

pub const GPU_MEMORY: u64 = 80 << 30;

pub struct Machine {
    pub name: NodeName,
    pub hardware: Hardware,
    pub agent: Service,
    pub inbox: RefCell<Option<mpsc::Sender<Message>>>,
    pub boots: Cell<u32>,
    booted_at: Cell<Instant>,
    pub disk_full: Until,
    pub fails_launches: Until,
    pub disk: RefCell<Disk>,
    processes: RefCell<BTreeMap<TaskId, Process>>,
}

#[derive(Default)]
pub struct Disk {
    pub memory: JournalState,
    pub exits: BTreeMap<TaskId, Exit>,
    pub had: BTreeSet<TaskId>,
}

#[derive(Clone)]
pub struct Process {
    pub assignment: Assignment,
    pub replica: Option<Rc<Replica>>,
    /// A replica finishes only if it crashes.
    pub finishes_at: Option<Instant>,
    pub ignores_sigterm: bool,
    pub lease: Option<Lease>,
    pub stopping: Option<(Instant, ExitCause)>,
}

impl Machine {
    pub fn new(at: usize, gpus: u32) -> Self {
        let model = Gpu { model: "simulated".to_owned(), memory: Some(GPU_MEMORY), ..Gpu::default() };
        let gpu = |index| Gpu { uuid: format!("n{at}-{index}"), index, ..model.clone() };
        let gpus = Some((0..gpus).map(gpu).collect());
        Self {
            name: format!("n{at}").try_into().unwrap(),
            hardware: Hardware {
                address: format!("n{at}"),
                cores: 16,
                memory: 1 << 30,
                gpus,
                simulated: true,
                capabilities: Capabilities::all(),
                ..Hardware::default()
            },
            agent: Service::default(),
            inbox: RefCell::default(),
            boots: Cell::new(0),
            booted_at: Cell::new(Instant::now()),
            disk_full: Until::default(),
            fails_launches: Until::default(),
            disk: RefCell::default(),
            processes: RefCell::default(),
        }
    }

    pub fn uptime(&self) -> Uptime {
        Uptime(0) + self.booted_at.get().elapsed()
    }

    fn instant(&self, uptime: Uptime) -> Instant {
        self.booted_at.get() + Duration::from_millis(uptime.0)
    }

    /// The processes that are alive now. Timers are applied on looking, so nothing has to tick.
    pub fn processes(&self, world: &World) -> std::cell::RefMut<'_, BTreeMap<TaskId, Process>> {
        let mut processes = self.processes.borrow_mut();
        processes.retain(|_, process| {
            if let Some(lease) = process.lease.take_if(|lease| self.uptime() >= lease.stop_at()) {
                let latest = self.instant(lease.kill_at());
                process.stop(self.instant(lease.stop_at()), process.assignment.grace, ExitCause::Returned);
                process.stopping.iter_mut().for_each(|(at, _)| *at = latest.min(*at));
            }
            let end = process.end().filter(|(at, _)| *at <= Instant::now());
            end.inspect(|&(_, cause)| self.record_end(world, process, cause)).is_none()
        });
        processes
    }

    pub fn next_timer(&self) -> Option<Instant> {
        let timers = |process: &Process| {
            let ready_at = process.replica.as_ref().map(|replica| replica.ready_at).filter(|&at| Instant::now() < at);
            [process.end().map(|(at, _)| at), process.lease.map(|lease| self.instant(lease.stop_at())), ready_at]
        };
        self.processes.borrow().values().flat_map(timers).flatten().min()
    }

    pub fn reboot(&self, world: &World) {
        self.agent.kill();
        let lost = std::mem::take(&mut *self.processes(world));
        lost.values().for_each(|process| self.record_end(world, process, ExitCause::Lost));
        self.boots.set(self.boots.get() + 1);
        self.booted_at.set(Instant::now());
        // The agent does not sync its journal positions, so a reboot may lose them.
        if world.chance(0.3) {
            let memory = &mut self.disk.borrow_mut().memory;
            *memory = JournalState { journal: memory.journal.take(), ..JournalState::default() };
        }
    }

    fn record_end(&self, world: &World, process: &Process, cause: ExitCause) {
        let Assignment { task, job, .. } = process.assignment;
        let (what, code) = match cause {
            ExitCause::Exited => ("task finished", Some(0)),
            ExitCause::Stopped => ("task stopped", Some(143)),
            ExitCause::Returned => ("task out of lease", Some(143)),
            _ => ("task lost in a reboot", None),
        };
        world.note(what, format_args!("task {task} of job {job} on {}", self.name));
        world.history.borrow_mut().ends.insert(task, cause);
        self.disk.borrow_mut().exits.insert(task, Exit::new(cause, code));
    }
}

impl Process {
    pub fn stop(&mut self, from: Instant, grace: Duration, cause: ExitCause) {
        let at = from + if self.ignores_sigterm { grace } else { Duration::from_millis(10) };
        if self.finishes_at.is_none_or(|finish| from < finish) {
            self.finishes_at = None;
            self.stopping = Some(self.stopping.map_or((at, cause), |(earlier, cause)| (earlier.min(at), cause)));
        }
    }

    fn end(&self) -> Option<(Instant, ExitCause)> {
        self.finishes_at.map(|at| (at, ExitCause::Exited)).or(self.stopping)
    }
}
