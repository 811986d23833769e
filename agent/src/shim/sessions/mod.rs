//! The shim's socket, and the sessions that it serves: `neap exec`, forwarded ports, SSH, and the terminal or input of `neap run`. Calls about
//! steps and signals arrive here too.
//!
//! Their commands are the shim's children, so they share the task's cgroup, devices and user, and end with it. The
//! agent passes each request on a new connection, which gets a thread. A task with no session has no extra thread.

mod port;
pub mod session;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use neap_protocol::codec;
use neap_protocol::output::Stream;
use neap_protocol::session::{Action, MAIN, Reply, Request, SshLogin};
use neap_protocol::step::Call;
use neap_protocol::step::stream::Order;
use neap_spec::exit::Exit;
use neap_spec::program::{DEFAULT_HANG_UP_AFTER, Program, Window};
use neap_spec::text::OsText;
use nix::sys::signal::Signal;
use session::{Kind, Session};

use super::Stage;
use super::exec::enter::ExecSpec;
use super::exec::streams::Input;
use super::exec::{self, Spawned, StdioMode};
use super::steps::Steps;
use super::warning::SignalSender;
use crate::image::{Image, own_tools};
use crate::isolation::Cpus;
use crate::store::{Store, TaskRecord};
use crate::{processes, sshd};

/// Each forwarded connection is one too.
const MAX_SESSIONS: usize = 128;
/// The time from SIGHUP to SIGKILL.
const HANG_UP_GRACE: Duration = Duration::from_secs(2);
/// How often sessions are checked for clients that have gone.
const CHECK_INTERVAL: Duration = Duration::from_millis(250);

pub struct Sessions {
    /// `None` if the socket could not be created. The task still runs, without sessions.
    pub listener: Option<UnixListener>,
    shared: Arc<Shared>,
    requests: Vec<std::thread::JoinHandle<()>>,
}

struct Shared {
    journal: String,
    spec: ExecSpec,
    /// The process id of the job's command, or of the idle process in its place.
    command: u32,
    table: Mutex<Table>,
}

/// The open sessions and steps. Spawning and reaping both lock this, so no command is reaped before it is listed, or started
/// after the task's end.
pub struct Table {
    members: BTreeMap<String, Member>,
    pub steps: Steps,
    /// The process id of the job's command, if it runs here and has not been reaped.
    pub command: Option<u32>,
    is_ending: bool,
}

struct Member {
    session: Arc<Session>,
    /// The command's process id, until it is reaped.
    pid: Option<u32>,
    hung_up_at: Option<Instant>,
}

impl Sessions {
    pub fn listen(
        store: &Store,
        record: &TaskRecord,
        spec: ExecSpec,
        image: Option<Image>,
        command: u32,
        is_idle: bool,
    ) -> Self {
        let bind = || {
            let (_folder, path) = store.socket(record.assignment.task)?;
            UnixListener::bind(path).and_then(|listener| listener.set_nonblocking(true).map(|()| listener))
        };
        let (members, steps) = (BTreeMap::new(), Steps::new(record, image));
        let table = Table { members, steps, command: (!is_idle).then_some(command), is_ending: false };
        let shared = Shared { journal: record.journal.clone(), spec, command, table: Mutex::new(table) };
        Self { listener: bind().ok(), shared: Arc::new(shared), requests: Vec::new() }
    }

