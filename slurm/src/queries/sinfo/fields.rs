//! What `sinfo` can print about a group of nodes.

use std::rc::Rc;

use crate::hostlist;
use crate::print::SLURM_VERSION;
use crate::queries::columns::{Cell, Field, Fields, duration, field, number, or_null, ranked, text};
use crate::queries::nodes::{Node, Partition};
use crate::units::MEGABYTE;

/// The nodes that share one line. A partition has a line even if it has no node to show.
pub struct Group {
    pub partition: Rc<Partition>,
    pub nodes: Vec<Rc<Node>>,
}

pub const FIELDS: Fields<Group> =
    Fields { noun: "node", all: ALL, letters_of_all: "abcdefghlmnoprstuvwzABCDEFGHILMNOPRSTUVXYZ" };

/// The fields that add up or list all of a group's nodes. Any other field splits the nodes that differ in it.
pub const TOTALS: &str = "ACDFN";
/// The fields that give a range for nodes that differ. They split nodes only under `--exact`.
pub const RANGES: &str = "cemzY";

#[rustfmt::skip]
const ALL: &[Field<Group>] = &[
    field('P', "partition", "PARTITION", partition),
    field('R', "partitionname", "PARTITION", |it| text(&it.partition.queue.name)),
    field('a', "available", "AVAIL", |_| text("up")),
    field('l', "time", "TIMELIMIT", |it| duration(it.partition.max_time, "infinite")),
    field('L', "defaulttime", "DEFAULTTIME", |it| duration(it.partition.default_time, "n/a")),
    field('I', "priorityjobfactor", "PRIO_JOB_FACTOR", |it| number(it.partition.queue.priority)),

    field('N', "nodelist", "NODELIST", node_list),
    field('n', "nodehost", "HOSTNAMES", node_list),
    field('o', "nodeaddr", "NODE_ADDR", |it| it.of_first(|node| text(&node.view.address))),
    field('D', "nodes", "NODES", |it| number(it.nodes.len() as u64)),
    field('A', "nodeai", "NODES(A/I)", |it| text(slashed(&it.node_counts()[..2]))),
    field('F', "nodeaiot", "NODES(A/I/O/T)", |it| text(slashed(&it.node_counts()))),
    field('C', "cpusstate", "CPUS(A/I/O/T)", |it| text(slashed(&it.core_counts()))),
    field('t', "statecompact", "STATE", |it| it.of_first(|node| state(node, 0))),
    field('T', "statelong", "STATE", |it| it.of_first(|node| state(node, 1))),
    field(' ', "statecomplete", "STATECOMPLETE", |it| it.of_first(|node| text(node.complete_state().to_lowercase()))),
    field('E', "reason", "REASON", |it| it.of_first(|node| node.reason().map_or(text("none"), text))),

    field('c', "cpus", "CPUS", |it| it.least("", |node| node.total().cores, "")),
    field('Y', "cores", "CORES", |it| it.least("", |node| node.total().cores, "")),
    field('z', "socketcorethread", "S:C:T", |it| it.least("1:", |node| node.total().cores, ":1")),
    field('m', "memory", "MEMORY", |it| it.least("", |node| node.total().memory / MEGABYTE, "")),
    field('e', "freemem", "FREE_MEM", unreserved_memory),
    field(' ', "allocmem", "ALLOCMEM", |it| it.of_first(|node| number(node.used().memory / MEGABYTE))),
    field('G', "gres", "GRES", |it| it.of_first(|node| or_null(node.gres()))),
    field(' ', "gresused", "GRES_USED", |it| it.of_first(|node| or_null(node.gres_used()))),
    field('f', "features", "AVAIL_FEATURES", |it| it.of_first(|node| or_null(node.features()))),
    field('b', "features_act", "ACTIVE_FEATURES", |it| it.of_first(|node| or_null(node.features()))),

    // neap has no such setting or measurement, so these read as Slurm prints them when they are not set.
    field('B', "maxcpuspernode", "MAX_CPUS_PER_NODE", |_| text("UNLIMITED")),
    field('d', "disk", "TMP_DISK", |_| text("0")),
    field('g', "groups", "GROUPS", |_| text("all")),
    field('h', "oversubscribe", "OVERSUBSCRIBE", |_| text("NO")),
    field('H', "timestamp", "TIMESTAMP", |_| text("Unknown")),
    field('M', "preemptmode", "PREEMPT_MODE", |_| text("OFF")),
    field('O', "cpusload", "CPU_LOAD", |_| text("N/A")),
    field('p', "prioritytier", "PRIO_TIER", |_| text("1")),
    field('r', "root", "ROOT", |_| text("no")),
    field('s', "size", "JOB_SIZE", |_| text("1-infinite")),
    field('S', "allocnodes", "ALLOCNODES", |_| text("all")),
    field('u', "user", "USER", |_| text("Unknown")),
    field('U', "userlong", "USER", |_| text("Unknown")),
    field('v', "version", "VERSION", |_| text(SLURM_VERSION)),
    field('V', "cluster", "CLUSTER", |_| text("N/A")),
    field('w', "weight", "WEIGHT", |_| text("1")),
    field('X', "sockets", "SOCKETS", |_| text("1")),
    field('Z', "threads", "THREADS", |_| text("1")),
    field(' ', "comment", "COMMENT", |_| or_null(None)),
    field(' ', "extra", "EXTRA", |_| or_null(None)),
];

