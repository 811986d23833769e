//! With ordered release, a held job that does not fit keeps the later held jobs of its association waiting.

use std::collections::BTreeMap;

use neap_policy::Release;
use neap_protocol::api::Excess;
use neap_spec::job::Association;
use neap_spec::states::Tier;

use super::checks::{checks, could_ever_run, excesses_among, fits_without_models};
use crate::state::{Demand, QueuePosition, State, UsageBasis};

pub fn blockers(state: &State, association: &Association) -> Blockers {
    let mut blockers = Blockers::default();
    if state.policy().scheduling.release == Release::Any {
        return blockers;
    }
    let classes = state.accounts()[association].classes.iter().filter(|(_, class)| !class.held.is_empty());
    let classes: Vec<_> = classes.filter(|(demand, _)| could_ever_run(state, association, demand)).collect();
    let minimums: Vec<_> = classes.iter().filter(|(demand, _)| demand.tier == Tier::Minimum).collect();
    for (demand, first) in classes.iter().filter_map(|(demand, class)| Some((demand, class.held.first()?))) {
        let mut own = checks(state, association, demand, UsageBasis::holding(demand.tier));
        // Guaranteed training is placed in an earlier pass, which must not let it overtake an older held minimum.
        for (minimum, class) in minimums.iter().filter(|_| demand.tier == Tier::Guaranteed) {
            let older = class.held.subclasses().map(|positions| positions.range(..first).count() as u64).sum();
            for theirs in checks(state, association, minimum, UsageBasis::HoldingGuaranteed) {
                for check in own.iter_mut().filter(|check| check.key() == theirs.key()) {
                    check.in_use = check.in_use.saturating_add(theirs.needed.saturating_mul(older));
                }
            }
        }
        blockers.add(demand, first, excesses_among(state, demand, &own));
    }
    blockers
}

/// An association's earliest held jobs that do not fit, by whether they are non-preemptible and by scope.
#[derive(Default)]
pub struct Blockers(BTreeMap<(bool, BlockedScope), QueuePosition>);

/// The scope of the limit that a blocker exceeds. It blocks only jobs that need the same scope.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum BlockedScope {
    Whole,
    Queue(String),
    Models(Vec<String>),
}

impl Blockers {
    fn add(&mut self, demand: &Demand, position: QueuePosition, excesses: Vec<Excess>) {
        let models: Vec<String> = excesses.iter().filter_map(|excess| excess.gpu_model.clone()).collect();
        let others = excesses.into_iter().filter(|excess| excess.gpu_model.is_none());
        let scopes = others.map(|excess| excess.queue.map_or(BlockedScope::Whole, BlockedScope::Queue));
        for scope in scopes.chain((!models.is_empty()).then_some(BlockedScope::Models(models))) {
            self.0
                .entry((demand.is_non_preemptible(), scope))
                .and_modify(|first| *first = position.min(*first))
                .or_insert(position);
        }
    }

    /// The earliest blocker of jobs with this demand.
    pub fn of(&self, state: &State, demand: &Demand) -> Option<QueuePosition> {
        let blocks = |(is_non_preemptible, scope): &(bool, BlockedScope)| match scope {
            // Preemptible training does not block the jobs that could preempt it.
            _ if demand.is_non_preemptible() && !is_non_preemptible => false,
            BlockedScope::Whole => true,
            BlockedScope::Queue(queue) => demand.queue.as_deref() == Some(queue),
            BlockedScope::Models(models) => !fits_without_models(state, demand, models),
        };
        self.0.iter().filter(|(key, _)| blocks(key)).map(|(_, &position)| position).min()
    }
}
