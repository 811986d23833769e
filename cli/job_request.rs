//! Builds a job's request: flags override a job file, which overrides `#SBATCH` lines. The rest is inherited.

use std::borrow::Cow;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::{env, path};

use anyhow::{Context, Result, anyhow, bail, ensure};
use neap_files::text_file::SizeLimit;
use neap_import::job::{file, sbatch, script};
use neap_spec::array::Array;
use neap_spec::environment::{CallerEnvironment, Setting};
use neap_spec::problem::Problem;
use neap_spec::program::{Program, RunOn};
use neap_spec::request::JobRequest;
use neap_spec::slurm;
use neap_spec::text::OsText;
use neap_spec::units::format_size;
use nix::sys::stat::{Mode, umask};

use crate::args::parse_moment;
use crate::{files, print};

/// neap's flags that a user's program is unlikely to have, so one after the command is probably misplaced.
const OWN_FLAGS: [&str; 9] =
    ["--dry-run", "-g", "--gpus", "-N", "--array", "--after", "--preemptible", "--retries", "--pty"];
const SET_ON_THE_NODE: [&str; 6] =
    ["NODE_RANK", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "MASTER_ADDR", "MASTER_PORT", "PET_"];
const DIRECTORY_GONE: &str = "the working directory is gone; `cd` to one that exists";
/// Twice the size of the largest program, to leave room for comments and line ends.
const JOB_FILE: SizeLimit =
    SizeLimit { kind: "a job file", bytes: 2 * Program::MAX_SIZE as u64, remedy: "move its data into another file" };
const SCRIPT_ENDINGS: [&str; 4] = ["sh", "bash", "sbatch", "slurm"];

pub fn training(flags: JobRequest, job_file: Option<&Path>, follows_dashes: bool) -> Result<JobRequest> {
    let mut request = merge_file(flags, job_file)?;
    request.begin = request.begin.map(begin_for_api).transpose()?;
    let mut command = request.command.clone().unwrap_or_default();
    if request.run_on == Some(RunOn::None) {
        return inherit(request);
    }
    let path = PathBuf::from(command.first().context("the job has no command; give one after `--`")?.as_os_str());
    let is_a_job_file = path.extension().is_some_and(|ending| ending == "toml");
    ensure!(!is_a_job_file, "{0} looks like a job file; submit it with `-f {0}`", path.display());
    warn_of_misplaced_words(&command, follows_dashes || job_file.is_some());
    if let Some(script) = read_script(&path, follows_dashes)? {
        let text = String::from_utf8_lossy(&script);
        ensure!(!text.trim().is_empty(), "{} is empty, so nothing was submitted; has it been saved?", path.display());
        let directives = sbatch::parse(&text, &request).map_err(|problems| refusal(&path, &problems))?;
        directives.remarks.iter().for_each(|remark| print::note(format!("{}: {remark}", path.display())));
        request = request.merge(directives.request);
        if let Some(Ok(array)) = request.array.as_deref().filter(|_| text.contains("SLURM_")).map(str::parse::<Array>) {
            let variables = slurm::array_variables(&array.indices);
            request.env.extend(variables.map(|(name, value)| (name.into(), Some(value.as_str().into()))));
        }
        command[0] = path::absolute(&path)?.into_os_string().into();
        (request.command, request.script) = (Some(command), Some(OsText(script)));
    }
    inherit(request)
}

/// Turns a local time into UTC. A wait is left to the coordinator's clock.
pub fn begin_for_api(text: String) -> Result<String> {
    let moment = parse_moment(&text).map_err(|advice| anyhow!("--begin cannot be {text:?}; {advice}"))?;
    Ok(if text.starts_with('+') { text } else { moment.to_string() })
}

fn warn_of_misplaced_words(command: &[OsText], is_set_apart: bool) {
    let words: Vec<_> = command.iter().map(OsText::lossy).collect();
    let is_ours = |word: &&Cow<str>| OWN_FLAGS.contains(&word.split('=').next().unwrap_or_default());
    if let Some(flag) = words[1..].iter().find(is_ours).filter(|_| !is_set_apart) {
        print::note(format!("{flag} goes to {}, not to neap; neap's own flags come before the command", words[0]));
    }
    if let [shell, file, ..] = &words[..]
        && ["sh", "bash"].contains(&&**shell)
        && let Ok(Some(script)) = read_script(Path::new(&**file), true)
        && sbatch::has_directives(&String::from_utf8_lossy(&script))
    {
        print::note(format!("the #SBATCH lines of {file} are ignored; to honour them, leave out `{shell}`"));
    }
}

pub fn inference(flags: JobRequest, job_file: Option<&Path>) -> Result<JobRequest> {
    let request = merge_file(flags, job_file)?;
    ensure!(request.name.is_some(), "the model has no name; give one after `serve`, or as `name` in the file");
    inherit(request)
}

