//! A backup is one snapshot and the archive. Restoring appends them to whatever NATS has.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use neap_common::text::OsText;
use neap_common::units::Time;
use neap_scheduler::Scheduler;
use serde::{Deserialize, Serialize};

use crate::archive;
use crate::config::Config;
use crate::journal::{Fault, Image, Journal};
use crate::nats::Nats;
use crate::platform::Platform;
use crate::sealed::{Checksum, Unreadable, seal, unseal};

const FORMAT: u32 = 1;
/// Longer than a leader goes without appending.
const QUIET: Duration = Duration::from_millis(1500);
const PAGES_IN_FLIGHT: usize = 16;
const UNFINISHED: &str =
    "the restore did not finish; check NATS, stop every coordinator, and run it again with --replace";

#[derive(Serialize, Deserialize)]
pub struct Backup {
    format: u32,
    pub taken_at: Time,
    snapshot: OsText,
    archive: Vec<OsText>,
    checksum: Checksum,
}

impl Backup {
    /// The archive must be read after the snapshot is taken, or a job could be in neither.
    pub(crate) fn write(snapshot: Bytes, archive: Vec<Bytes>) -> Bytes {
        let (snapshot, archive) =
            (OsText(snapshot.into()), archive.into_iter().map(|page| OsText(page.into())).collect());
        seal(&Self { format: FORMAT, taken_at: Time::now(), snapshot, archive, checksum: Checksum::default() })
    }

    pub fn read(bytes: &[u8]) -> Result<Self> {
        let whole = |backup: Self| Image::check(&backup.snapshot.0).map(|()| backup);
        unseal(bytes, FORMAT).and_then(whole).map_err(|problem| match problem {
            Unreadable::Damaged => anyhow!(
                "it is not a whole backup; give a file just as `neap backup` wrote it, not compressed, cut short or edited"
            ),
            newer => newer.into(),
        })
    }

    /// Unless `replaces`, it refuses a journal that has had a job.
    pub async fn restore(self, config: &Config, replaces: bool) -> Result<()> {
        let (nats, last) = quiet_journal(config).await?;
        if !replaces {
            let (_, scheduler, fault) = Journal::salvage(&nats).await?;
            ensure!(
                !scheduler.state().has_had_jobs() && matches!(fault, None | Some(Fault::Recorded(_))),
                "NATS already has a journal with jobs, so nothing was restored; `neap restore --replace` puts the \
                 backup in its place"
            );
        }
        let kept: HashSet<Bytes> = nats.all_pages().await.context(UNFINISHED)?.into_iter().collect();
        let pages = self.archive.into_iter().map(|page| Bytes::from(page.0)).filter(|page| !kept.contains(page));
        // A damaged page could not be read where it was, either.
        let shelving = pages.filter_map(|page| Some(nats.shelve(archive::shelf_of_page(&page).ok()?, page)));
        stream::iter(shelving).buffered(PAGES_IN_FLIGHT).try_collect::<()>().await.context(UNFINISHED)?;
        let Image { head, state, .. } = Image::read(&self.snapshot.0)?;
        Journal::restart_from(&nats, last, head, Scheduler::from_snapshot(state)).await.context(UNFINISHED)
    }
}

/// Takes what can be read of the journal as a backup of itself. It returns the last entry that was kept.
pub async fn restore_as_is(config: &Config) -> Result<u64> {
    let (nats, last) = quiet_journal(config).await?;
    let (mut journal, scheduler, fault) = Journal::salvage(&nats).await?;
    // Its sequences may have been given out twice, so it vouches for no start that a node reports.
    journal.head.lineage.decided = 0;
    if let Some(newer @ Fault::Newer(..)) = fault {
        bail!(newer);
    }
    Journal::restart_from(&nats, last, journal.head, scheduler).await.context(UNFINISHED)?;
    Ok(journal.sequence)
}

async fn quiet_journal(config: &Config) -> Result<(Nats, u64)> {
    let connecting = tokio::time::timeout(Duration::from_secs(15), Nats::connect(config));
    let (nats, _) = connecting.await.context("cannot reach JetStream; check nats.url, and that nats-server runs")??;
    let last = async || {
        anyhow::Ok(nats.span().await.context("cannot read the journal; check that most NATS servers run")?.last)
    };
    let before = last().await?;
    if before > 0 {
        tokio::time::sleep(QUIET).await;
        ensure!(last().await? == before, "a coordinator is running; stop every coordinator first");
    }
    Ok((nats, before))
}
