//! Builds a job's request: flags override a job file, which overrides `#SBATCH` lines. The rest is inherited.

use std::borrow::Cow;
use std::fs::File;
use std::io::Read;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use neap_client::caller;
use neap_files::script;
use neap_files::text_file::SizeLimit;
use neap_import::job::file;
use neap_slurm::script::has_directives;
use neap_spec::environment::{CallerEnvironment, Setting};
use neap_spec::problem::Problem;
use neap_spec::program::{Program, RunOn};
use neap_spec::request::JobRequest;
use neap_spec::text::OsText;
use neap_spec::units::format_size;

use crate::args::parse_moment;
use crate::{files, print};

/// neap's flags that a user's program is unlikely to have, so one after the command is probably misplaced.
const OWN_FLAGS: [&str; 9] =
    ["--dry-run", "-g", "--gpus", "-N", "--array", "--after", "--preemptible", "--retries", "--pty"];
const SET_ON_THE_NODE: [&str; 5] =
    ["NODE_RANK", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "MASTER_ADDR", "MASTER_PORT"];
/// Twice the size of the largest program, to leave room for comments and line ends.
const JOB_FILE: SizeLimit =
    SizeLimit { kind: "a job file", bytes: 2 * Program::MAX_SIZE as u64, remedy: "move its data into another file" };
const SCRIPT_ENDINGS: [&str; 4] = ["sh", "bash", "sbatch", "slurm"];

pub fn training(flags: JobRequest, job_file: Option<&Path>, follows_dashes: bool) -> Result<JobRequest> {
    let mut request = with_command(flags, job_file)?;
    request.begin = request.begin.map(begin_for_api).transpose()?;
    let mut command = request.command.clone().unwrap_or_default();
    if request.run_on == Some(RunOn::None) || request.image.is_some() && command.is_empty() {
        return inherit(request);
    }
    let path = PathBuf::from(command.first().context("the job has no command; give one after `--`")?.as_os_str());
    let is_a_job_file = path.extension().is_some_and(|ending| ending == "toml");
    ensure!(!is_a_job_file, "{0} looks like a job file; submit it with `-f {0}`", path.display());
    warn_of_misplaced_words(&command, follows_dashes || job_file.is_some());
    if let Some(script) = read_script(&path, follows_dashes)? {
        let text = String::from_utf8_lossy(&script);
        ensure!(!text.trim().is_empty(), "{} is empty, so nothing was submitted; has it been saved?", path.display());
        let asked = neap_slurm::script::for_submit(&text, &request).map_err(|problems| refusal(&path, &problems))?;
        asked.remarks.iter().for_each(|remark| print::note(format!("{}: {remark}", path.display())));
        request = request.merge(asked.request);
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
        && has_directives(&String::from_utf8_lossy(&script))
    {
        print::note(format!("the #SBATCH lines of {file} are ignored; to honour them, leave out `{shell}`"));
    }
}

pub fn inference(flags: JobRequest, job_file: Option<&Path>) -> Result<JobRequest> {
    let request = with_command(flags, job_file)?;
    ensure!(request.name.is_some(), "the model has no name; give one after `serve`, or as `name` in the file");
    inherit(request)
}

pub fn merge_file(flags: JobRequest, path: Option<&Path>) -> Result<JobRequest> {
    let Some(path) = path else { return Ok(flags) };
    let file = file::parse(&files::read_text(path, &JOB_FILE)?, flags.kind);
    Ok(flags.merge(file.map_err(|problems| refusal(path, &problems))?))
}

fn with_command(flags: JobRequest, path: Option<&Path>) -> Result<JobRequest> {
    let request = merge_file(flags, path)?;
    let Some(path) = path else { return Ok(request) };
    let has_command = request.command.as_ref().is_some_and(|command| !command.is_empty());
    ensure!(
        has_command || request.image.is_some() || request.run_on == Some(RunOn::None),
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
    let is_wanted = has_directives(&text) || is_shell_script && !(follows_dashes && is_a_path);
    ensure!(
        !(is_wanted && is_cut),
        "{} is too large: a script may take {}; move its data into another file",
        path.display(),
        format_size(Program::MAX_SIZE as u64)
    );
    Ok(is_wanted.then_some(script))
}

fn inherit(request: JobRequest) -> Result<JobRequest> {
    warn_of_overridden(&request.env);
    caller::pass_on(caller_environment(), request)
}

/// What a job inherits from this process.
pub fn caller_environment() -> CallerEnvironment {
    let mut caller = caller::environment();
    neap_slurm::job::leave(&mut caller.environment);
    caller
}

pub fn warn_of_overridden(settings: &[Setting]) {
    for name in settings.iter().map(|(name, _)| name.lossy()).filter(|name| is_set_on_the_node(name)) {
        print::note(format!("neap sets {name} itself; to override it, start the command with `env`"));
    }
}

fn is_set_on_the_node(name: &str) -> bool {
    SET_ON_THE_NODE.contains(&name) || name.starts_with("PET_")
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_longer_name_is_the_users_own() {
        let names = ["MASTER_ADDR", "PET_NNODES", "MASTER_ADDRESS"];
        assert_eq!(names.map(super::is_set_on_the_node), [true, true, false]);
    }
}
