//! Makes a submission: from flags, over a job file, over a script's `#SBATCH` lines, over the caller's surroundings.

use std::borrow::Cow;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::{env, path};

use anyhow::{Context, Result, bail, ensure};
use neap_files::text_file::SizeLimit;
use neap_import::job::{Wishes, file, sbatch, script};
use neap_protocol::api::Submission;
use neap_spec::array::Array;
use neap_spec::environment::{Choices, Setting, Surroundings};
use neap_spec::job::JobKind;
use neap_spec::problem::Problem;
use neap_spec::program::Program;
use neap_spec::slurm;
use neap_spec::text::OsText;
use neap_spec::units::format_size;
use nix::sys::stat::{Mode, umask};

use crate::{files, print};

/// Those that a program seldom has too.
const OWN_FLAGS: [&str; 9] =
    ["--dry-run", "-g", "--gpus", "-N", "--array", "--after", "--preemptible", "--retries", "--pty"];
const SET_ON_THE_NODE: [&str; 6] =
    ["NODE_RANK", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "MASTER_ADDR", "MASTER_PORT", "PET_"];
const DIRECTORY_GONE: &str = "the working directory is gone; `cd` to one that exists";
/// What they describe must fit in [`Program::LARGEST`], which leaves room for comments and line ends.
const JOB_FILE: SizeLimit =
    SizeLimit { kind: "a job file", bytes: 2 * Program::LARGEST as u64, remedy: "move its data into another file" };
const SCRIPT_ENDINGS: [&str; 4] = ["sh", "bash", "sbatch", "slurm"];

pub fn training(flags: Wishes, job_file: Option<&Path>, follows_dashes: bool) -> Result<Submission> {
    let mut wishes = with_file(flags, job_file, JobKind::Training)?;
    let path = PathBuf::from(wishes.given.command[0].as_os_str());
    let is_a_job_file = path.extension().is_some_and(|ending| ending == "toml");
    ensure!(!is_a_job_file, "{0} looks like a job file; submit it with `-f {0}`", path.display());
    warn_of_misplaced_words(&wishes.given.command, follows_dashes || job_file.is_some());
    if let Some(script) = read_script(&path, follows_dashes)? {
        let text = String::from_utf8_lossy(&script);
        ensure!(!text.trim().is_empty(), "{} is empty, so nothing was submitted; has it been saved?", path.display());
        let directives = sbatch::parse(&text, &wishes).map_err(|problems| refusal(&path, &problems))?;
        directives.remarks.iter().for_each(|remark| print::note(format!("{}: {remark}", path.display())));
        wishes = wishes.over(directives.wishes);
        wishes.given.command[0] = path::absolute(&path)?.into_os_string().into();
        if let Some(Ok(array)) =
            wishes.given.array.as_deref().filter(|_| text.contains("SLURM_")).map(str::parse::<Array>)
        {
            let variables = slurm::array_variables(&array.indices);
            wishes.env.extend(variables.map(|(name, value)| (name.into(), Some(value.as_str().into()))));
        }
        wishes.given.script = Some(OsText(script));
    }
    here(wishes)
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

pub fn inference(flags: Wishes, job_file: Option<&Path>) -> Result<Submission> {
    let wishes = with_file(flags, job_file, JobKind::Inference)?;
    ensure!(wishes.given.name.is_some(), "the model has no name; give one after `serve`, or as `name` in the file");
    here(wishes)
}

fn with_file(flags: Wishes, path: Option<&Path>, kind: JobKind) -> Result<Wishes> {
    let Some(path) = path else { return Ok(flags) };
    let wishes = flags
        .over(file::parse(&files::read_text(path, &JOB_FILE)?, kind).map_err(|problems| refusal(path, &problems))?);
    ensure!(!wishes.given.command.is_empty(), "{} has no `command`; add one, or give one after `--`", path.display());
    Ok(wishes)
}

fn refusal(path: &Path, problems: &[Problem]) -> anyhow::Error {
    print::refusal(path, problems, "nothing was submitted")
}

/// A shell script, or any script with `#SBATCH` lines. Other programs find their modules beside them, so a copy of one
/// would not run. `-- ./run.sh` is the way to run a script where it is.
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
        format_size(Program::LARGEST as u64)
    );
    Ok(is_wanted.then_some(script))
}

/// With the caller's folder, environment and umask, unless it wishes otherwise.
fn here(mut wishes: Wishes) -> Result<Submission> {
    let Submission { directory, output, error, .. } = &mut wishes.given;
    [output, error].into_iter().flatten().for_each(expand_home);
    let (caller, chdir) = (surroundings(), directory.take().map(absolute).transpose()?);
    let mut chosen =
        Choices { clean: wishes.clean_env == Some(true), directory: chdir.is_some(), ..Choices::default() };
    let directory = Some(chdir.or(caller.directory).context(DIRECTORY_GONE)?);
    warn_of_overridden(&wishes.env);
    let mut variables = chosen.environment(&caller.environment, &[], &wishes.env).map_err(anyhow::Error::msg)?;
    chosen.point_at(directory.as_ref(), &mut variables);
    Ok(Submission { directory, environment: Some(variables), umask: caller.umask, chosen, ..wishes.into_submission() })
}

/// What a job inherits from this process.
pub fn surroundings() -> Surroundings {
    let mut environment: Vec<(OsText, OsText)> =
        env::vars_os().map(|(name, value)| (name.into(), value.into())).collect();
    // They are about the job that this command runs in.
    if env::var_os("NEAP_JOB_ID").is_some() {
        let inherited = slurm::all_names();
        environment.retain(|(name, _)| inherited.iter().all(|each| each.as_bytes() != name.0));
    }
    let directory = env::current_dir().ok().map(|path| path.into_os_string().into());
    Surroundings { environment, directory, umask: Some(own_umask()) }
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

/// No shell has read a job file, or `--output=~/log`.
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
