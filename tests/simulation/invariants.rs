//! The invariants, checked against what the simulated processes really did.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use neap_coordinator::{Handle, Journal, read_archive};
use neap_protocol::api::{JobDetail, NodeState};
use neap_protocol::wire::{Assignment, Role};
use neap_scheduler::{Scheduler, State, view};
use neap_spec::exit::ExitCause;
use neap_spec::ids::{JobId, TaskId};
use neap_spec::job::JobKind;
use neap_spec::states::JobState;
use tokio::time::{Instant, sleep, timeout};

use crate::coordinator::Link;
use crate::machine::{GPU_MEMORY, Machine};
use crate::users::{MAX_GPUS, MAX_RUNNING_JOBS, USERS, ask_leader, change, submit_plain};
use crate::world::World;

/// Long enough for every job to run alone, in turn.
const CONVERGENCE: Duration = Duration::from_secs(3000);

/// The longest that the large job may wait. The jobs in its way, and then those that backfill, take at most a minute
/// each.
const MAX_WAIT: Duration = Duration::from_secs(150);

#[derive(Default)]
pub struct History {
    pub requests_open: usize,
    /// The accepted jobs by name, which is also the request's idempotency key.
    pub accepted: BTreeMap<String, JobId>,
    pub paused: BTreeSet<JobId>,
    pub cancelled: BTreeSet<JobId>,
    starts: BTreeMap<TaskId, Assignment>,
    pub ends: BTreeMap<TaskId, ExitCause>,
    /// The tasks that were alive after each start.
    alive_at_starts: Vec<Vec<TaskId>>,
    /// The jobs that were accepted after a backup was asked for, and before it was restored. It may lack them.
    forgettable: BTreeMap<JobId, String>,
    /// The jobs that were accepted before a restore.
    restored: BTreeSet<JobId>,
}

pub fn before_start(world: &World, machine: &Machine, new: &Assignment) {
    let Assignment { task, job, attempt, .. } = *new;
    world.note("task started", format_args!("task {task} of job {job}, attempt {attempt}, on {}", machine.name));
    let (mut alive, mut memory) = (vec![task], gpu_memory(new));
    let must_run_once = rank(new).is_some() && !world.history.borrow().is_resumed_in_doubt(job);
    for machine in &world.machines {
        for old in machine.processes(world).values().map(|process| &process.assignment) {
            if old.gpus.iter().any(|gpu| new.gpus.contains(gpu)) {
                memory += gpu_memory(old);
                let are_shares = old.gpu_memory.and(new.gpu_memory).is_some();
                assert!(are_shares && memory <= GPU_MEMORY, "a GPU is shared: tasks {} and {task}", old.task);
                assert!(old.user == new.user, "strangers share a GPU: tasks {} and {task}", old.task);
                world.note("share started beside another", task);
            }
            let is_overlap = old.job == job && old.attempt != attempt && must_run_once;
            assert!(!is_overlap, "two attempts overlap: tasks {} and {task} of job {job}", old.task);
            alive.push(old.task);
        }
    }
    let mut history = world.history.borrow_mut();
    let is_same = |old: &Assignment| {
        old.task == task || must_run_once && (old.job, old.attempt, rank(old)) == (job, attempt, rank(new))
    };
    assert!(!history.starts.values().any(is_same), "a job is started twice: job {job}, attempt {attempt}");
    history.starts.insert(task, new.clone());
    history.alive_at_starts.push(alive);
}

/// The memory of all that a task has of its GPUs.
fn gpu_memory(assignment: &Assignment) -> u64 {
    assignment.gpu_memory.unwrap_or(GPU_MEMORY * assignment.gpus.len() as u64)
}

fn rank(assignment: &Assignment) -> Option<u32> {
    match assignment.role {
        Role::Rank { rank, .. } => Some(rank),
        Role::Replica { .. } => None,
    }
}

