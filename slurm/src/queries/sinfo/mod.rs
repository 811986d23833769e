//! `sinfo`.

mod fields;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::process::ExitCode;
use std::rc::Rc;

use anyhow::{Result, bail};
use fields::{FIELDS, Group, RANGES, TOTALS};
use neap_client::Client;

use super::columns::{self, Field, Format};
use super::dates;
use super::flags::{self, allows, list};
use super::nodes::{self, Load, Node};
use crate::getopt::{Flag, Parsed, Syntax};
use crate::{cluster, hostlist, print};

const FLAGS: &[Flag] = &[
    Flag::value("partition").short('p').help("Only these queues"),
    Flag::value("nodes").short('n').help("Only these nodes"),
    Flag::value("states").short('t').help("Only nodes in these states"),
    Flag::switch("dead").short('d').help("Only nodes that do not answer"),
    Flag::switch("responding").short('r').help("Only nodes that answer"),
    Flag::switch("Node").short('N').help("Give each node a line for each of its queues"),
    Flag::switch("summarize").short('s').help("Give each queue one line"),
    Flag::switch("list-reasons").short('R').help("List why nodes are out of service"),
    Flag::switch("long").short('l').help("Show more columns"),
    Flag::switch("exact").short('e').help("Keep nodes of different sizes on different lines"),
    Flag::value("format").short('o').help("The columns, like '%N %c %G'"),
    Flag::value("Format").short('O').help("The columns, like nodelist,gres:30,gresused"),
    Flag::value("sort").short('S').help("The letters of the columns to sort by, like P,-t"),
    Flag::switch("noheader").short('h').help("Leave out the headings"),
    Flag::value("iterate").short('i').help("Repeat every so many seconds"),
    Flag::switch("reservation").short('T').help("List the reservations"),
    Flag::value("clusters").short('M').aliases(&["cluster"]),
    Flag::switch("json"),
    Flag::switch("yaml"),
    // These print the same in a cluster that is not federated and hides no partition.
    Flag::switch("all").short('a'),
    Flag::switch("hide"),
    Flag::switch("federation"),
    Flag::switch("local"),
    Flag::switch("noconvert"),
    Flag::switch("verbose").short('v'),
];

const VARIABLES: &[(&str, &str)] =
    &[("SINFO_PARTITION", "partition"), ("SINFO_SORT", "sort"), ("SLURM_CLUSTERS", "clusters")];

const FORMAT: &str = "%#P %.5a %.10l %.6D %.6t %N";

pub fn main(words: Vec<OsString>) -> Result<ExitCode> {
    let parsed = flags::read(&Syntax { usage: "[OPTIONS]", flags: FLAGS, stops_at_operand: false }, words, VARIABLES)?;
    flags::refuse_operands(&parsed)?;
    if parsed.has("reservation") {
        cluster::block_on(async { super::reservations::print_table(&cluster::client()?).await })?;
        return Ok(ExitCode::SUCCESS);
    }
    let format = Format::chosen(&parsed, &FIELDS, preset(&parsed), ["SINFO_FORMAT", ""], FORMAT)?;
    cluster::block_on(async {
        let client = cluster::client()?;
        flags::repeat(&parsed, async || show(&client, &parsed, &format).await).await
    })?;
    Ok(ExitCode::SUCCESS)
}

fn preset(parsed: &Parsed) -> Option<&'static str> {
    Some(match ["summarize", "Node", "list-reasons", "long"].map(|name| parsed.has(name)) {
        [true, ..] => "%#P %.5a %.10l %.16F %N",
        [_, true, _, false] => "%#N %.6D %.#P %6t",
        [_, true, _, true] => "%#N %.6D %.#P %.11T %4c %.8z %.6m %.8d %.6w %.8f %20E",
        [_, _, true, false] => "%20E %9u %19H %N",
        [_, _, true, true] => "%20E %12U %19H %6t %N",
        [.., true] => "%#P %.5a %.10l %.10s %.4r %.8h %.10g %.6D %.11T %N",
        _ => return None,
    })
}

async fn show(client: &Client, parsed: &Parsed, format: &Format<Group>) -> Result<()> {
    let groups = groups(client, parsed, format).await?;
    let mut groups: Vec<&Group> = groups.iter().collect();
    // `#P` is the order of the policy's partitions, which is by name.
    let default = if parsed.has("Node") { "N" } else { "P,-t" };
    let keys = parsed.text("sort").map_or(default.to_owned(), |keys| keys.replace('#', ""));
    columns::sort(&mut groups, &FIELDS.sort_keys(&keys)?);
    let has_heading = !parsed.has("noheader");
    let banner = (has_heading && (parsed.has("long") || parsed.has("iterate"))).then(dates::banner);
    print::text(&(banner.unwrap_or_default() + &format.render(&groups, has_heading)))
}

