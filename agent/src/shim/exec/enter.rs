//! The stage between the shim and the job's command: it drops privileges, and only then applies the job's settings.
//!
//! It is a separate process, with none of the job's environment. So nothing that the user chose reaches a privileged process, and
//! a hung working directory delays none of the shim's timers.

use std::convert::Infallible;
use std::ffi::OsString;
use std::fs;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::fchown;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use anyhow::Result;
use neap_protocol::codec;
use neap_protocol::step::stream::ResourceLimit;
use neap_spec::exit::{Exit, ExitCause};
use neap_spec::program::Program;
use neap_spec::text::OsText;
use nix::errno::Errno;
use nix::sys::stat::{Mode, umask};
use serde::{Deserialize, Serialize};

use super::streams::{self, Input};
use super::{fork, job_script};
use crate::image::namespaces::{self, ImageUse};
use crate::isolation::{Account, Cpus, TaskCgroup, join_namespaces};

/// When the node runs out of memory, the kernel should first kill tasks that reserved none.
const UNRESERVED_OOM_SCORE: &str = "500";

#[derive(Clone, Serialize, Deserialize)]
pub struct ExecSpec {
    pub program: Program,
    /// The account to switch to. `None` keeps the shim's.
    pub account: Option<Account>,
    pub cpus: Vec<usize>,
    pub has_reserved_memory: bool,
    pub input: Input,
    /// The task's namespaces, to join.
    pub namespaces: Vec<PathBuf>,
    /// The soft limits to raise.
    pub limits: Vec<(ResourceLimit, u64)>,
    /// The name of a variable to set to the command's process id.
    pub pid_variable: Option<OsText>,
    pub image: Option<ImageUse>,
    /// The cgroup to start in. `None` is the shim's.
    #[serde(skip)]
    pub cgroup: Option<Arc<TaskCgroup>>,
}

impl ExecSpec {
    /// Runs the program with this process's account, CPUs and namespaces.
    pub fn of(program: Program) -> Self {
        let (account, cpus, has_reserved_memory, namespaces, limits, pid_variable, image) = Default::default();
        Self {
            program,
            account,
            cpus,
            has_reserved_memory,
            input: Input::None,
            namespaces,
            limits,
            pid_variable,
            image,
            cgroup: None,
        }
    }
}

/// Executes the command. Standard input is a socket to the shim: the [`ExecSpec`] is read from it unless it is `known`,
/// and an [`Exit`] is written to it if the command cannot start.
pub fn run(known: Option<&ExecSpec>) -> Result<()> {
    // The agent's libraries, or its parent, may have left descriptors open across `exec`.
    fork::close_inherited()?;
    let mut shim = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let Err(exit) = match known {
        Some(spec) => enter(spec),
        None => {
            let mut bytes = Vec::new();
            shim.read_to_end(&mut bytes)?;
            enter(&codec::decode(&bytes)?)
        }
    };
    Ok(shim.write_all(&codec::encode(&exit))?)
}

