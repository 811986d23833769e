//! `sinfo -T` and `scontrol show reservations`.

use anyhow::{Result, ensure};
use neap_client::Client;
use neap_protocol::api::ReservationView;
use neap_spec::units::Time;

use super::dates;
use crate::units::format_duration;
use crate::{hostlist, print};

/// Says so if there are none.
async fn fetch(client: &Client) -> Result<Vec<ReservationView>> {
    let all: Vec<ReservationView> = client.get("/v1/reservations").await?;
    if all.is_empty() {
        print::line("No reservations in the system")?;
    }
    Ok(all)
}

/// The state, the start, the end, the duration and the nodes.
fn fields(reservation: &ReservationView) -> [String; 5] {
    let [from, until] =
        [&reservation.from, &reservation.until].map(|time| Time::from_rfc3339(time).unwrap_or_default());
    let nodes = hostlist::compress(reservation.nodes.iter().map(|node| node.as_str()));
    let state = if reservation.active { "ACTIVE" } else { "INACTIVE" };
    [state.to_owned(), dates::format(from), dates::format(until), format_duration(until.since(from)), nodes]
}

pub async fn print_table(client: &Client) -> Result<()> {
    let all = fetch(client).await?;
    let headings = ["STATE", "START_TIME", "END_TIME", "DURATION", "NODELIST"].map(str::to_owned);
    let width = all.iter().map(|each| each.name.chars().count()).fold(9, usize::max);
    let rows = all
        .first()
        .map(|_| ("RESV_NAME", headings))
        .into_iter()
        .chain(all.iter().map(|each| (&*each.name, fields(each))));
    for (name, [state, from, until, duration, nodes]) in rows {
        print::line(format_args!("{name:width$}  {state:>8}  {from:>19}  {until:>19}  {duration:>11}  {nodes}"))?;
    }
    Ok(())
}

pub async fn records(client: &Client, name: Option<&str>) -> Result<Vec<Vec<String>>> {
    let mut all = fetch(client).await?;
    let has_any = !all.is_empty();
    all.retain(|each| name.is_none_or(|name| name == each.name));
    ensure!(!has_any || !all.is_empty(), "Reservation {:.40} not found", name.unwrap_or_default());
    let record = |each: &ReservationView| {
        let [state, from, until, duration, nodes] = fields(each);
        let [users, banks] =
            [&each.users, &each.banks].map(|all| if all.is_empty() { "(null)".to_owned() } else { all.join(",") });
        vec![
            format!("ReservationName={} StartTime={from} EndTime={until} Duration={duration}", each.name),
            format!(
                "Nodes={nodes} NodeCnt={} Flags={}SPEC_NODES",
                each.nodes.len(),
                if each.maintenance { "MAINT," } else { "" }
            ),
            format!("Users={users} Accounts={banks} State={state}"),
        ]
    };
    Ok(all.iter().map(record).collect())
}
