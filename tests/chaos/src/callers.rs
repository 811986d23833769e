//! The model's users, and the check that no reply is cut or changed. A request that a gateway has taken is not repeated.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::Command;
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use fastrand::Rng;
use model_stand_in::Reading;
use neap_spec::units::Time;
use serde_json::{Value, json};

use crate::cluster::{Cluster, GATEWAYS, address};
use crate::faults::Outage;
use crate::job::{Event, MODEL, Record};
use crate::replica::{KILL_FILE, model};

const UPDATE_EVERY: Duration = Duration::from_secs(20);
const KILL_EVERY: Duration = Duration::from_secs(7);
/// Longer than any outage.
const MAX_WAIT: Duration = Duration::from_secs(120);
/// How long after a fault has ended its effects may last.
const AFTERMATH: Duration = Duration::from_secs(15);

pub struct Call {
    name: String,
    request: Value,
    gateway: &'static str,
    began: Time,
    ended: Time,
    reading: Reading,
}

fn with_version(cluster: &Cluster, line: &str, version: u32) -> Result<Command> {
    let mut command = cluster.neap(&format!("{line} --"));
    command.arg(env::current_exe()?).args(["replica", &version.to_string()]);
    Ok(command)
}

pub fn serve_model(cluster: &Cluster) -> Result<()> {
    let flags = format!("--min-gpu 2 --max-gpu 12 --grace 2s --public --max-wait {}s --wait", MAX_WAIT.as_secs());
    let served = with_version(cluster, &format!("serve {MODEL} --user {MODEL} {flags}"), 0)?.output()?;
    ensure!(served.status.success(), "cannot start the model");
    Ok(())
}

/// Calls and updates the model, and kills its replicas, until `end`.
pub fn call_model(cluster: &Cluster, mut random: Rng, end: Instant) -> Result<Vec<Call>> {
    scope(|scope| {
        let (began, mut calls, mut version, mut kills) = (Instant::now(), Vec::new(), 0, 0);
        while Instant::now() < end {
            if began.elapsed() >= UPDATE_EVERY * version + UPDATE_EVERY / 2 {
                version += 1;
                let mut update = with_version(cluster, &format!("update {MODEL}"), version)?;
                scope.spawn(move || update.output());
            }
            if began.elapsed() >= KILL_EVERY * (kills + 1) {
                kills += 1;
                fs::write(cluster.folder.join(KILL_FILE), "")?;
            }
            let name = format!("call-{}", calls.len());
            let mut request = json!({"model": MODEL, "user": name, "max_tokens": random.u8(1..120)});
            match random.bool() {
                true => request["messages"] = json!([{"role": "user", "content": name}]),
                false => request["prompt"] = json!(name),
            }
            if random.u8(..4) > 0 {
                (request["stream"], request["stream_options"]) = (json!(true), json!({"include_usage": true}));
            }
            let first = random.usize(..GATEWAYS.len());
            calls.push(scope.spawn(move || call(name, request, first)));
            sleep(Duration::from_millis(random.u64(..500)));
        }
        calls.into_iter().map(|call| call.join().expect("a caller does not panic")).collect()
    })
}

fn call(name: String, request: Value, first: usize) -> Result<Call> {
    let connect = |&gateway| {
        sleep(Duration::from_millis(20));
        let address: SocketAddr = format!("{}:7411", address(gateway)).parse().ok()?;
        Some((gateway, Time::now(), TcpStream::connect_timeout(&address, Duration::from_secs(1)).ok()?))
    };
    let connection = GATEWAYS.iter().cycle().skip(first).take(2000).find_map(connect);
    let (gateway, began, mut stream) = connection.context("no gateway takes connections")?;
    let (path, body) =
        (if request["prompt"].is_null() { "chat/completions" } else { "completions" }, request.to_string());
    stream.set_read_timeout(Some(2 * MAX_WAIT))?;
    // With HTTP/1.0 the reply is not chunked. What comes before an error is kept.
    let sent = format!("POST /v1/{path} HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}", body.len());
    let mut reply = Vec::new();
    let _ = stream.write_all(sent.as_bytes()).and_then(|()| stream.read_to_end(&mut reply));
    let reading = Reading::of(String::from_utf8_lossy(&reply).split_once("\r\n\r\n").unwrap_or_default().1);
    Ok(Call { name, request, gateway, began, ended: Time::now(), reading })
}

pub fn check_all(cluster: &Cluster, calls: &[Call], records: &[Record], outages: &[Outage]) -> Result<()> {
    let (mut counts, mut log) = (BTreeMap::<&str, usize>::new(), fs::File::create(cluster.folder.join("replies.log"))?);
    for call in calls {
        let outcome = check(call, records, outages)?;
        writeln!(log, "{} at {}, until {}: {outcome}", call.name, call.gateway, call.ended.rfc3339())?;
        *counts.entry(outcome).or_default() += 1;
    }
    println!("of {} replies:", calls.len());
    counts.iter().for_each(|(outcome, count)| println!("{count:6} {outcome}"));
    ensure!(counts.contains_key(MOVED) && counts.contains_key(SURVIVED), "too few replies moved to prove anything");
    Ok(())
}

const MOVED: &str = "were whole, after a hand-over";
const SURVIVED: &str = "were whole, after their replica was killed";

fn check(call: &Call, all: &[Record], outages: &[Outage]) -> Result<&'static str> {
    let Call { name, request, gateway, began, ended, reading } = call;
    let records: Vec<&Record> = all.iter().filter(|record| record.name == *name).collect();
    let visited = |record: &&Record| if let Event::Visited(version) = record.event { Some(version) } else { None };
    let versions: Vec<u32> = records.iter().filter_map(visited).collect();
    let was_killed = records.iter().any(|record| matches!(record.event, Event::Killed(_)));
    let id = reading.ids.first().map_or("", String::as_str);
    let mut undisturbed = versions.iter().map(|&version| model(version).reading(request, id));
    if reading.is_done {
        ensure!(undisturbed.any(|right| right == *reading), "{name} is changed: {reading:?}, {records:?}");
        return Ok(match versions.len() {
            1 => "were whole, from one replica",
            _ if was_killed => SURVIVED,
            _ => MOVED,
        });
    }
    let is_beginning = reading.text.is_empty() || undisturbed.any(|right| right.text.starts_with(&reading.text));
    ensure!(is_beginning && reading.ids.len() <= 1, "{name} is changed: {reading:?}, {records:?}");
    let near =
        || outages.iter().filter(|outage| outage.at <= *ended && *began <= outage.at + outage.length + AFTERMATH);
    let lost_gateway = || near().any(|outage| outage.is_kill() && outage.host == *gateway);
    let is_of_version = |record: &&Record| versions.last().is_some_and(|&last| record.event == Event::Killed(last));
    let lost_version = all.iter().filter(is_of_version).any(|record| (began..=ended).contains(&&record.at));
    let says = |words| reading.errors.iter().any(|error| error.contains(words));
    Ok(match () {
        () if reading.errors.is_empty() && lost_gateway() => "were cut when their gateway was killed",
        () if says("not yet heard") && lost_gateway() => "were refused by a new gateway that had heard no coordinator",
        () if says("has been updated") && lost_version => {
            "were cut with an error, as the last replica of their version was killed"
        }
        () if says("has been updated") && near().count() > 0 => {
            "were cut with an error, as their version was replaced around an outage"
        }
        () if says("failed on this request") && versions.len() >= 3 => {
            "were cut with an error, having lost three replicas"
        }
        () => bail!("{name} is cut, at {gateway}: {reading:?}, {records:?}"),
    })
}
