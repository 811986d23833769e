//! A step's processes on one node: starting, signalling and reaping them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use futures_util::future::join_all;
use neap_protocol::step::stream::{Event, Input, Launch, Order, Process, ProcessExit, ResourceLimit};
use neap_service::soft_limits;
use neap_spec::exit::Exit;
use neap_spec::program::Program;
use neap_spec::request::TaskOptions;
use neap_spec::text::OsText;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rustix::io::Errno;
use rustix::process::{WaitOptions, WaitStatus, wait};
use tokio::net::unix::pipe;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{Instant, sleep_until, timeout};

use super::image::StepImage;
use super::mpi::{PREFER_PMI, Relay};
use super::{keep_gpus, streams};
use crate::processes;
use crate::shim::exec::enter::ExecSpec;
use crate::shim::exec::streams::Input as InputSource;
use crate::shim::exec::{self, PendingExec, Spawned, StdioMode};

/// The grace for what the processes leave behind, such as a `tee`.
const LEFTOVER_GRACE: Duration = Duration::from_secs(2);
/// SIGKILL is repeated, since a process may fork between being found and being killed.
const KILL_INTERVAL: Duration = Duration::from_millis(100);
/// How long an exit waits for the process's last output, so that the two are shown in order.
const LAST_OUTPUT_WAIT: Duration = Duration::from_millis(100);
/// The code that a shell gives for a command that it cannot start.
const CANNOT_START: i32 = 126;

pub struct Processes {
    /// The processes that the client asked for, by process id, until they are reaped.
    running: BTreeMap<u32, oneshot::Sender<WaitStatus>>,
    terminals: Vec<File>,
    input: Option<mpsc::UnboundedSender<Vec<u8>>>,
    mpi: Option<Relay>,
    grace: Duration,
    /// Set once SIGTERM has been sent.
    kill_at: Option<Instant>,
    /// It closes when this is dropped, which is when every process is gone.
    _all_gone: watch::Sender<()>,
}

impl Processes {
    /// If the step's `image` has failed, each process is reported as unable to start.
    pub fn start(
        launch: Launch,
        image: &Result<Option<StepImage>, String>,
        grace: Duration,
        events: mpsc::Sender<Event>,
    ) -> io::Result<Self> {
        // Each process takes several descriptors here.
        soft_limits::raise(&[(ResourceLimit::OpenFiles, 8 * launch.processes.len() as u64 + 64)]);
        let mpi = launch.relays_mpi.then(|| Relay::start(events.clone())).transpose()?;
        let (all_gone, watcher) = watch::channel(());
        let (mut running, mut terminals, mut inputs) = (BTreeMap::new(), Vec::new(), Vec::new());
        if launch.truncates {
            let files = launch.processes.iter().flat_map(|process| [&process.output, &process.error]).flatten();
            // A file that cannot be written is reported when its process opens it.
            for file in BTreeSet::from_iter(files.map(|file| path_of(&launch, file))) {
                let _ = file.is_file().then(|| File::create(&file));
            }
        }
        for process in &launch.processes {
            let (rank, events) = (process.rank, events.clone());
            let start = |image: &Option<StepImage>| {
                spawn(&launch, process, image.as_ref(), mpi.as_ref())
                    .map_err(|error| format!("cannot start the command: {error}"))
            };
            let Spawned { pid, mut pipes, input, pending_exec } =
                match image.as_ref().map_err(String::clone).and_then(start) {
                    Ok(spawned) => spawned,
                    Err(problem) => {
                        let exit = ProcessExit { rank, code: CANNOT_START, signal: None, problem: Some(problem) };
                        tokio::spawn(async move { drop(events.send(Event::Exited(exit)).await) });
                        continue;
                    }
                };
            if process.output.is_some() {
                // They carry only a note that names the file.
                pipes.clear();
            }
            terminals.extend(process.terminal.and(input.as_ref()).and_then(|terminal| terminal.try_clone().ok()));
            inputs.extend(input.map(|input| (input, process.terminal.is_some())));
            let copies =
                pipes.into_iter().map(|pipe| streams::copy_output(rank, pipe, events.clone(), watcher.clone()));
            let (copying, (reaped, status)) = (join_all(copies), oneshot::channel());
            running.insert(pid, reaped);
            tokio::spawn(report_exit(rank, pending_exec, status, copying, events));
        }
        let (input, pieces) = mpsc::unbounded_channel();
        tokio::spawn(streams::share_input(inputs, pieces, events, watcher));
        Ok(Self { running, terminals, input: Some(input), mpi, grace, kill_at: None, _all_gone: all_gone })
    }

    pub fn obey(&mut self, order: Order) {
        match order {
            Order::Start(_) | Order::PinImage(_) => {}
            Order::Input(bytes) => self.input.iter().for_each(|input| drop(input.send(bytes.0.clone()))),
            Order::EndOfInput => self.input = None,
            Order::Resize(window) => self.terminals.iter().for_each(|terminal| drop(exec::resize(terminal, window))),
            Order::Mpi { connection, bytes } => _ = self.mpi.as_ref().map(|mpi| mpi.reply(connection, bytes.0)),
            Order::Stop => self.stop(self.grace),
            Order::Signal(name) => match name.parse() {
                Ok(Signal::SIGKILL) => self.kill_at = Some(Instant::now()),
                Ok(signal @ (Signal::SIGSTOP | Signal::SIGCONT | Signal::SIGINT)) => signal_all(signal),
                Ok(signal) => self.signal_commands(signal),
                Err(_) => {}
            },
        }
    }

