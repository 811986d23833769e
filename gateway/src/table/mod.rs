//! The routing table: models by name, their replicas, and the requests on each.

mod listing;
mod model;
mod replica;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, RwLock, RwLockReadGuard, RwLockWriteGuard};

pub use listing::Listing;
pub use model::Model;
use neap_protocol::routes::{KnownTokens, Load, Route};
use neap_protocol::token::TokenHash;
use neap_protocol::wire::TaskReport;
use neap_spec::ids::JobId;
use neap_spec::units::Time;
pub use replica::{Connection, InFlight};
use tokio::sync::Notify;

pub struct Table {
    models: RwLock<Models>,
    threads: usize,
    /// Notified when the coordinator needs a report at once.
    pub report_due: Arc<Notify>,
}

#[derive(Default)]
struct Models {
    by_name: BTreeMap<String, Arc<Model>>,
    by_job: BTreeMap<JobId, Arc<Model>>,
    /// Whether every route has arrived. Until then, an unknown name may still be a model's.
    is_complete: bool,
    tokens: KnownTokens,
}

pub enum Missing {
    Unknown,
    NoRoutesYet,
}

impl Table {
    pub fn new(threads: usize) -> Self {
        Self { models: RwLock::default(), threads, report_due: Arc::default() }
    }

    fn read(&self) -> RwLockReadGuard<'_, Models> {
        self.models.read().expect("a panic ends the process")
    }

    fn write(&self) -> RwLockWriteGuard<'_, Models> {
        self.models.write().expect("a panic ends the process")
    }

    pub fn find(&self, name: &str) -> Result<Arc<Model>, Missing> {
        let models = self.read();
        models.by_name.get(name).cloned().ok_or(if models.is_complete {
            Missing::Unknown
        } else {
            Missing::NoRoutesYet
        })
    }

    /// Returns `None` until the coordinator has sent every route.
    pub fn all(&self) -> Option<Vec<Arc<Model>>> {
        let models = self.read();
        models.is_complete.then(|| models.by_name.values().cloned().collect())
    }

    /// Whether the token belongs to a user, even one with no model.
    pub fn is_known_token(&self, token: &TokenHash) -> bool {
        self.read().tokens.expiries.get(&token.prefix()).is_some_and(|&expiry| Time::now() < expiry)
    }

    pub fn set_tokens(&self, tokens: KnownTokens) {
        self.write().tokens = tokens;
    }

    pub fn clear(&self) {
        std::mem::take(&mut *self.write()).by_job.values().for_each(|model| model.close());
    }

    pub fn update(&self, jobs: &[JobId], changed: Vec<Route>) {
        let (jobs, mut models) = (BTreeSet::from_iter(jobs), self.write());
        let Models { by_name, by_job, is_complete, .. } = &mut *models;
        let before = by_job.len();
        by_job.retain(|job, model| {
            if !jobs.contains(job) {
                model.close();
            }
            jobs.contains(job)
        });
        let has_changed = by_job.len() < before || !changed.is_empty();
        for route in changed {
            let new = || Arc::new(Model::new(&route, self.report_due.clone()));
            let model = by_job.entry(route.job).or_insert_with(new);
            // Restoring one backup twice gives job ids out again.
            if model.name != route.name {
                std::mem::replace(model, new()).close();
            }
            model.update(route, self.threads);
        }
        if has_changed {
            *by_name = by_job.values().map(|model| (model.name.clone(), model.clone())).collect();
        }
        *is_complete |= by_job.len() == jobs.len();
        by_job.values().for_each(|model| model.confirm_ready());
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
