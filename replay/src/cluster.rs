//! The simulation loop: the scheduler, nodes that execute its orders at once, and a clock that jumps to the next event.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use neap_import::trace::TraceJob;
use neap_protocol::api::UsageFigures;
use neap_protocol::wire::{AgentId, TaskReport, TaskStatus};
use neap_scheduler::{PendingCommand, Scheduler, view};
use neap_spec::exit::{Exit, ExitCause};
use neap_spec::ids::{JobId, NodeName, TaskId};
use neap_spec::units::Time;

use crate::submissions::{self, NodeSize, SERVING_USER};
use crate::{Replay, ReplayedJob, Run, Sample, Setup};

/// Replays `jobs`, and calls `progress` with the number that have ended. It fails only if the inference job is refused.
pub fn replay<'a>(jobs: &'a [TraceJob], setup: &Setup, mut progress: impl FnMut(u64)) -> Result<Replay<'a>, String> {
    let mut cluster = Cluster::new(jobs, setup)?;
    let (first, node_size) = (jobs.first().map_or(0, |job| job.submit), NodeSize::largest(setup.nodes));
    let origin = cluster.origin;
    let mut arrivals = jobs.iter().map(|job| (origin + Duration::from_secs(job.submit - first), job)).peekable();
    // Once no training is left to end, the only timer that can start more is a budget's new month.
    let mut renewal: Option<(Time, usize)> = None;
    loop {
        let (state, left) = (cluster.scheduler.state(), cluster.unfinished.len());
        let next =
            [arrivals.peek().map(|each| each.0), cluster.ends.first().map(|each| each.0)].into_iter().flatten().min();
        let was_in_vain = renewal.is_some_and(|(at, before)| at <= state.now() && before == left);
        renewal = state.next_renewal().filter(|_| next.is_none() && left > 0 && !was_in_vain).map(|at| (at, left));
        let Some(next) = next.or(renewal.map(|(at, _)| at)) else { break };
        let now = cluster.scheduler.next_wake().map_or(next, |wake| wake.min(next));
        cluster.scheduler.advance(now);
        cluster.end_finished_jobs();
        while let Some((_, job)) = arrivals.next_if(|&(at, _)| at <= now) {
            cluster.submit(job, node_size);
        }
        cluster.run_until_idle();
        cluster.take_sample();
        progress((cluster.replayed.len() - cluster.unfinished.len()) as u64);
    }
    Ok(cluster.into_replay(setup.nodes.iter().flat_map(|node| node.gpus.iter().flatten()).count() as u64))
}

#[derive(Default)]
struct Cluster<'a> {
    scheduler: Scheduler,
    /// The time of the first submission.
    origin: Time,
    replayed: Vec<ReplayedJob<'a>>,
    /// The index in `replayed` of each job that has not ended.
    unfinished: BTreeMap<JobId, usize>,
    running: BTreeMap<JobId, Attempt>,
    ends: BTreeSet<(Time, JobId)>,
    timeline: Vec<Sample>,
}

struct Attempt {
    start: Time,
    end: Time,
    tasks: Vec<(NodeName, TaskId)>,
}

impl<'a> Cluster<'a> {
    fn new(jobs: &[TraceJob], setup: &Setup) -> Result<Self, String> {
        let mut policy = submissions::with_trace_users(setup.policy, jobs);
        setup.serve.inspect(|_| submissions::add_serving_user(&mut policy));
        // The trace starts after `grow_delay`, so that inference may grow at once.
        let days = policy.scheduling.grow_delay.as_secs() / 86_400 + 1;
        let mut cluster = Self { origin: Time(0) + Duration::from_secs(days * 86_400), ..Self::default() };
        let serving = setup.serve.map(|range| submissions::serving(range, &policy));
        cluster.scheduler.set_policy(policy);
        for (number, hardware) in (1..).zip(setup.nodes) {
            let name = NodeName::try_from(format!("sim-{number}"))?;
            cluster.scheduler.node_reported(&name, &AgentId::default(), hardware, None, &[]);
        }
        cluster.scheduler.advance(cluster.origin);
        // Budgets go by the calendar.
        cluster.scheduler.read_wall_clock(Time(0) + Duration::from_secs(jobs.first().map_or(0, |job| job.submit)));
        if let Some(serving) = serving {
            cluster
                .scheduler
                .submit(SERVING_USER, serving)
                .map_err(|refusal| format!("--serve is refused: {refusal}"))?;
        }
        cluster.run_until_idle();
        Ok(cluster)
    }

    fn seconds(&self, time: Time) -> u64 {
        time.since(self.origin).as_secs()
    }

