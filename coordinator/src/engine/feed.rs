//! Publishes changes of jobs and nodes to the subscribers of `/v1/stream`. With no subscriber it does no work.

use std::collections::BTreeSet;
use std::sync::Arc;

use neap_protocol::api::{JobView, NodeView};
use neap_scheduler::{Changes, Event, State, view};
use neap_spec::ids::JobId;
use neap_spec::states::JobState;
use tokio::sync::broadcast;

use crate::fleet::Fleet;

/// How many journal entries a subscriber may fall behind.
const BACKLOG: usize = 1024;

/// The jobs and nodes that one journal entry changed.
pub struct News {
    pub jobs: Vec<JobView>,
    pub nodes: Vec<NodeView>,
}

#[derive(Default)]
pub struct Feed(Option<Followed>);

struct Followed {
    sender: broadcast::Sender<Arc<News>>,
    /// The jobs last published as held. One event holds or releases a whole queue without naming its jobs.
    held: BTreeSet<JobId>,
}

impl Feed {
    pub fn follow(&mut self, state: &State) -> broadcast::Receiver<Arc<News>> {
        let begin = || Followed { sender: broadcast::Sender::new(BACKLOG), held: state.held_jobs().collect() };
        self.0.get_or_insert_with(begin).sender.subscribe()
    }

    pub fn tell(&mut self, changes: &Changes, state: &State, fleet: &Fleet) {
        self.0.take_if(|followed| followed.sender.receiver_count() == 0);
        let Some(Followed { sender, held }) = &mut self.0 else { return };
        let mut moved = Vec::new();
        for (job, is_held) in view::lines_moved_by(state, &changes.events) {
            moved.extend((if is_held { held.insert(job) } else { held.remove(&job) }).then_some(job));
        }
        let jobs: BTreeSet<JobId> =
            changes.jobs.iter().chain(&moved).filter_map(|&job| view::spokesman(state, job)).collect();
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
        let nodes: Vec<NodeView> = nodes.map(|node| fleet.add_reported(node)).collect();
        if !jobs.is_empty() || !nodes.is_empty() {
            let _ = sender.send(Arc::new(News { jobs, nodes }));
        }
    }
}
