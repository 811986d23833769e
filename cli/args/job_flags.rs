//! The flags that describe a job.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use clap::Args;
use clap::builder::{OsStringValueParser, TypedValueParser};
use neap_import::job::{Wishes, checked};
use neap_protocol::api::{JobName, Rerun, Submission};
use neap_spec::array::Array;
use neap_spec::environment::Setting;
use neap_spec::labels::parse_constraint;
use neap_spec::output_file;
use neap_spec::text::OsText;
use neap_spec::units::{parse_duration, parse_size};
use neap_spec::warning::Warning;

use super::not_empty;

#[derive(Args)]
pub struct TaskFlags {
    /// GPUs for each task [default: 0; for serve, 1]
    #[arg(short, long, value_name = "N")]
    gpus: Option<u32>,
    /// Cores for each task [default: the policy's cores_per_gpu for each GPU, at least 1]
    #[arg(short, long, value_name = "N")]
    cores: Option<u32>,
    /// Memory to reserve for each task: 512M, 16G [default: none]
    #[arg(short, long, value_name = "SIZE", value_parser = parse_size)]
    memory: Option<u64>,
    /// Only GPUs whose model has these whole words, in any letter case: a100, a100-80gb
    #[arg(long, value_name = "TEXT")]
    gpu_model: Option<String>,
    /// The time from SIGTERM to SIGKILL [default: 30s]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    grace: Option<String>,
}

#[derive(Args)]
pub struct EnvironmentFlags {
    /// Set a variable, or with NAME alone keep yours under --clean-env. May be repeated
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = variable())]
    pub env: Vec<Setting>,
    /// Of your environment, keep only HOME, USER, LOGNAME, SHELL, LANG and TERM, with the system's PATH
    #[arg(long)]
    pub clean_env: Option<bool>,
    /// The working directory [default: this one]
    #[arg(short = 'D', long, value_name = "DIR")]
    pub chdir: Option<PathBuf>,
}

#[derive(Args)]
pub struct CommonFlags {
    /// A job file: TOML whose keys are these flags, and `command`. Flags override it
    #[arg(short, long)]
    file: Option<PathBuf>,
    #[command(flatten)]
    task: TaskFlags,
    /// The bank to charge [default: the user's first]
    #[arg(long)]
    bank: Option<String>,
    /// Submit as this user; for administrators
    #[arg(long)]
    user: Option<String>,
    /// The queue [default: the policy's default queue, if it has one]
    #[arg(short, long)]
    queue: Option<String>,
    /// Only nodes with these labels: `ib,rack-1|rack-2` asks for ib and one of the two racks
    #[arg(short = 'C', long, value_name = "LABELS", value_parser = checked(parse_constraint))]
    constraint: Option<String>,
    /// Give up this many points of priority [default: 0]
    #[arg(long, value_name = "N")]
    nice: Option<u32>,
    #[command(flatten)]
    environment: EnvironmentFlags,
    /// Append the output to this file: %j is the job, %A its array, %a its index, %x its name, %r the rank
    #[arg(short, long, value_name = "PATTERN", value_parser = pattern())]
    output: Option<OsText>,
    /// Likewise, for standard error [default: with --output]
    #[arg(long, value_name = "PATTERN", value_parser = pattern())]
    error: Option<OsText>,
}

#[derive(Args)]
pub struct TrainingFlags {
    #[command(flatten)]
    common: CommonFlags,
    /// Tasks, each on a node of its own [default: 1]
    #[arg(short = 'N', long, value_name = "N")]
    nodes: Option<u32>,
    /// The time limit: 90s, 6h, 1h30m, 6:00:00, 2-00:00:00 [default: none]
    #[arg(short, long, value_name = "DURATION", value_parser = duration)]
    time: Option<String>,
    /// May borrow beyond the bank's quota, and is stopped and queued again when guaranteed work needs the room
    #[arg(long)]
    preemptible: Option<bool>,
    /// Run it again from the start if its node is lost or reboots. Two attempts never overlap
    #[arg(long)]
    requeue: Option<bool>,
    /// Run it again, up to N times, if it fails [default: 0]
    #[arg(long, value_name = "N")]
    retries: Option<u32>,
    /// Before the time limit, a preemption or a pause, send this to each process that handles it: USR1@60s
    #[arg(long, value_name = "SIGNAL@TIME", value_parser = checked(str::parse::<Warning>))]
    signal: Option<String>,
    /// A job for each index, in NEAP_ARRAY_INDEX: 1-100, 1,4,9 or 0-90:10. End with %8 to run 8 at a time
    #[arg(short, long, value_name = "INDICES", value_parser = checked(str::parse::<Array>))]
    array: Option<String>,
    /// Start once these jobs have succeeded, and be cancelled if one does not
    #[arg(long, value_name = "JOB,...", value_delimiter = ',', value_parser = awaited)]
    after: Vec<String>,
    /// Start once these jobs have ended, in any way
    #[arg(long, value_name = "JOB,...", value_delimiter = ',', value_parser = awaited)]
    after_any: Vec<String>,
    /// Start once these jobs have failed or been cancelled, and be cancelled if one succeeds
    #[arg(long, value_name = "JOB,...", value_delimiter = ',', value_parser = awaited)]
    after_failure: Vec<String>,
    /// A name to show [default: the program's]
    #[arg(long)]
    name: Option<String>,
    /// The program and its arguments, which no shell reads. Or a shell script, which runs as it is now
    #[arg(required_unless_present = "file", trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

#[derive(Args)]
pub struct RerunFlags {
    /// An id, or an element like 7_3
    #[arg(value_parser = not_empty())]
    pub job: String,
    /// Of an array, only the elements that have failed or been cancelled
    #[arg(long)]
    failed: bool,
    /// Another time limit. What is not given here stays as it was
    #[arg(short, long, value_name = "DURATION", value_parser = duration)]
    time: Option<String>,
    #[command(flatten)]
    task: TaskFlags,
    /// Set a variable. May be repeated
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = variable().try_map(with_value))]
    env: Vec<Setting>,
}

