//! What `squeue` can print about a job or a step.

use crate::queries::columns::{Cell, Field, Fields, date, duration, field, number, or_null, ranked, text};
use crate::queries::job_fields::list_nodes;
use crate::queries::jobs::Job;
use crate::queries::states::{self, reason};
use crate::queries::steps::Step;
use crate::queries::users::account;
use crate::queries::{CLUSTER_NAME, QOS};
use crate::units::format_size;

/// The fields that need a job's particulars, which take longer to fetch.
pub const PARTICULAR: [&str; 4] = ["command", "workdir", "stdout", "stderr"];

pub const JOB: Fields<Job> =
    Fields { noun: "job", all: JOB_FIELDS, letters_of_all: "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ" };

#[rustfmt::skip]
const JOB_FIELDS: &[Field<Job>] = &[
    field('i', "jobarrayid", "JOBID", label),
    field('A', "jobid", "JOBID", |job| number(job.raw_id().0)),
    field('F', "arrayjobid", "ARRAY_JOB_ID", |job| number(job.array_id().0)),
    field('K', "arraytaskid", "ARRAY_TASK_ID", indices),
    field('j', "name", "NAME", |job| text(&job.row.name)),
    field('k', "comment", "COMMENT", |job| or_null(job.comment())),
    field('u', "username", "USER", |job| text(&job.shared.user)),
    field('U', "userid", "UID", |job| number(account(&job.shared.user).uid)),
    field('g', "groupname", "GROUP", |job| text(account(&job.shared.user).group)),
    field('G', "groupid", "GROUP", |job| number(account(&job.shared.user).gid)),
    field('a', "account", "ACCOUNT", |job| text(&job.shared.bank)),
    field('P', "partition", "PARTITION", |job| text(job.partition())),
    field('q', "qos", "QOS", |_| text(QOS)),
    field(' ', "cluster", "CLUSTER", |_| text(CLUSTER_NAME)),

    field('t', "statecompact", "ST", |job| text(job.state().code)),
    field('T', "state", "STATE", |job| text(job.state().name)),
    field('r', "reason", "REASON", |job| text(reason(&job.row))),
    field('R', "reasonlist", "NODELIST(REASON)", nodes_or_reason),
    field('E', "dependency", "DEPENDENCY", |job| or_null(job.dependencies())),
    field('Q', "prioritylong", "PRIORITY", |job| number(job.priority())),
    field('p', "priority", "PRIORITY", priority_as_fraction),
    field('y', "nice", "NICE", |job| number(job.request().nice)),
    field(' ', "exit_code", "EXIT_CODE", |job| number((job.exit().0 << 8 | job.exit().1).unsigned_abs())),
    field(' ', "batchflag", "BATCH_FLAG", |job| number(job.is_batch())),
    field(' ', "requeue", "REQUEUE", |job| number(job.request().requeue)),
    field(' ', "restartcnt", "RESTART_COUNT", |job| number(job.restarts())),

    field('V', "submittime", "SUBMIT_TIME", |job| date(Some(job.submitted()))),
    field(' ', "eligibletime", "ELIGIBLE_TIME", |job| date(job.eligible())),
    field(' ', "accruetime", "ACCRUE_TIME", |job| date(job.eligible())),
    field('S', "starttime", "START_TIME", |job| date(job.expected_start())),
    field('e', "endtime", "END_TIME", |job| date(job.expected_end())),
    field('l', "timelimit", "TIME_LIMIT", |job| duration(job.time_limit(), "UNLIMITED")),
    field('L', "timeleft", "TIME_LEFT", |job| duration(job.time_left(), "UNLIMITED")),
    field('M', "timeused", "TIME", |job| duration(Some(job.elapsed()), "")),
    field(' ', "pendingtime", "PENDING_TIME", |job| number(job.waited().as_secs())),

    field('N', "nodelist", "NODELIST", |job| text(job.node_list())),
    field('B', "batchhost", "EXEC_HOST", |job| text(job.nodes().first().map_or("n/a", |node| node.as_str()))),
    field('n', "reqnodes", "REQ_NODES", |job| text(list_nodes(&job.request().on_nodes))),
    field('x', "excnodes", "EXC_NODES", |job| text(list_nodes(&job.request().exclude_nodes))),
    field('f', "feature", "FEATURES", |job| or_null(job.features())),
    field('h', "oversubscribe", "OVER_SUBSCRIBE", |job| text(job.over_subscribe())),
    field('D', "numnodes", "NODES", |job| number(job.amounts().nodes)),
    field(' ', "maxnodes", "MAX_NODES", |job| number(job.amounts().nodes)),
    field('C', "numcpus", "CPUS", |job| number(job.amounts().cores)),
    field(' ', "maxcpus", "MAX_CPUS", |job| number(job.amounts().cores)),
    field('c', "mincpus", "MIN_CPUS", |job| number(job.least_cores())),
    field('m', "minmemory", "MIN_MEMORY", memory),
    field(' ', "numtasks", "TASKS", |job| number(job.processes())),
    field(' ', "cpus-per-task", "CPUS_PER_TASK", |job| number(job.request().cores_per_process.unwrap_or(1))),
    field(' ', "ntpernode", "NTASKS_PER_NODE", |job| number(job.request().totals.processes_per_node.unwrap_or(0))),
    field('b', "tres-per-node gres", "TRES_PER_NODE", |job| if_set(job.gres_per_node())),
    field(' ', "tres-per-job", "TRES_PER_JOB", |job| if_set(job.gres_per_job())),
    field(' ', "tres-per-task", "TRES_PER_TASK", |job| if_set(job.gres_per_task())),
    field(' ', "tres-alloc tres", "TRES_ALLOC", |job| text(job.amounts().listed())),
    field(' ', "cpus-per-tres", "CPUS_PER_TRES", |job| per_gpu(job.request().totals.cores_per_gpu.map(u64::from))),
    field(' ', "mem-per-tres", "MEM_PER_TRES", |job| per_gpu(job.request().totals.memory_per_gpu.map(|size| size >> 20))),

    field('o', "command", "COMMAND", |job| or_null(job.command())),
    field('Z', "workdir", "WORK_DIR", |job| or_null(job.directory())),
    field(' ', "stdout", "STDOUT", |job| or_null(job.output())),
    field(' ', "stderr", "STDERR", |job| or_null(job.error())),

    // No job of neap's has any of these, so they read as Slurm prints them when they are not set.
    field('d', "mintmpdisk", "MIN_TMP_DISK", |_| text("0")),
    field('H', "sockets", "SOCKETS_PER_NODE", |_| text("*")),
    field('I', "cores", "CORES_PER_SOCKET", |_| text("*")),
    field('J', "threads", "THREADS_PER_CORE", |_| text("*")),
    field('z', "sct", "S:C:T", |_| text("*:*:*")),
    field('O', "contiguous", "CONTIGUOUS", |_| text("0")),
    field('s', "", "", |_| text("")),
    field('v', "reservation", "RESERVATION", null),
    field('w', "wckey", "WCKEY", null),
    field('W', "licenses", "LICENSES", null),
    field('X', "corespec", "CORE_SPEC", not_available),
    field('Y', "schednodes", "SCHEDNODES", null),
    field(' ', "admin_comment", "ADMIN_COMMENT", null),
    field(' ', "system_comment", "SYSTEM_COMMENT", null),
    field(' ', "burstbuffer", "BURST_BUFFER", null),
    field(' ', "burstbufferstate", "BURST_BUFFER_STATE", null),
    field(' ', "clusterfeature", "CLUSTER_FEATURES", null),
    field(' ', "container", "CONTAINER", null),
    field(' ', "mcslabel", "MCSLABEL", null),
    field(' ', "network", "NETWORK", null),
    field(' ', "deadline", "DEADLINE", not_available),
    field(' ', "hetjobid", "HET_JOB_ID", not_available),
    field(' ', "hetjobidset", "HET_JOB_ID_SET", not_available),
    field(' ', "hetjoboffset", "HET_JOB_OFFSET", not_available),
    field(' ', "ntpercore", "NTASKS_PER_CORE", not_available),
    field(' ', "ntpersocket", "NTASKS_PER_SOCKET", not_available),
    field(' ', "preempttime", "PREEMPT_TIME", not_available),
    field(' ', "resizetime", "RESIZE_TIME", not_available),
    field(' ', "tres-bind", "TRES_BIND", not_available),
    field(' ', "tres-freq", "TRES_FREQ", not_available),
    field(' ', "tres-per-socket", "TRES_PER_SOCKET", not_available),
    field(' ', "mintime", "TIME_MIN", |_| text("0:00")),
    field(' ', "reboot", "REBOOT", |_| text("0")),
];

