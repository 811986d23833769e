//! One model: its replicas, and the queue of requests that have none.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use hyper::header::HeaderValue;
use neap_protocol::routes::{Load, MAX_LISTED_NAMES, Route, Target};
use neap_spec::ids::{JobId, TaskId};
use tokio::sync::{Notify, oneshot};
use tokio::time::Instant;

use super::choice::{self, Needs, TRIAL_REQUESTS};
use super::prefixes::{Holders, Matches};
use super::replica::{InFlight, Leave, Replica};
use super::slot::Slot;
use super::vitals::Verdict;
use super::{Routed, Shared};
use crate::checks::Version;
use crate::metrics::{Count, ReplyCounts};

/// How long after the first replica is ready the requests that waited may go on waiting for those that are loading.
const SHARING_OUT: Duration = Duration::from_secs(10);
/// A trial does not wait for real requests if none has come for this long.
const QUIET: Duration = Duration::from_secs(5);
/// After this long, a trial is judged by the few requests that it has had.
pub const TRIAL_TIME: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Model {
    pub job: JobId,
    pub name: String,
    /// `/NAME`.
    pub prefix: Option<HeaderValue>,
    pub owner: String,
    pub created: u64,
    pub replies: ReplyCounts,
    pub hand_overs: Count,
    pub retries: Count,
    pub cut_replies: Count,
    /// Copies from the route, which save every request a lock.
    is_public: AtomicBool,
    limits_callers: AtomicBool,
    waiting: AtomicU32,
    state: Mutex<State>,
    /// Notified when a replica may have become available, or the job has ended.
    pub changed: Notify,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct State {
    /// The latest route, with its `ready` replicas moved to `routed`.
    route: Route,
    routed: Vec<Slot>,
    /// Replicas that are no longer routed to, but still have requests.
    unrouted: Vec<Arc<Replica>>,
    versions: BTreeMap<u32, Arc<Version>>,
    /// Whether any version has passed a probe, so that a new one should.
    had_sound_version: bool,
    /// When the route's trial began.
    trial_began: Option<Instant>,
    /// Where the search for a replica starts, so that equally busy ones take turns.
    next_slot: usize,
    /// Bits go round, so that a new replica does not inherit the prompts of one that has just gone.
    next_bit: u32,
    sharing_out_until: Option<Instant>,
    had_request: bool,
    last_request: Option<Instant>,
    /// When the route's names last changed. An older listing must not undo what another gateway has seen.
    names_changed: Option<Instant>,
    is_closed: bool,
}

/// Counts a request as waiting until it is dropped.
pub struct QueueGuard<'a>(&'a Model);

