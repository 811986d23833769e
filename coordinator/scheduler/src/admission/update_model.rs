//! `neap update` and `neap scale` for inference. Settings change at once, and a new program or probe is a new version,
//! which `round/replacements.rs` rolls out.

use std::sync::Arc;

use neap_protocol::api::{Forecast, Update};
use neap_spec::capability::Capabilities;
use neap_spec::environment::{self, Choices};
use neap_spec::ids::JobId;
use neap_spec::job::{JobKind, JobSpec, ReplicaRange, Shape, Terms, Work};
use neap_spec::program::Program;
use neap_spec::request::{Purpose, RangeRequest};
use neap_spec::serving::Serving;

use super::changes::{check_is_live_model, check_resize};
use super::program::{check_choices, check_program};
use super::resolve::{check_webhooks, resolve_notify, resolve_range, within_max_grace};
use super::serving::{resolve_serving, resolve_span};
use super::shape::updated_shape;
use crate::decider::Decider;
use crate::refusal::Refusal;
use crate::round::{self, QueueHeads, ReplacingJobs};
use crate::state::{Event, Job, ModelVersion, Phase, ServingEvent, State};

pub fn update(decider: &mut Decider, replacing: &mut ReplacingJobs, job: JobId, asked: &Update) -> Result<(), Refusal> {
    let (spec, candidate) = updated(decider.state(), job, asked)?;
    let has_nothing_to_lose = candidate.is_some() && decider.state().jobs()[&job].phase != Phase::Started;
    let current = &decider.state().jobs()[&job];
    if current.spec.serving.target_concurrency.is_none() && spec.serving.target_concurrency.is_some() {
        // Start from the present size, which then shrinks only after the cooldown.
        let replicas = decider.state().replicas_of(current).count().max(1) as u32;
        decider.emit(ServingEvent::Wanted { job, replicas });
    }
    decider.emit(ServingEvent::Updated { job, spec: spec.into(), candidate, below_minimum: asked.below_minimum });
    if has_nothing_to_lose {
        decider.emit(ServingEvent::Adopted { job });
    }
    round::shrink_to_maximum(decider, replacing, job);
    Ok(())
}

pub fn abort_update(decider: &mut Decider, job: JobId) -> Result<(), Refusal> {
    check_is_live_model(decider.state(), job, "update")?;
    let model = &decider.state().jobs()[&job].model;
    let (new, old) = (model.latest + 1, model.version + 1);
    if model.candidate().is_none() {
        let advice = "to go back to an earlier one, update it with that command";
        return Err(Refusal::Conflict(format!("job {job} has no version on trial, and is at version {old}; {advice}")));
    }
    decider
        .emit(ServingEvent::Abandoned { job, reason: format!("version {new} was called off, so version {old} stays") });
    Ok(())
}

pub fn forecast_update(state: &State, heads: &QueueHeads, id: JobId, asked: &Update) -> Result<Forecast, Refusal> {
    let job = &state.jobs()[&id];
    let (spec, candidate) = updated(state, id, asked)?;
    let replaces_replicas = candidate.is_some() && job.phase == Phase::Started;
    let keeps_surplus = matches!(spec.work, Work::Inference(range) if range.max > range.min.max(1));
    // One surplus replica is room enough: once its successor is ready, another can be spared.
    let can_go = |task| keeps_surplus && round::can_spare(state, task) && state.is_all_in_service(task);
    let lacks_room = replaces_replicas
        && job.model.replacing.is_empty()
        && state.replicas_of(job).any(|task| state.is_up(task))
        && !state.replicas_of(job).any(can_go)
        && state.replicas_of(job).next().is_some_and(|old| round::room_beside(state, heads, old, &[]).is_none());
    Ok(Forecast { replaces_replicas, lacks_room })
}

