//! The hosts, their network and their services.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use neap_protocol::api::{NodeState, NodeView, Status};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde::de::DeserializeOwned;

use crate::job::{MAX_GPUS, MAX_RUNNING_JOBS, MODEL};
use crate::sharing::{SPENDER, install_sendmail};

pub const HOSTS: [&str; 12] = ["nats1", "nats2", "nats3", "c1", "c2", "n1", "n2", "n3", "n4", "n5", "g1", "g2"];
pub const GATEWAYS: [&str; 2] = ["g1", "g2"];
pub const NODE_LOST_AFTER: Duration = Duration::from_secs(30);
const TOKEN: &str = "only-inside-these-namespaces";

pub struct Cluster {
    pub folder: PathBuf,
    programs: PathBuf,
    services: Mutex<BTreeMap<&'static str, Child>>,
}

pub fn address(host: &str) -> String {
    format!("10.0.0.{}", 11 + HOSTS.iter().position(|each| *each == host).expect("a known host"))
}

fn coordinator_urls() -> [String; 2] {
    ["c1", "c2"].map(|host| format!("http://{}:7410", address(host)))
}

/// Runs a command. `line` is split at spaces.
pub fn run(line: &str) -> Result<()> {
    let mut words = line.split(' ');
    let output = Command::new(words.next().unwrap_or_default()).args(words).output();
    let output = output.with_context(|| format!("cannot run `{line}`; this needs iproute2"))?;
    ensure!(output.status.success(), "`{line}` failed: {}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}

impl Cluster {
    pub fn start() -> Result<Self> {
        let programs = std::env::current_exe()?.parent().context("no folder")?.to_owned();
        let cluster = Self { folder: programs.join("chaos-run"), programs, services: Mutex::default() };
        let _ = fs::remove_dir_all(&cluster.folder);
        fs::create_dir_all(cluster.folder.join("locks"))?;
        // For `ip netns` and the sockets.
        run("mount -t tmpfs tmpfs /run")?;
        for line in ["link add switch type bridge", "address add 10.0.0.1/24 dev switch", "link set switch up"] {
            run(&format!("ip {line}"))?;
        }
        for host in HOSTS {
            run(&format!("ip netns add {host}"))?;
            run(&format!("ip link add {host} up master switch type veth peer name eth0 netns {host}"))?;
            run(&format!("ip -n {host} address add {}/24 dev eth0", address(host)))?;
            ["eth0", "lo"].iter().try_for_each(|link| run(&format!("ip -n {host} link set {link} up")))?;
            fs::write(cluster.folder.join(format!("{host}.conf")), configuration(host))?;
        }
        let policy = format!(
            "scheduling = {{ grow_delay = '1s', node_lost_after = '{}s' }}\n\
             defaults = {{ max_running_jobs = {MAX_RUNNING_JOBS}, max_gpus = {MAX_GPUS} }}\n\
             association = [{{ user = '{MODEL}', max_gpus = 'unlimited' }},\n\
             {{ user = '{SPENDER}', total_gpu_hours = 0.0005 }}]\n",
            NODE_LOST_AFTER.as_secs()
        );
        fs::write(cluster.folder.join("policy.toml"), policy)?;
        fs::write(cluster.folder.join("token"), TOKEN)?;
        install_sendmail(&cluster.folder)?;
        HOSTS.into_iter().try_for_each(|host| cluster.start_service(host))?;
        cluster.await_nodes()?;
        ensure!(cluster.neap("policy apply policy.toml").status()?.success(), "cannot apply the policy");
        Ok(cluster)
    }

    pub fn start_service(&self, host: &'static str) -> Result<()> {
        let program = match host {
            _ if host.starts_with("nats") => ["nats-server-current"].as_slice(),
            _ if host.starts_with('c') => &["neap", "coordinator"],
            _ if GATEWAYS.contains(&host) => &["neap", "gateway"],
            _ => &["neap", "agent"],
        };
        let log = File::options().create(true).append(true).open(self.folder.join(format!("{host}.log")))?;
        let mut command = Command::new("nsenter");
        command.arg(format!("--net=/run/netns/{host}")).arg(self.programs.join(program[0])).args(&program[1..]);
        command.args(["--config", &format!("{host}.conf")]).current_dir(&self.folder).stderr(log);
        self.services().insert(host, command.spawn()?);
        Ok(())
    }

    fn services(&self) -> std::sync::MutexGuard<'_, BTreeMap<&'static str, Child>> {
        self.services.lock().expect("no holder panics")
    }

    pub fn signal(&self, host: &str, signal: Signal) -> Result<()> {
        let mut services = self.services();
        let service = services.get_mut(host).context("no such service")?;
        ensure!(service.try_wait()?.is_none(), "{host} has stopped by itself; see its log");
        kill(Pid::from_raw(service.id() as i32), signal)?;
        if signal == Signal::SIGKILL {
            service.wait()?;
        }
        Ok(())
    }

    /// A client that knows both coordinators. `line` is split at spaces.
    pub fn neap(&self, line: &str) -> Command {
        let urls = coordinator_urls().join(",");
        let mut command = Command::new(self.programs.join("neap"));
        command.args(line.split_whitespace()).current_dir(&self.folder).stdin(Stdio::null()).stderr(Stdio::null());
        command.env_clear().env("NEAP_URL", urls).env("NEAP_TOKEN", TOKEN);
        command
    }

    /// Repeats a command until its JSON is as wanted.
    pub fn await_json<T: DeserializeOwned>(&self, line: &str, is_wanted: impl Fn(&T) -> bool) -> Result<T> {
        let deadline = Instant::now() + Duration::from_secs(300);
        loop {
            let printed = self.neap(&format!("{line} --json")).output()?.stdout;
            match serde_json::from_slice(&printed).ok().filter(&is_wanted) {
                Some(found) => return Ok(found),
                None if Instant::now() > deadline => {
                    bail!("gave up on `{line}`: {}", String::from_utf8_lossy(&printed))
                }
                None => std::thread::sleep(Duration::from_millis(200)),
            }
        }
    }

    pub fn is_leading(&self, host: &str) -> Result<bool> {
        let Ok(mut stream) = TcpStream::connect((address(host), 7410)) else { return Ok(false) };
        let mut reply = String::new();
        write!(stream, "GET /v1/status HTTP/1.0\r\nAuthorization: Bearer {TOKEN}\r\n\r\n")?;
        stream.read_to_string(&mut reply)?;
        Ok(serde_json::from_str::<Status>(reply.lines().last().unwrap_or_default())?.leading)
    }

    pub fn await_nodes(&self) -> Result<()> {
        let is_ready = |node: &&NodeView| node.state == NodeState::Ready && node.reported_seconds_ago.is_some();
        self.await_json("nodes", |nodes: &Vec<NodeView>| nodes.iter().filter(is_ready).count() == 5).map(drop)
    }
}

fn configuration(host: &str) -> String {
    let urls =
        |port: u16| HOSTS[..3].iter().map(|server| format!("nats://{}:{port}", address(server))).collect::<Vec<_>>();
    let (own, nats) = (address(host), urls(4222).join(","));
    match host {
        _ if host.starts_with("nats") => format!(
            "server_name: {host}\nlisten: '{own}:4222'\njetstream {{ store_dir: {host}, sync_interval: always }}\n\
             cluster {{ name: chaos, listen: '{own}:6222', routes: {:?} }}\n",
            urls(6222)
        ),
        // These settings make snapshots and archiving frequent.
        _ if host.starts_with('c') => format!(
            "socket = '/run/{host}.sock'\nlisten = '{own}:7410'\ntoken_file = 'token'\nsilent_after = '6s'\n\
             allow_plain_http = true\nsendmail = './sendmail'\nother_urls = {:?}\n\
             snapshot_every = '512K'\narchive_after = '20s'\nnats.url = '{nats}'\n",
            coordinator_urls()
        ),
        _ if GATEWAYS.contains(&host) => format!("name = '{host}'\nlisten = '{own}:7411'\nnats.url = '{nats}'\n"),
        _ => format!(
            "name = '{host}'\naddress = '{own}'\nstate_dir = '{host}'\ncores = 16\nsimulate.gpus = 4\n\
             run_as = 'agent'\nnats.url = '{nats}'\n"
        ),
    }
}
