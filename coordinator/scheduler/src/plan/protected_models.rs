//! Steers a job away from a GPU model whose limit a starving job needs, if the job can run on another.

use neap_spec::job::Association;

use crate::state::{Demand, Job, Place, State, Total};
use crate::{limits, priority};

/// The limited GPU models that this job leaves to an earlier, starving job. Empty if it cannot run without them.
pub fn models_kept_for_starving<'a>(state: &'a State, job: &'a Job) -> Vec<&'a str> {
    let association = job.association();
    if limits::limited_models(state, association).next().is_none() || !job.demand().is_firm() {
        return Vec::new();
    }
    let (demand, mut left) = (job.demand(), Vec::new());
    let charges = limits::checks(state, association, &demand, Total::HoldingGuaranteed);
    for (charge, model) in charges.iter().filter_map(|charge| Some((charge, charge.model()?))) {
        let needs_it = |theirs: &Demand, first: Place| {
            let (senior, room) = (&state.jobs()[&first.job], charge.allowed.saturating_sub(charge.in_use));
            let is_short = theirs.gpus() > room;
            let is_gathering = state.has_reservation(senior.id) && theirs.gpus() + charge.needed > room;
            let limited: Vec<&str> = limits::limited_models(state, senior.association()).collect();
            (is_short || is_gathering)
                && priority::starving_at(state, senior) <= state.now()
                && theirs.gpus() <= charge.allowed
                && limits::may_use(state, theirs, charge.scope)
                && !limits::fits_without_models(state, theirs, &limited)
        };
        let shares_it = |owner: &&Association| match charge.bank {
            Some(bank) => state.policy().lineage(&owner.bank).any(|each| each == bank),
            None => *owner == association,
        };
        let lines = state.index().waiting.iter().filter(shares_it).flat_map(|owner| &state.accounts()[owner].lines);
        let mut firsts = lines.filter(|(theirs, _)| theirs.is_firm()).flat_map(|(theirs, line)| {
            line.held.firsts().chain(line.queued.firsts()).map(move |(_, first)| (theirs, first))
        });
        if firsts.any(|(theirs, first)| first < job.place() && needs_it(theirs, first)) {
            left.push(limits::limited_models(state, association).find(|each| *each == model).expect("it has a charge"));
        }
    }
    let demand = limits::without_models_of(&demand, charges.iter().filter(|charge| charge.is_over()));
    if limits::fits_without_models(state, &demand, &left) { left } else { Vec::new() }
}
