//! `scontrol hold`, `release`, `requeue`, `requeuehold`, `wait_job` and `update`.

use anyhow::{Context, Result, bail, ensure};
use neap_client::{Client, Error, Method, segment};
use neap_protocol::api::{ErrorCode, NodeView};
use neap_spec::states::JobState;

use super::job_update;
use crate::queries::jobs::{self, Selection};
use crate::queries::references::{Reference, References};
use crate::queries::{nodes, states, users};
use crate::{cluster, print};

/// Does `command` to each of the jobs. If one is refused, the others are still tried.
pub async fn act(client: &Client, command: &str, words: &[String]) -> Result<bool> {
    let mut is_success = true;
    let jobs = match words {
        [word] if matches!(command, "hold" | "uhold" | "release") && has_key(word, &["name", "jobname"]) => {
            by_name(client, value_of(word), None).await?
        }
        _ => by_id(words.iter().map(|word| if has_key(word, &["job", "jobid"]) { value_of(word) } else { word }))?,
    };
    for job in jobs {
        let outcome = match command {
            "hold" | "uhold" => client.pause(&job, true).await.map(drop),
            "release" => release(client, &job).await,
            "wait_job" => wait(client, &job).await,
            _ => client.requeue(&job, command == "requeuehold").await.map(drop),
        };
        is_success &= report(&job, outcome)?;
    }
    Ok(is_success)
}

fn has_key(word: &str, keys: &[&str]) -> bool {
    word.split_once('=').is_some_and(|(key, _)| keys.contains(&key.to_lowercase().as_str()))
}

fn value_of(word: &str) -> &str {
    word.split_once('=').map_or("", |(_, value)| value)
}

fn by_id<'a>(lists: impl IntoIterator<Item = &'a str>) -> Result<Vec<String>> {
    let references = References::parse(lists)?;
    ensure!(!references.is_empty(), "no job is named; give its id");
    ensure!(references.iter().all(|each| each.step.is_none()), "a step cannot be changed; give its job's id");
    Ok(references.iter().flat_map(Reference::names).collect())
}

/// Finds a user's unfinished jobs that have this name. An administrator who names no user finds everyone's.
async fn by_name(client: &Client, name: &str, user: Option<&str>) -> Result<Vec<String>> {
    let caller = client.status().await?;
    let users =
        users::names(user.map(str::to_owned).or((!caller.administrator).then_some(caller.user)).into_iter().collect());
    let jobs =
        jobs::fetch(client, Selection { users: &users, names: &[name.to_owned()], ..Selection::default() }).await?;
    let own = jobs.iter().filter(|job| job.row.name == name && users.iter().all(|user| *user == job.shared.user));
    let mut ids: Vec<String> =
        own.filter(|job| job.state() != states::COMPLETING).map(|job| job.array_id().to_string()).collect();
    ids.dedup();
    ensure!(!ids.is_empty(), "no unfinished job is called {name:.40}; `squeue --me` lists yours");
    Ok(ids)
}

/// Slurm also releases a job that is not held.
async fn release(client: &Client, job: &str) -> Result<(), Error> {
    let Err(error) = client.resume(job).await else { return Ok(()) };
    let is_free = |state: JobState| !state.is_finished() && state != JobState::Paused;
    if error.code() == Some(ErrorCode::Conflict) && is_free(client.job(job).await?.job.state) {
        Ok(())
    } else {
        Err(error)
    }
}

/// Waits until the job's nodes are ready.
async fn wait(client: &Client, job: &str) -> Result<(), Error> {
    let mut detail = client.job(job).await?;
    while !detail.job.state.is_finished() && detail.job.state != JobState::Running {
        detail = client.next_change(&detail).await?;
    }
    match detail.job.state {
        JobState::Running => Ok(()),
        _ => Err(Error::Api { code: ErrorCode::Conflict, message: format!("job {job} has already finished") }),
    }
}

fn report(job: &str, outcome: Result<(), Error>) -> Result<bool> {
    match outcome.as_ref().map_err(|error| (error, error.code())) {
        Ok(()) => return Ok(true),
        Err((_, Some(ErrorCode::NotFound))) => print::error(format_args!("Invalid job id specified for job {job}")),
        Err((error, Some(_))) => print::error(error),
        Err((_, None)) => outcome?,
    }
    Ok(false)
}

pub async fn update(client: &Client, words: &[String]) -> Result<bool> {
    let mut pairs = Vec::new();
    let mut words = words.iter();
    while let Some(word) = words.next() {
        pairs.push(match word.split_once('=') {
            Some((key, value)) => (key.to_lowercase(), value),
            // `update job 7` is `update job=7`.
            None if pairs.is_empty() => (word.to_lowercase(), words.next().map_or("", String::as_str)),
            None => bail!("Invalid input: {word:.40}; write it like TimeLimit=30"),
        });
    }
    if let Some(list) = take(&mut pairs, &["nodename", "node", "nodes"]) {
        return update_nodes(client, list, pairs).await.map(|()| true);
    }
    let (id, user) = (take(&mut pairs, &["jobid", "job"]), take(&mut pairs, &["userid"]));
    let jobs = match id {
        Some(list) => by_id([list])?,
        None => {
            let remedy = "give JobId=, JobName= or NodeName=; queues are changed with `neap policy apply`";
            let name =
                take(&mut pairs, &["jobname", "name"]).with_context(|| format!("nothing to update; {remedy}"))?;
            by_name(client, name, user).await?
        }
    };
    let (mut update, mut is_success) = (job_update::read(&pairs)?, true);
    if cluster::drop_unreal_queue(client, &mut update.request.queue).await? {
        update.unset.push("queue".to_owned());
    }
    for job in jobs {
        is_success &= report(&job, client.update(&job, &update).await.map(drop))?;
    }
    Ok(is_success)
}

fn take<'a>(pairs: &mut Vec<(String, &'a str)>, keys: &[&str]) -> Option<&'a str> {
    Some(pairs.remove(pairs.iter().position(|(key, _)| keys.contains(&key.as_str()))?).1)
}

async fn update_nodes(client: &Client, list: &str, mut pairs: Vec<(String, &str)>) -> Result<()> {
    let (state, reason) = (take(&mut pairs, &["state"]), take(&mut pairs, &["reason"]));
    if let Some((key, _)) = pairs.first() {
        bail!(
            "Update of this parameter is not supported: {key:.40}; a node's labels and sizes are in its agent's file"
        );
    }
    let verb = match state.unwrap_or_default().to_lowercase().as_str() {
        "drain" => "drain",
        "resume" | "undrain" | "idle" => "undrain",
        other => bail!("State={other:.40} is not supported; use DRAIN or RESUME, and scancel -w to end a node's jobs"),
    };
    let reason = neap_client::query([("reason", reason.filter(|_| verb == "drain").map(str::to_owned))]);
    for node in nodes::named(client, Some(list.to_owned())).await? {
        client.send::<NodeView>(Method::POST, &format!("/v1/nodes/{}/{verb}?{reason}", segment(&node)), &()).await?;
    }
    Ok(())
}
