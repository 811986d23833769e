//! A full cluster with a long queue, in virtual time. Its nodes execute commands at once.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bench::{MODEL, hardware, mixed_job, node_name};
use neap_policy::Policy;
use neap_protocol::wire::{AgentId, Command, TaskReport, TaskStatus};
use neap_scheduler::{Scheduler, view};
use neap_spec::exit::{Exit, ExitCause};
use neap_spec::ids::{JobId, NodeName, TaskId};
use neap_spec::request::JobRequest;
use neap_spec::units::Time;

const PENDING_PER_NODE: usize = 100;
const BANKS: usize = 10;
/// Past `reserve_after`, so that some jobs have reservations and others backfill.
const WARM_UP: Duration = Duration::from_secs(4000);
const MAX_RUN_MS: u64 = 4 * 3_600_000;

#[derive(Clone, Copy, PartialEq)]
pub enum Variant {
    Default,
    /// Every bank has a quota too, of twice its part of the cluster.
    Quotas,
    /// The quotas are half of that part, so they hold most jobs.
    FullQuotas,
    AllPreemptible,
}

pub struct Cluster {
    pub scheduler: Scheduler,
    pub variant: Variant,
    pub nodes: usize,
    random: fastrand::Rng,
    /// The commands that nodes have yet to execute.
    pending_commands: Vec<(NodeName, Vec<Command>)>,
    running: BTreeMap<JobId, (Time, Vec<(NodeName, TaskId)>)>,
    ends: BTreeSet<(Time, JobId)>,
}

impl Cluster {
    pub fn empty(nodes: usize, variant: Variant) -> Self {
        let (scheduler, pending_commands, running, ends) = Default::default();
        let mut cluster =
            Self { scheduler, variant, nodes, random: fastrand::Rng::with_seed(1), pending_commands, running, ends };
        cluster.scheduler.set_policy(cluster.policy(64));
        for name in (0..nodes).map(node_name) {
            cluster.scheduler.node_reported(&name, &AgentId::default(), &hardware(&name, MODEL), None, &[]);
        }
        cluster
    }

    pub fn new(nodes: usize, variant: Variant) -> Self {
        let mut cluster = Self::empty(nodes, variant);
        // About three run on each node.
        for number in 1..=(PENDING_PER_NODE + 3) * nodes {
            let job = cluster.new_job();
            cluster.accept(job);
            // The event has a copy of the job's variables.
            cluster.scheduler.take_changes();
            if number % (10 * nodes) == 0 {
                cluster.run_until_idle();
            }
        }
        cluster.run_until_idle();
        while cluster.scheduler.state().now() < Time(0) + WARM_UP {
            cluster.finish_next();
            cluster.refill();
        }
        cluster
    }

    /// A user for every two nodes, each with a limit of 64 GPUs except the first.
    pub fn policy(&self, first_users_gpus: u32) -> Policy {
        let quota = match self.variant {
            Variant::Quotas => format!("gpu_quota = {}\n", 16 * self.nodes / BANKS),
            Variant::FullQuotas => format!("gpu_quota = {}\n", 4 * self.nodes / BANKS),
            Variant::Default | Variant::AllPreemptible => String::new(),
        };
        let mut text: String = (0..BANKS).map(|bank| format!("[[bank]]\nname = 'bank-{bank}'\n{quota}")).collect();
        for user in 0..self.nodes / 2 {
            let (bank, gpus) = (user % BANKS, if user == 0 { first_users_gpus } else { 64 });
            text += &format!("[[association]]\nuser = 'user-{user}'\nbank = 'bank-{bank}'\nmax_gpus = {gpus}\n");
        }
        Policy::parse(&text).expect("it is a valid policy")
    }

    pub fn new_job(&mut self) -> JobRequest {
        let job = mixed_job(&format!("user-{}", self.random.usize(..self.nodes / 2)), &mut self.random);
        JobRequest {
            preemptible: Some(job.preemptible == Some(true) || self.variant == Variant::AllPreemptible),
            ..job
        }
    }

    pub fn accept(&mut self, job: JobRequest) -> JobId {
        self.scheduler.submit(&job.user.clone().unwrap_or_default(), job).expect("it is a valid job")
    }

    /// Does what the coordinator does after an input, except storing and sending. Returns whether any commands changed.
    pub fn decide(&mut self) -> bool {
        self.scheduler.round();
        let nodes = self.scheduler.take_changes().nodes.into_iter();
        self.pending_commands.extend(nodes.map(|node| (node.clone(), view::commands(self.scheduler.state(), &node))));
        !self.pending_commands.is_empty()
    }

    /// Moves on to when the next job ends, and ends it.
    pub fn finish_next(&mut self) {
        let (time, job) = self.ends.pop_first().expect("something runs");
        self.scheduler.advance(time);
        for (node, task) in self.running.remove(&job).map(|(_, tasks)| tasks).unwrap_or_default() {
            self.report(&node, task, TaskStatus::Ended(Exit::with_code(ExitCause::Exited, 0)));
        }
        self.decide();
    }

    /// Keeps the queue at its length after a finish, and archives as the coordinator would.
    pub fn refill(&mut self) {
        let job = self.new_job();
        self.accept(job);
        let finished = view::jobs_to_retire(self.scheduler.state(), Duration::ZERO).map(|each| each.job.id).collect();
        self.scheduler.retire(finished);
        self.run_until_idle();
    }

    pub fn run_until_idle(&mut self) {
        while self.decide() {
            for (node, commands) in std::mem::take(&mut self.pending_commands) {
                commands.into_iter().for_each(|command| self.execute(&node, command));
            }
        }
    }

    fn execute(&mut self, node: &NodeName, command: Command) {
        match command {
            Command::Start(start) if !start.has_run => {
                // Every run is shorter than its job's time limit.
                let end = Time(self.scheduler.state().now().0 + self.random.u64(60_000..MAX_RUN_MS));
                let (end, tasks) = self.running.entry(start.job).or_insert((end, Vec::new()));
                tasks.push((node.clone(), start.task));
                self.ends.insert((*end, start.job));
                self.report(node, start.task, TaskStatus::Running);
            }
            Command::Preempt { task, .. } => {
                if let Ok((job, _)) = view::find_task(self.scheduler.state(), task)
                    && let Some((end, _)) = self.running.remove(&job)
                {
                    self.ends.remove(&(end, job));
                }
                self.report(node, task, TaskStatus::Ended(Exit::without_code(ExitCause::Stopped, "stopped")));
            }
            Command::Start(_) | Command::Resize { .. } => {}
        }
    }

    fn report(&mut self, node: &NodeName, task: TaskId, status: TaskStatus) {
        self.scheduler
            .tasks_reported(node, &[TaskReport { task, status, job: None, health: None, found_digest: None }]);
    }

    pub fn is_preempting(&self) -> bool {
        self.pending_commands
            .iter()
            .flat_map(|(_, commands)| commands)
            .any(|each| matches!(each, Command::Preempt { .. }))
    }
}
