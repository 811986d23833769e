//! What users and administrators ask for. Each request is refused whole, or takes effect; a round then follows.

use std::collections::BTreeMap;

use neap_policy::Policy;
use neap_protocol::api::{RangeRequest, Submission};
use neap_spec::exit::StopReason;
use neap_spec::ids::JobId;
use neap_spec::job::{JobSpec, ReplicaRange, Work};
use neap_spec::states::JobState;
use neap_spec::units::Time;

use crate::admission::resolve_range;
use crate::event::{Event, Fate, Outcome};
use crate::state::{Demand, Job, NodeId, Phase};
use crate::{Refusal, Scheduler};

/// A [`JobId`] given to these methods comes from [`crate::State::find_job`].
impl Scheduler {
    pub fn submit(&mut self, user: &str, submission: Submission) -> Result<JobId, Refusal> {
        self.submit_after(user, submission, &BTreeMap::new())
    }

    /// `archived` says how the jobs that it waits for ended, if they have left memory. Unless each such job is there,
    /// and is named by its id, the refusal is [`Refusal::Retired`].
    pub fn submit_after(
        &mut self,
        user: &str,
        submission: Submission,
        archived: &BTreeMap<JobId, JobState>,
    ) -> Result<JobId, Refusal> {
        let spec = self.state.admit(user, submission)?;
        let job = JobId(self.state.last.job + 1);
        let mut ended = Vec::new();
        for awaited in spec.after.iter().map(|dependency| dependency.job) {
            let state = match self.state.jobs.get(&awaited) {
                Some(awaited) => self.state.job_state(awaited),
                None => *archived.get(&awaited).ok_or(Refusal::Retired(awaited))?,
            };
            ended.extend(state.is_finished().then_some(Event::Recalled { job, awaited, state }));
        }
        self.emit(Event::Submitted { job, spec });
        ended.into_iter().for_each(|event| self.emit(event));
        Ok(job)
    }

    /// Empty unless the job is an array.
    pub(crate) fn live_elements(&self, array: JobId, is_wanted: impl Fn(&Job) -> bool) -> Vec<JobId> {
        let elements = self.state.jobs[&array].elements.iter().flat_map(|elements| elements.live.all());
        elements.filter(|element| is_wanted(&self.state.jobs[element])).collect()
    }

    pub fn cancel(&mut self, job: JobId) -> Result<(), Refusal> {
        // A failing job with `--requeue` is queued again if one of its nodes turns out to be lost.
        let may_come_back = self.state.jobs[&job].spec.lease.is_some();
        match &self.state.jobs[&job].phase {
            Phase::Array => {
                return self.live_elements(job, |_| true).into_iter().try_for_each(|each| self.cancel(each));
            }
            Phase::Finished(Outcome::Cancelled | Outcome::Unmet { .. })
            | Phase::Stopping(Fate::Finish(Outcome::Cancelled)) => {}
            Phase::Stopping(Fate::Finish(_)) if !may_come_back => {}
            Phase::Finished(_) => return Err(self.too_late(job, "cancel")),
            _ => {
                self.emit(Event::Stopped { job, reason: StopReason::Cancelled, fate: Fate::Finish(Outcome::Cancelled) })
            }
        }
        Ok(())
    }

    pub fn pause(&mut self, job: JobId) -> Result<(), Refusal> {
        match &self.state.jobs[&job].phase {
            Phase::Array => {
                return self
                    .live_elements(job, |each| !each.is_over())
                    .into_iter()
                    .try_for_each(|each| self.pause(each));
            }
            Phase::Paused | Phase::Stopping(Fate::Pause) => {}
            Phase::Finished(_) | Phase::Stopping(Fate::Finish(_)) => return Err(self.too_late(job, "pause")),
            _ => self.emit(Event::Stopped { job, reason: StopReason::Paused, fate: Fate::Pause }),
        }
        Ok(())
    }

    pub fn resume(&mut self, job: JobId) -> Result<(), Refusal> {
        let is_paused = |job: &Job| matches!(job.phase, Phase::Paused | Phase::Stopping(Fate::Pause));
        let mut paused = self.live_elements(job, is_paused);
        paused.extend(is_paused(&self.state.jobs[&job]).then_some(job));
        if paused.is_empty() {
            let state = self.state.job_state(&self.state.jobs[&job]);
            return Err(Refusal::Conflict(format!("job {job} is {state}, and only a paused job can be resumed")));
        }
        paused.into_iter().for_each(|job| self.emit(Event::Resumed { job }));
        Ok(())
    }

    pub fn scale(&mut self, id: JobId, asked: RangeRequest) -> Result<(), Refusal> {
        let job = &self.state.jobs[&id];
        let current = self.range_to_change(id, "scale")?;
        let range = resolve_range(asked, &job.spec.shape, Some(current)).map_err(Refusal::Invalid)?;
        self.check_resize(id, &JobSpec { work: Work::Inference(range), ..job.spec.clone() })?;
        if range != current {
            self.emit(Event::Rescaled { job: id, range });
            self.shrink_to_maximum(id);
        }
        Ok(())
    }

