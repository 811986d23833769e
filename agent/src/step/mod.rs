//! The step daemon, which runs one step's processes on one node.
//!
//! The shim starts it as the job's user, in the job's sandbox, so it holds no privilege. It takes one TLS connection, from
//! the client whose key it was given, and exits once every process below it is gone. Its standard input carries the
//! [`Plan`], and then the shim's orders.

mod connection;
mod image;
mod mpi;
mod processes;
mod streams;

use std::io::{self, Write};
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::{Result, bail};
pub use image::ImagePlan;
use neap_protocol::codec;
use neap_protocol::step::Daemon;
use neap_protocol::step::stream::Order;
use neap_protocol::tunnel::Fingerprint;
use neap_service::frames;
use neap_service::tunnel::Identity;
use neap_spec::text::OsText;
use processes::Processes;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncRead;
use tokio::net::unix::pipe;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

use crate::shim::Stage;

const DEVICES: &str = "CUDA_VISIBLE_DEVICES";
/// The variables that list a task's GPUs, in the same order.
const GPU_LISTS: [&str; 2] = [DEVICES, "NEAP_GPU_UUIDS"];
/// How long a step keeps its room for a client that does not connect.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Serialize, Deserialize)]
pub struct Plan {
    pub client: Fingerprint,
    pub address: String,
    pub grace: Duration,
    pub images: ImagePlan,
}

/// Narrows the variables that list GPUs to the ones at these positions.
pub fn keep_gpus(variables: &mut [(OsText, OsText)], positions: &[u32]) {
    for (_, list) in variables.iter_mut().filter(|(name, _)| GPU_LISTS.contains(&&*name.lossy())) {
        let all: Vec<&[u8]> = list.0.split(|&byte| byte == b',').filter(|gpu| !gpu.is_empty()).collect();
        *list = OsText(Vec::from_iter(positions.iter().filter_map(|&at| all.get(at as usize).copied())).join(&b','));
    }
}

/// The variables that the shim has given this daemon, which describe the task.
fn own_variables() -> Vec<(OsText, OsText)> {
    let own = std::env::vars_os().filter(|(name, _)| name != Stage::VARIABLE);
    own.map(|(name, value)| (name.into(), value.into())).collect()
}

pub fn run() -> Result<()> {
    nix::sys::prctl::set_child_subreaper(true)?;
    nix::sys::prctl::set_name(c"neap-step")?;
    // With one thread, the processes can be forked.
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(serve())
}

async fn serve() -> Result<()> {
    let (mut terminated, mut child_exited) = (signal(SignalKind::terminate())?, signal(SignalKind::child())?);
    let mut shim = pipe::Receiver::from_owned_fd(io::stdin().as_fd().try_clone_to_owned()?)?;
    let Plan { client, address, grace, images } = frames::read(&mut shim).await?;
    let (sender, mut orders) = mpsc::channel(16);
    tokio::spawn(pass_orders(shim, sender.clone()));
    let (identity, listener) = (Identity::generate(), connection::listen(&address)?);
    announce(listener.local_addr()?.port(), identity.fingerprint())?;
    let (from_client, to_client, launch) = tokio::select! {
        accepted = tokio::time::timeout(CONNECT_TIMEOUT, connection::accept(listener, &identity, client)) => accepted??,
        _ = terminated.recv() => bail!("the job is stopping"),
        () = async { while !matches!(orders.recv().await, Some(Order::Stop)) {} } => bail!("the step was given up"),
    };
    let client_gone = tokio::spawn(pass_orders(from_client, sender));
    let (events, unsent) = mpsc::channel(16);
    let sending = tokio::spawn(connection::send_events(to_client, unsent));
    let mut early_orders = Vec::new();
    let image = tokio::select! {
        image = images.prepare(&launch, &mut orders, &mut early_orders, &events) => image,
        _ = terminated.recv() => Err("the job is stopping".to_owned()),
    };
    let mut processes = Processes::start(launch, &image, grace, events)?;
    early_orders.into_iter().for_each(|order| processes.obey(order));
    while !processes.reap() {
        tokio::select! {
            Some(order) = orders.recv() => processes.obey(order),
            _ = terminated.recv() => processes.obey(Order::Stop),
            _ = child_exited.recv() => {}
            () = processes.kill_when_due() => {}
        }
    }
    drop((processes, orders, image));
    sending.await?;
    // Closing first could reset the connection, and lose the last output.
    Ok(client_gone.await?)
}

/// Tells the shim where this daemon listens, and closes standard output to show that it has finished.
fn announce(port: u16, key: Fingerprint) -> io::Result<()> {
    let names = std::env::var(DEVICES).unwrap_or_default();
    let gpus = (0..).zip(names.split_terminator(',')).map(|(at, name)| name.parse().unwrap_or(at)).collect();
    io::stdout().write_all(&codec::encode(&Daemon { port, key, gpus }))?;
    io::stdout().flush()?;
    Ok(nix::unistd::dup2_stdout(io::stderr())?)
}

/// Passes on the orders of the client or the shim. The step is stopped if either goes away.
async fn pass_orders(mut source: impl AsyncRead + Unpin, orders: mpsc::Sender<Order>) {
    while let Ok(order) = frames::read(&mut source).await {
        let _ = orders.send(order).await;
    }
    let _ = orders.send(Order::Stop).await;
}
