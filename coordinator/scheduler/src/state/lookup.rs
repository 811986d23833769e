//! Finds a job by its id or name, and says what state it is in.

use neap_spec::array::{Array, Element};
use neap_spec::ids::JobId;
use neap_spec::job::JobSpec;
use neap_spec::states::JobState;

use super::{AfterStop, Job, Phase, State};
use crate::refusal::Refusal;

impl State {
    pub fn jobs_in_memory(&self) -> u64 {
        self.jobs().len() as u64
    }

    pub fn has_had_jobs(&self) -> bool {
        self.last_ids().job > 0
    }

    /// Finds a job by its id, by the name of an unfinished inference job, or as an element like `7_3`. If an element's
    /// array has left memory, the refusal names the array.
    pub fn find_job(&self, reference: &str) -> Result<JobId, Refusal> {
        if let Some(element) = Element::parse(reference).filter(|_| !self.index().by_name.contains_key(reference)) {
            let array = &self.jobs()[&self.find_job(&element.array.to_string())?].spec.array;
            return self.find_job(&find_element(array.as_deref(), element)?.to_string());
        }
        let by_id = reference.parse().ok().filter(|id| (1..=self.last_ids().job).contains(id)).map(JobId);
        if let Some(id) = by_id.filter(|id| !self.jobs().contains_key(id)) {
            return Err(Refusal::Retired(id));
        }
        by_id.or_else(|| self.index().by_name.get(reference).copied()).ok_or_else(|| {
            let advice = match self.index().unfinished.iter().find(|job| *self.jobs()[job].spec.name == *reference) {
                Some(job) => format!("training goes by its id, and job {job} has that name"),
                None => "give an id from `neap jobs --all`, or an unfinished inference job's name".to_owned(),
            };
            Refusal::Unknown(format!("there is no job {reference:?}; {advice}"))
        })
    }

    pub fn spec(&self, job: JobId) -> &JobSpec {
        &self.jobs()[&job].spec
    }

    pub fn is_pausing(&self, job: JobId) -> bool {
        self.jobs()[&job].phase == Phase::Stopping(AfterStop::Pause)
    }

    pub fn is_requeueing(&self, job: JobId) -> bool {
        matches!(self.jobs()[&job].phase, Phase::Stopping(AfterStop::Requeue { .. }))
    }

    pub(crate) fn job_state(&self, job: &Job) -> JobState {
        match &job.phase {
            Phase::Gated => JobState::Held,
            Phase::Array => match self.leading_element(job) {
                Some(element) if element.stage().is_none() => self.job_state(element),
                _ if self.is_winding_down(job) => JobState::Stopping,
                _ if job.started_at.is_some() => JobState::Running,
                _ => JobState::Starting,
            },
            Phase::Waiting if self.is_held(job) => JobState::Held,
            Phase::Waiting => JobState::Queued,
            Phase::Started if job.started_at.is_some() => JobState::Running,
            Phase::Placed | Phase::Started => JobState::Starting,
            Phase::Stopping(_) => JobState::Stopping,
            Phase::Paused => JobState::Paused,
            Phase::Finished(outcome) => outcome.state(),
        }
    }

    /// Whether all the array's unfinished elements are stopping or paused.
    fn is_winding_down(&self, array: &Job) -> bool {
        let mut elements = array.elements.iter().flat_map(|elements| elements.live.all());
        elements.all(|element| matches!(self.jobs()[&element].phase, Phase::Stopping(_) | Phase::Paused))
    }

    /// The element whose state stands for an array's: one that is running, or else the next to run.
    pub(crate) fn leading_element(&self, array: &Job) -> Option<&Job> {
        array.elements.as_ref()?.live.all().next().map(|element| &*self.jobs()[&element])
    }

    pub fn revision(&self, job: JobId) -> Option<u64> {
        self.jobs().get(&job).map(|job| job.revision)
    }

    pub fn has_job(&self, job: JobId) -> bool {
        self.jobs().contains_key(&job)
    }

    /// The final state of a job, if it is in memory, has finished and is not an array.
    pub fn ending(&self, job: JobId) -> Option<JobState> {
        self.jobs().get(&job).filter(|job| job.is_finished() && job.elements.is_none()).map(|job| self.job_state(job))
    }

    /// The jobs that a limit or a quota holds.
    pub fn held_jobs(&self) -> impl Iterator<Item = JobId> {
        self.accounts().values().flat_map(|account| account.waiting(true)).flatten().map(|position| position.job)
    }
}

pub fn find_element(array: Option<&Array>, element: Element) -> Result<JobId, Refusal> {
    let id = element.array;
    let array = array.ok_or_else(|| Refusal::Unknown(format!("job {id} is not an array; call it {id}")))?;
    let unknown =
        || Refusal::Unknown(format!("there is no job {element}; `neap jobs --array {id}` lists the elements"));
    array.indices.job_of(element).ok_or_else(unknown)
}
