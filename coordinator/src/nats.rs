//! The real [`Platform`]: three JetStream streams, and core NATS.

use std::collections::{BTreeSet, HashMap};
use std::error::Error as _;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Result, bail};
use async_nats::Client;
use async_nats::jetstream::context::{PublishErrorKind, RequestErrorKind};
use async_nats::jetstream::message::PublishMessage;
use async_nats::jetstream::response::Response;
use async_nats::jetstream::stream::{self, RawMessageErrorKind, StorageType, Stream};
use async_nats::jetstream::{self, Context, ErrorCode};
use bytes::Bytes;
use futures_util::{FutureExt, StreamExt};
use neap_protocol::wire::subject;
use neap_service::bus;
use neap_spec::units::{Time, format_duration};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::sync::mpsc;

use crate::config::Config;
use crate::keys::Role;
use crate::platform::{AppendError, Arrival, Platform, Span, StorageError};

pub const JOURNAL: &str = "NEAP_JOURNAL";
pub const ARCHIVE: &str = "NEAP_ARCHIVE";
pub const VARIABLES: &str = "NEAP_VARIABLES";
/// The streams' subjects are outside `neap.>`, which operators watch to see the traffic between services.
pub const JOURNAL_SUBJECT: &str = "neap-journal";
pub const ARCHIVE_SUBJECT: &str = "neap-archive";
pub const VARIABLES_SUBJECT: &str = "neap-variables";
const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);
pub const DEFAULT_HISTORY: Duration = Duration::from_secs(365 * 86_400);
const ARRIVAL_BUFFER: usize = 4096;
const PAGES_IN_FLIGHT: usize = 16;

#[derive(Clone)]
pub struct Nats {
    pub client: Client,
    context: Context,
    journal: Stream<()>,
    archive: Stream<()>,
    variables: Stream<()>,
    /// The last append got no reply from a single server that answers everything else.
    was_ignored: Arc<AtomicBool>,
    pages_read: Arc<AtomicU64>,
}

impl Nats {
    /// Connects, and creates the streams if they are missing.
    pub async fn connect(config: &Config) -> Result<(Self, mpsc::Receiver<Arrival>)> {
        let (arrivals, received) = mpsc::channel(ARRIVAL_BUFFER);
        let connections = arrivals.clone();
        let on_connect = move || drop(connections.try_send(Arrival::Connected));
        let dialer = Role::Coordinator.dialer(&config.nats, config.keys()?.as_ref())?;
        let client = dialer.connect(on_connect).await?;
        let mut context = jetstream::new(client.clone());
        let is_clustered = client.server_info().cluster.is_some();
        if is_clustered && bus::is_unfit_for_a_cluster(&client.server_info().version) {
            tracing::warn!("a cluster of nats-server 2.10 can stall, and lose the journal to full disks; upgrade it");
        }
        // In a cluster, time out early and try again. On a single server a retry would not help, so the default stays.
        if is_clustered {
            context.set_timeout(REQUEST_TIMEOUT);
        }
        let streams = [
            (JOURNAL, JOURNAL_SUBJECT.to_owned(), Duration::ZERO),
            (ARCHIVE, format!("{ARCHIVE_SUBJECT}.*"), config.keep_history.unwrap_or(DEFAULT_HISTORY)),
            (VARIABLES, format!("{VARIABLES_SUBJECT}.*"), config.keep_variables()),
        ];
        let num_replicas = config.journal_replicas.map_or(if is_clustered { 3 } else { 1 }, |count| count.get().into());
        for (name, subject, max_age) in streams {
            let (name, subjects, storage) = (name.to_owned(), vec![subject], StorageType::File);
            let wanted = stream::Config { name, subjects, storage, num_replicas, max_age, ..Default::default() };
            ensure_stream(&client, &context, wanted).await?;
        }
        context.set_timeout(REQUEST_TIMEOUT);
        let (of_nodes, of_gateways) =
            (client.subscribe(subject::ALL_REPORTS).await?, client.subscribe(subject::ALL_GATEWAYS).await?);
        let mut reports = futures_util::stream::select(
            of_nodes.map(|each| Arrival::Report { subject: each.subject.to_string(), body: each.payload }),
            of_gateways.map(|each| Arrival::GatewayReport { subject: each.subject.to_string(), body: each.payload }),
        );
        tokio::spawn(async move {
            while let Some(report) = reports.next().await {
                let _ = arrivals.send(report).await;
            }
        });
        let (journal, archive) =
            (context.get_stream_no_info(JOURNAL).await?, context.get_stream_no_info(ARCHIVE).await?);
        let variables = context.get_stream_no_info(VARIABLES).await?;
        let (was_ignored, pages_read) = Default::default();
        Ok((Self { client, context, journal, archive, variables, was_ignored, pages_read }, received))
    }

