//! Starts placed work once the room promised to it is really free, and withdraws plans that no longer hold.

use super::earmarks::Earmarks;
use super::ports::choose_ports;
use crate::decider::Decider;
use crate::plan::{self, Request};
use crate::state::{Event, Launch, LaunchId, Phase, ReclaimLevel, Sharer, State, Task, TaskPhase};

/// A job whose first launch is withdrawn returns to its position in the queue, and the passes plan it again.
pub fn withdraw_outdated_plans(decider: &mut Decider) {
    for id in pending_launches(decider.state()) {
        let state = decider.state();
        // Withdrawing a job's first launch removes its other launches too.
        let launch = state.launches().get(&id);
        if launch.is_some_and(|launch| has_lost_its_room(state, launch) || waits_needlessly(state, launch)) {
            decider.emit(Event::Withdrawn { launch: id });
        }
    }
}

pub fn start_ready_launches(decider: &mut Decider, port_offset: u16) {
    let mut earmarks = None;
    for id in pending_launches(decider.state()) {
        let state = decider.state();
        let launch = &state.launches()[&id];
        if launch.not_before > state.now() {
            decider.wake_by(launch.not_before);
        } else if is_unobstructed(state, id, launch)
            && earmarks.get_or_insert_with(|| Earmarks::of_preemptors(state)).admit(state, id)
        {
            decider.emit(Event::Started { launch: id, ports: choose_ports(state, port_offset, launch) });
        }
    }
}

fn pending_launches(state: &State) -> Vec<LaunchId> {
    state.launches().keys().copied().collect()
}

fn has_lost_its_room(state: &State, launch: &Launch) -> bool {
    // The policy may have changed since, and a crashed replica's successor is planned where that one was.
    let is_beside_a_stranger = |task: &Task| {
        let strangers = |(_, owner)| state.nodes()[task.node].sharers.strangers(owner, |each| each.is_promised);
        state.spec(task.job).shape.share().map(strangers).is_some_and(|gpus| gpus.overlaps(task.resources.slots()))
    };
    state.tasks_in(launch).any(|task| !state.is_in_service(task) || is_beside_a_stranger(task))
}

/// Whether another version of the job is starting on the node. A list of commands carries only one program per job.
fn starts_beside_another_version(state: &State, task: &Task) -> bool {
    let is_rival = |other: &Task| other.job == task.job && other.replica.version != task.replica.version;
    state.tasks_on(task.node).any(|other| other.phase == TaskPhase::Starting && is_rival(other))
}

/// Whether training with no victims of its own waits out another job's grace, while other nodes have become idle.
///
/// It is moved only once, since a filter may deny it those nodes when it is queued again.
fn waits_needlessly(state: &State, launch: &Launch) -> bool {
    let job = &state.jobs()[&launch.job];
    let must_wait = |task: &Task| !state.nodes()[task.node].unoccupied().covers(task.resources);
    job.is_training()
        && !job.has_moved
        && launch.after.is_empty()
        && state.tasks_in(launch).any(must_wait)
        && plan::has_room_for(state, &Request::job(state, job), ReclaimLevel::Idle)
}

fn is_unobstructed(state: &State, id: LaunchId, launch: &Launch) -> bool {
    let job = &state.jobs()[&launch.job];
    (job.placed_by == id || job.phase == Phase::Started)
        && state.victims_left(launch).next().is_none()
        && (job.model.latest == 0 || !state.tasks_in(launch).any(|task| starts_beside_another_version(state, task)))
        && !state.tasks_in(launch).any(|task| waits_for_gpus(state, task))
}

/// Whether a stopping task still has one of the task's GPUs, or is on it and may not be beside it.
fn waits_for_gpus(state: &State, task: &Task) -> bool {
    let node = &state.nodes()[task.node];
    let is_stopping = |each: &Sharer| each.is_occupying && !each.is_promised;
    let strangers = state.spec(task.job).shape.share().map(|(_, owner)| node.sharers.strangers(owner, is_stopping));
    !node.occupied.leaves_gpus_for(&task.resources)
        || strangers.is_some_and(|gpus| gpus.overlaps(task.resources.slots()))
}
