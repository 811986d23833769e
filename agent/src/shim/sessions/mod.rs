//! A task's sessions: `neap exec`, and the terminal of `neap run --pty`.
//!
//! Their commands are the shim's children, so they have the task's cgroup, devices and user, and end with it. Each step
//! comes from the agent on a connection of its own, and has a thread. A task with no session has no thread.

pub mod session;

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use neap_protocol::codec;
use neap_protocol::output::Stream;
use neap_protocol::session::{MAIN, Reply, Request, Step};
use neap_spec::exit::Exit;
use neap_spec::program::{Program, USUAL_HANG_UP_AFTER, Window};
use neap_spec::text::OsText;
use nix::sys::signal::Signal;
use session::Session;

use super::exec::enter::Entry;
use super::exec::streams::Input;
use super::exec::{self, Spawned, Wiring};
use crate::isolation::Cpus;
use crate::processes;
use crate::store::{Store, TaskRecord};

const MOST_SESSIONS: usize = 32;
/// From SIGHUP to SIGKILL.
const HANG_UP_GRACE: Duration = Duration::from_secs(2);
/// How often sessions are checked for clients that have gone.
const CHECK_EVERY: Duration = Duration::from_millis(250);

pub struct Sessions {
    /// `None` if it could not be made, which is no reason to fail the task.
    pub listener: Option<UnixListener>,
    shared: Arc<Shared>,
    steps: Vec<std::thread::JoinHandle<()>>,
}

struct Shared {
    journal: String,
    entry: Entry,
    /// The job's own command.
    command: u32,
    table: Mutex<Table>,
}

/// Spawning and reaping both hold it, so no command is reaped unknown, or started after the task's end.
#[derive(Default)]
pub struct Table {
    members: BTreeMap<String, Member>,
    is_ending: bool,
}

struct Member {
    session: Arc<Session>,
    /// Until it is reaped.
    pid: Option<u32>,
    hung_up_at: Option<Instant>,
}

impl Sessions {
    pub fn listen(store: &Store, record: &TaskRecord, entry: Entry, command: u32) -> Self {
        let bind = || {
            let (_folder, path) = store.socket(record.assignment.task)?;
            UnixListener::bind(path).and_then(|listener| listener.set_nonblocking(true).map(|()| listener))
        };
        let shared = Shared { journal: record.journal.clone(), entry, command, table: Mutex::default() };
        Self { listener: bind().ok(), shared: Arc::new(shared), steps: Vec::new() }
    }

    pub fn table(&self) -> MutexGuard<'_, Table> {
        self.shared.table()
    }

    pub fn accept(&mut self) {
        self.steps.retain(|step| !step.is_finished());
        while let Some(Ok((connection, _))) = self.listener.as_ref().map(UnixListener::accept) {
            let shared = self.shared.clone();
            // Without a thread there is no answer, and the client asks again.
            self.steps.extend(std::thread::Builder::new().spawn(move || drop(shared.answer(connection))));
        }
    }

    /// A step that is under way may open a session.
    pub fn next_check(&self) -> Option<Instant> {
        (!self.table().members.is_empty() || !self.steps.is_empty()).then(|| Instant::now() + CHECK_EVERY)
    }

    /// Gives the clients some time to read their commands' last output.
    pub fn finish(mut self, exit: &Exit, patience: Duration) {
        self.table().members.get(MAIN).into_iter().for_each(|main| main.session.end(exit.clone()));
        let began = Instant::now();
        let is_awaited = |sessions: &Self| {
            sessions.table().members.values().any(|member| !member.session.is_closed())
                || sessions.steps.iter().any(|step| !step.is_finished())
        };
        while is_awaited(&self) && began.elapsed() < patience {
            self.accept();
            std::thread::sleep(Duration::from_millis(2));
        }
    }
}