fn enter(spec: &ExecSpec) -> Result<Infallible, Exit> {
    let ExecSpec { program, account, .. } = spec;
    let input = spec
        .input
        .open(account.as_ref().map(|account| account.uid))
        .map_err(|error| failure(spec, &error, 126, format!("cannot open its input: {error}")))?;
    let image = spec.image.as_ref().map_or(Ok(Vec::new()), |image| image.open(account.as_ref()));
    let image = image.map_err(|error| Exit::without_code(ExitCause::LaunchFailed, namespaces::explain(&error)))?;
    if let Some(account) = account {
        let failed = |error| format!("cannot become the user {}: {error}", account.name);
        drop_privileges(spec, account).map_err(|error| Exit::without_code(ExitCause::NodeFault, failed(error)))?;
    }
    let enter_image =
        || namespaces::join(&image).map_err(|error| failure(spec, &error, 126, namespaces::explain(&error)));
    if let Some(ImageUse::Enter { directory: None, .. }) = spec.image {
        enter_image()?;
    }
    if let Some(directory) = &program.directory {
        std::env::set_current_dir(Path::new(directory.as_os_str())).map_err(|error| {
            let advice = match (error.kind(), account) {
                (io::ErrorKind::PermissionDenied, Some(account)) => format!("that {} may enter", account.name),
                _ => "that this node has".to_owned(),
            };
            let problem = format!("cannot enter the working directory {}: {error}", directory.lossy());
            failure(spec, &error, 126, format!("{problem}; submit from a folder {advice}"))
        })?;
    } else if let Some(home) = program.variable("HOME") {
        // If the home is missing, the command runs in `/`.
        let _ = std::env::set_current_dir(home.as_os_str());
    }
    neap_service::soft_limits::raise(&spec.limits);
    if let Some(mask) = program.umask {
        umask(Mode::from_bits_truncate(mask & 0o777));
    }
    let variables = program.variables().map(|(name, value)| (name.as_os_str(), value.as_os_str()));
    let [output, errors] = streams::open_outputs(program).map_err(|(file, error)| {
        let advice = "give --output a place that you may write to, on every node";
        failure(spec, &error, 126, format!("cannot write to {}: {error}; {advice}", file.lossy()))
    })?;
    let input = match &program.options.input {
        Some(file) => fs::File::open(file.as_os_str()).map(Into::into).map_err(|error| {
            failure(spec, &error, 126, format!("cannot read {}: {error}; check --input", file.lossy()))
        })?,
        None => input,
    };
    if let Some(ImageUse::Enter { directory: Some(directory), .. }) = &spec.image {
        enter_image()?;
        std::env::set_current_dir(directory.as_os_str()).map_err(|error| {
            let problem = format!("cannot enter {} in the image: {error}; check --image-workdir", directory.lossy());
            failure(spec, &error, 126, problem)
        })?;
    }
    let mut words: Vec<OsString> = program.command.iter().map(|word| word.as_os_str().to_owned()).collect();
    if let Some(script) = &program.script {
        let failed = |error| failure(spec, &error, 126, format!("cannot copy the script: {error}"));
        words.splice(..words.len().min(1), job_script::command_for(&script.0).map_err(failed)?);
    }
    let Some((name, arguments)) = words.split_first() else {
        return Err(Exit::without_code(ExitCause::LaunchFailed, "the command is empty"));
    };
    let pid = spec.pid_variable.iter().map(|name| (name.as_os_str(), std::process::id().to_string()));
    let mut command = Command::new(name);
    let error =
        command.args(arguments).env_clear().envs(variables).envs(pid).stdin(input).stdout(output).stderr(errors).exec();
    // The codes that a shell would give.
    let code = if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 };
    let advice = match code {
        127 if spec.image.is_some() && (program.script.is_some() || Path::new(name).is_file()) => {
            "; check that the image has the program which its #! line names"
        }
        127 if program.script.is_some() => "; check the script's #! line",
        127 if Path::new(name).is_file() => "; the file exists, so check its #! line, and for Windows line ends",
        127 if spec.image.is_some() => "; check that the image has it",
        _ => "",
    };
    Err(failure(spec, &error, code, format!("cannot start {}: {error}{advice}", name.display())))
}

fn drop_privileges(spec: &ExecSpec, account: &Account) -> io::Result<()> {
    join_namespaces(&spec.namespaces)?;
    if !spec.cpus.is_empty() {
        Cpus(spec.cpus.clone()).pin_this_process()?;
    }
    // The job must not inherit the shim's protection from the OOM killer. If this is refused, the shim had none.
    let _ = fs::write("/proc/self/oom_score_adj", if spec.has_reserved_memory { "0" } else { UNRESERVED_OOM_SCORE });
    // Otherwise the job could not open `/dev/stdout`.
    fchown(io::stdout(), Some(account.uid), None)?;
    fchown(io::stderr(), Some(account.uid), None)?;
    Ok(account.assume()?)
}

fn failure(spec: &ExecSpec, error: &io::Error, code: i32, message: String) -> Exit {
    // The node is short of something, or one of its filesystems is broken.
    let faults = [Errno::EAGAIN, Errno::ENOMEM, Errno::EMFILE, Errno::ENFILE, Errno::EIO, Errno::ESTALE];
    let is_node_error = error.raw_os_error().is_some_and(|number| faults.contains(&Errno::from_raw(number)));
    // A user can cause these errors with a FUSE mount or an image, and must not be able to drain a node that way.
    let cause = if is_node_error && spec.account.is_none() && spec.image.is_none() {
        ExitCause::NodeFault
    } else {
        ExitCause::LaunchFailed
    };
    // A report carries this, and must stay far smaller than a NATS message.
    Exit { message: Some(message.chars().take(1000).collect()), ..Exit::with_code(cause, code) }
}
