//! `scancel`.

mod signal;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::{Result, bail, ensure};
use neap_client::{Client, Method};
use neap_protocol::api::{JobFilter, JobView, MAX_FILTER_IDS};
use neap_spec::states::JobState;
use nix::sys::signal::Signal;

use super::flags::{self, allows, allows_any_case, list};
use super::jobs::{self, Job, Selection};
use super::references::References;
use super::states::{self, State};
use super::{QOS, nodes, users};
use crate::getopt::{Flag, Parsed, Syntax};
use crate::units::parse_signal;
use crate::{cluster, print};

const FLAGS: &[Flag] = &[
    Flag::value("user").short('u').help("Only these users' jobs"),
    Flag::switch("me").help("Only your own jobs"),
    Flag::value("account").short('A').help("Only jobs in this bank"),
    Flag::value("partition").short('p').help("Only jobs in this queue"),
    Flag::value("name").short('n').aliases(&["jobname"]).help("Only jobs with this name"),
    Flag::value("state").short('t').aliases(&["states"]).help("Only jobs that are PENDING, or RUNNING"),
    Flag::value("nodelist").short('w').help("Only jobs on any of these nodes"),
    Flag::value("signal").short('s').help("Send this signal to the jobs' steps, and do not cancel"),
    Flag::switch("batch").short('b').help("Signal the script alone"),
    Flag::switch("full").short('f').help("Signal the script, its children and the steps"),
    Flag::switch("interactive").short('i').help("Ask before each job"),
    Flag::switch("quiet").short('Q').help("Do not report jobs that have already ended"),
    Flag::switch("verbose").short('v').help("Say what is done"),
    Flag::value("qos").short('q'),
    Flag::value("reservation").short('R'),
    Flag::value("wckey"),
    Flag::value("clusters").short('M').aliases(&["cluster"]),
    // These only choose how Slurm's own daemons pass the request on.
    Flag::switch("ctld"),
    Flag::switch("hurry").short('H'),
];

const VARIABLES: &[(&str, &str)] = &[
    ("SCANCEL_ACCOUNT", "account"),
    ("SCANCEL_BATCH", "batch"),
    ("SCANCEL_FULL", "full"),
    ("SCANCEL_INTERACTIVE", "interactive"),
    ("SCANCEL_NAME", "name"),
    ("SCANCEL_PARTITION", "partition"),
    ("SCANCEL_QOS", "qos"),
    ("SCANCEL_STATE", "state"),
    ("SCANCEL_USER", "user"),
    ("SCANCEL_VERBOSE", "verbose"),
    ("SCANCEL_WCKEY", "wckey"),
    ("SLURM_CLUSTERS", "clusters"),
];

const FILTERS: [&str; 10] =
    ["user", "me", "account", "partition", "name", "state", "nodelist", "qos", "reservation", "wckey"];

