//! Chooses a replica: where the prompt is cached, unless the queue there costs more.

use neap_spec::ids::TaskId;

use super::prefixes::{Matches, Prompt};
use super::slot::Slot;

/// Costs are in bytes of prompt. One that is not cached delays this request and those behind it, and evicts another.
const UNCACHED_WEIGHT: u64 = 8;
/// What a request in flight costs once its prompt has been read.
const REQUEST_COST: u64 = 2000;
/// No cache is worth going where there are more requests than this many over one and a half times the mean.
const SPARE_REQUESTS: u64 = 3;
/// How many real requests a new version must answer before its rollout goes on.
pub const TRIAL_REQUESTS: u32 = 5;

/// What a request needs of its replica.
#[derive(Clone, Copy, Default)]
pub struct Needs<'a> {
    /// The version that began its reply. It can use no other.
    pub version: Option<u32>,
    /// The replica that has the response to which it refers.
    pub home: Option<TaskId>,
    /// The replicas that have failed it.
    pub failed: &'a [TaskId],
    /// An adapter may be loaded on only some replicas.
    pub name: Option<&'a str>,
    pub prompt: Option<&'a Prompt>,
    /// Whether it has waited long enough, or a reply is under way, so that it takes any replica that is ready.
    pub is_urgent: bool,
}

/// Returns the position of the slot. `first` wins ties, and no replica gets more than `share` requests.
pub fn choose(
    slots: &[Slot],
    first: usize,
    needs: &Needs,
    matches: &Matches,
    share: Option<u32>,
    trial: Option<TaskId>,
) -> Option<usize> {
    let usable = || slots.iter().filter(|slot| slot.is_usable());
    let most = needs.prompt.map_or(u64::MAX, |_| {
        let requests: u64 = usable().map(|slot| u64::from(slot.replica.requests())).sum();
        3 * requests / (2 * usable().count().max(1) as u64) + SPARE_REQUESTS
    });
    let is_allowed = |slot: &Slot| {
        slot.is_usable()
            && needs.version.is_none_or(|version| version == slot.replica.version.number)
            && share.is_none_or(|share| slot.replica.requests() < share)
    };
    let rank = |slot: &Slot| {
        let (replica, vitals) = (&slot.replica, &slot.replica.vitals);
        let (task, requests) = (replica.task(), replica.requests());
        let uncached = needs.prompt.map_or(0, |prompt| prompt.bytes - matches.cached_on(slot.bit).max(matches.common));
        // Only a request that can be sent again is spent on a trial.
        let is_tried_out =
            needs.prompt.is_some() && trial == Some(task) && vitals.answered() + requests < TRIAL_REQUESTS;
        let last_resort = (
            needs.home.is_some_and(|home| home != task),
            // Of the unreachable replicas, the one that was tried longest ago comes first.
            slot.unreachable_at,
            slot.is_silent,
            vitals.is_sick(),
            needs.name.is_some_and(|name| !replica.listing.has(name)),
            needs.failed.contains(&task),
            if needs.failed.is_empty() { 0 } else { vitals.errors() },
        );
        let cost = replica.queued_bytes() + UNCACHED_WEIGHT * u64::from(uncached) + REQUEST_COST * u64::from(requests);
        (last_resort, !is_tried_out, u64::from(requests) >= most, cost)
    };
    let first = first.min(slots.len());
    (first..slots.len()).chain(0..first).filter(|&at| is_allowed(&slots[at])).min_by_key(|&at| rank(&slots[at]))
}
