//! `usage --models`.

use std::collections::BTreeMap;
use std::io;

use anyhow::Result;
use neap_import::sheet;
use neap_protocol::api::CallRecord;
use neap_protocol::routes::CallCounts;
use serde::Serialize;

use super::Context;
use super::usage::name_period;
use crate::args::UsageOptions;
use crate::print;

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
struct Key {
    #[serde(skip_serializing_if = "Option::is_none")]
    period: Option<String>,
    model: String,
    owner: String,
    caller: String,
}

#[derive(Serialize)]
struct Row {
    #[serde(flatten)]
    key: Key,
    #[serde(flatten)]
    counts: CallCounts,
}

const HEADINGS: [&str; 7] = ["PERIOD", "MODEL", "OWNER", "CALLER", "REQUESTS", "PROMPT TOKENS", "REPLY TOKENS"];
const CSV_HEADINGS: [&str; 7] =
    ["period", "model", "owner", "caller", "requests", "prompt_tokens", "completion_tokens"];

pub async fn report(context: &Context, options: &UsageOptions, query: &str) -> Result<()> {
    let mut records: Vec<CallRecord> = context.client.get(&format!("/v1/usage/models?{query}")).await?;
    records.retain(|record| options.user.as_ref().is_none_or(|user| [&record.caller, &record.owner].contains(&user)));
    if records.is_empty() {
        print::note("no request to a model is on record for this; check the spelling of --user, and the days");
    }
    let mut sums: BTreeMap<Key, CallCounts> = BTreeMap::new();
    for CallRecord { date, whole_month, model, owner, caller, counts } in records {
        let period = options.period.map(|period| name_period(period, &date, whole_month)).transpose()?;
        *sums.entry(Key { period, model, owner, caller }).or_default() += counts;
    }
    let rows: Vec<Row> = sums.into_iter().map(|(key, counts)| Row { key, counts }).collect();
    context.show(&rows, |rows| {
        let (first, rows) = (usize::from(options.period.is_none()), rows.iter().map(cells));
        match options.csv {
            true => print::bytes_to(io::stdout(), sheet::write(&CSV_HEADINGS[first..], rows).as_bytes()),
            false => print::table(&HEADINGS[first..], rows),
        }
    })
}

fn cells(Row { key, counts }: &Row) -> Vec<String> {
    let figures = [counts.requests, counts.prompt_tokens, counts.completion_tokens].map(|count| count.to_string());
    key.period.iter().chain([&key.model, &key.owner, &key.caller]).cloned().chain(figures).collect()
}
