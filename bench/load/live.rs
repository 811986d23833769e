//! Thousands of simulated nodes, and a long queue.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bench::{MODEL, environment, mebibytes, mixed_job, node_name};
use neap_protocol::api::{NodeState, NodeView};
use neap_service::bus::NatsConfig;
use neap_spec::request::JobRequest;
use neap_spec::states::JobState;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::time::{Instant, sleep, timeout};

use crate::api;
use crate::cluster::{Cluster, wait_until};
use crate::nodes::{self, Counts};
use crate::summarise;

/// The queue keeps every other node full, so the jobs that are timed ask for the GPUs of one that it cannot use.
const SPARE_MODEL: &str = "spare";
const SAMPLES: usize = 200;
const QUIET_TIME: Duration = Duration::from_secs(20);

pub async fn run(node_count: usize, pending: usize) -> Result<()> {
    let cluster = &Cluster::start("nodes=1,gpus=1,model=unused").await?;
    let config: toml::Table = cluster.read("coordinator.toml")?.parse()?;
    let nats: &NatsConfig = &config["nats"].clone().try_into()?;
    let (counts, (probe, mut commanded)) = (Arc::new(Counts::default()), unbounded_channel());
    let mut clients = vec![nodes::start(nats, (node_name(0), SPARE_MODEL), counts.clone(), Some(probe)).await?];
    wait_until("the first node", async || Ok(count_ready(cluster).await? == 2)).await?;
    let empty = summarise("submit to command, empty", time_to_command(cluster, &mut commanded, SAMPLES).await?);

    for number in 1..node_count {
        clients.push(nodes::start(nats, (node_name(number), MODEL), counts.clone(), None).await?);
    }
    wait_until("the nodes", async || Ok(count_ready(cluster).await? == node_count + 1)).await?;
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

    let loaded = summarise("submit to command, loaded", time_to_command(cluster, &mut commanded, SAMPLES).await?);
    println!("  {:.2} times the empty cluster's", loaded / empty);
    measure_heartbeats(cluster).await?;

    for kills_nats in [false, true] {
        let work = || [&counts.starts, &counts.stops].map(|count| count.load(Relaxed));
        let silences = || cluster.read("coordinator.log").map(|log| log.matches("silent").count());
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
        ensure!(silences()? == before.1 && count_ready(cluster).await? == node_count + 1, "a node was taken for dead");
        ensure!(work() == before.0 && cluster.count_jobs().await? == jobs, "a task or a job was disturbed");
        println!("  no node was taken for dead, and no task or job was disturbed");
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

async fn measure_heartbeats(cluster: &Cluster) -> Result<()> {
    let services = ["coordinator", "nats"];
    let before = services.map(|service| cluster.cpu_seconds(service));
    sleep(QUIET_TIME).await;
    for (service, before) in services.into_iter().zip(before) {
        let cores = (cluster.cpu_seconds(service)? - before?) / QUIET_TIME.as_secs_f64();
        let pid = cluster.pid(service)?;
        let [now, max] = ["VmRSS", "VmHWM"].map(|key| mebibytes(pid, key));
        println!("heartbeats alone, {service}: {cores:.3} of a core; {now:.0} MiB, and at most {max:.0}");
    }
    Ok(())
}
