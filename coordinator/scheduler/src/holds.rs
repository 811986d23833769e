//! Which limits and quotas a demand would exceed. Refusing, holding and `why` all ask here.

use std::collections::BTreeMap;

use neap_policy::{Limit, Release};
use neap_protocol::api::{Excess, Hold};
use neap_spec::gpu_model::is_model;
use neap_spec::job::Association;
use neap_spec::states::Tier;

use crate::state::{Demand, Place, Scope, State, Total};

impl State {
    /// What placing a job with this demand would add towards a limit.
    pub(crate) fn needed(&self, demand: &Demand, limit: Limit) -> u64 {
        match limit {
            Limit::ActiveJobs | Limit::RunningJobs => 1,
            Limit::Nodes if demand.is_training() => demand.count.into(),
            Limit::Nodes => self.nodes.fewest_hosts(&demand.shape, demand.count.into()).unwrap_or(1),
            Limit::Cores => demand.cores(),
            Limit::Gpus => demand.gpus(),
        }
    }

    /// The job's own reasons to be held. Work that would give way to it is not counted.
    pub(crate) fn excesses(&self, association: &Association, demand: &Demand) -> Vec<Excess> {
        self.excesses_among(demand, &self.charges(association, demand, Total::holding(demand.tier)))
    }

    /// A limit on a GPU model holds a job only if the other models could never take it.
    pub(crate) fn excesses_among(&self, demand: &Demand, charges: &[Charge]) -> Vec<Excess> {
        let (models, mut over): (Vec<&Charge>, Vec<&Charge>) =
            charges.iter().filter(|charge| charge.is_over()).partition(|charge| charge.model().is_some());
        let bar_it = |charges: &[&Charge]| {
            !charges.is_empty() && self.never_fits(&barring(demand, charges.iter().copied())).is_some()
        };
        if bar_it(&models) {
            let (for_good, for_now): (Vec<_>, Vec<_>) = models.iter().partition(|each| each.needed > each.allowed);
            over.extend(if bar_it(&for_good) { for_good } else { for_now });
        }
        over.into_iter().map(Charge::as_excess).collect()
    }

    /// The limits and quotas that keep the demand off some GPU model, whether or not they hold it.
    pub(crate) fn model_excesses(&self, association: &Association, demand: &Demand) -> Vec<Excess> {
        let charges = self.charges(association, demand, Total::holding(demand.tier));
        charges.iter().filter(|charge| charge.model().is_some() && charge.is_over()).map(Charge::as_excess).collect()
    }

    /// Every limit and quota that placing the demand may count towards.
    pub(crate) fn charges<'a>(
        &'a self,
        association: &'a Association,
        demand: &'a Demand,
        total: Total,
    ) -> Vec<Charge<'a>> {
        let mut charges = Vec::new();
        for scope in self.scopes(association, demand.queue.as_deref()).filter(|&scope| self.may_use(demand, scope)) {
            let mut tally = None;
            for limit in Limit::HOLDING {
                let Some(allowed) = self.allowed(association, scope, limit) else { continue };
                let in_use = tally.get_or_insert_with(|| self.tally(association, scope, total)).used(limit);
                charges.push(Charge { scope, limit, bank: None, allowed, in_use, needed: self.needed(demand, limit) });
            }
        }
        if demand.is_firm() {
            let quota = |scope, bank, allowed, in_use| Charge {
                scope,
                limit: Limit::Gpus,
                bank: Some(bank),
                allowed,
                in_use,
                needed: demand.gpus(),
            };
            let whole = self.policy.quotas(&association.bank);
            charges.extend(whole.map(|(bank, most)| quota(Scope::Whole, bank, most, self.quota_used(bank))));
            for (bank, model, most) in self.policy.model_quotas(&association.bank) {
                if self.may_use(demand, Scope::Model(model)) {
                    charges.push(quota(Scope::Model(model), bank, most, self.model_quota_used(bank, model)));
                }
            }
        }
        charges
    }

    pub(crate) fn may_use(&self, demand: &Demand, scope: Scope) -> bool {
        let Scope::Model(text) = scope else { return true };
        let builds = self.nodes.builds().keys().filter(|build| build.capacity(&demand.shape) > 0);
        let mut models = builds.flat_map(|build| build.models());
        demand.shape.gpus > 0 && models.any(|model| is_model(model, text) && demand.shape.accepts(model))
    }

    /// Whether the registered nodes could take the demand on other GPU models than these.
    pub(crate) fn can_do_without(&self, demand: &Demand, models: &[impl AsRef<str>]) -> bool {
        let mut demand = demand.clone();
        demand.shape.barred_models.extend(models.iter().map(|model| model.as_ref().to_owned()));
        self.never_fits(&demand).is_none()
    }

    /// Whether it would fit once everything else had gone.
    pub(crate) fn could_run(&self, association: &Association, demand: &Demand) -> bool {
        !self.excesses(association, demand).iter().any(is_too_big_alone) && self.never_fits(demand).is_none()
    }

    pub(crate) fn quota_used(&self, bank: &str) -> u64 {
        self.quota_used.get(bank).copied().unwrap_or(0)
    }

    pub(crate) fn blockers(&self, association: &Association) -> Blockers {
        let mut blockers = Blockers::default();
        if self.policy.scheduling.release == Release::Any {
            return blockers;
        }
        let lines = self.accounts[association].lines.iter().filter(|(_, line)| !line.held.is_empty());
        let lines: Vec<_> = lines.filter(|(demand, _)| self.could_run(association, demand)).collect();
        let minimums: Vec<_> = lines.iter().filter(|(demand, _)| demand.tier == Tier::Minimum).collect();
        for (demand, first) in lines.iter().filter_map(|(demand, line)| Some((demand, line.held.first()?))) {
            let mut charges = self.charges(association, demand, Total::holding(demand.tier));
            // Guaranteed training has the earlier pass, and must not use it to overtake an older held minimum.
            for (minimum, line) in minimums.iter().filter(|_| demand.tier == Tier::Guaranteed) {
                let older = line.held.by_terms().map(|places| places.range(..first).count() as u64).sum();
                for theirs in self.charges(association, minimum, Total::HoldingGuaranteed) {
                    for charge in charges.iter_mut().filter(|charge| charge.key() == theirs.key()) {
                        charge.in_use = charge.in_use.saturating_add(theirs.needed.saturating_mul(older));
                    }
                }
            }
            blockers.add(demand, first, self.excesses_among(demand, &charges));
        }
        blockers
    }
}

