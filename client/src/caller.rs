//! What a job inherits from the process that submits it.

use std::{env, path};

use anyhow::{Context, Result};
use neap_spec::environment::{CallerEnvironment, leads_to_mpi_launcher};
use neap_spec::request::JobRequest;
use neap_spec::text::OsText;
use nix::sys::stat::{Mode, umask};

pub(crate) const DIRECTORY_GONE: &str = "the working directory is gone; `cd` to one that exists";

/// This process's variables, directory and umask.
pub fn environment() -> CallerEnvironment {
    let variables = env::vars_os().filter(|(name, _)| !leads_to_mpi_launcher(&name.to_string_lossy()));
    let environment = variables.map(|(name, value)| (name.into(), value.into())).collect();
    let directory = env::current_dir().ok().map(|path| path.into_os_string().into());
    CallerEnvironment { environment, directory, umask: Some(own_umask()) }
}

/// Adds the caller's directory, environment and umask, where the request does not choose its own.
pub fn pass_on(caller: CallerEnvironment, mut request: JobRequest) -> Result<JobRequest> {
    [&mut request.output, &mut request.error, &mut request.input].into_iter().flatten().for_each(expand_home);
    let chdir = request.directory.take().map(absolute).transpose()?;
    request.chosen.directory = chdir.is_some();
    request.directory = Some(chdir.or(caller.directory).context(DIRECTORY_GONE)?);
    (request.environment, request.umask) = (Some(caller.environment), caller.umask);
    request.apply_env().map_err(anyhow::Error::msg)?;
    request.environment.iter_mut().for_each(|variables| request.chosen.point_at(request.directory.as_ref(), variables));
    Ok(request)
}

pub fn absolute(mut directory: OsText) -> Result<OsText> {
    expand_home(&mut directory);
    Ok(path::absolute(directory.as_os_str()).context(DIRECTORY_GONE)?.into_os_string().into())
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