    /// Applies the configuration to the streams. Only a leader may do this, since a shorter `keep_history` deletes at
    /// once.
    pub async fn apply_settings(&self, config: &Config) -> Result<()> {
        for (name, max_age) in
            [(JOURNAL, None), (ARCHIVE, config.keep_history), (VARIABLES, Some(config.keep_variables()))]
        {
            let found = self.context.get_stream(name).await?.cached_info().config.clone();
            let num_replicas = config.journal_replicas.map_or(found.num_replicas, |count| count.get().into());
            let max_age = max_age.unwrap_or(found.max_age);
            if (num_replicas, max_age) != (found.num_replicas, found.max_age) {
                tracing::info!(
                    "setting {name} to {num_replicas} replicas, and an age limit of {}",
                    format_duration(max_age)
                );
                let duplicate_window = Duration::ZERO;
                self.context.update_stream(stream::Config { num_replicas, max_age, duplicate_window, ..found }).await?;
            }
        }
        Ok(())
    }

    /// Returns a bucket's pages, oldest first.
    pub async fn pages_in(&self, bucket: u64) -> Result<Vec<Bytes>, StorageError> {
        self.pages_from(bucket, 1).await
    }

    /// Returns a bucket's pages from the sequence `next` on.
    pub async fn pages_from(&self, bucket: u64, mut next: u64) -> Result<Vec<Bytes>, StorageError> {
        let mut pages = Vec::new();
        loop {
            let request = self.archive.raw_message_builder().next_by_subject(format!("{ARCHIVE_SUBJECT}.{bucket}"));
            let Some(message) = self.message(request.sequence(next).send().await).await? else { return Ok(pages) };
            next = message.sequence + 1;
            self.pages_read.fetch_add(1, Ordering::Relaxed);
            pages.push(message.payload);
        }
    }

    pub fn pages_read(&self) -> u64 {
        self.pages_read.load(Ordering::Relaxed)
    }

    /// Returns the sequence of the first page that was written at `time` or later, by NATS's clock.
    pub async fn first_page_since(&self, time: Time) -> Result<u64, StorageError> {
        let Span { first: mut low, last } = self.span_of(ARCHIVE).await?;
        let mut high = last + 1;
        while low < high {
            let middle = low.midpoint(high);
            let page = self.message(self.archive.get_raw_message(middle).await).await?;
            self.pages_read.fetch_add(1, Ordering::Relaxed);
            // A missing page counts as a late one, so that too much is read rather than too little.
            match page.is_some_and(|page| page.time.unix_timestamp_nanos() / 1_000_000 < i128::from(time.0)) {
                true => low = middle + 1,
                false => high = middle,
            }
        }
        Ok(low)
    }

    /// Returns the number of pages and a stream of them, oldest first. A page that expires before it is read is `None`.
    pub async fn all_pages(
        &self,
    ) -> Result<(u32, impl futures_util::Stream<Item = Result<Option<Bytes>, StorageError>> + use<>), StorageError>
    {
        let (Span { first, last }, nats) = (self.span_of(ARCHIVE).await?, self.clone());
        let count =
            (last + 1).saturating_sub(first).try_into().map_err(|_| StorageError::Unavailable("too long".into()))?;
        let read = move |sequence| {
            let nats = nats.clone();
            // Use a separate task, so that a slow consumer cannot make the request time out.
            tokio::spawn(async move { nats.read_from(&nats.archive, sequence).await })
                .map(|read| read.unwrap_or_else(|error| Err(StorageError::Unavailable(error.to_string()))))
        };
        Ok((count, futures_util::stream::iter(first..=last).map(read).buffered(PAGES_IN_FLIGHT)))
    }

