//! `scontrol show node`, `show partition`, `show config` and `ping`.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use neap_client::Client;
use neap_spec::array::MAX_ELEMENTS;
use neap_spec::units::Time;

use super::{Record, or_null};
use crate::hostlist;
use crate::print::{self, SLURM_VERSION};
use crate::queries::nodes::{self, Node, Partition};
use crate::queries::tres::{self, Tres};
use crate::queries::{CLUSTER_NAME, dates};
use crate::units::{MEGABYTE, format_duration, format_size};

pub async fn nodes(client: &Client, list: Option<&str>, with_details: bool) -> Result<Vec<Record>> {
    let (nodes, partitions) = nodes::fetch(client).await?;
    let names: BTreeSet<String> = hostlist::expand(list.unwrap_or_default())?.into_iter().collect();
    let known: BTreeSet<&str> = nodes.iter().map(Node::name).collect();
    if let Some(name) = names.iter().find(|name| !known.contains(name.as_str())) {
        bail!("Node {name} not found");
    }
    let named = nodes.iter().filter(|node| names.is_empty() || names.contains(node.name()));
    Ok(named.map(|node| describe_node(node, &partitions, with_details)).collect())
}

fn describe_node(node: &Node, partitions: &[Partition], with_details: bool) -> Record {
    let (name, total, used, features) = (node.name(), node.total(), node.used(), or_null(node.features()));
    let (cores, memory, reserved) = (total.cores, total.memory / MEGABYTE, used.memory / MEGABYTE);
    let own = partitions.iter().filter(|each| each.nodes.contains(name)).map(|each| each.queue.name.as_str());
    let listed = |Tres { cores, memory, gpus, .. }, billing| {
        tres::join(&[("cpu", cores), ("mem", memory), ("billing", billing), ("gres/gpu", gpus)], format_size)
    };
    let mut lines = vec![
        format!("NodeName={name} CoresPerSocket={cores}"),
        format!("CPUAlloc={} CPUEfctv={cores} CPUTot={cores} CPULoad=N/A", used.cores),
        format!("AvailableFeatures={features}"),
        format!("ActiveFeatures={features}"),
        format!("Gres={}", or_null(node.gres())),
    ];
    lines.extend(with_details.then(|| format!("GresUsed={}", or_null(node.gres_used()))));
    lines.extend([
        format!("NodeAddr={} NodeHostName={name} Version={SLURM_VERSION}", node.view.address),
        format!(
            "RealMemory={memory} AllocMem={reserved} FreeMem={} Sockets=1 Boards=1",
            memory.saturating_sub(reserved)
        ),
        format!("State={} ThreadsPerCore=1 TmpDisk=0 Weight=1 Owner=N/A MCS_label=N/A", node.complete_state()),
        format!("Partitions={}", own.collect::<Vec<_>>().join(",")),
        format!("CfgTRES={}", listed(total, cores)),
        format!("AllocTRES={}", listed(used, 0)),
    ]);
    lines.extend(node.reason().map(|reason| format!("Reason={reason}")));
    lines
}

pub async fn partitions(client: &Client, name: Option<&str>) -> Result<Vec<Record>> {
    let (nodes, mut partitions) = nodes::fetch(client).await?;
    partitions.retain(|partition| name.is_none_or(|name| name == partition.queue.name));
    ensure!(!partitions.is_empty(), "Partition {:.40} not found", name.unwrap_or_default());
    Ok(partitions.iter().map(|partition| describe_partition(partition, &nodes)).collect())
}

fn describe_partition(Partition { queue, nodes: names, default_time, max_time }: &Partition, nodes: &[Node]) -> Record {
    let nodes: Vec<&Node> = nodes.iter().filter(|node| names.contains(node.name())).collect();
    let total = nodes.iter().map(|node| node.total()).fold(Tres::default(), |sum, each| Tres {
        nodes: sum.nodes + 1,
        cores: sum.cores + each.cores,
        memory: sum.memory + each.memory,
        gpus: sum.gpus + each.gpus,
    });
    let banks = if queue.banks.is_empty() { "ALL".to_owned() } else { queue.banks.join(",") };
    let default_time = default_time.map_or("NONE".to_owned(), format_duration);
    let max_time = max_time.map_or("UNLIMITED".to_owned(), format_duration);
    vec![
        format!("PartitionName={}", queue.name),
        format!("AllowGroups=ALL AllowAccounts={banks} AllowQos=ALL"),
        format!("AllocNodes=ALL Default={} QoS=N/A", if queue.default { "YES" } else { "NO" }),
        format!("DefaultTime={default_time} ExclusiveUser=NO Hidden=NO"),
        format!("MaxNodes=UNLIMITED MaxTime={max_time} MinNodes=0 MaxCPUsPerNode=UNLIMITED"),
        format!("Nodes={}", or_null(Some(hostlist::compress(nodes.iter().map(|node| node.name()))))),
        format!("PriorityJobFactor={} PriorityTier=1 RootOnly=NO ReqResv=NO OverSubscribe=NO", queue.priority),
        format!("State=UP TotalCPUs={} TotalNodes={}", total.cores, total.nodes),
        "DefMemPerNode=UNLIMITED MaxMemPerNode=UNLIMITED".to_owned(),
        format!("TRES={}", total.listed()),
    ]
}

/// Lists the settings that tools ask about, each with the value that is nearest to what neap does.
pub async fn config(client: &Client) -> Result<()> {
    client.status().await?;
    let settings = [
        ("AccountingStorageTRES", "cpu,mem,node,billing,gres/gpu"),
        ("AccountingStorageType", "accounting_storage/slurmdbd"),
        ("ClusterName", CLUSTER_NAME),
        ("GresTypes", "gpu"),
        ("JobAcctGatherType", "jobacct_gather/none"),
        ("MaxArraySize", &MAX_ELEMENTS.to_string()),
        ("PriorityType", "priority/multifactor"),
        ("SchedulerType", "sched/backfill"),
        ("SelectType", "select/cons_tres"),
        ("SelectTypeParameters", "CR_CORE_MEMORY"),
        ("SLURM_VERSION", SLURM_VERSION),
    ];
    let lines: String = settings.iter().map(|(name, value)| format!("{name:23} = {value}\n")).collect();
    print::text(&format!("Configuration data as of {}\n{lines}", dates::format(Time::now())))
}

pub async fn ping(client: &Client) -> Result<bool> {
    let status = client.status().await;
    let state = if status.is_ok() { "UP" } else { "DOWN" };
    print::line(format_args!("Slurmctld(primary) at {} is {state}", client.endpoint()))?;
    Ok(status.map(|_| true)?)
}
