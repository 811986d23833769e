//! Steers a job away from a GPU model whose limit a starving job needs, if the job can run on another.

use neap_spec::job::Association;

use crate::state::{Demand, Job, QueuePosition, State, UsageBasis};
use crate::{limits, priority};

/// The limited GPU models that this job leaves to an earlier, starving job. Empty if it cannot run without them.
pub fn models_kept_for_starving<'a>(state: &'a State, job: &'a Job) -> Vec<&'a str> {
    let association = job.association();
    if limits::limited_models(state, association).next().is_none() || !job.demand().is_non_preemptible() {
        return Vec::new();
    }
    let (demand, mut kept) = (job.demand(), Vec::new());
    let checks = limits::checks(state, association, &demand, UsageBasis::HoldingGuaranteed);
    for (check, model) in checks.iter().filter_map(|check| Some((check, check.model()?))) {
        let needs_model = |theirs: &Demand, first: QueuePosition| {
            let (starving, room) = (&state.jobs()[&first.job], check.allowed.saturating_sub(check.in_use));
            let charge = theirs.shape.gpu_charge().times(theirs.count.into()).0;
            let is_short = charge > room;
            let is_reserving = state.has_reservation(starving.id) && charge + check.needed > room;
            let limited: Vec<&str> = limits::limited_models(state, starving.association()).collect();
            (is_short || is_reserving)
                && priority::starving_at(state, starving) <= state.now()
                && charge <= check.allowed
                && limits::could_count_towards(state, theirs, check.scope)
                && !limits::fits_without_models(state, theirs, &limited)
        };
        let is_counted = |owner: &&Association| check.covers(state, association, owner);
        let classes =
            state.index().waiting.iter().filter(is_counted).flat_map(|owner| &state.accounts()[owner].classes);
        let mut heads = classes.filter(|(theirs, _)| theirs.is_non_preemptible()).flat_map(|(theirs, class)| {
            class.held.heads().chain(class.queued.heads()).map(move |(_, first)| (theirs, first))
        });
        if heads.any(|(theirs, first)| first < job.queue_position() && needs_model(theirs, first)) {
            // Looked up again, since `model` borrows from `demand`.
            kept.extend(limits::limited_models(state, association).find(|each| *each == model));
        }
    }
    let demand = limits::without_models_of(&demand, checks.iter().filter(|check| check.is_over()));
    if limits::fits_without_models(state, &demand, &kept) { kept } else { Vec::new() }
}
