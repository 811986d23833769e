//! Writes a policy as a file that reads back the same.

use serde::Serialize;

use super::{Bank, Limits, Policy, Scheduling};

#[derive(Serialize)]
struct File<'a> {
    scheduling: &'a Scheduling,
    defaults: &'a Limits,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    bank: Vec<BankTable<'a>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    association: Vec<AssociationTable<'a>>,
}

#[derive(Serialize)]
struct BankTable<'a> {
    name: &'a str,
    #[serde(flatten)]
    bank: &'a Bank,
}

#[derive(Serialize)]
struct AssociationTable<'a> {
    user: &'a str,
    bank: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    shares: Option<u32>,
    #[serde(flatten)]
    limits: &'a Limits,
}

impl Policy {
    /// The policy with the tables and keys of its file, for any serializer.
    pub fn as_file(&self) -> impl Serialize {
        let association = self.users.iter().flat_map(|(user, memberships)| {
            memberships.iter().map(|each| AssociationTable {
                user,
                bank: &each.bank,
                shares: each.shares,
                limits: &each.limits,
            })
        });
        File {
            scheduling: &self.scheduling,
            defaults: &self.defaults,
            bank: self.banks.iter().map(|(name, bank)| BankTable { name, bank }).collect(),
            association: association.collect(),
        }
    }

    pub fn to_toml(&self) -> String {
        toml::to_string(&self.as_file()).expect("a policy is tables of numbers and text")
    }
}
