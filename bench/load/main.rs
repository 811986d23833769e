//! A real coordinator and a real nats-server under load. It exits 1 if anything is lost; speed is only reported.

mod api;
mod cluster;
mod companions;
mod flood;
mod live;
mod nodes;
mod soak;

use anyhow::{Result, bail};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let words: Vec<String> = std::env::args().skip(1).collect();
    match words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["live", nodes, pending] => live::run(nodes.parse()?, pending.parse()?).await,
        ["flood", submits] => flood::run(submits.parse()?).await,
        ["soak", minutes, jobs] => soak::run(minutes.parse()?, jobs.parse()?).await,
        _ => bail!("usage: bench-load live NODES PENDING | flood SUBMITS | soak MINUTES JOBS"),
    }
}

/// Prints the spread, and returns the median.
fn summarise(what: &str, mut milliseconds: Vec<f64>) -> f64 {
    milliseconds.sort_by(f64::total_cmp);
    let [median, p95, max] = [50, 95, 100].map(|percent| milliseconds[(milliseconds.len() - 1) * percent / 100]);
    println!("{what}: median {median:.2} ms, 95% within {p95:.1}, most {max:.1}, of {}", milliseconds.len());
    median
}
