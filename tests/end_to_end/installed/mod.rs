//! Clusters that `neap init` and `neap join` have set up, each host in a folder: TLS, keys and tokens.
//!
//! The servers are `s1`..., on loopback addresses of their own. A service is named `HOST/nats`, `HOST/agent` and so on.

mod bad_input;
mod doctor;
mod identities;
mod inspection;
mod job_credentials;
mod keys;
mod login_nodes;
mod routes;
mod setup;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::process::{Command, Output};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use neap_service::tls;
use serde_json::Value;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio_rustls::rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};

use crate::cluster::{Cluster, Spawned, current_nats_server, eventually, nats_server, text};

pub struct Installed {
    addresses: Vec<Ipv4Addr>,
    services: BTreeMap<String, Spawned>,
    cluster: Cluster,
}

impl std::ops::Deref for Installed {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}

impl Installed {
    /// Sets up the servers' folders and starts nothing. `ada` is an administrator, and commands go to `s1`'s socket.
    fn set_up(servers: u32) -> Self {
        // Addresses count down from 254, since `Site` counts up from 1 in the same range.
        static TAKEN: AtomicU32 = AtomicU32::new(0);
        let first =
            127 << 24 | (std::process::id() % 60_000 + 256) << 8 | (254 - TAKEN.fetch_add(servers, Ordering::Relaxed));
        let addresses: Vec<Ipv4Addr> = (0..servers).map(|at| (first - at).into()).collect();
        let mut cluster = Cluster::unstarted();
        cluster.url = format!("unix:{}", cluster.path("s1/neap.sock").display());
        let hosts: Vec<String> = addresses.iter().map(ToString::to_string).collect();
        cluster.neap(&format!("init --dir s1 --admin ada --servers {}", hosts.join(",")));
        for (number, host) in (1..).zip(hosts).skip(1) {
            cluster.neap(&format!("join {host}.neap --dir s{number}"));
        }
        Self { addresses, services: BTreeMap::new(), cluster }
    }

    /// Starts one server, and nodes `n1`... with 2 simulated GPUs each.
    fn running(nodes: u32) -> Self {
        let mut site = Self::set_up(1);
        site.start_servers();
        (1..=nodes).for_each(|at| site.add_node(&format!("n{at}")));
        site
    }

    fn start_servers(&mut self) {
        for service in ["nats", "coordinator"] {
            (1..=self.addresses.len()).for_each(|at| self.start(&format!("s{at}/{service}")));
        }
        self.await_success("policy apply policy.toml");
    }

    fn add_node(&mut self, name: &str) {
        self.neap(&format!("nodes add {name}"));
        self.neap(&format!("join {name}.neap --dir {name}"));
        self.configure(
            &format!("{name}/agent"),
            "run_as = 'agent'\naddress = '127.0.0.1'\ncores = 32\nsimulate.gpus = 2",
        );
        self.start(&format!("{name}/agent"));
        self.expect_node(name, "ready", "");
    }

    /// Starts a service, first killing it if it is already running.
    fn start(&mut self, service: &str) {
        self.services.remove(service);
        let (mut command, extension) = match service.split_once('/').unwrap().1 {
            "nats" if self.addresses.len() > 1 => (Command::new(current_nats_server()), "conf"),
            "nats" => (Command::new(nats_server()), "conf"),
            verb => (self.command(verb), "toml"),
        };
        command.arg("--config").arg(self.path(&format!("{service}.{extension}")));
        command.stderr(File::options().create(true).append(true).open(self.path(&format!("{service}.log"))).unwrap());
        self.services.insert(service.to_owned(), Spawned(command.spawn().unwrap()));
    }

    fn kill(&mut self, service: &str) {
        self.services.remove(service).unwrap();
    }

    #[track_caller]
    fn await_success(&self, line: &str) -> String {
        eventually(|| {
            let done = self.attempt(line);
            if done.status.success() { Ok(text(&done.stdout)) } else { Err(text(&[done.stdout, done.stderr].concat())) }
        })
    }

    fn token_of(&self, user: &str) -> String {
        self.neap(&format!("token create --user {user}"))
    }

    fn urls(&self) -> String {
        self.addresses.iter().map(|address| format!("https://{address}:7410")).collect::<Vec<_>>().join(",")
    }

    fn command_with(&self, token: &str, line: &str) -> Command {
        let mut command = self.command(line);
        command.env("NEAP_URL", self.urls()).env("NEAP_TOKEN", token);
        command
    }

    fn attempt_with(&self, token: &str, line: &str) -> Output {
        self.command_with(token, line).output().unwrap()
    }

    /// Sends a request to the first server, trusting only its `ca.pem`. `request` is a method and a path.
    fn https(&self, port: u16, token: &str, request: &str, body: &str) -> (u16, String) {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(tls::read_certificates(&self.path("s1/ca.pem")).unwrap());
        let config =
            ClientConfig::builder_with_provider(tls::provider()).with_safe_default_protocol_versions().unwrap();
        let config = config.with_root_certificates(roots).with_no_client_auth();
        let connection = ClientConnection::new(Arc::new(config), self.addresses[0].into()).unwrap();
        let socket = eventually(|| TcpStream::connect((self.addresses[0], port)).map_err(|error| error.to_string()));
        socket.set_nodelay(true).unwrap();
        let mut stream = StreamOwned::new(connection, socket);
        let token = if token.is_empty() { String::new() } else { format!("Authorization: Bearer {token}\r\n") };
        let head = format!("Host: neap\r\n{token}Connection: close\r\nContent-Length: {}", body.len());
        // Errors are ignored: the server may refuse and close the connection before everything is sent.
        let _ = stream.write_all(format!("{request} HTTP/1.1\r\n{head}\r\n\r\n{body}").as_bytes());
        let mut reply = Vec::new();
        let _ = stream.read_to_end(&mut reply);
        let reply = text(&reply);
        let (head, body) = reply.split_once("\r\n\r\n").unwrap_or_else(|| panic!("{request} got {reply:?}"));
        (head[9..12].parse().unwrap(), body.to_owned())
    }

    fn api(&self, token: &str, request: &str, body: &str) -> (u16, Value) {
        let (status, body) = self.https(7410, token, request, body);
        (status, serde_json::from_str(&body).unwrap_or(Value::Null))
    }

    /// Connects to one NATS server with the text of a credentials file. The receiver gets the server's errors.
    async fn nats(
        &self,
        server: usize,
        credentials: &str,
    ) -> Result<(async_nats::Client, UnboundedReceiver<String>), async_nats::ConnectError> {
        let (complain, complaints) = unbounded_channel();
        let options = async_nats::ConnectOptions::with_credentials(credentials).unwrap().event_callback(move |event| {
            if let async_nats::Event::ServerError(error) = event {
                let _ = complain.send(error.to_string().to_lowercase());
            }
            async {}
        });
        let options = options.add_root_certificates(self.path("s1/ca.pem")).require_tls(true);
        Ok((options.connect(format!("{}:4222", self.addresses[server])).await?, complaints))
    }

    fn all_logs(&self) -> String {
        self.services.keys().map(|service| self.read(&format!("{service}.log"))).collect()
    }
}

impl Drop for Installed {
    fn drop(&mut self) {
        self.print_logs_on_failure(self.services.keys());
        self.services.clear();
        let folders = ["n1", "n2"].map(|node| self.path(node).join("neap-agent"));
        // This needs its own thread, since an async test is already inside a runtime.
        let stop = move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
            folders.iter().for_each(|folder| drop(runtime.block_on(neap_agent::stop_all_tasks(folder))));
        };
        std::thread::spawn(stop).join().unwrap();
    }
}