pub const STEP: Fields<Step> = Fields { noun: "job step", all: STEP_FIELDS, letters_of_all: "ijluAMNPSU" };

const STEP_FIELDS: &[Field<Step>] = &[
    field('i', "stepid", "STEPID", |step| ranked(step.job.row.id.0, step.label())),
    field(' ', "jobid", "JOBID", |step| number(step.job.row.id.0)),
    field(' ', "arrayjobid", "ARRAY_JOB_ID", |step| number(step.job.array_id().0)),
    field(' ', "arraytaskid", "ARRAY_TASK_ID", |step| indices(&step.job)),
    field('j', "stepname name", "NAME", |step| text(&step.name)),
    field(' ', "stepstate state", "STATE", |step| text(step.state.name)),
    field('u', "username", "USER", |step| text(&step.job.shared.user)),
    field('U', "userid", "UID", |step| number(account(&step.job.shared.user).uid)),
    field('P', "partition", "PARTITION", |step| text(step.job.partition())),
    field(' ', "cluster", "CLUSTER", |_| text(CLUSTER_NAME)),
    field('S', "starttime", "START_TIME", |step| date(Some(step.started))),
    field('M', "timeused", "TIME", |step| duration(Some(step.elapsed()), "")),
    field('l', "timelimit", "TIME_LIMIT", |_| duration(None, "UNLIMITED")),
    field('N', "nodes nodelist", "NODELIST", |step| text(list_nodes(&step.nodes))),
    field('A', "numtasks", "TASKS", |step| number(step.processes)),
    field(' ', "numcpus", "NUM_CPUS", |step| number(step.amounts.cores)),
];

