//! `scontrol show hostnames`, `hostlist` and `hostlistsorted`, which need no cluster.

use std::path::Path;

use anyhow::{Context, Result};
use neap_files::text_file;

use crate::{hostlist, print};

pub fn show(entity: &str, list: Option<&str>) -> Result<()> {
    if entity == "hostnames" {
        let own = || ["SLURM_JOB_NODELIST", "SLURM_NODELIST"].into_iter().find_map(|name| std::env::var(name).ok());
        let list =
            list.map(str::to_owned).or_else(own).context("host list is empty; give one, or run this in a job")?;
        return print::text(&hostlist::expand(&list)?.into_iter().map(|host| host + "\n").collect::<String>());
    }
    let list = list.context("give the hosts, or the absolute path of a file that lists them")?;
    let mut hosts = match list.starts_with('/') {
        true => hostlist::expand(&text_file::read(Path::new(list))?)?,
        false => hostlist::expand(list)?,
    };
    if entity == "hostlistsorted" {
        hosts.sort_by_cached_key(|host| hostlist::sort_key(host));
    }
    print::line(hostlist::compress(hosts))
}
