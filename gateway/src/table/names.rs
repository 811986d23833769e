//! Which model a name means to a caller: a job's name, or one that a job's server lists.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Model;
use crate::secrets::Token;

#[derive(Default)]
pub struct Names {
    pub jobs: BTreeMap<String, Arc<Model>>,
    listed: BTreeMap<String, Vec<Lister>>,
}

struct Lister {
    model: Arc<Model>,
    /// Whether another user had the name first. Their clients may still be calling it.
    is_contested: bool,
}

pub enum Missing {
    Unknown,
    /// The names of the jobs that it could mean.
    Ambiguous(Vec<String>),
}

impl Names {
    pub fn of<'a>(models: impl Iterator<Item = &'a Arc<Model>>) -> Self {
        let mut names = Self::default();
        for model in models {
            names.jobs.insert(model.name.clone(), model.clone());
            for (name, is_contested) in model.listed().into_iter().filter(|(name, _)| *name != model.name) {
                names.listed.entry(name).or_default().push(Lister { model: model.clone(), is_contested });
            }
        }
        names
    }

    /// The model may be one that the token does not open, if the name is its job's.
    pub fn resolve(&self, name: &str, token: &Token) -> Result<&Arc<Model>, Missing> {
        let job = self.jobs.get(name);
        let Some(listers) = self.listed.get(name) else { return job.ok_or(Missing::Unknown) };
        if let Some(own) = job.filter(|job| token.is_owners(job)) {
            return Ok(own);
        }
        let own: Vec<_> = listers.iter().map(|each| &each.model).filter(|each| token.is_owners(each)).collect();
        if !own.is_empty() {
            return only(own);
        }
        let open: Vec<_> = listers.iter().filter(|each| token.may_use(&each.model)).collect();
        let Some(job) = job else {
            let is_taken = matches!(open[..], [only] if only.is_contested);
            return if is_taken { Err(Missing::Unknown) } else { only(open.iter().map(|each| &each.model).collect()) };
        };
        // A job's name yields only to another user who listed it before there was such a job.
        let earlier = open.iter().filter(|each| !each.is_contested && each.model.owner != job.owner);
        let earlier: Vec<_> = earlier.map(|each| &each.model).collect();
        let is_candidate = earlier.is_empty() || token.may_use(job);
        only(is_candidate.then_some(job).into_iter().chain(earlier).collect())
    }

    /// Every name by which the token reaches a model.
    pub fn open_to(&self, token: &Token) -> BTreeMap<String, Arc<Model>> {
        let by_job = self.jobs.iter().filter(|(_, model)| token.may_use(model));
        let listed = self.listed.keys().filter_map(|name| Some((name, self.resolve(name, token).ok()?)));
        let open = by_job.chain(listed.filter(|(_, model)| token.may_use(model)));
        open.map(|(name, model)| (name.clone(), model.clone())).collect()
    }
}

fn only(models: Vec<&Arc<Model>>) -> Result<&Arc<Model>, Missing> {
    match models[..] {
        [] => Err(Missing::Unknown),
        [model] => Ok(model),
        _ => Err(Missing::Ambiguous(models.iter().map(|model| model.name.clone()).collect())),
    }
}
