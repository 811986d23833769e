//! `reservations`, `reservations set` and `reservations remove`.

use anyhow::Result;
use neap_client::{Method, segment};
use neap_protocol::api::{ReservationRequest, ReservationView};
use neap_slurm::hostlist;
use nix::unistd::User;
use serde_json::json;

use super::Context;
use crate::args::ReservationOptions;
use crate::print::{self, joined, or_dash};

pub async fn list(context: &Context) -> Result<()> {
    let all: Vec<ReservationView> = context.client.get("/v1/reservations").await?;
    context.show(&all, |all| print_table(all))
}

pub async fn set(context: &Context, options: ReservationOptions) -> Result<()> {
    let until = options.until().map_err(anyhow::Error::msg)?;
    let ReservationOptions { name, nodes, from, user, bank, maintenance, reason, .. } = options;
    let (from, until) = (from.map(|time| format!("{time:.0}")), format!("{until:.0}"));
    let nodes = hostlist::expand(&nodes.join(","))?;
    let request = ReservationRequest { nodes, from, until, users: user, banks: bank, maintenance, reason };
    let before: Vec<ReservationView> = context.client.get("/v1/reservations").await?;
    let made: ReservationView = context.client.send(Method::PUT, &path(&name), &request).await?;
    if let Some(old) = before.iter().find(|each| each.name == name) {
        print::note(format!("this replaces the reservation {name}, which was {}", old.summary()));
    }
    for user in made.users.iter().filter(|user| matches!(User::from_name(user), Ok(None))) {
        print::note(format!("warning: this host has no account {user}; check the spelling"));
    }
    context.show(&made, |made| print_table(std::slice::from_ref(made)))
}

pub async fn remove(context: &Context, name: &str) -> Result<()> {
    context.client.request(Method::DELETE, &path(name), Vec::new()).await?;
    context.confirm(&json!({ "removed": name }), &format!("the reservation {name} is removed"))
}

fn path(name: &str) -> String {
    format!("/v1/reservations/{}", segment(name))
}

fn print_table(all: &[ReservationView]) -> Result<()> {
    let row = |each: &ReservationView| {
        vec![
            each.name.clone(),
            if each.active { "active" } else { "planned" }.to_owned(),
            each.from.clone(),
            each.until.clone(),
            hostlist::compress(each.nodes.iter().map(|node| node.as_str())),
            each.holders(),
            or_dash(Some(joined(&each.in_the_way, ","))),
            each.reason.clone().unwrap_or_default(),
        ]
    };
    print::table(&["NAME", "STATE", "FROM", "UNTIL", "NODES", "FOR", "IN THE WAY", "REASON"], all.iter().map(row))?;
    if all.iter().any(|each| !each.in_the_way.is_empty()) {
        print::note(
            "jobs in the way are guaranteed, so training goes on until it ends, and a model moves if there is room",
        );
    }
    Ok(())
}
