//! `names` and `names release`.

use anyhow::Result;
use neap_client::{Method, segment};
use neap_protocol::api::ReservedName;

use super::Context;
use crate::print;

pub async fn list(context: &Context) -> Result<()> {
    let names: Vec<ReservedName> = context.client.get("/v1/names").await?;
    context.show(&names, |names| {
        let row = |each: &ReservedName| vec![each.name.clone(), each.user.clone(), each.until.clone()];
        print::table(&["NAME", "USER", "UNTIL"], names.iter().map(row))
    })
}

pub async fn release(context: &Context, name: &str) -> Result<()> {
    let released: ReservedName =
        context.client.send(Method::DELETE, &format!("/v1/names/{}", segment(name)), &()).await?;
    context.confirm(&released, &format!("anyone may now call a model {}", released.name))
}
