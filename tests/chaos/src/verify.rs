//! Compares the jobs' own records with what clients were told, and with what neap says in the end.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use anyhow::{Result, ensure};
use neap_protocol::api::{JobDetail, JobView, TaskView};
use neap_spec::exit::ExitCause;
use neap_spec::states::JobState;

use crate::callers::{self, Call};
use crate::cluster::{Cluster, NODE_LOST_AFTER};
use crate::faults::Outage;
use crate::job::{Event, MODEL, RECORDS, Record};
use crate::users::Submit;
use crate::{sharing, steps};

const EXIT_UNREACHABLE: i32 = 3;

pub fn verify(cluster: &Cluster, submits: &[Submit], calls: &[Call], outages: &[Outage]) -> Result<()> {
    cluster.await_nodes()?;
    sharing::check_kept(cluster)?;
    let has_regrown = |job: &JobView| job.name == MODEL && job.replicas == 12;
    cluster.await_json("jobs", |jobs: &Vec<JobView>| jobs.len() == 1 && has_regrown(&jobs[0]))?;
    let jobs: Vec<JobView> = cluster.await_json("jobs --all", |_| true)?;
    let records = fs::read_to_string(cluster.folder.join(RECORDS))?;
    let records: Vec<Record> = records.lines().map(serde_json::from_str).collect::<Result<_, _>>()?;
    for record in &records {
        ensure!(!matches!(record.event, Event::Violation(_)), "{record:?}");
    }
    let mut counts: BTreeMap<&str, usize> = BTreeMap::new();
    for submit in submits {
        let (name, status) = (&submit.name, submit.output.status);
        let own: Vec<&Record> = records.iter().filter(|record| record.name == *name).collect();
        let outcome = match &jobs.iter().filter(|job| job.name == *name).collect::<Vec<_>>()[..] {
            [] => {
                ensure!(status.code() == Some(EXIT_UNREACHABLE) && own.is_empty(), "{name} is lost: {status}, {own:?}");
                "were not accepted, as their clients said"
            }
            [job] => {
                let detail = cluster.await_json(&format!("show {}", job.id), |_| true)?;
                check_client(submit, &detail)?;
                sharing::check_use(&detail)?;
                steps::check_job(&detail, &own)?;
                check_job(&detail, &own, outages)?
            }
            several => anyhow::bail!("{name} is doubled: {several:?}"),
        };
        *counts.entry(outcome).or_default() += 1;
    }
    println!("of {} jobs:", submits.len());
    counts.iter().for_each(|(outcome, count)| println!("{count:6} {outcome}"));
    ensure!(counts.get(RAN_ONCE).is_some_and(|count| 2 * count > submits.len()), "too few jobs ran to prove anything");
    sharing::check_mail(cluster, &jobs)?;
    steps::check_all(&records, outages)?;
    callers::check_all(cluster, calls, &records, outages)
}

const RAN_ONCE: &str = "started once and finished once";

fn check_client(Submit { name, is_followed, output }: &Submit, JobDetail { job, .. }: &JobDetail) -> Result<()> {
    let printed = String::from_utf8_lossy(&output.stdout);
    let is_right = match output.status.code() {
        // The client could not learn whether its submit was accepted, and said so.
        Some(EXIT_UNREACHABLE) => printed.is_empty(),
        Some(0) if !is_followed => printed.trim() == job.id.to_string(),
        Some(0) if job.attempt == 1 => printed == format!("{name} begins\n{name} ends\n"),
        Some(0) => printed.ends_with(&format!("{name} begins\n{name} ends\n")),
        _ => *is_followed && job.state == JobState::Failed,
    };
    ensure!(is_right, "{name}'s client ended with {} and {printed:?}, and the job is {job:?}", output.status);
    Ok(())
}

fn check_job(
    JobDetail { job, tasks, .. }: &JobDetail,
    records: &[&Record],
    outages: &[Outage],
) -> Result<&'static str> {
    let attempts = |event| records.iter().filter(|record| record.event == event).map(|record| record.attempt).collect();
    let (starts, finishes): (Vec<u32>, Vec<u32>) = (attempts(Event::Started), attempts(Event::Finished));
    let cause =
        |attempt| tasks.iter().find(|task| task.attempt == attempt).and_then(|task| Some(task.exit.as_ref()?.cause));
    let may_repeat = job.request.requeue || job.request.preemptible;
    let is_once_each = starts.iter().collect::<BTreeSet<_>>().len() == starts.len();
    ensure!(is_once_each && (may_repeat || starts.len() <= 1), "{} was started twice: {records:?}", job.name);
    let was_down =
        |node: &str| outages.iter().any(|outage| outage.host == node && outage.length >= NODE_LOST_AFTER / 2);
    let is_given_up = |task: &TaskView| {
        let cause = task.exit.as_ref().map(|exit| exit.cause);
        matches!(cause, Some(ExitCause::NodeLost | ExitCause::Returned)) && was_down(task.node.as_str())
    };
    // An attempt may finish just as it is stopped, or while any of its nodes is cut off.
    let is_allowed = |&attempt: &u32| {
        attempt == job.attempt
            || cause(attempt) != Some(ExitCause::Exited)
            || tasks.iter().any(|task| task.attempt == attempt && is_given_up(task))
    };
    ensure!(
        finishes.iter().all(is_allowed),
        "{} was run again after it had finished: {records:?}, {tasks:?}",
        job.name
    );
    if job.state == JobState::Succeeded {
        ensure!(finishes.contains(&job.attempt), "{} is said to have succeeded, and did not finish", job.name);
        return Ok(if starts.len() == 1 {
            RAN_ONCE
        } else {
            "succeeded in a later attempt, with --requeue or --preemptible"
        });
    }
    let is_node_lost = tasks.last().is_some_and(is_given_up)
        && !job.request.requeue
        && cause(job.attempt) == Some(ExitCause::NodeLost);
    ensure!(is_node_lost, "{} is lost: {job:?}, {records:?}", job.name);
    Ok("failed as node-lost, on a node that was away for longer than node_lost_after")
}
