//! The policy: scheduling settings, banks, queues, and each association's limits.

mod budget;
mod limits;
mod notifications;
mod parse;
mod priority;
mod queue;
mod render;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

pub use budget::{BudgetId, Budgets};
pub use limits::{Bound, Limit, Limits, ModelLimits, TaskSize};
use neap_spec::is_default;
use neap_spec::job::Association;
use neap_spec::units::duration_text;
pub use notifications::{Notifications, parse_webhook};
pub use priority::Priority;
pub use queue::Queue;
use serde::{Deserialize, Serialize};

pub const ROOT_BANK: &str = "root";
pub const DEFAULT_BANK: &str = "default";
/// Five heartbeats of an agent, so that a few lost ones do not make a node lost.
pub const MIN_NODE_LOST_AFTER: Duration = Duration::from_secs(10);

/// The policy. [`Policy::parse`] guarantees that every bank that it names exists, and the banks form a tree.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Policy {
    pub scheduling: Scheduling,
    pub priority: Priority,
    pub defaults: Limits,
    pub default_gpus_by_model: ModelLimits,
    pub queues: BTreeMap<String, Queue>,
    pub banks: BTreeMap<String, Bank>,
    /// Each listed user's associations. The first is their default.
    pub users: BTreeMap<String, Vec<Membership>>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub notifications: Notifications,
    /// The users of each Unix group that a bank names. The coordinator looks them up; the file does not have them.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub groups: BTreeMap<String, BTreeSet<String>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Scheduling {
    pub release: Release,
    pub surplus_share: SurplusShare,
    pub surplus_while_waiting: SurplusWhileWaiting,
    #[serde(with = "duration_text")]
    pub grow_delay: Duration,
    #[serde(with = "duration_text")]
    pub reserve_after: Duration,
    #[serde(with = "duration_text")]
    pub max_grace: Duration,
    #[serde(with = "duration_text")]
    pub node_lost_after: Duration,
    /// How long preemptible training runs before it can be a victim.
    #[serde(with = "duration_text")]
    pub min_run_time: Duration,
    /// How long preemptible training waits before it takes from users who borrow more. Zero turns this off.
    #[serde(with = "duration_text")]
    pub rebalance_after: Duration,
    /// How long guaranteed training may leave its GPUs idle before it can be preempted. Zero turns this off.
    #[serde(with = "duration_text")]
    pub demote_idle_after: Duration,
    pub cores_per_gpu: u32,
    pub cores_kept_per_gpu: u32,
    pub unlisted_users: UnlistedUsers,
    pub gpu_sharing: GpuSharing,
}

