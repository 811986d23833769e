//! `sbatch`: submits a script, which runs once, on the job's first node.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{self, Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use neap_client::{Client, Method, caller};
use neap_files::script::normalise;
use neap_files::text_file::{self, SizeLimit};
use neap_protocol::api::{DryRun, JobDetail, JobView};
use neap_spec::array::Array;
use neap_spec::environment::{self, Variables};
use neap_spec::program::{Program, RunOn};
use neap_spec::request::JobRequest;
use neap_spec::states::JobState;
use neap_spec::text::OsText;
use neap_spec::units::Time;

use crate::options::{Command, Options, is_about_usage, refused_usage};
use crate::script::{self, Directives};
use crate::variables::CLUSTER_NAME;
use crate::{cluster, hostlist, job, pattern, print, units};

/// Twice the size of the largest program, to leave room for line ends and wide encodings.
const SCRIPT: SizeLimit =
    SizeLimit { kind: "a script", bytes: 2 * Program::MAX_SIZE as u64, remedy: "move its data into another file" };
/// The pause between looks at an array, which changes with each of its elements.
const ARRAY_POLL_INTERVAL: Duration = Duration::from_millis(50);

struct Script {
    /// The job's name by default.
    name: OsString,
    /// What `neap show` gives as the command.
    path: OsString,
    text: Vec<u8>,
}

pub fn main(words: Vec<OsString>) -> Result<ExitCode> {
    let parsed = match Command::Sbatch.read(words) {
        Ok(parsed) => parsed,
        Err(error) => return Ok(refused_usage(&error)),
    };
    ensure!(parsed.operands.first().is_none_or(|word| word != ":"), crate::options::HETEROGENEOUS);
    let wrapped = parsed.last("wrap").and_then(|given| given.value.as_deref());
    let script = read_script(wrapped, parsed.operands.first())?;
    // A wrapped line is never searched for options.
    let text = if wrapped.is_some() { "".into() } else { String::from_utf8_lossy(&script.text) };
    let Directives { options, remarks } = match script::read(&text) {
        Ok(directives) => directives,
        Err(problems) => {
            return Ok(refused_usage(&anyhow!(Vec::from_iter(problems.iter().map(ToString::to_string)).join("\n"))));
        }
    };
    let options = options.with_invocation(parsed)?;
    remarks.iter().for_each(print::note);
    check_other_schedulers(&text, &options)?;
    let mut request = match request(&options, script) {
        Err(error) if is_about_usage(&error) => return Ok(refused_usage(&error)),
        request => request?,
    };
    let client = cluster::client()?;
    cluster::block_on(async {
        cluster::drop_unreal_queue(&client, &mut request.queue).await?;
        if options.has("test-only") {
            return test(&client, &request).await.map(|()| ExitCode::SUCCESS);
        }
        let job: JobView =
            client.send(Method::POST, "/v1/jobs", &request).await.context("Batch job submission failed")?;
        if !options.has("quiet") {
            print::line(match (options.has("parsable"), options.has("clusters")) {
                (true, false) => job.id.to_string(),
                (true, true) => format!("{};{CLUSTER_NAME}", job.id),
                (false, false) => format!("Submitted batch job {}", job.id),
                (false, true) => format!("Submitted batch job {} on cluster {CLUSTER_NAME}", job.id),
            })?;
        }
        if options.has("wait") { wait(&client, &job).await } else { Ok(ExitCode::SUCCESS) }
    })
}

fn read_script(wrapped: Option<&OsStr>, operand: Option<&OsString>) -> Result<Script> {
    let (file, name, path) = match (wrapped, operand) {
        (Some(_), Some(_)) => bail!("Script arguments not permitted with --wrap option; put the whole line in quotes"),
        (Some(line), None) => {
            let text = [b"#!/bin/sh\n", line.as_bytes(), b"\n"].concat();
            return Ok(Script { name: "wrap".into(), path: "wrap".into(), text });
        }
        (None, Some(name)) => {
            let path = find(Path::new(name));
            let file = File::open(&path).with_context(|| format!("Unable to open file {}", name.display()))?;
            (file, path.file_name().unwrap_or(name).to_owned(), path::absolute(&path)?.into())
        }
        (None, None) => (std::io::stdin().as_fd().try_clone_to_owned()?.into(), "sbatch".into(), "sbatch".into()),
    };
    let label = operand.map_or("standard input".into(), |name| name.to_string_lossy());
    let text = normalise(&SCRIPT.read_bytes(file, &label)?).map_err(|problem| anyhow!("{label}: {problem}"))?;
    ensure!(!text.trim_ascii().is_empty(), "Batch script is empty!");
    ensure!(!text.contains(&0), "{label} is a program, and not a script; submit it with --wrap");
    ensure!(
        text.starts_with(b"#!"),
        "This does not look like a batch script. Its first line must be #! and an interpreter's path, like #!/bin/bash"
    );
    Ok(Script { name, path, text })
}

/// A bare name that is not in the working directory is looked for on `PATH`.
fn find(name: &Path) -> PathBuf {
    if name.exists() || name.components().count() > 1 {
        return name.to_owned();
    }
    let folders = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&folders)
        .map(|folder| folder.join(name))
        .find(|path| path.is_file())
        .unwrap_or(name.to_owned())
}

