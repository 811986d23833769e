//! Budgets of guaranteed GPU-hours.

use neap_spec::job::Association;
use serde::{Deserialize, Serialize};

use crate::Policy;

/// The budgets of a bank, together with the banks below it, or of an association.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Budgets {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub monthly_gpu_hours: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub total_gpu_hours: Option<f64>,
}

/// Identifies one budget. The journal stores this type.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct BudgetId {
    pub bank: String,
    /// `None` for the bank's own budget.
    pub user: Option<String>,
    /// Whether it starts afresh with each calendar month, in UTC.
    pub is_monthly: bool,
}

impl BudgetId {
    /// The budget's name in the policy file.
    pub fn key(&self) -> &'static str {
        if self.is_monthly { "monthly_gpu_hours" } else { "total_gpu_hours" }
    }

    /// `the bank ml`, or `alice in the bank ml`.
    pub fn owner(&self) -> String {
        format!("{}the bank {}", self.user.as_ref().map(|user| format!("{user} in ")).unwrap_or_default(), self.bank)
    }
}

impl Budgets {
    fn each<'a>(self, bank: &'a str, user: Option<&'a str>) -> impl Iterator<Item = (BudgetId, f64)> {
        let id = move |is_monthly| BudgetId { bank: bank.to_owned(), user: user.map(str::to_owned), is_monthly };
        let hours = [(false, self.total_gpu_hours), (true, self.monthly_gpu_hours)];
        hours.into_iter().filter_map(move |(is_monthly, hours)| hours.map(|hours| (id(is_monthly), hours)))
    }
}

impl Policy {
    /// Every budget, with its GPU-hours.
    pub fn budgets(&self) -> impl Iterator<Item = (BudgetId, f64)> {
        let of_users = self.users.iter().flat_map(|(user, memberships)| {
            memberships.iter().flat_map(|each| each.budgets.each(&each.bank, Some(user)))
        });
        self.banks.iter().flat_map(|(name, bank)| bank.budgets.each(name, None)).chain(of_users)
    }

    /// The budgets that an association's work is charged to.
    pub fn budgets_of<'a>(&'a self, association: &'a Association) -> impl Iterator<Item = (BudgetId, f64)> {
        let own = self.membership(association).map(|each| each.budgets.each(&each.bank, Some(&association.user)));
        let banks = self.lineage(&association.bank).filter_map(|name| Some((name, self.banks.get(name)?)));
        own.into_iter().flatten().chain(banks.flat_map(|(name, bank)| bank.budgets.each(name, None)))
    }
}
