//! One model: choosing a replica for a request, and the queue of requests that have none.

use std::collections::BTreeMap;
use std::io;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use hyper::header::HeaderValue;
use neap_protocol::routes::{Load, Route};
use neap_protocol::token::TokenHash;
use neap_spec::ids::TaskId;
use neap_spec::units::Time;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::replica::{InFlight, Replica};
use crate::metrics::ReplyCounts;
use crate::proxy::is_exposed;

/// How long a replica that could not be reached is only a last resort.
const UNREACHABLE_BACKOFF: Duration = Duration::from_secs(5);
/// An agent reports within this time that a replica has closed its port.
const MAX_AGENT_REPORT_DELAY: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Model {
    pub name: String,
    /// `/NAME`.
    pub prefix: Option<HeaderValue>,
    pub owner: String,
    pub created: u64,
    pub replies: ReplyCounts,
    is_public: AtomicBool,
    waiting: AtomicU32,
    state: Mutex<State>,
    /// Notified when a replica may have become available, or the job has ended.
    pub changed: Notify,
    report_due: Arc<Notify>,
}

#[derive(Default)]
struct State {
    /// The latest route, with its `ready` replicas moved to `routed`.
    route: Route,
    routed: Vec<Slot>,
    /// Replicas that are no longer routed to, but still have requests.
    unrouted: Vec<Arc<Replica>>,
    /// Where the search for a replica starts, so that equally busy ones take turns.
    next_slot: usize,
    had_request: bool,
    is_closed: bool,
}

struct Slot {
    replica: Arc<Replica>,
    is_silent: bool,
    unreachable_at: Option<Instant>,
    /// Another process may have the replica's port by now, so it gets no requests until it is confirmed ready.
    blocked_at: Option<Instant>,
}

impl Slot {
    /// Returns whether the replica was unblocked. A confirmation that may be older than the block does not count.
    fn unblock(&mut self) -> bool {
        self.blocked_at.take_if(|at| at.elapsed() >= MAX_AGENT_REPORT_DELAY).is_some()
    }
}

/// Counts a request as waiting until it is dropped.
pub struct QueueGuard<'a>(&'a Model);

