//! The gateway's own requests to each replica: for its names, for what its version can do, and to see if it is well.
//! None of them counts as load.

mod health;
mod listing;
mod probe;
mod version;

use std::convert::Infallible;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use hyper::header::{CONTENT_TYPE, HOST, HeaderValue, USER_AGENT};
use hyper::{Method, Request, Uri};
pub use listing::{LastListing, Listing};
use probe::Findings;
use tokio::time::{Instant, sleep, timeout};
pub use version::Version;

use crate::Gateway;
use crate::proxy::Upload;
use crate::table::{Model, Replica, Routed};

/// How often a model server is asked for its names, since adapters come and go.
const NAMES_INTERVAL: Duration = Duration::from_secs(15);
const MIN_INTERVAL: Duration = Duration::from_millis(500);
/// After a failed probe, this lets another replica make the next one.
const FAILED_PROBE_PAUSE: Duration = Duration::from_secs(3);

struct Checks {
    gateway: Arc<Gateway>,
    model: Arc<Model>,
    replica: Arc<Replica>,
    began: Instant,
    /// How a version on trial failed the probe that the old version passes.
    failed_trial: OnceLock<String>,
}

/// Checks a replica for as long as it is routed to.
pub async fn run(gateway: Arc<Gateway>, Routed { model, replica, unrouted }: Routed) {
    let checks = Checks { gateway, model, replica, began: Instant::now(), failed_trial: OnceLock::new() };
    tokio::select! {
        biased;
        _ = unrouted => {}
        never = checks.discover() => match never {},
        never = checks.watch_health() => match never {},
    }
}

impl Checks {
    async fn discover(&self) -> Infallible {
        let (replica, dialer) = (&self.replica, &self.gateway.dialer);
        let mut is_unprobed = true;
        loop {
            let listing = replica.listing(dialer).await.ok();
            match listing {
                Some(Listing::Unknown(_)) => replica.version.stop_awaiting(replica.task()),
                Some(_) => self.learn_version(&mut is_unprobed).await,
                None => {}
            }
            let age = self.began.elapsed();
            match listing {
                Some(Listing::Models) => {
                    let pause =
                        if replica.version.is_settled() { NAMES_INTERVAL } else { (age / 4).min(NAMES_INTERVAL) };
                    sleep(MIN_INTERVAL).await;
                    _ = timeout(pause, replica.listing.is_due.notified()).await;
                    _ = replica.list_names(dialer).await;
                }
                // An application is asked ever more rarely.
                Some(Listing::NoModels) => sleep(age + 4 * MIN_INTERVAL).await,
                _ => sleep((age / 4).clamp(MIN_INTERVAL, NAMES_INTERVAL)).await,
            }
        }
    }

    async fn learn_version(&self, is_unprobed: &mut bool) {
        let (version, task) = (&self.replica.version, self.replica.task());
        match self.name() {
            None => version.stop_awaiting(task),
            Some(name) if version.claim_probe(task, *is_unprobed) => {
                let findings = version.note_probed(task, self.probe(&name).await);
                *is_unprobed &= findings.was_unreached();
                if let Some(problem) = &findings.problem {
                    if let Some(failure) =
                        problem.failure().filter(|_| self.is_on_trial() && self.model.had_sound_version())
                    {
                        _ = self.failed_trial.set(format!("{failure}, to a test request that the old version answers"));
                    }
                    sleep(FAILED_PROBE_PAUSE).await;
                }
            }
            Some(_) => {}
        }
        // A probe that found the server busy, or could not reach it, has shown nothing.
        let is_known =
            |findings: Arc<Findings>| findings.problem.as_ref().is_none_or(|fault| fault.failure().is_some());
        if self.name().is_none() || version.findings().is_some_and(is_known) {
            self.replica.note_checked();
        }
    }

    /// The name by which test requests ask for the model, unless none may be sent.
    fn name(&self) -> Option<String> {
        let (names, _) = self.replica.listing.names().filter(|_| self.model.route(|route| !route.is_verbatim))?;
        names.get(&self.model.name).or(names.first()).cloned()
    }

    fn is_on_trial(&self) -> bool {
        self.model.route(|route| route.trial == Some(self.replica.task()))
    }

    /// The replicas of other versions.
    fn rivals(&self) -> impl Iterator<Item = Arc<Replica>> {
        self.model.replicas().into_iter().filter(|other| other.version.number != self.replica.version.number)
    }
}

fn own_request(replica: &Replica, method: Method, path: &'static str, body: Bytes) -> Request<Box<Upload>> {
    let json = (!body.is_empty()).then_some((CONTENT_TYPE, HeaderValue::from_static("application/json")));
    let host = replica.address().try_into().unwrap_or(HeaderValue::from_static("localhost"));
    let mut request = Request::new(Upload::whole(body));
    (*request.method_mut(), *request.uri_mut()) = (method, Uri::from_static(path));
    request
        .headers_mut()
        .extend([(HOST, host), (USER_AGENT, HeaderValue::from_static("neap"))].into_iter().chain(json));
    request
}
