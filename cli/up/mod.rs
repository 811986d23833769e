//! `neap up`: nats-server, a coordinator, a gateway and agents as child processes, private to one user.

mod folder;
mod nats;
mod service;

use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use folder::Folder;
use futures_util::future::join_all;
use neap_client::config::default_up_folder;
use neap_client::{Client, Endpoint, Method};
use neap_files::text_file;
use neap_protocol::api::{GatewayView, NodeState, NodeView};
use neap_service::bus::NatsConfig;
use neap_spec::ids::NodeName;
use neap_spec::text::counted;
use service::Service;

use crate::args::UpOptions;
use crate::commands::{backup, policy};
use crate::print;
use neap_client::console::StopSignals;

/// A start includes reading the journal, and a first NVML call that can be slow.
const START_TIMEOUT: Duration = Duration::from_secs(120);

struct Cluster {
    folder: Folder,
    client: Client,
    binary: PathBuf,
    /// nats-server, the coordinator, then the gateway.
    servers: Vec<Service>,
    agents: Vec<(NodeName, Service)>,
}

pub async fn run(options: UpOptions) -> Result<()> {
    // Check all input before anything starts.
    let policy = options.policy.as_deref().map(policy::read_checked).transpose()?;
    let backup = options.restore.as_deref().map(backup::read).transpose()?;
    let nats_server = crate::nats_server::find()?;
    let nodes = crate::simulation::agent_configs(&options.simulate)?;
    let folder = Folder::claim(&options.dir.clone().map_or_else(default_up_folder, Ok)?)?;
    let (has_journal, shown) = (folder.path().join("jetstream").exists(), folder.path().display());
    ensure!(backup.is_none() || !has_journal, "{shown} already has a cluster; give --restore a new --dir");
    ensure!(
        has_journal || folder.path().join("nodes").exists() || !options.restore_as_is,
        "{shown} has no cluster to go on with; check --dir"
    );
    let client = Client::new(neap_client::Config::socket(folder.socket()));
    let binary = std::env::current_exe().context("cannot find neap's own binary")?;
    let mut cluster = Cluster { folder, client, binary, servers: Vec::new(), agents: Vec::new() };

    let mut signals = StopSignals::listen()?;
    let life = async {
        let nats = cluster.start_nats(nats_server).await?;
        if backup.is_some() || options.restore_as_is {
            backup::restore_into(backup, &neap_coordinator::Config { nats: nats.clone(), ..Default::default() }, false)
                .await?;
        }
        cluster.start_coordinator(&nats).await?;
        if let Some(text) = policy {
            policy::send(&cluster.client, text, false).await?;
        }
        let gateway = cluster.start_gateway(&nats, options.gateway).await?;
        cluster.remove_other_nodes(&nodes).await?;
        for (name, config) in nodes {
            let ignore_programs = options.ignore_program.clone();
            cluster.start_agent(name, neap_agent::Config { nats: nats.clone(), ignore_programs, ..config })?;
            // Start agents one at a time: the order of joining breaks ties in placement, so it must be the same on
            // every run.
            cluster.await_nodes().await?;
        }
        cluster.announce(&cluster.await_nodes().await?, &gateway);
        std::future::pending().await
    };
    let outcome = tokio::select! {
        failed = life => failed,
        _ = signals.next() => Ok(()),
    };
    outcome.and(cluster.stop().await)
}

impl Cluster {
    async fn start_nats(&mut self, program: PathBuf) -> Result<NatsConfig> {
        let (token_file, token) = self.folder.new_token("nats.token")?;
        self.folder.write(nats::CONFIG, &nats::config(&token, None))?;
        let service = Service::start(&self.folder, "nats", program, vec!["-c".into(), nats::CONFIG.into()])?;
        let pid = service.first_pid;
        self.servers.push(service);
        let port = self.await_start("nats-server", async || nats::take_port(self.folder.path(), pid)).await?;
        // A restart must come back on the same port.
        self.folder.write(nats::CONFIG, &nats::config(&token, Some(port)))?;
        Ok(NatsConfig {
            url: format!("nats://127.0.0.1:{port}"),
            token_file: Some(token_file),
            ..NatsConfig::default()
        })
    }

