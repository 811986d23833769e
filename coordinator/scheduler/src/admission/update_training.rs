//! `neap update` for training. The options are merged over the job's own request, and the result is admitted again.

use std::sync::Arc;

use neap_protocol::api::Update;
use neap_spec::array::Array;
use neap_spec::capability::Capabilities;
use neap_spec::ids::{JobId, check_label};
use neap_spec::job::{Dependency, DependencyKind, JobKind, JobSpec, Work};
use neap_spec::nonzero;
use neap_spec::request::{JobName, JobRequest, Purpose};
use neap_spec::units::format_duration;

use super::changes::too_late;
use super::dependencies::{FinalStates, check_for_circle, ended_dependencies};
use super::rerun::request_of;
use super::resolve::{check_webhooks, resolve, resolve_comment, resolve_notify};
use super::time_limit::{Leeway, check_time_limit, new_time_limit};
use super::{check_active_jobs, check_possible};
use crate::decider::Decider;
use crate::refusal::Refusal;
use crate::round::{LimitReservations, ReleaseEstimates};
use crate::state::{Demand, Event, Job, State};

/// The options that can change while a job is placed. They need no new admission.
const WHILE_PLACED: [&str; 8] = ["time", "nice", "name", "comment", "retries", "array_limit", "notify", "notify_to"];
/// The options that shut a job's gate. An array has them for all its elements.
const CONDITIONS: [&str; 7] =
    ["after", "after_any", "after_failure", "after_start", "after_each", "begin", "singleton"];
/// The options that are part of the program, which stays as it is.
const OF_THE_PROGRAM: [&str; 9] =
    ["command", "directory", "environment", "env", "clean_env", "umask", "image", "mount", "image_workdir"];

/// Changes a job, or an array and its unfinished elements, or nothing.
///
/// An array's placed elements are left alone, unless all of the change is possible while they run.
pub fn amend(
    decider: &mut Decider,
    reserved_limits: &LimitReservations,
    id: JobId,
    asked: &Update,
    leeway: Leeway,
    archived: &FinalStates,
) -> Result<(), Refusal> {
    let state = decider.state();
    let (whole, change) = (&*state.jobs()[&id], Change::new(id, asked)?);
    change.check_job(state, whole)?;
    check_webhooks(state, &asked.request)?;
    let elements = state.live_elements(id, |each| !each.is_over() && (change.is_light() || each.stage().is_none()));
    let (mut edits, estimates) = (Vec::<(&Job, Vec<JobId>, JobSpec)>::new(), &mut ReleaseEstimates::new());
    for job in elements.iter().map(|each| &*state.jobs()[each]).chain([whole]) {
        if let Some(time) = &asked.request.time {
            let limit = new_time_limit(job, time).map_err(Refusal::Invalid)?;
            // A change of queue is checked by admission.
            if change.is_light() {
                check_time_limit(state, reserved_limits, job, limit, leeway, estimates).map_err(Refusal::Conflict)?;
            }
        }
        // Elements nearly always have the same options, and then share one event.
        match edits.last_mut().filter(|(like, ..)| are_alike(like, job)) {
            Some((_, jobs, _)) => jobs.push(job.id),
            None => edits.push((job, vec![job.id], change.apply(state, job)?)),
        }
    }
    let spec = edits.last().map_or(&whole.spec, |(.., spec)| spec);
    if spec.association != whole.spec.association {
        let added = if whole.elements.is_some() { elements.len() as u64 } else { 1 };
        check_active_jobs(state, &spec.association, added)?;
    }
    let mut regating = Vec::new();
    if change.has_any(&CONDITIONS) {
        check_for_circle(state, id, &spec.after)?;
        regating.push(Event::Regated { job: id });
        regating.extend(ended_dependencies(state, id, &spec.after, archived)?);
    }
    let event = |(like, jobs, spec): (&Job, Vec<JobId>, JobSpec)| Event::Edited {
        jobs,
        changes: change.describe(&spec),
        loses_place: asks_for_more(&like.spec, &spec),
        spec: JobSpec { program: Arc::default(), ..spec }.into(),
    };
    let events: Vec<Event> = edits.into_iter().map(event).chain(regating).collect();
    events.into_iter().for_each(|event| decider.emit(event));
    Ok(())
}

