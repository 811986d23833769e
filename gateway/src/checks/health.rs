//! Judges a replica whose health check passes. Errors and silence only raise a doubt, since a caller's requests may be
//! bad or long. A test request of the gateway's own decides, or else other replicas' answers to the same requests.

use std::convert::Infallible;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::time::{Instant, sleep};

use super::Checks;
use super::probe::{Fault, Test};
use crate::openai::Kind;
use crate::table::{TRIAL_TIME, Verdict};

const TICK: Duration = Duration::from_millis(500);
/// However many errors there are, tests are this far apart.
const TEST_PAUSE: Duration = Duration::from_millis(200);
const MAX_FAILED_TESTS: u32 = 2;
/// How many requests in a row a replica may fail that others answer.
const MAX_STRIKES: u32 = 8;
/// A replica that fails from its start is not restarted more often than this.
const MIN_AGE: Duration = Duration::from_secs(5);
const MIN_STALL_LIMIT: Duration = Duration::from_secs(5);
/// A reply that is not streamed shows no progress until it ends, and may keep a test waiting.
const UNSEEN_WORK_FACTOR: u32 = 10;
/// Even a CPU reads a prompt this fast.
const PROMPT_BYTES_PER_SECOND: u64 = 200;
const MAX_PROMPT_TIME: Duration = Duration::from_secs(30 * 60);

#[derive(Default)]
struct Doubts {
    errors: u32,
    asked_and_progress: (u64, u64),
    /// Since when it has been asked something and has sent nothing.
    silent_since: Option<Instant>,
    /// Since when it has had requests, and has never sent anything for one.
    mute_since: Option<Instant>,
    /// Since when no test has succeeded.
    tested_since: Option<Instant>,
    failed_tests: u32,
    problem: String,
}

impl Checks {
    pub(super) async fn watch_health(&self) -> Infallible {
        let (vitals, mut doubts) = (&self.replica.vitals, Doubts::default());
        let mut testing: Option<BoxFuture<Result<(), Fault>>> = None;
        loop {
            tokio::select! {
                biased;
                Some(outcome) = async { Some(testing.as_mut()?.await) } => {
                    testing = None;
                    doubts.note_test(outcome);
                }
                () = vitals.alarm.notified(), if testing.is_none() => {}
                () = sleep(TICK) => {}
            }
            let (asked, progress) = vitals.asked_and_progress();
            let earlier = std::mem::replace(&mut doubts.asked_and_progress, (asked, progress));
            if progress != earlier.1 {
                (doubts.silent_since, doubts.tested_since) = (None, None);
            } else if asked != earlier.0 || asked > 0 && self.replica.requests() > 0 {
                doubts.silent_since.get_or_insert_with(Instant::now);
            }
            let is_mute = asked > 0 && progress == 0 && self.replica.requests() > 0;
            doubts.mute_since = is_mute.then(|| doubts.mute_since.unwrap_or_else(Instant::now));
            let verdict = self.verdict(&doubts);
            if vitals.judge(verdict.clone()) {
                tracing::warn!("the replica of {} at {} is {verdict}", self.model.name, self.replica.address());
                self.gateway.table.shared.report_due.notify_one();
            }
            if testing.is_none() {
                let has_new_errors =
                    std::mem::replace(&mut doubts.errors, vitals.errors()) != doubts.errors && doubts.errors > 0;
                let is_silent = doubts.silent_since.is_some_and(|since| since.elapsed() >= self.stall_limit() / 2);
                if let Some(name) = self.name().filter(|_| has_new_errors || is_silent || doubts.failed_tests > 0) {
                    testing = Some(self.run_test(name).boxed());
                }
            }
            // The replica may have made some progress since the test began, and then hung with it.
            if testing.is_some() {
                doubts.tested_since.get_or_insert_with(Instant::now);
            }
        }
    }

    fn known_test(&self) -> Option<Test> {
        self.replica.version.findings()?.test
    }