impl From<RerunFlags> for Rerun {
    fn from(RerunFlags { failed, time, task, env, .. }: RerunFlags) -> Self {
        let TaskFlags { gpus, cores, memory: memory_bytes, gpu_model, grace } = task;
        crate::describe::warn_of_overridden(&env);
        Self { failed, time, gpus, cores, memory_bytes, gpu_model, grace, env, caller: None }
    }
}

fn awaited(text: &str) -> Result<String, &'static str> {
    let is_plain = !text.is_empty() && !text.contains(':');
    is_plain.then(|| text.to_owned()).ok_or("give only ids, like --after 7,8; the flag itself says how they must end")
}

pub fn duration(text: &str) -> Result<String, String> {
    checked(parse_duration)(text)
}

fn pattern() -> impl TypedValueParser<Value = OsText> {
    OsStringValueParser::new().map(OsText::from).try_map(|pattern| output_file::check(&pattern).map(|()| pattern))
}

fn variable() -> impl TypedValueParser<Value = Setting> {
    OsStringValueParser::new().try_map(|text| {
        let mut parts = text.as_bytes().splitn(2, |&byte| byte == b'=').map(|part| OsText(part.to_vec()));
        let name = parts.next().filter(|name| !name.0.is_empty()).ok_or("write it like NAME=VALUE")?;
        Ok::<_, &str>((name, parts.next()))
    })
}

fn with_value(setting: Setting) -> Result<Setting, &'static str> {
    if setting.1.is_some() { Ok(setting) } else { Err("write it like NAME=VALUE") }
}

impl TaskFlags {
    pub fn add_to(self, submission: Submission) -> Submission {
        let Self { gpus, cores, memory: memory_bytes, gpu_model, grace } = self;
        Submission { gpus, cores, memory_bytes, gpu_model, grace, ..submission }
    }
}

impl CommonFlags {
    /// With the job file.
    pub fn wishes(self, command: Vec<OsString>, rest: Submission) -> (Wishes, Option<PathBuf>) {
        let Self { file, task, bank, user, queue, constraint, nice, environment, output, error } = self;
        let EnvironmentFlags { env, clean_env, chdir } = environment;
        let (command, directory) =
            (command.into_iter().map(Into::into).collect(), chdir.map(|path| path.into_os_string().into()));
        let given =
            task.add_to(Submission { user, bank, queue, constraint, command, directory, output, error, ..rest });
        (Wishes { given, nice, env, clean_env, ..Wishes::default() }, file)
    }
}

impl TrainingFlags {
    pub fn submission(self) -> anyhow::Result<Submission> {
        let Self { common, nodes, time, signal, preemptible, requeue, retries, name, array, command, .. } = self;
        let [after, after_any, after_failure] =
            [self.after, self.after_any, self.after_failure].map(|jobs| jobs.into_iter().map(JobName::Text).collect());
        // clap does not say whether it was there.
        let follows_dashes = std::env::args_os().rev().nth(command.len()).is_some_and(|word| word == "--");
        let given =
            Submission { nodes, time, signal, name, array, after, after_any, after_failure, ..Submission::default() };
        let (wishes, file) = common.wishes(command, given);
        crate::describe::training(Wishes { preemptible, requeue, retries, ..wishes }, file.as_deref(), follows_dashes)
    }
}