/// Returns the job's new spec, and its new version if the replicas must be replaced.
fn updated(state: &State, id: JobId, update: &Update) -> Result<(JobSpec, Option<ModelVersion>), Refusal> {
    let (job, asked) = (&state.jobs()[&id], &update.request);
    Purpose::Update.check(asked).map_err(Refusal::Invalid)?;
    check_is_live_model(state, id, "update")?;
    if asked.time.is_some() {
        return Err(Refusal::Invalid(format!("job {id} is inference, which has no time limit; leave out --time")));
    }
    let is_for_training = |field: &&str| {
        !Purpose::Submit(JobKind::Inference).takes(field)
            || ["name", "comment", "bank", "queue", "constraint"].contains(field)
    };
    if let Some(field) = asked.given().find(is_for_training).or(update.unset.first().map(|_| "unset")) {
        return Err(Refusal::Invalid(format!("job {id} is inference, so `{field}` cannot be updated; leave it out")));
    }
    let mut defaults = state.defaults_of(&job.spec);
    defaults.cores &= asked.cores.is_none();
    defaults.grace &= asked.grace.is_none();
    defaults.drain &= asked.serving.drain.is_none();

    let mut shape = updated_shape(state, &job.spec, &defaults, asked).map_err(Refusal::Invalid)?;
    let span = resolve_span(asked, job.span()).map_err(Refusal::Invalid)?;
    let work = Work::Inference(updated_range(job, asked.range, &shape, span)?);
    let grace = within_max_grace(state, "--grace", asked.grace.as_deref(), job.spec.grace)?;

    // An update during a rollout builds on that rollout's version.
    let (program, probe) = job.version(job.model.target());
    let mut serving =
        resolve_serving(state, asked, &Serving { probe: probe.clone(), ..Serving::clone(&job.spec.serving) })?;
    let next = ModelVersion {
        program: Arc::new(updated_program(program, update).map_err(Refusal::Invalid)?),
        probe: std::mem::replace(&mut serving.probe, job.spec.serving.probe.clone()),
    };
    check_program(&next.program).map_err(Refusal::Invalid)?;
    // Either version may be started during the rollout.
    shape.capabilities = Capabilities::required_by(&job.spec.program)
        | Capabilities::required_by(&next.program)
        | Capabilities::required_for(&shape)
        | Capabilities::required_to_serve(&serving);
    let nice = asked.nice.unwrap_or(job.spec.nice);
    let (serving, defaults) = (serving.into(), Some(defaults));
    check_webhooks(state, asked)?;
    let notify = resolve_notify(asked, job.spec.notify.as_ref())?;
    let spec =
        job.spec.with_terms(Terms { shape, work, grace, serving, nice, notify, defaults, ..Terms::clone(&job.spec) });
    check_resize(state, id, &spec)?;

    // The same command again is a restart too: the files that it reads may have changed. So may what a tag names.
    let is_restart =
        asked.command.is_some() || asked.image.is_some() || asked.given().next().is_none() && update.caller.is_none();
    let is_new = is_restart || (&next.program, &next.probe) != (program, probe);
    Ok((spec, is_new.then_some(next)))
}

fn updated_range(job: &Job, asked: RangeRequest, shape: &Shape, span: u32) -> Result<ReplicaRange, Refusal> {
    let current = job.replica_range().map(RangeRequest::from).unwrap_or_default();
    resolve_range(asked.merge(current), shape, span).map_err(Refusal::Invalid)
}

/// The variables and directory that the job chose are kept. The inherited ones are renewed only with a new command.
fn updated_program(old: &Program, Update { request: asked, caller, .. }: &Update) -> Result<Program, String> {
    check_choices(asked.env.len())?;
    let inherit_from = caller.as_ref().filter(|_| asked.command.is_some());
    let mut chosen = match asked.environment {
        Some(_) => Choices { directory: old.chosen.directory, ..Choices::default() },
        None => Choices::clone(&old.chosen),
    };
    chosen.clean = asked.clean_env.unwrap_or(chosen.clean);
    chosen.directory |= asked.directory.is_some() && asked.environment.is_none();
    let inherited_directory = inherit_from.filter(|_| !chosen.directory).and_then(|caller| caller.directory.as_ref());
    let directory = asked.directory.as_ref().or(inherited_directory).or(old.directory.as_ref()).cloned();

    let mut environment = asked.environment.clone().or_else(|| old.environment.as_deref().cloned());
    if inherit_from.is_some() && asked.environment.is_none() || asked.clean_env.is_some() || !asked.env.is_empty() {
        let earlier = environment.unwrap_or_else(|| environment::cleaned(&[]));
        let callers = caller.as_ref().map_or(&earlier, |caller| &caller.environment);
        let inherits = inherit_from.is_some() || old.chosen.clean && !chosen.clean;
        let inherited =
            if inherits { callers.clone() } else { environment::with_named(earlier.clone(), callers, &asked.env) };
        environment = Some(chosen.environment(&inherited, &earlier, &asked.env)?);
    }
    if environment.as_ref() != old.environment.as_deref() || directory != old.directory {
        environment.iter_mut().for_each(|variables| chosen.point_at(directory.as_ref(), variables));
    }
    Ok(Program {
        command: asked.command.as_ref().unwrap_or(&old.command).clone(),
        directory,
        environment: environment.map(Arc::new),
        umask: asked.umask.or(inherit_from.and_then(|caller| caller.umask)).or(old.umask),
        script: old.script.clone().filter(|_| asked.command.is_none()),
        options: asked.task_options().or(old.options.clone().into_inner()).into(),
        chosen: chosen.into(),
        ..old.clone()
    })
}

pub fn scale(
    decider: &mut Decider,
    replacing: &mut ReplacingJobs,
    id: JobId,
    asked: RangeRequest,
) -> Result<(), Refusal> {
    let job = &decider.state().jobs()[&id];
    check_is_live_model(decider.state(), id, "scale")?;
    let range = updated_range(job, asked, &job.spec.shape, job.span())?;
    check_resize(
        decider.state(),
        id,
        &job.spec.with_terms(Terms { work: Work::Inference(range), ..Terms::clone(&job.spec) }),
    )?;
    if Some(range) != job.replica_range() {
        decider.emit(Event::Rescaled { job: id, range });
        round::shrink_to_maximum(decider, replacing, id);
    }
    Ok(())
}
