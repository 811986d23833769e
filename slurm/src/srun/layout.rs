//! Works out a step's nodes, tasks, cores and GPUs from its options and what its job has.

use anyhow::{Result, bail, ensure};
use neap_protocol::api::{MAX_PROCESSES_PER_NODE, Share};
use neap_spec::text::counted;

use super::distribution::Distribution;
use crate::options::Options;
use crate::units::parse_count;
use crate::{hostlist, print};

/// The options that ask for a number of GPUs.
pub const GPU_OPTIONS: [&str; 4] = ["gres", "gpus-per-node", "gpus", "gpus-per-task"];

/// What the job has on one of its nodes.
#[derive(Clone, Debug)]
pub struct Node {
    pub name: String,
    pub cores: u32,
    pub gpus: u32,
}

pub struct Site {
    /// In the order of their ranks.
    pub nodes: Vec<Node>,
    /// Whether the job has GPUs only because it took whole nodes.
    pub has_unasked_gpus: bool,
    /// Whether the job was made for this step, from the same options.
    pub is_own: bool,
}

#[derive(Debug)]
pub struct Layout {
    /// The nodes to choose from, and those that must be chosen.
    pub candidates: Vec<String>,
    pub required: Vec<String>,
    /// What the step takes of each node that is chosen.
    pub shares: Vec<Share>,
    /// Each task's node, as a position in `shares`.
    pub tasks: Vec<usize>,
}

impl Layout {
    /// `usual_tasks` is the number of tasks if no option gives one.
    pub fn new(options: &Options, site: &Site, usual_tasks: Option<u32>) -> Result<Self> {
        let distribution = options.parsed("distribution", Distribution::parse)?.unwrap_or_default();
        let mut named = options.hosts("nodelist")?;
        // A job with fewer tasks than names has only some of those nodes.
        named.retain(|name| !site.is_own || site.nodes.iter().any(|node| node.name == *name));
        let candidates = candidates(options, site, &named)?;
        let mut required: Vec<&Node> = candidates.iter().copied().filter(|node| named.contains(&node.name)).collect();
        let asked = options.count("ntasks")?.or(usual_tasks);

        let (nodes, tasks): (Vec<Node>, Vec<usize>) = if distribution == Distribution::Arbitrary && !named.is_empty() {
            let count = asked.map_or(named.len(), |asked| asked as usize);
            ensure!(
                count == named.len() || count < named.len() && options.is_on_command_line("ntasks"),
                "the list has nodes for {} tasks, and the step has {count}; name a node for each, or set --ntasks",
                named.len()
            );
            required.retain(|node| named[..count].contains(&node.name));
            let position = |name: &String| required.iter().position(|node| node.name == *name);
            (required.iter().map(|&node| node.clone()).collect(), named[..count].iter().filter_map(position).collect())
        } else {
            let count = node_count(options, site, &candidates, required.len(), asked, distribution)?;
            required.truncate(count);
            let nodes = expected_nodes(&candidates, &required, count);
            let total = task_count(options, &nodes, asked)?;
            let tasks = distribution.assign(total, &room(options, &nodes, total)?);
            (nodes, tasks)
        };

        let mut shares = vec![Share::default(); nodes.len()];
        tasks.iter().for_each(|&node| shares[node].processes += 1);
        add_gpus(options, site, &nodes, &mut shares)?;
        add_cores(options, site, &nodes, &mut shares)?;
        let names = |nodes: &[&Node]| nodes.iter().map(|node| node.name.clone()).collect();
        Ok(Self { candidates: names(&candidates), required: names(&required), shares, tasks })
    }
}

