//! The policy's queues, with their nodes and their numbers of jobs.

use std::collections::BTreeMap;

use neap_policy::Queue;
use neap_protocol::api::QueueView;
use neap_spec::labels::satisfies;
use neap_spec::units::format_duration;

use super::nodes::node_views;
use crate::state::{Phase, State};

pub fn queue_views(state: &State) -> Vec<QueueView> {
    let mut counts: BTreeMap<&str, (u64, u64)> = BTreeMap::new();
    for job in state.index().unfinished.iter().map(|id| &state.jobs()[id]).filter(|job| job.phase != Phase::Array) {
        if let Some(queue) = &job.spec.queue {
            let (running, waiting) = counts.entry(queue).or_default();
            *(if job.stage().is_some() { running } else { waiting }) += 1;
        }
    }
    let nodes = node_views(state);
    let view = |(name, queue): (&String, &Queue)| {
        let (running, waiting) = counts.get(name.as_str()).copied().unwrap_or_default();
        let suitable = nodes.iter().filter(|node| satisfies(&node.labels, &queue.labels));
        QueueView {
            name: name.clone(),
            default: queue.default,
            priority: queue.priority,
            kind: queue.kind,
            banks: queue.banks.clone(),
            labels: queue.labels.clone(),
            default_time: queue.default_time.map(format_duration),
            max_time: queue.max_time.map(format_duration),
            nodes: suitable.map(|node| node.name.clone()).collect(),
            running,
            waiting,
        }
    };
    state.policy().queues.iter().map(view).collect()
}
