//! Turns gateways' reports into what `round::turns` needs: which models are awaited, and which are idle.

use std::collections::BTreeMap;
use std::time::Duration;

use neap_spec::ids::JobId;
use neap_spec::units::Time;

use crate::decider::Decider;
use crate::state::ServingEvent;

/// A model is idle once it has had no request for as long as it takes to load, within these bounds. A client's pause
/// between two requests then costs no reload.
const SHORTEST_QUIET: Duration = Duration::from_secs(1);
const LONGEST_QUIET: Duration = Duration::from_secs(10);

/// Since when each model without a minimum has had no requests. It is not stored: a new leader only takes a few
/// seconds longer to find a model idle.
pub type QuietModels = BTreeMap<JobId, Time>;

/// A count of 0 is believed only if it `is_complete`.
pub fn note_demand(decider: &mut Decider, quiet: &mut QuietModels, requests: &BTreeMap<JobId, u32>, is_complete: bool) {
    let (state, earlier) = (decider.state(), std::mem::take(quiet));
    let models: Vec<JobId> = state.models().collect();
    let mut events = Vec::new();
    for job in models.iter().map(|job| &state.jobs()[job]) {
        let (turn, has_requests) = (&job.model.turn, requests.get(&job.id).is_some_and(|&count| count > 0));
        let is_served = state.replicas_of(job).any(|task| state.is_ready(task));
        let is_awaited = job.takes_turns() && has_requests && !is_served;
        if is_awaited != turn.awaited_since.is_some() && (has_requests || is_complete) {
            events.push(ServingEvent::Awaited { job: job.id, is_awaited });
        }
        if has_requests && turn.is_idle {
            events.push(ServingEvent::Idled { job: job.id, is_idle: false });
        }
        let has_loaded = turn.ready_at.is_some() || is_served;
        if job.takes_turns() && has_loaded && !job.surplus.is_empty() && !has_requests && is_complete {
            quiet.insert(job.id, earlier.get(&job.id).copied().unwrap_or(state.now()));
        }
    }
    events.into_iter().for_each(|event| decider.emit(event));
    // Otherwise the journal would record every pause in every model's traffic.
    if !models.iter().any(|job| decider.state().waits_for_turn_since(&decider.state().jobs()[job]).is_some()) {
        return;
    }
    for (&job, &since) in quiet.iter() {
        let turn = &decider.state().jobs()[&job].model.turn;
        let needed = turn.loading_time.unwrap_or_default().clamp(SHORTEST_QUIET, LONGEST_QUIET);
        if !turn.is_idle && since.max(turn.ready_at.unwrap_or(since)) + needed <= decider.state().now() {
            decider.emit(ServingEvent::Idled { job, is_idle: true });
        }
    }
}
