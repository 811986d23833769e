//! `neap init`: makes a cluster's keys, sets up its first server, and writes the others' files.

use std::collections::BTreeSet;
use std::net::ToSocketAddrs;
use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};
use neap_coordinator::keys::Keys;
use neap_files::text_file;
use neap_service::host::host_name;
use neap_spec::ids::check_label;
use nix::unistd::User;
use serde::{Deserialize, Serialize};

use super::certificates::CertifiedKey;
use super::layout::{Component, Layout};
use super::server::{Cluster, Server, ServerRole, check_host};
use super::{explain_invitation, units, write_invitation};
use crate::args::InitOptions;
use crate::print;

const RECORD: &str = "cluster.toml";

/// The contents of `cluster.toml`, which `--renew` reads.
#[derive(Serialize, Deserialize)]
struct Record {
    cluster: Cluster,
    authority: CertifiedKey,
}

pub fn run(InitOptions { servers, admin, renew, install_dir }: InitOptions) -> Result<()> {
    let layout = Layout::to_write(install_dir)?;
    let Record { cluster, authority } =
        if renew { read_record(&layout)? } else { create_record(&layout, servers, admin)? };
    let server = |host: &String| {
        anyhow::Ok(Server {
            role: ServerRole::Server,
            host: host.clone(),
            authority: authority.chain.clone(),
            cluster: cluster.clone(),
            nats: authority.issue(host, true)?,
            coordinator: authority.issue(host, false)?,
            gateway: authority.issue(host, false)?,
        })
    };
    let servers = cluster.servers.iter().map(server).collect::<Result<Vec<_>>>()?;
    let (own, others) = servers.split_first().ok_or_else(|| anyhow!("the cluster's record names no server"))?;
    // Do the steps most likely to fail before writing the configuration, which marks this host as set up.
    units::install(&layout, &Component::SERVER)?;
    let file = |server: &Server| PathBuf::from(format!("{}.neap", server.host));
    others.iter().try_for_each(|server| write_invitation(&file(server), server))?;
    own.install(&layout)?;
    let administrators =
        print::joined(["root"].into_iter().chain(cluster.administrators.iter().map(String::as_str)), ", ");
    let urls = print::joined(cluster.servers.iter().map(|host| Cluster::api_url(host)), ",");
    layout.write_secret(Component::Authority, RECORD, &toml::to_string(&Record { cluster, authority })?)?;
    others.iter().for_each(|server| explain_invitation(&file(server), &server.host));
    if !renew {
        print::note(format!("set up {} in {}. Administrators: {administrators}", own.host, layout.root.display()));
        print::note(format!("from other machines, users will run: neap login {urls}"));
    }
    units::say_how_to_start(&layout, &Component::SERVER, renew);
    Ok(())
}

fn read_record(layout: &Layout) -> Result<Record> {
    let file = layout.secret(Component::Authority, RECORD);
    ensure!(file.exists(), "there is no {}; renew on the server where `neap init` was run", file.display());
    text_file::read_secret_toml(&file, "put it back from a copy")
}

fn create_record(layout: &Layout, servers: Vec<String>, mut administrators: Vec<String>) -> Result<Record> {
    ensure!(
        Component::SERVER.iter().all(|&component| !layout.config(component).exists()),
        "{} already has a server's configuration, and new keys would lock its cluster out. `neap init --renew` makes \
         new certificates; to start again, move that folder away",
        layout.root.display()
    );
    let servers = if servers.is_empty() { vec![host_name()?] } else { servers };
    let servers: Vec<String> = servers.iter().map(|host| host.trim().to_lowercase()).collect();
    servers.iter().try_for_each(|host| check_host(host))?;
    ensure!(
        matches!(servers.len(), 1 | 3) && BTreeSet::from_iter(&servers).len() == servers.len(),
        "give one server, or three different ones: of two, neither could go on alone"
    );
    if administrators.is_empty() {
        administrators.extend(std::env::var("SUDO_USER").ok().filter(|user| user != "root"));
    }
    let check = |user: &String| check_label("an administrator's name", user).map_err(|problem| anyhow!(problem));
    administrators.iter().try_for_each(check)?;
    // These are only warnings, since DNS names and accounts may be added later.
    for host in servers.iter().filter(|host| (host.as_str(), 0).to_socket_addrs().is_err()) {
        print::note(format!("warning: {host} does not resolve here; every host must be able to resolve it"));
    }
    for user in administrators.iter().filter(|user| matches!(User::from_name(user), Ok(None))) {
        print::note(format!("warning: this host has no account {user}; correct `administrators` in coordinator.toml"));
    }
    let cluster = Cluster { servers, administrators, secret: Keys::generate().to_text() };
    Ok(Record { cluster, authority: CertifiedKey::new_authority()? })
}
