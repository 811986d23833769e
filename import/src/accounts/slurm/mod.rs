//! Turns the flat file of `sacctmgr dump` into a policy.

mod lines;
mod options;

use std::collections::BTreeMap;

use lines::Kind;
use neap_policy::{Bank, Bound, Limit, Limits, Membership, Policy, ROOT_BANK};
use neap_spec::problem::Problem;
use options::Options;

use super::Refusals;
use super::draft::{Draft, Place};
use crate::problems::all_or_problems;

pub fn is_dump(text: &str) -> bool {
    // A title above a table may start like one of these lines.
    let statements = lines::statements(text);
    let (ours, others): (Vec<_>, Vec<_>) = statements.partition(|(_, line)| lines::title(line).is_some());
    ours.len() > 1 || ours.len() > others.len()
}

#[derive(Default)]
struct Dump<'a> {
    cluster: Option<String>,
    /// The account that the last `Parent` line named.
    parent: Option<String>,
    parents: Vec<(Place<'a>, String)>,
    /// The `Max` limits that each account passes down. The cluster's are those of `root`.
    passed_down: BTreeMap<String, Limits>,
    users: Vec<User<'a>>,
}

struct User<'a> {
    place: Place<'a>,
    name: String,
    account: String,
    options: Options,
}

pub fn read<'a>(file: &'a str, text: &str, draft: &mut Draft<'a>) -> Result<(), Refusals> {
    let mut dump = Dump::default();
    all_or_problems(lines::statements(text).map(|(line, text)| dump.read_line(Place { file, line }, &text, draft)))?;
    all_or_problems(dump.parents.iter().map(|(place, parent)| draft.check_bank(*place, parent)))?;
    draft.check_tree()?;
    draft.policy.defaults = dump.passed_down.remove(ROOT_BANK).unwrap_or_default();
    // The association without a partition comes first, and so is the one that counts.
    dump.users.sort_by_key(|user| user.options.partition.is_some());
    all_or_problems(dump.users.iter().map(|user| dump.add_user(user, draft)))?;
    let defaults = dump.users.iter().filter_map(|user| Some((&*user.name, user.options.default_account.as_deref()?)));
    draft.order_associations(&defaults.collect());
    draft.note("unlisted_users is \"refuse\", as in Slurm with AccountingStorageEnforce=associations");
    draft.note("Partitions and the weights of priority are in slurm.conf, so write [[queue]] and [priority] by hand");
    Ok(())
}

impl<'a> Dump<'a> {
    fn read_line(&mut self, place: Place<'a>, text: &str, draft: &mut Draft<'a>) -> Result<(), (String, Problem)> {
        let entry = lines::parse(text).map_err(|message| place.refusal(message))?;
        let name = entry.name.clone();
        let parent = self.parent.clone().ok_or_else(|| place.refusal("no Parent line is above this one; add one"));
        let options = |subject: &str, draft: &mut Draft| {
            options::read(&entry, subject, draft).map_err(|message| place.refusal(message))
        };
        match entry.kind {
            Kind::Qos => draft.note_on(&name, "Each QOS is left out with its limits, which override an association's"),
            Kind::Parent if !entry.options.is_empty() => {
                return Err(place.refusal("a Parent line takes no options; put them on the Account line"));
            }
            Kind::Parent => {
                self.parent = Some(name.clone());
                self.parents.push((place, name));
            }
            Kind::Cluster if self.cluster.get_or_insert(name.clone()) != &name => {
                return Err(place.refusal(format!("{name:?} is a second cluster; import each one's dump by itself")));
            }
            Kind::Cluster => self.add_account(place, ROOT_BANK, None, options(ROOT_BANK, draft)?, draft)?,
            Kind::Account => self.add_account(place, &name, Some(parent?), options(&name, draft)?, draft)?,
            Kind::User => {
                let account = parent?;
                let options = options(&format!("{name} in {account}"), draft)?;
                self.users.push(User { place, name, account, options });
            }
        }
        Ok(())
    }

    fn add_account(
        &mut self,
        place: Place<'a>,
        name: &str,
        parent: Option<String>,
        options: Options,
        draft: &mut Draft<'a>,
    ) -> Result<(), (String, Problem)> {
        if self.passed_down.get(name).is_some_and(|earlier| *earlier != options.each) {
            return Err(place.refusal(format!("{name:?} is defined twice, with different limits; remove one")));
        }
        self.passed_down.insert(name.to_owned(), options.each);
        let gpu_quota = options.together.get(&Limit::Gpus).and_then(|bound| bound.most()?.try_into().ok());
        let (shares, gpu_quota_by_model) = (options.shares, options.together_by_model);
        draft.add_bank(place, name, Bank { parent, shares, gpu_quota, gpu_quota_by_model, managers: Vec::new() })
    }

    fn add_user(&self, user: &User, draft: &mut Draft) -> Result<(), (String, Problem)> {
        let User { place, name, account, options } = user;
        for bank in &options.coordinates {
            draft.check_bank(*place, bank)?;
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
            max_gpus_by_model: options.together_by_model.clone(),
        };
        draft.add_association(*place, name, membership)
    }

    /// The nearest `Max` limit, or the user's own `Grp` limit where that is lower.
    fn limits(&self, user: &User, policy: &Policy) -> Limits {
        let limit = |limit: Limit| {
            let above = policy.lineage(&user.account).filter_map(|account| self.passed_down.get(account));
            let nearest = std::iter::once(&user.options.each).chain(above).find_map(|limits| limits.get(&limit));
            let usual = policy.defaults.get(&limit);
            let binding = nearest.or(usual).into_iter().chain(user.options.together.get(&limit));
            let lowest: &Bound = binding.min_by_key(|bound| bound.most())?;
            (nearest.is_some() || Some(lowest) != usual).then_some((limit, *lowest))
        };
        Limit::ALL.into_iter().filter_map(limit).collect()
    }
}