fn label(job: &Job) -> Cell<'_> {
    // An array's elements that have started come before those that are waiting.
    let index = job.row.element.map_or(0, |element| if job.folded.is_empty() { element.index } else { u32::MAX });
    ranked(job.array_id().0 << 32 | u64::from(index), job.label())
}

fn indices(job: &Job) -> Cell<'_> {
    job.row.element.zip(job.indices()).map_or(text("N/A"), |(element, text)| ranked(element.index.into(), text))
}

fn nodes_or_reason(job: &Job) -> Cell<'_> {
    match job.state() {
        states::RUNNING | states::COMPLETING | states::COMPLETED | states::CANCELLED => text(job.node_list()),
        _ => text(["(", reason(&job.row), ")"].concat()),
    }
}

fn priority_as_fraction(job: &Job) -> Cell<'_> {
    ranked(job.priority(), format!("{:.14}", job.priority() as f64 / f64::from(u32::MAX)))
}

fn memory(job: &Job) -> Cell<'_> {
    let bytes = job.request().totals.memory_per_core.unwrap_or(job.least_memory());
    ranked(bytes, format_size(bytes))
}

fn if_set(value: Option<String>) -> Cell<'static> {
    value.map_or(text("N/A"), text)
}

fn per_gpu(amount: Option<u64>) -> Cell<'static> {
    if_set(amount.map(|amount| format!("gres:gpu:{amount}")))
}

fn null(_: &Job) -> Cell<'_> {
    or_null(None)
}

fn not_available(_: &Job) -> Cell<'_> {
    if_set(None)
}
