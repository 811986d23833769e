//! Drains a node on which jobs keep failing though they work elsewhere.
//!
//! One user's failures only keep that user's jobs off a node; see `plan::failing_nodes`. A drain takes several users.

use neap_spec::ids::{JobId, NodeName};
use neap_spec::text::listed;

use crate::decider::Decider;
use crate::state::{Event, FAILURES_TO_AVOID, NodeId, State};

/// A node is drained when this many launches in a row fail through its fault, for at least `USERS_TO_DRAIN` users. One
/// user's failures could all be that user's doing.
const FAULTS_TO_DRAIN: u32 = 3;
const USERS_TO_DRAIN: usize = 2;
/// A node is also drained after this many failures in a row of jobs that work elsewhere. Each user counts for at most
/// `FAILURES_TO_AVOID`.
const FAILURES_TO_DRAIN: u32 = 2 * FAILURES_TO_AVOID;

/// Call this after a task of the job has ended on `node`. It checks the user's other suspect nodes too, since a success
/// here may be the evidence that was missing against them.
pub fn drain_broken_nodes(decider: &mut Decider, job: JobId, node: NodeId) {
    let state = decider.state();
    let suspects = state.failures().of(&state.jobs()[&job].association().user, state.now()).map(|(node, _)| node);
    for node in suspects.filter(|&other| other != node).chain([node]).collect::<Vec<_>>() {
        let state = decider.state();
        if let Some(reason) = why_broken(state, node).filter(|_| !state.nodes()[node].drained) {
            drain_automatically(decider, state.nodes()[node].name.clone(), reason);
        }
    }
}

pub fn drain_automatically(decider: &mut Decider, node: NodeName, reason: String) {
    let summary = format!("{node} was drained: {reason}");
    decider.emit(Event::Drained { node: node.clone(), gpu: None, drained: true, reason: Some(reason) });
    decider.announce("drain", Some(node), summary);
}

fn why_broken(state: &State, id: NodeId) -> Option<String> {
    let (node, all) = (&state.nodes()[id], || state.failures().on(id));
    let last = || all().map(|(.., streak)| streak).max_by_key(|streak| streak.last).map(|streak| &streak.problem);
    if node.faults >= FAULTS_TO_DRAIN && node.faulted_users.len() >= USERS_TO_DRAIN {
        let (users, last) = (listed(node.faulted_users.iter().map(|user| &**user)), last()?);
        return Some(format!("{} launches in a row failed, for {users}; the last: {last}", node.faults));
    }
    let blamed = || all().filter(|&(_, count, streak)| count > 0 && streak.works_elsewhere);
    if blamed().map(|(_, count, _)| count.min(FAILURES_TO_AVOID)).sum::<u32>() < FAILURES_TO_DRAIN {
        return None;
    }
    let (count, users) = (blamed().map(|(_, count, _)| count).sum::<u32>(), listed(blamed().map(|(user, ..)| user)));
    Some(format!("{count} jobs in a row failed, for {users}, whose jobs succeed elsewhere; the last: {}", last()?))
}