pub async fn check_convergence(world: &Rc<World>) {
    timeout(CONVERGENCE, converge(world)).await.expect("the healed cluster does not converge");
    // The state is loaded from the journal, so that what a leader holds only in memory does not count.
    let (_, mut scheduler) = loop {
        match Journal::load(&Link::new(world, 0)).await {
            Ok(loaded) => break loaded,
            Err(error) => world.note("load repeated", error),
        }
        assert!(world.counts.borrow()["load repeated"] < 3, "the journal cannot be loaded");
    };
    scheduler.round();
    scheduler.check().unwrap();
    let mut jobs = read_archive(&world.store.borrow().archive);
    jobs.keys().for_each(|job| world.note("job archived", job));
    let state = scheduler.state();
    jobs.extend(view::job_views(state, true).iter().map(|job| (job.id, view::job_detail(state, job.id))));

    let history = world.history.borrow();
    for job in history.forgettable.keys().filter(|job| !jobs.contains_key(job)) {
        world.note("job forgotten", job);
    }
    for (name, job) in history.accepted.iter().filter(|(_, job)| !history.forgettable.contains_key(job)) {
        assert!(jobs.get(job).is_some_and(|found| found.job.name == *name), "a job is lost: {name}, job {job}");
    }
    for detail in jobs.values() {
        let id = detail.job.id;
        let is_the_accepted = history.accepted.get(&detail.job.name) == Some(&id);
        assert!(is_the_accepted || history.is_forgotten(detail), "a submit is doubled: job {id}");
        let name = history.forgettable.get(&id).unwrap_or(&detail.job.name);
        assert_eq!(*name, detail.job.name, "an id is used again: job {id}");
        history.check_job(world, detail);
    }
    history.check_limits(&jobs);
}

/// Waits until every job has finished. Models are cancelled, so that all training fits.
async fn converge(world: &World) {
    while world.history.borrow().requests_open > 0 {
        sleep(Duration::from_secs(1)).await;
    }
    for machine in &world.machines {
        set_drained(world, machine, false).await;
    }
    until(world, |state| view::node_views(state).iter().all(|node| node.state == NodeState::Ready)).await;
    let cancel_models = |scheduler: &mut Scheduler| {
        let jobs = view::job_views(scheduler.state(), false).into_iter();
        jobs.filter(|job| job.kind == JobKind::Inference).try_for_each(|job| scheduler.cancel(job.id))
    };
    change(world, cancel_models).await.unwrap();
    world.gateways.iter().for_each(|gateway| gateway.service.kill());
    while !cancel_jobs_in_doubt(world).await {
        sleep(Duration::from_secs(2)).await;
    }
    check_no_starvation(world).await;
    until(world, |state| view::job_views(state, false).is_empty()).await;
    while world.machines.iter().any(|each| !each.processes(world).is_empty() || !each.disk.borrow().exits.is_empty()) {
        sleep(Duration::from_secs(1)).await;
    }
}

/// Cancels the jobs that a restore has paused, as their owners might. Returns whether all jobs have finished.
async fn cancel_jobs_in_doubt(world: &World) -> bool {
    let look = async |handle: Handle| handle.read(|stored| Ok(view::job_views(stored.scheduler.state(), false))).await;
    let unfinished = ask_leader(world, look).await.unwrap();
    let has_restored = world.counts.borrow().contains_key("restore");
    for job in unfinished.iter().filter(|job| has_restored && job.state == JobState::Paused).map(|job| job.id) {
        world.note("job in doubt", job);
        world.history.borrow_mut().cancelled.insert(job);
        change(world, move |scheduler| scheduler.cancel(job)).await.unwrap();
    }
    unfinished.is_empty()
}

/// Checks that a large job is not starved. It needs all of the only undrained node, which another user keeps busy with
/// small jobs.
async fn check_no_starvation(world: &World) {
    for machine in &world.machines {
        set_drained(world, machine, machine.name != world.machines[0].name).await;
    }
    let cores = world.machines[0].hardware.cores;
    let mut small = Vec::new();
    for number in 0..MAX_RUNNING_JOBS {
        small.push(submit_plain(world, USERS[0], format!("first-{number}"), cores / 4).await);
    }
    let (large, since) = (submit_plain(world, USERS[1], "large".to_owned(), cores).await, Instant::now());
    let has_started = |job: &JobId| world.history.borrow().starts.values().any(|start| start.job == *job);
    for number in 0.. {
        if has_started(&large) {
            return world.note("large job started", large);
        }
        assert!(since.elapsed() < MAX_WAIT, "a job is starved: job {large}");
        if small.iter().rev().take(2).any(has_started) {
            small.push(submit_plain(world, USERS[0], format!("small-{number}"), cores / 4).await);
        }
        sleep(Duration::from_secs(1)).await;
    }
}

/// Undraining also lets users back onto a node that could not launch their jobs.
async fn set_drained(world: &World, machine: &Machine, drained: bool) {
    let name = machine.name.clone();
    let _ = change(world, move |scheduler| scheduler.set_drained(name.as_str(), drained, None).map(drop)).await;
}

async fn until(world: &World, is_so: fn(&State) -> bool) {
    let look = async |handle: Handle| handle.read(move |stored| Ok(is_so(stored.scheduler.state()))).await;
    while !ask_leader(world, look).await.unwrap() {
        sleep(Duration::from_secs(2)).await;
    }
}

