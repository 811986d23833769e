//! Delivers the notices in the scheduler's outbox. A notice leaves it only once it has been delivered, so a change of
//! leader may repeat one, and loses none.
//!
//! This runs beside the engine's loop, with a queue for each recipient. So a dead receiver delays only its own notices.

mod mail;
mod webhook;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

pub use mail::{HOST_SENDMAIL, Mailer, Sendmail};
use neap_policy::parse_webhook;
use neap_scheduler::Notice;
use neap_spec::notify::Recipient;
use neap_spec::units::{Time, format_duration};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

use crate::engine::Handle;

/// The longest that one attempt may take.
const TIMEOUT: Duration = Duration::from_secs(15);
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(300);
const GIVE_UP_AFTER: Duration = Duration::from_secs(86_400);
/// How many deliveries one user's jobs may have under way. Each takes a thread or a process.
const AT_ONCE: usize = 8;
/// How many notices of nodes one message for people may carry. A switch can silence hundreds at once.
const MAX_BATCH: usize = 50;
/// How soon a loss of leadership is noticed.
const LEADERSHIP_CHECK: Duration = Duration::from_secs(1);

/// Why a delivery failed. The text never has a webhook's URL.
enum Undelivered {
    ForNow(String),
    ForGood(String),
}

/// Notices that go in one message, each with its number. It is never empty.
type Batch = Vec<(u64, Notice)>;
/// The sender, and the recipient.
type Route = (Arc<str>, Recipient);

pub async fn deliver_forever(mut engine: Handle, mailer: Mailer) {
    let mailer = Arc::new(mailer);
    while engine.leadership.wait_for(|leadership| leadership.is_leading()).await.is_ok() {
        deliver_while_leading(engine.clone(), &mailer).await;
    }
}

async fn deliver_while_leading(mut engine: Handle, mailer: &Arc<Mailer>) {
    // A route has a queue exactly while a batch of its is under way.
    let (mut queues, mut under_way) = (BTreeMap::<Route, VecDeque<(u64, Notice)>>::new(), JoinSet::new());
    let (mut permits, mut last_seen) = (BTreeMap::<Arc<str>, Arc<Semaphore>>::new(), 0);
    let mut free: Vec<Route> = Vec::new();
    while engine.leadership.borrow().is_leading() {
        if engine.leadership.borrow().last_notice > last_seen {
            let read = engine.read_state(move |state| {
                let new = state.outbox().notices.range(last_seen + 1..).map(|(&number, each)| (number, each.clone()));
                Ok((new.collect::<Batch>(), state.outbox().last_number))
            });
            let (new, last) = read.await.unwrap_or((Vec::new(), last_seen));
            for (number, notice) in new {
                let route = (notice.sender(), notice.to.clone());
                free.extend((!queues.contains_key(&route)).then(|| route.clone()));
                queues.entry(route).or_default().push_back((number, notice));
            }
            last_seen = last;
        }
        for route in free.drain(..) {
            let Some(batch) = queues.get_mut(&route).and_then(next_batch) else {
                queues.remove(&route);
                continue;
            };
            let permits = permits.entry(route.0.clone()).or_insert_with(|| Semaphore::new(AT_ONCE).into()).clone();
            let (engine, mailer) = (engine.clone(), mailer.clone());
            under_way.spawn(async move {
                deliver(&engine, &mailer, &permits, batch).await;
                route
            });
        }
        let has_news = engine.leadership.wait_for(|leadership| leadership.last_notice > last_seen);
        tokio::select! {
            Some(done) = under_way.join_next() => free.extend(done),
            _ = tokio::time::timeout(LEADERSHIP_CHECK, async { drop(has_news.await) }) => {}
        }
    }
}

fn next_batch(queue: &mut VecDeque<(u64, Notice)>) -> Option<Batch> {
    let (_, first) = queue.front()?;
    let may_combine = first.message.job.is_none() && !matches!(first.to, Recipient::Webhook(_));
    Some(queue.drain(..if may_combine { queue.len().min(MAX_BATCH) } else { 1 }).collect())
}

/// Tries until the batch is delivered or given up, and records that.
async fn deliver(engine: &Handle, mailer: &Mailer, permits: &Semaphore, batch: Batch) {
    let (notice, mut delay) = (&batch[batch.len() - 1].1, FIRST_RETRY);
    let failure = loop {
        let permit = permits.acquire().await;
        match attempt(engine, mailer, &batch).await {
            Ok(()) => break None,
            Err(Undelivered::ForGood(problem)) => break Some(problem),
            Err(Undelivered::ForNow(problem)) if Time::now().since(notice.at) >= GIVE_UP_AFTER => {
                break Some(format!("{problem}, after {} of trying", format_duration(GIVE_UP_AFTER)));
            }
            Err(Undelivered::ForNow(problem)) if delay == FIRST_RETRY => {
                tracing::warn!("cannot deliver a notification ({problem}); trying again")
            }
            Err(Undelivered::ForNow(_)) => {}
        }
        drop(permit);
        engine.metrics.failed_deliveries.inc();
        tokio::time::sleep(delay).await;
        delay = LONGEST_RETRY.min(2 * delay);
    };
    failure.iter().for_each(|_| engine.metrics.failed_deliveries.inc());
    loop {
        let (numbers, failure) = (batch.iter().map(|&(number, _)| number).collect(), failure.clone());
        let settle = move |scheduler: &mut neap_scheduler::Scheduler, _: &_| {
            scheduler.settle_notices(numbers, failure.as_deref());
            Ok(())
        };
        if engine.change(settle, |_, ()| Ok(())).await.is_ok() {
            return;
        }
        tokio::time::sleep(FIRST_RETRY).await;
    }
}

/// The policy is read for each attempt, since it may have stopped allowing the recipient.
async fn attempt(engine: &Handle, mailer: &Mailer, batch: &Batch) -> Result<(), Undelivered> {
    let read = engine.read_state(|state| Ok(state.policy().notifications.clone()));
    let policy = read.await.map_err(|_| Undelivered::ForNow("the journal cannot be read".to_owned()))?;
    let Notice { to, message, .. } = &batch[0].1;
    if message.job.is_none() && !policy.administrators.contains(to) {
        return Err(Undelivered::ForGood("the policy no longer has its recipient".to_owned()));
    }
    let (url, body) = match to {
        Recipient::Mail(address) => return mailer.send(address, policy.mail_domain.as_deref(), batch).await,
        Recipient::Webhook(url) => (url, webhook::as_json(&batch[0])),
        Recipient::Slack(url) => (url, webhook::for_slack(batch)),
    };
    let url = if message.job.is_some() { policy.allow_webhook(url) } else { parse_webhook(url) };
    webhook::post(url.map_err(Undelivered::ForGood)?, body).await
}

/// An id by which a receiver can recognise a repeat. A restore reuses numbers, but not times.
fn id_of((number, notice): &(u64, Notice)) -> String {
    format!("{}-{number}", notice.at.0)
}

/// A line for people.
fn describe(Notice { message, .. }: &Notice) -> String {
    let separator = if message.detail.is_empty() { "" } else { ": " };
    neap_spec::text::printable(&format!("{}{separator}{}", message.summary, message.detail))
}