/// The first held jobs that do not fit, and so keep the association's later ones from being released.
#[derive(Default)]
pub struct Blockers(BTreeMap<(bool, Need), Place>);

/// What a blocker is short of. It keeps back only the jobs that need the same.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Need {
    Whole,
    Queue(String),
    Models(Vec<String>),
}

impl Blockers {
    fn add(&mut self, demand: &Demand, place: Place, excesses: Vec<Excess>) {
        let models: Vec<String> = excesses.iter().filter_map(|excess| excess.gpu_model.clone()).collect();
        let others = excesses.into_iter().filter(|excess| excess.gpu_model.is_none());
        let needs = others.map(|excess| excess.queue.map_or(Need::Whole, Need::Queue));
        for need in needs.chain((!models.is_empty()).then_some(Need::Models(models))) {
            self.0.entry((demand.is_firm(), need)).and_modify(|first| *first = place.min(*first)).or_insert(place);
        }
    }

    pub fn of(&self, state: &State, demand: &Demand) -> Option<Place> {
        let binds = |(is_firm, need): &(bool, Need)| match need {
            // Preemptible training would give way to the very jobs that it kept back.
            _ if demand.is_firm() && !is_firm => false,
            Need::Whole => true,
            Need::Queue(queue) => demand.queue.as_deref() == Some(queue),
            Need::Models(models) => !state.can_do_without(demand, models),
        };
        self.0.iter().filter(|(key, _)| binds(key)).map(|(_, &place)| place).min()
    }
}

/// What a demand adds to one limit or quota.
#[derive(Clone, Copy)]
pub struct Charge<'a> {
    pub scope: Scope<'a>,
    pub limit: Limit,
    /// The bank that sets it, for a quota.
    pub bank: Option<&'a str>,
    pub allowed: u64,
    pub in_use: u64,
    pub needed: u64,
}

impl<'a> Charge<'a> {
    fn key(&self) -> (Scope<'a>, Limit, Option<&'a str>) {
        (self.scope, self.limit, self.bank)
    }

    pub fn model(&self) -> Option<&'a str> {
        if let Scope::Model(model) = self.scope { Some(model) } else { None }
    }

    /// A demand that adds nothing exceeds nothing, even where a lowered limit is exceeded already.
    pub fn is_over(&self) -> bool {
        let Self { allowed, in_use, needed, .. } = *self;
        needed > 0 && in_use.saturating_add(needed) > allowed
    }

    pub fn as_excess(&self) -> Excess {
        let Self { allowed, in_use, needed, .. } = *self;
        let key = if self.bank.is_some() { "gpu_quota" } else { self.limit.key() };
        Excess {
            limit: format!("{key}{}", if self.model().is_some() { "_by_model" } else { "" }),
            bank: self.bank.map(str::to_owned),
            queue: if let Scope::Queue(queue) = self.scope { Some(queue.to_owned()) } else { None },
            gpu_model: self.model().map(str::to_owned),
            allowed,
            in_use,
            needed,
        }
    }
}

/// The demand, kept off the GPU models of these charges.
pub fn barring<'a>(demand: &Demand, charges: impl Iterator<Item = &'a Charge<'a>>) -> Demand {
    let mut demand = demand.clone();
    demand.shape.barred_models.extend(charges.filter_map(Charge::model).map(str::to_owned));
    demand
}

pub fn is_too_big_alone(excess: &Excess) -> bool {
    excess.needed > excess.allowed
}

pub fn hold_for(excess: &Excess) -> Hold {
    match &excess.bank {
        Some(_) => Hold::BankQuota,
        None if excess.limit == Limit::RunningJobs.key() => Hold::MaxRunningJobs,
        None => Hold::MaxResources,
    }
}

/// `max_cores is 8`.
pub fn describe_limit(excess: &Excess) -> String {
    format!("{} is {}", name_limit(excess), excess.allowed)
}

pub fn name_limit(excess: &Excess) -> String {
    let parts = [(" for ", &excess.gpu_model), (" of the bank ", &excess.bank), (" in the queue ", &excess.queue)];
    let parts = parts.into_iter().filter_map(|(words, name)| Some(format!("{words}{}", name.as_ref()?)));
    parts.fold(excess.limit.clone(), |text, part| text + &part)
}