/// The job's nodes that `--exclude` and `--relative` leave.
fn candidates<'a>(options: &Options, site: &'a Site, named: &[String]) -> Result<Vec<&'a Node>> {
    let excluded = options.hosts("exclude")?;
    let first = options.parsed("relative", parse_count)?.unwrap_or(0) as usize;
    if site.is_own || !named.is_empty() || !excluded.is_empty() {
        options.refuse("relative", "it is for a step in a job, without --nodelist or --exclude; remove it")?;
    }
    let left: Vec<&Node> = site.nodes.iter().skip(first).filter(|node| !excluded.contains(&node.name)).collect();
    let all = || hostlist::compress(site.nodes.iter().map(|node| &node.name));
    if let Some(name) = named.iter().find(|&name| left.iter().all(|node| node.name != *name)) {
        let cause = if excluded.contains(name) { "is also excluded" } else { "is not the job's" };
        bail!("Requested node configuration is not available: {name} {cause}; the job has {}", all());
    }
    ensure!(!left.is_empty(), "--exclude or --relative leaves none of the job's nodes, which are {}", all());
    Ok(left)
}

fn node_count(
    options: &Options,
    site: &Site,
    candidates: &[&Node],
    named: usize,
    tasks: Option<u32>,
    distribution: Distribution,
) -> Result<usize> {
    let has = candidates.len() as u32;
    let is_chosen = options.is_on_command_line("nodes");
    let (mut least, mut most) = match options.nodes()? {
        _ if site.is_own => (1, has),
        Some(range) => range,
        None => (1, if named > 0 { named as u32 } else { has }),
    };
    if let Some(tasks) = tasks {
        if tasks < least {
            print::note(format_args!(
                "Warning: can't run {tasks} processes on {least} nodes, setting nnodes to {tasks}"
            ));
        }
        if distribution == Distribution::Packed && !is_chosen && !site.is_own {
            let each = candidates[0].cores / options.count("cpus-per-task")?.unwrap_or(1);
            most = most.min(tasks.div_ceil(each.max(1)).max(named as u32));
        }
        most = most.min(tasks);
        least = least.min(most);
    }
    ensure!(least <= has, "Only allocated {has} nodes asked for {least}; ask for fewer with --nodes");
    let count = most.min(has);
    // With fewer tasks than names, the first of the named nodes are used.
    if named as u32 > count && tasks.is_none_or(|tasks| tasks > count) {
        bail!("--nodelist names {named} nodes, and the step runs on {count}; name fewer, or raise --nodes");
    }
    Ok(count as usize)
}

/// What the step can count on, on each of `count` nodes. If there is a choice, that is the least of any candidate.
fn expected_nodes(candidates: &[&Node], required: &[&Node], count: usize) -> Vec<Node> {
    match [required, candidates].into_iter().find(|nodes| nodes.len() == count) {
        Some(nodes) => nodes.iter().map(|&node| node.clone()).collect(),
        None => {
            let least = |amount: fn(&&Node) -> u32| candidates.iter().map(amount).min().unwrap_or(0);
            vec![Node { name: String::new(), cores: least(|node| node.cores), gpus: least(|node| node.gpus) }; count]
        }
    }
}

fn task_count(options: &Options, nodes: &[Node], asked: Option<u32>) -> Result<u32> {
    let (count, per_node) = (nodes.len() as u32, options.count("ntasks-per-node")?);
    let gpus = |name| options.gpus(name).map(|gpus| gpus.map(|gpus| gpus.count).filter(|&count| count > 0));
    let tasks = if let Some(asked) = asked {
        if let Some(each) = per_node.filter(|&each| asked > each && asked / count != each) {
            print::note(format_args!(
                "Warning: can't honor --ntasks-per-node set to {each} which doesn't match the requested tasks {asked} \
                 with the number of requested nodes {count}. Ignoring --ntasks-per-node."
            ));
        }
        asked
    } else if let Some(each) = per_node {
        each.saturating_mul(count)
    } else if let Some(each) = options.count("ntasks-per-gpu")? {
        let on_each = gpus("gres")?.or(gpus("gpus-per-node")?).map(|gpus| gpus.saturating_mul(count));
        each.saturating_mul(gpus("gpus")?.or(on_each).unwrap_or(nodes.iter().map(|node| node.gpus).sum()))
    } else if let (Some(all), Some(each)) = (gpus("gpus")?, gpus("gpus-per-task")?) {
        all.min(nodes.iter().map(|node| node.gpus).sum()) / each
    } else if let Some(each) = options.count("cpus-per-task")? {
        nodes.iter().map(|node| node.cores / each).sum()
    } else {
        count
    };
    ensure!(
        tasks.div_ceil(count) <= MAX_PROCESSES_PER_NODE,
        "a step may have {MAX_PROCESSES_PER_NODE} tasks on a node; start fewer"
    );
    Ok(tasks.max(count))
}

