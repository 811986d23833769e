//! `events`.

use anyhow::Result;
use neap_client::query;
use neap_protocol::api::EventView;

use super::Context;
use crate::args::EventsOptions;
use crate::print::{self, or_dash};

pub async fn list(context: &Context, EventsOptions { job, user, since, limit }: EventsOptions) -> Result<()> {
    let query = query([("job", job.map(|job| job.to_string())), ("user", user), ("since", since)]);
    let events: Vec<EventView> = context.client.get(&format!("/v1/events?limit={limit}&{query}")).await?;
    let row = |event: &EventView| {
        let EventView { at, user, token, action, job, owner, detail, .. } = event.clone();
        let job =
            job.zip(owner).map(|(job, owner)| if owner == user { job.to_string() } else { format!("{job} ({owner})") });
        vec![at, user, token.unwrap_or_else(|| "socket".to_owned()), action, or_dash(job), detail]
    };
    context.show(&events, |events| {
        print::table(&["TIME", "USER", "VIA", "ACTION", "JOB", "DETAIL"], events.iter().map(row))?;
        if events.len() == limit {
            print::note(format!("these are the newest {limit}; -n shows more"));
        }
        Ok(())
    })
}
