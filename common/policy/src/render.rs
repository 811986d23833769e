//! Writes a policy as a file that reads back the same.

use serde::Serialize;

use super::{Bank, Budgets, Limits, ModelLimits, Notifications, Policy, Priority, Queue, Scheduling};

#[derive(Serialize)]
struct File<'a> {
    scheduling: &'a Scheduling,
    priority: &'a Priority,
    #[serde(skip_serializing_if = "is_unset")]
    notifications: &'a Notifications,
    defaults: LimitKeys<'a>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    bank: Vec<Named<'a, Bank>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    queue: Vec<Named<'a, Queue>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    association: Vec<AssociationTable<'a>>,
}

fn is_unset(notifications: &&Notifications) -> bool {
    neap_spec::is_default(*notifications)
}

#[derive(Serialize)]
struct Named<'a, T> {
    name: &'a str,
    #[serde(flatten)]
    table: &'a T,
}

#[derive(Serialize)]
struct LimitKeys<'a> {
    #[serde(flatten)]
    limits: &'a Limits,
    #[serde(skip_serializing_if = "ModelLimits::is_empty")]
    max_gpus_by_model: &'a ModelLimits,
}

#[derive(Serialize)]
struct AssociationTable<'a> {
    user: &'a str,
    bank: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    shares: Option<u32>,
    #[serde(flatten)]
    budgets: Budgets,
    #[serde(flatten)]
    limits: LimitKeys<'a>,
}

impl Policy {
    /// The policy in the layout of its file, for writing as TOML or JSON.
    pub fn as_file(&self) -> impl Serialize {
        let association = self.users.iter().flat_map(|(user, memberships)| {
            memberships.iter().map(|each| AssociationTable {
                user,
                bank: &each.bank,
                shares: each.shares,
                budgets: each.budgets,
                limits: LimitKeys { limits: &each.limits, max_gpus_by_model: &each.max_gpus_by_model },
            })
        });
        File {
            scheduling: &self.scheduling,
            priority: &self.priority,
            notifications: &self.notifications,
            defaults: LimitKeys { limits: &self.defaults, max_gpus_by_model: &self.default_gpus_by_model },
            bank: self.banks.iter().map(|(name, table)| Named { name, table }).collect(),
            queue: self.queues.iter().map(|(name, table)| Named { name, table }).collect(),
            association: association.collect(),
        }
    }

    pub fn to_toml(&self) -> String {
        toml::to_string(&self.as_file()).expect("a policy is tables of numbers and text")
    }
}
