//! The shim's loop, which handles output, orders and timers until every process of the task is gone.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use anyhow::Result;
use neap_protocol::output::{MAX_PAYLOAD_LENGTH, Stream};
use neap_protocol::session::MAIN;
use neap_protocol::wire::Role;
use neap_service::supervision;
use neap_spec::exit::{Exit, ExitCause, StopReason};
use rustix::buffer::spare_capacity;
use rustix::io::Errno;

use super::control::{Order, StopOrder};
use super::credential::CredentialSockets;
use super::exec::enter::ExecSpec;
use super::exec::{self, PendingExec, Spawned, StdioMode};
use super::lease::{Lease, uptime};
use super::process_tree::{ProcessTree, Stop};
use super::sessions::Sessions;
use super::sessions::session::{Kind, Session};
use super::signals::Signals;
use super::start_orders::StartOrders;
use super::stop_message::{self, StopMessage};
use super::task::{ShimTask, cannot_start};
use super::time_limit::TimeLimit;
use super::warning::SignalSender;
use super::{Stage, environment, time_to_stop};
use crate::image::Image;
use crate::isolation::Cpus;
use crate::output::Writer;
use crate::processes;
use crate::store::{Store, TaskRecord};

/// The longest sleep under a lease, since sleeps do not count time that the machine is suspended.
const LEASE_CHECK: Duration = Duration::from_millis(250);
/// The shim works for its task, so it keeps off other tasks' CPUs. Moving at once would delay the start.
const PIN_AFTER: Duration = Duration::from_millis(100);
/// How often to check whether a slow reader has caught up.
const READER_CHECK: Duration = Duration::from_millis(25);
/// How long to spend on the remaining output once the task's processes are gone.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);
/// The same for the sessions of a stopped task. It is short, since another task may be waiting for the GPUs.
const STOPPED_DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Supervisor<'a> {
    tree: ProcessTree,
    control: &'a File,
    credential: CredentialSockets,
    signals: &'a Signals,
    announce_start: &'a dyn Fn(),
    lease: Option<Lease>,
    pending_exec: Option<PendingExec>,
    launch_failure: Option<Exit>,
    pipes: Vec<(Stream, File)>,
    log: Writer,
    clock: TimeLimit,
    /// The sender of `--signal`, and the notice that the job asked for.
    signal_sender: Option<(SignalSender, Duration)>,
    stop_message: StopMessage,
    /// The coordinator's reason for stopping the task, if it has given one.
    stop_reason: Option<StopReason>,
    sessions: Sessions,
    /// The command does not run on this node, which is kept for steps.
    is_idle: bool,
}

impl<'a> Supervisor<'a> {
    /// Starts the command, unless a stop arrived or the lease ran out during the prolog.
    pub fn start(
        task: ShimTask<'a>,
        mut spec: ExecSpec,
        image: Option<Image>,
        mut orders: StartOrders,
        log: Writer,
    ) -> Result<Self, Exit> {
        let ShimTask { store, record, control, signals, announce_start, stop_message, .. } = task;
        orders.take(task)?;
        let StartOrders { lease, time_limit, began } = orders;
        let credential = CredentialSockets::open(record.credential.as_ref(), &mut spec).map_err(cannot_start)?;
        let (Role::Rank { rank, .. } | Role::Replica { replica: rank, .. }) = record.assignment.role;
        let (terminal, is_idle) = (record.program.terminal.as_deref(), !record.program.runs_on_rank(rank));
        let (stdio_mode, hang_up_after) = match (terminal, record.program.stdin.as_deref()) {
            (Some(terminal), _) if rank == 0 => (StdioMode::Terminal(terminal.window), Some(terminal.hang_up_after)),
            (_, Some(stdin)) if rank == 0 => (StdioMode::Pipes, stdin.hang_up_after.or(Some(Duration::MAX))),
            _ => (StdioMode::NoInput, None),
        };
        let idle_program = || Stage::program(Stage::IDLE, environment::own_variables(&spec.program));
        let mut idle = is_idle.then(|| ExecSpec { program: idle_program(), image: None, ..spec.clone() });
        let Spawned { pid, mut pipes, input, pending_exec } =
            exec::spawn(idle.as_mut().unwrap_or(&mut spec), stdio_mode).map_err(cannot_start)?;
        let sessions = Sessions::listen(store, record, spec, image, pid, is_idle);
        let mut tree = ProcessTree::new(pid);
        if let Some(hang_up_after) = hang_up_after {
            let output = if terminal.is_some() { std::mem::take(&mut pipes) } else { Vec::new() };
            match Session::start(output, input, hang_up_after, Kind::Command) {
                Ok(session) => sessions.table().add(MAIN.to_owned(), Some(pid), session),
                Err(_) => tree.stop(Stop::HungUp, Duration::ZERO),
            }
        }
        let notice = record.program.warning.as_ref().map(|warning| warning.before);
        Ok(Self {
            tree,
            control,
            credential,
            signals,
            announce_start,
            lease,
            pending_exec: Some(pending_exec),
            launch_failure: None,
            pipes,
            log,
            clock: TimeLimit::start(began, time_limit, notice),
            signal_sender: SignalSender::of(&record.program).zip(notice),
            stop_message,
            stop_reason: None,
            sessions,
            is_idle,
        })
    }

