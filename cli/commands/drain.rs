//! `drain` and `undrain`.

use std::process::ExitCode;

use anyhow::{Result, bail};
use jiff::Timestamp;
use neap_client::{Method, query, segment};
use neap_protocol::api::{ErrorCode, GpuState, NodeView};
use neap_slurm::hostlist;

use super::{Context, exit_code};
use crate::print::{self, or_dash};

pub async fn drain(
    context: &Context,
    lists: &[String],
    at: Option<Timestamp>,
    reason: Option<String>,
) -> Result<ExitCode> {
    let at = at.map(|at| format!("{at:.0}"));
    let request = format!("drain?{}", query([("at", at.clone()), ("reason", reason)]));
    change_each(context, lists, &request, |target, _| match &at {
        None => print::note(format!("{target} is drained: it finishes its jobs, and takes no new task")),
        Some(at) => print::note(format!(
            "{target} will be drained at {at}, and until then takes only training whose time limit ends before; \
             `neap undrain {target}` calls it off"
        )),
    })
    .await
}

pub async fn undrain(context: &Context, lists: &[String]) -> Result<ExitCode> {
    change_each(context, lists, "undrain", |target, node| {
        print::note(match &node.drain_reason {
            _ if node.drained => format!("{target} is undrained, but the whole of {} is still drained", node.name),
            Some(reason) if node.reservation.is_some() => format!("{target} is undrained, but is still {reason}"),
            _ => format!("{target} is undrained"),
        });
        for gpu in node.gpus.iter().filter(|gpu| gpu.state == GpuState::Faulty) {
            let (gpu, reason) = (format!("{}:{}", node.name, gpu.index), or_dash(gpu.reason.as_ref()));
            print::note(format!("{gpu} is still faulty: {reason}. Once it is repaired, `neap undrain {gpu}`"));
        }
    })
    .await
}

/// A range with an unknown node changes nothing. If one of its nodes is refused, the others are still tried.
async fn change_each(
    context: &Context,
    lists: &[String],
    request: &str,
    tell: impl Fn(&str, &NodeView),
) -> Result<ExitCode> {
    let targets = hostlist::expand(&lists.join(","))?;
    let send = async |target: &str| {
        let path = format!("/v1/nodes/{}/{request}", segment(target));
        let sent = context.client.send::<NodeView>(Method::POST, &path, &()).await;
        sent.inspect(|node| _ = (!context.json).then(|| tell(target, node)))
    };
    match &targets[..] {
        [] => bail!("no node is named; `neap nodes` lists them"),
        [only] if lists == [only.clone()] => {
            return context.show(&send(only).await?, |_| Ok(())).map(|()| ExitCode::SUCCESS);
        }
        _ => {}
    }
    let known = context.client.nodes().await?;
    let mut names = targets.iter().filter_map(|target| target.split(':').next());
    if let Some(name) = names.find(|name| known.iter().all(|node| node.name.as_str() != *name)) {
        bail!("there is no node {name:?}, so nothing was changed; `neap nodes` lists them");
    }
    let mut done = Vec::new();
    for target in &targets {
        match send(target).await {
            Ok(node) => done.push(node),
            Err(error) if matches!(error.code(), Some(ErrorCode::Conflict | ErrorCode::NotFound)) => print::note(error),
            Err(error) => return Err(error.into()),
        }
    }
    context.show(&done, |_| Ok(()))?;
    Ok(exit_code(done.len() == targets.len()))
}