    async fn start_coordinator(&mut self, nats: &NatsConfig) -> Result<()> {
        let mut config = neap_coordinator::Config {
            socket: self.folder.socket(),
            listen: Some(([127, 0, 0, 1], 0).into()),
            token_file: Some(self.folder.new_token("api.token")?.0),
            nats: nats.clone(),
            ..Default::default()
        };
        self.servers.push(self.start_neap("coordinator", "coordinator", &toml::to_string(&config)?)?);
        let status = async || self.client.status().await.ok()?.url;
        let url = self.await_start("the coordinator", status).await?;
        config.listen = url.trim_start_matches("http://").parse().ok();
        self.folder.write("coordinator.toml", &toml::to_string(&config)?)?;
        self.folder.write("api.url", &format!("{url}\n"))
    }

    /// Starts the gateway and returns its URL. The port and token are reused by the next `neap up`, since clients keep
    /// them.
    async fn start_gateway(&mut self, nats: &NatsConfig, asked: Option<SocketAddr>) -> Result<String> {
        let [token, api_token, earlier] =
            ["gateway.token", "api.token", "gateway.toml"].map(|file| self.folder.path().join(file));
        if !token.exists() {
            self.folder.new_token("gateway.token")?;
        }
        let on_loopback = |port| SocketAddr::from(([127, 0, 0, 1], port));
        let earlier =
            text_file::read_toml(&earlier).map(|config: neap_gateway::Config| on_loopback(config.listen.port()));
        let name = NodeName::try_from("gateway".to_owned()).ok();
        let mut config = neap_gateway::Config {
            listen: asked
                .or(earlier.ok().filter(|address| TcpListener::bind(address).is_ok()))
                .unwrap_or(on_loopback(0)),
            name: name.clone(),
            token_files: vec![token, api_token],
            stop_timeout: Duration::from_secs(1),
            nats: nats.clone(),
            ..Default::default()
        };
        self.servers.push(self.start_neap("gateway", "gateway", &toml::to_string(&config)?)?);
        let reported = async || {
            let gateways: Vec<GatewayView> = self.client.get("/v1/gateways").await.ok()?;
            gateways.into_iter().find(|each| Some(&each.name) == name.as_ref() && each.reported_seconds_ago.is_some())
        };
        let url = self.await_start("the gateway", reported).await?.url;
        config.listen.set_port(url.rsplit(':').next().unwrap_or_default().parse()?);
        self.folder.write("gateway.toml", &toml::to_string(&config)?)?;
        self.folder.write("gateway.url", &format!("{url}\n")).map(|()| url)
    }

    /// Removes the nodes of an earlier `neap up` that this one does not start, so that they do not count as capacity.
    async fn remove_other_nodes(&self, own: &[(NodeName, neap_agent::Config)]) -> Result<()> {
        for NodeView { name, .. } in self.client.nodes().await? {
            let folder = self.folder.agent_folder(&name);
            if !folder.exists() || own.iter().all(|(each, _)| *each != name) {
                neap_agent::stop_all_tasks(&folder).await?;
                self.client.request(Method::DELETE, &format!("/v1/nodes/{name}?force=true"), Vec::new()).await?;
            }
        }
        Ok(())
    }

    fn start_agent(&mut self, name: NodeName, config: neap_agent::Config) -> Result<()> {
        let config = neap_agent::Config {
            name: Some(name.clone()),
            address: Some("127.0.0.1".to_owned()),
            state_dir: self.folder.agent_folder(&name),
            stop_tasks_on_exit: true,
            run_as: neap_agent::RunAs::Agent,
            ..config
        };
        let service = self.start_neap("agent", name.as_str(), &toml::to_string(&config)?)?;
        self.agents.push((name, service));
        Ok(())
    }