impl Shared {
    fn table(&self) -> MutexGuard<'_, Table> {
        self.table.lock().expect("a panic ends the process")
    }

    fn answer(&self, mut connection: UnixStream) -> io::Result<()> {
        let mut bytes = Vec::new();
        connection.read_to_end(&mut bytes)?;
        let reply = codec::decode(&bytes).map_err(|error| error.to_string()).and_then(|request| self.take(request));
        connection.write_all(&codec::encode(&reply))
    }

    fn take(&self, Request { journal, session: name, step, .. }: Request) -> Reply {
        // The coordinator has judged the caller by its own task of this number.
        if journal != self.journal {
            return Err("the task belongs to another journal".to_owned());
        }
        let mut table = self.table();
        let session = match (table.members.get(&name), &step) {
            (Some(member), _) => member.session.clone(),
            (None, Step::Open { .. }) if table.is_ending => return Err("the task is stopping".to_owned()),
            (None, Step::Open { .. }) if table.members.len() >= MOST_SESSIONS => {
                return Err(format!("a task may have {MOST_SESSIONS} sessions; end one"));
            }
            (None, Step::Open { command, window, term }) if name != MAIN => {
                let opened = self.open(&mut table, name, command, *window, term.as_deref());
                opened.map_err(|error| format!("cannot start the command: {error}"))?
            }
            (None, _) => return Err("there is no such session; it may have ended".to_owned()),
        };
        drop(table);
        session.take(step)
    }

    fn open(
        &self,
        table: &mut Table,
        name: String,
        command: &[OsText],
        window: Option<Window>,
        term: Option<&str>,
    ) -> io::Result<Arc<Session>> {
        let Program { directory, mut environment, umask, .. } = self.entry.program.clone();
        Arc::make_mut(environment.get_or_insert_default()).extend(term.map(|term| ("TERM".into(), term.into())));
        let program = Program { command: command.to_vec(), directory, environment, umask, ..Program::default() };
        let entry = &mut Entry { program, input: Input::None, ..self.entry.clone() };
        if !entry.cpus.is_empty() {
            // Those that the task borrows may have changed since it started.
            entry.cpus = Cpus::of(self.command).0;
        }
        let Spawned { pid, pipes, input, launch } = exec::spawn(entry, window.map_or(Wiring::Pipes, Wiring::Terminal))?;
        let session = Session::start(pipes, input, USUAL_HANG_UP_AFTER)?;
        table.add(name, pid, session.clone());
        session.follow(launch).map(|()| session)
    }
}

impl Table {
    pub fn add(&mut self, name: String, pid: u32, session: Arc<Session>) {
        self.members.insert(name, Member { session, pid: Some(pid), hung_up_at: None });
    }

    /// The main session ends with the task, and not with its command.
    pub fn note_exit(&mut self, pid: u32, exit: Exit) {
        if let Some((name, member)) = self.members.iter_mut().find(|(_, member)| member.pid == Some(pid)) {
            member.pid = None;
            if name != MAIN {
                member.session.end(exit);
            }
        }
    }

    /// Hangs up on the commands whose clients have gone. Returns whether the main one's has.
    /// Once the task `is_ending`, it hangs up on every other too, since a shell would sit out the whole grace.
    pub fn tend(&mut self, is_ending: bool) -> bool {
        if let Some(main) = self.members.get(MAIN).filter(|main| is_ending && !self.is_ending && main.pid.is_some()) {
            main.session
                .add_output(Stream::Stderr, b"\r\nneap: this job is being stopped, and is killed after its grace\r\n");
        }
        self.is_ending |= is_ending;
        for (name, member) in &mut self.members {
            let is_over = member.session.is_closed() || is_ending && name != MAIN;
            let Some(pid) = member.pid.filter(|_| is_over) else { continue };
            let signal = match member.hung_up_at {
                None => Signal::SIGHUP,
                Some(at) if at.elapsed() > HANG_UP_GRACE && name != MAIN => Signal::SIGKILL,
                Some(_) => continue,
            };
            member.hung_up_at.get_or_insert_with(Instant::now);
            let mut everyone = processes::descendants(&[pid]);
            everyone.insert(pid);
            processes::signal(&everyone, signal);
        }
        self.members.retain(|name, member| name == MAIN || member.pid.is_some() || !member.session.is_closed());
        self.members.get(MAIN).is_some_and(|main| main.session.is_closed())
    }
}
