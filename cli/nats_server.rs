//! Finding a nats-server that is new enough, and fetching one.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use neap_service::bus::check_server_version;
use nix::unistd::geteuid;

const NAME: &str = "nats-server";
const SHARED_FOLDER: &str = "/usr/local/bin";
const FETCH_SCRIPT: &str = include_str!("../scripts/get-nats-server");
/// A cluster of three older servers can fail to elect a leader.
const OLDEST_TO_FETCH: &str = "2.12.0";
const DEBIAN_SUITE: &str = "sid";

pub fn find() -> Result<PathBuf> {
    let remedy = format!("run `{}neap get-nats-server`", env::var_os("SUDO_USER").map_or("", |_| "sudo "));
    if let Some(chosen) = chosen() {
        return match check(&chosen) {
            Ok(path) => Ok(path),
            Err(problem) => bail!("NEAP_NATS_SERVER names {problem:#}; unset it, and {remedy}"),
        };
    }
    let beside = env::current_exe().ok().map(|binary| binary.with_file_name(NAME));
    let search_path = env::var_os("PATH").unwrap_or_default();
    // The fetched server comes before PATH, which may have the older one that it replaces.
    let folders = own_folder()
        .into_iter()
        .chain(env::split_paths(&search_path))
        .chain([SHARED_FOLDER.into(), "/usr/sbin".into()]);
    let mut first_problem = None;
    for path in beside.into_iter().chain(folders.map(|folder| folder.join(NAME))).filter(|path| path.is_file()) {
        match check(&path) {
            Ok(path) => return Ok(path),
            Err(problem) => first_problem = first_problem.or(Some(problem)),
        }
    }
    match first_problem {
        Some(problem) => bail!("found {problem:#}; {remedy}"),
        None => bail!("there is no {NAME} beside neap, on PATH or in /usr/sbin; {remedy}"),
    }
}

/// Installs a current nats-server where [`find`] looks, unless one is already there.
pub fn fetch() -> Result<PathBuf> {
    if let Some(Err(problem)) = chosen().as_deref().map(check) {
        bail!("NEAP_NATS_SERVER names {problem:#}; correct it, or unset it to download one");
    }
    let path = own_folder().context("there is no home folder; set HOME")?.join(NAME);
    let mut script = Command::new("/bin/sh");
    script.args(["-c", FETCH_SCRIPT, "get-nats-server"]).arg(&path).args([OLDEST_TO_FETCH, DEBIAN_SUITE]);
    let status = script.stdin(Stdio::null()).status().context("cannot run /bin/sh")?;
    ensure!(status.success(), "there is still no current {NAME} at {}; copy one there", path.display());
    Ok(path)
}

fn chosen() -> Option<PathBuf> {
    env::var_os("NEAP_NATS_SERVER").filter(|path| !path.is_empty()).map(PathBuf::from)
}

/// The folder to fetch into. Root uses a shared one, since the services' accounts cannot enter root's home.
fn own_folder() -> Option<PathBuf> {
    if geteuid().is_root() {
        return Some(SHARED_FOLDER.into());
    }
    neap_client::config::user_folder("XDG_DATA_HOME", ".local/share")
}

/// Checks the server's version. Returns the absolute path, since the server runs in the cluster's folder.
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