/// Puts the nodes that would have the same line into one group.
async fn groups(client: &Client, parsed: &Parsed, format: &Format<Group>) -> Result<Vec<Group>> {
    let is_wanted = node_filter(parsed)?;
    let (nodes, partitions) = nodes::fetch(client).await?;
    let nodes: Vec<Rc<Node>> = nodes.into_iter().filter(is_wanted).map(Rc::new).collect();
    let splits = |field: &&Field<Group>| {
        !TOTALS.contains(field.letter) && (parsed.has("exact") || !RANGES.contains(field.letter))
    };
    let (queues, by_node) = (list(parsed, "partition"), parsed.has("Node"));
    let is_by_queue = format.fields().any(|field| "PR".contains(field.letter));
    let shows_empty = is_by_queue && !by_node && !parsed.has("list-reasons");
    let (mut groups, mut places, mut members) = (Vec::<Group>::new(), BTreeMap::new(), BTreeSet::new());
    for partition in partitions.into_iter().filter(|each| allows(&queues, &each.queue.name)).map(Rc::new) {
        let mut own = nodes.iter().filter(|node| partition.nodes.contains(node.name())).peekable();
        if own.peek().is_none() && shows_empty {
            groups.push(Group { partition: partition.clone(), nodes: Vec::new() });
        }
        for node in own {
            let alone = Group { partition: partition.clone(), nodes: vec![node.clone()] };
            let mut key: Vec<_> = format.fields().filter(splits).map(|it| (it.get)(&alone).text.into_owned()).collect();
            key.extend(by_node.then(|| format!("{} {}", node.name(), partition.queue.name)));
            let at = *places.entry(key).or_insert(groups.len());
            match (members.insert((at, node.position)), groups.get_mut(at)) {
                (false, _) => {}
                (true, Some(group)) => group.nodes.push(node.clone()),
                (true, None) => groups.push(alone),
            }
        }
    }
    groups.iter_mut().for_each(|group| group.nodes.sort_by_key(|node| node.position));
    Ok(groups)
}

fn node_filter(parsed: &Parsed) -> Result<impl Fn(&Node) -> bool> {
    let names: BTreeSet<String> = hostlist::expand(&parsed.text("nodes").unwrap_or_default())?.into_iter().collect();
    // Commas separate alternatives, and `&` joins states that must all hold.
    let all_of = |states: &String| states.split('&').map(state_test).collect::<Result<Vec<_>>>();
    let states = list(parsed, "states").iter().map(all_of).collect::<Result<Vec<_>>>()?;
    let (dead, responding, has_reason) = (parsed.has("dead"), parsed.has("responding"), parsed.has("list-reasons"));
    Ok(move |node: &Node| {
        (names.is_empty() || names.contains(node.name()))
            && (states.is_empty() || states.iter().any(|tests| tests.iter().all(|test| test(node))))
            && (!has_reason || !states.is_empty() || node.is_out_of_service())
            && if node.is_silent() { !responding } else { !dead }
    })
}

fn state_test(word: &str) -> Result<fn(&Node) -> bool> {
    Ok(match word.to_ascii_lowercase().as_str() {
        "all" => |_| true,
        "idle" => |node| node.load() == Load::Idle,
        "mix" | "mixed" => |node| node.load() == Load::Mixed,
        "alloc" | "allocated" => |node| matches!(node.load(), Load::Mixed | Load::Allocated),
        "down" => |node| node.load() == Load::Down,
        "drain" => |node| node.view.drained,
        "drained" => |node| node.view.drained && !node.is_busy(),
        "drng" | "draining" => |node| node.view.drained && node.is_busy(),
        "no_respond" => Node::is_silent,
        "maint" => Node::is_in_maintenance,
        "resv" | "reserved" => Node::is_reserved,
        "cloud" | "comp" | "completing" | "fail" | "futr" | "future" | "npc" | "perfctrs" | "planned"
        | "power_down" | "powering_down" | "powered_down" | "powering_up" | "reboot_issued" | "reboot_requested"
        | "unk" | "unknown" => |_| false,
        _ => bail!("Invalid node state specified: {word:.40}; use idle, mixed, allocated, down, drain or no_respond"),
    })
}
