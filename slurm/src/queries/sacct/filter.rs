//! Which jobs `sacct` shows.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use anyhow::{Context, Result, ensure};
use neap_client::Client;
use neap_spec::units::Time;

use crate::getopt::Parsed;
use crate::hostlist;
use crate::queries::flags::{allows, allows_any_case, joined_lists};
use crate::queries::jobs::Job;
use crate::queries::references::References;
use crate::queries::states::{self, State};
use crate::queries::{QOS, users};
use crate::units::{Tense, parse_count, parse_date, parse_time_limit};

pub struct Filter {
    pub references: References,
    pub users: Vec<String>,
    pub names: Vec<String>,
    /// The ends of the period, in whole seconds.
    period: (u64, u64),
    states: Vec<State>,
    banks: Vec<String>,
    queues: Vec<String>,
    groups: Vec<String>,
    labels: Vec<String>,
    reasons: Vec<String>,
    nodes: BTreeSet<String>,
    node_counts: RangeInclusive<u64>,
    core_counts: RangeInclusive<u64>,
    /// In seconds.
    time_limits: Option<RangeInclusive<u64>>,
    /// It asks for something that no job of neap's has.
    is_hopeless: bool,
}

impl Filter {
    pub async fn new(client: &Client, parsed: &Parsed) -> Result<Self> {
        let list = |name| joined_lists(parsed, name);
        let lists = parsed.options.iter().filter(|given| given.name == "jobs").map(|given| given.text());
        let (references, states) = (References::parse(lists)?, states::parse(&list("state"))?);
        let mut users = users::names(list("user"));
        if parsed.has("allusers") || users.iter().any(|user| user == "-1") {
            users.clear();
        } else if users.is_empty() && references.is_empty() && !nix::unistd::geteuid().is_root() {
            users.push(client.status().await?.user);
        }
        Ok(Self {
            period: period(parsed, !references.is_empty(), !states.is_empty())?,
            references,
            users,
            names: list("name"),
            states,
            banks: list("accounts"),
            queues: list("partition"),
            groups: list("group"),
            labels: list("constraints"),
            reasons: list("reason"),
            nodes: hostlist::expand(&parsed.text("nodelist").unwrap_or_default())?.into_iter().collect(),
            node_counts: counts(parsed, "nnodes")?,
            core_counts: counts(parsed, "ncpus")?,
            time_limits: time_limits(parsed)?,
            is_hopeless: !allows(&list("qos"), QOS) || parsed.has("wckeys"),
        })
    }

    pub fn start(&self) -> Time {
        Time(self.period.0 * 1000)
    }

    pub fn matches(&self, job: &Job) -> bool {
        let is_in_group = || {
            let account = users::account(&job.shared.user);
            allows(&self.groups, &account.group) || allows(&self.groups, &account.gid.to_string())
        };
        let limit = || job.time_limit().map_or(u64::MAX, |limit| limit.as_secs());
        !self.is_hopeless
            && self.is_in_period(job)
            && allows(&self.users, &job.shared.user)
            && allows(&self.names, &job.row.name)
            && allows_any_case(&self.banks, &job.shared.bank)
            && allows(&self.queues, job.partition())
            && allows_any_case(&self.reasons, states::reason(&job.row))
            && (self.groups.is_empty() || is_in_group())
            && self.labels.iter().all(|label| job.request().constraint.contains(label))
            && job.is_on_any(&self.nodes)
            && self.node_counts.contains(&job.amounts().nodes)
            && self.core_counts.contains(&job.amounts().cores)
            && self.time_limits.as_ref().is_none_or(|limits| limits.contains(&limit()))
    }

    /// Whether the job existed during the period, or if states are given, was in one of them during it.
    fn is_in_period(&self, job: &Job) -> bool {
        let (from, to) = self.period;
        let [submitted, started, finished] =
            [Some(job.submitted()), job.started(), job.finished()].map(|time| time.map(|time| time.0 / 1000));
        let overlaps = |start: Option<u64>, end: Option<u64>| {
            start.is_some_and(|start| start <= to) && end.is_none_or(|end| end >= from)
        };
        let is_listed = states::is_eligible(&job.row) || !self.references.is_empty();
        let was_in = |&state: &State| match state {
            states::PENDING => {
                let until = started.or(finished);
                is_listed && overlaps(submitted, until) && until.is_none_or(|until| until > from)
            }
            states::RUNNING => overlaps(started, finished),
            _ => state == job.state() && overlaps(finished, finished),
        };
        if self.states.is_empty() { is_listed && overlaps(submitted, finished) } else { self.states.iter().any(was_in) }
    }
}

/// Without `--starttime`, a period starts at midnight; with `--jobs`, in 1970; and with only `--state`, now. Without
/// `--endtime` it ends now, but with `--state` it ends where `--starttime` starts it.
fn period(parsed: &Parsed, has_jobs: bool, has_states: bool) -> Result<(u64, u64)> {
    let now = Time::now().0 / 1000;
    let read = |text: String| parse_date(&text, Tense::Past).map(|time| time.0 / 1000);
    let [start, end] = ["starttime", "endtime"].map(|name| parsed.text(name).map(read).transpose());
    let (start, end) = (start?, end?);
    let end = end.or(start.filter(|_| has_states));
    let start = match start {
        Some(start) => start,
        None if has_jobs => 0,
        None if has_states => now,
        None => read("today".to_owned())?,
    };
    ensure!(end.is_none_or(|end| start <= end), "the period ends before it starts; give an earlier --starttime");
    // A period that ends now has what is going on, even if the coordinator's clock is ahead.
    Ok((start, end.filter(|&end| end < now).unwrap_or(u64::MAX)))
}

/// Reads `4` or `2-8`.
fn counts(parsed: &Parsed, name: &str) -> Result<RangeInclusive<u64>> {
    let Some(text) = parsed.text(name) else { return Ok(0..=u64::MAX) };
    let (least, most) = text.split_once('-').unwrap_or((&text, &text));
    let [least, most] = [least, most].map(|count| parse_count(count).with_context(|| format!("--{name}")));
    Ok(least?.into()..=most?.into())
}

/// A minimum with no maximum asks for exactly that limit.
fn time_limits(parsed: &Parsed) -> Result<Option<RangeInclusive<u64>>> {
    let read = |text: String| parse_time_limit(&text).map(|limit| limit.map_or(u64::MAX, |limit| limit.as_secs()));
    let [least, most] = ["timelimit-min", "timelimit-max"].map(|name| parsed.text(name).map(read).transpose());
    let (least, most) = (least?, most?);
    Ok(most.or(least).map(|most| least.unwrap_or(0)..=most))
}