    pub fn supervise(mut self, store: &Store, record: &TaskRecord) -> Result<Exit> {
        let (grace, mut stuck_after) = (record.assignment.grace, Some(record.stuck_after));
        let mut pin_at = (!record.cpus.is_empty()).then(|| Instant::now() + PIN_AFTER);
        loop {
            if pin_at.take_if(|at| Instant::now() >= *at).is_some() {
                let _ = Cpus(record.cpus.clone()).pin_this_process();
            }
            let lease_check = self.lease.map(|_| Instant::now() + LEASE_CHECK);
            let alarms = [self.clock.next_alarm(), lease_check, self.tree.next_signal(), self.sessions.next_check()];
            let reader_check = self.log.is_waiting().then(|| Instant::now() + READER_CHECK);
            self.wait(alarms.into_iter().chain([reader_check]).flatten().min())?;
            // An `accept` that finds nobody still makes a socket, so it is far slower than asking first.
            if self.signals.wait(self.listeners(), Some(Instant::now()))? || self.sessions.next_check().is_some() {
                self.sessions.accept();
                self.credential.answer_callers();
            }
            let is_terminated = self.signals.take();
            self.copy_output();
            // Reap before handling stops, so that a command which exited by itself is recorded that way.
            let exit = self.reap(grace);
            self.check_exec();
            if let Some(exit) = exit {
                self.copy_last_output();
                let exit = Exit { lost_output: self.log.finish(), ..self.launch_failure.unwrap_or(exit) };
                self.sessions.finish(
                    &exit,
                    if exit.cause == ExitCause::Exited { DRAIN_TIMEOUT } else { grace.min(STOPPED_DRAIN_TIMEOUT) },
                );
                return Ok(exit);
            }
            self.take_orders();
            if is_terminated {
                supervision::extend_timeout(time_to_stop(grace, record.scripts.limit));
                self.warn_and_stop(Stop::ShuttingDown, grace);
            }
            if self.clock.is_time_to_warn() {
                self.signal_sender.inspect(|(signal_sender, _)| _ = signal_sender.send(&self.sessions.table(), None));
            }
            if self.clock.has_run_out() {
                self.stop(Stop::TimeLimit, grace, Duration::ZERO);
            }
            if let Some(lease) = self.lease.take_if(|lease| uptime() >= lease.stop_at()) {
                let left = Duration::from_millis(lease.kill_at().0.saturating_sub(uptime().0));
                self.warn_and_stop(Stop::LeaseOver, grace.min(left));
            }
            if self.is_idle && self.sessions.table().steps.is_empty() {
                self.tree.end_notice();
            }
            self.tree.signal_if_due();
            if let Some(exit) = stuck_after.and_then(|after| self.tree.exit_if_stuck(after))
                && store.write_stuck(record.assignment.task, exit).is_ok()
            {
                stuck_after = None;
            }
        }
    }

    fn reap(&mut self, grace: Duration) -> Option<Exit> {
        let mut sessions = self.sessions.table();
        let exit = self.tree.reap(grace, |pid, exit| sessions.note_exit(pid, exit));
        self.tree.step_daemons = sessions.steps.daemons();
        if sessions.hang_up_abandoned(self.tree.is_ending()) && !self.tree.is_ending() {
            self.tree.stop(Stop::HungUp, grace);
        }
        exit
    }

    fn check_exec(&mut self) {
        match self.pending_exec.as_mut().and_then(PendingExec::outcome) {
            None => return,
            Some(Err(exit)) => self.launch_failure = Some(exit),
            Some(Ok(())) => (self.announce_start)(),
        }
        self.pending_exec = None;
    }