fn are_alike(one: &Job, other: &Job) -> bool {
    other.spec.element.is_some() && one.spec == JobSpec { element: one.spec.element, ..other.spec.clone() }
}

/// Whether a job must give up its place and its age, which it earned as a smaller job or under other limits.
fn asks_for_more(old: &JobSpec, new: &JobSpec) -> bool {
    let (from, to) = (Demand::of(old), Demand::of(new));
    (&old.association, &from.queue, from.tier) != (&new.association, &to.queue, to.tier)
        || to.count > from.count
        || to.shape.gpu_charge() > from.shape.gpu_charge()
        || to.shape.cores > from.shape.cores
        || to.shape.memory > from.shape.memory
        || to.shape.exclusive && !from.shape.exclusive
}

/// An update whose options are all for training.
struct Change<'a> {
    request: &'a JobRequest,
    unset: Vec<&'static str>,
    /// The options that are given or unset.
    fields: Vec<&'static str>,
}

impl<'a> Change<'a> {
    fn new(id: JobId, Update { request, unset, caller, below_minimum }: &'a Update) -> Result<Self, Refusal> {
        Purpose::Update.check(request).map_err(Refusal::Invalid)?;
        let is_for_training = |field: &str| {
            (Purpose::Submit(JobKind::Training).takes(field) || field == "array_limit")
                && Purpose::Update.takes(field)
                && !OF_THE_PROGRAM.contains(&field)
        };
        let field_of = |name: &String| {
            let field = name.replace('-', "_") + if name.ends_with("memory") { "_bytes" } else { "" };
            let found = JobRequest::FIELDS.iter().copied().find(|&each| each == field && is_for_training(each));
            found.filter(|field| !["name", "array_limit"].contains(field)).ok_or_else(|| {
                Refusal::Invalid(format!("{name:?} cannot be unset; name an option like after, begin, time or totals"))
            })
        };
        let unset = unset.iter().map(field_of).collect::<Result<Vec<_>, _>>()?;
        let fields: Vec<&str> = request.given().chain(unset.iter().copied()).collect();
        let other = fields.iter().copied().find(|field| !is_for_training(field));
        if let Some(field) = other.or(caller.as_ref().map(|_| "caller")).or(below_minimum.then_some("below_minimum")) {
            return Err(Refusal::Conflict(format!(
                "job {id} is a training job, so `{field}` cannot be updated; for that, submit another"
            )));
        }
        if fields.is_empty() {
            return Err(Refusal::Conflict(format!(
                "job {id} is a training job; give an option to change, like --time"
            )));
        }
        Ok(Self { request, unset, fields })
    }

    fn has_any(&self, fields: &[&str]) -> bool {
        self.fields.iter().any(|field| fields.contains(field))
    }

    fn is_light(&self) -> bool {
        self.unset.is_empty() && self.fields.iter().all(|field| WHILE_PLACED.contains(field))
    }

    fn check_job(&self, state: &State, job: &Job) -> Result<(), Refusal> {
        let id = job.id;
        let has_placed_elements = job.elements.as_ref().is_some_and(|elements| !elements.live.placed.is_empty());
        let problem = match job.spec.element {
            _ if job.is_over() => return Err(too_late(state, id, "update")),
            _ if job.is_inference() => format!("job {id} is inference; update it as a model"),
            _ if job.stage().is_some() && !self.is_light() => format!(
                "job {id} is placed, so it can only be given another --time, --nice, --name, --comment, --retries or \
                 --notify; for more, pause it, update it once it has stopped, then resume it"
            ),
            Some(element) if self.has_any(&CONDITIONS) || self.has_any(&["bank", "array_limit"]) => {
                format!("job {element} has its bank and its conditions from its array; update job {}", element.array)
            }
            Some(element) if self.has_any(&["comment"]) => {
                format!("job {element} has its comment from its array; update job {}", element.array)
            }
            Some(element) if self.has_any(&["notify", "notify_to"]) => {
                format!("job {element} is told of with its array; update job {}", element.array)
            }
            _ if self.has_any(&["array_limit"]) && job.elements.is_none() => {
                format!("job {id} is not an array; leave out --array-limit")
            }
            _ if has_placed_elements && (self.has_any(&CONDITIONS) || self.has_any(&["bank"])) => format!(
                "job {id} has elements that are placed, so its bank and its conditions cannot change; pause it first"
            ),
            _ => return Ok(()),
        };
        Err(Refusal::Conflict(problem))
    }