    pub fn table(&self) -> MutexGuard<'_, Table> {
        self.shared.table()
    }

    pub fn program(&self) -> &Program {
        &self.shared.spec.program
    }

    /// How to run a further command in the task.
    pub fn spec(&self) -> ExecSpec {
        self.shared.current_spec()
    }

    pub fn accept(&mut self) {
        self.requests.retain(|request| !request.is_finished());
        while let Some(Ok((connection, _))) = self.listener.as_ref().map(UnixListener::accept) {
            let shared = self.shared.clone();
            // If no thread can be started, the client gets no reply and retries.
            self.requests.extend(std::thread::Builder::new().spawn(move || drop(shared.answer(connection))));
        }
    }

    /// When to check the sessions next. A request in progress counts too, since it may open one.
    pub fn next_check(&self) -> Option<Instant> {
        (!self.table().members.is_empty() || !self.requests.is_empty()).then(|| Instant::now() + CHECK_INTERVAL)
    }

    /// Gives the clients some time to read their commands' last output.
    pub fn finish(mut self, exit: &Exit, timeout: Duration) {
        self.table().members.get(MAIN).into_iter().for_each(|main| main.session.end(exit.clone()));
        let began = Instant::now();
        let is_awaited = |sessions: &Self| {
            sessions.table().members.values().any(|member| member.session.has_output && !member.session.is_closed())
                || sessions.requests.iter().any(|request| !request.is_finished())
        };
        while is_awaited(&self) && began.elapsed() < timeout {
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
        connection.write_all(&self.reply_to(&bytes).unwrap_or_else(|problem| codec::encode(&Err::<(), _>(problem))))
    }

    fn reply_to(&self, bytes: &[u8]) -> Result<Vec<u8>, String> {
        #[derive(serde::Deserialize)]
        struct Envelope {
            journal: String,
            call: Option<Call>,
        }
        let Envelope { journal, call } = codec::decode(bytes).map_err(|error| error.to_string())?;
        // The coordinator authorised the caller for the task with this id in its own journal.
        if journal != self.journal {
            return Err("the task belongs to another journal".to_owned());
        }
        match call {
            Some(call) => self.take_call(call),
            None => self.handle(codec::decode(bytes).map_err(|error| error.to_string())?).map(success),
        }
    }

    fn take_call(&self, call: Call) -> Result<Vec<u8>, String> {
        let mut table = self.table();
        match call {
            Call::Room => Ok(success(table.steps.room())),
            Call::Start(_) if table.is_ending => Err("the job is stopping".to_owned()),
            Call::Start(start) => {
                let announcement = table.steps.start(start, &self.current_spec())?;
                drop(table);
                announcement.wait().map(success)
            }
            Call::Abort { step } => {
                table.steps.order(Some(step), &Order::Stop);
                Ok(success(()))
            }
            Call::Signal(request) => {
                let signal = neap_service::signal::parse(&request.signal)?;
                Ok(success(SignalSender::new(&self.spec.program, signal, request.to).send(&table, request.step)))
            }
        }
    }

    fn current_spec(&self) -> ExecSpec {
        // The borrowed CPUs may have changed since the task started.
        let cpus = if self.spec.cpus.is_empty() { Vec::new() } else { Cpus::of(self.command).0 };
        ExecSpec { cpus, input: Input::None, ..self.spec.clone() }
    }

    fn handle(&self, Request { session: name, action, .. }: Request) -> Reply {
        // Connecting may take a while, and the shim's loop needs the table meanwhile.
        let is_new = !self.table().members.contains_key(&name);
        let socket =
            if let (true, &Action::Connect { port }) = (is_new, &action) { Some(port::connect(port)?) } else { None };
        let opens = name != MAIN && matches!(action, Action::Open { .. } | Action::Connect { .. } | Action::Ssh(_));
        let (mut table, cannot_start) = (self.table(), |error| format!("cannot start the command: {error}"));
        let session = match (table.members.get(&name), &action, socket) {
            (Some(member), ..) => member.session.clone(),
            _ if opens && table.is_ending => return Err("the task is stopping".to_owned()),
            _ if opens && table.members.len() >= MAX_SESSIONS => {
                return Err(format!("a task may have {MAX_SESSIONS} sessions and forwarded connections; end one"));
            }
            (_, Action::Open { command, window, term }, _) if opens => {
                let program =
                    self.program_for(command.clone(), term.iter().map(|term| ("TERM".into(), term.as_str().into())));
                self.open(&mut table, name, program, *window, Kind::Command).map_err(cannot_start)?
            }
            (_, Action::Ssh(login), _) if opens => {
                self.open(&mut table, name, self.program_for_ssh(login), None, Kind::Stream).map_err(cannot_start)?
            }
            (.., Some(socket)) if opens => table.add_socket(name, socket).map_err(|error| error.to_string())?,
            _ => return Err("there is no such session; it may have ended".to_owned()),
        };
        drop(table);
        session.handle(action)
    }

    /// A command with the job's own folder and variables, and some more.
    fn program_for(&self, command: Vec<OsText>, variables: impl Iterator<Item = (OsText, OsText)>) -> Program {
        let Program { directory, mut environment, umask, .. } = self.spec.program.clone();
        Arc::make_mut(environment.get_or_insert_default()).extend(variables);
        Program { command, directory, environment, umask, ..Program::default() }
    }

    fn program_for_ssh(&self, login: &SshLogin) -> Program {
        let is_in_image = self.spec.image.is_some();
        let stage = Stage::program(
            if is_in_image { Stage::SSH_IN_IMAGE } else { Stage::SSH },
            sshd::variables(login).collect(),
        );
        let mut command = stage.command.clone();
        if is_in_image {
            command.splice(..1, own_tools::command_for("neap").map(|word| word.as_str().into()));
        }
        self.program_for(command, stage.variables().cloned())
    }

    fn open(
        &self,
        table: &mut Table,
        name: String,
        program: Program,
        window: Option<Window>,
        kind: Kind,
    ) -> io::Result<Arc<Session>> {
        let spec = &mut ExecSpec { program, ..self.current_spec() };
        let Spawned { pid, pipes, input, pending_exec } =
            exec::spawn(spec, window.map_or(StdioMode::Pipes, StdioMode::Terminal))?;
        let session = Session::start(pipes, input, DEFAULT_HANG_UP_AFTER, kind)?;
        table.add(name, Some(pid), session.clone());
        session.follow(pending_exec).map(|()| session)
    }
}

