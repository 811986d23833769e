//! Inference jobs as gateways route them, and as people see them served.

use std::collections::BTreeSet;

use neap_protocol::api::{ReplicaState, ReplicaView, ReservedName, RolloutView, ServingView};
use neap_protocol::routes::{Route, Target};
use neap_spec::ids::{JobId, NodeName};
use neap_spec::serving::Serving;
use neap_spec::states::RolloutState;
use neap_spec::units::{Time, format_duration};

use crate::state::{AfterStop, Job, Phase, State, Task, TaskPhase};

/// The route to an unfinished inference job. The caller sets its version.
pub fn route(state: &State, id: JobId, is_reporting: impl Fn(&NodeName) -> bool) -> Option<Route> {
    let job = state.jobs().get(&id).filter(|job| job.is_inference() && !job.is_finished())?;
    let target = |task: &Task| {
        let (node, (_, port)) = (&state.nodes()[task.node], task.listener?);
        let mut nodes = state.nodes_of_replica(task).map(|node| &state.nodes()[node]);
        let is_silent = nodes.any(|node| !node.online && !is_reporting(&node.name));
        Some(Target {
            task: task.id,
            address: node.hardware.address.clone(),
            port,
            is_silent,
            tunnel: task.replica.tunnel,
            version: task.replica.version,
        })
    };
    // The port of a replica from a backup may be another job's by now.
    let is_routed = |task: &&Task| task.phase == TaskPhase::Running && task.replica.is_ready && !task.unconfirmed;
    let ready = state.tasks_of(job).filter(is_routed);
    let is_loading = |task: &&Task| task.is_occupying() && !task.replica.was_ready && task.crashes == 0;
    let is_staying =
        job.phase != Phase::Paused && !matches!(job.after_stop(), Some(AfterStop::Pause | AfterStop::Finish(_)));
    let is_contested = |name| state.holder_of(name).is_some_and(|user| *user != job.association().user);
    Some(Route {
        job: id,
        name: job.spec.name.to_string(),
        owner: job.association().user.to_string(),
        created: job.submitted_at.wall.0 / 1000,
        public: job.spec.serving.public,
        exposed: job.spec.serving.expose.clone(),
        tokens: state.token_expiries(&job.association().user),
        is_paused: job.phase == Phase::Paused,
        max_wait: job.spec.serving.max_wait,
        ready: ready.filter_map(target).collect(),
        draining: state
            .tasks_of(job)
            .filter(|task| task.is_first())
            .filter_map(|task| task.replica.drain_until.and(Some(task.id)))
            .collect(),
        next_version: is_staying.then_some(job.model.target()),
        versions: (state.tasks_of(job).map(|task| task.replica.version))
            .chain([job.model.version, job.model.target()])
            .collect(),
        loading: state.replicas_of(job).filter(is_loading).count() as u32,
        stall_limit: Some(job.spec.serving.probe.unready_limit),
        is_verbatim: job.spec.serving.no_hand_over,
        trial: state.trial_of(job).map(|task| task.id),
        probation: job.model.probation(),
        listed: job.model.listed.iter().map(|name| (name.clone(), is_contested(name))).collect(),
        share: job.spec.serving.share.clone(),
        caller_limits: job.spec.serving.caller_limits.clone(),
        ..Route::default()
    })
}

pub fn endpoint(state: &State, job: &Job) -> Option<String> {
    let url = state.gateways().values().next().filter(|_| job.is_inference() && !job.is_finished())?;
    Some(format!("{url}/{}", job.spec.name))
}

pub fn serving_view(state: &State, job: &Job) -> ServingView {
    let Serving {
        probe,
        drain,
        max_wait,
        public,
        expose,
        target_concurrency,
        cooldown,
        spread,
        nodes: _,
        share,
        caller_limits,
        no_hand_over,
    } = &*job.spec.serving;
    ServingView {
        ready_replicas: state.replicas_of(job).filter(|task| state.is_ready(task)).count() as u32,
        wanted_replicas: job.wanted_replicas(),
        version: job.model.version + 1,
        rollout: (job.model.latest > 0).then(|| rollout_view(state, job)),
        ready: probe.path.clone(),
        startup_limit: format_duration(probe.startup_limit),
        unready_limit: format_duration(probe.unready_limit),
        drain: format_duration(*drain),
        max_wait: format_duration(*max_wait),
        public: *public,
        expose: expose.clone(),
        target_concurrency: *target_concurrency,
        cooldown: format_duration(*cooldown),
        spread: *spread,
        share: share.clone(),
        caller_limit: caller_limits.words(),
        no_hand_over: *no_hand_over,
        can_continue: job.model.can_continue.filter(|_| !job.is_finished() && !no_hand_over),
    }
}

fn rollout_view(state: &State, job: &Job) -> RolloutView {
    let model = &job.model;
    let outdated = state.replicas_of(job).filter(|task| task.replica.version != model.latest).count() as u32;
    let shown = match model.failure {
        Some(_) => RolloutState::Stopped,
        None if outdated > 0 || model.candidate().is_some() => RolloutState::Rolling,
        None => RolloutState::Done,
    };
    RolloutView { version: model.latest + 1, state: shown, outdated, message: model.failure.clone() }
}

pub fn replica_view(state: &State, task: &Task) -> ReplicaView {
    let (replica, first) = (&task.replica, state.tasks().get(&task.first()).unwrap_or(task));
    let shown = match task.phase {
        _ if replica.drain_until.is_some() => Some(ReplicaState::Draining),
        TaskPhase::Running if state.is_ready(first) => Some(ReplicaState::Ready),
        TaskPhase::Running if first.replica.was_ready => Some(ReplicaState::Unready),
        TaskPhase::Running if state.is_worker(task) => Some(ReplicaState::Running),
        TaskPhase::Running => Some(ReplicaState::Loading),
        _ => None,
    };
    let is_away = task.phase == TaskPhase::Running && !state.nodes()[task.node].online;
    ReplicaView {
        state: shown,
        version: replica.version + 1,
        requests: if task.is_occupying() { state.requests_on(task.id) } else { 0 },
        last_error: is_away.then(|| "its node is out of service".to_owned()).or_else(|| replica.problem.clone()),
        rank: task.rank_in_replica(),
    }
}

pub fn reserved_names(state: &State) -> impl Iterator<Item = ReservedName> {
    let names: BTreeSet<&String> = state.names().keys().chain(state.listed_names().keys()).collect();
    names.into_iter().filter_map(|name| reserved_name(state, name).or_else(|| reserved_listed_name(state, name)))
}

/// The reservation of an ended model's name. `None` if it has expired, or a model has the name again.
pub fn reserved_name(state: &State, name: &str) -> Option<ReservedName> {
    let (user, until) = state.names().get(name).filter(|_| !state.index().by_name.contains_key(name))?;
    reservation(state, name, user, *until)
}

/// The same for a name that a model's server no longer lists.
pub fn reserved_listed_name(state: &State, name: &str) -> Option<ReservedName> {
    let (user, until) = state.listed_names().get(name).filter(|(user, _)| !state.is_listed_by(user, name))?;
    reservation(state, name, user, *until)
}

fn reservation(state: &State, name: &str, user: &str, until: Time) -> Option<ReservedName> {
    let view =
        || ReservedName { name: name.to_owned(), user: user.to_owned(), until: state.to_wall_clock(until).rfc3339() };
    (state.now() < until).then(view)
}
