//! Finding a nats-server that is new enough.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};
use neap_common::bus::check_server_version;

const NAME: &str = "nats-server";
const REMEDY: &str = "`make build` in neap's source fetches one, or set NEAP_NATS_SERVER to a current release";

pub fn find() -> Result<PathBuf> {
    if let Some(chosen) = env::var_os("NEAP_NATS_SERVER").filter(|path| !path.is_empty()) {
        return match check(Path::new(&chosen)) {
            Ok(path) => Ok(path),
            Err(problem) => bail!("NEAP_NATS_SERVER names {problem:#}; {REMEDY}"),
        };
    }
    let beside = env::current_exe().ok().map(|binary| binary.with_file_name(NAME));
    let search_path = env::var_os("PATH").unwrap_or_default();
    let on_path = env::split_paths(&search_path).chain(["/usr/sbin".into()]).map(|folder| folder.join(NAME));
    let mut first_problem = None;
    for path in beside.into_iter().chain(on_path).filter(|path| path.is_file()) {
        match check(&path) {
            Ok(path) => return Ok(path),
            Err(problem) => first_problem = first_problem.or(Some(problem)),
        }
    }
    match first_problem {
        Some(problem) => bail!("found {problem:#}; {REMEDY}"),
        None => bail!("there is no {NAME} beside neap, on PATH or in /usr/sbin; {REMEDY}"),
    }
}

/// Returns the path made absolute, since the server runs in the cluster's folder.
fn check(path: &Path) -> Result<PathBuf> {
    let checked = || {
        let path = std::path::absolute(path)?;
        let output = Command::new(&path).arg("--version").output().context("it cannot be run")?;
        let text = String::from_utf8_lossy(&output.stdout);
        let version = text.trim().strip_prefix("nats-server: v").context("it does not say that it is a nats-server")?;
        check_server_version(version).map(|()| path)
    };
    checked().with_context(|| path.display().to_string())
}
