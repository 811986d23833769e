//! `policy show`, `policy apply` and `policy import`.

use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use neap_client::{Client, Method};
use neap_files::text_file::SizeLimit;
use neap_import::accounts::{self, Imported};
use neap_policy::Policy;
use neap_protocol::api::PolicyOutcome;
use neap_spec::text::{counted, printable};

use super::{Context, why};
use crate::{files, print};

const ACCOUNTS: SizeLimit =
    SizeLimit { kind: "a file of accounts", bytes: 64 << 20, remedy: "leave out the tables of jobs and usage" };

pub(super) async fn show(context: &Context, previous: Option<usize>) -> Result<()> {
    let which = previous.map(|back| format!("&previous={back}")).unwrap_or_default();
    let path = |format| format!("/v1/policy?format={format}{which}");
    if context.json {
        return print::json(&context.client.get::<serde_json::Value>(&path("json")).await?);
    }
    print::bytes_to(io::stdout(), context.client.request(Method::GET, &path("toml"), Vec::new()).await?.body())
}

pub(super) async fn apply(context: &Context, file: &Path, dry_run: bool) -> Result<()> {
    let outcome = send(&context.client, read_checked(file)?, dry_run).await?;
    context.show(&outcome, |outcome| {
        print::note(match (outcome.changed, outcome.applied) {
            (false, _) => "this policy is the one in force already",
            (true, true) => "the new policy is in force",
            (true, false) => "this policy is valid, and differs from the one in force; nothing was changed",
        });
        if dry_run && outcome.changed && outcome.effects.is_empty() {
            print::note("no job would start, stop or be held because of it now");
        }
        why::print_effects(&outcome.effects)
    })
}

/// Reads a policy file, or fails with every problem in it.
pub fn read_checked(file: &Path) -> Result<String> {
    let text = files::read_text(file, &Policy::SIZE_LIMIT)?;
    Policy::parse(&text).map_err(|problems| print::refusal(file, &problems, "the policy is unchanged"))?;
    Ok(text)
}

pub(super) fn import(paths: &[PathBuf], json: bool) -> Result<()> {
    let read = |path: &PathBuf| Ok((path.display().to_string(), files::read_text(path, &ACCOUNTS)?));
    let texts = paths.iter().map(read).collect::<Result<Vec<_>>>()?;
    let named: Vec<(&str, &str)> = texts.iter().map(|(name, text)| (&**name, &**text)).collect();
    let Imported { policy, not_carried } = accounts::parse(&named).map_err(|problems| {
        let problems: Vec<String> = problems.iter().map(|(file, problem)| format!("{file}: {problem}")).collect();
        anyhow!("found {}", print::problems(&problems, "no policy was made"))
    })?;
    if json {
        return print::json(&serde_json::json!({ "policy": policy.as_file(), "not_carried": not_carried }));
    }
    print::bytes_to(io::stdout(), policy.to_toml().as_bytes())?;
    not_carried.iter().for_each(|what| print::note(format!("not carried over: {}", printable(what))));
    let (banks, associations) = (policy.banks.len() as u64, policy.associations().count() as u64);
    print::note(format!(
        "this policy has {} and {}; try it with `neap policy apply FILE --dry-run`",
        counted(banks, "bank"),
        counted(associations, "association")
    ));
    Ok(())
}

pub async fn send(client: &Client, text: String, dry_run: bool) -> Result<PolicyOutcome> {
    let reply = client.request(Method::PUT, &format!("/v1/policy?dry_run={dry_run}"), text.into()).await?;
    let outcome: PolicyOutcome = neap_client::parse(&reply)?;
    outcome.warnings.iter().for_each(|warning| print::note(format!("warning: {warning}")));
    Ok(outcome)
}
