//! `neap update` for training: a new time limit, or a new `--nice`.

use std::time::Duration;

use neap_protocol::api::Update;
use neap_spec::ids::JobId;
use neap_spec::job::Work;
use neap_spec::request::{JobRequest, Purpose};
use neap_spec::units::format_seconds;

use super::changes::too_late;
use super::resolve::{join_queue, parse_time_limit};
use crate::decider::Decider;
use crate::refusal::Refusal;
use crate::round::{LimitReservations, ReleaseEstimates};
use crate::state::{Event, Job, State};

/// Whether a longer time limit may delay other jobs, whose reservations rest on the old one.
#[derive(Clone, Copy, PartialEq)]
pub enum Leeway {
    KeepPromises,
    /// Only an administrator may do this.
    MayDelayOthers,
}

/// Changes a job, or all of an array's unfinished elements, or nothing.
pub fn amend(
    decider: &mut Decider,
    reserved_limits: &LimitReservations,
    id: JobId,
    asked: &Update,
    leeway: Leeway,
) -> Result<(), Refusal> {
    Purpose::Update.check(&asked.request).map_err(Refusal::Invalid)?;
    let JobRequest { time, nice, .. } = asked.request.clone();
    let has_other_options = asked.request.given().any(|field| field != "time" && field != "nice");
    if has_other_options || asked.caller.is_some() || asked.below_minimum || time.is_none() && nice.is_none() {
        return Err(Refusal::Conflict(format!(
            "job {id} is a training job, so only its --time and --nice can be updated; for more, submit another"
        )));
    }
    if decider.state().jobs()[&id].is_over() {
        return Err(too_late(decider.state(), id, "update"));
    }
    let time_limit = time.as_deref().map(parse_time_limit).transpose().map_err(Refusal::Invalid)?;
    let mut jobs = decider.state().live_elements(id, |element| !element.is_over());
    jobs.push(id);
    if let Some(limit) = time_limit {
        let estimates = &mut ReleaseEstimates::new();
        let check = |job: &JobId| {
            check_time_limit(decider.state(), reserved_limits, &decider.state().jobs()[job], limit, leeway, estimates)
        };
        jobs.iter().try_for_each(check).map_err(Refusal::Conflict)?;
    }
    jobs.into_iter().for_each(|job| decider.emit(Event::Amended { job, time_limit, nice }));
    Ok(())
}

fn check_time_limit(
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
