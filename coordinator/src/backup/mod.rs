//! Backups, each of one snapshot and the archive. A restore appends them to whatever NATS already has.

mod file;

use std::collections::HashSet;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
pub use file::Backup;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use neap_scheduler::Scheduler;
use ring::digest::{SHA256, digest};

use crate::archive;
use crate::config::Config;
use crate::journal::{Fault, Journal, StoredSnapshot};
use crate::nats::Nats;
use crate::platform::{Platform, StorageError};

/// How long the journal must be idle to show that no coordinator leads. It is longer than the time between heartbeats.
const QUIET: Duration = Duration::from_millis(1500);
const PAGES_IN_FLIGHT: usize = 16;
const UNFINISHED: &str =
    "the restore did not finish; check NATS, stop every coordinator, and run it again with --replace";

/// Streams a backup, reading the archive from NATS as it goes.
///
/// The archive must be read after the snapshot is taken, or a job could be in neither.
pub(crate) async fn take(
    snapshot: Bytes,
    nats: &Nats,
) -> Result<impl Stream<Item = Result<Bytes, StorageError>> + use<>, StorageError> {
    let (count, pages) = nats.all_pages().await?;
    Ok(file::write(snapshot, count, pages.map_ok(Option::unwrap_or_default)))
}

impl Backup {
    /// Restores the backup. Unless `replaces` is set, it refuses a journal that has had a job.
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
        put_in_archive(&nats, self.pages).await.context(UNFINISHED)?;
        let StoredSnapshot { head, state, .. } = StoredSnapshot::read(&self.snapshot)?;
        Journal::restart_from(&nats, last, head, Scheduler::from_snapshot(state)).await.context(UNFINISHED)
    }
}

/// Adds the pages that the archive lacks.
async fn put_in_archive(nats: &Nats, pages: impl Iterator<Item = Result<Bytes>>) -> Result<()> {
    let hash = |page: &Bytes| digest(&SHA256, page).as_ref().to_vec();
    let (_, kept) = nats.all_pages().await?;
    let kept: HashSet<_> = kept.try_filter_map(async |page| Ok(page.as_ref().map(hash))).try_collect().await?;
    let append_page = async |page: Result<Bytes>| {
        let page = page?;
        // A damaged page is skipped: it was just as unreadable in the original archive.
        match archive::bucket_of_page(&page) {
            Ok(bucket) if !kept.contains(&hash(&page)) => Ok(nats.append_page(bucket, page).await?),
            _ => Ok(()),
        }
    };
    stream::iter(pages).map(|page| append_page(page)).buffered(PAGES_IN_FLIGHT).try_collect().await
}

/// Starts a new era from as much of the journal as can be read. Returns the sequence of the last entry that was kept.
pub async fn restore_as_is(config: &Config) -> Result<u64> {
    let (nats, last) = quiet_journal(config).await?;
    let (mut journal, scheduler, fault) = Journal::salvage(&nats).await?;
    // This journal's sequences may have been used twice, so it cannot account for any start that a node reports.
    journal.head.history.decided = 0;
    if let Some(unsupported @ Fault::Unsupported(..)) = fault {
        bail!(unsupported);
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
