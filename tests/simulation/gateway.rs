//! The real gateway, on the simulated network.

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::Rc;

use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use neap_coordinator::platform::Arrival as ToCoordinator;
use neap_gateway::platform::{Arrival, Bus, Network, Stream};
use neap_protocol::codec;
use neap_protocol::routes::{GatewayName, GatewayReport};
use neap_protocol::wire::subject;
use tokio::io::DuplexStream;
use tokio::sync::{mpsc, oneshot};
use tokio::task::spawn_local;

use crate::world::{Service, World};
use crate::{coordinator, replica};

pub struct Gateway {
    pub name: GatewayName,
    pub service: Service,
    pub starts: Cell<u32>,
    pub follows_nodes: Cell<bool>,
    inbox: RefCell<Option<mpsc::UnboundedSender<Arrival>>>,
    pub listener: RefCell<Option<mpsc::UnboundedSender<DuplexStream>>>,
}

impl Gateway {
    pub fn new(at: usize) -> Self {
        let (service, starts, follows_nodes, inbox, listener) = Default::default();
        Self { name: format!("g{at}").try_into().unwrap(), service, starts, follows_nodes, inbox, listener }
    }
}

pub fn send(world: &Rc<World>, from: &Service, at: usize, message: Arrival) {
    world.send(&[from, &world.gateways[at].service], move |world| {
        world.gateways[at].inbox.borrow().iter().for_each(|inbox| drop(inbox.send(message.clone())));
    });
}

pub fn start(world: &Rc<World>, at: usize) {
    let (host, world) = (&world.gateways[at], world.clone());
    let ((inbox, arrivals), (listener, mut clients)) = (mpsc::unbounded_channel(), mpsc::unbounded_channel());
    let (dialer, mut dials) = mpsc::unbounded_channel();
    host.starts.set(host.starts.get() + 1);
    host.follows_nodes.set(false);
    host.inbox.replace(Some(inbox));
    host.listener.replace(Some(listener));
    let (run, url) = (format!("g{at}-{}", host.starts.get()), format!("http://g{at}"));
    let gateway = neap_gateway::Gateway::new(Default::default(), 1, Box::new(Dialer(dialer))).unwrap();
    // A frozen process's connections are still made.
    let network = world.clone();
    spawn_local(async move {
        while let Some(dial) = dials.recv().await {
            spawn_local(replica::accept(network.clone(), dial));
        }
    });
    host.service.start(async move {
        let mut connections = FuturesUnordered::new();
        let serving = async {
            loop {
                tokio::select! {
                    biased;
                    Some(()) = connections.next() => {}
                    Some(client) = clients.recv() => connections.push(gateway.clone().serve([10, 0, 0, 1].into(), client)),
                }
            }
        };
        gateway.link(&mut Link { world: world.clone(), at, arrivals }, run, url, serving).await.unwrap();
    });
}

struct Link {
    world: Rc<World>,
    at: usize,
    arrivals: mpsc::UnboundedReceiver<Arrival>,
}

impl Bus for Link {
    async fn next(&mut self) -> Arrival {
        self.arrivals.recv().await.expect("only a new start replaces the inbox")
    }

    async fn publish(&self, report: &GatewayReport) {
        let host = &self.world.gateways[self.at];
        let (subject, body) = (subject::gateway(&host.name), bytes::Bytes::from(codec::encode(report)));
        let arrival = move || ToCoordinator::GatewayReport { subject: subject.clone(), body: body.clone() };
        coordinator::send_to_all(&self.world, &host.service, arrival);
    }

    async fn follow_nodes(&mut self, is_wanted: bool) -> anyhow::Result<()> {
        self.world.gateways[self.at].follows_nodes.set(is_wanted);
        Ok(())
    }
}

/// An attempt to connect to a replica. Dropping `connected` refuses it.
pub struct Dial {
    pub address: String,
    pub port: u16,
    pub connected: oneshot::Sender<DuplexStream>,
}

/// The gateway's tasks must be `Send`, and the world is not, so they reach it through a channel.
struct Dialer(mpsc::UnboundedSender<Dial>);

impl Network for Dialer {
    fn connect<'a>(&'a self, address: &'a str, port: u16) -> BoxFuture<'a, io::Result<Box<dyn Stream>>> {
        let (connected, connection) = oneshot::channel();
        let _ = self.0.send(Dial { address: address.to_owned(), port, connected });
        Box::pin(async { Ok(Box::new(connection.await.or(Err(io::ErrorKind::ConnectionRefused))?) as Box<dyn Stream>) })
    }
}
