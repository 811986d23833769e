//! The shim: one small process for each task, with no async runtime. It outlives the agent.
//!
//! It starts the command, keeps its output, owns the timers for grace, time limit and lease, and adopts every orphan
//! below it. It writes the exit record only when no descendant is left.

mod spawn;
mod tree;

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;
use neap_common::ids::TaskId;
use neap_common::job::{Exit, ExitCause};
use neap_common::output::{LONGEST_PAYLOAD, Stream};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM};
pub(crate) use tree::OUTLIVED_SIGKILL;
use tree::{Stop, Tree};

use crate::control::{Order, StopOrder};
use crate::lease::{Lease, uptime};
use crate::output::Writer;
use crate::store::{Store, TaskRecord, create_private_folder};

/// The longest sleep under a lease, since a sleep does not count the time that the machine is suspended.
const LEASE_CHECK: Duration = Duration::from_millis(250);

/// Standard input is the control FIFO. One byte on standard output tells the agent that the command has started.
pub fn run(state_dir: PathBuf, task: TaskId) -> Result<()> {
    let store = Store::at(state_dir);
    let record = store.read_task(task)?;
    let exit = match start(&store, &record) {
        Ok(running) => running.supervise(&store, &record)?,
        Err(exit) => exit,
    };
    // Some filesystems need new room even to overwrite. An exit code is worth waiting for it.
    while let Err(error) = store.write_exit(&record.journal, task, exit.clone()) {
        let is_full = matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded);
        if !is_full || exit.cause == ExitCause::NodeFault {
            return Err(error.into());
        }
        std::thread::sleep(Duration::from_secs(1));
    }
    Ok(())
}

struct Running {
    tree: Tree,
    control: File,
    signals: Signals,
    pipes: Vec<(Stream, File)>,
    log: Writer,
}

fn start(store: &Store, record: &TaskRecord) -> Result<Running, Exit> {
    let folder = store.output(&record.journal, record.assignment.task);
    let set_up = || -> io::Result<_> {
        create_private_folder(&folder)?;
        nix::unistd::setsid()?;
        nix::sys::prctl::set_child_subreaper(true)?;
        nix::sys::prctl::set_name(c"neap-shim")?;
        Ok((Signals::listen()?, File::from(io::stdin().as_fd().try_clone_to_owned()?)))
    };
    let failed = |error| Exit::without_code(ExitCause::NodeFault, format!("the shim cannot start it: {error}"));
    let (signals, control) = set_up().map_err(failed)?;
    if record.lease.is_some_and(|lease| uptime() >= lease.stop_at()) {
        return Err(Exit::without_code(ExitCause::Returned, "not started, because its lease had run out"));
    }
    let (pid, pipes) = spawn::spawn(&record.program)?;
    // The agent may be gone by now.
    let _ = io::stdout().write_all(b"\n");
    Ok(Running { tree: Tree::new(pid), control, signals, pipes, log: Writer::new(folder, record.output_cap) })
}

impl Running {
    fn supervise(mut self, store: &Store, record: &TaskRecord) -> Result<Exit> {
        let (grace, mut lease, mut stuck_after) = (record.assignment.grace, record.lease, record.stuck_after);
        let mut time_limit = record.assignment.time_limit.and_then(|limit| Instant::now().checked_add(limit));
        loop {
            let lease_check = lease.map(|_| Instant::now() + LEASE_CHECK);
            self.wait([time_limit, lease_check, self.tree.next_kill()].into_iter().flatten().min())?;
            let is_terminated = self.signals.take();
            self.copy_output();
            // Before any stop: a command that has ended by itself must be recorded so.
            if let Some(exit) = self.tree.reap(grace) {
                while self.copy_output() {}
                return Ok(exit);
            }
            self.take_orders(&mut lease);
            if is_terminated {
                self.tree.stop(Stop::ShuttingDown, grace);
            }
            if time_limit.take_if(|limit| Instant::now() >= *limit).is_some() {
                self.tree.stop(Stop::TimeLimit, grace);
            }
            if let Some(lease) = lease.take_if(|lease| uptime() >= lease.stop_at()) {
                let left = Duration::from_millis(lease.kill_at().0.saturating_sub(uptime().0));
                self.tree.stop(Stop::LeaseOver, grace.min(left));
            }
            self.tree.kill_if_due();
            if let Some(exit) = stuck_after.and_then(|after| self.tree.exit_if_stuck(after))
                && store.write_stuck(record.assignment.task, exit).is_ok()
            {
                stuck_after = None;
            }
        }
    }

    fn take_orders(&mut self, lease: &mut Option<Lease>) {
        while let Some(order) = Order::read(&self.control) {
            match order {
                Order::Stop(StopOrder { grace, is_return: true }) => self.tree.stop(Stop::ShuttingDown, grace),
                Order::Stop(StopOrder { grace, .. }) => self.tree.stop(Stop::Commanded, grace),
                Order::Renew(heard) => lease.iter_mut().for_each(|lease| lease.renew(heard)),
            }
        }
    }

    fn wait(&self, deadline: Option<Instant>) -> io::Result<()> {
        let pipes = self.pipes.iter().map(|(_, pipe)| pipe.as_fd());
        let sources = [self.control.as_fd(), self.signals.wakeups.as_fd()].into_iter().chain(pipes);
        let mut sources: Vec<PollFd> = sources.map(|source| PollFd::new(source, PollFlags::POLLIN)).collect();
        let timeout = deadline.map_or(PollTimeout::NONE, |deadline| {
            let milliseconds = deadline.saturating_duration_since(Instant::now()).as_millis() + 1;
            PollTimeout::try_from(milliseconds).unwrap_or(PollTimeout::MAX)
        });
        match poll(&mut sources, timeout) {
            Ok(_) | Err(Errno::EINTR) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    /// One read from each pipe, so that a flood cannot delay a timer. Returns whether anything came.
    fn copy_output(&mut self) -> bool {
        let (mut buffer, mut has_read) = ([0; LONGEST_PAYLOAD], false);
        self.pipes.retain_mut(|(stream, pipe)| match pipe.read(&mut buffer) {
            Ok(0) => false,
            Ok(length) => {
                self.log.write(*stream, &buffer[..length]);
                has_read = true;
                true
            }
            Err(error) => matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted),
        });
        has_read
    }
}

struct Signals {
    wakeups: UnixStream,
    terminated: Arc<AtomicBool>,
}

impl Signals {
    /// Handling a signal also gives the command its default action, even where the agent was started ignoring it.
    fn listen() -> io::Result<Self> {
        let (wakeups, sender) = UnixStream::pair()?;
        wakeups.set_nonblocking(true)?;
        let terminated = Arc::new(AtomicBool::new(false));
        signal_hook::flag::register(SIGTERM, terminated.clone())?;
        for signal in [SIGCHLD, SIGTERM, SIGINT, SIGHUP, SIGQUIT] {
            signal_hook::low_level::pipe::register(signal, sender.try_clone()?)?;
        }
        Ok(Self { wakeups, terminated })
    }

    /// Whether SIGTERM has come since the last call.
    fn take(&mut self) -> bool {
        while self.wakeups.read(&mut [0; 64]).is_ok_and(|length| length > 0) {}
        self.terminated.swap(false, Ordering::SeqCst)
    }
}
