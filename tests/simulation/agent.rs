//! The agent's real [`Node`], on a simulated machine.

use std::collections::BTreeMap;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use neap_agent::{Host, HostStatus, JournalState, KnownTask, Lease, Node, ReportThrottle};
use neap_coordinator::platform::Arrival;
use neap_gateway::platform::Arrival as ToGateway;
use neap_protocol::codec;
use neap_protocol::wire::{AgentId, Assignment, Commands, Role, TaskStatus, Uptime, subject};
use neap_spec::exit::{Exit, ExitCause, StopReason};
use neap_spec::ids::TaskId;
use neap_spec::program::Program;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until};

use crate::machine::{Machine, Process};
use crate::replica::Replica;
use crate::world::World;
use crate::{coordinator, gateway, invariants};

#[derive(Clone)]
pub enum Message {
    List(Bytes),
    RollCall,
}

struct SimulatedHost {
    world: Rc<World>,
    at: usize,
    known: BTreeMap<TaskId, KnownTask>,
}

pub fn start(world: &Rc<World>, at: usize) {
    let (machine, (inbox, messages)) = (&world.machines[at], mpsc::channel(64));
    machine.inbox.replace(Some(inbox));
    machine.agent.start(run(world.clone(), at, messages));
}

async fn run(world: Rc<World>, at: usize, mut messages: mpsc::Receiver<Message>) {
    sleep(world.milliseconds(5..=100)).await;
    let machine = &world.machines[at];
    let id =
        AgentId { folder: machine.name.to_string(), boot: machine.boots.get().to_string(), started: machine.uptime() };
    let memory = machine.disk.borrow().memory.clone();
    let mut node = Node::new(SimulatedHost { world: world.clone(), at, known: BTreeMap::new() }, id, memory);
    let mut throttle = ReportThrottle::default();
    loop {
        node.host.look_at_tasks();
        let report = node.report();
        if throttle.should_send(&report) {
            publish(&world, machine, codec::encode(&report).into());
        }
        tokio::select! {
            biased;
            Some(message) = messages.recv() => match message {
                Message::List(list) => node.receive(&list),
                Message::RollCall => throttle = ReportThrottle::default(),
            },
            () = sleep_until(machine.next_timer().map_or(throttle.due(), |timer| timer.min(throttle.due()))) => {}
        }
    }
}

fn publish(world: &Rc<World>, machine: &Machine, body: Bytes) {
    let (subject, copy) = (subject::reports(&machine.name), body.clone());
    let arrival = move || Arrival::Report { subject: subject.clone(), body: copy.clone() };
    coordinator::send_to_all(world, &machine.agent, arrival);
    for (at, each) in world.gateways.iter().enumerate() {
        if each.follows_nodes.get() && !world.store.borrow().down.holds() {
            gateway::send(world, &machine.agent, at, ToGateway::NodeReport(body.clone()));
        }
    }
}

impl SimulatedHost {
    fn machine(&self) -> &Machine {
        &self.world.machines[self.at]
    }

    fn look_at_tasks(&mut self) {
        let machine = &self.world.machines[self.at];
        let processes = machine.processes(&self.world);
        let running = processes.iter().map(|(&task, each)| {
            let health = each.replica.as_ref().map(|replica| replica.health());
            (task, KnownTask { health, ..KnownTask::live(TaskStatus::Running, &each.assignment) })
        });
        let ended = |(&task, exit): (_, &Exit)| (task, KnownTask::ended(exit.clone()));
        self.known = running.chain(machine.disk.borrow().exits.iter().map(ended)).collect();
    }
}

impl Host for SimulatedHost {
    fn uptime(&self) -> Uptime {
        self.machine().uptime()
    }

    fn status(&self) -> HostStatus {
        let unfit = self.machine().disk_full.holds().then(|| "its simulated disk is full".to_owned());
        HostStatus {
            hardware: self.machine().hardware.clone(),
            activity: BTreeMap::new(),
            host_use: BTreeMap::new(),
            note: None,
            unfit,
            awaiting_driver: false,
        }
    }

    fn tasks(&self) -> &BTreeMap<TaskId, KnownTask> {
        &self.known
    }

    fn has_seen(&self, _: &str, task: TaskId) -> bool {
        self.machine().disk.borrow().had.contains(&task)
    }

    /// The real agent refuses a GPU that is in use. That guard is off here, so that the checks see whether it is ever
    /// needed.
    fn is_free(&self, _: &str, _: Option<u64>) -> bool {
        true
    }

    fn start(&mut self, list: &Commands, assignment: &Assignment, program: &Program) {
        let (world, machine) = (&self.world, self.machine());
        if machine.fails_launches.holds() {
            world.note("launch failed", &machine.name);
            return self.record_exit(
                &list.journal,
                assignment.task,
                Exit::without_code(ExitCause::NodeFault, "simulated"),
            );
        }
        let is_training = matches!(assignment.role, Role::Rank { .. });
        let length = world.milliseconds(0..=if world.chance(0.4) { 60_000 } else { 4_000 });
        let replica = Replica::start(world, self.at, assignment, program);
        let process = Process {
            assignment: assignment.clone(),
            finishes_at: is_training.then(|| Instant::now() + length),
            ignores_sigterm: world.chance(0.5) && replica.is_none(),
            replica,
            lease: assignment.lease.map(|length| Lease { heard: list.heard.at, length }),
            stopping: None,
        };
        invariants::before_start(world, machine, assignment);
        machine.disk.borrow_mut().had.insert(assignment.task);
        machine.processes(world).insert(assignment.task, process);
    }

    fn stop(&mut self, task: TaskId, grace: Option<Duration>, _: Option<StopReason>) {
        if let Some(process) = self.machine().processes(&self.world).get_mut(&task) {
            process.stop(Instant::now(), grace.unwrap_or(process.assignment.grace), ExitCause::Stopped);
        }
    }

    fn renew_lease(&mut self, task: TaskId, heard: Uptime) {
        if let Some(Process { lease: Some(lease), .. }) = self.machine().processes(&self.world).get_mut(&task) {
            lease.renew(heard);
        }
    }

    /// These users never change a time limit, and the coordinator enforces it too.
    fn set_time_limit(&mut self, _: TaskId, _: Duration) {}

    fn record_exit(&mut self, _: &str, task: TaskId, exit: Exit) {
        let mut disk = self.machine().disk.borrow_mut();
        disk.had.insert(task);
        disk.exits.insert(task, exit);
    }

    fn forget(&mut self, task: TaskId) {
        self.machine().disk.borrow_mut().exits.remove(&task);
    }

    fn set_journal(&mut self, journal: &str) -> io::Result<()> {
        self.machine().disk.borrow_mut().memory.journal = Some(journal.to_owned());
        Ok(())
    }

    fn save_journal_state(&mut self, memory: &JournalState) {
        self.machine().disk.borrow_mut().memory = memory.clone();
    }
}