impl Drop for QueueGuard<'_> {
    fn drop(&mut self) {
        self.0.waiting.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Model {
    pub(super) fn new(route: &Route, report_due: Arc<Notify>) -> Self {
        Self {
            name: route.name.clone(),
            prefix: format!("/{}", route.name).try_into().ok(),
            owner: route.owner.clone(),
            created: route.created,
            report_due,
            ..Self::default()
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("a panic ends the process")
    }

    pub fn is_public(&self) -> bool {
        self.is_public.load(Ordering::Relaxed)
    }

    pub fn accepts_token(&self, token: &TokenHash) -> bool {
        self.state().route.tokens.get(token).is_some_and(|&expiry| Time::now() < expiry)
    }

    pub fn exposes(&self, path: &str) -> bool {
        is_exposed(&self.state().route.exposed, path)
    }

    pub fn is_closed(&self) -> bool {
        self.state().is_closed
    }

    pub fn is_paused(&self) -> bool {
        self.state().route.is_paused
    }

    pub fn max_wait(&self) -> Duration {
        self.state().route.max_wait
    }

    /// The request is counted under the lock that unrouting takes, so a drain cannot miss it.
    pub fn choose(&self) -> Option<InFlight> {
        let state = &mut *self.state();
        state.had_request = true;
        let (before, after) = state.routed.split_at(state.next_slot.min(state.routed.len()));
        let rotated =
            (before.len()..).zip(after).chain((0..).zip(before)).filter(|(_, slot)| slot.blocked_at.is_none());
        // Reachable replicas come first. Among the rest, the one that was tried longest ago does.
        let (at, slot) =
            rotated.min_by_key(|(_, slot)| (slot.unreachable_at, slot.is_silent, slot.replica.requests()))?;
        state.next_slot = at + 1;
        Some(slot.replica.begin_request())
    }

    pub fn queue(&self, max_length: u32) -> Option<QueueGuard<'_>> {
        let (ahead, guard) = (self.waiting.fetch_add(1, Ordering::Relaxed), QueueGuard(self));
        if ahead == 0 {
            self.report_due.notify_one();
        }
        (ahead < max_length).then_some(guard)
    }

    /// Returns whether the replica was not yet marked in this way.
    pub fn note_unreachable(&self, task: TaskId, error: &io::Error) -> bool {
        let mut state = self.state();
        let Some(slot) = state.routed.iter_mut().find(|slot| slot.replica.task == task) else { return false };
        let mark = if error.kind() == io::ErrorKind::ConnectionRefused {
            &mut slot.blocked_at
        } else {
            &mut slot.unreachable_at
        };
        mark.replace(Instant::now()).is_none()
    }

    pub(super) fn update(&self, mut route: Route, threads: usize) {
        let state = &mut *self.state();
        let mut earlier: BTreeMap<TaskId, Slot> =
            state.routed.drain(..).map(|slot| (slot.replica.task, slot)).collect();
        for target in std::mem::take(&mut route.ready) {
            let is_unmoved = earlier.get(&target.task).is_some_and(|slot| slot.replica.has_address_of(&target));
            let slot = is_unmoved.then(|| earlier.remove(&target.task)).flatten().unwrap_or_else(|| {
                let known = state
                    .unrouted
                    .iter()
                    .position(|replica| replica.task == target.task && replica.has_address_of(&target));
                let new = || Arc::new(Replica::new(&target, threads, self.report_due.clone()));
                let replica = known.map_or_else(new, |at| state.unrouted.swap_remove(at));
                replica.set_routed(true);
                Slot { replica, is_silent: false, unreachable_at: None, blocked_at: None }
            });
            state.routed.push(Slot { is_silent: target.is_silent, ..slot });
        }
        for Slot { replica, .. } in earlier.into_values() {
            replica.set_routed(false);
            state.unrouted.push(replica);
        }
        self.is_public.store(route.public, Ordering::Relaxed);
        state.route = route;
        self.changed.notify_waiters();
    }

    /// Records that the coordinator still considers the routed replicas ready.
    pub(super) fn confirm_ready(&self) {
        for slot in self.state().routed.iter_mut().filter(|slot| !slot.is_silent) {
            if slot.unblock() {
                self.changed.notify_waiters();
            }
        }
    }

    pub(super) fn set_ready(&self, task: TaskId, is_ready: bool) {
        for slot in self.state().routed.iter_mut().filter(|slot| slot.replica.task == task) {
            if !is_ready {
                slot.blocked_at.get_or_insert_with(Instant::now);
            } else if slot.unblock() {
                self.changed.notify_waiters();
            }
        }
    }

    pub(super) fn close(&self) {
        let mut state = self.state();
        state.routed.drain(..).for_each(|slot| slot.replica.set_routed(false));
        state.is_closed = true;
        self.changed.notify_waiters();
    }

    /// The numbers of ready replicas, requests in flight and waiting requests.
    pub fn gauges(&self) -> [u32; 3] {
        let state = self.state();
        let ready = state.routed.iter().filter(|slot| slot.blocked_at.is_none()).count() as u32;
        let replicas = state.routed.iter().map(|slot| &slot.replica).chain(&state.unrouted);
        [ready, replicas.map(|replica| replica.requests()).sum(), self.waiting.load(Ordering::Relaxed)]
    }

    pub(super) fn load(&self) -> Load {
        let state = &mut *self.state();
        state.unrouted.retain(|replica| replica.requests() > 0);
        let replicas = state.routed.iter().map(|slot| &slot.replica).chain(&state.unrouted);
        let busy: Vec<_> = replicas.map(|each| (each.task, each.requests())).filter(|&(_, count)| count > 0).collect();
        let requests = self.waiting.load(Ordering::Relaxed) + busy.iter().map(|&(_, count)| count).sum::<u32>();
        let is_idle = |task: &TaskId| busy.iter().all(|(each, _)| each != task);
        Load {
            job: state.route.job,
            version: state.route.version,
            requests: requests.max(std::mem::take(&mut state.had_request).into()),
            released: state.route.draining.iter().copied().filter(is_idle).collect(),
            busy,
            ..Load::default()
        }
    }

    pub(super) fn expire_stale(&self) {
        for slot in &mut self.state().routed {
            slot.unreachable_at.take_if(|at| at.elapsed() >= UNREACHABLE_BACKOFF);
            slot.replica.close_stale_connections();
        }
    }
}