    /// Returns the buckets that have a page.
    pub async fn buckets(&self) -> Result<BTreeSet<u64>, StorageError> {
        #[derive(Deserialize)]
        struct Listed {
            #[serde(default)]
            total: usize,
            state: Subjects,
        }
        #[derive(Deserialize)]
        struct Subjects {
            #[serde(default)]
            subjects: HashMap<String, u64>,
        }
        let (mut buckets, mut offset) = (BTreeSet::new(), 0);
        loop {
            let request = json!({ "subjects_filter": format!("{ARCHIVE_SUBJECT}.*"), "offset": offset });
            let Listed { total, state: Subjects { subjects } } = self.info(ARCHIVE, &request).await?;
            buckets.extend(subjects.keys().filter_map(|subject| subject.split_once('.')?.1.parse::<u64>().ok()));
            if subjects.is_empty() || offset + subjects.len() >= total {
                return Ok(buckets);
            }
            // Overlap the requests, since a bucket that expires between two of them shifts the later ones.
            offset += subjects.len() - subjects.len() / 10;
        }
    }

    /// Returns a page of inherited variables, or `None` if it has expired.
    pub async fn variables(&self, key: &str) -> Result<Option<Bytes>, StorageError> {
        let reply = self.variables.raw_message_builder().last_by_subject(format!("{VARIABLES_SUBJECT}.{key}")).send();
        Ok(self.message(reply.await).await?.map(|message| message.payload))
    }

    async fn store(&self, subject: String, page: Bytes) -> Result<(), StorageError> {
        let stored = async { self.context.publish(subject, page).await?.await };
        stored.await.map(drop).map_err(|error| StorageError::Unavailable(error.to_string()))
    }

    async fn read_from(&self, stream: &Stream<()>, sequence: u64) -> Result<Option<Bytes>, StorageError> {
        Ok(self.message(stream.get_raw_message(sequence).await).await?.map(|message| message.payload))
    }

    async fn message<T>(&self, reply: Result<T, stream::RawMessageError>) -> Result<Option<T>, StorageError> {
        match reply.map_err(|error| (error.kind(), error)) {
            Ok(message) => Ok(Some(message)),
            Err((RawMessageErrorKind::NoMessageFound, _)) => Ok(None),
            Err((RawMessageErrorKind::JetStream(refusal), _)) => Err(storage_error(&refusal)),
            Err((_, error)) => Err(self.unanswered(error).await),
        }
    }

    async fn span_of(&self, name: &str) -> Result<Span, StorageError> {
        let stream::Info { state, .. } = self.info(name, &()).await?;
        Ok(Span { first: state.first_sequence.max(1), last: state.last_sequence })
    }

    async fn info<T: DeserializeOwned>(&self, name: &str, request: &impl Serialize) -> Result<T, StorageError> {
        match self.context.request(format!("STREAM.INFO.{name}"), request).await {
            Ok(Response::Ok(info)) => Ok(info),
            Ok(Response::Err { error }) => Err(storage_error(&error)),
            Err(error) if error.kind() == RequestErrorKind::TimedOut => Err(self.unanswered(error).await),
            Err(error) => Err(StorageError::Unavailable(error.to_string())),
        }
    }

    async fn unanswered(&self, error: impl ToString) -> StorageError {
        bus::try_another_server(&self.client).await;
        StorageError::Unavailable(error.to_string())
    }
}

