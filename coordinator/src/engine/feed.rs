//! Publishes changes of jobs and nodes to the subscribers of `/v1/stream`. With no subscriber it does no work.

use std::collections::BTreeSet;
use std::sync::Arc;

use neap_protocol::api::{JobView, NodeView};
use neap_scheduler::{Changes, Event, State, view};
use neap_spec::ids::JobId;
use neap_spec::states::JobState;
use tokio::sync::broadcast;

use crate::agents::Agents;

/// How many journal entries a subscriber may fall behind.
const BACKLOG: usize = 1024;

/// The jobs and nodes that one journal entry changed.
pub struct Notification {
    pub jobs: Vec<JobView>,
    pub nodes: Vec<NodeView>,
}

#[derive(Default)]
pub struct Feed(Option<Subscribers>);

struct Subscribers {
    sender: broadcast::Sender<Arc<Notification>>,
    /// The jobs last published as held. One event holds or releases a whole queue without naming its jobs.
    held: BTreeSet<JobId>,
}

impl Feed {
    pub fn subscribe(&mut self, state: &State) -> broadcast::Receiver<Arc<Notification>> {
        let begin = || Subscribers { sender: broadcast::Sender::new(BACKLOG), held: state.held_jobs().collect() };
        self.0.get_or_insert_with(begin).sender.subscribe()
    }

    pub fn publish(&mut self, changes: &Changes, state: &State, agents: &Agents) {
        self.0.take_if(|subscribers| subscribers.sender.receiver_count() == 0);
        let Some(Subscribers { sender, held }) = &mut self.0 else { return };
        let mut moved = Vec::new();
        for (job, is_held) in view::jobs_held_or_released_by(state, &changes.events) {
            moved.extend((if is_held { held.insert(job) } else { held.remove(&job) }).then_some(job));
        }
        let jobs: BTreeSet<JobId> =
            changes.jobs.iter().chain(&moved).filter_map(|&job| view::representative(state, job)).collect();
        let jobs: Vec<JobView> = jobs.into_iter().map(|job| view::job_view(state, job)).collect();
        for job in &jobs {
            _ = if job.state == JobState::Held { held.insert(job.id) } else { held.remove(&job.id) };
        }
        let nodes = changes.events.iter().filter_map(|event| match event {
            Event::NodeSeen { node, .. }
            | Event::NodeOnline { node, .. }
            | Event::NodeRemoved { node }
            | Event::Drained { node, .. }
            | Event::DrainPlanned { node, .. } => Some(node),
            _ => None,
        });
        let nodes = nodes.collect::<BTreeSet<_>>().into_iter().filter_map(|node| view::node_view_of(state, node));
        let nodes: Vec<NodeView> = nodes.map(|node| agents.with_live_data(node)).collect();
        if !jobs.is_empty() || !nodes.is_empty() {
            let _ = sender.send(Arc::new(Notification { jobs, nodes }));
        }
    }
}