impl History {
    /// `known` has the jobs that had been accepted when the backup was asked for.
    pub fn note_restore(&mut self, known: BTreeMap<String, JobId>) {
        let later = self.accepted.iter().filter(|(name, _)| !known.contains_key(*name));
        self.forgettable.extend(later.map(|(name, &job)| (job, name.clone())));
        self.restored.extend(self.accepted.values().copied().chain(self.starts.values().map(|start| start.job)));
    }

    /// Whether its user may have resumed the job after a restore had paused it, and so have asked for it to run again.
    fn is_resumed_in_doubt(&self, job: JobId) -> bool {
        self.restored.contains(&job) && self.paused.contains(&job)
    }

    /// Whether the job is only in the archive of a journal that was replaced. Its submit may then have been repeated.
    fn is_forgotten(&self, JobDetail { job, .. }: &JobDetail) -> bool {
        self.restored.contains(&job.id) && self.accepted.get(&job.name).is_some_and(|repeat| *repeat > job.id)
    }

    fn check_job(&self, world: &World, JobDetail { job, tasks, .. }: &JobDetail) {
        let (id, request) = (job.id, &job.request);
        let recorded = |cause| tasks.iter().any(|task| task.exit.as_ref().is_some_and(|exit| exit.cause == cause));
        if recorded(ExitCause::NodeLost) {
            world.note("task written off", format_args!("job {id}"));
        }
        let Some(nodes) = request.nodes.filter(|_| job.kind != JobKind::Inference) else {
            return assert_eq!(job.state, JobState::Cancelled, "job {id}");
        };
        if self.is_resumed_in_doubt(id) {
            return;
        }
        let runs: Vec<&Assignment> = self.starts.values().filter(|start| start.job == id).collect();
        let ended = |cause| runs.iter().filter(move |run| self.ends[&run.task] == cause);
        if runs.len() > nodes as usize {
            world.note("job run again", id);
            // A gang is placed again if one of its nodes turns it away.
            let is_interruptible = request.preemptible || nodes > 1 || self.paused.contains(&id);
            assert!(request.requeue || is_interruptible, "a job is started twice: job {id}");
            let has_finished_earlier = nodes == 1 && ended(ExitCause::Exited).any(|run| run.attempt < job.attempt);
            assert!(
                !has_finished_earlier || recorded(ExitCause::NodeLost),
                "a job is started twice: job {id} had finished"
            );
        }
        let is_right = match job.state {
            JobState::Succeeded => {
                ended(ExitCause::Exited).filter(|run| run.attempt == job.attempt).count() == nodes as usize
            }
            JobState::Failed => {
                // A restore forgets an end that was recorded after the backup, and the reason for a later stop.
                self.restored.contains(&id) && (recorded(ExitCause::Lost) || recorded(ExitCause::Stopped))
                    || !request.requeue && (ended(ExitCause::Lost).count() > 0 || recorded(ExitCause::NodeLost))
            }
            _ => self.cancelled.contains(&id),
        };
        if self.restored.contains(&id) && job.state == JobState::Succeeded {
            world.note("job kept", id);
        }
        assert!(is_right, "a job is lost: job {id} is {} for no cause ({:?})", job.state, job.message);
    }

    /// A task without a lease that was given up with its silent node no longer counts, though it may still run. Nor
    /// does one that a restore has forgotten.
    fn check_limits(&self, jobs: &BTreeMap<JobId, JobDetail>) {
        let counts = |start: &&Assignment| {
            let task = jobs.get(&start.job).and_then(|job| job.tasks.iter().find(|task| task.id == start.task));
            assert!(task.is_some() || self.restored.contains(&start.job), "task {} is unknown", start.task);
            let Some(task) = task else { return false };
            start.lease.is_some() || task.exit.as_ref().is_none_or(|exit| exit.cause != ExitCause::NodeLost)
        };
        for (alive, user) in self.alive_at_starts.iter().flat_map(|alive| USERS.map(|user| (alive, user))) {
            let own = alive.iter().map(|task| &self.starts[task]).filter(|start| *start.user == *user);
            let own: Vec<&Assignment> = own.filter(counts).collect();
            let running = own.iter().map(|start| start.job).collect::<BTreeSet<_>>().len();
            let gpus = own.iter().map(|start| gpu_memory(start)).sum::<u64>() as f64 / GPU_MEMORY as f64;
            let task = alive[0];
            assert!(
                running <= MAX_RUNNING_JOBS && gpus <= MAX_GPUS as f64,
                "a limit is exceeded: {user} has {running} jobs on {gpus} GPUs once task {task} starts"
            );
        }
    }
}
