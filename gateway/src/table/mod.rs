//! The routing table: models by name, their replicas, and the requests on each.

mod choice;
mod model;
mod names;
mod prefixes;
mod replica;
mod slot;
mod users;
mod vitals;

use std::collections::{BTreeMap, BTreeSet};
use std::hash::RandomState;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, RwLock, RwLockReadGuard, RwLockWriteGuard};

pub use choice::Needs;
pub use model::{Model, TRIAL_TIME};
pub use names::Missing;
use names::Names;
use neap_protocol::routes::{Load, Routes};
use neap_protocol::token::TokenHash;
use neap_protocol::wire::TaskReport;
use neap_spec::ids::JobId;
pub use prefixes::Prompt;
pub use replica::{Connection, InFlight, Leave, Replica};
use tokio::sync::{Notify, oneshot};
pub use users::User;
use users::Users;
pub use vitals::Verdict;

use crate::secrets::Token;

pub struct Table {
    models: RwLock<Models>,
    is_complete: AtomicBool,
    pub shared: Arc<Shared>,
}

/// What all models and replicas use.
#[derive(Default)]
pub struct Shared {
    threads: usize,
    /// Notified when the coordinator needs a report at once.
    pub report_due: Notify,
    pub prompt_key: RandomState,
    prefixes: Mutex<prefixes::Index>,
}

impl Shared {
    fn prefixes(&self) -> MutexGuard<'_, prefixes::Index> {
        self.prefixes.lock().expect("a panic ends the process")
    }
}

#[derive(Default)]
struct Models {
    names: Names,
    by_job: BTreeMap<JobId, Arc<Model>>,
    users: Users,
}

/// A replica that has begun to get requests.
pub struct Routed {
    pub model: Arc<Model>,
    pub replica: Arc<Replica>,
    /// Completes when it gets no more.
    pub unrouted: oneshot::Receiver<()>,
}

impl Table {
    pub fn new(threads: usize) -> Self {
        let shared = Arc::new(Shared { threads, ..Shared::default() });
        Self { models: RwLock::default(), is_complete: false.into(), shared }
    }

    fn read(&self) -> RwLockReadGuard<'_, Models> {
        self.models.read().expect("a panic ends the process")
    }

    fn write(&self) -> RwLockWriteGuard<'_, Models> {
        self.models.write().expect("a panic ends the process")
    }

    /// Whether every route and token has arrived. Until then, no name or token can be called wrong.
    pub fn is_complete(&self) -> bool {
        self.is_complete.load(Ordering::Acquire)
    }

    pub fn by_job(&self, job: JobId) -> Result<Arc<Model>, Missing> {
        self.read().by_job.get(&job).cloned().ok_or(Missing::Unknown)
    }

    pub fn by_job_name(&self, name: &str) -> Result<Arc<Model>, Missing> {
        self.read().names.jobs.get(name).cloned().ok_or(Missing::Unknown)
    }

    pub fn by_any_name(&self, name: &str, token: &Token) -> Result<Arc<Model>, Missing> {
        self.read().names.resolve(name, token).cloned()
    }

    pub fn all(&self) -> Vec<Arc<Model>> {
        self.read().names.jobs.values().cloned().collect()
    }

    pub fn any(&self, is_wanted: impl Fn(&Model) -> bool) -> bool {
        self.read().by_job.values().any(|model| is_wanted(model))
    }

    pub fn open_to(&self, token: &Token) -> BTreeMap<String, Arc<Model>> {
        self.read().names.open_to(token)
    }

    pub fn user_of(&self, token: &TokenHash) -> Option<Arc<User>> {
        self.read().users.with_token(token)
    }

    pub fn token_digests(&self) -> BTreeMap<u8, u64> {
        self.read().users.digests.clone()
    }

    pub fn clear(&self) {
        self.is_complete.store(false, Ordering::Release);
        std::mem::take(&mut *self.write()).by_job.values().for_each(|model| model.close());
    }

    /// Returns the replicas that are newly routed to.
    pub fn update(&self, Routes { jobs, changed, token_pages, tokens_digest, .. }: Routes) -> Vec<Routed> {
        let (jobs, mut models, mut routed) = (BTreeSet::from_iter(jobs), self.write(), Vec::new());
        let Models { names, by_job, users } = &mut *models;
        token_pages.into_iter().for_each(|(number, page)| users.set_page(number, page));
        let before = by_job.len();
        by_job.retain(|job, model| {
            if !jobs.contains(job) {
                model.close();
            }
            jobs.contains(job)
        });
        let mut has_new_names = by_job.len() < before;
        for route in changed {
            let new = || Arc::new(Model::new(&route, self.shared.clone()));
            let model = by_job.entry(route.job).or_insert_with(new);
            // Restoring one backup twice gives job ids out again.
            if model.name != route.name {
                std::mem::replace(model, new()).close();
            }
            has_new_names |= model.route(|known| known.name != route.name || known.listed != route.listed);
            routed.extend(model.update(route));
        }
        if has_new_names {
            *names = Names::of(by_job.values());
        }
        self.is_complete.fetch_or(by_job.len() == jobs.len() && users.digest() == tokens_digest, Ordering::Release);
        by_job.values().for_each(|model| model.confirm_ready());
        routed
    }

    /// Applies an agent's report directly, while no coordinator is sending routes.
    pub fn apply_task_reports(&self, tasks: &[TaskReport]) {
        let models = self.read();
        for TaskReport { task, status, job, health, .. } in tasks {
            if !status.is_live() {
                models.by_job.values().for_each(|model| model.set_ready(*task, false));
            } else if let Some((model, health)) = job.and_then(|job| models.by_job.get(&job)).zip(health.as_ref()) {
                model.set_ready(*task, health.ready);
            }
        }
    }

    pub fn loads(&self) -> Vec<Load> {
        self.read().by_job.values().map(|model| model.load()).collect()
    }

    pub fn expire_stale(&self) {
        self.read().by_job.values().for_each(|model| model.expire_stale());
    }
}
