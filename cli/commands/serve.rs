//! `serve` and `update`.

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::{Context as _, Result, bail, ensure};
use neap_client::Method;
use neap_protocol::api::{Forecast, JobDetail, JobView, ReplicaState, ServingView, TaskState, TaskView, Update};
use neap_spec::ids::JobId;
use neap_spec::job::JobKind;
use neap_spec::states::{JobState, RolloutState};
use neap_spec::text::OsText;
use neap_spec::units::format_seconds;

use super::control::describe_end;
use super::progress::say_why_it_waits;
use super::{Context, job_path, show, submit};
use crate::args::{ServeFlags, UpdateFlags};
use crate::print;

/// `--wait` gives up on a job that has no ready replica, when one has failed this many starts.
const MAX_FAILED_STARTS: u32 = 3;

pub async fn serve(context: &Context, flags: ServeFlags) -> Result<()> {
    let (waits, request) = (flags.wait, flags.request()?);
    request.command.iter().for_each(|command| warn_of_literal_port(command));
    let mut job = submit::send(context, &request).await?;
    if !context.json {
        print::line(job.id)?;
    }
    say_why_it_waits(context, &job).await;
    if waits {
        job = follow(context, job.id, is_ready).await?;
    }
    context.show(&job, |_| Ok(()))?;
    let token = if serving(&job)?.public { "" } else { ", with a token" };
    print::note(match &job.endpoint {
        Some(endpoint) if waits => format!("{} is ready at {endpoint}{token}", job.name),
        Some(endpoint) => format!("{} is served at {endpoint}{token}", job.name),
        None => format!("no gateway is running, so {} has no endpoint; start `neap gateway`", job.name),
    });
    Ok(())
}

fn warn_of_literal_port(command: &[OsText]) {
    let is_bare =
        |word: &OsText| !word.0.contains(&b' ') && (word.0.ends_with(b"$PORT") || word.0.ends_with(b"${PORT}"));
    if command.iter().any(is_bare) {
        print::note(
            "no shell reads the command, so $PORT stays as it is; write it as sh -c 'exec SERVER --port $PORT'",
        );
    }
}

fn is_ready(JobDetail { job, tasks, .. }: &JobDetail) -> Result<bool> {
    let ready = serving(job)?.ready_replicas;
    let ended = || tasks.iter().filter(|task| task.state == TaskState::Ended && show::is_first_rank(task));
    let failed = |index| ended().filter(|task| task.index == index).count() as u32;
    let is_looping =
        tasks.iter().any(|task| task.state == TaskState::Planned && failed(task.index) >= MAX_FAILED_STARTS);
    if ready == 0 && is_looping {
        let (name, problem) = (&job.name, job.message.as_deref().unwrap_or("its replicas keep ending"));
        bail!("{name} is not starting: {problem}. It keeps trying; see `neap logs {name}`, then update or cancel it");
    }
    Ok(ready >= job.request.min_replicas.unwrap_or(0).max(1))
}

pub async fn update(context: &Context, flags: UpdateFlags) -> Result<()> {
    let (path, name) = (job_path(&flags.job), flags.job.clone());
    if flags.abort {
        let job: JobView = context.client.send(Method::POST, &format!("{path}/abort-update"), &()).await?;
        print::note(job.message.as_deref().unwrap_or_default());
        return context.show(&job, |_| Ok(()));
    }
    let (waits, waits_for_room, is_dry_run) = (flags.wait, flags.wait_for_room, flags.dry_run);
    let update = flags.update()?;
    let job = context.client.job(&name).await?.job;
    if job.kind == JobKind::Training {
        ensure!(!is_dry_run && !waits, "job {name} is a training job; --dry-run and --wait are for inference");
        let (before, job) = (show::describe_request(&job.request), context.client.update(&name, &update).await?);
        let size = Some(show::describe_request(&job.request)).filter(|size| *size != before);
        let time = update.request.time.and(job.request.time.as_ref()).map(|time| format!("a time limit of {time}"));
        let nice = update.request.nice.map(|nice| format!("nice {nice}"));
        let changes = print::joined([size, time, nice].into_iter().flatten(), " and ");
        print::note(match changes.is_empty() {
            true => format!("job {name} is updated, and is {}", job.state),
            false => format!("job {name} now has {changes}"),
        });
        return context.show(&job, |_| Ok(()));
    }
    update.request.command.iter().for_each(|command| warn_of_literal_port(command));
    let forecast: Forecast = context.client.send(Method::POST, &format!("{path}/forecast"), &update).await?;
    match (forecast.lacks_room, waits_for_room) {
        (true, true) => {
            print::note(format!("there is no room for one more replica of {name}, so the rollout waits for some"))
        }
        (true, false) => print::note(format!(
            "there is no room for one more replica of {name}, so each stops before its successor starts, even if that \
             leaves fewer ready than the minimum, or none; --wait-for-room waits instead"
        )),
        (false, _) => {}
    }
    let spreads = update.request.serving.spread == Some(true);
    if is_dry_run {
        let effect = if forecast.replaces_replicas {
            "replace the replicas one by one"
        } else if spreads {
            "move replicas only to spread them"
        } else {
            "restart nothing"
        };
        return context.show(&forecast, |_| print::line(format!("the update would {effect}")));
    }
    let update = Update { below_minimum: forecast.lacks_room && !waits_for_room, ..update };
    let mut job = context.client.update(&name, &update).await?;
    let version = serving(&job)?.rollout.as_ref().map(|rollout| rollout.version).filter(|_| forecast.replaces_replicas);
    print::note(match version {
        None if spreads => format!("{} is updated, and replicas move only to spread its minimum", job.name),
        None => format!("{} is updated, and no replica is restarted", job.name),
        Some(version) if waits => {
            job = follow(context, job.id, |detail| is_rolled_out(detail, version)).await?;
            format!("{} runs version {version}", job.name)
        }
        Some(version) => format!("{0} is moving to version {version}; `neap show {0}` follows it", job.name),
    });
    context.show(&job, |_| Ok(()))
}

