//! `policy show` and `policy apply`.

use std::io::{self, Read};
use std::path::Path;

use anyhow::{Result, anyhow};
use hyper::Method;
use neap_common::api::PolicyOutcome;
use neap_common::policy::Policy;
use neap_common::text::counted;
use neap_common::text_file;

use super::Context;
use crate::client::{self, Client};
use crate::print::{self, joined};

pub(super) async fn show(context: &Context) -> Result<()> {
    if context.json {
        return print::json(&context.client.get::<serde_json::Value>("/v1/policy").await?);
    }
    print::bytes_to(
        io::stdout(),
        context.client.exchange(Method::GET, "/v1/policy?format=toml", Vec::new()).await?.body(),
    )
}

pub(super) async fn apply(context: &Context, file: &Path, dry_run: bool) -> Result<()> {
    let outcome = send(&context.client, read_checked(file)?, dry_run).await?;
    context.show(&outcome, |outcome| {
        print::note(match (outcome.changed, outcome.applied) {
            (false, _) => "this policy is the one in force already",
            (true, true) => "the new policy is in force",
            (true, false) => "this policy is valid, and differs from the one in force; nothing was changed",
        });
        Ok(())
    })
}

/// Reads a policy file, or fails with every problem in it.
pub fn read_checked(file: &Path) -> Result<String> {
    let text = if file == Path::new("-") {
        let mut bytes = Vec::new();
        io::stdin().read_to_end(&mut bytes)?;
        text_file::decode(&bytes).map_err(|problem| anyhow!("standard input: {problem}"))?
    } else {
        text_file::read(file)?
    };
    Policy::parse(&text).map_err(|problems| {
        let count = counted(problems.len() as u64, "problem");
        anyhow!("{} has {count}, so the policy is unchanged:\n  {}", file.display(), joined(problems, "\n  "))
    })?;
    Ok(text)
}

pub async fn send(client: &Client, text: String, dry_run: bool) -> Result<PolicyOutcome> {
    let reply = client.exchange(Method::PUT, &format!("/v1/policy?dry_run={dry_run}"), text.into()).await?;
    let outcome: PolicyOutcome = client::parse(&reply)?;
    outcome.warnings.iter().for_each(|warning| print::note(format!("warning: {warning}")));
    Ok(outcome)
}