    pub(crate) fn range_to_change(&self, id: JobId, verb: &str) -> Result<ReplicaRange, Refusal> {
        let job = &self.state.jobs[&id];
        let done = format!("{}ed", verb.trim_end_matches('e'));
        let training = || Refusal::Conflict(format!("job {id} is a training job, and only inference can be {done}"));
        let range = job.range().ok_or_else(training)?;
        if job.is_over() {
            return Err(self.too_late(id, verb));
        }
        Ok(range)
    }

    /// What is guaranteed can change only while the job holds nothing.
    pub(crate) fn check_resize(&self, id: JobId, new: &JobSpec) -> Result<(), Refusal> {
        let job = &self.state.jobs[&id];
        if new.shape != job.spec.shape && job.stage().is_some() {
            return Err(Refusal::Conflict(format!(
                "job {id}'s GPUs, cores and memory cannot change while it is placed; pause it, update it once it has \
                 stopped, then resume it"
            )));
        }
        if Demand::of(new) == job.demand() {
            return Ok(());
        }
        if job.is_placed() {
            let advice = "pause it, scale it, then resume it";
            return Err(Refusal::Conflict(format!("job {id}'s minimum cannot change while it is placed; {advice}")));
        }
        self.state.check_possible(new)
    }

    /// `target` is `NODE`, or `NODE:GPU` with the GPU's index or UUID.
    pub fn set_drained(&mut self, target: &str, drained: bool) -> Result<NodeId, Refusal> {
        let (name, gpu) = target.split_once(':').map_or((target, None), |(name, gpu)| (name, Some(gpu)));
        let id = self.find_node(name)?;
        let node = &self.state.nodes[id];
        let find_gpu = |gpu: &str| {
            let found = node.present_gpus().find(|each| each.uuid == gpu || each.index.to_string() == gpu);
            let unknown = || Refusal::Unknown(format!("{name} has no GPU {gpu:?}; `neap nodes --gpus` lists them"));
            found.map(|gpu| gpu.uuid.clone()).ok_or_else(unknown)
        };
        self.emit(Event::Drained {
            node: node.name.clone(),
            gpu: gpu.map(find_gpu).transpose()?,
            drained,
            reason: None,
        });
        Ok(id)
    }

    /// `at` is by the wall clock. Until then, the node takes only training whose time limit ends before it.
    pub fn plan_drain(&mut self, name: &str, at: Time) -> Result<NodeId, Refusal> {
        if name.contains(':') {
            return Err(Refusal::Invalid("--at is for a whole node; leave out the GPU, or drain it now".to_owned()));
        }
        let id = self.find_node(name)?;
        let (node, now) = (&self.state.nodes[id], self.state.moment().wall);
        if node.drained {
            return Err(Refusal::Conflict(format!(
                "{name} is drained already; to use it until then, undrain it first"
            )));
        }
        if at < now {
            let (at, now) = (at.rfc3339(), now.rfc3339());
            return Err(Refusal::Invalid(format!("{at} is past, as it is now {now}; leave out --at to drain at once")));
        }
        self.emit(Event::DrainPlanned { node: node.name.clone(), at });
        Ok(id)
    }

    /// The work on a node that `is_silent` is given up: at once, or when its lease ends. With `force`, the caller
    /// vouches that nothing runs there.
    pub fn remove_node(&mut self, name: &str, is_silent: bool, force: bool) -> Result<(), Refusal> {
        let known = name.to_owned().try_into().ok().and_then(|name| self.state.nodes.find(&name));
        let id = known.map_or_else(|| self.find_node(name), Ok)?;
        if let Some(task) = self.state.tasks_on(id).find(|task| task.is_occupying() && !is_silent && !force) {
            return Err(Refusal::Conflict(format!(
                "{name} is still running job {}; `neap drain {name}`, and let its jobs end or cancel them",
                task.job
            )));
        }
        if !self.state.nodes[id].removed {
            self.emit(Event::NodeRemoved { node: self.state.nodes[id].name.clone() });
        }
        self.write_off(id, "the node was removed", |state, task| force || state.lease_of(task).is_none());
        Ok(())
    }

    fn find_node(&self, name: &str) -> Result<NodeId, Refusal> {
        let id = name.to_owned().try_into().ok().and_then(|name| self.state.nodes.find(&name));
        id.filter(|&id| !self.state.nodes[id].removed)
            .ok_or_else(|| Refusal::Unknown(format!("there is no node {name:?}; `neap nodes` lists them")))
    }

    pub fn set_policy(&mut self, policy: Policy) {
        if policy != self.state.policy {
            self.emit(Event::PolicySet { policy });
            self.fair_shares = Default::default();
        }
    }

    pub(crate) fn too_late(&self, job: JobId, verb: &str) -> Refusal {
        let state = self.state.job_state(&self.state.jobs[&job]);
        Refusal::Conflict(format!("job {job} is over ({state}), so there is nothing to {verb}"))
    }
}
