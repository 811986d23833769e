//! Turns the flat file of `sacctmgr dump` into a policy.

mod lines;
mod options;

use std::collections::BTreeMap;

use lines::Kind;
use neap_policy::{Bank, Bound, Limit, Limits, Membership, Policy, ROOT_BANK};
use options::Options;

use super::draft::{Draft, Location};
use super::{Refusal, Refusals};
use crate::problems::all_or_problems;

pub fn is_dump(text: &str) -> bool {
    // One match is not enough, since the title above a CSV table may start like a dump's line.
    let statements = lines::statements(text);
    let (dump_lines, others): (Vec<_>, Vec<_>) = statements.partition(|(_, line)| lines::split_kind(line).is_some());
    dump_lines.len() > 1 || dump_lines.len() > others.len()
}

#[derive(Default)]
struct Dump<'a> {
    cluster: Option<String>,
    /// The account that the last `Parent` line named.
    parent: Option<String>,
    parents: Vec<(Location<'a>, String)>,
    /// Each account's `Max` limits, which the users below it inherit. The cluster's are under `root`.
    inherited_limits: BTreeMap<String, Limits>,
    users: Vec<User<'a>>,
}

struct User<'a> {
    location: Location<'a>,
    name: String,
    account: String,
    options: Options,
}

pub fn read<'a>(file: &'a str, text: &str, draft: &mut Draft<'a>) -> Result<(), Refusals> {
    let mut dump = Dump::default();
    all_or_problems(lines::statements(text).map(|(line, text)| dump.read_line(Location { file, line }, &text, draft)))?;
    all_or_problems(dump.parents.iter().map(|(location, parent)| draft.check_bank(*location, parent)))?;
    draft.check_tree()?;
    draft.policy.defaults = dump.inherited_limits.remove(ROOT_BANK).unwrap_or_default();
    // The first association in an account is kept, so the one without a partition must come first.
    dump.users.sort_by_key(|user| user.options.partition.is_some());
    all_or_problems(dump.users.iter().map(|user| dump.add_user(user, draft)))?;
    let default_accounts =
        dump.users.iter().filter_map(|user| Some((&*user.name, user.options.default_account.as_deref()?)));
    draft.order_associations(&default_accounts.collect());
    draft.note("unlisted_users is \"refuse\", as in Slurm with AccountingStorageEnforce=associations");
    draft.note("Partitions and the weights of priority are in slurm.conf, so write [[queue]] and [priority] by hand");
    Ok(())
}

impl<'a> Dump<'a> {
    fn read_line(&mut self, location: Location<'a>, text: &str, draft: &mut Draft<'a>) -> Result<(), Refusal> {
        let entry = lines::parse(text).map_err(|message| location.refusal(message))?;
        let name = entry.name.clone();
        let parent = self.parent.clone().ok_or_else(|| location.refusal("no Parent line is above this one; add one"));
        let options = |subject: &str, draft: &mut Draft| {
            options::read(&entry, subject, draft).map_err(|message| location.refusal(message))
        };
        match entry.kind {
            Kind::Qos => draft.note_on(&name, "Each QOS is left out with its limits, which override an association's"),
            Kind::Parent if !entry.options.is_empty() => {
                return Err(location.refusal("a Parent line takes no options; put them on the Account line"));
            }
            Kind::Parent => {
                self.parent = Some(name.clone());
                self.parents.push((location, name));
            }
            Kind::Cluster if self.cluster.get_or_insert(name.clone()) != &name => {
                return Err(location.refusal(format!("{name:?} is a second cluster; import each one's dump by itself")));
            }
            Kind::Cluster => self.add_account(location, ROOT_BANK, None, options(ROOT_BANK, draft)?, draft)?,
            Kind::Account => self.add_account(location, &name, Some(parent?), options(&name, draft)?, draft)?,
            Kind::User => {
                let account = parent?;
                let options = options(&format!("{name} in {account}"), draft)?;
                self.users.push(User { location, name, account, options });
            }
        }
        Ok(())
    }

    fn add_account(
        &mut self,
        location: Location<'a>,
        name: &str,
        parent: Option<String>,
        options: Options,
        draft: &mut Draft<'a>,
    ) -> Result<(), Refusal> {
        if self.inherited_limits.get(name).is_some_and(|earlier| *earlier != options.max_limits) {
            return Err(location.refusal(format!("{name:?} is defined twice, with different limits; remove one")));
        }
        self.inherited_limits.insert(name.to_owned(), options.max_limits);
        let gpu_quota = options.group_limits.get(&Limit::Gpus).and_then(|bound| bound.maximum()?.try_into().ok());
        let (shares, gpu_quota_by_model) = (options.shares, options.group_gpus_by_model);
        draft.add_bank(location, name, Bank { parent, shares, gpu_quota, gpu_quota_by_model, ..Bank::default() })
    }

    fn add_user(&self, user: &User, draft: &mut Draft) -> Result<(), Refusal> {
        let User { location, name, account, options } = user;
        for bank in &options.coordinated_accounts {
            draft.check_bank(*location, bank)?;
            let managers = &mut draft.policy.banks.entry(bank.clone()).or_default().managers;
            if !managers.contains(name) {
                managers.push(name.clone());
            }
        }
        if options.partition.is_some() {
            let note = "Associations by partition become one for every queue, \
                        with the limits of the one without a partition, or else of the first";
            draft.note_on(&format!("{name} in {account}"), note);
            if draft.policy.users.get(name).is_some_and(|known| known.iter().any(|each| each.bank == *account)) {
                return Ok(());
            }
        }
        let membership = Membership {
            bank: account.clone(),
            shares: options.shares,
            limits: self.limits(user, &draft.policy),
            budgets: Default::default(),
            max_gpus_by_model: options.group_gpus_by_model.clone(),
        };
        draft.add_association(*location, name, membership)
    }

    /// The nearest `Max` limit, or the user's own `Grp` limit where that is lower.
    fn limits(&self, user: &User, policy: &Policy) -> Limits {
        let limit = |limit: Limit| {
            let above = policy.lineage(&user.account).filter_map(|account| self.inherited_limits.get(account));
            let nearest = std::iter::once(&user.options.max_limits).chain(above).find_map(|limits| limits.get(&limit));
            let default = policy.defaults.get(&limit);
            let binding = nearest.or(default).into_iter().chain(user.options.group_limits.get(&limit));
            let lowest: &Bound = binding.min_by_key(|bound| bound.maximum())?;
            (nearest.is_some() || Some(lowest) != default).then_some((limit, *lowest))
        };
        Limit::ALL.into_iter().filter_map(limit).collect()
    }
}
