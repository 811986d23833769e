//! `scontrol show job`, `show step` and `completing`.

use std::rc::Rc;

use anyhow::{Result, ensure};
use neap_client::Client;

use super::{Record, or_null};
use crate::print;
use crate::queries::QOS;
use crate::queries::dates::{self, format_or};
use crate::queries::job_fields::list_nodes;
use crate::queries::jobs::{self, Finished, Job, Selection, UnknownJob, format_indices};
use crate::queries::references::References;
use crate::queries::states::{self, reason};
use crate::queries::steps::{Step, derived_exit, steps_of};
use crate::queries::users::account;
use crate::units::{format_duration, format_size, megabytes};

async fn fetch(client: &Client, references: &References, finished: Finished) -> Result<Vec<Rc<Job>>> {
    let selection =
        Selection { references: Some(references), finished, with_particulars: true, ..Selection::default() };
    let mut jobs = jobs::fetch(client, selection).await?;
    ensure!(references.is_empty() || !jobs.is_empty(), UnknownJob);
    jobs::fold(&mut jobs, references);
    jobs::estimate_starts(client, &mut jobs).await?;
    Ok(jobs.into_iter().map(Rc::new).collect())
}

pub async fn jobs(client: &Client, name: Option<&str>, with_details: bool) -> Result<Vec<Record>> {
    let mut records = Vec::new();
    for job in fetch(client, &References::parse(name)?, Finished::Recent).await? {
        let nodes =
            if with_details && !job.nodes().is_empty() { describe_nodes(client, &job).await? } else { Vec::new() };
        records.push([identity(&job, with_details), times(&job), resources(&job, nodes), program(&job)].concat());
    }
    if records.is_empty() {
        print::line("No jobs in the system")?;
    }
    Ok(records)
}

fn identity(job: &Rc<Job>, with_details: bool) -> Record {
    let (request, user, account) = (job.request(), &job.shared.user, account(&job.shared.user));
    let throttle = job.shared.array_limit.map(|limit| format!(" ArrayTaskThrottle={limit}")).unwrap_or_default();
    let array = job.indices().map(|indices| format!(" ArrayJobId={} ArrayTaskId={indices}{throttle}", job.array_id()));
    let (state, dependencies, (code, signal)) = (job.state().name, or_null(job.dependencies()), job.exit());
    let (requeue, restarts, is_batch) = (u8::from(request.requeue), job.restarts(), u8::from(job.is_batch()));
    let mut lines = vec![
        format!("JobId={}{} JobName={}", job.raw_id(), array.unwrap_or_default(), job.row.name),
        format!("UserId={user}({}) GroupId={}({}) MCS_label=N/A", account.uid, account.group, account.gid),
        format!("Priority={} Nice={} Account={} QOS={QOS}", job.priority(), request.nice, job.shared.bank),
        format!("JobState={state} Reason={} Dependency={dependencies}", reason(&job.row)),
        format!("Requeue={requeue} Restarts={restarts} BatchFlag={is_batch} Reboot=0 ExitCode={code}:{signal}"),
    ];
    if with_details {
        let (code, signal) = derived_exit(&steps_of(job));
        lines.push(format!("DerivedExitCode={code}:{signal}"));
    }
    lines
}

fn times(job: &Job) -> Record {
    let limit = job.time_limit().map_or("UNLIMITED".to_owned(), format_duration);
    let [eligible, start, end] =
        [job.eligible(), job.expected_start(), job.expected_end()].map(|time| format_or(time, "Unknown"));
    vec![
        format!("RunTime={} TimeLimit={limit} TimeMin=N/A", format_duration(job.elapsed())),
        format!("SubmitTime={} EligibleTime={eligible}", dates::format(job.submitted())),
        format!("AccrueTime={eligible}"),
        format!("StartTime={start} EndTime={end} Deadline=N/A"),
        "SuspendTime=None SecsPreSuspend=0".to_owned(),
    ]
}

