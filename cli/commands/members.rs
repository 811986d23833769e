//! Adding and removing nodes, gateways and login nodes, and listing the last two.

use anyhow::Result;
use neap_client::{Method, segment};
use neap_protocol::api::{GatewayView, Invitation, LoginNodeInvitation, LoginNodeView, Member};
use neap_spec::text::counted;
use serde::Serialize;
use serde_json::json;

use super::Context;
use crate::args::AddOptions;
use crate::{print, setup};

pub async fn add(context: &Context, member: Member, options: AddOptions) -> Result<()> {
    let path = format!("/v1/{}s/{}?new_key={}", member.word(), options.name, options.new_key);
    let invitation: Invitation = context.client.send(Method::PUT, &path, &()).await?;
    save(context, &invitation, options)
}

pub async fn add_login_node(context: &Context, options: AddOptions, administrators: bool) -> Result<()> {
    let path = format!("/v1/login-nodes/{}?new_key={}&administrators={administrators}", options.name, options.new_key);
    let invitation: LoginNodeInvitation = context.client.send(Method::PUT, &path, &()).await?;
    save(context, &invitation, options)
}

fn save(
    context: &Context,
    invitation: &impl Serialize,
    AddOptions { name, output, new_key }: AddOptions,
) -> Result<()> {
    let file = output.unwrap_or_else(|| format!("{name}.neap").into());
    setup::write_invitation(&file, invitation)?;
    context.show(&json!({ "name": name, "file": file.to_string_lossy() }), |_| {
        if new_key {
            print::note(format!("{name}'s earlier key is revoked"));
        }
        setup::explain_invitation(&file, name.as_str());
        Ok(())
    })
}

pub async fn remove_node(context: &Context, node: &str, force: bool) -> Result<()> {
    let outcome = "is removed, and any work on it is given up. If it had a key from `neap nodes add`, that is revoked";
    remove(context, node, &format!("/v1/nodes/{}?force={force}", segment(node)), outcome).await
}

pub async fn remove_gateway(context: &Context, name: &str) -> Result<()> {
    let outcome = "gets no more routes. Stop it too, or it goes on serving those that it has";
    remove(context, name, &format!("/v1/gateways/{}", segment(name)), outcome).await
}

pub async fn remove_login_node(context: &Context, name: &str) -> Result<()> {
    let outcome = "is no longer trusted, and the tokens that were made there are revoked. Its users' jobs go on";
    remove(context, name, &format!("/v1/login-nodes/{}", segment(name)), outcome).await
}

async fn remove(context: &Context, name: &str, path: &str, outcome: &str) -> Result<()> {
    context.client.request(Method::DELETE, path, Vec::new()).await?;
    context.confirm(&json!({ "removed": name }), &format!("{name} {outcome}"))
}

pub async fn list_gateways(context: &Context) -> Result<()> {
    let gateways: Vec<GatewayView> = context.client.get("/v1/gateways").await?;
    let row = |gateway: &GatewayView| {
        let reported = gateway.reported_seconds_ago.map(|seconds| format!("{} ago", counted(seconds, "second")));
        vec![gateway.name.to_string(), gateway.url.clone(), print::or_dash(reported)]
    };
    context.show(&gateways, |gateways| print::table(&["NAME", "URL", "REPORTED"], gateways.iter().map(row)))
}

pub async fn list_login_nodes(context: &Context) -> Result<()> {
    let nodes: Vec<LoginNodeView> = context.client.get("/v1/login-nodes").await?;
    let row = |node: &LoginNodeView| {
        let whom = if node.administrators { "users, administrators" } else { "users" };
        vec![node.name.to_string(), node.id.clone(), whom.to_owned(), node.added_at.clone()]
    };
    context.show(&nodes, |nodes| print::table(&["NAME", "ID", "VOUCHES FOR", "ADDED"], nodes.iter().map(row)))
}
