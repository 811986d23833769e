//! `neap join`: installs a node's, a gateway's, a login node's or a further server's file.

use std::path::Path;

use anyhow::{Result, ensure};
use neap_files::text_file;
use neap_protocol::api::{Invitation, LoginNodeInvitation, Member};
use serde::Deserialize;

use super::layout::{CREDENTIALS, Component, Layout, quoted};
use super::server::Server;
use super::units;
use crate::{login_node, print};

const REMEDY: &str =
    "give a file just as `neap nodes add`, `neap gateways add`, `neap login-nodes add` or `neap init` wrote it";

#[derive(Deserialize)]
#[serde(untagged)]
enum File {
    Member(Invitation),
    LoginNode(LoginNodeInvitation),
    Server(Box<Server>),
}

pub fn run(file: &Path, layout: &Layout) -> Result<()> {
    let source = if file == "-" { Path::new("/dev/stdin") } else { file };
    let contents: File = text_file::read_secret_toml(source, REMEDY)?;
    let (name, components, authority) = match &contents {
        File::Server(server) => (server.host.as_str(), &Component::SERVER[..], &server.authority),
        File::LoginNode(LoginNodeInvitation { name, authority, .. }) => {
            (name.as_str(), &[Component::LoginNode][..], authority)
        }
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
        File::LoginNode(invitation) => install_login_node(invitation, layout)?,
        File::Member(invitation) => install(invitation, components[0], layout)?,
    }
    let advice = if file == "-" { String::new() } else { format!("; now delete {}", file.display()) };
    print::note(format!("set up {name} in {}{advice}", layout.root.display()));
    units::say_how_to_start(layout, components, was_set_up);
    Ok(())
}

fn install_login_node(
    LoginNodeInvitation { name, urls, authority, pin, key }: &LoginNodeInvitation,
    layout: &Layout,
) -> Result<()> {
    let (component, key_name) = (Component::LoginNode, "signing.key");
    let file = layout.config(component);
    ensure!(
        !file.exists() || text_file::read_toml::<login_node::Config>(&file)?.name == *name,
        "this file is for {name}, and {} is not; check the host, or move that away",
        file.display()
    );
    layout.write_authority(authority)?;
    layout.write_secret(component, key_name, key)?;
    let config = login_node::Config {
        name: name.clone(),
        urls: urls.clone(),
        pin: pin.clone(),
        key_file: layout.secret(component, key_name),
        socket: if layout.is_system { login_node::usual_socket() } else { layout.root.join("login-node.sock") },
        min_uid: login_node::usual_min_uid(),
    };
    layout.write_config_if_absent(component, &toml::to_string(&config)?)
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
