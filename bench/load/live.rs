//! Thousands of simulated nodes, each with its own key and TLS connection, and a long queue.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bench::{MODEL, environment, mebibytes, mixed_job, node_name};
use futures_util::{StreamExt, TryStreamExt, stream};
use neap_coordinator::keys::{Keys, Role};
use neap_protocol::api::{Member, NodeState, NodeView};
use neap_service::bus::NatsConfig;
use neap_spec::request::JobRequest;
use neap_spec::states::JobState;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::time::{Instant, interval, sleep, timeout};

use crate::api;
use crate::cluster::{Cluster, beside_this_program, wait_until};
use crate::nodes::{self, Counts};
use crate::summarise;

/// The queue keeps every other node full, so the jobs that are timed ask for the GPUs of one that it cannot use.
const SPARE_MODEL: &str = "spare";
const ENDS_A_SECOND: u32 = 200;
const CONNECTING_AT_ONCE: usize = 32;
const SAMPLES: usize = 200;
const QUIET_TIME: Duration = Duration::from_secs(20);

pub async fn run(node_count: usize, pending: usize) -> Result<()> {
    let cluster = &Cluster::start_shared().await?;
    let config: toml::Table = cluster.read("coordinator.toml")?.parse()?;
    let (nats, keys): (NatsConfig, _) =
        (config["nats"].clone().try_into()?, Keys::read(&cluster.path("coordinator/cluster.secret"))?);
    let (counts, (probe, mut commanded)) = (Arc::new(Counts::default()), unbounded_channel());
    let start_node = async |number, model, probe| {
        let (name, file) = (node_name(number), cluster.path(&format!("{number}.creds")));
        std::fs::write(&file, keys.credentials(&Role::Member(Member::Node, name.clone()), &BTreeSet::new()))?;
        nodes::start(&NatsConfig { credentials_file: Some(file), ..nats.clone() }, (name, model), counts.clone(), probe)
            .await
    };
    let mut clients = vec![start_node(0, SPARE_MODEL, Some(probe)).await?];
    wait_until("the first node", async || Ok(count_ready(cluster).await? == 1)).await?;
    summarise("submit to command, empty", time_to_command(cluster, &mut commanded, SAMPLES).await?);

    let (others, began) = (stream::iter(1..node_count).map(|number| start_node(number, MODEL, None)), Instant::now());
    clients.extend(others.buffer_unordered(CONNECTING_AT_ONCE).try_collect::<Vec<_>>().await?);
    println!("{node_count} nodes connected in {:.0?}", began.elapsed());
    // An agent learns this from its commands. Here all share it, so it would have slowed the nodes' first connections.
    neap_service::reconnect::set_cluster_size(node_count.try_into()?);
    wait_until("the nodes", async || Ok(count_ready(cluster).await? == node_count)).await?;
    let (random, began) = (RefCell::new(fastrand::Rng::with_seed(1)), Instant::now());
    let job = || mixed_job(&format!("user-{}", fastrand::usize(..node_count.div_ceil(2))), &mut random.borrow_mut());
    let submits = pending + 4 * node_count;
    api::submit_many(&cluster.administrator()?, submits, job).await?;
    println!("{submits} submits, {:.0} a second", submits as f64 / began.elapsed().as_secs_f64());
    wait_until("the starts", async || Ok(cluster.count_jobs().await?[&JobState::Starting] == 0)).await?;
    sleep(QUIET_TIME).await;
    let jobs = cluster.count_jobs().await?;
    println!(
        "{node_count} simulated nodes, {} jobs running, {} queued",
        jobs[&JobState::Running],
        jobs[&JobState::Queued]
    );

    summarise("submit to command, no job ending", time_to_command(cluster, &mut commanded, SAMPLES).await?);
    measure_use(cluster, "heartbeats alone", sleep(QUIET_TIME)).await?;
    let backing_up = tokio::process::Command::new(beside_this_program("neap")?)
        .arg("backup")
        .arg(cluster.path("backup"))
        .env("NEAP_URL", cluster.socket())
        .output();
    let (backup, times) = tokio::join!(backing_up, time_to_command(cluster, &mut commanded, SAMPLES));
    ensure!(backup?.status.success(), "the backup failed");
    summarise("submit to command, during a backup's snapshot", times?);
    let ending = async {
        let mut ticks = interval(Duration::from_secs(1) / ENDS_A_SECOND);
        loop {
            ticks.tick().await;
            counts.end_a_job();
        }
    };
    let (starts, began) = (counts.starts.load(Relaxed), Instant::now());
    let times = tokio::select! {
        times = measure_use(cluster, "with jobs ending", time_to_command(cluster, &mut commanded, 2 * SAMPLES)) => times??,
        never = ending => never,
    };
    summarise(&format!("submit to command, {ENDS_A_SECOND} jobs ending a second"), times);
    println!(
        "  {:.0} tasks started a second",
        (counts.starts.load(Relaxed) - starts) as f64 / began.elapsed().as_secs_f64()
    );
    sleep(QUIET_TIME).await;
    let jobs = cluster.count_jobs().await?;

    for kills_nats in [false, true] {
        let work = || [&counts.starts, &counts.stops].map(|count| count.load(Relaxed));
        let silences = || cluster.read("coordinator.log").map(|log| log.matches("has fallen silent").count());
        let (before, began) = ((work(), silences()?), Instant::now());
        counts.connections.store(0, Relaxed);
        if kills_nats {
            cluster.kill("nats")?;
        } else {
            futures_util::future::try_join_all(clients.iter().map(|client| client.force_reconnect())).await?;
        }
        wait_until("every node to reconnect", async || Ok(counts.connections.load(Relaxed) >= node_count)).await?;
        time_to_command(cluster, &mut commanded, 1).await?;
        let cause = if kills_nats { "nats-server is killed" } else { "every node drops its connection" };
        println!("{cause}: all are back, and a job starts, in {:.1?}", began.elapsed());
        // Longer than `silent_after`.
        sleep(QUIET_TIME).await;
        ensure!(count_ready(cluster).await? == node_count, "a node is still out of service");
        ensure!(work() == before.0 && cluster.count_jobs().await? == jobs, "a task or a job was disturbed");
        println!("  {} nodes counted as silent meanwhile, and no task or job was disturbed", silences()? - before.1);
    }

    let began = Instant::now();
    cluster.kill("coordinator")?;
    wait_until("the coordinator", async || Ok(cluster.count_jobs().await.is_ok_and(|after| after == jobs))).await?;
    println!("the coordinator is killed: it answers, with every job, in {:.1?}", began.elapsed());
    Ok(())
}