fn is_rolled_out(JobDetail { job, tasks, .. }: &JobDetail, version: u32) -> Result<bool> {
    let serving = serving(job)?;
    let rollout = serving.rollout.as_ref().filter(|rollout| rollout.version == version);
    let rollout = rollout.with_context(|| format!("another update of {} has taken this one's place", job.name))?;
    match rollout.state {
        RolloutState::Rolling => Ok(false),
        RolloutState::Done => Ok(true),
        RolloutState::Stopped => {
            let trial = tasks.iter().rfind(|task| task.replica.as_ref().is_some_and(|each| each.version == version));
            let logs = trial.map(|task| {
                format!(". See `neap logs {} --replica {} --attempt {}`", job.name, task.index, task.attempt)
            });
            bail!("{}{}", rollout.message.as_deref().unwrap_or_default(), logs.unwrap_or_default())
        }
    }
}

fn serving(job: &JobView) -> Result<&ServingView> {
    job.serving.as_deref().context("it is not an inference job")
}

/// Says what becomes of each replica, and what the job is waiting for, until it `is_done`.
async fn follow(context: &Context, id: JobId, is_done: impl Fn(&JobDetail) -> Result<bool>) -> Result<JobView> {
    let (mut detail, began) = (context.client.job(id).await?, Instant::now());
    let ended = detail.tasks.iter().filter(|task| task.state == TaskState::Ended);
    let mut said: BTreeMap<_, _> = ended.map(|task| (Some(task.id), None)).collect();
    loop {
        let elapsed = format_seconds(began.elapsed());
        let mut say = |about, text: String| {
            if said.get(&about).is_none_or(|last: &Option<String>| last.as_ref().is_some_and(|last| *last != text)) {
                print::note(format!("[{elapsed}] {text}"));
                said.insert(about, Some(text));
            }
        };
        for task in detail.tasks.iter().filter(|task| !matches!(task.state, TaskState::Planned | TaskState::Starting)) {
            say(Some(task.id), describe_replica(task));
        }
        match detail.job.state {
            state if state.is_finished() => bail!(describe_end(&detail.job)),
            JobState::Paused => bail!("{0} has been paused; `neap resume {0}` goes on", detail.job.name),
            _ if is_done(&detail)? => return Ok(detail.job),
            _ => {}
        }
        if let Ok(why) = context.client.why(id).await
            && let Some(reason) = why
                .reasons
                .iter()
                .rfind(|reason| !["status", "demand", "backoff", "readiness"].contains(&&*reason.code))
            && serving(&detail.job)?.ready_replicas >= detail.job.replicas
        {
            say(None, reason.message.clone());
        }
        detail = context.client.next_change(&detail).await?;
    }
}

fn describe_replica(task: &TaskView) -> String {
    let (version, state) = task.replica.as_ref().map_or((1, None), |replica| (replica.version, replica.state));
    let is_starting = matches!(state, Some(ReplicaState::Running | ReplicaState::Loading)) && show::is_first_rank(task);
    let unheard = task.port.filter(|_| is_starting).map(|port| format!("not yet listening on $PORT, {port}"));
    let detail = show::last_error(task).or(unheard).map(|detail| format!(" ({detail})")).unwrap_or_default();
    let (node, verb) = (show::node_name(task), if task.state == TaskState::Ended { "has" } else { "is" });
    format!(
        "replica {} of version {version} on {node} {verb} {}{detail}",
        show::task_number(task),
        show::replica_state(task)
    )
}
