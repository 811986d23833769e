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
use crate::metrics::Replies;
use crate::proxy::is_exposed;

/// How long a replica that could not be reached is only a last resort.
const DOUBT: Duration = Duration::from_secs(5);
/// By this long after a replica has closed its port, its agent has said so.
const AGENT_DELAY: Duration = Duration::from_secs(2);

pub struct Model {
    pub name: String,
    /// `/NAME`.
    pub prefix: Option<HeaderValue>,
    pub owner: String,
    pub created: u64,
    pub replies: Replies,
    is_public: AtomicBool,
    waiting: AtomicU32,
    state: Mutex<State>,
    /// There may be a replica now, or the job is over.
    pub changed: Notify,
    news: Arc<Notify>,
}

#[derive(Default)]
struct State {
    /// Without `ready`, which is in `routed`.
    route: Route,
    routed: Vec<Slot>,
    /// Those that still have requests.
    unrouted: Vec<Arc<Replica>>,
    /// So that equally busy replicas take turns.
    turn: usize,
    was_asked: bool,
    is_closed: bool,
}

struct Slot {
    replica: Arc<Replica>,
    is_silent: bool,
    doubted_at: Option<Instant>,
    /// Its port may be a stranger's by now, so it gets nothing until someone who knows has vouched for it.
    barred_at: Option<Instant>,
}

impl Slot {
    /// Returns whether this has lifted a bar.
    fn vouch_for(&mut self) -> bool {
        self.barred_at.take_if(|at| at.elapsed() >= AGENT_DELAY).is_some()
    }
}

/// A place in the queue.
pub struct Waiting<'a>(&'a Model);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.waiting.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Model {
    pub(super) fn new(route: &Route, news: Arc<Notify>) -> Self {
        Self {
            name: route.name.clone(),
            prefix: format!("/{}", route.name).try_into().ok(),
            owner: route.owner.clone(),
            created: route.created,
            replies: Replies::default(),
            is_public: AtomicBool::new(false),
            waiting: AtomicU32::new(0),
            state: Mutex::default(),
            changed: Notify::new(),
            news,
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("a panic ends the process")
    }

    pub fn is_public(&self) -> bool {
        self.is_public.load(Ordering::Relaxed)
    }

    pub fn takes(&self, token: &TokenHash) -> bool {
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
        state.was_asked = true;
        let (before, after) = state.routed.split_at(state.turn.min(state.routed.len()));
        let in_turn = (before.len()..).zip(after).chain((0..).zip(before)).filter(|(_, slot)| slot.barred_at.is_none());
        // Of those that could not be reached, the one that was tried longest ago.
        let (at, slot) = in_turn.min_by_key(|(_, slot)| (slot.doubted_at, slot.is_silent, slot.replica.requests()))?;
        state.turn = at + 1;
        Some(slot.replica.begin_request())
    }

    pub fn queue(&self, longest: u32) -> Option<Waiting<'_>> {
        let (ahead, place) = (self.waiting.fetch_add(1, Ordering::Relaxed), Waiting(self));
        if ahead == 0 {
            self.news.notify_one();
        }
        (ahead < longest).then_some(place)
    }

    /// Returns whether this is news.
    pub fn note_unreachable(&self, task: TaskId, error: &io::Error) -> bool {
        let mut state = self.state();
        let Some(slot) = state.routed.iter_mut().find(|slot| slot.replica.task == task) else { return false };
        let mark =
            if error.kind() == io::ErrorKind::ConnectionRefused { &mut slot.barred_at } else { &mut slot.doubted_at };
        mark.replace(Instant::now()).is_none()
    }

    pub(super) fn update(&self, mut route: Route, threads: usize) {
        let state = &mut *self.state();
        let mut earlier: BTreeMap<TaskId, Slot> =
            state.routed.drain(..).map(|slot| (slot.replica.task, slot)).collect();
        for target in std::mem::take(&mut route.ready) {
            let is_unmoved = earlier.get(&target.task).is_some_and(|slot| slot.replica.is_at(&target));
            let slot = is_unmoved.then(|| earlier.remove(&target.task)).flatten().unwrap_or_else(|| {
                let known =
                    state.unrouted.iter().position(|replica| replica.task == target.task && replica.is_at(&target));
                let new = || Arc::new(Replica::new(&target, threads, self.news.clone()));
                let replica = known.map_or_else(new, |at| state.unrouted.swap_remove(at));
                replica.set_routed(true);
                Slot { replica, is_silent: false, doubted_at: None, barred_at: None }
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

    /// The coordinator still has the routed replicas ready.
    pub(super) fn confirm(&self) {
        for slot in self.state().routed.iter_mut().filter(|slot| !slot.is_silent) {
            if slot.vouch_for() {
                self.changed.notify_waiters();
            }
        }
    }

    pub(super) fn heed(&self, task: TaskId, is_ready: bool) {
        for slot in self.state().routed.iter_mut().filter(|slot| slot.replica.task == task) {
            if !is_ready {
                slot.barred_at.get_or_insert_with(Instant::now);
            } else if slot.vouch_for() {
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

    /// Its ready replicas, its requests in flight, and those that wait.
    pub fn figures(&self) -> [u32; 3] {
        let state = self.state();
        let ready = state.routed.iter().filter(|slot| slot.barred_at.is_none()).count() as u32;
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
            requests: requests.max(std::mem::take(&mut state.was_asked).into()),
            released: state.route.draining.iter().copied().filter(is_idle).collect(),
            busy,
        }
    }

    pub(super) fn tidy(&self) {
        for slot in &mut self.state().routed {
            slot.doubted_at.take_if(|at| at.elapsed() >= DOUBT);
            slot.replica.close_stale_connections();
        }
    }
}
