//! The tree of shares, and usage by day.

use std::collections::BTreeMap;
use std::ops::Range;

use neap_policy::ROOT_BANK;
use neap_protocol::api::{CallRecord, ShareView, UsageFigures, UsageRecord};
use neap_spec::units::Time;

use crate::priority::{self, FairTree, Member};
use crate::refusal::Refusal;
use crate::state::{DAY_MS, DailyUsage, HOUR_MS, State, first_day_apart, first_of_month};

pub fn shares_view(state: &State) -> Vec<ShareView> {
    let usage = priority::weighted_usage(state);
    let tree = FairTree::new(state.policy(), usage.iter().map(|(each, &usage)| (each, usage)));
    let (ranks, mut views) = (tree.ranks(), Vec::new());
    let below = |bank, depth| tree.children(bank).iter().rev().map(move |branch| (branch, depth + 1));
    let mut to_visit: Vec<_> = below(ROOT_BANK, 0).collect();
    while let Some((branch, depth)) = to_visit.pop() {
        let (bank, association) = match branch.member {
            Member::User(association) => (&*association.bank, Some(association)),
            Member::Bank(bank) => {
                to_visit.extend(below(bank, depth));
                (bank, None)
            }
        };
        views.push(ShareView {
            bank: bank.to_owned(),
            user: association.map(|each| each.user.to_string()),
            depth,
            shares: branch.shares,
            usage_hours: branch.usage / 3600.0,
            part_of_shares: branch.part_of_shares,
            part_of_usage: branch.part_of_usage,
            fair_share: association.map(|each| ranks[each]),
        });
    }
    views
}

/// The days from that of `since` to that of `until`, both included.
pub fn usage_records(state: &State, since: Option<Time>, until: Option<Time>) -> Result<Vec<UsageRecord>, Refusal> {
    let (now, days) = (state.wall_time(), days_between(since, until)?);
    let first_apart = first_day_apart(now.0 / DAY_MS);
    let mut records = Vec::new();
    for (association, account) in state.accounts() {
        let mut kept: BTreeMap<u64, DailyUsage> = BTreeMap::new();
        let charged = account.usage.days.iter().map(|(&day, &figures)| (day, figures));
        for (day, figures) in charged.chain(account.uncharged_days(now)) {
            kept.entry(if day < first_apart { first_of_month(day) } else { day }).or_default().add(&figures);
        }
        check_splits_no_month(&days, first_apart, &kept)?;
        records.extend(kept.range(days.clone()).map(|(&day, figures)| UsageRecord {
            date: date(day),
            whole_month: day < first_apart,
            user: association.user.to_string(),
            bank: association.bank.to_string(),
            figures: figures.into(),
        }));
    }
    Ok(records)
}

/// Each bank's usage since the records began, without that of the banks below it.
pub fn gpu_time_by_bank(state: &State) -> BTreeMap<String, UsageFigures> {
    let mut banks: BTreeMap<&str, DailyUsage> = BTreeMap::new();
    for (association, account) in state.accounts() {
        let sum = banks.entry(&association.bank).or_default();
        account.usage.days.values().for_each(|figures| sum.add(figures));
        account.uncharged_days(state.wall_time()).for_each(|(_, figures)| sum.add(&figures));
    }
    banks.iter().map(|(&bank, sum)| (bank.to_owned(), sum.into())).collect()
}

/// The requests to models, for the same days.
pub fn call_records(state: &State, since: Option<Time>, until: Option<Time>) -> Result<Vec<CallRecord>, Refusal> {
    let (days, calls) = (days_between(since, until)?, state.calls());
    check_splits_no_month(&days, calls.first_apart, &calls.days)?;
    let records = calls.days.range(days).flat_map(|(&day, rows)| {
        rows.iter().map(move |((model, owner, caller), counts)| CallRecord {
            date: date(day),
            whole_month: day < calls.first_apart,
            model: model.clone(),
            owner: owner.clone(),
            caller: caller.clone(),
            counts: *counts,
        })
    });
    Ok(records.collect())
}

fn days_between(since: Option<Time>, until: Option<Time>) -> Result<Range<u64>, Refusal> {
    let days = since.map_or(0, |time| time.0 / DAY_MS)..until.map_or(u64::MAX, |time| time.0 / DAY_MS + 1);
    Some(days)
        .filter(|days| !days.is_empty())
        .ok_or(Refusal::Invalid("--until is before --since; swap them".to_owned()))
}

fn check_splits_no_month<T>(days: &Range<u64>, first_apart: u64, kept: &BTreeMap<u64, T>) -> Result<(), Refusal> {
    let splits = |&day: &u64| day < first_apart && day != first_of_month(day);
    if [days.start, days.end].iter().any(|day| splits(day) && kept.contains_key(&first_of_month(*day))) {
        return Err(Refusal::Invalid(format!(
            "usage from before {} is kept by month; start on a month's first day, and end on its last",
            date(first_apart)
        )));
    }
    Ok(())
}

fn date(day: u64) -> String {
    Time(day * DAY_MS).rfc3339()[..10].to_owned()
}

impl From<&DailyUsage> for UsageFigures {
    fn from(day: &DailyUsage) -> Self {
        let [guaranteed, minimum, preemptible, surplus] = day.gpu_ms.map(|time| time as f64 / HOUR_MS);
        Self {
            guaranteed_gpu_hours: guaranteed + minimum,
            preemptible_gpu_hours: preemptible,
            surplus_gpu_hours: surplus,
            core_hours: day.core_ms as f64 / HOUR_MS,
            jobs_started: day.jobs_started,
            total_wait_seconds: day.wait_ms as f64 / 1000.0,
            longest_wait_seconds: day.longest_wait_ms as f64 / 1000.0,
            preemptions: day.preemptions,
            lost_gpu_hours: day.lost_gpu_ms as f64 / HOUR_MS,
            replicas_preempted: day.replicas_preempted,
            busy_gpu_hours: day.busy_gpu_ms as f64 / HOUR_MS,
            idle_gpu_hours: day.idle_gpu_ms as f64 / HOUR_MS,
            busy_surplus_gpu_hours: day.busy_surplus_gpu_ms as f64 / HOUR_MS,
        }
    }
}