    fn start_neap(&self, verb: &str, name: &str, config: &str) -> Result<Service> {
        let file = format!("{name}.toml");
        self.folder.write(&file, config)?;
        let arguments = vec![verb.into(), "--config".into(), self.folder.path().join(file).into()];
        Service::start(&self.folder, name, self.binary.clone(), arguments)
    }

    async fn own_nodes(&self) -> Option<Vec<NodeView>> {
        let nodes: Vec<NodeView> = self.client.nodes().await.ok()?;
        Some(nodes.into_iter().filter(|node| self.agents.iter().any(|(name, _)| *name == node.name)).collect())
    }

    async fn await_nodes(&self) -> Result<Vec<NodeView>> {
        let has_joined = |node: &NodeView| {
            node.reported_seconds_ago.is_some() && node.state != NodeState::Silent && !node.awaiting_driver
        };
        let all_joined = |nodes: &Vec<NodeView>| nodes.len() == self.agents.len() && nodes.iter().all(has_joined);
        self.await_start("every agent", async || self.own_nodes().await.filter(all_joined)).await
    }

    /// Polls `probe` until it returns a value. If a child dies meanwhile, fails at once with the end of its log.
    async fn await_start<T>(&self, what: &str, probe: impl AsyncFn() -> Option<T>) -> Result<T> {
        let began = Instant::now();
        loop {
            if let Some(found) = probe().await {
                return Ok(found);
            }
            self.servers.iter().chain(self.agents.iter().map(|(_, agent)| agent)).try_for_each(Service::check_alive)?;
            if began.elapsed() > START_TIMEOUT {
                bail!("gave up waiting for {what} to start; the logs are in {}", self.folder.path().display());
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    fn announce(&self, nodes: &[NodeView], gateway: &str) {
        for node in nodes {
            node.note.iter().for_each(|note| print::note(format!("{}: {note}", node.name)));
        }
        let kind = if nodes.iter().any(|node| node.simulated) { "simulated " } else { "" };
        let gpus = counted(nodes.iter().map(|node| node.gpus.len() as u64).sum::<u64>(), &format!("{kind}GPU"));
        let url = Endpoint::Unix(self.folder.socket());
        // Keep the cluster running even if standard output is closed.
        let _ =
            print::line(format!("ready: {}, {gpus}, at {url}", counted(nodes.len() as u64, &format!("{kind}node"))));
        if default_up_folder().and_then(|folder| Ok(folder.canonicalize()?)).ok().as_deref() != Some(self.folder.path())
        {
            print::note(format!("in another terminal, first: export NEAP_URL={}", print::shell_word(&url.to_string())));
        }
        let token = self.folder.path().join("gateway.token");
        print::note(format!("models are served under {gateway}, with the token in {}", token.display()));
        print::note(
            "try `neap run -- hostname`, `neap nodes` or `neap dashboard`. Ctrl-C here stops the cluster and its jobs",
        );
    }

    /// Stops the cluster, agents first, so that the journal records that their tasks were returned.
    async fn stop(mut self) -> Result<()> {
        join_all(self.agents.iter_mut().map(|(_, agent)| agent.stop(Duration::from_secs(7)))).await;
        let folders: Vec<PathBuf> = self.agents.iter().map(|(name, _)| self.folder.agent_folder(name)).collect();
        let sweeps = join_all(folders.iter().map(|folder| neap_agent::stop_all_tasks(folder))).await;
        let all_left = async {
            while self.own_nodes().await.is_some_and(|nodes| nodes.iter().any(|node| node.state != NodeState::Silent)) {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        };
        // If the coordinator misses these reports, the next one learns the same from the agents' records.
        let _ = tokio::time::timeout(Duration::from_secs(1), all_left).await;
        for server in self.servers.iter_mut().rev() {
            server.stop(Duration::from_secs(2)).await;
        }
        self.folder.remove_addresses();
        sweeps.into_iter().collect()
    }
}
