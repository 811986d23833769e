//! A cluster as an administrator would set it up, whose services stay dead until a test starts them again.
//!
//! The services are `nats1`..., the coordinators `c1` and `c2`, the gateways `g1` and `g2`, and the agents `n1`...,
//! which have 2 simulated GPUs each.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::net::{Ipv4Addr, TcpStream};
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

use async_nats::jetstream::stream::Stream;
use bytes::Bytes;
use nix::sys::signal::Signal;

use crate::cluster::{Cluster, Spawned, current_nats_server, eventually, nats_server, signal};

pub struct Site {
    pub nats_server: PathBuf,
    services: BTreeMap<String, Spawned>,
    /// The site's own loopback address, so that it can use fixed ports.
    address: Ipv4Addr,
    runtime: tokio::runtime::Runtime,
    cluster: Cluster,
}

impl std::ops::Deref for Site {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}

impl Site {
    /// Sets up a site, and starts only NATS. `settings` go in the coordinators' configuration.
    pub fn new(servers: u16, settings: &str) -> Self {
        static SITES: AtomicU32 = AtomicU32::new(1);
        let number = (std::process::id() % 60_000 + 256) << 8 | SITES.fetch_add(1, Ordering::Relaxed);
        let (address, mut cluster) = (Ipv4Addr::from(127 << 24 | number), Cluster::unstarted());
        cluster.url = format!("unix:{},unix:{}", cluster.path("c1.sock").display(), cluster.path("c2.sock").display());
        let write = |name: String, text: String| fs::write(cluster.path(&name), text).unwrap();
        let urls = |base: u16| (1..=servers).map(|at| format!("nats://{address}:{}", base + at)).collect::<Vec<_>>();
        for at in 1..=servers {
            let peers =
                format!("cluster {{ name: site, listen: '{address}:{}', routes: {:?} }}", 6220 + at, urls(6220));
            let store = format!("jetstream {{ store_dir: 'nats{at}', sync_interval: always }}");
            let peers = if servers > 1 { &peers } else { "" };
            write(
                format!("nats{at}.conf"),
                format!("server_name: s{at}\nlisten: '{address}:{}'\n{store}\n{peers}", 4220 + at),
            );
        }
        let nats = format!("nats.url = '{}'", urls(4220).join(","));
        for at in 1..=3 {
            write(format!("c{at}.toml"), format!("socket = 'c{at}.sock'\nsilent_after = '4s'\n{settings}\n{nats}\n"));
            write(format!("g{at}.toml"), format!("name = 'g{at}'\nlisten = '{address}:{}'\n{nats}\n", 7410 + at));
            let node = format!("name = 'n{at}'\nstate_dir = 'n{at}'\naddress = '127.0.0.1'\ncores = 8");
            let node = format!("{node}\nrun_as = 'agent'");
            write(format!("n{at}.toml"), format!("{node}\nsimulate.gpus = 2\n{nats}\n"));
        }
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let nats_server = if servers > 1 { current_nats_server() } else { nats_server() };
        let mut site = Self { nats_server, services: BTreeMap::new(), address, runtime, cluster };
        (1..=servers).for_each(|at| site.start(&format!("nats{at}")));
        site
    }

    /// Starts one NATS server and one coordinator, and waits until `nodes` nodes are ready.
    pub fn running(nodes: u32, settings: &str) -> Self {
        let mut site = Self::new(1, settings);
        site.start("c1");
        (1..=nodes).for_each(|at| site.join(&format!("n{at}")));
        site
    }

    pub fn join(&mut self, node: &str) {
        self.start(node);
        self.expect_node(node, "ready", "");
    }

    #[track_caller]
    pub fn expect_leader(&self) {
        eventually(|| self.attempt("jobs").status.success().then_some(()).ok_or_else(|| self.read("c1.log")));
    }

    pub fn set_scheduling(&self, keys: &str) {
        self.apply_policy(&format!("[scheduling]\ngrow_delay = '0s'\n{keys}\n"));
    }

    pub fn start(&mut self, service: &str) {
        let command = match service {
            _ if service.starts_with("nats") => Command::new(&self.nats_server),
            _ if service.starts_with('c') => self.command("coordinator"),
            _ if service.starts_with('g') => self.command("gateway"),
            _ => self.command("agent"),
        };
        self.start_as(service, command);
    }

