//! The environment that a task runs in.

use std::sync::Arc;

use neap_protocol::wire::{Assignment, ReplicaPart, Role};
use neap_spec::array::Element;
use neap_spec::environment::SYSTEM_PATH;
use neap_spec::ids::{NodeName, TaskId};
use neap_spec::output_file::{Names, expand};
use neap_spec::program::{Program, RunOn};
use neap_spec::text::OsText;

use crate::config::RunAs;
use crate::isolation::Account;

const MARKER: &str = "NEAP_TASK";
const CUDA_VARIABLES: [&str; 2] = ["CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"];
/// The variables that a job with no environment takes from the agent, if it runs as the agent's account.
const BASIC_VARIABLES: [&str; 6] = ["PATH", "HOME", "USER", "LOGNAME", "LANG", "TMPDIR"];
/// Variables that only some kinds of job get. They are cleared, or a job submitted from inside another would inherit
/// them.
const KIND_SPECIFIC: [&str; 9] = [
    "NEAP_GPU_MEMORY",
    "NEAP_IMAGE",
    "NODE_RANK",
    "NEAP_RANK",
    "NEAP_NODES",
    "NEAP_REPLICA",
    "NEAP_ARRAY_ID",
    "NEAP_ARRAY_INDEX",
    "NEAP_SCRIPT",
];

/// JAX and TensorFlow would take most of the GPU's memory at once, whatever the share.
const FOR_SHARES: [(&str, &str); 2] =
    [("XLA_PYTHON_CLIENT_PREALLOCATE", "false"), ("TF_FORCE_GPU_ALLOW_GROWTH", "true")];

/// The `NAME=VALUE` that identifies a task's processes if their shim is killed.
pub fn marker(journal: &str, task: TaskId) -> String {
    format!("{MARKER}={journal}/{task}")
}

/// Of the variables that [`prepare`] has added, those that describe this node's task to any process in it.
pub fn own_variables(prepared: &Program) -> Vec<(OsText, OsText)> {
    let describes_task =
        |name: &[u8]| name.starts_with(b"NEAP_") || CUDA_VARIABLES.iter().any(|each| each.as_bytes() == name);
    added(prepared).filter(|(name, _)| describes_task(&name.0) && name.0 != b"NEAP_IMAGE").cloned().collect()
}

/// Whether the node has set this variable, so that no image may. A dialect only adds to `PATH`.
pub fn is_own(prepared: &Program, name: &OsText) -> bool {
    !["PATH", "SHELL"].contains(&&*name.lossy()) && added(prepared).any(|(each, _)| each == name)
}

fn added(prepared: &Program) -> impl Iterator<Item = &(OsText, OsText)> {
    prepared.variables().skip_while(|(name, _)| name.0 != MARKER.as_bytes())
}