impl Drop for QueueGuard<'_> {
    fn drop(&mut self) {
        self.0.waiting.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Model {
    pub(super) fn new(route: &Route, shared: Arc<Shared>) -> Self {
        Self {
            job: route.job,
            name: route.name.clone(),
            prefix: format!("/{}", route.name).try_into().ok(),
            owner: route.owner.clone(),
            created: route.created,
            shared,
            ..Self::default()
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("a panic ends the process")
    }

    pub fn is_public(&self) -> bool {
        self.is_public.load(Ordering::Relaxed)
    }

    pub fn limit_of(&self, caller: &str) -> Option<u32> {
        self.limits_callers.load(Ordering::Relaxed).then(|| self.route(|route| route.caller_limits.of(caller)))?
    }

    /// Reads the latest route, whose `ready` is empty.
    pub fn route<T>(&self, read: impl FnOnce(&Route) -> T) -> T {
        read(&self.state().route)
    }

    pub fn listed(&self) -> BTreeMap<String, bool> {
        self.route(|route| route.listed.clone())
    }

    pub fn is_closed(&self) -> bool {
        self.state().is_closed
    }

    /// Whether the version will never have a replica again.
    pub fn has_retired(&self, version: u32) -> bool {
        self.route(|route| !route.versions.is_empty() && !route.versions.contains(&version))
    }

    pub fn had_sound_version(&self) -> bool {
        let state = self.state();
        state.had_sound_version || state.versions.values().any(|version| version.is_sound())
    }

    pub fn is_sharing_out(&self) -> bool {
        self.state().sharing_out_until.is_some()
    }

    pub fn replicas(&self) -> Vec<Arc<Replica>> {
        self.state().routed.iter().map(|slot| slot.replica.clone()).collect()
    }

    /// The request is counted under the lock that unrouting takes, so a drain cannot miss it.
    pub fn choose(&self, needs: &Needs) -> Option<InFlight> {
        let state = &mut *self.state();
        state.had_request = true;
        let share = state.share(self.waiting.load(Ordering::Relaxed)).filter(|_| !needs.is_urgent);
        let mut prefixes = needs.prompt.map(|prompt| (self.shared.prefixes(), prompt));
        let matches =
            prefixes.as_ref().map_or_else(Matches::default, |(index, prompt)| index.find(prompt, state.bits()));
        let at = choice::choose(&state.routed, state.next_slot, needs, &matches, share, state.route.trial)?;
        let slot = &state.routed[at];
        prefixes.iter_mut().for_each(|(index, prompt)| index.record(prompt, slot.bit));
        state.next_slot = at + 1;
        Some(slot.replica.begin_request(needs.prompt.map_or(0, |prompt| prompt.bytes - matches.cached_on(slot.bit))))
    }

    pub fn queue(&self, max_length: u32) -> Option<QueueGuard<'_>> {
        let (ahead, guard) = (self.waiting.fetch_add(1, Ordering::Relaxed), QueueGuard(self));
        if ahead == 0 {
            self.shared.report_due.notify_one();
        }
        (ahead < max_length).then_some(guard)
    }

    /// Returns whether the replica was not yet marked in this way.
    pub fn note_unreachable(&self, task: TaskId, error: &io::Error) -> bool {
        self.state().slot(task).is_some_and(|slot| slot.note_unreachable(error))
    }

    /// Returns the replicas that are newly routed to.
    pub(super) fn update(self: &Arc<Self>, mut route: Route) -> Vec<Routed> {
        let (state, mut added) = (&mut *self.state(), Vec::new());
        if state.routed.iter().all(|slot| !slot.is_usable()) && self.waiting.load(Ordering::Relaxed) > 1 {
            state.sharing_out_until = Some(Instant::now() + SHARING_OUT);
        }
        let mut ready: BTreeMap<TaskId, Target> = route.ready.drain(..).map(|target| (target.task, target)).collect();
        let is_gone = |slot: &mut Slot| !ready.get(&slot.replica.task()).is_some_and(|target| slot.replica.is(target));
        for slot in state.routed.extract_if(.., is_gone) {
            slot.replica.set_routed(false);
            state.unrouted.push(slot.replica);
        }
        for slot in &mut state.routed {
            slot.is_silent = ready.remove(&slot.replica.task()).is_some_and(|target| target.is_silent);
        }
        for target in ready.into_values() {
            let (replica, (checked, unrouted)) = (state.replica_for(&target, &self.shared), oneshot::channel());
            replica.set_routed(true);
            let mut slot = Slot::new(replica.clone(), state.free_bit(), checked);
            slot.is_silent = target.is_silent;
            state.routed.push(slot);
            added.push(Routed { model: self.clone(), replica, unrouted });
        }
        if !route.listed.keys().eq(state.route.listed.keys()) {
            state.names_changed = Some(Instant::now());
        }
        self.is_public.store(route.public, Ordering::Relaxed);
        self.limits_callers.store(!neap_spec::is_default(&route.caller_limits), Ordering::Relaxed);
        if route.trial != state.route.trial {
            state.trial_began = Some(Instant::now());
        }
        state.route = route;
        state.had_sound_version |= state.versions.values().any(|version| version.is_sound());
        state
            .versions
            .retain(|&number, version| Arc::strong_count(version) > 1 || state.route.next_version == Some(number));
        for replica in &state.unrouted {
            replica.is_draining.store(state.route.draining.contains(&replica.task()), Ordering::SeqCst);
            replica.set_leave(state.leave(replica));
        }
        self.changed.notify_waiters();
        added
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
        let mut state = self.state();
        let Some(slot) = state.slot(task) else { return };
        if !is_ready {
            slot.block();
        } else if slot.unblock() {
            self.changed.notify_waiters();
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
        let ready = state.routed.iter().filter(|slot| slot.is_usable()).count() as u32;
        [ready, state.replicas().map(|replica| replica.requests()).sum(), self.waiting.load(Ordering::Relaxed)]
    }

    pub(super) fn load(&self) -> Load {
        let state = &mut *self.state();
        state.unrouted.retain(|replica| replica.requests() > 0);
        let busy = state.replicas().map(|each| (each.task(), each.requests())).filter(|&(_, count)| count > 0);
        let busy: Vec<_> = busy.collect();
        let requests = self.waiting.load(Ordering::Relaxed) + busy.iter().map(|&(_, count)| count).sum::<u32>();
        let had_request = std::mem::take(&mut state.had_request);
        state.last_request = had_request.then(Instant::now).or(state.last_request);
        let is_idle = |task: &TaskId| busy.iter().all(|(each, _)| each != task);
        let mut load = Load {
            job: self.job,
            version: state.route.version,
            requests: requests.max(had_request.into()),
            released: state.route.draining.iter().copied().filter(is_idle).collect(),
            busy,
            passed: state.passed_trial(),
            probation: state.route.probation.and_then(|number| Some((number, state.versions.get(&number)?.works()?))),
            can_continue: state.can_continue(),
            listed: state.new_names(),
            ..Load::default()
        };
        for Slot { replica, .. } in state.routed.iter().filter(|slot| slot.replica.vitals.is_sick()) {
            match &*replica.vitals.verdict() {
                Verdict::Well => {}
                Verdict::Failing(problem) => load.failing.push((replica.task(), problem.clone())),
                Verdict::Stalled => load.stalled.push(replica.task()),
            }
        }
        load
    }

    pub(super) fn expire_stale(&self) {
        self.state().routed.iter_mut().for_each(Slot::expire_stale);
    }
}

impl State {
    fn slot(&mut self, task: TaskId) -> Option<&mut Slot> {
        self.routed.iter_mut().find(|slot| slot.replica.task() == task)
    }

    fn replicas(&self) -> impl Iterator<Item = &Arc<Replica>> {
        self.routed.iter().map(|slot| &slot.replica).chain(&self.unrouted)
    }

    fn bits(&self) -> Holders {
        self.routed.iter().fold(0, |bits, slot| bits | slot.bit)
    }

    fn free_bit(&mut self) -> Holders {
        let (taken, bit) = (self.bits(), |at| Holders::rotate_left(1, at));
        let free = (self.next_bit..self.next_bit + Holders::BITS).find(|&at| taken & bit(at) == 0);
        let at = free.unwrap_or(self.next_bit);
        self.next_bit = (at + 1) % Holders::BITS;
        bit(at)
    }

    fn replica_for(&mut self, target: &Target, shared: &Arc<Shared>) -> Arc<Replica> {
        if let Some(at) = self.unrouted.iter().position(|replica| replica.is(target)) {
            return self.unrouted.swap_remove(at);
        }
        let version = self.versions.entry(target.version).or_insert_with(|| Arc::new(Version::new(target.version)));
        Arc::new(Replica::new(target.clone(), version.clone(), shared.clone()))
    }

    /// The most requests that a replica may have while others are about to be ready.
    fn share(&mut self, waiting: u32) -> Option<u32> {
        self.sharing_out_until.take_if(|until| self.route.loading == 0 || *until <= Instant::now());
        self.sharing_out_until?;
        let requests = waiting + self.routed.iter().map(|slot| slot.replica.requests()).sum::<u32>();
        Some(requests.div_ceil(self.routed.len() as u32 + self.route.loading).max(1))
    }

    /// Which requests should leave a replica that is no longer routed to. None should if it has nowhere to go.
    fn leave(&self, replica: &Replica) -> Leave {
        let (route, version) = (&self.route, replica.version.number);
        let may_wait = route.draining.contains(&replica.task()) && !route.max_wait.is_zero();
        let ready = self.routed.iter().filter(|slot| slot.is_usable()).map(|slot| slot.replica.version.number);
        let versions = ready.chain(route.next_version.filter(|_| may_wait));
        // Another version would start a reply again, which is worse than letting a sound replica finish it.
        let to_another = if replica.is_giving_way() { Leave::None } else { Leave::Unbegun };
        versions.map(|each| if each == version { Leave::All } else { to_another }).max().unwrap_or(Leave::None)
    }

    fn passed_trial(&self) -> Option<TaskId> {
        let replica = self.replicas().find(|replica| Some(replica.task()) == self.route.trial)?;
        let is_quiet = self.last_request.is_none_or(|at| at.elapsed() >= QUIET) && replica.requests() == 0;
        let (vitals, is_due) = (&replica.vitals, self.trial_began.is_some_and(|at| at.elapsed() >= TRIAL_TIME));
        let is_at_work = vitals.asked_and_progress().1 > 0 || replica.requests() == 0;
        let has_passed = vitals.answered() >= TRIAL_REQUESTS
            || is_quiet && vitals.errors() == 0
            || is_due && (vitals.answered() > 0 || is_at_work && vitals.strikes() == 0);
        // Some servers never take a probe.
        let is_checked = replica.has_been_checked() || is_due && (vitals.answered() > 0 || !self.had_sound_version);
        (is_checked && !vitals.is_sick() && has_passed).then(|| replica.task())
    }

    fn can_continue(&self) -> Option<(u32, bool)> {
        let number = self.route.next_version?;
        Some((number, self.versions.get(&number)?.can_continue()?))
    }

    /// The names that the replicas list, if the route has others.
    fn new_names(&self) -> Option<BTreeSet<String>> {
        let answers = self.routed.iter().filter_map(|slot| slot.replica.listing.names());
        let fresh: Vec<_> = answers.filter(|(_, at)| self.names_changed.is_none_or(|changed| changed <= *at)).collect();
        // A name goes only once every replica has been asked. A sleeping model keeps its names, so that they wake it.
        let is_complete = !fresh.is_empty() && fresh.len() == self.routed.len();
        let kept = self.route.listed.keys().filter(|_| !is_complete);
        let names: BTreeSet<&String> = fresh.iter().flat_map(|(names, _)| names.iter()).chain(kept).collect();
        let names = || names.iter().copied().take(MAX_LISTED_NAMES);
        (!names().eq(self.route.listed.keys())).then(|| names().cloned().collect())
    }
}
