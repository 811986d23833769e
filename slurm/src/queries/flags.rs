//! Reading the options of a query: input variables, lists, and the options that neap has no use for.

use std::ffi::OsString;

use anyhow::{Result, bail, ensure};

use super::CLUSTER_NAME;
use crate::getopt::{Given, Parsed, Syntax, Takes};

/// Parses a command line. Each of `variables` gives the option beside it, unless the command line does.
pub fn read(syntax: &Syntax, words: Vec<OsString>, variables: &[(&str, &'static str)]) -> Result<Parsed> {
    let mut parsed = syntax.read(words)?;
    for &(variable, name) in variables {
        let is_switch = syntax.flags.iter().any(|flag| flag.name == name && flag.takes == Takes::Nothing);
        let is_off =
            |value: &OsString| is_switch && ["false", "f", "no", "0"].iter().any(|off| value.eq_ignore_ascii_case(off));
        let value = std::env::var_os(variable).filter(|value| !value.is_empty() && !is_off(value));
        if let Some(value) = value.filter(|_| !parsed.has(name)) {
            parsed.options.insert(0, Given { name, value: Some(value) });
        }
    }
    if let Some(name) = ["json", "yaml"].into_iter().find(|name| parsed.has(name)) {
        bail!("--{name} is not supported; use a format option, or neap's own commands with --json");
    }
    let is_here = |name: &String| [CLUSTER_NAME, "all", "-1"].contains(&name.as_str());
    let clusters = list(&parsed, "clusters");
    ensure!(
        clusters.is_empty() || clusters.iter().any(is_here),
        "--clusters: there is one cluster, which is called {CLUSTER_NAME}"
    );
    Ok(parsed)
}

/// The items of an option's last value, which commas separate.
pub fn list(parsed: &Parsed, name: &str) -> Vec<String> {
    split(&parsed.text(name).unwrap_or_default())
}

/// The items of all of an option's values.
pub fn joined_lists(parsed: &Parsed, name: &str) -> Vec<String> {
    parsed.options.iter().filter(|given| given.name == name).flat_map(|given| split(&given.text())).collect()
}

pub fn split(list: &str) -> Vec<String> {
    list.split(',').map(str::trim).filter(|item| !item.is_empty()).map(str::to_owned).collect()
}

/// Whether a filter lets a value through. An empty one lets everything through.
pub fn allows(filter: &[String], value: &str) -> bool {
    filter.is_empty() || filter.iter().any(|each| each == value)
}

/// Slurm compares accounts in any letter case.
pub fn allows_any_case(filter: &[String], value: &str) -> bool {
    filter.is_empty() || filter.iter().any(|each| each.eq_ignore_ascii_case(value))
}

pub fn refuse_operands(parsed: &Parsed) -> Result<()> {
    match parsed.operands.first() {
        Some(word) => bail!("Unrecognized option: {:.40}", word.to_string_lossy()),
        None => Ok(()),
    }
}

/// Calls `show` once, or with `--iterate` again and again.
pub async fn repeat(parsed: &Parsed, mut show: impl AsyncFnMut() -> Result<()>) -> Result<()> {
    let Some(text) = parsed.text("iterate") else { return show().await };
    let Some(seconds) = text.parse::<u32>().ok().filter(|&seconds| seconds > 0) else {
        bail!("--iterate={text:.40}: give a number of seconds");
    };
    loop {
        show().await?;
        crate::print::line("")?;
        tokio::time::sleep(std::time::Duration::from_secs(seconds.into())).await;
    }
}
