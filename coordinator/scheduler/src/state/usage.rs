//! What an association has used: decayed for fair share, and by day for reports. Snapshots store these types.
//!
//! Usage runs on the wall clock, since the steady one stands still while no coordinator leads, and jobs do not.

use std::collections::BTreeMap;
use std::f64::consts::LN_2;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use jiff::tz::TimeZone;
use neap_policy::Limit;
use neap_spec::amount::Amount;
use neap_spec::units::Time;
use serde::{Deserialize, Serialize};

use super::{Account, State, UsageBasis};

pub const DAY_MS: u64 = 86_400_000;
/// How many days are kept separately. Earlier days are added up by month, so that the state grows slowly.
const DAYS_KEPT_APART: u64 = 100;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    /// The time up to which usage has been charged.
    pub(super) at: Time,
    /// The GPU time, decayed by the policy's half-life.
    pub gpu_seconds: f64,
    /// The core time, decayed likewise.
    pub core_seconds: f64,
    /// The usage of each day, keyed by days since 1970 in UTC.
    pub days: BTreeMap<u64, DailyUsage>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct DailyUsage {
    /// The GPU time, by tier.
    pub gpu_ms: [u64; 4],
    pub core_ms: u64,
    /// The number of first attempts that started.
    pub jobs_started: u64,
    /// The total time that those jobs had waited.
    pub wait_ms: u64,
    pub longest_wait_ms: u64,
    /// The number of training attempts that were preempted.
    pub preemptions: u64,
    /// The GPU time that the preempted attempts had used.
    pub lost_gpu_ms: u64,
    pub replicas_preempted: u64,
    /// The GPU time that was measured to have work, and to have none.
    pub busy_gpu_ms: u64,
    pub idle_gpu_ms: u64,
    pub busy_surplus_gpu_ms: u64,
}

impl DailyUsage {
    pub fn add(&mut self, other: &Self) {
        let add = |total: &mut u64, more: u64| *total = total.saturating_add(more);
        self.gpu_ms.iter_mut().zip(other.gpu_ms).for_each(|(total, more)| add(total, more));
        add(&mut self.core_ms, other.core_ms);
        add(&mut self.jobs_started, other.jobs_started);
        add(&mut self.wait_ms, other.wait_ms);
        add(&mut self.preemptions, other.preemptions);
        add(&mut self.lost_gpu_ms, other.lost_gpu_ms);
        add(&mut self.replicas_preempted, other.replicas_preempted);
        add(&mut self.busy_gpu_ms, other.busy_gpu_ms);
        add(&mut self.idle_gpu_ms, other.idle_gpu_ms);
        add(&mut self.busy_surplus_gpu_ms, other.busy_surplus_gpu_ms);
        self.longest_wait_ms = self.longest_wait_ms.max(other.longest_wait_ms);
    }
}

pub fn first_of_month(day: u64) -> u64 {
    let time = i64::try_from(day * DAY_MS).ok().and_then(|time| Timestamp::from_millisecond(time).ok());
    time.map_or(day, |time| day + 1 - u64::from(time.to_zoned(TimeZone::UTC).day().unsigned_abs()))
}

/// The days before this one are added up by month.
pub fn first_day_apart(today: u64) -> u64 {
    first_of_month(today.saturating_sub(DAYS_KEPT_APART))
}

/// Adds each day before `first_apart` to the first of its month.
pub fn fold_into_months<T: Default>(days: &mut BTreeMap<u64, T>, first_apart: u64, add: impl Fn(&mut T, T)) {
    let recent = days.split_off(&first_apart);
    for (day, figures) in std::mem::replace(days, recent) {
        add(days.entry(first_of_month(day)).or_default(), figures);
    }
}

impl Usage {
    pub(super) fn add(&mut self, day: u64, figures: &DailyUsage) {
        if !self.days.contains_key(&day) {
            fold_into_months(&mut self.days, first_day_apart(day), |month, figures| month.add(&figures));
        }
        self.days.entry(day).or_default().add(figures);
    }
}

impl Account {
    /// The decayed GPU-seconds and core-seconds, including running work. The result does not depend on how often usage
    /// is charged.
    pub fn decayed_usage(&self, now: Time, half_life: Duration) -> (f64, f64) {
        let (elapsed, running) = (now.since(self.usage.at).as_secs_f64(), &self[UsageBasis::Occupied]);
        let rate = LN_2 / half_life.as_secs_f64();
        let lost = if half_life.is_zero() { 0.0 } else { -(-rate * elapsed).exp_m1() };
        let seconds = if half_life.is_zero() { elapsed } else { lost / rate };
        let advanced = |before: f64, held: f64| before * (1.0 - lost) + held * seconds;
        (
            advanced(self.usage.gpu_seconds, Amount(self.gpus_by_tier.iter().sum()).as_f64()),
            advanced(self.usage.core_seconds, running.used(Limit::Cores) as f64),
        )
    }

    /// What running work has used since it was last charged, by day.
    pub fn uncharged_days(&self, now: Time) -> impl Iterator<Item = (u64, DailyUsage)> + use<> {
        let (from, cores, gpus) = (self.usage.at.0, self[UsageBasis::Occupied].used(Limit::Cores), self.gpus_by_tier);
        let to = if cores == 0 { from } else { now.0 };
        (from / DAY_MS..to.div_ceil(DAY_MS)).filter(move |_| from < to).map(move |day| {
            let time = to.min((day + 1) * DAY_MS) - from.max(day * DAY_MS);
            (
                day,
                DailyUsage {
                    gpu_ms: gpus.map(|gpus| Amount(gpus).times(time).rounded_up()),
                    core_ms: cores.saturating_mul(time),
                    ..DailyUsage::default()
                },
            )
        })
    }

    /// Adds running work to the stored usage. Call this before the occupied resources or the half-life change.
    pub(super) fn charge(&mut self, now: Time, half_life: Duration) {
        if now != self.usage.at {
            let (decayed, days) = (self.decayed_usage(now, half_life), self.uncharged_days(now));
            let usage = Arc::make_mut(&mut self.usage);
            ((usage.gpu_seconds, usage.core_seconds), usage.at) = (decayed, now);
            days.for_each(|(day, figures)| usage.add(day, &figures));
        }
    }
}

impl State {
    /// The GPUs that tasks hold now, by tier, rounded up.
    pub fn gpus_in_use(&self) -> [u64; 4] {
        let mut totals = [0; 4];
        for account in self.accounts().values() {
            totals.iter_mut().zip(account.gpus_by_tier).for_each(|(total, gpus)| *total += gpus);
        }
        totals.map(|units| Amount(units).rounded_up())
    }
}
