//! `scontrol`.

mod change;
mod hosts;
mod job_update;
mod show_cluster;
mod show_job;

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};

use super::flags;
use super::jobs::UnknownJob;
use crate::getopt::{Flag, Parsed, Syntax};
use crate::{cluster, print};

const USAGE: &str = "[OPTIONS] COMMAND

Commands:
  show job|step|node|partition|res [NAME] show config
  show hostnames|hostlist|hostlistsorted [LIST]
  hold|release|requeue|requeuehold JOB,...
  update JobId=JOB KEY=VALUE...           update NodeName=LIST State=DRAIN|RESUME
  wait_job JOB                            ping";

const FLAGS: &[Flag] = &[
    Flag::switch("details").short('d').help("Show what a job has on each node"),
    Flag::switch("oneliner").short('o').help("Give each record one line"),
    Flag::switch("quiet").short('Q').help("Print only errors"),
    Flag::value("clusters").short('M').aliases(&["cluster"]),
    Flag::switch("json"),
    Flag::switch("yaml"),
    // These print the same in a cluster that is not federated and hides no partition.
    Flag::switch("all").short('a'),
    Flag::switch("hide"),
    Flag::switch("federation"),
    Flag::switch("future").short('F'),
    Flag::switch("local"),
    Flag::switch("sibling"),
    Flag::switch("verbose").short('v'),
];

/// Each command or entity, after the number of letters that it may be shortened to.
const COMMANDS: [(usize, &str); 12] = [
    (3, "show"),
    (1, "update"),
    (4, "hold"),
    (5, "uhold"),
    (3, "release"),
    (3, "requeue"),
    (8, "requeuehold"),
    (2, "wait_job"),
    (3, "ping"),
    (4, "version"),
    (2, "help"),
    (2, "completing"),
];

const ENTITIES: [(usize, &str); 13] = [
    (1, "jobs"),
    (4, "jobid"),
    (1, "steps"),
    (1, "nodes"),
    (5, "nodename"),
    (1, "partitions"),
    (10, "partitionname"),
    (1, "config"),
    (1, "reservations"),
    (1, "licenses"),
    (5, "hostnames"),
    (5, "hostlist"),
    (9, "hostlistsorted"),
];

const REFUSED: [(&[&str], &str); 7] = [
    (&["suspend", "resume"], "neap freezes no job; `neap pause` stops one until `neap resume`"),
    (
        &["create", "delete", "reconfigure"],
        "queues and limits are in the policy; see `neap policy`, and `neap reservations`",
    ),
    (&["top"], "raise the Nice of your other jobs instead, or as an administrator use `neap expedite`"),
    (&["write"], "`neap rerun` runs a job's script again"),
    (&["reboot", "cancel_reboot"], "drain the node, and reboot it yourself"),
    (&["listpids", "pidinfo"], "run ps in the job with `neap exec`"),
    (&["token"], "use `neap token create`"),
];

pub fn main(words: Vec<OsString>) -> Result<ExitCode> {
    let syntax = Syntax { usage: USAGE, flags: FLAGS, stops_at_operand: false };
    let parsed = flags::read(&syntax, words, &[("SLURM_CLUSTERS", "clusters")])?;
    print::set_quiet(parsed.has("quiet"));
    let words: Vec<String> = parsed.operands.iter().map(|word| word.to_string_lossy().into_owned()).collect();
    let (word, rest) = words.split_first().context("there is no interactive mode; give a command, or see --help")?;
    if let Some((_, remedy)) = REFUSED.iter().find(|(names, _)| names.contains(&word.to_lowercase().as_str())) {
        bail!("`{word}` is not supported; {remedy}");
    }
    let unknown = || format!("invalid keyword: {word:.40}; `scontrol --help` lists the commands that neap has");
    let is_success = match find(&COMMANDS, word).with_context(unknown)? {
        "help" => syntax.read(vec!["--help".into()]).map(|_| true)?,
        "version" => print::version().map(|()| true)?,
        "show" => return UnknownJob::report(show(&parsed, rest).map(|()| ExitCode::SUCCESS)),
        command => cluster::block_on(async {
            let client = cluster::client()?;
            match command {
                "ping" => show_cluster::ping(&client).await,
                "completing" => show_job::completing(&client).await.map(|()| true),
                "update" => change::update(&client, rest).await,
                _ => change::act(&client, command, rest).await,
            }
        })?,
    };
    Ok(if is_success { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn find(known: &[(usize, &'static str)], word: &str) -> Option<&'static str> {
    let word = word.to_lowercase();
    known.iter().find(|(least, name)| word.len() >= *least && name.starts_with(&word)).map(|&(_, name)| name)
}

fn show(parsed: &Parsed, words: &[String]) -> Result<()> {
    let (word, rest) = words.split_first().context("say what to show, such as job, node, partition or hostnames")?;
    // `show job=7` is `show job 7`.
    let (word, attached) = word.split_once('=').map_or((word.as_str(), None), |(word, name)| (word, Some(name)));
    let names: Vec<&str> = attached.into_iter().chain(rest.iter().map(String::as_str)).collect();
    ensure!(names.len() < 2, "too many arguments for keyword:show; separate names with commas");
    let unknown = || format!("invalid entity:{word:.40} for keyword:show; `scontrol --help` lists those that neap has");
    let (entity, name) = (find(&ENTITIES, word).with_context(unknown)?, names.first().copied());
    if entity.starts_with("host") {
        return hosts::show(entity, name);
    }
    let records = cluster::block_on(async {
        let client = cluster::client()?;
        match entity {
            "jobs" | "jobid" => show_job::jobs(&client, name, parsed.has("details")).await,
            "steps" => show_job::steps(&client, name).await,
            "nodes" | "nodename" => show_cluster::nodes(&client, name, parsed.has("details")).await,
            "partitions" | "partitionname" => show_cluster::partitions(&client, name).await,
            "reservations" => super::reservations::records(&client, name).await,
            "config" => show_cluster::config(&client).await.map(|()| Vec::new()),
            _ => print::line(format_args!("No {entity} in the system")).map(|()| Vec::new()),
        }
    })?;
    let (between, end) = if parsed.has("oneliner") { (" ", "\n") } else { ("\n   ", "\n\n") };
    print::text(&records.iter().map(|lines| lines.join(between) + end).collect::<String>())
}

/// The lines of `Key=Value` pairs that describe one thing.
type Record = Vec<String>;

fn or_null(value: Option<String>) -> String {
    value.filter(|value| !value.is_empty()).unwrap_or_else(|| "(null)".to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_word_may_be_shortened_while_it_stays_clear() {
        let entities = ["JOB", "hostname", "hostlist", "hostlists", "host", "part"].map(|word| find(&ENTITIES, word));
        let meant =
            [Some("jobs"), Some("hostnames"), Some("hostlist"), Some("hostlistsorted"), None, Some("partitions")];
        assert_eq!(entities, meant);
        assert_eq!(
            ["requeue", "requeueh", "re"].map(|word| find(&COMMANDS, word)),
            [Some("requeue"), Some("requeuehold"), None]
        );
    }
}
