//! `neap join`: installs a node's, a gateway's or a further server's file.

use std::path::Path;

use anyhow::{Result, ensure};
use neap_files::text_file;
use neap_protocol::api::{Invitation, Member};
use serde::Deserialize;

use super::layout::{CREDENTIALS, Component, Layout, quoted};
use super::server::Server;
use super::units;
use crate::print;

const REMEDY: &str = "give a file just as `neap nodes add`, `neap gateways add` or `neap init` wrote it";

#[derive(Deserialize)]
#[serde(untagged)]
enum File {
    Member(Invitation),
    Server(Box<Server>),
}

pub fn run(file: &Path, layout: &Layout) -> Result<()> {
    let source = if file == "-" { Path::new("/dev/stdin") } else { file };
    let contents: File = text_file::read_secret_toml(source, REMEDY)?;
    let (name, components, authority) = match &contents {
        File::Server(server) => (server.host.as_str(), &Component::SERVER[..], &server.authority),
        File::Member(Invitation { role: Member::Node, name, authority, .. }) => {
            (name.as_str(), &[Component::Agent][..], authority)
        }
        File::Member(Invitation { name, authority, .. }) => (name.as_str(), &[Component::Gateway][..], authority),
    };
    layout.check_cluster(authority)?;
    let was_set_up = layout.config(components[0]).exists();
    units::install(layout, components)?;
    match &contents {
        File::Server(server) => server.install(layout)?,
        File::Member(invitation) => install(invitation, components[0], layout)?,
    }
    let advice = if file == "-" { String::new() } else { format!("; now delete {}", file.display()) };
    print::note(format!("set up {name} in {}{advice}", layout.root.display()));
    units::say_how_to_start(layout, components, was_set_up);
    Ok(())
}

fn install(
    Invitation { name, nats_url, authority, credentials, .. }: &Invitation,
    component: Component,
    layout: &Layout,
) -> Result<()> {
    let config = layout.config(component);
    if config.exists() {
        let table: toml::Table = text_file::read_toml(&config)?;
        ensure!(
            table.get("name").and_then(toml::Value::as_str) == Some(name.as_str()) && table.contains_key("nats"),
            "this file is for {name}, and {} is not; check the host, or move that away",
            config.display()
        );
    }
    let own = match component {
        Component::Agent => format!("state_dir = {}", quoted(layout.state(component))),
        _ => "# To serve other hosts, change this, and add [tls] at the end.\nlisten = \"127.0.0.1:7411\"".to_owned(),
    };
    layout.write_authority(authority)?;
    layout.write_secret(component, CREDENTIALS, credentials)?;
    let nats = layout.nats_table(component, nats_url);
    layout.write_config_if_absent(
        component,
        &format!("# Its key is for this name alone.\nname = \"{name}\"\n{own}\n\n{nats}"),
    )
}
