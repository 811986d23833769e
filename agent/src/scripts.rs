//! Runs the administrator's prolog, epilog and health scripts. A failure drains the node.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use neap_spec::environment::SYSTEM_PATH;
use neap_spec::hardware::Fault;
use neap_spec::ids::NodeName;
use neap_spec::text::printable;
use neap_spec::units::format_duration;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use crate::config::Config;
use crate::shim::output_pipe;

const OUTPUT_KEPT: usize = 4096;
const MAX_REASON_LENGTH: usize = 200;
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(50);

/// A task's prolog and epilog. The shim runs them, so they do not depend on the agent being up.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TaskScripts {
    pub prolog: Option<PathBuf>,
    pub epilog: Option<PathBuf>,
    pub limit: Duration,
    pub node: String,
}

impl TaskScripts {
    pub fn new(config: &Config, node: &NodeName) -> Self {
        let (prolog, epilog) = (config.prolog.clone(), config.epilog.clone());
        Self { prolog, epilog, limit: config.script_limit, node: node.to_string() }
    }
}

/// Runs the health script now, and then at its interval, and sends each failure.
pub fn watch_health(config: &Config, node: &NodeName) -> UnboundedReceiver<Fault> {
    let (sender, failures) = unbounded_channel();
    if let Some(path) = config.health.clone() {
        let (limit, interval, variables) =
            (config.script_limit, config.health_every, [("NEAP_NODE", node.to_string())]);
        std::thread::spawn(move || {
            while run("the health script", &path, &variables, limit)
                .err()
                .is_none_or(|fault| sender.send(fault).is_ok())
            {
                std::thread::sleep(interval);
            }
        });
    }
    failures
}

/// Runs a script, blocking until it ends. A fault includes its last line of output.
pub fn run(what: &str, path: &Path, variables: &[(&str, String)], limit: Duration) -> Result<(), Fault> {
    let mut output = Vec::new();
    let problem = match run_to_end(path, variables, limit, &mut output) {
        Ok(Some(status)) if status.success() => return Ok(()),
        Ok(Some(status)) => status.code().map_or("was killed".to_owned(), |code| format!("exited with code {code}")),
        Ok(None) => format!("did not end within {} (script_limit)", format_duration(limit)),
        Err(error) => format!("could not be started: {}: {error}", path.display()),
    };
    let output = String::from_utf8_lossy(&output);
    let last_line = output.lines().map(str::trim).rfind(|line| !line.is_empty());
    let last_line =
        last_line.map(|line| format!(": {}", printable(line).chars().take(MAX_REASON_LENGTH).collect::<String>()));
    Err(Fault::now(format!("{what} {problem}{}", last_line.unwrap_or_default())))
}

/// Returns the script's status, or `None` if it timed out.
fn run_to_end(
    path: &Path,
    variables: &[(&str, String)],
    limit: Duration,
    output: &mut Vec<u8>,
) -> io::Result<Option<ExitStatus>> {
    let (mut reader, writer) = output_pipe()?;
    let mut command = Command::new(path);
    command.env_clear().env("PATH", SYSTEM_PATH).envs(variables.iter().cloned()).current_dir("/").process_group(0);
    let mut child = command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer).spawn()?;
    let began = Instant::now();
    while began.elapsed() < limit {
        let status = child.try_wait()?;
        let has_read = read_tail(&mut reader, output);
        if status.is_some() {
            return Ok(status);
        } else if !has_read {
            std::thread::sleep((began.elapsed() / 8).clamp(Duration::from_millis(1), MAX_POLL_INTERVAL));
        }
    }
    let _ = killpg(Pid::from_raw(child.id() as i32), Signal::SIGKILL);
    // A script that hangs in a driver may never exit, so it is reaped in the background.
    let _ = std::thread::Builder::new().spawn(move || child.wait());
    Ok(None)
}

/// Drains the pipe, keeping only the end of the output. Returns whether anything was read.
fn read_tail(reader: &mut File, output: &mut Vec<u8>) -> bool {
    let mut buffer = [0; 64 << 10];
    let length = reader.read(&mut buffer).unwrap_or(0);
    output.extend(&buffer[..length]);
    output.drain(..output.len().saturating_sub(OUTPUT_KEPT));
    length > 0
}
