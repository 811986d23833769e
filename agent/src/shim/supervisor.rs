//! The shim's loop: output, orders and timers, until every process of the task is gone.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::Result;
use neap_protocol::output::{LONGEST_PAYLOAD, Stream};
use neap_protocol::session::MAIN;
use neap_spec::exit::{Exit, ExitCause};
use rustix::buffer::spare_capacity;
use rustix::io::Errno;

use super::control::{Order, StopOrder};
use super::exec::enter::Entry;
use super::exec::{self, Launch, Spawned, Wiring};
use super::lease::{Lease, uptime};
use super::process_tree::{Stop, Tree};
use super::sessions::Sessions;
use super::sessions::session::Session;
use super::signals::Signals;
use super::task::{Charge, cannot_start};
use super::time_limit::Clock;
use super::warning::Warner;
use crate::output::Writer;
use crate::store::{Store, TaskRecord};

/// The longest sleep under a lease, since a sleep does not count the time that the machine is suspended.
const LEASE_CHECK: Duration = Duration::from_millis(250);
/// How often a task that is ahead of a reader looks whether that has caught up.
const READER_CHECK: Duration = Duration::from_millis(25);
const LAST_OUTPUT: Duration = Duration::from_secs(5);
/// For the sessions of a task that was stopped, since another may be waiting for its GPUs.
const LAST_WORDS: Duration = Duration::from_secs(1);

pub struct Running<'a> {
    tree: Tree,
    control: &'a File,
    signals: &'a Signals,
    announce_start: &'a dyn Fn(),
    lease: Option<Lease>,
    launch: Option<Launch>,
    launch_failure: Option<Exit>,
    pipes: Vec<(Stream, File)>,
    log: Writer,
    clock: Clock,
    /// With the notice that the job asked for.
    warner: Option<(Warner, Duration)>,
    is_to_be_warned: bool,
    sessions: Sessions,
}

impl<'a> Running<'a> {
    /// Much may have happened during the prolog, so the orders come first.
    pub fn start(charge: Charge<'a>, mut entry: Entry) -> Result<Self, Exit> {
        let Charge { store, record, control, signals, announce_start } = charge;
        let (mut lease, mut is_returned) = (record.lease, signals.take());
        let mut time_limit = record.assignment.time_limit;
        while let Some(order) = Order::read(control) {
            match order {
                Order::Stop(StopOrder { is_return: true, .. }) => is_returned = true,
                Order::Stop(_) => return Err(Exit::without_code(ExitCause::Stopped, "stopped before it started")),
                Order::Renew(heard) => lease.iter_mut().for_each(|lease| lease.renew(heard)),
                Order::Limit(limit) => time_limit = Some(limit),
                Order::Warn => {}
            }
        }
        if is_returned {
            return Err(Exit::without_code(ExitCause::Returned, "not started, because the node was shutting down"));
        }
        if lease.is_some_and(|lease| uptime() >= lease.stop_at()) {
            return Err(Exit::without_code(ExitCause::Returned, "not started, because its lease had run out"));
        }
        let terminal = record.program.terminal;
        let wiring = terminal.map_or(Wiring::NoInput, |terminal| Wiring::Terminal(terminal.window));
        let Spawned { pid, mut pipes, input, launch } = exec::spawn(&mut entry, wiring).map_err(cannot_start)?;
        let sessions = Sessions::listen(store, record, entry, pid);
        let mut tree = Tree::new(pid);
        if let Some(terminal) = terminal {
            match Session::start(std::mem::take(&mut pipes), input, terminal.hang_up_after) {
                Ok(session) => sessions.table().add(MAIN.to_owned(), pid, session),
                Err(_) => tree.stop(Stop::HungUp, Duration::ZERO),
            }
        }
        let folder = store.output(&record.journal, record.assignment.task);
        let log = Writer::new(folder, store.reserve(), record.output_cap, record.program.is_attached);
        let notice = record.program.warning.as_ref().map(|warning| warning.before);
        Ok(Self {
            tree,
            control,
            signals,
            announce_start,
            lease,
            launch: Some(launch),
            launch_failure: None,
            pipes,
            log,
            clock: Clock::start(time_limit, notice),
            warner: Warner::of(&record.program).zip(notice),
            is_to_be_warned: false,
            sessions,
        })
    }