    fn take_orders(&mut self) {
        while let Some(order) = Order::read(self.control) {
            match order {
                Order::Stop(StopOrder { grace, is_return: true }) => self.warn_and_stop(Stop::ShuttingDown, grace),
                Order::Stop(StopOrder { grace, .. })
                    if self.stop_reason.is_some_and(StopReason::leaves_time_to_save) =>
                {
                    self.warn_and_stop(Stop::Commanded, grace)
                }
                Order::Stop(StopOrder { grace, .. }) => self.stop(Stop::Commanded, grace, Duration::ZERO),
                Order::Reason(reason) => self.stop_reason = Some(reason),
                Order::Renew(heard) => self.lease.iter_mut().for_each(|lease| lease.renew(heard)),
                Order::Limit(limit) => self.clock.set_limit(limit),
                Order::ImagePinned => {}
            }
        }
    }

    /// Sends `--signal`, then stops the task. If a process got the signal, SIGTERM is delayed: it would end a trainer's
    /// data loaders before the checkpoint is saved. So it is while a step runs, since the process may be on another node.
    fn warn_and_stop(&mut self, stop: Stop, grace: Duration) {
        let is_heard = |sender: &SignalSender| sender.send(&self.sessions.table(), None) || self.has_part_in_a_step();
        let heard = self.signal_sender.filter(|(sender, _)| !self.tree.is_ending() && is_heard(sender));
        self.stop(stop, grace, heard.map_or(Duration::ZERO, |(_, notice)| notice));
    }

    /// Writes the stop message, and stops the task, with SIGTERM after `notice`.
    fn stop(&mut self, stop: Stop, grace: Duration, notice: Duration) {
        let reason = if matches!(stop, Stop::TimeLimit) { Some(StopReason::TimeLimit) } else { self.stop_reason };
        if !self.tree.is_ending()
            && !self.is_idle
            && let Some(line) = (self.stop_message)(self.sessions.program(), reason)
            && let Ok(Some(pid)) = stop_message::start_writing(self.sessions.spec(), &line)
        {
            self.tree.wait_for_messenger(pid, grace);
        }
        self.tree.stop_after(stop, grace, notice);
    }

    /// Whether the task has a step's daemon, or a process that may be a step's client.
    fn has_part_in_a_step(&self) -> bool {
        let has_client = || processes::own_descendants().into_iter().any(processes::is_neap);
        !self.sessions.table().steps.is_empty() || !self.is_idle && has_client()
    }

    fn wait(&self, deadline: Option<Instant>) -> io::Result<()> {
        let pending_exec = self.pending_exec.as_ref().map(|pending_exec| pending_exec.socket.as_fd());
        let pipes = self.pipes.iter().filter(|_| !self.log.is_waiting()).map(|(_, pipe)| pipe.as_fd());
        let sources = [self.control.as_fd()].into_iter().chain(self.listeners()).chain(pending_exec).chain(pipes);
        self.signals.wait(sources, deadline).map(drop)
    }

    fn listeners(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.credential.sources().chain(self.sessions.listener.as_ref().map(AsFd::as_fd))
    }

    /// Drains the pipes, for a limited time: a process outside the task may hold one open.
    fn copy_last_output(&mut self) {
        let began = Instant::now();
        while self.copy_output() && began.elapsed() < DRAIN_TIMEOUT {}
    }

    /// Reads once from each pipe, so that a flood cannot delay a timer. Returns whether anything was read. While a
    /// reader is behind, the pipes are left to fill, which slows the job.
    fn copy_output(&mut self) -> bool {
        if self.tree.is_ending() {
            self.log.allow_overrun();
        }
        if !self.log.catch_up() {
            return false;
        }
        // The buffer is not zeroed, since after a fork every page that is written gets copied.
        let (mut buffer, mut has_read) = (Vec::with_capacity(MAX_PAYLOAD_LENGTH), false);
        self.pipes.retain(|(stream, pipe)| match rustix::io::read(pipe, spare_capacity(&mut buffer)) {
            Ok(0) => false,
            Ok(_) => {
                self.log.write(*stream, &buffer);
                buffer.clear();
                has_read = true;
                true
            }
            Err(error) => matches!(error, Errno::AGAIN | Errno::INTR),
        });
        has_read
    }
}
