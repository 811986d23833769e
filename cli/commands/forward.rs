//! `forward`: carries connections from ports of this machine to a job's.

use std::io::{self, ErrorKind};
use std::net::Ipv4Addr;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use futures_util::stream::{self, StreamExt};
use neap_client::console::StopSignals;
use neap_client::{RelayInput, RelayOutput};
use neap_protocol::api::{JobDetail, JobView};
use neap_protocol::session::Action;
use neap_service::listeners;
use neap_spec::ids::TaskId;
use serde_json::json;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::time::sleep;

use super::Context;
use super::control::describe_end;
use super::interactive::{job_to_enter, lowest_running, running_task};
use super::progress::ProgressReporter;
use super::session::Session;
use super::submit::as_if_killed_by;
use crate::args::{ForwardOptions, Ports};
use crate::print;

/// How long connections get to deliver what an ended job sent last.
const LAST_OUTPUT_TIMEOUT: Duration = Duration::from_secs(5);
/// The pause after a failed `accept`, which means that this process is out of files.
const ACCEPT_RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// Where connections go now: a task, and its port for each listener.
type Target = (TaskId, Vec<u16>);

pub async fn run(context: &Context, ForwardOptions { job, ports, rank }: ForwardOptions) -> Result<ExitCode> {
    let detail = job_to_enter(context, &job).await?;
    let (label, owner) = (detail.job.label(), &detail.job.user);
    ensure!(
        context.client.status().await?.user == *owner,
        "job {label} is {owner}'s, and only they may reach its ports"
    );
    let mut listeners = Vec::new();
    for Ports { local, .. } in &ports {
        listeners.push(listen(*local).await?);
    }
    running_task(context, detail.clone(), rank).await?;
    let mut signals = StopSignals::listen()?;
    for (listener, Ports { remote, .. }) in listeners.iter().zip(&ports) {
        let address = listener.local_addr()?;
        print::note(format!("forwarding {address} to port {remote} of job {label}; Ctrl-C stops"));
        context.show(&json!({ "address": address, "port": remote }), |_| print::line(address))?;
    }
    let remote = async |_| Ok(Some(ports.iter().map(|each| each.remote).collect()));
    tokio::select! {
        ended = until_finished(context, detail, rank, &listeners, remote) => print::note(describe_end(&ended?)),
        signal = signals.next() => return Ok(as_if_killed_by(signal)),
    }
    Ok(ExitCode::SUCCESS)
}

pub async fn listen(port: u16) -> Result<TcpListener> {
    let listening = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await;
    listening.with_context(|| format!("cannot listen on port {port} of this machine; choose another, or 0 for any"))
}

/// Forwards connections until the job ends. It follows the job to a new task, whose ports it asks `ports_of` for. That
/// returns `None` if the task ends first.
pub async fn until_finished(
    context: &Context,
    mut detail: JobDetail,
    rank: Option<u32>,
    listeners: &[TcpListener],
    mut ports_of: impl AsyncFnMut(TaskId) -> Result<Option<Vec<u16>>>,
) -> Result<JobView> {
    let (target, has_ended) = (watch::Sender::new(None), watch::Sender::new(false));
    let follow = async {
        let (mut reporter, mut current) = (ProgressReporter::default(), None);
        while !detail.job.state.is_finished() {
            reporter.report(context, &detail.job).await;
            if !detail.tasks.iter().any(|task| Some(task.id) == current && task.exit.is_none()) {
                target.send_replace(None);
                current = lowest_running(&detail, rank).map(|task| task.id);
                if let Some(task) = current {
                    target.send_replace(ports_of(task).await?.map(|ports| (task, ports)));
                }
            }
            detail = context.client.next_change(&detail).await?;
        }
        anyhow::Ok(detail.job)
    };
    let arrivals = listeners.iter().enumerate().map(|(at, listener)| {
        Box::pin(stream::unfold((), move |()| async move { Some(((at, accept(listener).await), ())) }))
    });
    let mut ending = has_ended.subscribe();
    let arrivals = stream::select_all(arrivals).take_until(ending.wait_for(|has_ended| *has_ended));
    let mut serving = std::pin::pin!(arrivals.for_each_concurrent(None, async |(at, local)| {
        if let Err(error) = serve(context, target.subscribe(), at, local).await {
            print::note(format!("a connection failed: {error:#}"));
        }
    }));
    let job = tokio::select! {
        job = follow => job?,
        () = &mut serving => unreachable!("connections arrive until the job has ended"),
    };
    has_ended.send_replace(true);
    let _ = tokio::time::timeout(LAST_OUTPUT_TIMEOUT, serving).await;
    Ok(job)
}

async fn accept(listener: &TcpListener) -> TcpStream {
    loop {
        match listener.accept().await {
            Ok((connection, _)) => return connection,
            Err(_) => sleep(ACCEPT_RETRY_INTERVAL).await,
        }
    }
}

async fn serve(
    context: &Context,
    mut target: watch::Receiver<Option<Target>>,
    at: usize,
    local: TcpStream,
) -> Result<()> {
    // Whatever ends the connection early then resets it, so that nobody takes a part for the whole.
    local.set_zero_linger().and_then(|()| local.set_nodelay(true))?;
    let Ok(peer) = local.peer_addr() else { return Ok(()) };
    // On a shared machine, every user can connect to loopback.
    let owner = listeners::connection_owner(peer.port(), local.local_addr()?.port());
    let is_allowed = owner.is_some_and(|uid| uid == 0 || uid == nix::unistd::geteuid().as_raw());
    ensure!(is_allowed, "it was closed already, or is from another user of this machine");
    let (task, ports) = target.wait_for(Option::is_some).await?.clone().context("the job has no task")?;
    let session = Session::new(context, task);
    session.send(&Action::Connect { port: ports[at] }).await?;
    let (input, output) = session.stream().await?;
    match carry(input, output, local).await {
        // A browser hangs up whenever it likes.
        Err(error)
            if matches!(error.kind(), ErrorKind::ConnectionReset | ErrorKind::BrokenPipe | ErrorKind::NotConnected) =>
        {
            Ok(())
        }
        outcome => Ok(outcome?),
    }
}

/// Each direction may end before the other.
async fn carry(mut input: RelayInput, mut output: RelayOutput, mut local: TcpStream) -> io::Result<()> {
    let (reader, writer) = local.split();
    let received = watch::Sender::new(false);
    let sending = async {
        input.send_all(reader).await?;
        let mut received = received.subscribe();
        tokio::select! {
            _ = received.wait_for(|is_whole| *is_whole) => Ok(()),
            never = input.keep_alive() => match never {},
        }
    };
    let receiving = async { output.copy_to(writer).await.map(|()| _ = received.send_replace(true)) };
    let outcome = tokio::try_join!(receiving, sending).map(drop);
    if *received.borrow() {
        rustix::net::sockopt::set_socket_linger(&local, None)?;
    }
    outcome
}