/// Returns the program with neap's variables added. `gpus` are CUDA's names for `assignment.gpus`.
pub fn prepare(
    program: &Program,
    assignment: &Assignment,
    node: &NodeName,
    journal: &str,
    gpus: &[String],
    run_as: RunAs,
) -> Program {
    let is_set = |name: &str| program.variable(name).is_some();
    let mut own = vec![
        (MARKER, format!("{journal}/{}", assignment.task)),
        ("CUDA_VISIBLE_DEVICES", gpus.join(",")),
        ("CUDA_DEVICE_ORDER", "PCI_BUS_ID".to_owned()),
        ("NEAP_JOB_ID", assignment.job.to_string()),
        ("NEAP_ATTEMPT", assignment.attempt.to_string()),
        ("NEAP_NODE", node.to_string()),
        ("NEAP_GPU_UUIDS", assignment.gpus.join(",")),
    ];
    if let Some(bytes) = assignment.gpu_memory {
        let defaults = FOR_SHARES.into_iter().filter(|(name, _)| !is_set(name));
        own.extend(
            defaults.map(|(name, value)| (name, value.to_owned())).chain([("NEAP_GPU_MEMORY", bytes.to_string())]),
        );
    }
    let rank_variables = |rank: &u32, nodes: &u32, master_address: &String, master_port: &u16| {
        [
            ("NEAP_RANK", rank.to_string()),
            ("NEAP_NODES", nodes.to_string()),
            ("NODE_RANK", rank.to_string()),
            ("MASTER_ADDR", master_address.clone()),
            ("MASTER_PORT", master_port.to_string()),
            ("PET_NNODES", nodes.to_string()),
            ("PET_NODE_RANK", rank.to_string()),
            ("PET_NPROC_PER_NODE", gpus.len().max(1).to_string()),
            ("PET_MASTER_ADDR", master_address.clone()),
            ("PET_MASTER_PORT", master_port.to_string()),
        ]
    };
    match &assignment.role {
        Role::Rank { rank, nodes, master_address, master_port } => {
            own.extend(rank_variables(rank, nodes, master_address, master_port))
        }
        Role::Replica { replica, port, spare_ports, part } => {
            own.extend([("NEAP_REPLICA", replica.to_string()), ("PORT", port.to_string())]);
            if let Some(ReplicaPart { rank, nodes, master_address, master_port }) = part.as_deref() {
                own.extend(rank_variables(rank, nodes, master_address, master_port));
            }
            // The job's own values win, unless it inherited them from the task that submitted it.
            let defaults = spare_ports.iter().flat_map(|&spare| collision_avoiding_variables(*port, spare));
            let is_open = |name: &str| own.iter().all(|each| each.0 != name) && (is_set(MARKER) || !is_set(name));
            let defaults: Vec<_> = defaults.filter(|(name, _)| is_open(name)).collect();
            own.extend(defaults);
        }
    }
    // The command's steps inherit its variables, and would all take themselves for the first node.
    let is_for_launchers = |name: &[u8]| name == b"NODE_RANK" || name.starts_with(b"PET_");
    let runs_once = program.run_on() != RunOn::Each;
    own.retain(|(name, _)| !(runs_once && is_for_launchers(name.as_bytes())));
    if let Some(Element { array, index }) = assignment.element {
        own.extend([("NEAP_ARRAY_ID", array.to_string()), ("NEAP_ARRAY_INDEX", index.to_string())]);
    }
    own.extend(program.script.as_ref().and(program.command.first()).map(|path| ("NEAP_SCRIPT", path.lossy().into())));
    let names = Names {
        job: assignment.job,
        element: assignment.element,
        name: assignment.name.as_deref().unwrap_or_default(),
        user: &assignment.user,
        node: node.as_str(),
        rank: match assignment.role {
            Role::Rank { rank, .. } | Role::Replica { replica: rank, .. } => rank,
        },
    };
    let basics = || match run_as {
        RunAs::Agent => {
            BASIC_VARIABLES.iter().filter_map(|&name| Some((name.into(), std::env::var_os(name)?.into()))).collect()
        }
        // The empty USER matches no account, so `set_user_variables` fills it in.
        RunAs::User => vec![("PATH".into(), SYSTEM_PATH.into()), ("USER".into(), "".into())],
    };
    let mut variables: Vec<(OsText, OsText)> = program.environment.as_deref().cloned().unwrap_or_else(basics);
    let replaced = own.iter().map(|&(name, _)| name).chain(KIND_SPECIFIC).collect::<Vec<_>>();
    variables.retain(|(name, _)| !replaced.iter().any(|each| each.as_bytes() == name.0));
    if runs_once && is_set(MARKER) {
        variables.retain(|(name, _)| !is_for_launchers(&name.0) || program.chosen.set.contains(name));
    }
    variables.extend(own.iter().map(|(name, value)| (OsText::from(*name), OsText::from(value.as_str()))));
    // The coordinator has checked the patterns.
    let file = |pattern: &Option<OsText>| pattern.as_ref().and_then(|pattern| expand(pattern, &names).ok());
    let mut options = program.options.clone();
    (options.output, options.error) = (file(&options.output), file(&options.error));
    options.input = file(&options.input);
    // Otherwise each rank would erase what the earlier ones wrote.
    let on_another_rank = Names { rank: names.rank + 1, node: "", ..names };
    let is_shared = |pattern: &OsText| expand(pattern, &names) == expand(pattern, &on_another_rank);
    if names.rank > 0 && program.options.output.iter().chain(&program.options.error).any(is_shared) {
        options.truncate = None;
    }
    Program {
        options,
        environment: Some(variables.into()),
        umask: program.umask.or((run_as == RunAs::User).then_some(0o022)),
        ..program.clone()
    }
}

/// Variables that keep replicas on one host from all taking PyTorch's port 29500, and TGI's port 9000 and socket.
fn collision_avoiding_variables(port: u16, [master, metrics, _tunnel]: [u16; 3]) -> [(&'static str, String); 5] {
    [
        ("MASTER_ADDR", "127.0.0.1".to_owned()),
        ("MASTER_PORT", master.to_string()),
        ("PET_MASTER_PORT", master.to_string()),
        ("PROMETHEUS_PORT", metrics.to_string()),
        ("SHARD_UDS_PATH", format!("/tmp/text-generation-server-{port}")),
    ]
}

/// Sets `USER`, `HOME` and the like if they name another user, as when an administrator submits on a user's behalf.
pub fn set_user_variables(program: &mut Program, account: &Account) {
    let variables = Arc::make_mut(program.environment.get_or_insert_default());
    if variables.iter().any(|(name, value)| name.0 == b"USER" && value.0 != account.name.as_bytes()) {
        let user = OsText::from(account.name.as_str());
        let own = [("USER", &user), ("LOGNAME", &user), ("HOME", &account.home), ("SHELL", &account.shell)];
        variables.retain(|(name, _)| own.iter().all(|(each, _)| each.as_bytes() != name.0));
        variables.extend(own.map(|(name, value)| (name.into(), value.clone())));
    }
}