async fn count_ready(cluster: &Cluster) -> Result<usize> {
    let nodes: Vec<NodeView> = api::get(&cluster.administrator()?, "/v1/nodes").await?;
    Ok(nodes.iter().filter(|node| node.state == NodeState::Ready).count())
}

async fn time_to_command(
    cluster: &Cluster,
    commanded: &mut UnboundedReceiver<Instant>,
    samples: usize,
) -> Result<Vec<f64>> {
    let job = JobRequest {
        gpus: Some(1),
        gpu_model: Some(SPARE_MODEL.to_owned()),
        command: Some(vec!["true".into()]),
        environment: Some(environment("timed")),
        ..JobRequest::default()
    };
    let client = cluster.administrator()?;
    let (mut connection, mut times) = (client.connect().await?, Vec::new());
    for _ in 0..samples {
        sleep(Duration::from_millis(fastrand::u64(20..80))).await;
        let began = Instant::now();
        api::submit(&mut connection, &job).await?;
        let at = timeout(QUIET_TIME, commanded.recv()).await.ok().flatten().context("a job got no command")?;
        times.push((at - began).as_secs_f64() * 1000.0);
    }
    Ok(times)
}

/// Prints what the services use during some work.
async fn measure_use<T>(cluster: &Cluster, what: &str, work: impl Future<Output = T>) -> Result<T> {
    let (services, began) = (["coordinator", "nats"], Instant::now());
    let before = services.map(|service| cluster.cpu_seconds(service));
    let done = work.await;
    for (service, before) in services.into_iter().zip(before) {
        let cores = (cluster.cpu_seconds(service)? - before?) / began.elapsed().as_secs_f64();
        let pid = cluster.pid(service)?;
        let [now, max] = ["VmRSS", "VmHWM"].map(|key| mebibytes(pid, key));
        println!("{what}, {service}: {cores:.3} of a core; {now:.0} MiB, and at most {max:.0}");
    }
    Ok(done)
}
