//! `limits` and `limits set`.

use std::collections::BTreeMap;

use anyhow::Result;
use neap_client::{Method, StatusCode};
use neap_policy::Limit;
use neap_protocol::api::{AssociationView, BudgetView, LimitsChange, LimitsView, Usage};

use super::Context;
use crate::args::LimitFlags;
use crate::print::{self, or_dash};

pub async fn list(context: &Context) -> Result<()> {
    let view: LimitsView = context.client.get("/v1/limits").await?;
    context.show(&view, |view| {
        print_associations(&view.associations)?;
        let rows = view.banks.iter().map(|bank| {
            vec![
                bank.name.clone(),
                or_dash(bank.parent.as_ref()),
                cell(&bank.gpu_quota) + &by_model(&bank.gpu_quota_by_model),
            ]
        });
        print::section(&["BANK", "PARENT", "GPU QUOTA"], rows)?;
        print::section(&["BUDGET OF", "BANK", "GPU-HOURS", "PERIOD", "STATE"], view.budgets.iter().map(budget_row))
    })
}

fn budget_row(budget: &BudgetView) -> Vec<String> {
    vec![
        budget.user.clone().unwrap_or_else(|| "the bank".to_owned()),
        budget.bank.clone(),
        format!("{:.2}/{}", budget.used_gpu_hours, budget.gpu_hours),
        budget.renews_at.as_ref().map_or("in all".to_owned(), |at| format!("until {at}")),
        if budget.spent { "spent" } else { "" }.to_owned(),
    ]
}

pub async fn set(context: &Context, user: String, bank: Option<String>, LimitFlags(limits): LimitFlags) -> Result<()> {
    let change = serde_json::to_vec(&LimitsChange { user, bank, limits })?;
    let reply = context.client.request(Method::PATCH, "/v1/limits", change).await?;
    let view: AssociationView = neap_client::parse(&reply)?;
    if reply.status() == StatusCode::CREATED {
        print::note(format!("the policy now has a new association, for {} in the bank {}", view.user, view.bank));
    }
    context.show(&view, |view| print_associations(std::slice::from_ref(view)))
}

fn print_associations(associations: &[AssociationView]) -> Result<()> {
    let rows = |each: &AssociationView| {
        let row = |bank: String, limits: &BTreeMap<Limit, Usage>, models: &str| {
            let text = |limit| or_dash(limits.get(&limit).map(cell)) + if limit == Limit::Gpus { models } else { "" };
            [each.user.clone(), bank].into_iter().chain(Limit::ALL.map(text)).collect::<Vec<_>>()
        };
        let mut rows = vec![row(each.bank.clone(), &each.limits, &by_model(&each.max_gpus_by_model))];
        rows.extend(each.queues.iter().map(|(queue, limits)| row(format!("{}, queue {queue}", each.bank), limits, "")));
        rows
    };
    let limits = Limit::ALL.map(|limit| limit.key().trim_start_matches("max_").replace('_', " ").to_uppercase());
    let headings: Vec<&str> = ["USER", "BANK"].into_iter().chain(limits.iter().map(String::as_str)).collect();
    print::table(&headings, associations.iter().flat_map(rows))
}

/// `3/8`, or `3/-` where there is no limit.
fn cell(usage: &Usage) -> String {
    format!("{}/{}", usage.used, or_dash(usage.limit))
}

fn by_model(models: &BTreeMap<String, Usage>) -> String {
    models.iter().map(|(model, usage)| format!(", {model} {}", cell(usage))).collect()
}
