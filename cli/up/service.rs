//! One child process, restarted whenever it dies, as systemd would.

use std::ffi::OsString;
use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::process::{Child, Command};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use super::folder::Folder;
use crate::files::write_private;
use crate::print;

/// The least time between two starts, so that a child that cannot run does not spin.
const RESTART_INTERVAL: Duration = Duration::from_millis(500);

pub struct Service {
    spec: Arc<ServiceSpec>,
    pub first_pid: u32,
    /// The task that restarts the child, and the channel that tells it to stop the child within a timeout.
    supervisor: Option<(oneshot::Sender<Duration>, JoinHandle<()>)>,
}

struct ServiceSpec {
    name: String,
    folder: PathBuf,
    program: PathBuf,
    arguments: Vec<OsString>,
    lock: File,
    has_died: AtomicBool,
}

impl Service {
    pub fn start(folder: &Folder, name: &str, program: PathBuf, arguments: Vec<OsString>) -> Result<Self> {
        let (name, lock, folder) = (name.to_owned(), folder.children_lock()?, folder.path().to_owned());
        let spec = Arc::new(ServiceSpec { name, folder, program, arguments, lock, has_died: AtomicBool::new(false) });
        let child = spec.spawn()?;
        let (stop, stopped) = oneshot::channel();
        let first_pid = child.id().unwrap_or_default();
        let supervisor = tokio::spawn(spec.clone().supervise(child, stopped));
        Ok(Self { spec, first_pid, supervisor: Some((stop, supervisor)) })
    }

    pub fn check_alive(&self) -> Result<()> {
        if !self.spec.has_died.load(Ordering::Relaxed) {
            return Ok(());
        }
        let log = fs::read(self.spec.file("log")).unwrap_or_default();
        let log = String::from_utf8_lossy(&log);
        let lines: Vec<&str> = log.lines().collect();
        bail!("{} did not start. Its log ends:\n{}", self.spec.name, lines[lines.len().saturating_sub(5)..].join("\n"))
    }

    pub async fn stop(&mut self, timeout: Duration) {
        if let Some((stop, supervisor)) = self.supervisor.take() {
            let _ = stop.send(timeout);
            let _ = supervisor.await;
            let _ = fs::remove_file(self.spec.file("pid"));
        }
    }
}

impl ServiceSpec {
    fn file(&self, extension: &str) -> PathBuf {
        self.folder.join(format!("{}.{extension}", self.name))
    }

    fn spawn(&self) -> Result<Child> {
        let failed = || format!("cannot start {}", self.name);
        let log = File::options().create(true).append(true).open(self.file("log")).with_context(failed)?;
        let mut command = Command::new(&self.program);
        command
            .args(&self.arguments)
            .current_dir(&self.folder)
            .stdin(self.lock.try_clone()?)
            .stdout(log.try_clone()?)
            .stderr(log);
        // Ctrl-C must reach only `neap up`, which stops its children in order.
        command.process_group(0).kill_on_drop(true);
        // SAFETY: the closure makes one system call, and neither allocates nor takes a lock.
        #[allow(unsafe_code)]
        unsafe {
            // Stop the child even if `neap up` is killed with SIGKILL.
            command.pre_exec(|| Ok(nix::sys::prctl::set_pdeathsig(Signal::SIGTERM)?));
        }
        let child = command.spawn().with_context(failed)?;
        write_private(&self.file("pid"), &format!("{}\n", child.id().unwrap_or_default()))?;
        Ok(child)
    }

    async fn supervise(self: Arc<Self>, mut child: Child, mut stopped: oneshot::Receiver<Duration>) {
        loop {
            let restart_at = Instant::now() + RESTART_INTERVAL;
            let status = tokio::select! {
                status = child.wait() => status.map_or_else(|error| error.to_string(), |status| status.to_string()),
                timeout = &mut stopped => return terminate(child, timeout.unwrap_or_default()).await,
            };
            self.has_died.store(true, Ordering::Relaxed);
            tokio::select! {
                () = tokio::time::sleep_until(restart_at.into()) => {}
                _ = &mut stopped => return,
            }
            print::note(format!(
                "{} ended ({status}), and is restarted; see {}",
                self.name,
                self.file("log").display()
            ));
            match self.spawn() {
                Ok(next) => child = next,
                Err(error) => print::error(&error),
            }
        }
    }
}

async fn terminate(mut child: Child, timeout: Duration) {
    if let Some(pid) = child.id() {
        for signal in [Signal::SIGTERM, Signal::SIGCONT] {
            let _ = kill(Pid::from_raw(pid as i32), signal);
        }
    }
    if tokio::time::timeout(timeout, child.wait()).await.is_err() {
        let _ = child.kill().await;
    }
}
