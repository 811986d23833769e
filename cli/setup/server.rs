//! One server's configuration: NATS, a coordinator and a gateway.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::{Context, Result, anyhow};
use neap_coordinator::keys::{Keys, Role};
use neap_protocol::api::Member;
use neap_service::host::host_and_port;
use neap_spec::ids::NodeName;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio_rustls::rustls::pki_types::ServerName;

use super::certificates::CertifiedKey;
use super::layout::{AUTHORITY, CHAIN, CREDENTIALS, Component, KEY, Layout, SECRET, quoted};
use crate::print::joined;

const NATS_PORT: u16 = 4222;
const ROUTE_PORT: u16 = 6222;
const API_PORT: u16 = 7410;
const GATEWAY_PORT: u16 = 7411;

/// The settings that all servers share.
#[derive(Clone, Serialize, Deserialize)]
pub struct Cluster {
    pub servers: Vec<String>,
    pub administrators: Vec<String>,
    pub secret: String,
}

impl Cluster {
    pub fn api_url(host: &str) -> String {
        format!("https://{}", host_and_port(host, API_PORT))
    }

    fn nats_url(&self) -> String {
        joined(self.servers.iter().map(|host| format!("tls://{}", host_and_port(host, NATS_PORT))), ",")
    }
}

/// The file that `neap join` installs on the second and third servers.
#[derive(Serialize, Deserialize)]
pub struct Server {
    pub role: ServerRole,
    pub host: String,
    pub authority: String,
    pub cluster: Cluster,
    pub nats: CertifiedKey,
    pub coordinator: CertifiedKey,
    pub gateway: CertifiedKey,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ServerRole {
    Server,
}

pub fn check_host(host: &str) -> Result<()> {
    let advice = |_| anyhow!("{host:?} is not a host's name or address; give it with no scheme and no port");
    ServerName::try_from(host).map(drop).map_err(advice)
}

impl Server {
    pub fn install(&self, layout: &Layout) -> Result<()> {
        self.cluster.servers.iter().chain([&self.host]).try_for_each(|host| check_host(host))?;
        let keys = Keys::parse(&self.cluster.secret).context("the cluster's secret is damaged; copy the file again")?;
        let gateway = NodeName::try_from(self.host.replace(['.', ':'], "-").trim_start_matches('-').to_owned());
        let (gateway, url) = (gateway.map_err(|problem| anyhow!(problem))?, self.cluster.nats_url());
        layout.check_cluster(&self.authority)?;
        layout.write_authority(&self.authority)?;
        for (component, certified) in Component::SERVER.into_iter().zip([&self.nats, &self.coordinator, &self.gateway])
        {
            layout.write_secret(component, CHAIN, &certified.chain)?;
            layout.write_secret(component, KEY, &certified.key)?;
        }
        layout.write_secret(Component::Coordinator, SECRET, &self.cluster.secret)?;
        let roles = [
            (Component::Coordinator, Role::Coordinator),
            (Component::Gateway, Role::Member(Member::Gateway, gateway.clone())),
            (Component::Operator, Role::Operator),
        ];
        // Keep an existing gateway's credentials, since its key may have been replaced after `init`.
        for (component, role) in roles
            .iter()
            .filter(|(component, _)| *component != Component::Gateway || !layout.config(*component).exists())
        {
            layout.write_secret(*component, CREDENTIALS, &keys.credentials(role, &BTreeSet::new()))?;
        }
        let context = json!({
            "description": "neap, read-only",
            "url": url,
            "creds": layout.secret(Component::Operator, CREDENTIALS),
            "ca": layout.root.join(AUTHORITY),
        });
        layout.write_secret(Component::Operator, "context.json", &format!("{context:#}\n"))?;
        layout.write_config_if_absent(Component::Nats, &self.nats_config(layout, &keys))?;
        layout.write_config_if_absent(Component::Coordinator, &self.coordinator_config(layout))?;
        let listen = self.listen(GATEWAY_PORT);
        let public = format!("https://{}", host_and_port(&self.host, GATEWAY_PORT));
        let (tls, nats) = (tls_table(layout, Component::Gateway), layout.nats_table(Component::Gateway, &url));
        let own = format!("name = \"{gateway}\"\nlisten = \"{listen}\"\nurl = \"{public}\"");
        layout.write_config_if_absent(Component::Gateway, &format!("{own}\n\n{tls}\n{nats}"))
    }

    /// Returns the address to listen on. For a host name that is 0.0.0.0, since the name may resolve differently
    /// locally.
    fn listen(&self, port: u16) -> String {
        host_and_port(if self.host.parse::<IpAddr>().is_ok() { &self.host } else { "0.0.0.0" }, port)
    }

    fn coordinator_config(&self, layout: &Layout) -> String {
        let (socket, secret) = (quoted(layout.socket()), quoted(layout.secret(Component::Coordinator, SECRET)));
        let administrators = joined(self.cluster.administrators.iter().map(quoted), ", ");
        let (listen, url) = (self.listen(API_PORT), Cluster::api_url(&self.host));
        let tls = tls_table(layout, Component::Coordinator);
        let nats = layout.nats_table(Component::Coordinator, &self.cluster.nats_url());
        format!(
            "# Besides root. Keep the list the same on every server.\nadministrators = [{administrators}]\n\n\
             socket = {socket}\nlisten = \"{listen}\"\nurl = \"{url}\"\nsecret_file = {secret}\n\n{tls}\n{nats}"
        )
    }

    fn nats_config(&self, layout: &Layout, keys: &Keys) -> String {
        let [chain, key, authority, store] = [
            layout.secret(Component::Nats, CHAIN),
            layout.secret(Component::Nats, KEY),
            layout.root.join(AUTHORITY),
            layout.state(Component::Nats),
        ]
        .map(|path| path.display().to_string());
        let (host, tls) = (&self.host, format!("cert_file: '{chain}', key_file: '{key}'"));
        let mut text = format!(
            "server_name: \"{host}\"\nlisten: \"{}\"\ntls {{ {tls} }}\n\n\
             # Without sync_interval, a job could be acknowledged minutes before it is on disk.\n\
             jetstream {{ store_dir: '{store}', sync_interval: always }}\n\n",
            self.listen(NATS_PORT)
        );
        if self.cluster.servers.len() > 1 {
            let route = |host: &String| format!("\"nats://{}\"", host_and_port(host, ROUTE_PORT));
            text += &format!(
                "# The servers know each other by their certificates.\ncluster {{\n    name: \"neap\"\n    \
                 listen: \"{}\"\n    advertise: \"{}\"\n    no_advertise: true\n    routes: [{}]\n    \
                 tls {{ {tls}, ca_file: '{authority}' }}\n}}\n\
                 # Or a server that is down is logged several times a second.\nreconnect_error_reports: 60\n\n",
                self.listen(ROUTE_PORT),
                host_and_port(host, ROUTE_PORT),
                joined(self.cluster.servers.iter().filter(|other| *other != host).map(route), ", "),
            );
        }
        text + &format!(
            "# Keys that the cluster's secret has signed are let in. The resolver keeps the revocations, and compares\n\
             # them with the other servers' at each interval.\n\
             resolver {{ type: full, dir: '{store}/accounts', interval: \"2s\" }}\n{}",
            keys.server_settings()
        )
    }
}

fn tls_table(layout: &Layout, component: Component) -> String {
    let [chain, key] = [CHAIN, KEY].map(|name| quoted(layout.secret(component, name)));
    format!("tls.certificate_file = {chain}\ntls.key_file = {key}\n")
}
