//! A steady stream of short jobs, with real processes, and their [`companions`]. Whatever leaks shows as a column
//! that keeps growing.

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use bench::mebibytes;
use neap_protocol::api::JobView;
use neap_spec::job::JobKind;
use neap_spec::request::JobRequest;
use neap_spec::states::JobState;
use tokio::time::{Instant, sleep_until};

use crate::cluster::{Cluster, wait_until};
use crate::{api, companions};

const AGENT: &str = "sim-1";
/// A soak would never reach the default of a week.
const KEEP_OUTPUT: &str = "2m";
const SAMPLE_EVERY: Duration = Duration::from_secs(5);
const PERIODS: u32 = 10;
/// The last three periods may exceed the three before them by this much.
const TOLERANCE: f64 = 1.15;
/// The archive comes last. It grows until `keep_history`, so its growth is not checked.
const COLUMNS: [&str; 12] = [
    "coordinator MiB",
    "agent MiB",
    "nats MiB",
    "gateway MiB",
    "coordinator files",
    "agent files",
    "nats files",
    "gateway files",
    "journal MiB",
    "task files",
    "output folders",
    "archive MiB",
];

pub async fn run(minutes: u64, jobs: u32) -> Result<()> {
    let shared = Arc::new(Cluster::start("nodes=1,gpus=12").await?);
    let cluster = &*shared.clone();
    let mut config: toml::Table = cluster.read(&format!("{AGENT}.toml"))?.parse()?;
    config.insert("keep_output".into(), KEEP_OUTPUT.into());
    fs::write(cluster.path(&format!("{AGENT}.toml")), config.to_string())?;
    cluster.kill(AGENT)?;

    let (began, length) = (Instant::now(), Duration::from_secs(60 * minutes));
    let submitting = async {
        let client = cluster.administrator()?;
        let mut connection = client.connect().await?;
        for number in 0..jobs {
            sleep_until(began + length * number / jobs).await;
            let user = format!("user-{}", number % 50);
            let command = Some(vec!["/bin/echo".into(), number.to_string().as_str().into()]);
            let environment = Some(bench::environment(&user));
            let job = JobRequest { user: Some(user), gpus: Some(1), command, environment, ..Default::default() };
            api::submit(&mut connection, &job).await?;
        }
        anyhow::Ok(())
    };
    let sampling = async {
        println!("The most in each period.\nminute  {}", COLUMNS.join("  "));
        let mut periods = Vec::new();
        for period in 1..=PERIODS {
            let mut max = [0.0_f64; COLUMNS.len()];
            while began.elapsed() < length * period / PERIODS {
                tokio::time::sleep(SAMPLE_EVERY).await;
                max.iter_mut().zip(sample(cluster)?).for_each(|(max, value)| *max = max.max(value));
            }
            let cells = max.iter().zip(COLUMNS).map(|(value, name)| format!("  {value:>0$.0}", name.len()));
            println!("{:>6}{}", began.elapsed().as_secs() / 60, cells.collect::<String>());
            periods.push(max);
        }
        Ok(periods)
    };
    let beside =
        async { tokio::task::spawn_blocking(move || companions::run(&shared, (began + length).into())).await? };
    let ((), periods, more) = tokio::try_join!(submitting, sampling, beside)?;
    let jobs = jobs as usize + more;

    wait_until("the last jobs", async || Ok(cluster.count_jobs().await?.values().all(|&count| count == 0))).await?;
    let all: Vec<JobView> = api::get(&cluster.administrator()?, "/v1/jobs?all=true").await?;
    let (good, others): (Vec<_>, Vec<_>) = all
        .iter()
        .filter(|job| job.kind == JobKind::Training)
        .partition(|job| job.state == JobState::Succeeded && job.attempt == 1);
    println!("{} of {jobs} jobs succeeded at their first start, in {:.0?}", good.len(), began.elapsed());
    for job in others.iter().take(5) {
        println!("{}\n", cluster.neap(&["show", &job.id.to_string(), "--json"])?);
    }
    for (column, name) in COLUMNS.iter().enumerate().take(COLUMNS.len() - 1) {
        let max = |periods: &[[f64; COLUMNS.len()]]| periods.iter().map(|each| each[column]).fold(0.0, f64::max);
        let (earlier, later) = (max(&periods[4..7]), max(&periods[7..]));
        let verdict = if later <= earlier * TOLERANCE { "level" } else { "HIGHER" };
        println!("{name}: {verdict}, from {earlier:.0} to {later:.0}");
    }
    ensure!(good.len() == jobs, "{} jobs were listed, and {} did not succeed at once", all.len(), others.len());
    Ok(())
}

fn sample(cluster: &Cluster) -> Result<Vec<f64>> {
    let pids = [cluster.pid("coordinator")?, cluster.pid(AGENT)?, cluster.pid("nats")?, cluster.pid("gateway")?];
    let count = |folder: &Path| entries(folder).count() as f64;
    let stream = |name| size(&cluster.path(&format!("jetstream/$G/streams/{name}"))) as f64 / f64::from(1 << 20);
    let agent = cluster.path(&format!("nodes/{AGENT}"));
    ensure!(agent.is_dir() && stream("NEAP_JOURNAL") > 0.0, "`neap up` has laid its folder out differently");
    let output = entries(&agent.join("output")).map(|journal| count(&journal.path())).sum();
    let processes =
        [pids.map(|pid| mebibytes(pid, "VmRSS")), pids.map(|pid| count(format!("/proc/{pid}/fd").as_ref()))];
    Ok([
        processes.as_flattened(),
        &[stream("NEAP_JOURNAL"), count(&agent.join("tasks")), output, stream("NEAP_ARCHIVE")],
    ]
    .concat())
}

fn entries(folder: &Path) -> impl Iterator<Item = fs::DirEntry> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten()
}

fn size(folder: &Path) -> u64 {
    entries(folder).map(|entry| entry.metadata().map_or(0, |file| file.len()) + size(&entry.path())).sum()
}
