//! A cluster in a scratch folder, from the binary beside this one.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{Child, Command};
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use neap_client::config::parse_urls;
use neap_client::{Client, Config};
use neap_spec::states::JobState;
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, User, getuid};
use serde::Deserialize;

use crate::api;

const WAIT_TIMEOUT: Duration = Duration::from_secs(300);

pub struct Cluster {
    /// `neap up`, or else each service.
    children: Mutex<Vec<Child>>,
    is_shared: bool,
    folder: tempfile::TempDir,
}

impl Cluster {
    fn new(is_shared: bool) -> Result<Self> {
        let folder = tempfile::Builder::new().permissions(Permissions::from_mode(0o700)).tempdir()?;
        Ok(Self { children: Mutex::default(), is_shared, folder })
    }

    /// Starts `neap up`.
    pub async fn start(simulate: &str) -> Result<Self> {
        let cluster = Self::new(false)?;
        cluster.spawn("up", "neap", &["up", "--simulate", simulate, "--dir", "."])?;
        let is_ready = wait_until("neap up", async || Ok(cluster.read("up.log")?.contains("ready:"))).await;
        is_ready.with_context(|| cluster.read("up.log").unwrap_or_default())?;
        Ok(cluster)
    }

    /// Starts a server as `neap init` sets it up, with keys and TLS, but on loopback.
    pub async fn start_shared() -> Result<Self> {
        let (cluster, user) = (Self::new(true)?, User::from_uid(getuid())?.context("this user has no name")?.name);
        cluster.neap(&[
            "init",
            "--servers",
            "localhost",
            "--admin",
            &user,
            "--dir",
            &cluster.path("").to_string_lossy(),
        ])?;
        let free = [TcpListener::bind("127.0.0.1:0")?, TcpListener::bind("127.0.0.1:0")?];
        let [nats, api] = free.map(|listener| listener.local_addr().map(|address| format!(":{}", address.port())));
        let (nats, api) = (nats?, api?);
        for file in ["nats.conf", "coordinator.toml"] {
            let text =
                cluster.read(file)?.replace("0.0.0.0", "127.0.0.1").replace(":4222", &nats).replace(":7410", &api);
            fs::write(cluster.path(file), text)?;
        }
        ["nats", "coordinator"].into_iter().try_for_each(|service| cluster.start_service(service))?;
        wait_until("the coordinator", async || Ok(cluster.count_jobs().await.is_ok())).await?;
        Ok(cluster)
    }

    fn start_service(&self, service: &str) -> Result<()> {
        match service {
            "nats" => self.spawn(service, "nats-server", &["--config", "nats.conf"]),
            _ => self.spawn(service, "neap", &[service, "--config", &format!("{service}.toml")]),
        }
    }

    fn spawn(&self, name: &str, program: &str, words: &[&str]) -> Result<()> {
        let log = File::options().create(true).append(true).open(self.path(&format!("{name}.log")))?;
        let mut command = Command::new(beside_this_program(program)?);
        let child = command.args(words).current_dir(&self.folder).stdout(log.try_clone()?).stderr(log).spawn()?;
        fs::write(self.path(&format!("{name}.started")), child.id().to_string())?;
        self.children().push(child);
        Ok(())
    }

    fn children(&self) -> MutexGuard<'_, Vec<Child>> {
        self.children.lock().expect("a panic ends the process")
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.folder.path().join(file)
    }

    pub fn read(&self, file: &str) -> Result<String> {
        Ok(fs::read_to_string(self.path(file))?.trim().to_owned())
    }

    pub fn pid(&self, service: &str) -> Result<u32> {
        Ok(self.read(&format!("{service}.{}", if self.is_shared { "started" } else { "pid" }))?.parse()?)
    }

    /// Kills a service, which is then restarted.
    pub fn kill(&self, service: &str) -> Result<()> {
        let pid = self.pid(service)?;
        kill(Pid::from_raw(pid.cast_signed()), Signal::SIGKILL)?;
        let own = self.children().extract_if(.., |child| child.id() == pid).next();
        own.map_or(Ok(()), |mut child| child.wait().map_err(Into::into).and_then(|_| self.start_service(service)))
    }

    pub fn neap(&self, words: &[&str]) -> Result<String> {
        let output = Command::new(beside_this_program("neap")?).args(words).env("NEAP_URL", self.socket()).output()?;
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
        Ok(Client::new(Config { endpoints: parse_urls(&self.socket())?, token: None, token_source: None }))
    }

    pub fn socket(&self) -> String {
        format!("unix:{}", self.path("neap.sock").display())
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
        for child in self.children().iter_mut().rev() {
            let _ = kill(Pid::from_raw(child.id().cast_signed()), Signal::SIGTERM);
            let _ = child.wait();
        }
    }
}

pub fn beside_this_program(name: &str) -> Result<PathBuf> {
    Ok(std::env::current_exe()?.with_file_name(name))
}

pub async fn wait_until(what: &str, condition: impl AsyncFn() -> Result<bool>) -> Result<()> {
    let began = Instant::now();
    while !condition().await? {
        ensure!(began.elapsed() < WAIT_TIMEOUT, "gave up waiting for {what}");
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    Ok(())
}
