//! The journal: one JetStream stream that holds every decision, in order.
//!
//! Each append names the sequence that it expects to follow, so of two writers only one can succeed.

use std::borrow::Cow;
use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use async_nats::jetstream::consumer::{DeliverPolicy, pull::OrderedConfig};
use async_nats::jetstream::context::PublishErrorKind;
use async_nats::jetstream::message::PublishMessage;
use async_nats::jetstream::stream::{self, RawMessageErrorKind, StorageType, Stream};
use async_nats::jetstream::{self, Context};
use bytes::Bytes;
use futures_util::StreamExt;
use neap_common::codec;
use neap_common::text::OsText;
use neap_common::units::Time;
use neap_scheduler::Event;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

const FORMAT: u32 = 1;
const STREAM: &str = "NEAP_JOURNAL";
/// Outside `neap.>`, which is for watching the traffic between services.
const SUBJECT: &str = "neap-journal";
/// Well under NATS's usual limit of 1 MiB.
const LONGEST_PART: usize = 768 << 10;
const PATIENCE: Duration = Duration::from_secs(2);

/// One message. A batch of events is one entry, or several parts that count only if all are there.
#[derive(Serialize, Deserialize)]
struct Entry<'a> {
    format: u32,
    journal: String,
    /// Differs for each run of a coordinator, so that one can recognise its own append.
    writer: String,
    at: Time,
    events: Cow<'a, [Event]>,
    part: Option<Part>,
}

#[derive(Serialize, Deserialize)]
struct Part {
    index: usize,
    count: usize,
    bytes: OsText,
}

pub struct Journal {
    context: Context,
    stream: Stream,
    id: String,
    writer: String,
    sequence: u64,
}

/// Someone else has appended since this coordinator last read or wrote.
#[derive(Debug)]
struct Overtaken;

impl Journal {
    /// Replays every batch, then appends an empty one, which makes any earlier coordinator's next append fail.
    pub async fn open(nats: async_nats::Client, mut replay: impl FnMut(Time, &[Event])) -> Result<Self> {
        let mut context = jetstream::new(nats);
        let config = stream::Config {
            name: STREAM.to_owned(),
            subjects: vec![SUBJECT.to_owned()],
            storage: StorageType::File,
            ..stream::Config::default()
        };
        let stream = (context.get_or_create_stream(config).await)
            .context("cannot open the journal; check that nats-server has JetStream enabled")?;
        context.set_timeout(PATIENCE);
        let random_id = || Uuid::new_v4().simple().to_string();
        let mut journal = Self { context, stream, id: random_id(), writer: random_id(), sequence: 0 };
        let mut parts = Vec::new();
        loop {
            journal.catch_up(&mut parts, &mut replay).await?;
            if journal.store(journal.entry(Time::now(), &[], None)).await?.is_ok() {
                return Ok(journal);
            }
        }
    }

    pub fn id(&self) -> &str {
        &self.id
    }

    pub fn sequence(&self) -> u64 {
        self.sequence
    }

    async fn catch_up(&mut self, parts: &mut Vec<u8>, replay: &mut impl FnMut(Time, &[Event])) -> Result<()> {
        let last = self.stream.info().await.context("cannot read the journal's length")?.state.last_sequence;
        if self.sequence >= last {
            return Ok(());
        }
        let deliver_policy = DeliverPolicy::ByStartSequence { start_sequence: self.sequence + 1 };
        let consumer =
            self.stream.create_consumer(OrderedConfig { deliver_policy, ..OrderedConfig::default() }).await?;
        let mut messages = consumer.messages().await?;
        while self.sequence < last {
            let next = self.sequence + 1;
            let missing = || format!("the journal's entry {next} is missing; restore NATS's store from a backup");
            let message =
                tokio::time::timeout(15 * PATIENCE, messages.next()).await.ok().flatten().with_context(missing)??;
            ensure!(message.info().is_ok_and(|info| info.stream_sequence == next), missing());
            let unreadable = || format!("cannot read the journal's entry {next}");
            let entry: Entry = codec::decode_format(&message.payload, FORMAT).with_context(unreadable)?;
            match entry.part {
                None => replay(entry.at, &entry.events),
                Some(Part { index, count, bytes }) => {
                    if index == 0 {
                        parts.clear();
                    }
                    parts.extend(bytes.0);
                    if index + 1 == count {
                        replay(entry.at, &codec::decode::<Vec<Event>>(parts).with_context(unreadable)?);
                    }
                }
            }
            (self.id, self.sequence) = (entry.journal, next);
        }
        Ok(())
    }

    /// Returns once the events are stored, however long NATS is away. An error means this coordinator must stop.
    pub async fn append(&mut self, at: Time, events: &[Event]) -> Result<()> {
        let mut entries = vec![self.entry(at, events, None)];
        if entries[0].len() > LONGEST_PART {
            let whole = codec::encode(&events);
            let count = whole.len().div_ceil(LONGEST_PART);
            let part = |(index, bytes): (usize, &[u8])| Part { index, count, bytes: OsText(bytes.to_vec()) };
            entries =
                whole.chunks(LONGEST_PART).enumerate().map(|each| self.entry(at, &[], Some(part(each)))).collect();
        }
        for entry in entries {
            if self.store(entry).await?.is_err() {
                bail!("another coordinator has written to the journal, so this one stops; run one at a time");
            }
        }
        Ok(())
    }

    fn entry(&self, at: Time, events: &[Event], part: Option<Part>) -> Bytes {
        let (journal, writer) = (self.id.clone(), self.writer.clone());
        codec::encode(&Entry { format: FORMAT, journal, writer, at, events: events.into(), part }).into()
    }

    /// An append that failed may have been stored. Repeating it is safe, because the expected sequence lets at most
    /// one copy in, and reading that sequence back tells whose it is.
    async fn store(&mut self, entry: Bytes) -> Result<Result<(), Overtaken>> {
        let next = self.sequence + 1;
        let mut has_warned = false;
        loop {
            let message = PublishMessage::build().payload(entry.clone()).expected_last_sequence(self.sequence);
            let trouble = match async { self.context.send_publish(SUBJECT, message).await?.await }.await {
                Ok(_) => break,
                Err(error) if error.kind() != PublishErrorKind::WrongLastSequence => error.to_string(),
                Err(_) => match self.stream.get_raw_message(next).await {
                    Ok(stored) if stored.payload == entry => break,
                    Ok(_) => return Ok(Err(Overtaken)),
                    Err(error) if error.kind() == RawMessageErrorKind::NoMessageFound => {
                        bail!(
                            "the journal has lost entries up to {}; restore NATS's store from a backup",
                            self.sequence
                        )
                    }
                    Err(error) => error.to_string(),
                },
            };
            if !std::mem::replace(&mut has_warned, true) {
                tracing::warn!("cannot append to the journal ({trouble}); nothing is decided until that works");
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        self.sequence = next;
        Ok(Ok(()))
    }
}
