//! What all the simulated parts share: randomness, the network, and services that can be frozen or killed.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fmt::Display;
use std::future::poll_fn;
use std::ops::RangeInclusive;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use tokio::task::{AbortHandle, spawn_local};
use tokio::time::{Instant, sleep, sleep_until};

use crate::coordinator::{Coordinator, Store};
use crate::gateway::Gateway;
use crate::invariants::History;
use crate::machine::Machine;
use crate::replies::ServingHistory;

/// How long after a fault has ended its effects may last.
const AFTERMATH: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, PartialEq)]
pub enum Scenario {
    Jobs,
    /// Also gateways, and models that are called and updated.
    Serving,
    /// Jobs, and restores from backups.
    Restores,
}

pub struct World {
    random: RefCell<Rng>,
    pub began: Instant,
    is_verbose: bool,
    pub counts: RefCell<BTreeMap<&'static str, u64>>,
    /// The probability that a message is dropped. It is equally likely to be repeated, and to be seconds late.
    pub fault_rate: Cell<f64>,
    pub store: RefCell<Store>,
    pub coordinators: Vec<Coordinator>,
    pub machines: Vec<Machine>,
    pub gateways: Vec<Gateway>,
    pub history: RefCell<History>,
    pub serving: RefCell<ServingHistory>,
    /// When the last fault of a service, a node or the network ends.
    troubled_until: Cell<Option<Instant>>,
}

/// A condition that holds until some time.
pub struct Until(Cell<Instant>);

impl Default for Until {
    fn default() -> Self {
        Self(Cell::new(Instant::now()))
    }
}

impl Until {
    pub fn set(&self, length: Duration) {
        self.0.set(Instant::now() + length);
    }

    pub fn holds(&self) -> bool {
        Instant::now() < self.0.get()
    }

    pub async fn end(&self) {
        while self.holds() {
            sleep_until(self.0.get()).await;
        }
    }
}

/// A service's process, which can be cut off, frozen or killed.
#[derive(Default)]
pub struct Service {
    pub cut_off: Until,
    pub frozen: Rc<Until>,
    running: RefCell<Option<AbortHandle>>,
}

impl Service {
    pub fn is_running(&self) -> bool {
        self.running.borrow().is_some()
    }

    /// Starts the service. While it is frozen it is not polled, so it stops at whichever await it has reached.
    pub fn start(&self, life: impl Future<Output = ()> + 'static) {
        let frozen = self.frozen.clone();
        frozen.set(Duration::ZERO);
        let life = async move {
            let (mut life, mut thaw) = (pin!(life), pin!(sleep(Duration::ZERO)));
            poll_fn(|context| {
                if !frozen.holds() {
                    return life.as_mut().poll(context);
                }
                thaw.as_mut().reset(frozen.0.get());
                thaw.as_mut().poll(context)
            })
            .await;
        };
        self.running.replace(Some(spawn_local(life).abort_handle()));
    }

    pub fn kill(&self) {
        self.running.take().inspect(|running| running.abort());
    }
}

impl World {
    pub fn new(scenario: Scenario, seed: u64, is_verbose: bool) -> Rc<Self> {
        let mut random = Rng::with_seed(seed);
        let coordinators = (0..random.usize(1..=3)).map(|_| Coordinator::default()).collect();
        // Models fill a small cluster, so that training squeezes them.
        let (nodes, gpus, gateways) = match scenario {
            Scenario::Jobs | Scenario::Restores => (2..=9, 1..=4, 0),
            Scenario::Serving => (3..=4, 2..=3, random.usize(1..=2)),
        };
        let machines = (0..random.usize(nodes)).map(|at| Machine::new(at, random.u32(gpus.clone()))).collect();
        Rc::new(Self {
            random: random.into(),
            began: Instant::now(),
            is_verbose,
            counts: RefCell::default(),
            fault_rate: Cell::new(0.0),
            store: RefCell::default(),
            coordinators,
            machines,
            gateways: (0..gateways).map(Gateway::new).collect(),
            history: RefCell::default(),
            serving: RefCell::default(),
            troubled_until: Cell::new(None),
        })
    }

    pub fn note_trouble(&self, length: Duration) {
        self.troubled_until.set(self.troubled_until.get().max(Some(Instant::now() + length + AFTERMATH)));
    }

    pub fn has_been_troubled_since(&self, since: Instant) -> bool {
        self.fault_rate.get() > 0.0 || self.troubled_until.get().is_some_and(|until| since < until)
    }

    pub fn is_troubled(&self) -> bool {
        self.has_been_troubled_since(Instant::now())
    }

    pub fn chance(&self, probability: f64) -> bool {
        self.random.borrow_mut().f64() < probability
    }

    pub fn number(&self, range: RangeInclusive<u64>) -> u64 {
        self.random.borrow_mut().u64(range)
    }

    pub fn index(&self, length: usize) -> usize {
        self.random.borrow_mut().usize(..length)
    }

    pub fn milliseconds(&self, range: RangeInclusive<u64>) -> Duration {
        Duration::from_millis(self.number(range))
    }

    pub fn note(&self, what: &'static str, detail: impl Display) {
        *self.counts.borrow_mut().entry(what).or_default() += 1;
        if self.is_verbose {
            println!("{:8.3} {what}: {detail}", self.began.elapsed().as_secs_f64());
        }
    }

    /// When each copy of a message arrives. Their delays differ, so messages are reordered.
    pub fn arrivals(&self, ends: &[&Service]) -> Vec<Instant> {
        let fault_rate = self.fault_rate.get();
        let is_lost = ends.iter().any(|end| end.cut_off.holds()) || self.chance(fault_rate);
        let copies = if is_lost { 0 } else { 1 + usize::from(self.chance(fault_rate)) };
        let delay = || if self.chance(fault_rate) { self.milliseconds(20..=12_000) } else { self.milliseconds(0..=6) };
        (0..copies).map(|_| Instant::now() + delay()).collect()
    }

    /// Sends a message, which still arrives if its sender dies meanwhile.
    pub fn send(self: &Rc<Self>, ends: &[&Service], arrive: impl Fn(&Rc<Self>) + Clone + 'static) {
        for at in self.arrivals(ends) {
            let (world, arrive) = (self.clone(), arrive.clone());
            spawn_local(async move {
                sleep_until(at).await;
                arrive(&world);
            });
        }
    }
}
