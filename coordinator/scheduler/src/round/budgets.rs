//! Notices when a budget is spent, and when it no longer is. `holds` does the rest.

use std::time::Duration;

use neap_spec::amount::Amount;
use neap_spec::units::Time;

use crate::decider::Decider;
use crate::state::{BudgetUse, Event, HOUR_MS, State, TICK};

/// The shortest time between two reviews, and so the longest that a spent budget goes unnoticed.
const MIN_INTERVAL: Duration = Duration::from_secs(1);

/// When to add up the budgets again. That visits much usage, so most rounds must skip it.
#[derive(Clone, Default)]
pub struct BudgetReview {
    /// No budget can change before this time, whatever starts on `gpus` GPUs.
    safe_until: Time,
    gpus: u64,
    /// When one changes if nothing starts or ends.
    expected: Option<Time>,
    /// The [`Decider::generation`] of the last review, or `None` if the policy has no budget.
    generation: Option<u64>,
}

impl BudgetReview {
    pub fn run(&mut self, decider: &mut Decider) {
        let has_grown = self.generation.is_some() && all_gpus(decider.state()) > self.gpus;
        if !std::mem::take(&mut decider.touched_mut().budgets) && !has_grown && decider.state().now() < self.safe_until
        {
            return;
        }
        let (state, now) = (decider.state(), decider.state().now());
        let (budgets, spent) = (state.budget_use(), state.spent_budgets().clone());
        self.gpus = all_gpus(state);
        let renewal = budgets.keys().any(|id| id.is_monthly).then(|| now + state.next_month().since(state.wall_time()));
        let first_change = |rate: &dyn Fn(&BudgetUse) -> Amount| {
            let running = budgets.values().filter(|each| each.used_ms < each.allowed_ms && rate(each).0 > 0);
            let left = |each: &BudgetUse| ((each.allowed_ms - each.used_ms) as f64 / rate(each).as_f64()).ceil() as u64;
            running.map(|each| now + Duration::from_millis(left(each)).max(MIN_INTERVAL)).chain(renewal).min()
        };
        self.expected = first_change(&|each| each.rate);
        self.safe_until = first_change(&|_| Amount::whole(self.gpus)).into_iter().fold(now + TICK, Time::min);
        for budget in spent.iter().filter(|&id| budgets.get(id).is_none_or(|each| each.used_ms < each.allowed_ms)) {
            decider.emit(Event::BudgetSpent { budget: budget.clone(), is_spent: false });
        }
        for (budget, each) in
            budgets.iter().filter(|&(id, each)| each.used_ms >= each.allowed_ms && !spent.contains(id))
        {
            decider.emit(Event::BudgetSpent { budget: budget.clone(), is_spent: true });
            let (owner, key, hours) = (budget.owner(), budget.key(), each.allowed_ms as f64 / HOUR_MS);
            decider.announce("budget-spent", None, format!("the budget of {owner} is spent: {key} is {hours}"));
        }
        self.generation = (!budgets.is_empty()).then_some(decider.generation());
    }

    /// Call this at the end of a round, which may have started work.
    pub fn next_review(&self, decider: &Decider) -> Option<Time> {
        if self.generation? == decider.generation() { self.expected } else { Some(self.safe_until) }
    }
}

fn all_gpus(state: &State) -> u64 {
    state.nodes().node_types().iter().map(|(node_type, nodes)| node_type.gpus().len() as u64 * nodes).sum()
}
