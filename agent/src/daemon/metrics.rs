//! The agent's `/metrics`, built from its last report. Labels are GPU indices and models, so their number is bounded.

use anyhow::Result;
use async_nats::Client;
use async_nats::connection::State as Connection;
use neap_protocol::wire::Report;
use neap_service::metrics::{self, Page};
use neap_spec::hardware::{GpuActivity, GpuCondition};
use tokio::sync::watch;

use crate::config::Config;

pub async fn listen(config: &Config, nats: Client, report: watch::Receiver<Option<Report>>) -> Result<()> {
    let page = move || {
        let page = Page::new("agent");
        let is_connected = nats.connection_state() == Connection::Connected;
        page.gauge("neap_agent_connected", "Whether it is connected to NATS.", is_connected.into());
        report.borrow().iter().for_each(|report| describe(&page, report));
        std::future::ready(page)
    };
    metrics::listen(config.metrics_listen, page).await
}

fn describe(page: &Page, Report { hardware, activity, tasks, unfit, .. }: &Report) {
    let live = tasks.iter().filter(|task| task.status.is_live()).count();
    page.gauge("neap_agent_tasks", "Tasks that are starting, running or stopping.", live as f64);
    page.gauge("neap_agent_unfit", "Whether it can take no new task, as with a full disk.", unfit.is_some().into());
    page.gauge("neap_agent_simulated", "Whether its hardware is pretend.", hardware.simulated.into());
    page.gauge("neap_agent_driver_answers", "Whether its GPUs are known.", hardware.gpus.is_some().into());
    let gpus = || hardware.gpus.iter().flatten().map(|gpu| ([gpu.index.to_string(), gpu.model.clone()], gpu));
    let labels = ["gpu", "model"];
    let usable = gpus().map(|(labels, gpu)| (labels, (gpu.condition == GpuCondition::Usable).into()));
    page.gauges(
        "neap_gpu_usable",
        "Whether the GPU answers, and is clean and free of foreign processes.",
        labels,
        usable,
    );
    let memory = gpus().filter_map(|(labels, gpu)| Some((labels, gpu.memory? as f64)));
    page.gauges("neap_gpu_memory_bytes", "The GPU's memory.", labels, memory);
    let measured = |figure: fn(&GpuActivity) -> Option<f64>| {
        gpus().filter_map(move |(labels, gpu)| Some((labels, figure(activity.get(&gpu.uuid)?)?)))
    };
    let used = measured(|activity| Some(activity.memory_used? as f64));
    page.gauges("neap_gpu_memory_used_bytes", "The GPU's memory that is in use.", labels, used);
    let busy = measured(|activity| Some(f64::from(activity.utilisation?) / 100.0));
    page.gauges("neap_gpu_utilisation_ratio", "The part of the time that the GPU was working.", labels, busy);
}
