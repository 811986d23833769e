//! A simulated model server. It speaks real HTTP, dies at once on SIGTERM, and records each request that visits it.

use std::cell::Cell;
use std::convert::Infallible;
use std::future::pending;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::{self, LocalBoxStream, StreamExt};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use model_stand_in::{Model, Server};
use neap_protocol::wire::{Assignment, Health, Role};
use neap_spec::ids::TaskId;
use neap_spec::program::Program;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use crate::agent::Message;
use crate::gateway::Dial;
use crate::machine::Machine;
use crate::world::World;

/// How soon a connection closes when its process has ended.
const TICK: Duration = Duration::from_millis(40);

type Reply = Response<StreamBody<LocalBoxStream<'static, Result<Frame<Bytes>, Infallible>>>>;

/// Each passes the health check.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Flaw {
    /// It passes the gateway's probe too, and exits at a client's request.
    Dies,
    /// It passes the probe too, and answers clients with errors.
    FailsClients,
    Errs,
    Hangs,
}

/// One version of a model. Its JSON is the job's command.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Version {
    pub name: String,
    pub number: usize,
    pub is_llama: bool,
    pub flaw: Option<Flaw>,
}

impl Version {
    pub fn model(&self) -> Model {
        let server = if self.is_llama { Server::Llama } else { Server::Vllm };
        Model { version: format!("{} {}", self.name, self.number), server }
    }
}

pub struct Replica {
    pub task: TaskId,
    at: usize,
    port: u16,
    pub version: Version,
    pub flaw: Cell<Option<Flaw>>,
    pub ready_at: Instant,
    pause: Duration,
}

/// One replica's part in a reply.
#[derive(Clone, Debug)]
pub struct Visit {
    pub task: TaskId,
    pub version: usize,
    pub left_at: Instant,
    /// Whether the replica was alive and well when the request left it.
    pub was_well: bool,
}

/// Records a visit when it ends.
struct Stay {
    world: Rc<World>,
    replica: Rc<Replica>,
    call: Option<String>,
}

impl Drop for Stay {
    fn drop(&mut self) {
        let Self { world, replica, call } = self;
        let was_well = replica.is_alive(world) && replica.flaw.get().is_none();
        let visit = Visit { task: replica.task, version: replica.version.number, left_at: Instant::now(), was_well };
        call.take().into_iter().for_each(|call| world.serving.borrow_mut().visit(call, visit.clone()));
    }
}

impl Replica {
    /// Returns `None` for a task that serves nothing.
    pub fn start(world: &World, at: usize, assignment: &Assignment, program: &Program) -> Option<Rc<Self>> {
        let Role::Replica { port, part, .. } = &assignment.role else { return None };
        let version: Version = serde_json::from_str(&program.command[0].lossy()).ok()?;
        part.as_ref().is_none_or(|part| part.rank == 0).then(|| {
            let (ready_at, pause) = (Instant::now() + world.milliseconds(0..=3_000), world.milliseconds(50..=300));
            Rc::new(Self {
                task: assignment.task,
                at,
                port: *port,
                flaw: version.flaw.into(),
                version,
                ready_at,
                pause,
            })
        })
    }

    pub fn health(&self) -> Health {
        Health { ready: self.ready_at <= Instant::now(), ..Health::default() }
    }

    fn machine<'a>(&self, world: &'a World) -> &'a Machine {
        &world.machines[self.at]
    }

    fn is_alive(&self, world: &World) -> bool {
        self.machine(world).processes(world).contains_key(&self.task)
    }

    pub fn crash(&self, world: &World) {
        let machine = self.machine(world);
        if let Some(process) = machine.processes(world).get_mut(&self.task) {
            process.finishes_at = Some(Instant::now());
        }
        // The agent looks at its tasks whenever it wakes.
        machine.inbox.borrow().iter().for_each(|inbox| drop(inbox.try_send(Message::RollCall)));
    }

    async fn answer(self: Rc<Self>, world: Rc<World>, request: Request<Incoming>) -> hyper::Result<Reply> {
        let is_listing = request.uri().path() == "/v1/models";
        let asked: Value = serde_json::from_slice(&request.collect().await?.to_bytes()).unwrap_or_default();
        let call = asked["user"].as_str().map(str::to_owned);
        let error = |status, message: &str| (status, vec![json!({"error": {"message": message}}).to_string()]);
        let (status, pieces) = match self.flaw.get() {
            _ if is_listing => (200, vec![json!({"data": [{"id": self.version.name}]}).to_string()]),
            _ if asked["model"] != *self.version.name => error(404, "no such model"),
            Some(Flaw::Errs) => error(500, "the engine is dead"),
            Some(Flaw::FailsClients) if call.is_some() => error(500, "the engine is dead"),
            _ => match self.version.model().reply(&asked, &format!("reply-{}", world.number(0..=u64::MAX))) {
                Ok(pieces) => (200, pieces),
                Err(problem) => error(400, problem),
            },
        };
        if call.is_some() && self.flaw.get() == Some(Flaw::Dies) {
            self.crash(&world);
        }
        let kind = if pieces.len() > 1 { "text/event-stream" } else { "application/json" };
        let mut head = Response::builder().status(status).header("content-type", kind);
        let stay = Rc::new(Stay { world, replica: self, call });
        if let [whole] = &pieces[..] {
            head = head.header("content-length", whole.len());
            stay.work(is_listing).await;
        }
        let send = move |piece: String| {
            let stay = stay.clone();
            async move {
                stay.work(is_listing).await;
                Ok(Frame::data(piece.into()))
            }
        };
        Ok(head.body(StreamBody::new(stream::iter(pieces).then(send).boxed_local())).unwrap())
    }
}

impl Stay {
    /// Waits until the replica has its next piece, and the network lets it through.
    async fn work(&self, is_listing: bool) {
        let Self { world, replica, call } = self;
        // The gateway's own requests are short.
        sleep(if call.is_some() { replica.pause } else { replica.pause / 10 }).await;
        replica.machine(world).agent.cut_off.end().await;
        if !replica.is_alive(world) || replica.flaw.get() == Some(Flaw::Hangs) && !is_listing {
            pending().await
        }
    }
}

pub fn all(world: &World) -> Vec<Rc<Replica>> {
    let on = |machine: &Machine| machine.processes(world).values().filter_map(|each| each.replica.clone()).collect();
    world.machines.iter().flat_map::<Vec<_>, _>(on).collect()
}

/// Serves one connection, for whichever replica has the port by now.
pub async fn accept(world: Rc<World>, Dial { address, port, connected }: Dial) {
    let at = world.machines.iter().position(|machine| machine.hardware.address == address).unwrap();
    let machine = &world.machines[at];
    machine.agent.cut_off.end().await;
    let listens = |replica: &Rc<Replica>| (replica.at, replica.port) == (at, port) && replica.health().ready;
    let Some(replica) = all(&world).into_iter().find(listens) else { return };
    let ((near, far), boots) = (tokio::io::duplex(16 << 10), machine.boots.get());
    let service = service_fn(|request| replica.clone().answer(world.clone(), request));
    let connection = hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(near), service);
    let until_closed = async {
        while replica.is_alive(&world) {
            sleep(TICK).await;
        }
        // A node that loses power closes nothing.
        if machine.boots.get() != boots {
            sleep(world.milliseconds(0..=20_000)).await;
        }
        machine.agent.cut_off.end().await;
    };
    if connected.send(far).is_ok() {
        tokio::select! {
            biased;
            _ = connection => {}
            () = until_closed => {}
        }
    }
}