pub fn main(words: Vec<OsString>) -> Result<ExitCode> {
    let syntax = Syntax { usage: "[OPTIONS] [JOB[_INDEX][.STEP]]...", flags: FLAGS, stops_at_operand: false };
    let parsed = flags::read(&syntax, words, VARIABLES)?;
    print::set_quiet(parsed.has("quiet"));
    let references = References::parse(parsed.operands.iter().map(|word| word.to_string_lossy()))?;
    // An empty word is most often a variable that was not set, and must not widen what is cancelled.
    for name in FILTERS.into_iter().filter(|&name| name != "me" && parsed.has(name)) {
        ensure!(!list(&parsed, name).is_empty(), "--{name} is empty; give it a value, or leave it out");
    }
    let has_filter = FILTERS.iter().any(|name| parsed.has(name));
    ensure!(!references.is_empty() || has_filter && parsed.operands.is_empty(), "No job identification provided");
    let signal = parsed.text("signal").map(|text| parse_signal(&text)).transpose()?;
    let is_success = cluster::block_on(run(&parsed, &references, signal))?;
    Ok(if is_success { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

async fn run(parsed: &Parsed, references: &References, signal: Option<Signal>) -> Result<bool> {
    let (client, states) = (cluster::client()?, parse_states(parsed)?);
    let mut jobs = select(&client, parsed, references, &states).await?;
    let is_cancel = signal.is_none_or(|signal| signal == Signal::SIGKILL);
    let mut is_success = true;
    // Cancelling a job that has ended, or never was, is no error.
    if !is_cancel || parsed.has("verbose") {
        let found: BTreeSet<_> = jobs.iter().flat_map(|job| [job.row.id, job.array_id()]).collect();
        let has_filter = FILTERS.iter().any(|name| parsed.has(name));
        for missing in
            references.iter().filter(|each| !found.contains(&each.job) && !has_filter && !parsed.has("quiet"))
        {
            print::error(format_args!("Kill job error on job id {}: Invalid job id specified", missing.job));
            is_success &= is_cancel;
        }
    }
    if parsed.has("interactive") {
        jobs.retain(|job| confirm(job, is_cancel));
    }
    let mut to_cancel = Vec::new();
    for job in &jobs {
        let mut steps: BTreeSet<Option<&str>> = references.to(&job.row).map(|each| each.step.as_deref()).collect();
        steps.extend(references.is_empty().then_some(None));
        // `--batch` kills the script of a running job, which then fails.
        let is_for_script =
            parsed.has("batch") && !parsed.has("full") && job.is_batch() && job.state() == states::RUNNING;
        if is_cancel && steps.contains(&None) && !is_for_script {
            to_cancel.push(job);
            continue;
        }
        for step in steps {
            let sent = signal::send(&client, parsed, job, step, signal.unwrap_or(Signal::SIGKILL)).await;
            is_success &= report(&job.label(), sent)?;
        }
    }
    Ok(cancel(&client, parsed, &to_cancel, &states).await? && is_success)
}

fn parse_states(parsed: &Parsed) -> Result<Vec<State>> {
    let states = states::parse(&list(parsed, "state"))?;
    if let Some(state) = states.iter().find(|state| !["PD", "R", "S"].contains(&state.code)) {
        bail!("Invalid job state specified: {}; use PENDING or RUNNING", state.name);
    }
    Ok(states)
}

/// Returns the unfinished jobs that are named and pass every filter.
async fn select(client: &Client, parsed: &Parsed, references: &References, states: &[State]) -> Result<Vec<Job>> {
    let mut users = users::names(list(parsed, "user"));
    if parsed.has("me") || users.is_empty() && references.is_empty() {
        let caller = client.status().await?;
        if parsed.has("me") || !caller.administrator {
            users = vec![caller.user];
        }
    }
    // A name is taken whole, since it may have commas.
    let names: Vec<String> = parsed.text("name").into_iter().collect();
    let [banks, queues, qos] = ["account", "partition", "qos"].map(|name| list(parsed, name));
    let nodes = nodes::named(client, parsed.text("nodelist")).await?;
    let selection = Selection { references: Some(references), users: &users, names: &names, ..Selection::default() };
    let mut jobs = jobs::fetch(client, selection).await?;
    let can_match = allows(&qos, QOS) && !parsed.has("reservation") && !parsed.has("wckey");
    jobs.retain(|job| {
        can_match
            && (states.is_empty() || states.contains(&job.state()))
            && allows(&users, &job.shared.user)
            && allows(&names, &job.row.name)
            && allows_any_case(&banks, &job.shared.bank)
            && allows(&queues, job.partition())
            && job.is_on_any(&nodes)
    });
    Ok(jobs)
}

fn confirm(job: &Job, is_cancel: bool) -> bool {
    let (verb, label, name) = (if is_cancel { "Cancel" } else { "Signal" }, job.label(), &job.row.name);
    let question = format!("{verb} job_id={label} name={name} partition={} [y/n]? ", job.partition());
    let mut answer = String::new();
    print::text(&question).is_ok() && std::io::stdin().read_line(&mut answer).is_ok() && answer.starts_with(['y', 'Y'])
}

/// Cancels each association's jobs in one request, so that none of them starts in the room that another leaves.
async fn cancel(client: &Client, parsed: &Parsed, jobs: &[&Job], states: &[State]) -> Result<bool> {
    let mut by_association: BTreeMap<_, Vec<&Job>> = BTreeMap::new();
    for &job in jobs {
        by_association.entry((&job.shared.user, &job.shared.bank)).or_default().push(job);
    }
    // A job that has started since it was listed is no longer one of the waiting jobs.
    let state = match states.is_empty() || states.contains(&states::RUNNING) {
        true => Vec::new(),
        false => vec![JobState::Held, JobState::Queued, JobState::Paused, JobState::Starting],
    };
    let mut is_success = true;
    for ((user, _), jobs) in by_association {
        // The later jobs go first, as they are the ones that are waiting.
        for jobs in jobs.rchunks(MAX_FILTER_IDS) {
            for job in jobs.iter().filter(|_| parsed.has("verbose")) {
                print::note(format_args!("Terminating job {}", job.label()));
            }
            let id = jobs.iter().map(|job| job.row.id).collect();
            let filter = JobFilter { user: vec![user.clone()], state: state.clone(), id, ..JobFilter::default() };
            let cancelled = client.send::<Vec<JobView>>(Method::POST, "/v1/cancel", &filter).await;
            is_success &= report(&jobs[0].label(), cancelled.map(drop).map_err(Into::into))?;
        }
    }
    Ok(is_success)
}

/// Prints a refusal and goes on to the other jobs, unless the cluster cannot be reached.
fn report(label: &str, outcome: Result<()>) -> Result<bool> {
    match outcome {
        Err(error) if matches!(error.downcast_ref(), Some(neap_client::Error::Unreachable(_))) => Err(error),
        Err(error) => {
            print::error(format_args!("Kill job error on job id {label}: {error:#}"));
            Ok(false)
        }
        Ok(()) => Ok(true),
    }
}
