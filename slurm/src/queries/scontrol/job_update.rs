//! Reads the `Key=Value` pairs of `scontrol update JobId=...`.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use neap_protocol::api::Update;
use neap_spec::units::format_duration;

use crate::hostlist;
use crate::options::{Gpus, add_dependencies, constraint, generic_resources};
use crate::units::{Tense, parse_count, parse_date, parse_size, parse_time_limit};

/// Each key, after the number of letters that it may be shortened to.
#[rustfmt::skip]
const KEYS: [(usize, &str); 26] = [
    (5, "timelimit"), (2, "nice"), (2, "name"), (4, "jobname"), (3, "comment"), (2, "partition"), (2, "account"),
    (1, "dependency"), (2, "starttime"), (2, "eligibletime"), (6, "arraytaskthrottle"), (4, "requeue"), (4, "numnodes"),
    (8, "reqnodes"), (4, "numtasks"), (8, "taskspernode"), (4, "cpuspertask"), (4, "mincpusnode"), (10, "minmemorynode"),
    (10, "minmemorycpu"), (2, "gres"), (8, "trespernode"), (1, "features"), (9, "reqnodelist"), (3, "excnodelist"),
    (8, "nodelist"),
];

/// The keys must be in lower case.
pub fn read(pairs: &[(String, &str)]) -> Result<Update> {
    ensure!(!pairs.is_empty(), "No changes specified");
    let mut update = Update::default();
    for (written, value) in pairs {
        // `TimeLimit+=30` is `TimeLimit=+30`.
        let (key, sign) = written.split_at(written.trim_end_matches(['+', '-']).len());
        let key = super::find(&KEYS, key).filter(|&key| sign.is_empty() || key == "timelimit");
        let key = key.with_context(|| format!("Update of this parameter is not supported: {written:.40}"))?;
        set(&mut update, key, &format!("{sign}{value}")).with_context(|| format!("{written}={value:.40}"))?;
    }
    Ok(update)
}

fn set(Update { request, unset, .. }: &mut Update, key: &str, value: &str) -> Result<()> {
    let (text, count) = (Some(value.to_owned()), || parse_count(value).map(Some));
    let mut clear = |option: &str| unset.push(option.to_owned());
    match key {
        "timelimit" => match time_limit(value)? {
            None => clear("time"),
            time => request.time = time,
        },
        "nice" => request.nice = count()?,
        "name" | "jobname" => request.name = text,
        "comment" => request.comment = text,
        "partition" => request.queue = text,
        "account" => request.bank = text,
        "dependency" => {
            // The list replaces the job's own.
            request.singleton = Some(false);
            add_dependencies(value, request)?;
            if request.dependencies().next().is_none() {
                clear("after");
            }
        }
        "starttime" | "eligibletime" => request.begin = Some(parse_date(value, Tense::Future)?.rfc3339()),
        "arraytaskthrottle" => request.array_limit = count()?,
        "requeue" if parse_count(value)? == 0 => request.run_once = Some(true),
        "requeue" => request.requeue = Some(true),
        "numnodes" | "reqnodes" => {
            let (least, most) = value.split_once('-').unwrap_or((value, value));
            (request.nodes, request.max_nodes) = (Some(parse_count(least)?), Some(parse_count(most)?));
        }
        "numtasks" => request.totals.processes = count()?,
        "taskspernode" => request.totals.processes_per_node = count()?,
        "cpuspertask" => request.totals.cores_per_process = count()?,
        "mincpusnode" => request.cores = count()?,
        "minmemorynode" => match parse_size(value)? {
            0 => request.totals.all_memory = Some(true),
            bytes => request.memory_bytes = Some(bytes),
        },
        "minmemorycpu" => request.totals.memory_per_core = Some(parse_size(value)?),
        "gres" | "trespernode" => {
            let Gpus { model, count } = generic_resources(&value.to_lowercase())?;
            if model.is_none() {
                clear("gpu_model");
            }
            (request.gpus, request.gpu_model) = (Some(count), model);
        }
        "features" if value.is_empty() => clear("constraint"),
        "features" => request.constraint = constraint(value, false)?,
        "reqnodelist" if value.is_empty() => clear("on_nodes"),
        "reqnodelist" => request.on_nodes = hostlist::expand(value)?,
        "excnodelist" if value.is_empty() => clear("exclude_nodes"),
        "excnodelist" => request.exclude_nodes = hostlist::expand(value)?,
        _ => bail!("a job cannot give up nodes; before it starts, use ReqNodeList or NumNodes"),
    }
    Ok(())
}

/// Returns neap's form of a limit, which a sign makes relative, or `None` for no limit.
fn time_limit(value: &str) -> Result<Option<String>> {
    let (sign, time) = value.split_at(usize::from(value.starts_with(['+', '-'])));
    let time = parse_time_limit(time)?.or((!sign.is_empty()).then_some(Duration::ZERO));
    Ok(time.map(|time| format!("{sign}{}", format_duration(time))))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn update(line: &str) -> Result<Update> {
        let pairs = line.split(' ').filter_map(|pair| pair.split_once('='));
        read(&pairs.map(|(key, value)| (key.to_lowercase(), value)).collect::<Vec<_>>())
    }

    #[test]
    fn a_sign_makes_a_time_limit_relative() {
        for (line, time) in [("TimeLimit=90", "1h30m"), ("timelimit=+1-0", "+1d"), ("TimeL-=1", "-1m")] {
            assert_eq!(update(line).unwrap().request.time.unwrap(), time);
        }
        assert_eq!(update("TimeLimit=UNLIMITED Dependency= Features=").unwrap().unset, ["time", "after", "constraint"]);
    }

    #[test]
    fn an_unknown_key_or_a_bad_value_is_refused_by_name() {
        for (line, complaint) in [("QOS=high", "supported: qos"), ("Nice+=1", "nice+"), ("NumNodes=x", "numnodes=x")] {
            assert!(format!("{:#}", update(line).unwrap_err()).contains(complaint), "{line}");
        }
    }
}
