//! The real engine, on a platform whose store is a list at the far end of the simulated network.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use neap_coordinator::platform::{AppendError, Arrival, Platform, Span, StorageError};
use neap_coordinator::{Engine, Handle, Settings};
use neap_gateway::platform::Arrival as ToGateway;
use neap_protocol::wire::subject;
use neap_spec::units::Time;
use tokio::sync::mpsc;
use tokio::time::{sleep, sleep_until, timeout};

use crate::agent::Message;
use crate::gateway;
use crate::world::{Service, Until, World};

const TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Store {
    /// Sequence 1 is at index 0.
    entries: Vec<Bytes>,
    purged: u64,
    pub archive: Vec<Bytes>,
    pub down: Until,
    pub full: Until,
    last_writer: Option<usize>,
    /// How often NATS has been restarted, which drops the requests that are on their way.
    restarts: u32,
    /// The administrator keeps the coordinators stopped.
    pub is_restoring: bool,
}

#[derive(Default)]
pub struct Coordinator {
    pub service: Service,
    pub clock_error: Cell<u64>,
    pub inbox: RefCell<Option<mpsc::Sender<Arrival>>>,
    pub handle: RefCell<Option<Handle>>,
}

pub fn start(world: &Rc<World>, at: usize) {
    if world.store.borrow().is_restoring {
        return;
    }
    world.coordinators[at].service.kill();
    let (coordinator, (inbox, arrivals)) = (&world.coordinators[at], mpsc::channel(64));
    let settings = Settings {
        authority: neap_service::tunnel::Authority::from_seed(&[0; 32]).into(),
        credentials: Default::default(),
        idle_after: Duration::from_secs(300),
        address: format!("c{at}"),
        silent_after: Duration::from_secs(4),
        snapshot_every: world.number(100_000..=600_000),
        archive_after: world.milliseconds(2_000..=60_000),
    };
    let (engine, handle) = Engine::new(Link::new(world, at), arrivals, settings);
    coordinator.inbox.replace(Some(inbox));
    coordinator.handle.replace(Some(handle));
    coordinator.service.start(async { panic!("a coordinator stopped for no cause: {}", engine.run().await) });
}

pub fn send_to_all(world: &Rc<World>, from: &Service, arrival: impl Fn() -> Arrival + Clone + 'static) {
    for (at, coordinator) in world.coordinators.iter().enumerate().filter(|_| !world.store.borrow().down.holds()) {
        let arrival = arrival.clone();
        world.send(&[from, &coordinator.service], move |world| {
            world.coordinators[at].inbox.borrow().as_ref().map(|inbox| inbox.try_send(arrival()));
        });
    }
}

#[derive(Clone)]
pub struct Link {
    world: Rc<World>,
    at: usize,
}

impl Link {
    pub fn new(world: &Rc<World>, at: usize) -> Self {
        Self { world: world.clone(), at }
    }

    /// Sends a request to the store. It may arrive twice, or after the timeout, and its reply may be lost.
    async fn call<R: 'static>(&self, serve: impl Fn(&World, &mut Store) -> R + Clone + 'static) -> Option<R> {
        let (at, (reply, mut replies)) = (self.at, mpsc::unbounded_channel());
        let restarts = self.world.store.borrow().restarts;
        self.world.send(&[&self.world.coordinators[at].service], move |world| {
            if !world.store.borrow().down.holds() && world.store.borrow().restarts == restarts {
                let answer = serve(world, &mut world.store.borrow_mut());
                let _ = reply.send((world.arrivals(&[&world.coordinators[at].service]).pop(), answer));
            }
        });
        let first_reply = async {
            while let Some((arrival, answer)) = replies.recv().await {
                if let Some(arrival) = arrival {
                    sleep_until(arrival).await;
                    return answer;
                }
            }
            std::future::pending().await
        };
        timeout(TIMEOUT, first_reply).await.ok()
    }

    async fn ask<R: 'static>(
        &self,
        serve: impl Fn(&World, &mut Store) -> R + Clone + 'static,
    ) -> Result<R, StorageError> {
        self.call(serve).await.ok_or(StorageError::Unavailable("timed out".into()))
    }
}

impl Store {
    pub fn last(&self) -> u64 {
        self.entries.len() as u64
    }

