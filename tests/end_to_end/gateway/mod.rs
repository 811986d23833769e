//! Serving through the gateway, with `tests/replica` as the model server.

mod bad_input;
mod client;
mod demand;
mod drains;
mod exposure;
mod hand_over;
mod health;
mod model_servers;
mod names;
mod outages;
mod routing;
mod sharing;
mod sick_replicas;
mod updates;

use std::fs;
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::Command;

use client::GatewayClient;
use serde_json::Value;

use crate::cluster::{Cluster, NEAP, eventually, succeed};
use crate::site::Site;

pub fn replica_program() -> PathBuf {
    let path = Path::new(NEAP).with_file_name("examples/replica");
    assert!(path.exists(), "build the stand-in server first, with `cargo build --example replica` or `make test`");
    path
}

impl Cluster {
    /// `arguments` are the stand-in's: its version, and for OpenAI's routes, its kind of server and its names.
    fn with_replica(&self, line: &str, arguments: &str) -> Command {
        let mut command = self.command(line);
        command.arg("--").arg(replica_program()).args(arguments.split(' '));
        command
    }

    /// Serves version `one` of the stand-in model server, and waits until `ready` replicas are ready.
    #[track_caller]
    fn serve(&self, name: &str, flags: &str, ready: u64) {
        succeed(self.with_replica(&format!("serve {name} {flags}"), "one"));
        self.expect_ready(name, ready);
    }

    #[track_caller]
    fn expect_ready(&self, name: &str, ready: u64) -> Value {
        self.expect_that(name, |job| job["serving"]["ready_replicas"] == ready)
    }

    #[track_caller]
    fn expect_that(&self, name: &str, is_right: impl Fn(&Value) -> bool) -> Value {
        eventually(|| {
            let shown = self.attempt(&format!("show {name} --json"));
            let job: Value = serde_json::from_slice(&shown.stdout).map_err(|error| error.to_string())?;
            if is_right(&job) { Ok(job) } else { Err(format!("the job is {job}")) }
        })
    }

    /// Waits until the live replicas' values at the JSON `pointer`, once sorted, equal `wanted`.
    #[track_caller]
    fn expect_replicas(&self, name: &str, pointer: &str, wanted: &[&str]) -> Value {
        self.expect_that(name, |job| {
            let text = |task: &Value| task.pointer(pointer).map(|value| value.to_string().replace('"', ""));
            let mut found: Vec<String> = live(job).filter_map(text).collect();
            found.sort();
            found == wanted
        })
    }

    /// Kills the gateway, and waits until the next one takes connections.
    fn crash_gateway(&self) {
        let address = self.gateway_client().address;
        self.crash("gateway");
        eventually(|| TcpStream::connect(&address).map_err(|error| error.to_string()));
    }

    fn remove(&self, file: &str) {
        fs::remove_file(self.path(file)).unwrap();
    }

    /// A client for the gateway that `neap up` started, with that gateway's token.
    pub fn gateway_client(&self) -> GatewayClient {
        GatewayClient::at(self.read("state/gateway.url").trim(), &self.read("state/gateway.token"))
    }
}

impl Site {
    #[track_caller]
    fn open(&mut self, gateway: &str) -> GatewayClient {
        self.start(gateway);
        let url = eventually(|| {
            let listed: Vec<Value> =
                serde_json::from_slice(&self.attempt("gateways --json").stdout).unwrap_or_default();
            let url = listed.iter().find(|each| each["name"] == gateway).and_then(|each| each["url"].as_str());
            url.map(str::to_owned).ok_or_else(|| self.read(&format!("{gateway}.log")))
        });
        GatewayClient::at(&url, "")
    }
}

fn live(job: &Value) -> impl Iterator<Item = &Value> {
    job["tasks"].as_array().unwrap().iter().filter(|task| task["state"] != "ended")
}

fn token_of(cluster: &Cluster, flags: &str) -> String {
    cluster.neap(&format!("token create --models-only {flags}")).split_whitespace().last().unwrap().to_owned()
}