/// How many tasks each node has cores and GPUs for.
fn room(options: &Options, nodes: &[Node], tasks: u32) -> Result<Vec<u32>> {
    let cores = options.count("cpus-per-task")?.unwrap_or(1);
    let gpus = options.gpus("gpus-per-task")?.map_or(0, |gpus| gpus.count);
    Ok(nodes.iter().map(|node| (node.cores / cores).min(node.gpus.checked_div(gpus).unwrap_or(tasks))).collect())
}

/// Whether the step takes only the cores that it asks for, and not all of the job's on its nodes.
fn is_exact(options: &Options, site: &Site) -> bool {
    let asks = options.has("exact") || options.has("cpus-per-task") || options.has("exclusive");
    asks && !site.is_own && !options.has("whole")
}

fn add_cores(options: &Options, site: &Site, nodes: &[Node], shares: &mut [Share]) -> Result<()> {
    let (per_task, per_gpu) = (options.count("cpus-per-task")?.unwrap_or(1), options.count("cpus-per-gpu")?);
    for (node, share) in nodes.iter().zip(shares) {
        let (tasks, needed) = (counted(share.processes, "task"), share.processes.saturating_mul(per_task));
        ensure!(
            needed <= node.cores || options.has("overcommit"),
            "More processors requested than permitted: {tasks} on a node need {needed} cores, and the job has {} \
             there; lower --ntasks or --cpus-per-task, or add --overcommit",
            node.cores
        );
        let wanted = needed.max(per_gpu.unwrap_or(0).saturating_mul(share.gpus));
        share.cores = if is_exact(options, site) { wanted.min(node.cores) } else { node.cores };
    }
    Ok(())
}

fn add_gpus(options: &Options, site: &Site, nodes: &[Node], shares: &mut [Share]) -> Result<()> {
    // What the command line asks for replaces what the job's variables repeat.
    let is_chosen = GPU_OPTIONS.iter().any(|name| options.is_on_command_line(name));
    let count = |name| -> Result<Option<u32>> {
        Ok(options.gpus(name)?.filter(|_| options.is_on_command_line(name) || !is_chosen).map(|gpus| gpus.count))
    };
    let (per_node, per_task) = (count("gres")?.or(count("gpus-per-node")?), count("gpus-per-task")?);
    let (mut left, tasks_per_gpu) = (count("gpus")?, options.count("ntasks-per-gpu")?);
    let is_split = left.is_some_and(|all| all > 0) && per_node.is_none() && per_task.is_none();
    for (at, (node, share)) in nodes.iter().zip(shares).enumerate() {
        let for_tasks = per_task.map(|each| each.saturating_mul(share.processes));
        share.gpus = match (per_node.max(for_tasks), tasks_per_gpu, &mut left) {
            _ if per_node == Some(0) => 0,
            (Some(gpus), ..) => gpus,
            (None, Some(tasks), _) => share.processes.div_ceil(tasks),
            (None, None, Some(left)) => {
                // The first nodes take all that they can, and leave one for each of the others.
                let taken = left.saturating_sub((nodes.len() - at - 1) as u32).max(1).min(node.gpus).min(*left);
                *left -= taken;
                taken
            }
            // Steps that share a node's cores would otherwise wait for GPUs that nobody asked for.
            (None, None, None) if site.has_unasked_gpus && is_exact(options, site) => 0,
            (None, None, None) => node.gpus,
        };
        ensure!(share.gpus <= node.gpus, too_many_gpus(share.gpus, node.gpus, "on a node"));
    }
    if let Some(left) = left.filter(|&left| is_chosen && is_split && tasks_per_gpu.is_none() && left > 0) {
        let has: u32 = nodes.iter().map(|node| node.gpus).sum();
        bail!(too_many_gpus(has.saturating_add(left), has, "on the step's nodes"));
    }
    Ok(())
}

