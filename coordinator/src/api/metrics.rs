//! The coordinator's `/metrics`. Labels are banks or fixed words, never jobs, users or nodes, which bounds their
//! number.

use std::sync::Arc;

use axum::extract::State;
use neap_protocol::api::{BudgetView, NodeState, Occupant, Overview, UsageFigures};
use neap_scheduler::view;
use neap_service::metrics::Page;
use neap_spec::states::IdleStage;

use super::body::{Metrics, Raw};
use super::{Api, Shared, overview};

pub async fn show(State(api): Shared) -> Raw<Metrics> {
    Raw::new(page(api).await.text())
}

/// Collects the metrics. Only the leader describes the cluster, so that a sum over all coordinators is right.
pub async fn page(api: Arc<Api>) -> Page {
    let (page, is_leading) = (Page::new("coordinator"), api.engine.leadership.borrow().is_leading());
    page.gauge("neap_leading", "Whether this coordinator leads, and can write its journal.", is_leading.into());
    api.engine.metrics.add_to(&page);
    let pages = api.nats.pages_read();
    page.counter("neap_archive_pages_read_total", "Pages of the archive that were read to answer requests.", pages);
    if !is_leading {
        return page;
    }
    let others =
        api.engine.read_state(|state| Ok((view::longest_wait(state), view::bank_views(state), state.gateways().len())));
    if let (Ok(overview), Ok((wait, banks, gateways))) = tokio::join!(overview::read(&api), others) {
        describe(&page, &overview);
        page.gauge("neap_longest_wait_seconds", "How long the oldest queued job has waited.", wait.as_secs_f64());
        page.gauge("neap_gateways", "Gateways that are reporting.", gateways as f64);
        let used = banks.iter().map(|bank| ([&bank.name], bank.gpu_quota.used.as_f64()));
        page.gauges("neap_bank_guaranteed_gpus", "GPUs that count towards the bank's quota.", ["bank"], used);
        let quotas = banks.iter().filter_map(|bank| Some(([&bank.name], bank.gpu_quota.limit? as f64)));
        page.gauges("neap_bank_quota_gpus", "The bank's gpu_quota.", ["bank"], quotas);
    }
    if let Ok(describe) = api.engine.read_state(|state| Ok(read_waste(state))).await {
        describe(&page);
    }
    page
}

/// Reads the state in the engine's loop, and returns the rest of the work.
fn read_waste(state: &neap_scheduler::State) -> impl FnOnce(&Page) + use<> {
    let (idle, banks, budgets) = (view::idle_jobs(state), view::gpu_time_by_bank(state), view::budget_views(state));
    let (waiting, dropped) = (state.outbox().notices.len(), state.outbox().dropped);
    let reserved = view::reserved_node_count(state);
    move |page| {
        let at_stage =
            |stage: IdleStage| idle.iter().flat_map(|job| &job.idle).filter(|each| each.stage == stage).count();
        let stages = IdleStage::ALL.map(|stage| ([stage.word()], at_stage(stage) as f64));
        page.gauges("neap_idle_jobs", "Jobs whose GPUs all do nothing.", ["stage"], stages);
        let hours = |name, help, of: fn(&UsageFigures) -> f64| {
            page.counters(name, help, "bank", banks.iter().map(|(bank, used)| (&**bank, 3600.0 * of(used))));
        };
        hours("neap_gpu_held_seconds_total", "GPU time that jobs have held.", UsageFigures::held_gpu_hours);
        hours("neap_gpu_busy_seconds_total", "Held GPU time that was measured to have work.", |used| {
            used.busy_gpu_hours
        });
        hours("neap_gpu_idle_seconds_total", "Held GPU time that was measured to have none.", |used| {
            used.idle_gpu_hours
        });
        hours("neap_gpu_lent_seconds_total", "GPU time that was lent to models.", |used| used.surplus_gpu_hours);
        let of_banks = |name, help, of: fn(&BudgetView) -> f64| {
            let period = |budget: &BudgetView| if budget.renews_at.is_some() { "month" } else { "total" };
            let own = budgets.iter().filter(|budget| budget.user.is_none());
            page.gauges(
                name,
                help,
                ["bank", "period"],
                own.map(|each| ([&*each.bank, period(each)], 3600.0 * of(each))),
            );
        };
        of_banks("neap_bank_budget_gpu_seconds", "The bank's budget.", |budget| budget.gpu_hours);
        of_banks("neap_bank_budget_used_gpu_seconds", "What has been used of it.", |budget| budget.used_gpu_hours);
        page.gauge("neap_reserved_nodes", "Nodes in an advance reservation that has begun.", reserved as f64);
        page.gauge("neap_notifications_waiting", "Notifications that have yet to be delivered.", waiting as f64);
        page.counter(
            "neap_notifications_dropped_total",
            "Notifications that were not kept, as too many waited.",
            dropped,
        );
    }
}

fn describe(page: &Page, Overview { nodes, jobs }: &Overview) {
    let jobs = jobs.iter().map(|(state, &count)| ([state.word()], count as f64));
    page.gauges("neap_jobs", "Unfinished jobs, with each element of an array.", ["state"], jobs);
    let count_nodes =
        |state: NodeState| ([state.word()], nodes.iter().filter(|node| node.state == state).count() as f64);
    page.gauges("neap_nodes", "Nodes.", ["state"], NodeState::ALL.map(count_nodes));
    let simulated = nodes.iter().filter(|node| node.simulated).count();
    page.gauge("neap_simulated_nodes", "Nodes whose hardware is pretend.", simulated as f64);
    let gpus = || nodes.iter().flat_map(|node| &node.gpus);
    let count_gpus = |state: Occupant| ([state.word()], gpus().filter(|gpu| gpu.is == state).count() as f64);
    page.gauges("neap_gpus", "GPUs, by what they are doing.", ["state"], Occupant::ALL.map(count_gpus));
    let idle = gpus().filter(|gpu| gpu.idle).count();
    page.gauge("neap_idle_gpus", "GPUs whose jobs have given them no work for idle_after.", idle as f64);
}