impl Default for Scheduling {
    fn default() -> Self {
        Self {
            release: Release::InOrder,
            surplus_share: SurplusShare::Even,
            surplus_while_waiting: SurplusWhileWaiting::Freeze,
            grow_delay: Duration::from_secs(10),
            reserve_after: Duration::from_secs(3600),
            max_grace: Duration::from_secs(300),
            node_lost_after: Duration::from_secs(600),
            min_run_time: Duration::ZERO,
            rebalance_after: Duration::from_secs(3600),
            demote_idle_after: Duration::ZERO,
            cores_per_gpu: 1,
            cores_kept_per_gpu: 0,
            unlisted_users: UnlistedUsers::Allow,
            gpu_sharing: GpuSharing::default(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Release {
    InOrder,
    Any,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum SurplusShare {
    Even,
    Proportional,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum SurplusWhileWaiting {
    Freeze,
    Lend,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum UnlistedUsers {
    Allow,
    Refuse,
}

/// Whose shares may be on one GPU. A fault in one can end the others.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum GpuSharing {
    #[default]
    SameUser,
    SameBank,
    Anyone,
}

impl GpuSharing {
    pub fn allows(self, one: &Association, other: &Association) -> bool {
        match self {
            Self::SameUser => one.user == other.user,
            Self::SameBank => one.user == other.user || one.bank == other.bank,
            Self::Anyone => true,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Bank {
    /// `None` means `root`.
    pub parent: Option<String>,
    pub shares: Option<u32>,
    pub gpu_quota: Option<u32>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub gpu_quota_by_model: ModelLimits,
    /// Users who may control the jobs of this bank, and of those below it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub managers: Vec<String>,
    /// Users who are in the bank without an `[[association]]`, as are those of the Unix group.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub members: BTreeSet<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub group: Option<String>,
    #[serde(flatten)]
    pub budgets: Budgets,
}

/// One `[[association]]` of a user.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Membership {
    pub bank: String,
    pub shares: Option<u32>,
    pub limits: Limits,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub max_gpus_by_model: ModelLimits,
    #[serde(default, skip_serializing_if = "is_default")]
    pub budgets: Budgets,
}

impl Policy {
    /// Whether the policy limits anyone, or says who may use what.
    pub fn has_limits(&self) -> bool {
        let has_tables = !(self.banks.is_empty() && self.users.is_empty() && self.queues.is_empty());
        has_tables
            || self.defaults != Self::default().defaults
            || !self.default_gpus_by_model.is_empty()
            || self.scheduling.unlisted_users == UnlistedUsers::Refuse
    }

    /// Whether the text has no key and no table, as when the command that was to write it has failed.
    pub fn is_blank(text: &str) -> bool {
        text.lines().map(str::trim).all(|line| line.is_empty() || line.starts_with('#'))
    }

    pub fn has_bank(&self, bank: &str) -> bool {
        bank == ROOT_BANK || bank == DEFAULT_BANK || self.banks.contains_key(bank)
    }

    /// The users whose associations differ in `other`, or `None` if anything else differs too.
    pub fn users_changed_in(&self, other: &Self) -> Option<Vec<String>> {
        let Self { scheduling, priority, defaults, default_gpus_by_model, queues, banks, users, notifications, groups } =
            other;
        let own = (&self.scheduling, &self.priority, &self.defaults, &self.default_gpus_by_model);
        let is_rest_equal = own == (scheduling, priority, defaults, default_gpus_by_model)
            && (&self.queues, &self.banks, &self.notifications, &self.groups) == (queues, banks, notifications, groups);
        // Both maps are sorted, so one pass also finds the users that are in only one of them.
        let (mut own, mut changed) = (self.users.iter().peekable(), Vec::new());
        for (user, memberships) in users {
            changed.extend(std::iter::from_fn(|| own.next_if(|(each, _)| *each < user)).map(|(each, _)| each));
            if own.next_if(|(each, _)| *each == user).is_none_or(|(_, own)| own != memberships) {
                changed.push(user);
            }
        }
        is_rest_equal.then(|| changed.into_iter().chain(own.map(|(user, _)| user)).cloned().collect())
    }

    /// The bank, then each bank above it up to `root`.
    pub fn lineage<'a>(&'a self, bank: &'a str) -> impl Iterator<Item = &'a str> {
        std::iter::successors(Some(bank), |&bank| {
            let parent = self.banks.get(bank).and_then(|bank| bank.parent.as_deref());
            (bank != ROOT_BANK).then(|| parent.unwrap_or(ROOT_BANK))
        })
    }

    /// The banks that the user is in, the default first. `None` if the policy refuses the user.
    fn own_banks(&self, user: &str) -> Option<Vec<&str>> {
        let mut banks: Vec<&str> = self.users.get(user).into_iter().flatten().map(|each| each.bank.as_str()).collect();
        for (name, bank) in &self.banks {
            if self.member_lists(bank).any(|members| members.contains(user)) && !banks.contains(&name.as_str()) {
                banks.push(name);
            }
        }
        match self.scheduling.unlisted_users {
            _ if !banks.is_empty() => Some(banks),
            UnlistedUsers::Allow => Some(vec![DEFAULT_BANK]),
            UnlistedUsers::Refuse => None,
        }
    }

    fn member_lists<'a>(&'a self, bank: &'a Bank) -> impl Iterator<Item = &'a BTreeSet<String>> {
        [&bank.members].into_iter().chain(bank.group.as_ref().and_then(|group| self.groups.get(group)))
    }

    /// The banks that the user is in, and all that are above those.
    pub fn banks_above(&self, user: &str) -> BTreeSet<String> {
        self.own_banks(user).into_iter().flatten().flat_map(|bank| self.lineage(bank)).map(str::to_owned).collect()
    }

    /// Whether `bank` is `ancestor`, or is below it.
    pub fn is_under(&self, bank: &str, ancestor: &str) -> bool {
        self.lineage(bank).any(|each| each == ancestor)
    }

    /// Every quota that binds the bank, with the bank that sets it.
    pub fn quotas<'a>(&'a self, bank: &'a str) -> impl Iterator<Item = (&'a str, u64)> {
        self.lineage(bank).filter_map(|bank| Some((bank, self.banks.get(bank)?.gpu_quota?.into())))
    }

    pub fn manages(&self, user: &str, bank: &str) -> bool {
        let mut banks = self.lineage(bank).filter_map(|bank| self.banks.get(bank));
        banks.any(|bank| bank.managers.iter().any(|manager| manager == user))
    }

    /// Every quota on a GPU model that binds the bank: who sets it, the model, and the GPUs.
    pub fn model_quotas<'a>(&'a self, bank: &'a str) -> impl Iterator<Item = (&'a str, &'a str, u64)> {
        let banks = self.lineage(bank).filter_map(|name| Some((name, self.banks.get(name)?)));
        banks.flat_map(|(name, bank)| {
            bank.gpu_quota_by_model.iter().filter_map(move |(model, bound)| Some((name, &**model, bound.maximum()?)))
        })
    }

    pub fn membership(&self, association: &Association) -> Option<&Membership> {
        self.users.get(&*association.user)?.iter().find(|each| each.bank == *association.bank)
    }

    /// An association's limit, or `None` if it is unlimited.
    pub fn limit(&self, association: &Association, limit: Limit) -> Option<u64> {
        let own = self.membership(association).and_then(|each| each.limits.get(&limit));
        own.or_else(|| self.defaults.get(&limit)).copied().unwrap_or(limit.built_in()).maximum()
    }

    /// The GPU models that an association has a limit on, with those limits.
    pub fn model_limits(&self, association: &Association) -> impl Iterator<Item = (&str, u64)> + use<'_> {
        let own = self.membership(association).map(|each| &each.max_gpus_by_model);
        let defaults = self.default_gpus_by_model.iter();
        let defaults = defaults.filter(move |(model, _)| own.is_none_or(|own| !own.contains_key(*model)));
        own.into_iter().flatten().chain(defaults).filter_map(|(model, bound)| Some((&**model, bound.maximum()?)))
    }

    /// The association that a user's job goes into.
    pub fn association(&self, user: &str, bank: Option<&str>) -> Result<Association, String> {
        let Some(allowed) = self.own_banks(user) else {
            return Err(format!(
                "the policy does not list {user}, and unlisted_users is \"refuse\"; \
                 ask an administrator for an [[association]], or to be a bank's member"
            ));
        };
        match allowed.iter().find(|&&each| bank.is_none_or(|bank| bank == each)) {
            Some(&bank) => Ok(Association { user: user.into(), bank: bank.into() }),
            None => Err(format!(
                "{user} has no association with the bank {:?}; use one of: {}",
                bank.unwrap_or_default(),
                allowed.join(", ")
            )),
        }
    }

    pub fn associations(&self) -> impl Iterator<Item = Association> {
        let pair = |user: &str, bank: &str| Association { user: user.into(), bank: bank.into() };
        let listed = self.users.iter().flat_map(move |(user, all)| all.iter().map(move |each| pair(user, &each.bank)));
        let members = self.banks.iter().flat_map(move |(name, bank)| {
            BTreeSet::from_iter(self.member_lists(bank).flatten()).into_iter().map(move |user| pair(user, name))
        });
        listed.chain(members.filter(|each| self.membership(each).is_none()))
    }

    /// The user's association with `bank`, or without a bank, their default one. It is added if it is missing.
    pub fn find_or_add_membership(&mut self, user: &str, bank: Option<&str>) -> &mut Membership {
        // The first association is the default, so a bank's member gets one for their present default first.
        let is_member = |bank: &&Bank| self.member_lists(bank).any(|members| members.contains(user));
        let default = self.banks.iter().find(|(_, bank)| is_member(bank)).map(|(name, _)| name.clone());
        let first = || Vec::from_iter(default.map(|bank| Membership { bank, ..Membership::default() }));
        let memberships = self.users.entry(user.to_owned()).or_insert_with(first);
        let found = memberships.iter().position(|each| bank.is_none_or(|bank| bank == each.bank));
        let index = found.unwrap_or_else(|| {
            let bank = bank.unwrap_or(DEFAULT_BANK).to_owned();
            memberships.push(Membership { bank, ..Membership::default() });
            memberships.len() - 1
        });
        &mut memberships[index]
    }

    /// Changes some limits of one association, which is added if it is new. `None` returns a limit to `[defaults]`.
    pub fn set_limits(
        &mut self,
        user: &str,
        bank: Option<&str>,
        changes: &BTreeMap<Limit, Option<Bound>>,
    ) -> Result<Association, String> {
        neap_spec::ids::check_label("a user's name", user)?;
        if let Some(bank) = bank.filter(|bank| !self.has_bank(bank)) {
            return Err(format!("there is no bank {bank:?}; add a [[bank]] for it with `neap policy apply`"));
        }
        let membership = self.find_or_add_membership(user, bank);
        for (&limit, bound) in changes {
            match bound {
                Some(bound) => membership.limits.insert(limit, *bound),
                None => membership.limits.remove(&limit),
            };
        }
        Ok(Association { user: user.into(), bank: Arc::from(&*membership.bank) })
    }
}
