//! `neap up` in a scratch folder, from the binary beside this one.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use neap_client::config::parse_urls;
use neap_client::{Client, Config};
use neap_spec::states::JobState;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde::Deserialize;

use crate::api;

const WAIT_TIMEOUT: Duration = Duration::from_secs(120);

pub struct Cluster {
    up: Child,
    folder: tempfile::TempDir,
}

impl Cluster {
    pub async fn start(simulate: &str) -> Result<Self> {
        let folder = tempfile::Builder::new().permissions(Permissions::from_mode(0o700)).tempdir()?;
        let log = File::create(folder.path().join("up.log"))?;
        let mut up = Command::new(binary()?);
        up.args(["up", "--simulate", simulate, "--dir"]).arg(folder.path()).stdout(log.try_clone()?).stderr(log);
        let cluster = Self { up: up.spawn()?, folder };
        let is_ready = wait_until("neap up", async || Ok(cluster.read("up.log")?.contains("ready:"))).await;
        is_ready.with_context(|| cluster.read("up.log").unwrap_or_default())?;
        Ok(cluster)
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.folder.path().join(file)
    }

    pub fn read(&self, file: &str) -> Result<String> {
        Ok(fs::read_to_string(self.path(file))?.trim().to_owned())
    }

    pub fn pid(&self, service: &str) -> Result<u32> {
        Ok(self.read(&format!("{service}.pid"))?.parse()?)
    }

    /// Kills a service, which `neap up` then restarts.
    pub fn kill(&self, service: &str) -> Result<()> {
        Ok(kill(Pid::from_raw(self.pid(service)?.cast_signed()), Signal::SIGKILL)?)
    }

    pub fn neap(&self, words: &[&str]) -> Result<String> {
        let url = format!("unix:{}", self.path("neap.sock").display());
        let output = Command::new(binary()?).args(words).env("NEAP_URL", url).output()?;
        ensure!(output.status.success(), "neap {words:?}: {}", String::from_utf8_lossy(&output.stderr));
        Ok(String::from_utf8(output.stdout)?.trim().to_owned())
    }

    pub fn client(&self, token: String) -> Result<Client> {
        Ok(Client::new(Config {
            endpoints: parse_urls(&self.read("api.url")?)?,
            token: Some(token),
            token_source: None,
        }))
    }

    pub fn administrator(&self) -> Result<Client> {
        self.client(self.read("api.token")?)
    }

    /// Counts the jobs in each unfinished state.
    pub async fn count_jobs(&self) -> Result<BTreeMap<JobState, u64>> {
        #[derive(Deserialize)]
        struct Overview {
            jobs: BTreeMap<JobState, u64>,
        }
        Ok(api::get::<Overview>(&self.administrator()?, "/v1/overview").await?.jobs)
    }

    pub fn cpu_seconds(&self, service: &str) -> Result<f64> {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.pid(service)?))?;
        let ticks = stat.rsplit(')').next().unwrap_or_default().split_whitespace().skip(11).take(2);
        Ok(ticks.map(str::parse::<f64>).sum::<Result<f64, _>>()? / 100.0)
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        let _ = kill(Pid::from_raw(self.up.id().cast_signed()), Signal::SIGTERM);
        let _ = self.up.wait();
    }
}

fn binary() -> Result<PathBuf> {
    Ok(std::env::current_exe()?.with_file_name("neap"))
}

pub async fn wait_until(what: &str, condition: impl AsyncFn() -> Result<bool>) -> Result<()> {
    let began = Instant::now();
    while !condition().await? {
        ensure!(began.elapsed() < WAIT_TIMEOUT, "gave up waiting for {what}");
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    Ok(())
}