    fn submit(&mut self, job: &'a TraceJob, node_size: NodeSize) {
        let (state, user) = (self.scheduler.state(), submissions::user_of(job));
        let submission = submissions::training(job, state.policy(), node_size);
        let association = state.policy().association(user, job.bank.as_deref());
        let (nodes, submit) = (submission.nodes.unwrap_or(1), self.seconds(state.now()));
        let gpus = u64::from(nodes) * u64::from(submission.gpus.unwrap_or(0));
        let accepted = self.scheduler.submit(user, submission).map_err(|refusal| refusal.to_string());
        self.unfinished.extend(accepted.as_ref().map(|&id| (id, self.replayed.len())));
        let bank = association.map(|each| each.bank.to_string()).unwrap_or_default();
        // The remedy in the scheduler's message is cut off, since it applies only to a live cluster.
        let problem =
            accepted.err().map(|problem| problem.rsplit_once("; ").map_or(&*problem, |parts| parts.0).to_owned());
        self.replayed.push(ReplayedJob { job, bank, nodes, gpus, submit, run: Err(problem.unwrap_or_default()) });
    }

    fn end_finished_jobs(&mut self) {
        while let Some(&(_, job)) = self.ends.first().filter(|(end, _)| *end <= self.scheduler.state().now()) {
            let tasks = self.end_attempt(job, true);
            tasks.iter().for_each(|(node, task)| self.report(node, [(*task, ended(ExitCause::Exited, 0))]));
            self.scheduler.retire(vec![job]);
        }
    }

    fn end_attempt(&mut self, job: JobId, is_last: bool) -> Vec<(NodeName, TaskId)> {
        let Some(Attempt { start, end, tasks }) = self.running.remove(&job) else { return Vec::new() };
        self.ends.remove(&(end, job));
        if is_last && let Some(index) = self.unfinished.remove(&job) {
            let (start, end) = (self.seconds(start), self.seconds(self.scheduler.state().now()));
            self.replayed[index].run = Ok(Run { start, end });
        }
        tasks
    }

    fn report(&mut self, node: &NodeName, tasks: impl IntoIterator<Item = (TaskId, TaskStatus)>) {
        let report = |(task, status)| TaskReport { task, status, job: None, health: None, found_digest: None };
        let reports: Vec<TaskReport> = tasks.into_iter().map(report).collect();
        self.scheduler.tasks_reported(node, &reports);
    }

    fn run_until_idle(&mut self) {
        while self.scheduler.is_round_due() {
            self.scheduler.round();
            for node in self.scheduler.take_changes().nodes {
                let orders: Vec<_> = view::pending_commands(self.scheduler.state(), &node).collect();
                let done: Vec<_> = orders.into_iter().map(|order| self.execute(&node, order)).collect();
                self.report(&node, done);
            }
        }
    }

    fn execute(
        &mut self,
        node: &NodeName,
        (task, job, order): (TaskId, JobId, PendingCommand),
    ) -> (TaskId, TaskStatus) {
        if order == PendingCommand::Stop {
            self.end_attempt(job, !self.scheduler.state().is_requeueing(job));
            return (task, ended(ExitCause::Stopped, 143));
        }
        if let Some(&index) = self.unfinished.get(&job) {
            let start = self.scheduler.state().now();
            let end = start + Duration::from_secs(self.replayed[index].job.duration);
            self.ends.insert((end, job));
            self.running
                .entry(job)
                .or_insert(Attempt { start, end, tasks: Vec::new() })
                .tasks
                .push((node.clone(), task));
        }
        (task, TaskStatus::Running)
    }

    fn take_sample(&mut self) {
        let state = self.scheduler.state();
        let (at, gpus) = (self.seconds(state.now()), state.gpus_in_use());
        let sample = Sample { at, gpus, waiting_jobs: (self.unfinished.len() - self.running.len()) as u64 };
        if self.timeline.last().is_none_or(|&last| Sample { at, ..last } != sample) {
            self.timeline.push(sample);
        }
    }

    fn into_replay(mut self, gpus: u64) -> Replay<'a> {
        for (&job, &index) in &self.unfinished {
            let reasons: Vec<String> =
                self.scheduler.explain(job).reasons.into_iter().map(|each| each.message).collect();
            self.replayed[index].run = Err(format!("it never started: {}", reasons.join("; ")));
        }
        let mut usage = UsageFigures::default();
        let records = view::usage_records(self.scheduler.state(), None, None).unwrap_or_default();
        records.iter().for_each(|record| usage.add(&record.figures));
        Replay { jobs: self.replayed, timeline: self.timeline, usage, gpus }
    }
}

fn ended(cause: ExitCause, code: i32) -> TaskStatus {
    TaskStatus::Ended(Exit::with_code(cause, code))
}
