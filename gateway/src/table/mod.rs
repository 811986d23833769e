//! The routing table: models by name, their replicas, and the requests on each.

mod choice;
mod model;
mod names;
mod prefixes;
mod replica;
mod slot;
mod vitals;

use std::collections::{BTreeMap, BTreeSet};
use std::hash::RandomState;
use std::sync::{Arc, Mutex, MutexGuard, RwLock, RwLockReadGuard, RwLockWriteGuard};

pub use choice::Needs;
pub use model::Model;
pub use names::Missing;
use names::Names;
use neap_protocol::routes::{KnownTokens, Load, Route};
use neap_protocol::token::TokenHash;
use neap_protocol::wire::TaskReport;
use neap_spec::ids::JobId;
use neap_spec::units::Time;
pub use prefixes::Prompt;
pub use replica::{Connection, InFlight, Leave, Replica};
use tokio::sync::{Notify, oneshot};
pub use vitals::Verdict;

use crate::secrets::Token;

pub struct Table {
    models: RwLock<Models>,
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
    /// Whether every route has arrived. Until then, an unknown name may still be a model's.
    is_complete: bool,
    /// The expiry and the user of each token, by its prefix.
    tokens: BTreeMap<u64, (Time, Option<Arc<str>>)>,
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
        Self { models: RwLock::default(), shared: Arc::new(Shared { threads, ..Shared::default() }) }
    }

    fn read(&self) -> RwLockReadGuard<'_, Models> {
        self.models.read().expect("a panic ends the process")
    }

    fn write(&self) -> RwLockWriteGuard<'_, Models> {
        self.models.write().expect("a panic ends the process")
    }

    fn find(&self, lookup: impl FnOnce(&Models) -> Result<&Arc<Model>, Missing>) -> Result<Arc<Model>, Missing> {
        let models = self.read();
        lookup(&models).cloned().map_err(|missing| if models.is_complete { missing } else { Missing::NoRoutesYet })
    }

    pub fn by_job(&self, job: JobId) -> Result<Arc<Model>, Missing> {
        self.find(|models| models.by_job.get(&job).ok_or(Missing::Unknown))
    }

    pub fn by_job_name(&self, name: &str) -> Result<Arc<Model>, Missing> {
        self.find(|models| models.names.jobs.get(name).ok_or(Missing::Unknown))
    }

    /// Who else has a name cannot be told from some of the routes, so this needs them all.
    pub fn by_any_name(&self, name: &str, token: &Token) -> Result<Arc<Model>, Missing> {
        self.find(|models| if models.is_complete { models.names.resolve(name, token) } else { Err(Missing::Unknown) })
    }

    /// Returns `None` until the coordinator has sent every route.
    pub fn all(&self) -> Option<Vec<Arc<Model>>> {
        let models = self.read();
        models.is_complete.then(|| models.names.jobs.values().cloned().collect())
    }

    pub fn open_to(&self, token: &Token) -> BTreeMap<String, Arc<Model>> {
        self.read().names.open_to(token)
    }

    /// Whether the token belongs to a user, even one with no model.
    pub fn is_known_token(&self, token: &TokenHash) -> bool {
        self.read().tokens.get(&token.prefix()).is_some_and(|&(expiry, _)| Time::now() < expiry)
    }

    pub fn user_of(&self, token: &TokenHash) -> Option<Arc<str>> {
        self.read().tokens.get(&token.prefix()).filter(|&&(expiry, _)| Time::now() < expiry)?.1.clone()
    }

    pub fn set_tokens(&self, known: KnownTokens) {
        let mut tokens: BTreeMap<_, _> = known.expiries.into_iter().map(|(prefix, at)| (prefix, (at, None))).collect();
        for (user, prefixes) in known.users {
            let user = Arc::<str>::from(user);
            prefixes
                .into_iter()
                .for_each(|each| _ = tokens.entry(each).and_modify(|token| token.1 = Some(user.clone())));
        }
        self.write().tokens = tokens;
    }

    pub fn clear(&self) {
        std::mem::take(&mut *self.write()).by_job.values().for_each(|model| model.close());
    }

    /// Returns the replicas that are newly routed to.
    pub fn update(&self, jobs: &[JobId], changed: Vec<Route>) -> Vec<Routed> {
        let (jobs, mut models, mut routed) = (BTreeSet::from_iter(jobs), self.write(), Vec::new());
        let Models { names, by_job, is_complete, .. } = &mut *models;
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
        *is_complete |= by_job.len() == jobs.len();
        by_job.values().for_each(|model| model.confirm_ready());
        routed
    }

    /// Applies an agent's report directly, while no coordinator is sending routes.
    pub fn apply_task_reports(&self, tasks: &[TaskReport]) {
        let models = self.read();
        for TaskReport { task, status, job, health } in tasks {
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