fn resources(job: &Job, each_node: Record) -> Record {
    let (request, amounts) = (job.request(), job.amounts());
    let [required, excluded] =
        [&request.on_nodes, &request.exclude_nodes].map(|nodes| or_null(Some(list_nodes(nodes))));
    let (nodes, cores, processes) = (amounts.nodes, amounts.cores, job.processes());
    let (cores_each, per_node) =
        (request.cores_per_process.unwrap_or(1), request.totals.processes_per_node.unwrap_or(0));
    let memory = match request.totals.memory_per_core {
        Some(bytes) => format!("MinMemoryCPU={}", format_size(bytes)),
        None => format!("MinMemoryNode={}", format_size(job.least_memory())),
    };
    let mut lines = vec![
        format!("Partition={}", job.partition()),
        format!("ReqNodeList={required} ExcNodeList={excluded}"),
        format!("NodeList={}", job.node_list()),
    ];
    lines.extend(job.nodes().first().map(|node| format!("BatchHost={node}")));
    lines.extend([
        format!("NumNodes={nodes} NumCPUs={cores} NumTasks={processes} CPUs/Task={cores_each} ReqB:S:C:T=0:0:*:*"),
        format!("TRES={}", amounts.listed()),
        format!("Socks/Node=* NtasksPerN:B:S:C={per_node}:0:*:* CoreSpec=*"),
    ]);
    lines.extend(each_node);
    lines.extend([
        format!("MinCPUsNode={} {memory} MinTmpDiskNode=0", job.least_cores()),
        format!("Features={} DelayBoot=00:00:00", or_null(job.features())),
        format!("OverSubscribe={} Contiguous=0 Licenses=(null) Network=(null)", job.over_subscribe()),
    ]);
    lines
}

fn program(job: &Job) -> Record {
    let pairs = [
        ("Command", Some(or_null(job.command()))),
        ("WorkDir", Some(or_null(job.directory()))),
        ("Comment", job.comment()),
        ("StdErr", job.error()),
        ("StdOut", job.output()),
        ("TresPerJob", job.gres_per_job()),
        ("TresPerNode", job.gres_per_node()),
        ("TresPerTask", job.gres_per_task()),
    ];
    pairs.into_iter().filter_map(|(key, value)| Some(format!("{key}={}", value?))).collect()
}

/// The memory and the GPUs that a job has on each node.
async fn describe_nodes(client: &Client, job: &Job) -> Result<Record> {
    let (detail, gpus) = (client.job(job.row.id).await?, job.amounts().gpus);
    let mut lines = vec![format!("JOB_GRES={}", or_null((gpus > 0).then(|| format!("gpu:{gpus}"))))];
    for task in detail.last_ranks() {
        let memory = megabytes(task.whole_node.map_or(job.request().memory_bytes, |node| node.memory_bytes));
        let gres = (gpus > 0).then(|| format!("gpu:{}(IDX:{})", task.gpus.len(), format_indices(&task.gpus)));
        lines.push(format!("  Nodes={} Mem={memory} GRES={}", task.node, gres.unwrap_or_default()));
    }
    Ok(lines)
}

pub async fn steps(client: &Client, name: Option<&str>) -> Result<Vec<Record>> {
    let references = References::parse(name)?;
    let steps = fetch(client, &references, Finished::None).await?.iter().flat_map(steps_of).collect::<Vec<_>>();
    let running = steps.iter().filter(|step| step.finished.is_none() && references.has_step(&step.job.row, &step.id));
    let records: Vec<Record> = running.map(describe_step).collect();
    if records.is_empty() {
        ensure!(name.is_none(), "Job step {} not found", name.unwrap_or_default());
        print::line("No job steps in the system")?;
    }
    Ok(records)
}

fn describe_step(step: &Step) -> Record {
    let (uid, start, amounts) = (account(&step.job.shared.user).uid, dates::format(step.started), step.amounts);
    vec![
        format!("StepId={} UserId={uid} StartTime={start} TimeLimit=UNLIMITED", step.label()),
        format!("State={} Partition={} NodeList={}", step.state.name, step.job.partition(), list_nodes(&step.nodes)),
        format!("Nodes={} CPUs={} Tasks={} Name={}", amounts.nodes, amounts.cores, step.processes, step.name),
        format!("TRES={}", amounts.accounted(false, format_size)),
    ]
}

pub async fn completing(client: &Client) -> Result<()> {
    let jobs = jobs::fetch(client, Selection::default()).await?;
    let mut stopping = jobs.iter().filter(|job| job.state() == states::COMPLETING);
    stopping.try_for_each(|job| print::line(format_args!("JobId={} Nodes(COMPLETING)={}", job.row.id, job.node_list())))
}
