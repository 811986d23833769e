//! Turns gateways' reports into events: which replicas have drained, and how many replicas each job's load needs.

use std::collections::BTreeMap;

use neap_protocol::routes::GatewayName;
use neap_spec::ids::{JobId, TaskId};
use neap_spec::units::Time;

use crate::decider::Decider;
use crate::round::{self, ReplacingJobs};
use crate::state::{Phase, ServingEvent, Task};

/// A period in which a job's load has needed fewer replicas than the job wants.
#[derive(Clone, Copy)]
pub struct Cooldown {
    since: Time,
    most_needed: u32,
}

/// The jobs that are in a cooldown. It is not stored: a new leader only takes longer to scale them down.
pub type Cooldowns = BTreeMap<JobId, Cooldown>;

pub fn gateway_seen(decider: &mut Decider, gateway: &GatewayName, url: &str) {
    if decider.state().gateways().get(gateway).is_none_or(|known| known != url) {
        decider.emit(ServingEvent::GatewaySeen { gateway: gateway.clone(), url: url.to_owned() });
    }
}

pub fn gateway_gone(decider: &mut Decider, gateway: &GatewayName) {
    if decider.state().gateways().contains_key(gateway) {
        decider.emit(ServingEvent::GatewayGone { gateway: gateway.clone() });
    }
}

/// Ends the drain of each replica for which `is_released` says that no gateway has a request in flight.
pub fn end_drains(decider: &mut Decider, is_released: impl Fn(TaskId) -> bool) {
    let draining = decider.state().index().draining.iter().map(|&(_, task)| task);
    for task in draining.filter(|&task| is_released(task)).collect::<Vec<_>>() {
        decider.emit(ServingEvent::DrainEnded { task });
    }
}

/// Scales jobs by the requests in flight on all gateways. They scale down only if the count `is_complete`.
pub fn load_reported(
    decider: &mut Decider,
    replacing: &mut ReplacingJobs,
    cooldowns: &mut Cooldowns,
    jobs: &BTreeMap<JobId, u32>,
    replicas: BTreeMap<TaskId, u32>,
    is_complete: bool,
) {
    decider.set_requests_in_flight(replicas);
    let earlier = std::mem::take(cooldowns);
    for id in decider.state().models().collect::<Vec<_>>() {
        let state = decider.state();
        let (job, now) = (&state.jobs()[&id], state.now());
        let (Some(target), Some(range)) = (job.spec.serving.target_concurrency, job.replica_range()) else { continue };
        // A job does not scale to zero until a replica has been ready once.
        let least = range.min.max((!job.model.has_listened).into());
        let needed = jobs.get(&id).map_or(0, |requests| requests.div_ceil(target)).clamp(least, range.max);
        let wanted = job.model.wanted.unwrap_or(1).clamp(range.min, range.max);
        // A model may load for longer than its clients wait. Scaled down meanwhile, it would never get ready.
        let is_in_time = |since| now.since(since) < job.spec.serving.probe.startup_limit;
        let is_loading =
            |task: &Task| !task.replica.was_ready && task.crashes == 0 && task.running_since.is_none_or(is_in_time);
        if needed > wanted {
            decider.emit(ServingEvent::Wanted { job: id, replicas: needed });
        } else if needed < wanted
            && is_complete
            && job.phase == Phase::Started
            && !state.replicas_of(job).any(is_loading)
        {
            let cooldown = earlier.get(&id).copied().unwrap_or(Cooldown { since: now, most_needed: 0 });
            let most_needed = cooldown.most_needed.max(needed);
            if now.since(cooldown.since) < job.spec.serving.cooldown {
                cooldowns.insert(id, Cooldown { most_needed, ..cooldown });
            } else {
                decider.emit(ServingEvent::Wanted { job: id, replicas: most_needed });
                round::shrink_to_maximum(decider, replacing, id);
            }
        }
    }
}