    /// Starts a service with `command`, to which this adds `--config`.
    pub fn start_as(&mut self, service: &str, mut command: Command) {
        let extension = if service.starts_with("nats") { "conf" } else { "toml" };
        command.args(["--config", &format!("{service}.{extension}")]).current_dir(self.folder.path());
        command.stderr(File::create(self.path(&format!("{service}.log"))).unwrap());
        self.services.insert(service.to_owned(), Spawned(command.spawn().unwrap()));
    }

    pub fn has_ended(&mut self, service: &str) -> bool {
        self.services.get_mut(service).unwrap().0.try_wait().unwrap().is_some()
    }

    pub fn kill(&mut self, service: &str) {
        self.services.remove(service).unwrap();
    }

    pub fn pid(&self, service: &str) -> u32 {
        self.services[service].0.id()
    }

    pub fn signal(&self, service: &str, how: Signal) {
        signal(self.pid(service), how);
    }

    /// Waits for a service to fail, and checks that its log has each of the phrases.
    #[track_caller]
    pub fn expect_stop(&mut self, service: &str, phrases: &[&str]) {
        let mut child = self.services.remove(service).unwrap();
        let log = || self.read(&format!("{service}.log"));
        let status = eventually(|| child.0.try_wait().unwrap().ok_or_else(log));
        assert!(status.code() == Some(1) && phrases.iter().all(|phrase| log().contains(phrase)), "{}", log());
    }

    /// Runs `act` on the journal's stream, with the direct access that an operator of NATS has.
    pub fn with_journal<T>(&self, act: impl AsyncFnOnce(async_nats::jetstream::Context, Stream) -> T) -> T {
        eventually(|| TcpStream::connect((self.address, 4221)).map_err(|error| error.to_string()));
        self.runtime.block_on(async {
            let context =
                async_nats::jetstream::new(async_nats::connect(format!("{}:4221", self.address)).await.unwrap());
            let (name, subjects) = ("NEAP_JOURNAL".into(), vec!["neap-journal".into()]);
            let config = async_nats::jetstream::stream::Config { name, subjects, ..Default::default() };
            let stream = context.get_or_create_stream(config).await.unwrap();
            act(context, stream).await
        })
    }

    pub fn entries(&self) -> BTreeMap<u64, Bytes> {
        self.with_journal(async |_, stream| {
            let (state, mut entries) = (&stream.cached_info().state, BTreeMap::new());
            for sequence in state.first_sequence..=state.last_sequence {
                entries.extend(stream.get_raw_message(sequence).await.ok().map(|message| (sequence, message.payload)));
            }
            entries
        })
    }

    /// Replaces the journal with these entries, each at its own sequence number.
    pub fn replace_entries(&self, entries: BTreeMap<u64, Bytes>) {
        self.with_journal(async |context, stream| {
            let mut config = stream.cached_info().config.clone();
            config.first_sequence = entries.keys().next().copied();
            // After its last stream is deleted, NATS removes the folder in the background, under any new stream.
            let placeholder = async_nats::jetstream::stream::Config { name: "KEEP".into(), ..Default::default() };
            context.get_or_create_stream(placeholder).await.unwrap();
            context.delete_stream(&config.name).await.unwrap();
            context.create_stream(config).await.unwrap();
            for entry in entries.into_values() {
                context.publish("neap-journal", entry).await.unwrap().await.unwrap();
            }
        });
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        self.print_logs_on_failure(self.services.keys());
        self.services.clear();
        for node in ["n1", "n2", "n3"] {
            let _ = self.runtime.block_on(neap_agent::stop_all_tasks(&self.path(node)));
        }
    }
}

/// Whether the bytes have the text, even inside a compressed snapshot.
pub fn holds(bytes: &[u8], text: &str) -> bool {
    const LZ4_FRAME: [u8; 4] = [0x04, 0x22, 0x4d, 0x18];
    let mut plain = bytes.to_vec();
    if let Some(start) = bytes.windows(4).position(|window| window == LZ4_FRAME) {
        // The frame is followed by other bytes, or is cut short.
        let _ = std::io::copy(&mut lz4_flex::frame::FrameDecoder::new(&bytes[start..]), &mut plain);
    }
    plain.windows(text.len()).any(|window| window == text.as_bytes())
}