fn too_many_gpus(asked: u32, has: u32, place: &str) -> String {
    let asked = counted(asked, "GPU");
    format!(
        "Invalid generic resource (gres) specification: the step asks for {asked}, and the job has {has} {place}; ask \
         for fewer, or give the job more"
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::options::{Command, Source};

    /// Lays a step out in a job of three nodes with 8 cores and 4 GPUs each. Returns each node's share as text.
    fn shares(inherited: &str, flags: &str) -> Result<String> {
        let (mut options, table) = (Options::new(Command::Srun), Command::Srun.flags());
        for (words, source) in [(inherited, Source::Variable(String::new())), (flags, Source::CommandLine)] {
            let parsed = Command::Srun.syntax(&table).parse(words.split_whitespace().map(Into::into).collect())?;
            parsed.options.into_iter().try_for_each(|given| options.add(source.clone(), given))?;
        }
        let nodes = ["a", "b", "c"].map(|name| Node { name: name.to_owned(), cores: 8, gpus: 4 }).into();
        let layout = Layout::new(&options, &Site { nodes, has_unasked_gpus: false, is_own: false }, None)?;
        let shares = layout.shares.iter().map(|share| format!("{}/{}/{}", share.processes, share.cores, share.gpus));
        Ok(layout.required.into_iter().chain(shares).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn a_step_takes_what_slurm_would_give_it() {
        for (inherited, flags, expected) in [
            ("-N3", "", "1/8/4 1/8/4 1/8/4"),
            ("-N3 -n6", "-n2", "1/8/4 1/8/4"),
            ("-N3 -n6", "-N1", "6/8/4"),
            ("-N3 -n6", "--ntasks-per-node 1", "2/8/4 2/8/4 2/8/4"),
            ("-N3", "--ntasks-per-node 2 -N2", "2/8/4 2/8/4"),
            ("-N3", "-N1 -c3", "2/6/4"),
            ("-N3", "-n1 --exclusive --gres=none", "1/1/0"),
            ("-N3", "-n9 -N1 -O", "9/8/4"),
            ("-N3", "-n9 -m block,pack", "8/8/4 1/8/4"),
            ("-N3", "-n1 -w c,b", "b 1/8/4"),
            ("", "-w c,b", "b c 1/8/4 1/8/4"),
            ("-N3", "-m arbitrary -w c,a,c", "a c 1/8/4 2/8/4"),
            ("-N3", "-n2 -G6", "1/8/4 1/8/2"),
            ("-N3 -G12", "-n1", "1/8/4"),
            ("-N3 --gpus-per-task 1", "-N1 -n2", "2/8/2"),
            ("-N3 --gpus-per-node 4", "-n1 -G1 --exact", "1/1/1"),
            ("-N3", "-N1 --ntasks-per-gpu 2 --gres gpu:3", "6/8/3"),
        ] {
            assert_eq!(shares(inherited, flags).unwrap(), expected, "{inherited}, {flags}");
        }
    }

    #[test]
    fn a_step_larger_than_its_job_is_refused() {
        for (flags, cause) in [
            ("-N4", "Only allocated 3 nodes"),
            ("-r2 -N2", "Only allocated 1 nodes"),
            ("-r3", "leaves none"),
            ("-n25", "More processors"),
            ("-n4000000000 -O", "1024 tasks"),
            ("-n1 -G5", "gres"),
            ("-N1 -n3 --gpus-per-task 2", "gres"),
            ("-w d", "is not the job's"),
            ("-w a,b -N1", "names 2 nodes"),
            ("-m arbitrary -w a,b -n3", "name a node for each"),
        ] {
            let error = format!("{:#}", shares("-N3", flags).unwrap_err());
            assert!(error.contains(cause), "{flags}: {error}");
        }
    }
}
