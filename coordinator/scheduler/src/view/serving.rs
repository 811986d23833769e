//! Inference jobs as gateways route them, and as people see them served.

use neap_protocol::api::{ReplicaState, ReplicaView, RolloutState, RolloutView, ServingView};
use neap_protocol::routes::{Route, Target};
use neap_spec::ids::{JobId, NodeName};
use neap_spec::serving::Serving;
use neap_spec::units::format_duration;

use crate::state::{Job, Phase, State, Task, TaskPhase};

impl State {
    /// The unfinished inference jobs.
    pub fn models(&self) -> impl Iterator<Item = JobId> {
        self.index.by_name.values().copied()
    }

    /// `None` unless it is one of [`Self::models`]. The version is left to the caller.
    pub fn route(&self, id: JobId, is_reporting: impl Fn(&NodeName) -> bool) -> Option<Route> {
        let job = self.jobs.get(&id).filter(|job| job.range().is_some() && !job.is_finished())?;
        let target = |task: &Task| {
            let (node, (_, port)) = (&self.nodes[task.node], task.listener?);
            let is_silent = !node.online && !is_reporting(&node.name);
            Some(Target {
                task: task.id,
                address: node.hardware.address.clone(),
                port,
                is_silent,
                tunnel: task.replica.tunnel,
            })
        };
        // The port of a replica from a backup may be another job's by now.
        let is_routed = |task: &&Task| task.phase == TaskPhase::Running && task.replica.is_ready && !task.unconfirmed;
        let ready = self.tasks_of(job).filter(is_routed);
        Some(Route {
            job: id,
            name: job.spec.name.clone(),
            owner: job.association().user.to_string(),
            created: job.submitted_at.wall.0 / 1000,
            public: job.spec.serving.public,
            exposed: job.spec.serving.expose.clone(),
            tokens: self.model_tokens(&job.association().user),
            is_paused: job.phase == Phase::Paused,
            max_wait: job.spec.serving.max_wait,
            ready: ready.filter_map(target).collect(),
            draining: self.tasks_of(job).filter_map(|task| task.replica.drain_until.and(Some(task.id))).collect(),
            ..Route::default()
        })
    }

    pub(super) fn endpoint(&self, job: &Job) -> Option<String> {
        let url = self.gateways.values().next().filter(|_| job.range().is_some() && !job.is_finished())?;
        Some(format!("{url}/{}", job.spec.name))
    }

    pub(crate) fn serving_view(&self, job: &Job) -> ServingView {
        let Serving { probe, drain, max_wait, public, expose, target_concurrency, cooldown } = &*job.spec.serving;
        ServingView {
            ready_replicas: self.replicas_of(job).filter(|task| self.is_ready(task)).count() as u32,
            wanted_replicas: job.ceiling(),
            version: job.model.version + 1,
            rollout: (job.model.latest > 0).then(|| self.rollout_view(job)),
            ready: probe.path.clone(),
            startup_limit: format_duration(probe.startup_limit),
            unready_limit: format_duration(probe.unready_limit),
            drain: format_duration(*drain),
            max_wait: format_duration(*max_wait),
            public: *public,
            expose: expose.clone(),
            target_concurrency: *target_concurrency,
            cooldown: format_duration(*cooldown),
        }
    }

    fn rollout_view(&self, job: &Job) -> RolloutView {
        let model = &job.model;
        let outdated = self.replicas_of(job).filter(|task| task.replica.version != model.latest).count() as u32;
        let state = match model.failure {
            Some(_) => RolloutState::Stopped,
            None if outdated > 0 || model.candidate().is_some() => RolloutState::Rolling,
            None => RolloutState::Done,
        };
        RolloutView { version: model.latest + 1, state, outdated, message: model.failure.clone() }
    }

    pub(super) fn replica_view(&self, task: &Task) -> ReplicaView {
        let replica = &task.replica;
        let state = match task.phase {
            _ if replica.drain_until.is_some() => Some(ReplicaState::Draining),
            TaskPhase::Running if self.is_ready(task) => Some(ReplicaState::Ready),
            TaskPhase::Running if replica.was_ready => Some(ReplicaState::Unready),
            TaskPhase::Running if self.is_worker(task) => Some(ReplicaState::Running),
            TaskPhase::Running => Some(ReplicaState::Loading),
            _ => None,
        };
        let is_away = task.phase == TaskPhase::Running && !self.nodes[task.node].online;
        ReplicaView {
            state,
            version: replica.version + 1,
            requests: if task.is_occupying() { self.requests_on(task.id) } else { 0 },
            last_error: is_away.then(|| "its node is out of service".to_owned()).or_else(|| replica.problem.clone()),
        }
    }
}
