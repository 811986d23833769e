//! Translates the options on one line of a dump into neap's shares and limits.

use std::collections::BTreeSet;

use neap_policy::{Bound, Limit, Limits, ModelLimits};
use neap_spec::ids::check_label;

use super::lines::{Entry, Kind};
use crate::accounts::draft::Draft;
use crate::problems::excerpt;
use crate::slurm_units::{Resource, count, resources};

/// A dump has this number for `Fairshare=parent`.
const SHARES_OF_PARENT: &str = "2147483647";
/// These values clear a limit, so that it is inherited.
const NOT_SET: [&str; 5] = ["-1", "4294967295", "none", "unlimited", "infinite"];

#[derive(Default, PartialEq)]
pub struct Options {
    pub shares: Option<u32>,
    /// `MaxJobs` and `MaxSubmitJobs`, which bind each user below unless a nearer account sets them.
    pub max_limits: Limits,
    /// The `Grp` limits, which bind the total of everything below.
    pub group_limits: Limits,
    pub group_gpus_by_model: ModelLimits,
    pub partition: Option<String>,
    pub default_account: Option<String>,
    pub coordinated_accounts: Vec<String>,
}

pub fn read(entry: &Entry, subject: &str, draft: &mut Draft) -> Result<Options, String> {
    let mut reader = Reader { options: Options::default(), is_user: entry.kind == Kind::User, subject, draft };
    let mut seen = BTreeSet::new();
    for (key, value) in entry.options.iter().filter(|(_, value)| !value.is_empty()) {
        if !seen.insert(key.to_ascii_lowercase()) {
            return Err(format!("{} is on this line twice; remove one", excerpt(key)));
        }
        reader.option(key, value)?;
    }
    Ok(reader.options)
}

struct Reader<'r, 'a> {
    options: Options,
    is_user: bool,
    subject: &'r str,
    draft: &'r mut Draft<'a>,
}

impl Reader<'_, '_> {
    fn note(&mut self, sentence: &str) {
        self.draft.note_on(self.subject, sentence);
    }

    fn option(&mut self, key: &str, value: &str) -> Result<(), String> {
        let lower = key.to_ascii_lowercase();
        let bound = || number(key, value).map(Bound::AtMost);
        match &*lower {
            "partition" if self.is_user => self.options.partition = Some(value.to_owned()),
            "defaultaccount" if self.is_user => self.options.default_account = Some(value.to_owned()),
            "coordinator" if self.is_user => {
                let accounts = value.split(',').map(str::trim).filter(|account| !account.is_empty());
                self.options.coordinated_accounts = accounts.map(str::to_owned).collect();
                self.note("Coordinators become managers, who control their banks' jobs but not their limits");
            }
            _ if NOT_SET.contains(&value) => {}
            "fairshare" | "share" | "shares" if ["parent", SHARES_OF_PARENT].contains(&value) => {
                self.note("Fairshare=parent becomes one share, as neap gives each bank and user a share of its own");
            }
            "fairshare" | "share" | "shares" => self.options.shares = Some(number(key, value)?),
            "maxjobs" => self.options.max_limits.extend([(Limit::RunningJobs, bound()?)]),
            "maxsubmitjobs" | "maxsubmit" => self.options.max_limits.extend([(Limit::ActiveJobs, bound()?)]),
            "grpjobs" => self.group_limit("GrpJobs", Limit::RunningJobs, value)?,
            "grpsubmitjobs" | "grpsubmit" => self.group_limit("GrpSubmitJobs", Limit::ActiveJobs, value)?,
            "grpnodes" => self.resource(Resource::Nodes, value)?,
            "grpcpus" => self.resource(Resource::Cpus, value)?,
            "grptres" => {
                let refusal =
                    || format!("{key} is {}, which is no list; write it like cpu=8,gres/gpu=2", excerpt(value));
                for (resource, amount) in resources(value).ok_or_else(refusal)? {
                    if !NOT_SET.contains(&amount) {
                        self.resource(resource, amount)?;
                    }
                }
            }
            _ => self.note(&format!("{key} is left out, as {}", why_left_out(&lower))),
        }
        Ok(())
    }

    fn resource(&mut self, resource: Resource, amount: &str) -> Result<(), String> {
        if !self.is_user && matches!(resource, Resource::Gpus | Resource::GpusOfType(_)) {
            self.note("An account's GPUs become a quota, which counts only guaranteed GPUs");
        }
        match resource {
            Resource::Gpus => self.group_limit("GrpTRES gres/gpu", Limit::Gpus, amount)?,
            Resource::Nodes => self.group_limit("GrpTRES node", Limit::Nodes, amount)?,
            Resource::Cpus => self.group_limit("GrpTRES cpu", Limit::Cores, amount)?,
            Resource::GpusOfType(model) => {
                check_label("a GPU's type", model)?;
                self.options.group_gpus_by_model.insert(model.to_owned(), Bound::AtMost(number(model, amount)?));
                self.draft.note_on(model, "A GPU type now binds the GPUs whose model in `neap nodes` contains it");
            }
            Resource::Other(name) => self.note(&format!("GrpTRES {name} is left out, as neap has no such limit")),
        }
        Ok(())
    }

    fn group_limit(&mut self, key: &str, limit: Limit, amount: &str) -> Result<(), String> {
        let max = Bound::AtMost(number(key, amount)?);
        if self.is_user || limit == Limit::Gpus {
            self.options.group_limits.insert(limit, max);
        } else {
            self.note(&format!("An account's {key} is left out, as a bank's total is limited only in GPUs"));
        }
        Ok(())
    }
}

fn number(key: &str, value: &str) -> Result<u32, String> {
    count(value).ok_or_else(|| format!("{key} is {}, which is no count; give a whole number, or -1", excerpt(value)))
}

fn why_left_out(key: &str) -> &'static str {
    match key {
        "adminlevel" => "administrators are not named in the policy",
        _ if key.starts_with("maxwall") => "in neap only a queue has a max_time",
        _ if key.contains("qos") => "neap has queues and no QOS",
        _ if key.contains("mins") || key == "grpwall" => "neap's budgets count only guaranteed GPU-hours",
        _ if key.ends_with("perjob") || key.ends_with("pernode") || key == "maxtres" => {
            "it binds one job, and neap's limits are totals"
        }
        _ => "neap has no such setting",
    }
}
