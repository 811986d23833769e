//! One user submits as fast as they can, while another's jobs are timed from `neap submit` to their first instruction.

use std::fs;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use anyhow::{Result, anyhow, ensure};
use neap_spec::request::JobRequest;
use neap_spec::states::JobState;

use crate::api;
use crate::cluster::{Cluster, wait_until};
use crate::summarise;

const BASELINE_SAMPLES: usize = 50;

pub async fn run(submits: usize) -> Result<()> {
    let cluster = &Cluster::start("nodes=1,gpus=8").await?;
    // Without this limit, the other user would wait for a GPU, and not for the scheduler.
    cluster.neap(&["limits", "set", "flooder", "--max-gpus", "4"])?;
    let flooder = cluster.client(cluster.neap(&["token", "create", "--user", "flooder"])?)?;
    let mut times = Vec::new();
    while times.len() < BASELINE_SAMPLES {
        times.push(time_to_start(cluster).await?);
    }
    let baseline = summarise("submit to start, as usual", std::mem::take(&mut times));

    let job = || JobRequest {
        gpus: Some(1),
        command: Some(vec!["/bin/sleep".into(), fastrand::u32(3600..).to_string().as_str().into()]),
        environment: Some(bench::environment("flooder")),
        ..JobRequest::default()
    };
    let began = Instant::now();
    let flood = std::thread::spawn(move || {
        tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?
            .block_on(api::submit_many(&flooder, submits, job))
    });
    while times.is_empty() || !flood.is_finished() {
        times.push(time_to_start(cluster).await?);
    }
    flood.join().map_err(|_| anyhow!("the flood has panicked"))??;
    println!("{submits} submits by another user, {:.0} a second", submits as f64 / began.elapsed().as_secs_f64());
    println!("  {:.2} times the usual", summarise("submit to start, meanwhile", times) / baseline);
    let held = cluster.count_jobs().await?[&JobState::Held];
    ensure!(held == submits.saturating_sub(4) as u64, "{held} of the flood's jobs are held");
    Ok(())
}

async fn time_to_start(cluster: &Cluster) -> Result<f64> {
    let clock = cluster.path("clock");
    fs::write(&clock, "")?;
    tokio::time::sleep(Duration::from_millis(fastrand::u64(50..250))).await;
    let began = SystemTime::now().duration_since(UNIX_EPOCH)?;
    cluster.neap(&["submit", "-g", "1", "--", "/bin/sh", "-c", r#"date +%s%N > "$0""#, &clock.to_string_lossy()])?;
    wait_until("a start", async || Ok(!cluster.read("clock")?.is_empty())).await?;
    Ok((Duration::from_nanos(cluster.read("clock")?.parse()?) - began).as_secs_f64() * 1000.0)
}