fn merge_file(flags: JobRequest, path: Option<&Path>) -> Result<JobRequest> {
    let Some(path) = path else { return Ok(flags) };
    let file = file::parse(&files::read_text(path, &JOB_FILE)?, flags.kind);
    let request = flags.merge(file.map_err(|problems| refusal(path, &problems))?);
    let has_command = request.command.as_ref().is_some_and(|command| !command.is_empty());
    ensure!(
        has_command || request.run_on == Some(RunOn::None),
        "{} has no `command`; add one, or give one after `--`",
        path.display()
    );
    Ok(request)
}

fn refusal(path: &Path, problems: &[Problem]) -> anyhow::Error {
    print::refusal(path, problems, "nothing was submitted")
}

/// Reads the command's file if it is to be copied into the job: a shell script, or any script with `#SBATCH` lines.
///
/// Other programs find their modules beside them, so a copy would not run. `-- ./run.sh` runs a script in place.
fn read_script(path: &Path, follows_dashes: bool) -> Result<Option<Vec<u8>>> {
    let has_ending =
        path.extension().is_some_and(|own| SCRIPT_ENDINGS.iter().any(|each| own.eq_ignore_ascii_case(each)));
    let is_a_path = path.as_os_str().as_encoded_bytes().contains(&b'/');
    let mut bytes = Vec::new();
    // Not a pipe or a device. Of a large program, only enough to tell that it is no script, or too long for one.
    let read = path.metadata().and_then(|found| match found.is_file() {
        true => File::open(path)?.take(JOB_FILE.bytes + 1).read_to_end(&mut bytes),
        false => Err(std::io::Error::other("it is not a file")),
    });
    match read {
        Err(error) if has_ending && !follows_dashes => {
            bail!("cannot read the script {}: {error}; if only the nodes have it, put `--` before it", path.display())
        }
        Err(_) => return Ok(None),
        Ok(_) => {}
    }
    let is_cut = bytes.len() as u64 > JOB_FILE.bytes;
    bytes.truncate(JOB_FILE.bytes as usize);
    let script = match script::normalise(&bytes) {
        Ok(script) if has_ending || !script.contains(&0) => script,
        Err(problem) if has_ending => bail!("{}: {problem}", path.display()),
        _ => return Ok(None),
    };
    let text = String::from_utf8_lossy(&script);
    // A bare `make` means the program, whatever file has that name here.
    let is_shell_script = has_ending || is_a_path && script::names_a_shell(&text);
    let is_wanted = sbatch::has_directives(&text) || is_shell_script && !(follows_dashes && is_a_path);
    ensure!(
        !(is_wanted && is_cut),
        "{} is too large: a script may take {}; move its data into another file",
        path.display(),
        format_size(Program::MAX_SIZE as u64)
    );
    Ok(is_wanted.then_some(script))
}

/// Adds the caller's directory, environment and umask, where the request does not choose its own.
fn inherit(mut request: JobRequest) -> Result<JobRequest> {
    [&mut request.output, &mut request.error].into_iter().flatten().for_each(expand_home);
    let (caller, chdir) = (caller_environment(), request.directory.take().map(absolute).transpose()?);
    request.chosen.directory = chdir.is_some();
    request.directory = Some(chdir.or(caller.directory).context(DIRECTORY_GONE)?);
    (request.environment, request.umask) = (Some(caller.environment), caller.umask);
    warn_of_overridden(&request.env);
    request.apply_env().map_err(anyhow::Error::msg)?;
    request.environment.iter_mut().for_each(|variables| request.chosen.point_at(request.directory.as_ref(), variables));
    Ok(request)
}

/// What a job inherits from this process.
pub fn caller_environment() -> CallerEnvironment {
    let mut environment: Vec<(OsText, OsText)> =
        env::vars_os().map(|(name, value)| (name.into(), value.into())).collect();
    // Inside a job, the SLURM_ variables describe that job and not the new one.
    if env::var_os("NEAP_JOB_ID").is_some() {
        let inherited = slurm::all_names();
        environment.retain(|(name, _)| inherited.iter().all(|each| each.as_bytes() != name.0));
    }
    let directory = env::current_dir().ok().map(|path| path.into_os_string().into());
    CallerEnvironment { environment, directory, umask: Some(own_umask()) }
}

pub fn absolute(mut directory: OsText) -> Result<OsText> {
    expand_home(&mut directory);
    Ok(path::absolute(directory.as_os_str()).context(DIRECTORY_GONE)?.into_os_string().into())
}

pub fn warn_of_overridden(settings: &[Setting]) {
    for (name, _) in settings {
        if SET_ON_THE_NODE.iter().any(|start| name.0.starts_with(start.as_bytes())) {
            print::note(format!("neap sets {} itself; to override it, start the command with `env`", name.lossy()));
        }
    }
}

/// Expands `~`, which no shell has done in a job file or in `--output=~/log`.
fn expand_home(path: &mut OsText) {
    if let Some(home) = env::home_dir().filter(|_| path.0 == b"~" || path.0.starts_with(b"~/")) {
        path.0.splice(..1, OsText::from(home.into_os_string()).0);
    }
}

fn own_umask() -> u32 {
    // The only call that reads it also sets it.
    let mask = umask(Mode::empty());
    umask(mask);
    mask.bits()
}
