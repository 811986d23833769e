//! What `sacct` can print about a job or one of its steps.

use std::time::Duration;

use crate::queries::dates::format_or;
use crate::queries::job_fields::list_nodes;
use crate::queries::jobs::Job;
use crate::queries::states::{self, reason};
use crate::queries::steps::Step;
use crate::queries::tres::Tres;
use crate::queries::users::account;
use crate::queries::{CLUSTER_NAME, QOS};
use crate::units::{format_duration, format_size};

/// One line: a job, or one of its steps.
pub struct Record<'a> {
    pub job: &'a Job,
    pub step: Option<&'a Step>,
    /// The highest exit code and signal of the job's numbered steps.
    pub derived_exit: (i32, i32),
    /// The letter of the unit for sizes, if one was asked for.
    pub unit: Option<char>,
}

pub struct Field {
    pub name: &'static str,
    /// A negative width is aligned to the left.
    pub width: i32,
    pub get: fn(&Record) -> String,
}

const fn field(name: &'static str, width: i32, get: fn(&Record) -> String) -> Field {
    Field { name, width, get }
}

/// A field that neap does not measure or has no value for. Slurm leaves such fields empty too.
const fn empty(name: &'static str, width: i32) -> Field {
    field(name, width, |_| String::new())
}

/// An abbreviation means the first field that it starts.
#[rustfmt::skip]
pub const FIELDS: &[Field] = &[
    field("Account", 10, |it| it.job.shared.bank.clone()),
    empty("AdminComment", 15),
    field("AllocCPUS", 10, |it| it.amounts().cores.to_string()),
    field("AllocNodes", 10, |it| it.allocated().unwrap_or_default().nodes.to_string()),
    field("AllocTRES", 10, |it| it.tres(it.allocated())),
    empty("AssocID", 7), empty("AveCPU", 10), empty("AveCPUFreq", 10), empty("AveDiskRead", 14),
    empty("AveDiskWrite", 14), empty("AvePages", 10), empty("AveRSS", 10), empty("AveVMSize", 10), empty("BlockID", 16),
    field("Cluster", 10, |_| CLUSTER_NAME.to_owned()),
    field("Comment", 14, |it| it.of_job(Job::comment)),
    field("Constraints", 19, |it| it.of_job(Job::features)),
    empty("ConsumedEnergy", 14), empty("ConsumedEnergyRaw", 17), empty("Container", 19),
    field("CPUTime", 10, |it| format_duration(it.on_all_cores(it.elapsed()))),
    field("CPUTimeRAW", 10, |it| it.on_all_cores(it.elapsed()).as_secs().to_string()),
    empty("DBIndex", 10),
    field("DerivedExitCode", 15, |it| it.of_job(|_| Some(format_exit(it.derived_exit)))),
    field("Elapsed", 10, |it| format_duration(it.elapsed())),
    field("ElapsedRaw", 10, |it| it.elapsed().as_secs().to_string()),
    field("Eligible", 19, |it| format_or(it.step.map_or(it.job.eligible(), |step| Some(step.started)), "Unknown")),
    field("End", 19, |it| format_or(it.step.map_or(it.job.finished(), |step| step.finished), "Unknown")),
    field("ExitCode", 8, |it| format_exit(it.step.map_or(it.job.exit(), |step| step.exit))),
    empty("Flags", 19),
    field("GID", 6, |it| it.of_job(|job| Some(account(&job.shared.user).gid))),
    field("Group", 9, |it| it.of_job(|job| Some(account(&job.shared.user).group))),
    field("JobID", -12, |it| it.step.map_or_else(|| it.job.label(), Step::label)),
    field("JobIDRaw", -12, raw_id),
    field("JobName", 10, |it| it.step.map_or(&it.job.row.name, |step| &step.name).clone()),
    empty("Layout", 9), empty("MaxDiskRead", 12), empty("MaxDiskReadNode", 15), empty("MaxDiskReadTask", 15),
    empty("MaxDiskWrite", 12), empty("MaxDiskWriteNode", 16), empty("MaxDiskWriteTask", 16), empty("MaxPages", 8),
    empty("MaxPagesNode", 12), empty("MaxPagesTask", 14), empty("MaxRSS", 10), empty("MaxRSSNode", 10),
    empty("MaxRSSTask", 10), empty("MaxVMSize", 10), empty("MaxVMSizeNode", 14), empty("MaxVMSizeTask", 14),
    empty("McsLabel", 12), empty("MinCPU", 10), empty("MinCPUNode", 10), empty("MinCPUTask", 10),
    field("NCPUS", 10, |it| it.amounts().cores.to_string()),
    field("NNodes", 8, |it| it.amounts().nodes.to_string()),
    field("NodeList", 15, node_list),
    field("NTasks", 8, |it| it.step.map(|step| step.processes.to_string()).unwrap_or_default()),
    field("Partition", 10, |it| it.of_job(|job| Some(job.partition().to_owned()))),
    field("Priority", 10, |it| it.of_job(|job| Some(job.priority()))),
    field("QOS", 10, |it| it.of_job(|_| Some(QOS))),
    field("QOSRAW", 6, |it| it.of_job(|_| Some(1))),
    field("Reason", 22, |it| it.of_job(|job| Some(if job.state() == states::PENDING { reason(&job.row) } else { "None" }))),
    empty("ReqCPUFreq", 10), empty("ReqCPUFreqGov", 13), empty("ReqCPUFreqMax", 13), empty("ReqCPUFreqMin", 13),
    field("ReqCPUS", 8, |it| it.requested().cores.to_string()),
    field("ReqMem", 10, |it| it.of_job(|job| Some(it.size(job.requested().memory)))),
    field("ReqNodes", 8, |it| it.requested().nodes.to_string()),
    field("ReqTRES", 10, |it| it.of_job(|job| Some(it.tres(Some(job.requested()))))),
    empty("Reservation", 20), empty("ReservationId", 8),
    field("Reserved", 10, |it| it.of_job(|job| Some(format_duration(job.waited())))),
    field("ResvCPU", 10, |it| it.of_job(|job| Some(format_duration(it.on_all_cores(job.waited()))))),
    field("ResvCPURAW", 10, |it| it.of_job(|job| Some(it.on_all_cores(job.waited()).as_secs()))),
    field("Start", 19, start),
    field("State", 10, state),
    field("Submit", 19, |it| format_or(Some(it.step.map_or(it.job.submitted(), |step| step.started)), "")),
    empty("SubmitLine", 20),
    field("Suspended", 10, no_time),
    empty("SystemComment", 15),
    field("SystemCPU", 10, no_time),
    field("Timelimit", 10, |it| it.time_limit(format_duration)),
    field("TimelimitRaw", 10, |it| it.time_limit(|limit| limit.as_secs().div_ceil(60).to_string())),
    field("TotalCPU", 10, no_time),
    empty("TRESUsageInAve", 14), empty("TRESUsageInMax", 14), empty("TRESUsageInMaxNode", 18),
    empty("TRESUsageInMaxTask", 18), empty("TRESUsageInMin", 14), empty("TRESUsageInMinNode", 18),
    empty("TRESUsageInMinTask", 18), empty("TRESUsageInTot", 14), empty("TRESUsageOutAve", 15),
    empty("TRESUsageOutMax", 15), empty("TRESUsageOutMaxNode", 19), empty("TRESUsageOutMaxTask", 19),
    empty("TRESUsageOutMin", 15), empty("TRESUsageOutMinNode", 19), empty("TRESUsageOutMinTask", 19),
    empty("TRESUsageOutTot", 15),
    field("UID", 6, |it| it.of_job(|job| Some(account(&job.shared.user).uid))),
    field("User", 9, |it| it.of_job(|job| Some(job.shared.user.clone()))),
    field("UserCPU", 10, no_time),
    empty("WCKey", 10), empty("WCKeyID", 10),
    field("WorkDir", 20, |it| it.of_job(Job::directory)),
];