/// Slurm also obeys the lines of PBS and LSF.
fn check_other_schedulers(script: &str, options: &Options) -> Result<()> {
    let mut head = script.lines().take_while(|line| line.trim().is_empty() || line.trim().starts_with('#'));
    let found = head.find_map(|line| ["#PBS", "#BSUB"].into_iter().find(|mark| line.starts_with(mark)));
    match found.filter(|_| !options.has("ignore-pbs")) {
        Some(mark) if script::has_directives(script) => print::note(format_args!("the {mark} lines are not read")),
        Some(mark) => bail!("neap does not read {mark} lines; write them as #SBATCH lines, or give --ignore-pbs"),
        None => {}
    }
    Ok(())
}

fn request(options: &Options, script: Script) -> Result<JobRequest> {
    let mut request = options.request()?;
    let array = request.array.clone();
    script::add_streams(options, &mut request, |text| pattern::for_script(text, array.is_some()))?;
    request.output.get_or_insert(if array.is_some() { "slurm-%A_%a.out" } else { "slurm-%j.out" }.into());
    request.truncate = Some(request.truncate.unwrap_or(true)).filter(|&truncates| truncates);
    script::add_variables(options, array.as_deref(), &mut request)?;
    script::aim_warning(options, &mut request);
    options.add_image(&mut request)?;
    request.name.get_or_insert_with(|| script.name.to_string_lossy().into_owned());
    let arguments = options.operands.iter().skip(1).cloned();
    request.command = Some([script.path].into_iter().chain(arguments).map(Into::into).collect());
    (request.script, request.run_on) = (Some(OsText(script.text)), Some(RunOn::First));
    request.directory = options.value("chdir").map(|path| path.to_owned().into());
    if let Some(variables) = options.parsed("export-file", exported_file)? {
        request.env.splice(..0, variables.into_iter().map(|(name, value)| (name, Some(value))));
        request.clean_env.get_or_insert(true);
    }
    if request.user.is_some() {
        // That user can read the job's variables.
        request.clean_env.get_or_insert(true);
    }
    let mut inherited = caller::environment();
    job::leave(&mut inherited.environment);
    if request.clean_env == Some(true) {
        // Slurm's own settings always pass, and a name that described the enclosing job does not.
        let own = inherited.environment.iter().filter(|(name, _)| name.0.starts_with(b"SLURM_"));
        request.env.splice(..0, own.map(|(name, _)| (name.clone(), None)));
    }
    request
        .env
        .retain(|(name, value)| value.is_some() || environment::value_of(&inherited.environment, name).is_some());
    caller::pass_on(inherited, request)
}

/// Reads `NAME=VALUE` items that end with NUL bytes, from a file or from a descriptor's number.
fn exported_file(name: &str) -> Result<Variables> {
    let path = name.parse::<u32>().map_or_else(|_| name.to_owned(), |descriptor| format!("/dev/fd/{descriptor}"));
    let bytes = text_file::read_bytes(Path::new(&path))?;
    let variable = |item: &[u8]| {
        let at = item.iter().position(|&byte| byte == b'=').context("each item must be NAME=VALUE and a NUL byte")?;
        Ok((OsText(item[..at].into()), OsText(item[at + 1..].into())))
    };
    bytes.split(|&byte| byte == 0).filter(|item| !item.is_empty()).map(variable).collect()
}

/// `--test-only`.
pub(crate) async fn test(client: &Client, request: &JobRequest) -> Result<()> {
    let DryRun { job, nodes, why, .. } =
        client.send(Method::POST, "/v1/dry-run", request).await.context("allocation failure")?;
    let expected = why.expected_start.as_deref().and_then(Time::from_rfc3339);
    let start = if nodes.is_empty() { expected } else { Some(Time::now()) };
    print::note(format_args!(
        "Job {} to start at {} using {} processors on nodes {} in partition {}",
        job.id,
        start.map_or_else(|| "Unknown".to_owned(), units::format_date),
        u64::from(job.request.cores) * u64::from(job.request.nodes.unwrap_or(1)),
        if nodes.is_empty() { "(null)".to_owned() } else { hostlist::compress(nodes.iter().map(|node| node.as_str())) },
        job.request.queue.as_deref().unwrap_or(crate::NO_QUEUE),
    ));
    Ok(())
}

/// Waits for the job to end. An array exits with the highest code of its elements.
async fn wait(client: &Client, job: &JobView) -> Result<ExitCode> {
    let mut detail: JobDetail = client.get_through_outages(&neap_client::job_path(job.id)).await?;
    while !detail.job.state.is_finished() {
        if detail.job.array.as_ref().is_some_and(|array| array.waiting > array.running) {
            tokio::time::sleep(ARRAY_POLL_INTERVAL).await;
        }
        detail = client.next_change(&detail).await?;
    }
    let mut code = exit_code(&detail);
    let unsuccessful = detail.unsuccessful.and_then(|indices| indices.parse::<Array>().ok());
    for index in unsuccessful.iter().flat_map(|array| array.indices.iter()) {
        // An element that has been forgotten has still failed.
        let element = client.job(format!("{}_{index}", job.id)).await;
        code = code.max(element.map_or(1, |element| exit_code(&element)));
    }
    Ok(code.into())
}

/// A job that was stopped, was killed by a signal or never ran exits with 1.
fn exit_code(JobDetail { job, tasks, .. }: &JobDetail) -> u8 {
    let script = tasks.iter().rfind(|task| task.index == 0).and_then(|task| task.exit.as_ref());
    match job.state {
        JobState::Succeeded => 0,
        JobState::Failed if script.is_some_and(|exit| exit.signal.is_none()) => {
            job.exit_code.and_then(|code| code.try_into().ok()).filter(|&code| code != 0).unwrap_or(1)
        }
        _ => 1,
    }
}
