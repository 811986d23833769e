//! Works out and checks a training job's new time limit.

use std::time::Duration;

use neap_spec::ids::JobId;
use neap_spec::job::Work;
use neap_spec::units::{format_duration, format_seconds, parse_duration};

use super::resolve::{join_queue, parse_time_limit};
use crate::round::{LimitReservations, ReleaseEstimates};
use crate::state::{AdvanceReservation, Job, State};

/// Whether a longer time limit may delay other jobs, whose reservations rest on the old one.
#[derive(Clone, Copy, PartialEq)]
pub enum Leeway {
    KeepPromises,
    /// Only an administrator may do this.
    MayDelayOthers,
}

/// Reads a time limit, or with `+` or `-` before it, a change to the job's.
pub fn new_time_limit(job: &Job, text: &str) -> Result<Duration, String> {
    let Some(change) = text.strip_prefix(['+', '-']).map(parse_duration).transpose()? else {
        return parse_time_limit(text);
    };
    let id = job.id;
    let old =
        job.time_limit().ok_or_else(|| format!("job {id} has no time limit to change; give one, like --time 6h"))?;
    let new = if text.starts_with('+') { old + change } else { old.saturating_sub(change) };
    if new.is_zero() {
        return Err(format!("job {id}'s time limit is only {}; take less off it", format_duration(old)));
    }
    // This refuses a sum that is too long.
    parse_time_limit(&format_duration(new))
}

pub fn check_time_limit(
    state: &State,
    reserved_limits: &LimitReservations,
    job: &Job,
    limit: Duration,
    leeway: Leeway,
    estimates: &mut ReleaseEstimates,
) -> Result<(), String> {
    let id = job.id;
    if let Some((name, queue)) = job.spec.queue.as_deref().and_then(|name| state.policy().queues.get_key_value(name)) {
        let mut work = Work::Training { nodes: 1, preemptible: false, time_limit: Some(limit) };
        join_queue(name, queue, &mut job.spec.shape.clone(), &mut work)?;
    }
    if !job.is_placed() {
        return Ok(());
    }
    let end = job.began() + limit;
    if end <= state.now() {
        let run = format_seconds(state.now().since(job.began()));
        return Err(format!("job {id} has run for {run} already; give it longer than that, or cancel it"));
    }
    if leeway == Leeway::MayDelayOthers || job.time_limit().is_none_or(|old| limit <= old) {
        return Ok(());
    }
    let refusal = |cause: String| Err(format!("job {id} would then {cause}; ask for less, or ask an administrator"));
    for task in state.tasks_of(job) {
        let node = &state.nodes()[task.node].name;
        let drain = state.planned_drains().get(&task.node);
        if let Some(at) = drain.filter(|&&at| state.to_wall_clock(end) + job.spec.grace > at) {
            return refusal(format!("run past the drain of {node} at {}", at.rfc3339()));
        }
        let runs_into = |each: &AdvanceReservation| {
            job.tier().is_guaranteed()
                && each.nodes.contains(node)
                && state.to_wall_clock(end) + job.spec.grace > each.from
                && !each.is_for(state, job.association())
        };
        if let Some((name, each)) = state.advance_reservations().iter().find(|(_, each)| runs_into(each)) {
            return refusal(format!("run into the reservation {name}, which has {node} from {}", each.from.rfc3339()));
        }
        let is_binding =
            |holder: &JobId| state.jobs()[holder].demand().is_non_preemptible() == job.demand().is_non_preemptible();
        let mut reservations = state.reservations().iter().filter(|(holder, _)| is_binding(holder));
        if let Some((holder, _)) =
            reservations.find(|(_, each)| each.tasks_by_node.contains_key(&task.node) && end > each.start)
        {
            return refusal(format!("delay job {holder}, which has reserved {node}"));
        }
    }
    let conflicts = reserved_limits.conflicts(state, job, estimates);
    match conflicts
        .iter()
        .find(|conflict| conflict.holder < job.queue_position() && state.is_held(&state.jobs()[&conflict.holder.job]))
    {
        Some(conflict) => refusal(format!("delay job {}, which has been held since before it", conflict.holder.job)),
        None => Ok(()),
    }
}
