//! What gateways' reports mean: which replicas have drained, and how many each job's load needs.

use std::collections::BTreeMap;

use neap_protocol::routes::GatewayName;
use neap_spec::ids::{JobId, TaskId};
use neap_spec::units::Time;

use crate::event::ServingEvent;
use crate::state::{Phase, Task};
use crate::{Scheduler, State};

/// A time in which a job has needed fewer replicas than it wants.
#[derive(Clone, Copy)]
pub struct Lull {
    since: Time,
    most_needed: u32,
}

impl State {
    /// Each one's URL.
    pub fn gateways(&self) -> &BTreeMap<GatewayName, String> {
        &self.gateways
    }
}

impl Scheduler {
    pub fn gateway_seen(&mut self, gateway: &GatewayName, url: &str) {
        if self.state.gateways.get(gateway).is_none_or(|known| known != url) {
            self.emit(ServingEvent::GatewaySeen { gateway: gateway.clone(), url: url.to_owned() });
        }
    }

    pub fn gateway_gone(&mut self, gateway: &GatewayName) {
        if self.state.gateways.contains_key(gateway) {
            self.emit(ServingEvent::GatewayGone { gateway: gateway.clone() });
        }
    }

    /// `is_released` says whether every gateway has let go of a draining replica.
    pub fn end_drains(&mut self, is_released: impl Fn(TaskId) -> bool) {
        let draining = self.state.index.draining.iter().map(|&(_, task)| task);
        for task in draining.filter(|&task| is_released(task)).collect::<Vec<_>>() {
            self.emit(ServingEvent::DrainEnded { task });
        }
    }

    pub(crate) fn end_overdue_drains(&mut self) {
        while let Some(&(until, task)) = self.state.index.draining.first() {
            if until > self.state.now {
                return self.wake_by(until);
            }
            self.emit(ServingEvent::DrainOverdue { task });
        }
    }

    /// The requests of all gateways together. Unless the count `is_whole`, it is no reason to give replicas back.
    pub fn note_load(&mut self, jobs: &BTreeMap<JobId, u32>, replicas: BTreeMap<TaskId, u32>, is_whole: bool) {
        self.state.requests.0 = replicas;
        let earlier = std::mem::take(&mut self.lulls);
        for id in self.state.models().collect::<Vec<_>>() {
            let (job, now) = (&self.state.jobs[&id], self.state.now);
            let (Some(target), Some(range)) = (job.spec.serving.target_concurrency, job.range()) else { continue };
            // It does not sleep before it has shown that it can wake.
            let least = range.min.max((!job.model.has_listened).into());
            let needed = jobs.get(&id).map_or(0, |requests| requests.div_ceil(target)).clamp(least, range.max);
            let wanted = job.model.wanted.unwrap_or(1).clamp(range.min, range.max);
            // A model may take longer to load than its clients wait. Were it stopped then, it would never wake.
            let is_in_time = |since| now.since(since) < job.spec.serving.probe.startup_limit;
            let is_loading =
                |task: &Task| !task.replica.was_ready && task.crashes == 0 && task.running_since.is_none_or(is_in_time);
            if needed > wanted {
                self.emit(ServingEvent::Wanted { job: id, replicas: needed });
            } else if needed < wanted
                && is_whole
                && job.phase == Phase::Started
                && !self.state.replicas_of(job).any(is_loading)
            {
                let lull = earlier.get(&id).copied().unwrap_or(Lull { since: now, most_needed: 0 });
                let most_needed = lull.most_needed.max(needed);
                if now.since(lull.since) < job.spec.serving.cooldown {
                    self.lulls.insert(id, Lull { most_needed, ..lull });
                } else {
                    self.emit(ServingEvent::Wanted { job: id, replicas: most_needed });
                    self.shrink_to_maximum(id);
                }
            }
        }
    }
}