/// The fields that need a job's particulars.
pub const PARTICULAR: [&str; 2] = ["WorkDir", "DerivedExitCode"];

impl Record<'_> {
    /// A value that a job has and its steps do not.
    fn of_job<T: ToString>(&self, get: impl Fn(&Job) -> Option<T>) -> String {
        self.step.is_none().then(|| get(self.job)).flatten().map(|value| value.to_string()).unwrap_or_default()
    }

    fn allocated(&self) -> Option<Tres> {
        self.step.map(|step| step.amounts).or_else(|| self.job.allocated())
    }

    fn requested(&self) -> Tres {
        self.step.map_or_else(|| self.job.requested(), |step| step.amounts)
    }

    fn amounts(&self) -> Tres {
        self.allocated().unwrap_or_else(|| self.requested())
    }

    fn tres(&self, amounts: Option<Tres>) -> String {
        amounts.unwrap_or_default().accounted(self.step.is_none(), |bytes| self.size(bytes))
    }

    fn elapsed(&self) -> Duration {
        self.step.map_or_else(|| self.job.elapsed(), Step::elapsed)
    }

    fn on_all_cores(&self, time: Duration) -> Duration {
        Duration::from_secs(time.as_secs().saturating_mul(self.amounts().cores))
    }

    fn time_limit(&self, write: fn(Duration) -> String) -> String {
        self.of_job(|job| Some(job.time_limit().map_or("UNLIMITED".to_owned(), write)))
    }

    fn size(&self, bytes: u64) -> String {
        let Some((unit, power)) = self.unit.and_then(|unit| Some((unit, "KMGTP".find(unit)? + 1))) else {
            return format_size(bytes);
        };
        let one = 1u64 << (10 * power);
        format!("{:.*}{unit}", if bytes.is_multiple_of(one) { 0 } else { 2 }, bytes as f64 / one as f64)
    }
}

fn format_exit((code, signal): (i32, i32)) -> String {
    format!("{code}:{signal}")
}

fn no_time(_: &Record) -> String {
    format_duration(Duration::ZERO)
}

fn raw_id(record: &Record) -> String {
    let id = record.job.raw_id();
    record.step.map_or_else(|| id.to_string(), |step| format!("{id}.{}", step.id))
}

fn node_list(record: &Record) -> String {
    match record.step.map_or(record.job.nodes(), |step| &step.nodes) {
        [] => "None assigned".to_owned(),
        nodes => list_nodes(nodes),
    }
}

fn start(Record { job, step, .. }: &Record) -> String {
    format_or(
        step.map(|step| step.started).or(job.started()),
        if job.finished().is_some() { "None" } else { "Unknown" },
    )
}

fn state(Record { job, step, .. }: &Record) -> String {
    let canceller = job.row.end.as_ref().and_then(|end| end.cancelled_by.as_ref());
    match (step, canceller) {
        (Some(step), _) => step.state.name.to_owned(),
        (None, Some(user)) => format!("CANCELLED by {}", account(user).uid),
        (None, None) if job.state() == states::COMPLETING => states::RUNNING.name.to_owned(),
        (None, None) => job.state().name.to_owned(),
    }
}