fn success(value: impl serde::Serialize) -> Vec<u8> {
    codec::encode(&Ok::<_, String>(value))
}

impl Table {
    pub fn add(&mut self, name: String, pid: Option<u32>, session: Arc<Session>) {
        self.members.insert(name, Member { session, pid, hung_up_at: None });
    }

    fn add_socket(&mut self, name: String, socket: TcpStream) -> io::Result<Arc<Session>> {
        socket.set_nodelay(true).and_then(|()| socket.set_nonblocking(true))?;
        let socket = File::from(OwnedFd::from(socket));
        let output = vec![(Stream::Stdout, socket.try_clone()?)];
        let session = Session::start(output, Some(socket), DEFAULT_HANG_UP_AFTER, Kind::Socket)?;
        self.add(name, None, session.clone());
        Ok(session)
    }

    /// Records a command's exit. The main session stays open until the whole task ends.
    pub fn note_exit(&mut self, pid: u32, exit: Exit) {
        self.command.take_if(|command| *command == pid);
        self.steps.note_exit(pid);
        if let Some((name, member)) = self.members.iter_mut().find(|(_, member)| member.pid == Some(pid)) {
            member.pid = None;
            if name != MAIN {
                member.session.end(exit);
            }
        }
    }

    /// Hangs up on the commands whose clients have gone, and returns whether the main session's has. Once the task
    /// `is_ending`, this hangs up on all but the main one, since a shell ignores SIGTERM and would use up the grace.
    pub fn hang_up_abandoned(&mut self, is_ending: bool) -> bool {
        if let Some(main) = self.members.get(MAIN).filter(|main| is_ending && !self.is_ending && main.pid.is_some()) {
            main.session
                .add_output(Stream::Stderr, b"\r\nneap: this job is being stopped, and is killed after its grace\r\n");
        }
        self.is_ending |= is_ending;
        // A step ends with its client, so it shows that an allocation is in use, even while the coordinator is down.
        if let Some(main) = self.members.get(MAIN).filter(|main| !main.session.has_output && !self.steps.is_empty()) {
            main.session.note_client();
        }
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
