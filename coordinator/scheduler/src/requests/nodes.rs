//! Draining and removing nodes.

use neap_spec::job::MAX_COMMENT_LENGTH;
use neap_spec::units::Time;

use crate::decider::Decider;
use crate::refusal::Refusal;
use crate::reports;
use crate::round::Context;
use crate::state::{Event, NodeId, State};

/// Drains or undrains `target`, which is `NODE`, or `NODE:GPU` with the GPU's index or UUID. Without a
/// `reason`, a drain keeps the one that it had.
pub fn set_drained(
    decider: &mut Decider,
    target: &str,
    drained: bool,
    reason: Option<String>,
) -> Result<NodeId, Refusal> {
    let (name, gpu) = target.split_once(':').map_or((target, None), |(name, gpu)| (name, Some(gpu)));
    let id = find_node(decider.state(), name)?;
    let node = &decider.state().nodes()[id];
    let find_gpu = |gpu: &str| {
        let found = node.present_gpus().find(|each| each.uuid == gpu || each.index.to_string() == gpu);
        let unknown = || Refusal::Unknown(format!("{name} has no GPU {gpu:?}; `neap nodes --gpus` lists them"));
        found.map(|gpu| gpu.uuid.clone()).ok_or_else(unknown)
    };
    let gpu = gpu.map(find_gpu).transpose()?;
    let slot = gpu.as_ref().and_then(|uuid| node.slots.iter().find(|slot| slot.gpu.uuid == *uuid));
    let reason = check_reason(reason)?.or(slot.map_or(&node.drain_reason, |slot| &slot.drain_reason).clone());
    decider.emit(Event::Drained { node: node.name.clone(), gpu, drained, reason: reason.filter(|_| drained) });
    Ok(id)
}

/// Plans a drain by the wall clock. Until then, the node takes only training whose time limit ends before the drain.
pub fn plan_drain(decider: &mut Decider, name: &str, at: Time, reason: Option<String>) -> Result<NodeId, Refusal> {
    if name.contains(':') {
        return Err(Refusal::Invalid("--at is for a whole node; leave out the GPU, or drain it now".to_owned()));
    }
    let id = find_node(decider.state(), name)?;
    let (node, now) = (&decider.state().nodes()[id], decider.state().wall_time());
    if node.drained {
        return Err(Refusal::Conflict(format!("{name} is drained already; to use it until then, undrain it first")));
    }
    if at < now {
        let (at, now) = (at.rfc3339(), now.rfc3339());
        return Err(Refusal::Invalid(format!("{at} is past, as it is now {now}; leave out --at to drain at once")));
    }
    decider.emit(Event::DrainPlanned { node: node.name.clone(), at, reason: check_reason(reason)? });
    Ok(id)
}

/// Removes a node. If it `is_silent`, its tasks are written off, at once or when their leases end. With `force`, the
/// caller vouches that nothing runs there.
pub fn remove_node(
    decider: &mut Decider,
    context: &mut Context,
    name: &str,
    is_silent: bool,
    force: bool,
) -> Result<(), Refusal> {
    let known = name.to_owned().try_into().ok().and_then(|name| decider.state().nodes().find(&name));
    let id = known.map_or_else(|| find_node(decider.state(), name), Ok)?;
    if let Some(task) = decider.state().tasks_on(id).find(|task| task.is_occupying() && !is_silent && !force) {
        return Err(Refusal::Conflict(format!(
            "{name} is still running job {}; `neap drain {name}`, and let its jobs end or cancel them",
            task.job
        )));
    }
    if !decider.state().nodes()[id].removed {
        decider.emit(Event::NodeRemoved { node: decider.state().nodes()[id].name.clone() });
    }
    reports::write_off(decider, context, id, "the node was removed", |state, task| {
        force || state.lease_of(task).is_none()
    });
    Ok(())
}

pub fn check_reason(reason: Option<String>) -> Result<Option<String>, Refusal> {
    match reason.map(|reason| reason.trim().to_owned()).filter(|reason| !reason.is_empty()) {
        Some(reason) if reason.len() > MAX_COMMENT_LENGTH || reason.contains(char::is_control) => {
            Err(Refusal::Invalid(format!("a reason is one line of at most {MAX_COMMENT_LENGTH} bytes; shorten it")))
        }
        reason => Ok(reason),
    }
}

pub fn find_node(state: &State, name: &str) -> Result<NodeId, Refusal> {
    let id = name.to_owned().try_into().ok().and_then(|name| state.nodes().find(&name));
    id.filter(|&id| !state.nodes()[id].removed)
        .ok_or_else(|| Refusal::Unknown(format!("there is no node {name:?}; `neap nodes` lists them")))
}
