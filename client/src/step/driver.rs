//! A running step, as its client sees it: events come from the nodes, and input and signals go to them.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::time::Duration;

use anyhow::Result;
use neap_protocol::api::StepNode;
use neap_protocol::step::stream::{Event, Input, Launch, Order, Process, ProcessExit};
use neap_service::frames;
use neap_service::tunnel::pinned::ClientStream;
use neap_spec::text::OsText;
use nix::sys::signal::Signal;
use tokio::io::{ReadHalf, WriteHalf};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use super::output::{Piece, Writer};
use super::pmi::{Caller, World};
use super::{Mpi, Outcome, RunOptions, StopCause};
use crate::console::StopSignals;
use crate::console::terminal::{self, RawMode};

const PASSED_ON: [Signal; 5] = [Signal::SIGUSR1, Signal::SIGUSR2, Signal::SIGALRM, Signal::SIGQUIT, Signal::SIGWINCH];
/// After a signal and the grace, a blocked output or a silent node is waited for this long.
const LAST_WAIT: Duration = Duration::from_secs(5);

/// What a node's connection tells the loop. Output goes straight to the writer.
enum News {
    Exited(ProcessExit),
    InputTaken,
    ImageFound(String),
    Mpi { connection: u32, bytes: Vec<u8> },
    Done,
    Lost(io::Error),
}

struct Driver {
    /// The orders to each node.
    orders: Vec<mpsc::UnboundedSender<Order>>,
    /// The nodes that take input, and those of them that have not confirmed the last piece.
    readers: BTreeSet<usize>,
    behind: BTreeSet<usize>,
    world: World,
    outcome: Outcome,
    stop_at: Option<(Instant, StopCause)>,
    leave_at: Option<Instant>,
    was_interrupted: bool,
}

pub async fn drive(
    nodes: &[StepNode],
    connections: Vec<ClientStream>,
    launches: Vec<Launch>,
    options: RunOptions<'_>,
    grace: Duration,
) -> Result<Outcome> {
    let RunOptions { files, input, label, mut describe_exit, .. } = options;
    let mut signals = StopSignals::listen_with(&PASSED_ON)?;
    let processes = || launches.iter().flat_map(|launch| &launch.processes);
    let has_terminal = processes().any(|process| process.terminal.is_some());
    let keeps_lines_whole = options.keeps_lines_whole && !has_terminal && processes().count() > 1;
    let (pieces, mut written) = Writer::new(files, label, keeps_lines_whole).start();
    let relays_mpi = options.mpi == Mpi::Always || processes().count() > 1;
    let _raw_mode = has_terminal.then(RawMode::enter);
    let takes_input = |process: &Process| process.input == Input::Client || process.terminal.is_some();
    let mut driver = Driver {
        orders: Vec::new(),
        readers: (0..launches.len()).filter(|&at| launches[at].processes.iter().any(takes_input)).collect(),
        behind: BTreeSet::new(),
        world: World::new(&node_of_each_rank(&launches), options.mpi == Mpi::Unwanted),
        outcome: Outcome::default(),
        stop_at: options.time_limit.map(|limit| (Instant::now() + limit, StopCause::TimeLimit)),
        leave_at: None,
        was_interrupted: false,
    };
    // Dropping these closes the connections.
    let mut tasks = JoinSet::new();
    let (tell, mut news) = mpsc::unbounded_channel();
    for (at, (connection, launch)) in connections.into_iter().zip(launches).enumerate() {
        let ((reader, writer), (orders, unsent)) = (tokio::io::split(connection), mpsc::unbounded_channel());
        let _ = orders.send(Order::Start(Box::new(Launch { relays_mpi, ..launch })));
        driver.orders.push(orders);
        tasks.spawn(send_orders(writer, unsent));
        tasks.spawn(read_events(at, reader, pieces.clone(), tell.clone()));
    }
    // Notes have a queue of their own, so that a blocked output does not block the loop.
    let (notes, unwritten) = mpsc::unbounded_channel();
    tasks.spawn(forward(unwritten, pieces));
    let (mut notes, mut live, mut is_written) = (Some(notes), nodes.len(), false);
    let mut digest = None;
    while live > 0 || !is_written {
        tokio::select! {
            Some((at, news)) = news.recv() => match news {
                News::InputTaken => _ = driver.behind.remove(&at),
                // Every node runs the digest that the first one finds.
                News::ImageFound(found) => drop(driver.orders[at].send(Order::PinImage(digest.get_or_insert(found).clone()))),
                News::Mpi { connection, bytes } => driver.serve_mpi((at, connection), &bytes),
                News::Exited(exit) => {
                    let end = Piece::End { rank: exit.rank, note: describe_exit(&exit, &nodes[at]) };
                    let _ = notes.as_ref().map(|notes| notes.send(end));
                    if exit.code != 0 && options.stops_on_failure {
                        driver.stop(StopCause::Failure);
                    }
                    if let Err(failure) = driver.world.end(exit.rank, exit.code != 0) {
                        driver.stop(StopCause::Mpi(failure));
                    }
                    let deadline = options.wait_after_first_exit.map(|wait| Instant::now() + wait);
                    if let Some(at) = deadline.filter(|&at| driver.stop_at.as_ref().is_none_or(|(set, _)| at < *set)) {
                        driver.stop_at = Some((at, StopCause::WaitOver));
                    }
                    driver.outcome.exits.push(exit);
                }
                News::Done | News::Lost(_) => {
                    if let News::Lost(error) = news {
                        driver.lose(&nodes[at], &error);
                    }
                    driver.close(at);
                    live -= 1;
                    notes.take_if(|_| live == 0);
                }
            },
            result = &mut written, if !is_written => {
                is_written = true;
                result?.unwrap_or_else(|error| driver.stop(StopCause::Output(error)));
            }
            bytes = input.next(), if !driver.readers.is_empty() && driver.behind.is_empty() => driver.send_input(bytes),
            signal = signals.next() => driver.take_signal(signal, grace),
            () = at(driver.stop_at.as_ref().map(|(at, _)| *at)), if live > 0 => {
                driver.stop_at.take().into_iter().for_each(|(_, cause)| driver.stop(cause));
            }
            () = at(driver.leave_at) => {
                driver.outcome.stopped = Some(StopCause::Output(io::ErrorKind::TimedOut.into()));
                break;
            }
        }
    }
    Ok(driver.outcome)
}

