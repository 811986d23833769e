//! The values of the options that count things, name nodes or choose how files are opened.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use neap_files::text_file;

use super::Options;
use crate::getopt::Given;
use crate::hostlist;
use crate::units::parse_count;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Gpus {
    pub model: Option<String>,
    pub count: u32,
}

impl Options {
    /// A count, which must be above 0.
    pub fn count(&self, name: &str) -> Result<Option<u32>> {
        self.parsed(name, positive)
    }

    /// The fewest and the most nodes.
    pub fn nodes(&self) -> Result<Option<(u32, u32)>> {
        self.parsed("nodes", |text| {
            let (least, most) = text.split_once('-').unwrap_or((text, text));
            let (least, most) = (positive(least)?, positive(most)?);
            ensure!(least <= most, "the range {text} runs backwards");
            Ok((least, most))
        })
    }

    /// Reads `--gres`, `--gpus`, `--gpus-per-node` or `--gpus-per-task`. `--gres=none` is 0 GPUs.
    pub fn gpus(&self, name: &str) -> Result<Option<Gpus>> {
        self.parsed(name, |text| if name == "gres" { generic_resources(&text.to_lowercase()) } else { gpus(text) })
    }

    /// Whether `--open-mode` empties a file, rather than appending to it.
    pub fn truncates(&self) -> Result<Option<bool>> {
        self.parsed("open-mode", |text| match text.chars().next() {
            Some('t' | 'T') => Ok(true),
            Some('a' | 'A') => Ok(false),
            _ => bail!("\"{text:.40}\" is not a mode; use append or truncate"),
        })
    }

    /// Reads `--nodelist` or `--exclude`. A value with a `/` names a file, as does `--nodefile`.
    pub fn hosts(&self, name: &str) -> Result<Vec<String>> {
        let name = if name == "nodelist" && self.has("nodefile") { "nodefile" } else { name };
        let hosts = self.parsed(name, |text| match name == "nodefile" || text.contains('/') {
            true => {
                let file = text_file::read(Path::new(text))?;
                hostlist::expand(&Vec::from_iter(file.lines().filter_map(|line| line.split('#').next())).join(","))
            }
            false => hostlist::expand(text),
        });
        Ok(hosts?.unwrap_or_default())
    }
}

fn positive(text: &str) -> Result<u32> {
    let count = parse_count(text)?;
    ensure!(count > 0, "it must be at least 1");
    Ok(count)
}

/// Reads `2`, `a100:2`, or a model alone for one.
fn gpus(text: &str) -> Result<Gpus> {
    ensure!(!text.contains(','), "a job has one model of GPU; ask for one");
    let (model, count) = match text.rsplit_once(':') {
        Some((model, count)) => (Some(model), parse_count(count)?),
        None if text.contains(char::is_alphabetic) => (Some(text), 1),
        None => (None, parse_count(text)?),
    };
    Ok(Gpus { model: model.filter(|model| !model.is_empty() && count > 0).map(str::to_lowercase), count })
}

pub fn generic_resources(text: &str) -> Result<Gpus> {
    let mut found = None;
    for item in text.split(',').filter(|item| !["", "none"].contains(item)) {
        let item = item.strip_prefix("gres/").or(item.strip_prefix("gres:")).unwrap_or(item);
        match item.split_once([':', '=']).unwrap_or((item, "1")) {
            ("gpu", amount) => {
                ensure!(found.replace(gpus(amount)?).is_none(), "a job has one model of GPU; ask for one")
            }
            _ => bail!("Invalid generic resource (gres) specification: neap counts only GPUs; remove {item:.40}"),
        }
    }
    Ok(found.unwrap_or_default())
}

/// Turns `--tres-per-task=cpu=4,gres/gpu:a100=1` into the options that say the same.
pub fn per_task(text: &str) -> Result<Vec<Given>> {
    let option = |item: &str| {
        let item = item.to_lowercase().replace('=', ":");
        let (name, value) =
            match item.strip_prefix("gres/").or(item.strip_prefix("gres:")).unwrap_or(&item).split_once(':') {
                Some(("cpu", count)) => ("cpus-per-task", count),
                Some(("gpu", amount)) => ("gpus-per-task", amount),
                _ => bail!("neap counts only cpu=N and gres/gpu=N; remove {item:.40}"),
            };
        Ok(Given { name, value: Some(value.into()) })
    };
    text.split(',').map(option).collect()
}
