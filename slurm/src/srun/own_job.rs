//! `srun` outside a job: it makes one, runs the step in it, and ends it with the step's exit code.

use std::cell::Cell;
use std::future::pending;

use anyhow::Result;
use neap_client::Client;
use neap_client::console::StopSignals;
use neap_protocol::api::JobView;
use neap_spec::program::RunOn;
use neap_spec::request::JobRequest;
use neap_spec::states::EndReason;

use super::binding::Binding;
use super::distribution::Distribution;
use super::{Origin, in_job, launch};
use crate::options::Options;
use crate::{allocation, cluster, hostlist, print, sbatch};

pub async fn run(client: &Client, options: &Options) -> Result<u8> {
    // A mistake should not cost a wait in the queue.
    launch::run_options(options, Origin::Own)?;
    Binding::of(options)?;
    options.image()?;
    options.refuse("relative", "it is for a step in a job; remove it")?;
    let mut request = request(options)?;
    if options.has("test-only") {
        cluster::drop_unreal_queue(client, &mut request.queue).await?;
        return sbatch::test(client, &JobRequest { run_on: Some(RunOn::None), ..request }).await.map(|()| 0);
    }
    // Before submitting, so that no Ctrl-C can leave a job behind.
    let mut signals = StopSignals::listen()?;
    let allocation = allocation::acquire(client, options, request, &mut signals).await?;
    let (id, is_explained) = (allocation.detail.job.id, Cell::new(false));
    let explain = |job: JobView| match job.message {
        _ if is_explained.replace(true) => {}
        Some(reason) => print::error(format_args!("job {id} was stopped: {reason}")),
        None => print::note(format_args!("Force Terminated job {id}")),
    };
    // A job that is stopped stops its step, which may still have output.
    let keep = async {
        match allocation.keep().await {
            Ok(job) => explain(job),
            Err(error) => print::error(format_args!("cannot keep job {id}, which will end: {error}")),
        }
        pending().await
    };
    let outcome = tokio::select! {
        outcome = in_job(client, options, &allocation.detail, Origin::Own, signals.next()) => outcome,
        never = keep => never,
    };
    let code = *outcome.as_ref().unwrap_or(&1);
    if let Err(error) = allocation.release(code).await {
        print::error(format_args!("job {id} may still have its nodes: {error}; end it with `scancel {id}`"));
    } else if code != 0
        // A node enforces the time limit itself, so the step can end before the coordinator knows why.
        && let Ok(detail) = client.job(id).await
        && detail.job.end_reason != Some(EndReason::Exited)
    {
        explain(detail.job);
    }
    outcome
}

fn request(options: &Options) -> Result<JobRequest> {
    let mut request = allocation::request(options, &launch::name(options, Origin::Own))?;
    let (totals, mut named) = (&mut request.totals, options.hosts("nodelist")?);
    let is_listed = options.parsed("distribution", Distribution::parse)? == Some(Distribution::Arbitrary);
    let is_listed = is_listed && !named.is_empty();
    if !is_listed {
        named.sort_by_key(|name| hostlist::sort_key(name));
        named.dedup();
    }
    // With fewer tasks than names, the first of the named nodes are used.
    if let Some(tasks) = options.count("ntasks")?.filter(|&tasks| (tasks as usize) < named.len()) {
        named.truncate(tasks as usize);
        request.on_nodes.retain(|node| named.contains(node));
        (request.nodes, request.max_nodes) = (Some(request.on_nodes.len() as u32), None);
    }
    if options.has("overcommit") {
        // The tasks of a node share the cores of one.
    } else if is_listed {
        // A job has the same on each node, so that must be enough for the fullest.
        named.sort();
        let most = named.chunk_by(String::eq).map(|same| same.len() as u32).max();
        (totals.processes, totals.processes_per_node) = (None, most);
    } else if let Some(programs) = launch::programs(options)? {
        totals.processes = totals.processes.or(programs.tasks());
    }
    Ok(request)
}