    /// Restarts NATS for a restore. Unless it `keeps_streams`, it has only the backup's `archive`.
    pub fn restart(&mut self, keeps_streams: bool, archive: Vec<Bytes>) {
        self.restarts += 1;
        if !keeps_streams {
            (self.entries, self.purged, self.archive) = (Vec::new(), 0, archive);
        }
    }

    /// The last sequence, as a server that lags a little may see it.
    fn last_seen(&self, world: &World) -> u64 {
        let lag = if world.chance(world.fault_rate.get()) { world.number(1..=3) } else { 0 };
        self.last().saturating_sub(lag)
    }
}

impl Platform for Link {
    const MAX_PART_BYTES: usize = 1500;

    async fn append(&self, after: u64, entry: Bytes) -> Result<(), AppendError> {
        let (at, is_stored) = (self.at, Rc::new(Cell::new(false)));
        let stored = is_stored.clone();
        let append = move |world: &World, store: &mut Store| {
            if store.last() != after {
                world.note("append refused, overtaken", format_args!("c{at} after {after}"));
                return Err(AppendError::Overtaken);
            }
            if store.full.holds() {
                world.note("append refused, full", format_args!("c{at}"));
                return Err(AppendError::Full("simulated".into()));
            }
            if store.last_writer.replace(at).is_some_and(|last| last != at) {
                world.note("takeover", format_args!("c{at} after {after}"));
            }
            store.entries.push(entry.clone());
            stored.set(true);
            Ok(())
        };
        self.call(append).await.unwrap_or_else(|| {
            if is_stored.get() {
                self.world.note("append stored, reply lost", format_args!("c{at} after {after}"));
            }
            Err(AppendError::Unknown("timed out".into()))
        })
    }

    async fn read(&self, sequence: u64) -> Result<Option<Bytes>, StorageError> {
        let read = move |world: &World, store: &mut Store| {
            let is_there = sequence > store.purged && sequence <= store.last_seen(world);
            is_there.then(|| store.entries[sequence as usize - 1].clone())
        };
        self.ask(read).await
    }

    async fn span(&self) -> Result<Span, StorageError> {
        self.ask(|world, store| Span { first: store.purged + 1, last: store.last_seen(world) }).await
    }

    async fn purge(&self, before: u64) -> Result<(), StorageError> {
        self.world.note("purge", before);
        self.ask(move |_, store| store.purged = store.purged.max(before - 1)).await
    }

    async fn append_page(&self, _: u64, page: Bytes) -> Result<(), StorageError> {
        self.ask(move |_, store| store.archive.push(page.clone())).await
    }

    /// No job here is rerun, so the variables are never read.
    async fn store_variables(&self, _: &str, _: Bytes) -> Result<(), StorageError> {
        self.ask(|_, _| ()).await
    }

    async fn publish(&self, subject: String, body: Bytes) {
        let world = &self.world;
        for (at, machine) in world.machines.iter().enumerate().filter(|_| !world.store.borrow().down.holds()) {
            let message = match subject.strip_prefix("neap.commands.").or(subject.strip_prefix("neap-programs.")) {
                Some(node) if node == machine.name.as_str() => Message::List(body.clone()),
                None if subject == subject::ROLL_CALL => Message::RollCall,
                _ => continue,
            };
            world.send(&[&world.coordinators[self.at].service, &machine.agent], move |world| {
                world.machines[at].inbox.borrow().iter().for_each(|inbox| drop(inbox.try_send(message.clone())));
            });
        }
        for (at, gateway) in world.gateways.iter().enumerate().filter(|_| !world.store.borrow().down.holds()) {
            let message = match &*subject {
                subject::ROLL_CALL => ToGateway::RollCall,
                _ if subject == subject::routes(&gateway.name) => ToGateway::Routes(body.clone()),
                _ => continue,
            };
            gateway::send(world, &world.coordinators[self.at].service, at, message);
        }
    }

    fn in_background(&self, work: impl FnOnce() + Send + 'static) {
        let delay = self.world.milliseconds(0..=3_000);
        tokio::task::spawn_local(async move {
            sleep(delay).await;
            work();
        });
    }

    fn wall_clock(&self) -> Time {
        Time(1_800_000_000_000 + self.world.coordinators[self.at].clock_error.get()) + self.world.began.elapsed()
    }

    fn random_id(&self) -> String {
        format!("{:016x}", self.world.number(0..=u64::MAX))
    }
}