impl Driver {
    fn order(&self, order: &Order) {
        self.orders.iter().for_each(|node| drop(node.send(order.clone())));
    }

    fn stop(&mut self, cause: StopCause) {
        self.order(&Order::Stop);
        if self.outcome.stopped.is_none() || matches!(cause, StopCause::NodeLost(_) | StopCause::Output(_)) {
            self.outcome.stopped = Some(cause);
        }
    }

    fn serve_mpi(&mut self, caller: Caller, bytes: &[u8]) {
        match self.world.receive(caller, bytes) {
            Ok(replies) => replies.into_iter().for_each(|((node, connection), bytes)| {
                let _ = self.orders[node].send(Order::Mpi { connection, bytes: OsText(bytes) });
            }),
            Err(failure) => self.stop(StopCause::Mpi(failure)),
        }
    }

    fn lose(&mut self, StepNode { node, .. }: &StepNode, error: &io::Error) {
        let cause = match error.kind() {
            io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset => {
                "its processes there were killed".to_owned()
            }
            _ => error.to_string(),
        };
        self.stop(StopCause::NodeLost(format!("the step has lost {node}: {cause}")));
    }

    /// Closes a node's connection, which lets its daemon exit and frees its room.
    fn close(&mut self, at: usize) {
        self.orders[at] = mpsc::unbounded_channel().0;
        self.readers.remove(&at);
        self.behind.remove(&at);
    }

    fn send_input(&mut self, bytes: Option<Vec<u8>>) {
        let order = bytes.map_or(Order::EndOfInput, |bytes| Order::Input(OsText(bytes)));
        self.readers.iter().for_each(|&at| drop(self.orders[at].send(order.clone())));
        match order {
            Order::EndOfInput => self.readers.clear(),
            _ => self.behind.clone_from(&self.readers),
        }
    }

    fn take_signal(&mut self, signal: Signal, grace: Duration) {
        match signal {
            Signal::SIGWINCH => self.order(&Order::Resize(terminal::window())),
            // A second one does not kill, since a stopping job and its script's trap may both send one.
            Signal::SIGTERM | Signal::SIGHUP => {
                self.stop(StopCause::Signal(signal));
                self.leave_at.get_or_insert(Instant::now() + grace + LAST_WAIT);
            }
            Signal::SIGINT if self.was_interrupted => {
                self.order(&Order::Signal(Signal::SIGKILL.to_string()));
                self.leave_at = Some(self.leave_at.map_or(Instant::now() + LAST_WAIT, |_| Instant::now()));
            }
            _ => self.order(&Order::Signal(signal.to_string())),
        }
        if signal == Signal::SIGINT {
            self.was_interrupted = true;
            self.outcome.stopped.get_or_insert(StopCause::Signal(signal));
        }
    }
}

fn node_of_each_rank(launches: &[Launch]) -> Vec<usize> {
    let ranks = launches
        .iter()
        .enumerate()
        .flat_map(|(at, launch)| launch.processes.iter().map(move |process| (process.rank, at)));
    BTreeMap::from_iter(ranks).into_values().collect()
}

async fn at(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => sleep_until(deadline).await,
        None => std::future::pending().await,
    }
}

/// A failed write is not reported, since the reader learns of it too.
async fn send_orders(mut node: WriteHalf<ClientStream>, mut orders: mpsc::UnboundedReceiver<Order>) {
    while let Some(order) = orders.recv().await
        && frames::write(&mut node, &order).await.is_ok()
    {}
}

async fn read_events(
    at: usize,
    mut node: ReadHalf<ClientStream>,
    pieces: mpsc::Sender<Piece>,
    tell: mpsc::UnboundedSender<(usize, News)>,
) {
    let last = loop {
        match frames::read(&mut node).await {
            Ok(Event::Output { rank, stream, bytes }) => {
                // If the writer has failed, the step is being stopped.
                let _ = pieces.send(Piece::Output { rank, stream, bytes: bytes.0 }).await;
            }
            Ok(Event::Exited(exit)) => drop(tell.send((at, News::Exited(exit)))),
            Ok(Event::InputTaken) => drop(tell.send((at, News::InputTaken))),
            Ok(Event::ImageFound(digest)) => drop(tell.send((at, News::ImageFound(digest)))),
            Ok(Event::Mpi { connection, bytes }) => drop(tell.send((at, News::Mpi { connection, bytes: bytes.0 }))),
            Ok(Event::Done) => break News::Done,
            Err(error) => break News::Lost(error),
        }
    };
    let _ = tell.send((at, last));
}

async fn forward(mut notes: mpsc::UnboundedReceiver<Piece>, pieces: mpsc::Sender<Piece>) {
    while let Some(note) = notes.recv().await {
        let _ = pieces.send(note).await;
    }
}