/// Opens or creates a stream. It keeps trying, since a cluster has no JetStream until it has elected a leader.
async fn ensure_stream(client: &Client, context: &Context, wanted: stream::Config) -> Result<()> {
    let mut last_problem = None;
    loop {
        let Err(error) = context.get_or_create_stream(wanted.clone()).await else { return Ok(()) };
        if client.server_info().cluster.is_none() && last_problem.is_some() {
            bail!("cannot open the stream {} ({error}); check that nats-server has JetStream enabled", wanted.name);
        }
        if last_problem.replace(error.to_string()) != last_problem {
            tracing::warn!(
                "cannot open the stream {} ({error}). It needs JetStream, and to be created, {} servers: see \
                 journal_replicas. Still trying",
                wanted.name,
                wanted.num_replicas
            );
        }
        bus::try_another_server(client).await;
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
}

fn storage_error(refusal: &jetstream::Error) -> StorageError {
    match refusal.error_code() {
        ErrorCode::STREAM_NOT_FOUND => StorageError::Gone,
        _ => StorageError::Unavailable(refusal.to_string()),
    }
}

fn is_full(refusal: &jetstream::Error) -> bool {
    let codes = [
        ErrorCode::INSUFFICIENT_RESOURCES,
        ErrorCode::ACCOUNT_RESOURCES_EXCEEDED,
        ErrorCode::STORAGE_RESOURCES_EXCEEDED,
        ErrorCode::STREAM_STORE_FAILED,
    ];
    codes.contains(&refusal.error_code())
}

impl Platform for Nats {
    /// Well under NATS's usual limit of 1 MiB.
    const MAX_PART_BYTES: usize = 512 << 10;

    async fn append(&self, after: u64, entry: Bytes) -> Result<(), AppendError> {
        let message = PublishMessage::build().payload(entry).expected_last_sequence(after);
        let was_ignored = self.was_ignored.swap(false, Ordering::Relaxed);
        let Err(error) = async { self.context.send_publish(JOURNAL_SUBJECT, message).await?.await }.await else {
            return Ok(());
        };
        // Servers after 2.10 do not reply at all when the disk is full. That can be inferred only for a single server,
        // since only its report of the journal's end is never stale.
        let is_alone = self.client.server_info().cluster.is_none();
        if error.kind() == PublishErrorKind::TimedOut
            && is_alone
            && self.span().await.is_ok_and(|span| span.last == after)
        {
            self.was_ignored.store(true, Ordering::Relaxed);
            if was_ignored {
                return Err(AppendError::Full(
                    "it takes no writes: see its log, and restart it once it has room".into(),
                ));
            }
        }
        let refusal = error.source().and_then(|source| source.downcast_ref::<jetstream::Error>());
        Err(match (error.kind(), refusal) {
            (PublishErrorKind::WrongLastSequence, _) => AppendError::Overtaken,
            (_, Some(refusal)) if is_full(refusal) => AppendError::Full(refusal.to_string()),
            (PublishErrorKind::TimedOut, _) => AppendError::Unknown(self.unanswered(&error).await.to_string()),
            _ => AppendError::Unknown(error.to_string()),
        })
    }

    async fn read(&self, sequence: u64) -> Result<Option<Bytes>, StorageError> {
        self.read_from(&self.journal, sequence).await
    }

    async fn span(&self) -> Result<Span, StorageError> {
        self.span_of(JOURNAL).await
    }

    async fn purge(&self, before: u64) -> Result<(), StorageError> {
        self.journal
            .purge()
            .sequence(before)
            .await
            .map(drop)
            .map_err(|error| StorageError::Unavailable(error.to_string()))
    }

    async fn append_page(&self, bucket: u64, page: Bytes) -> Result<(), StorageError> {
        self.store(format!("{ARCHIVE_SUBJECT}.{bucket}"), page).await
    }

    async fn store_variables(&self, key: &str, page: Bytes) -> Result<(), StorageError> {
        self.store(format!("{VARIABLES_SUBJECT}.{key}"), page).await
    }

    async fn publish(&self, subject: String, body: Bytes) {
        if let Err(error) = self.client.publish(subject.clone(), body).await {
            tracing::warn!("cannot publish on {subject}: {error}");
        }
    }

    fn in_background(&self, work: impl FnOnce() + Send + 'static) {
        // Not one of Tokio's threads, for which an exit would wait.
        std::thread::spawn(work);
    }

    fn wall_clock(&self) -> Time {
        Time::now()
    }

    fn random_id(&self) -> String {
        uuid::Uuid::new_v4().simple().to_string()
    }
}