    pub fn supervise(mut self, store: &Store, record: &TaskRecord) -> Result<Exit> {
        let (grace, mut lease, mut stuck_after) = (record.assignment.grace, self.lease, Some(record.stuck_after));
        loop {
            let lease_check = lease.map(|_| Instant::now() + LEASE_CHECK);
            let alarms = [self.clock.next_alarm(), lease_check, self.tree.next_signal(), self.sessions.next_check()];
            let reader_check = self.log.is_waiting().then(|| Instant::now() + READER_CHECK);
            self.wait(alarms.into_iter().chain([reader_check]).flatten().min())?;
            self.sessions.accept();
            let is_terminated = self.signals.take();
            self.copy_output();
            // Before any stop: a command that has ended by itself must be recorded so.
            let exit = self.reap(grace);
            self.follow_launch();
            if let Some(exit) = exit {
                self.copy_last_output();
                let exit = Exit { lost_output: self.log.finish(), ..self.launch_failure.unwrap_or(exit) };
                self.sessions
                    .finish(&exit, if exit.cause == ExitCause::Exited { LAST_OUTPUT } else { grace.min(LAST_WORDS) });
                return Ok(exit);
            }
            self.take_orders(&mut lease);
            if is_terminated {
                self.warn_and_stop(Stop::ShuttingDown, grace);
            }
            if self.clock.is_time_to_warn() {
                self.warner.inspect(|(warner, _)| _ = warner.send());
            }
            if self.clock.has_run_out() {
                self.tree.stop(Stop::TimeLimit, grace);
            }
            if let Some(lease) = lease.take_if(|lease| uptime() >= lease.stop_at()) {
                let left = Duration::from_millis(lease.kill_at().0.saturating_sub(uptime().0));
                self.warn_and_stop(Stop::LeaseOver, grace.min(left));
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
        if sessions.tend(self.tree.is_ending()) && !self.tree.is_ending() {
            self.tree.stop(Stop::HungUp, grace);
        }
        exit
    }

    fn follow_launch(&mut self) {
        match self.launch.as_mut().and_then(Launch::outcome) {
            None => return,
            Some(Err(exit)) => self.launch_failure = Some(exit),
            Some(Ok(())) => (self.announce_start)(),
        }
        self.launch = None;
    }

    fn take_orders(&mut self, lease: &mut Option<Lease>) {
        while let Some(order) = Order::read(self.control) {
            match order {
                Order::Stop(StopOrder { grace, is_return: true }) => self.warn_and_stop(Stop::ShuttingDown, grace),
                Order::Stop(StopOrder { grace, .. }) if self.is_to_be_warned => {
                    self.warn_and_stop(Stop::Commanded, grace)
                }
                Order::Warn => self.is_to_be_warned = true,
                Order::Stop(StopOrder { grace, .. }) => self.tree.stop(Stop::Commanded, grace),
                Order::Renew(heard) => lease.iter_mut().for_each(|lease| lease.renew(heard)),
                Order::Limit(limit) => self.clock.set_limit(limit),
            }
        }
    }

    /// SIGTERM ends a trainer's data loaders, and with them its chance to save. So it waits, if anyone heard the warning.
    fn warn_and_stop(&mut self, stop: Stop, grace: Duration) {
        let heard = self.warner.filter(|(warner, _)| !self.tree.is_ending() && warner.send());
        self.tree.stop_after(stop, grace, heard.map_or(Duration::ZERO, |(_, notice)| notice));
    }

    fn wait(&self, deadline: Option<Instant>) -> io::Result<()> {
        let launch = self.launch.as_ref().map(|launch| launch.socket.as_fd());
        let pipes = self.pipes.iter().filter(|_| !self.log.is_waiting()).map(|(_, pipe)| pipe.as_fd());
        let sources = [self.control.as_fd()].into_iter().chain(launch).chain(pipes);
        self.signals.wait(sources.chain(self.sessions.listener.as_ref().map(AsFd::as_fd)), deadline).map(drop)
    }

    /// A process outside the task may have been given a pipe, and must not keep the task from ending.
    fn copy_last_output(&mut self) {
        let began = Instant::now();
        while self.copy_output() && began.elapsed() < LAST_OUTPUT {}
    }

    /// One read from each pipe, so that a flood cannot delay a timer. Returns whether anything came.
    /// While a reader is behind, the pipes are left to fill, which slows the job.
    fn copy_output(&mut self) -> bool {
        if self.tree.is_ending() {
            self.log.allow_last_words();
        }
        if !self.log.catch_up() {
            return false;
        }
        // Not filled in first: after a fork, each page that is written to is copied.
        let (mut buffer, mut has_read) = (Vec::with_capacity(LONGEST_PAYLOAD), false);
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
