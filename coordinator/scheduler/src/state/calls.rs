//! The requests and tokens of each model's callers, by day. Snapshots store this.

use std::collections::BTreeMap;

use neap_protocol::routes::{CallCounts, UsageBatch};
use neap_spec::units::Time;
use serde::{Deserialize, Serialize};

use super::usage::fold_into_months;
use super::{DAY_MS, first_day_apart};

/// A gateway that has been cut off for this many days, and then repeats a batch, has it counted twice.
const RUN_KEPT_DAYS: u64 = 30;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CallLog {
    /// By days since 1970 in UTC, and then by the model's name, its owner and the caller.
    pub days: BTreeMap<u64, BTreeMap<(String, String, String), CallCounts>>,
    pub first_apart: u64,
    /// The number and the day of the last batch from each instance of a gateway.
    runs: BTreeMap<String, (u64, u64)>,
}

impl CallLog {
    pub fn last_batch(&self, run: &str) -> Option<u64> {
        self.runs.get(run).map(|&(number, _)| number)
    }

    pub(super) fn add(&mut self, now: Time, run: &str, batch: &UsageBatch) {
        let today = now.0 / DAY_MS;
        if !self.days.contains_key(&today) {
            self.runs.retain(|_, (_, day)| today < *day + RUN_KEPT_DAYS);
            self.first_apart = self.first_apart.max(first_day_apart(today));
            fold_into_months(&mut self.days, self.first_apart, |month, rows| {
                rows.into_iter().for_each(|(key, counts)| *month.entry(key).or_default() += counts);
            });
        }
        self.runs.insert(run.to_owned(), (batch.number, today));
        let rows = self.days.entry(today).or_default();
        for calls in &batch.calls {
            *rows.entry((calls.model.clone(), calls.owner.clone(), calls.caller.clone())).or_default() += calls.counts;
        }
    }
}

#[cfg(test)]
mod tests {
    use neap_protocol::routes::Calls;

    use super::*;

    #[test]
    fn old_days_are_added_up_by_month_and_nothing_is_lost() {
        let (mut log, name, counts) =
            (CallLog::default(), String::new, CallCounts { requests: 1, ..CallCounts::default() });
        let calls = vec![Calls { model: name(), owner: name(), caller: name(), counts }];
        (0..400).for_each(|day| {
            log.add(Time(day * DAY_MS), &day.to_string(), &UsageBatch { number: 1, calls: calls.clone() })
        });
        let requests: Vec<u64> = log.days.values().flat_map(BTreeMap::values).map(|counts| counts.requests).collect();
        assert_eq!((&requests[..2], requests.iter().sum::<u64>()), (&[31, 28][..], 400));
        assert_eq!((log.last_batch("0"), log.last_batch("390")), (None, Some(1)));
    }
}