    /// The job's spec after the change.
    fn apply(&self, state: &State, job: &Job) -> Result<JobSpec, Refusal> {
        let time = self.request.time.as_deref().map(|text| new_time_limit(job, text));
        let time = time.transpose().map_err(Refusal::Invalid)?;
        let mut spec = job.spec.clone();
        if self.is_light() {
            let JobRequest { nice, name, retries, .. } = self.request;
            name.iter().try_for_each(|name| check_label("a job's name", name)).map_err(Refusal::Invalid)?;
            if self.has_any(&["comment"]) {
                spec.comment = resolve_comment(self.request)?;
            }
            spec.notify = resolve_notify(self.request, spec.notify.as_ref())?;
            name.iter().for_each(|name| spec.name = name.as_str().into());
            (spec.nice, spec.retries) = (nice.unwrap_or(spec.nice), retries.unwrap_or(spec.retries));
            if spec.timing.run_once && self.request.asks_to_run_again() {
                spec.timing.run_once = false;
            }
            if let Work::Training { time_limit, .. } = &mut spec.work {
                *time_limit = time.or(*time_limit);
            }
            spec.defaults.iter_mut().for_each(|defaults| defaults.time &= time.is_none());
        } else {
            let asked = JobRequest { time: time.map(format_duration), array_limit: None, ..self.request.clone() };
            spec = self.readmit(state, job, asked)?;
        }
        if job.spec.element.is_some() {
            (spec.comment, spec.notify) = (None, None);
        }
        if let Some((array, most)) = spec.array.as_mut().zip(self.request.array_limit) {
            *array = Arc::new(Array { at_once: nonzero(most), ..Array::clone(array) });
        }
        Ok(spec)
    }

    fn readmit(&self, state: &State, job: &Job, asked: JobRequest) -> Result<JobSpec, Refusal> {
        let (old, mut own) = (&job.spec, request_of(state, job.id));
        // A job moves to another bank or queue only if it is asked to, whatever the defaults are by now.
        own.bank = Some(old.association.bank.to_string());
        if !self.has_any(&["bank"]) {
            own.queue = old.queue.as_deref().map(str::to_owned);
        }
        // Dependencies that are met have done their work, and their jobs may have left memory.
        let has_elements_waiting = |each: &&Dependency| each.on == DependencyKind::Each && old.array.is_some();
        let open = job.gate.awaits.iter().chain(old.after.iter().filter(has_elements_waiting));
        for dependency in open.filter(|each| self.has_any(&CONDITIONS) && state.has_job(each.job)) {
            own.dependency_list(dependency.on).push(JobName::Id(dependency.job));
        }
        for &field in &self.unset {
            own.unset(field);
            if field == "after" {
                own.dependency_lists().into_iter().for_each(Vec::clear);
            }
        }
        // The options that choose GPUs go with the last GPU.
        own.gpu_model.take_if(|_| asked.gpus == Some(0));
        let mut spec = resolve(state, &old.association.user, asked.merge(own))?;
        // The job keeps its program, some of which its request does not repeat.
        spec.shape.capabilities = old.shape.capabilities.difference(Capabilities::required_for(&old.shape))
            | Capabilities::required_for(&spec.shape);
        if !self.has_any(&CONDITIONS) || old.element.is_some() {
            spec.after.clone_from(&old.after);
        }
        if !self.has_any(&["begin"]) && old.timing.begin.is_some() {
            spec.timing.begin = old.timing.begin;
        }
        if let Some(defaults) = spec.defaults.as_mut().filter(|_| !self.has_any(&["bank"])) {
            let before = state.defaults_of(old);
            defaults.bank = before.bank;
            defaults.queue = if self.has_any(&["queue"]) { defaults.queue } else { before.queue };
        }
        check_possible(state, &spec).map(|()| spec)
    }

    /// The change, for the job's history.
    fn describe(&self, spec: &JobSpec) -> String {
        let describe = |&field: &&str| match (field, spec.work) {
            ("time", Work::Training { time_limit: Some(limit), .. }) => {
                format!("time limit {}", format_duration(limit))
            }
            ("nice", _) => format!("nice {}", spec.nice),
            _ => field.trim_end_matches("_bytes").replace('_', "-"),
        };
        self.fields.iter().map(describe).collect::<Vec<_>>().join(", ")
    }
}
