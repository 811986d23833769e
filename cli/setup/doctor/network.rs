//! Whether NATS and the API can be reached, how NATS is set, and whether the nodes are in service.

use std::io;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use async_nats::{ConnectError, ConnectErrorKind};
use neap_client::Client;
use neap_coordinator::Config;
use neap_coordinator::keys::{Keys, Registry, ServerFacts};
use neap_protocol::api::{GpuState, GpuView, NodeState, NodeView, Status};
use neap_service::bus::{Dialer, NatsConfig, check_server_version};
use neap_spec::text::counted;
use tokio::time::timeout;
use tokio_rustls::rustls;

use super::{Findings, Layout, Verdict};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_NAMED: usize = 5;

impl Findings {
    /// Tries each server separately, since a service would silently skip one that is down.
    pub(super) async fn reach_nats(&mut self, service: &str, nats: &NatsConfig) {
        let mut dialer = match Dialer::new(nats, "neap doctor") {
            Ok(dialer) => dialer,
            Err(error) => return self.add_result(&format!("{service} to NATS"), Err(error)),
        };
        for server in dialer.servers.clone() {
            let check = format!("{service} to {}:{}", server.host(), server.port());
            dialer.servers = vec![server];
            let connected = dialer.connect_once().await.map_err(explain);
            self.add_result(
                &check,
                connected.map(|client| format!("nats-server {} lets it in", client.server_info().version)),
            );
        }
    }

    pub(super) async fn nats_settings(&mut self, config: &Config) {
        let Some(secret) = &config.secret_file else {
            let advice = "not checked, since there is no secret_file; see that it has `sync_interval: always`";
            return self.add(Verdict::Warning, "NATS settings", advice);
        };
        let expected = config.nats.url.split(',').count();
        let ask = async {
            let registry = timeout(CONNECT_TIMEOUT, Registry::connect(Keys::read(secret)?, &config.nats)).await;
            registry.context("not checked, since no server can be reached")??.servers(expected).await
        };
        let servers = match ask.await {
            Ok(servers) => servers,
            Err(error) => return self.add_result("NATS settings", Err(error)),
        };
        if servers.len() < expected {
            let advice = "check that the others run, and can reach each other's port 6222";
            self.add(
                Verdict::Fault,
                "NATS cluster",
                format!("it has {} of {expected} servers; {advice}", servers.len()),
            );
        }
        for ServerFacts { name, version, syncs_each_write } in servers {
            let check = format!("NATS on {name}");
            if !syncs_each_write {
                let advice = "set `sync_interval: always` under `jetstream` in nats.conf, and restart it";
                self.add(Verdict::Fault, &check, format!("a power cut could lose acknowledged jobs; {advice}"));
            } else if expected > 1 && neap_service::bus::is_unfit_for_a_cluster(&version) {
                let advice = "upgrade it with `neap get-nats-server`";
                self.add(Verdict::Warning, &check, format!("a cluster of {version} can stall, or lose data; {advice}"));
            } else {
                self.add_result(&check, check_server_version(&version).map(|()| format!("{version} syncs each write")));
            }
        }
    }

    pub(super) async fn own_api(&mut self, config: &Config) {
        let client = Client::new(neap_client::Config::socket(&config.socket));
        let status = client.status().await;
        let leads = status.as_ref().is_ok_and(|status| status.leading);
        let role = |status: Status| if status.leading { "it leads" } else { "it stands by" }.to_owned();
        let advice = |_| anyhow!("nobody answers at {}; see `journalctl -u neap-coordinator`", config.socket.display());
        self.add_result("coordinator API", status.map(role).map_err(advice));
        if leads {
            match client.nodes().await {
                Ok(nodes) => self.nodes_in_service(&nodes),
                Err(error) => self.add_result("nodes", Err(error.into())),
            }
        }
    }

    /// Reports nodes and GPUs that are out of service. These are only warnings, since this host is not at fault.
    fn nodes_in_service(&mut self, nodes: &[NodeView]) {
        let is_out = |gpu: &&GpuView| matches!(gpu.state, GpuState::Faulty | GpuState::Lost | GpuState::Stuck);
        let mut out = Vec::new();
        for node in nodes {
            out.extend((node.state != NodeState::Ready).then(|| format!("{} is {}", node.name, node.state)));
            let describe = |gpu: &GpuView| format!("{}:{} is {}", node.name, gpu.index, gpu.state);
            out.extend(node.gpus.iter().filter(is_out).map(describe));
        }
        if out.is_empty() {
            return self.add(Verdict::Ok, "nodes", format!("{} in service", counted(nodes.len() as u64, "node")));
        }
        let more = if out.len() > MAX_NAMED { format!(", and {} more", out.len() - MAX_NAMED) } else { String::new() };
        out.truncate(MAX_NAMED);
        self.add(Verdict::Warning, "nodes", format!("{}{more}; `neap nodes` says why", out.join(", ")));
    }

    /// Checks the user's login, on a host that runs no service or for a user who cannot check the services.
    pub(super) async fn own_login(&mut self, layout: &Layout) {
        let ask = async { Ok(Client::new(neap_client::Config::discover()?).status().await?) };
        let outcome: Result<_> = ask.await.map(|status| format!("the cluster knows you as {}", status.user));
        let advice =
            format!("`neap login`, or set this host up in {} with `neap init` or `neap join`", layout.root.display());
        self.add_result("client", outcome.map_err(|error| anyhow!("{error:#}. Try {advice}")));
    }
}

/// Adds a remedy to a failure to connect to NATS.
fn explain(error: anyhow::Error) -> anyhow::Error {
    let is_about_a_certificate = |cause: &(dyn std::error::Error + 'static)| {
        let inner = cause.downcast_ref::<io::Error>().and_then(|error| error.get_ref()?.downcast_ref());
        matches!(inner, Some(rustls::Error::InvalidCertificate(_)))
    };
    let remedy = match error.downcast_ref().map(ConnectError::kind) {
        None => return error,
        Some(ConnectErrorKind::Dns) => "make its name resolve on this host",
        _ if error.chain().any(is_about_a_certificate) => {
            "check its certificate with `neap doctor` there, and both hosts' clocks"
        }
        _ => "check that neap-nats runs there, and that no firewall closes the port",
    };
    anyhow!("{error}; {remedy}")
}
