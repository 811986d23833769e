//! How a snapshot stores jobs. Each environment is written once, with the first job that has it.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use imbl::OrdMap;
use neap_spec::ids::JobId;
use neap_spec::program::{Environment, Program};
use serde::de::{Error, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{Job, RecentTerms};

pub type Jobs = OrdMap<JobId, Arc<Job>>;

pub struct StoredJobs {
    pub(super) jobs: Jobs,
    /// Whether to leave out the variables that finished jobs inherited.
    pub(super) is_for_backup: bool,
}

/// Reads [`StoredJobs`] and keeps none, so that checking a snapshot does not double the memory.
pub struct CheckedJobs;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum EnvironmentRef {
    First(Environment),
    /// The index of an environment that was written earlier.
    Again(usize),
}

impl Serialize for StoredJobs {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        // The map's order is never used. It keeps each environment alive, so that no address is reused.
        let mut numbers = HashMap::new();
        serializer.collect_seq(self.jobs.values().map(|job| {
            let mut job = Job::clone(job);
            if self.is_for_backup && job.is_finished() {
                job.spec.program = Arc::new(job.spec.program.without_inherited());
                for version in job.model.others.values_mut() {
                    version.program = Arc::new(version.program.without_inherited());
                }
            }
            let reference = job.spec.program.environment.clone().map(|environment| {
                job.spec.program = Arc::new(Program { environment: None, ..Program::clone(&job.spec.program) });
                let next = numbers.len();
                match numbers.entry(Arc::as_ptr(&environment)).or_insert((next, environment.clone())).0 {
                    number if number == next => EnvironmentRef::First(environment),
                    number => EnvironmentRef::Again(number),
                }
            });
            (job, reference)
        }))
    }
}

impl<'de> Deserialize<'de> for StoredJobs {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (mut jobs, mut terms) = (Jobs::new(), RecentTerms::default());
        deserializer.deserialize_seq(EachJob(|mut job: Job| {
            terms.share(&mut job.spec.terms);
            jobs.insert(job.id, job.into());
        }))?;
        Ok(Self { jobs, is_for_backup: false })
    }
}

impl<'de> Deserialize<'de> for CheckedJobs {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(EachJob(drop)).map(|()| Self)
    }
}

struct EachJob<F: FnMut(Job)>(F);

impl<'de, F: FnMut(Job)> Visitor<'de> for EachJob<F> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a list of jobs")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<(), A::Error> {
        let mut environments: Vec<Environment> = Vec::new();
        while let Some((mut job, reference)) = list.next_element::<(Job, Option<EnvironmentRef>)>()? {
            let number = reference.map(|reference| match reference {
                EnvironmentRef::Again(number) => number,
                EnvironmentRef::First(environment) => {
                    environments.push(environment);
                    environments.len() - 1
                }
            });
            if let Some(number) = number {
                let environment = environments.get(number).ok_or_else(|| Error::custom("an unknown environment"))?;
                Arc::make_mut(&mut job.spec.program).environment = Some(environment.clone());
            }
            self.0(job);
        }
        Ok(())
    }
}
