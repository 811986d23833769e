//! Writes off the tasks on nodes that do not report. The caller measures the silence, and judges whether to trust it.

use std::time::Duration;

use neap_spec::exit::{Exit, ExitCause};
use neap_spec::ids::{NodeName, TaskId};
use neap_spec::states::Tier;
use neap_spec::units::format_seconds;

use super::exits::task_ended;
use super::nodes::{set_absent, set_silent};
use crate::decider::Decider;
use crate::plan;
use crate::round::{self, Context};
use crate::state::{Demand, NodeId, ReclaimLevel, State, Task};

/// Writes off the tasks that are due, on a node that has neither reported nor had a lease renewed for `silence`.
pub fn write_off_silent(decider: &mut Decider, context: &mut Context, name: &NodeName, silence: Duration) {
    let Some(node) = decider.state().nodes().find(name) else { return };
    set_silent(decider, name);
    let is_long = silence >= decider.state().policy().scheduling.node_lost_after;
    let reason = format!("no report for {}", format_seconds(silence));
    write_off(decider, context, node, &reason, |state, task| match state.lease_of(task) {
        Some(lease) => silence >= lease,
        None => is_long || is_replaceable(state, task),
    });
    if is_long {
        set_absent(decider, name, true);
    }
}

pub fn write_off(
    decider: &mut Decider,
    context: &mut Context,
    node: NodeId,
    reason: &str,
    is_due: impl Fn(&State, &Task) -> bool,
) {
    let tasks: Vec<TaskId> = decider.state().nodes()[node].tasks.iter().copied().collect();
    for id in tasks {
        if decider.state().tasks().get(&id).is_some_and(|task| task.is_occupying() && is_due(decider.state(), task)) {
            task_ended(decider, id, Exit::without_code(ExitCause::NodeLost, format!("node-lost: {reason}")));
            // Place each replacement at once, so that its room is not counted for the next task too.
            round::run(decider, context);
        }
    }
}

/// Whether a replica on a silent node can be replaced now. If not, it is left alone, since it may still be serving.
fn is_replaceable(state: &State, task: &Task) -> bool {
    let job = &state.jobs()[&task.job];
    let has_room = || {
        // A replica that spans nodes can have its room on the others again.
        let kept: Vec<NodeId> =
            state.nodes_of_replica(task).filter(|&node| state.nodes()[node].takes_tasks()).collect();
        let lost = job.span().saturating_sub(kept.len() as u32).max(1);
        let demand = Demand { count: lost, span: lost, ..Demand::one_replica(job, task.tier) };
        let level = ReclaimLevel::within_reach_of(task.tier);
        plan::has_room_within(state, &demand, level, |node| u64::from(!kept.contains(&node)))
    };
    let is_spare =
        task.tier == Tier::Minimum && job.surplus.iter().any(|surplus| state.is_all_online(&state.tasks()[surplus]));
    job.is_inference() && (!task.is_promised() || is_spare || has_room())
}