    async fn run_test(&self, name: String) -> Result<(), Fault> {
        sleep(TEST_PAUSE).await;
        match self.known_test() {
            Some(test) => self.test(test, &name).await,
            // The version has answered none, so any answer will do.
            None => self.test(Test::Generation(Kind::Chat), &name).await.or(Ok(())),
        }
    }

    fn stall_limit(&self) -> Duration {
        self.model.route(|route| route.stall_limit).unwrap_or(Duration::MAX).max(MIN_STALL_LIMIT)
    }

    fn verdict(&self, doubts: &Doubts) -> Verdict {
        let (vitals, is_on_trial) = (&self.replica.vitals, self.is_on_trial());
        let is_due = is_on_trial || self.began.elapsed() >= MIN_AGE;
        let has_only_failed = || {
            is_on_trial
                && vitals.answered() == 0
                && vitals.errors() >= MAX_STRIKES
                && self.rivals().any(|rival| rival.vitals.answered() > 0 && rival.vitals.errors() == 0)
        };
        if let Some(problem) = self.failed_trial.get() {
            Verdict::Failing(problem.clone())
        } else if is_due && doubts.failed_tests >= MAX_FAILED_TESTS {
            Verdict::Failing(format!("{}, to a test request that its version has answered before", doubts.problem))
        } else if is_due && vitals.strikes() >= MAX_STRIKES {
            Verdict::Failing(format!("it failed {MAX_STRIKES} requests in a row that other replicas answered"))
        } else if has_only_failed() {
            Verdict::Failing(format!("it failed its first {MAX_STRIKES} requests, while the old version answers"))
        } else if is_on_trial && vitals.answered() == 0 && vitals.strikes() > 0 && self.began.elapsed() >= TRIAL_TIME {
            Verdict::Failing("it answered no request, and failed some that the old version answered".to_owned())
        } else if is_on_trial && doubts.mute_since.is_some_and(|since| since.elapsed() >= self.allowed_silence()) {
            Verdict::Failing("it sent nothing for its first requests (--unready-limit)".to_owned())
        } else if is_on_trial && self.replica.version.works() == Some(false) && self.rivals().next().is_none() {
            Verdict::Failing("it failed its first requests".to_owned())
        } else if self.is_stalled(doubts) {
            Verdict::Stalled
        } else {
            Verdict::Well
        }
    }

    fn allowed_silence(&self) -> Duration {
        let replica = &self.replica;
        let has_unseen_work = replica.vitals.streams() < replica.requests() || self.known_test().is_none();
        let reading = Duration::from_secs(replica.queued_bytes() / PROMPT_BYTES_PER_SECOND).min(MAX_PROMPT_TIME);
        self.stall_limit().saturating_mul(if has_unseen_work { UNSEEN_WORK_FACTOR } else { 1 }).saturating_add(reading)
    }

    fn is_stalled(&self, doubts: &Doubts) -> bool {
        let Some((silent, tested)) = doubts.silent_since.zip(doubts.tested_since) else { return false };
        // A new request does not undo the verdict by adding to the time allowed.
        let is_overdue = silent.elapsed() >= self.allowed_silence() || self.replica.vitals.is_sick();
        is_overdue && tested.elapsed() >= self.stall_limit() / 2
    }
}

impl Doubts {
    fn note_test(&mut self, outcome: Result<(), Fault>) {
        match outcome {
            Ok(()) | Err(Fault::Refused) => (self.silent_since, self.tested_since, self.failed_tests) = (None, None, 0),
            Err(Fault::Erred(problem)) => (self.failed_tests, self.problem) = (self.failed_tests + 1, problem),
            // Its agent sees to one that has died, and one that stays busy without a reply is stalled.
            Err(Fault::Broke(_) | Fault::Busy | Fault::Silent(_) | Fault::Unreached) => {}
        }
    }
}