impl Group {
    /// A value that all the nodes have in common.
    fn of_first(&self, get: fn(&Node) -> Cell<'_>) -> Cell<'_> {
        self.nodes.first().map_or(text("n/a"), |node| get(node))
    }

    fn range(&self, amount: impl Fn(&Node) -> u64) -> (u64, u64) {
        let amounts = self.nodes.iter().map(|node| amount(node));
        (amounts.clone().min().unwrap_or(0), amounts.max().unwrap_or(0))
    }

    /// The smallest of the nodes' amounts, with a plus if some have more.
    fn least(&self, before: &str, amount: fn(&Node) -> u64, after: &str) -> Cell<'static> {
        let (least, most) = self.range(amount);
        ranked(least, format!("{before}{least}{}{after}", if most > least { "+" } else { "" }))
    }

    /// Allocated, idle, other and total.
    fn node_counts(&self) -> [u64; 4] {
        let count = |is_counted: fn(&Node) -> bool| self.nodes.iter().filter(|node| is_counted(node)).count() as u64;
        let (busy, idle, all) =
            (count(Node::is_busy), count(|node| !node.is_busy() && !node.is_out_of_service()), count(|_| true));
        [busy, idle, all - busy - idle, all]
    }

    fn core_counts(&self) -> [u64; 4] {
        let mut counts = [0; 4];
        for node in &self.nodes {
            let (used, all) = (node.used().cores, node.total().cores);
            counts[0] += used;
            counts[if node.is_out_of_service() { 2 } else { 1 }] += all.saturating_sub(used);
            counts[3] += all;
        }
        counts
    }
}

/// Nodes that are out of service sort last, and idle ones first.
fn state(node: &Node, form: usize) -> Cell<'static> {
    let rank = if node.is_out_of_service() { 2 } else { node.is_busy().into() };
    ranked(rank, node.state()[form].clone())
}

fn partition(group: &Group) -> Cell<'_> {
    let queue = &group.partition.queue;
    text([queue.name.as_str(), if queue.default { "*" } else { "" }].concat())
}

fn node_list(group: &Group) -> Cell<'_> {
    let list = hostlist::compress(group.nodes.iter().map(|node| node.name()));
    ranked(group.nodes.first().map_or(0, |node| node.position as u64), list)
}

/// neap does not measure a node's free memory, so this is what no job has reserved.
fn unreserved_memory(group: &Group) -> Cell<'_> {
    let (least, most) = group.range(|node| node.total().memory.saturating_sub(node.used().memory) / MEGABYTE);
    ranked(least, if most > least { format!("{least}-{most}") } else { least.to_string() })
}

fn slashed(counts: &[u64]) -> String {
    counts.iter().map(u64::to_string).collect::<Vec<_>>().join("/")
}