    fn signal_commands(&self, signal: Signal) {
        self.running.keys().for_each(|&pid| _ = kill(Pid::from_raw(pid as i32), signal));
    }

    /// Sends SIGTERM, only once: a second one could interrupt the saving of a checkpoint.
    fn stop(&mut self, grace: Duration) {
        if self.kill_at.is_none() {
            self.kill_at = Some(Instant::now() + grace);
            signal_all(Signal::SIGTERM);
            if !self.terminals.is_empty() {
                // An interactive shell ignores SIGTERM.
                self.signal_commands(Signal::SIGHUP);
            }
            signal_all(Signal::SIGCONT);
        }
    }

    pub async fn kill_when_due(&mut self) {
        let Some(deadline) = self.kill_at else { return std::future::pending().await };
        sleep_until(deadline).await;
        signal_all(Signal::SIGKILL);
        self.kill_at = Some(Instant::now() + KILL_INTERVAL);
    }

    /// Reaps exited children, and returns whether all are gone.
    pub fn reap(&mut self) -> bool {
        loop {
            match wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) => {
                    let reaped = self.running.remove(&(pid.as_raw_nonzero().get() as u32));
                    reaped.into_iter().for_each(|reaped| _ = reaped.send(status));
                }
                Err(Errno::INTR) => {}
                Ok(None) => break,
                Err(_) => return true,
            }
        }
        if self.running.is_empty() {
            self.stop(self.grace.min(LEFTOVER_GRACE));
        }
        false
    }
}

fn signal_all(signal: Signal) {
    processes::signal(&processes::own_descendants(), signal);
}

fn path_of(launch: &Launch, file: &OsText) -> PathBuf {
    Path::new(launch.directory.as_ref().map(OsText::as_os_str).unwrap_or_default()).join(file.as_os_str())
}

fn spawn(launch: &Launch, process: &Process, image: Option<&StepImage>, mpi: Option<&Relay>) -> io::Result<Spawned> {
    let mut own = super::own_variables();
    process.gpus.iter().for_each(|positions| keep_gpus(&mut own, positions));
    own.extend(mpi.into_iter().flat_map(|mpi| mpi.variables(process.rank)));
    let defaults = Vec::from_iter(mpi.map(|_| (PREFER_PMI.0.into(), PREFER_PMI.1.into())));
    let program = Program {
        command: process.command.clone(),
        directory: launch.directory.clone(),
        // Of two variables with one name, the later one counts.
        environment: Some([&defaults[..], &launch.environment, &own, &process.variables].concat().into()),
        umask: launch.umask,
        options: TaskOptions { output: process.output.clone(), error: process.error.clone(), ..TaskOptions::default() }
            .into(),
        ..Program::default()
    };
    let piped = |has_input| match (process.is_unbuffered, has_input) {
        (true, _) => StdioMode::Unbuffered { has_input },
        (false, true) => StdioMode::Pipes,
        (false, false) => StdioMode::NoInput,
    };
    let (stdio_mode, input) = match (process.terminal, &process.input) {
        (Some(window), _) => (StdioMode::Terminal(window), InputSource::None),
        (None, Input::Client) => (piped(true), InputSource::None),
        (None, Input::None) => (piped(false), InputSource::None),
        (None, Input::File(file)) => (piped(false), InputSource::File(path_of(launch, file))),
    };
    // The account, the CPUs and the namespaces are inherited from the daemon.
    let (limits, pid_variable) = (launch.limits.clone(), launch.pid_variable.clone());
    let spec = &mut ExecSpec { input, limits, pid_variable, ..ExecSpec::of(program) };
    image.map_or(Ok(()), |image| image.enter(launch, process, spec))?;
    exec::spawn(spec, stdio_mode)
}

async fn report_exit(
    rank: u32,
    pending_exec: PendingExec,
    status: oneshot::Receiver<WaitStatus>,
    copying: impl Future<Output: Send + 'static> + Send + 'static,
    events: mpsc::Sender<Event>,
) {
    let copying = tokio::spawn(copying);
    let failure = launch_failure(pending_exec).await;
    let Ok(status) = status.await else { return };
    let _ = timeout(LAST_OUTPUT_WAIT, copying).await;
    let signal = status.terminating_signal();
    let code = status.exit_status().or(signal.map(|signal| 128 + signal)).unwrap_or(CANNOT_START);
    let (code, problem) = failure.map_or((code, None), |exit| (exit.code.unwrap_or(CANNOT_START), exit.message));
    let _ = events.send(Event::Exited(ProcessExit { rank, code, signal, problem })).await;
}

async fn launch_failure(mut pending_exec: PendingExec) -> Option<Exit> {
    let socket = pipe::Receiver::from_owned_fd_unchecked(pending_exec.socket.try_clone().ok()?.into()).ok()?;
    loop {
        socket.readable().await.ok()?;
        if let Ok(outcome) = socket.try_io(|| pending_exec.outcome().ok_or(io::ErrorKind::WouldBlock.into())) {
            return outcome.err();
        }
    }
}
