//! Decides which probers run, and when.
//!
//! A long-lived prober, the *watcher*, keeps the GPUs open, since XIDs are delivered only then. An open GPU cannot be
//! reset, so the watcher skips those that may be about to be. A periodic *spot check* by a new prober covers them, and
//! shows whether a new job could use the driver at all.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use neap_spec::hardware::GpuCondition;

use super::nvml::{Answer, Answers, Failure, Library, SeenGpu};
use super::prober::{Prober, Query};
use super::readiness::AWAITS_FABRIC_MANAGER;

/// The interval between spot checks while a GPU is skipped or unready. A check during a reset makes the reset fail, so
/// it is not shorter.
pub const SPOT_CHECK_INTERVAL: Duration = Duration::from_secs(10);
/// The interval at other times. A change of the library's file prompts a check at once.
const IDLE_SPOT_CHECK_INTERVAL: Duration = Duration::from_secs(30);
/// How long to wait for a spot check that decides whether the GPUs are in service. A later probe picks up a slower one.
const SPOT_CHECK_TIMEOUT: Duration = Duration::from_secs(10);

/// What the agent needs of the next probes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ProbeNeeds {
    /// The indices of the GPUs to keep closed, because they may be about to be reset.
    pub to_close: BTreeSet<u32>,
    /// Some task has a GPU.
    pub is_busy: bool,
    /// A GPU waits to be seen clean.
    pub is_urgent: bool,
}

pub struct Probe {
    pub began: Instant,
    pub gpus: Result<Answers, Failure>,
    /// The XIDs since the last probe, each with its GPU's UUID.
    pub xids: Vec<(String, u64)>,
    /// The GPUs that should be closed are open, because this NVML cannot skip them.
    pub blocks_resets: bool,
}

#[derive(Default)]
pub struct Probing {
    /// The watcher, and the GPUs that it skips.
    watcher: Option<(Prober, BTreeSet<u32>)>,
    spot_check: Option<Prober>,
    spot_checked_at: Option<Instant>,
    /// The latest state of each GPU. It is empty until a prober has seen them all.
    latest: Answers,
    /// When the last probe that asked the driver began.
    queried_at: Option<Instant>,
    library: Option<Library>,
    /// Why the last spot check failed, while the watcher still works.
    spot_check_failure: Option<Failure>,
    /// `None` until CUDA has been tried.
    awaits_fabric_manager: Option<bool>,
    /// This NVML cannot open some GPUs without the others.
    opens_all: bool,
}

impl Probing {
    pub fn probe(&mut self, needs: &ProbeNeeds) -> Probe {
        let (mut began, mut xids) = (Instant::now(), Vec::new());
        let plan = self.plan(needs);
        let old_watcher = self.watcher.take_if(|(_, skipped)| Some(&*skipped) != plan.as_ref());
        if old_watcher.is_some() {
            (self.spot_check, self.spot_checked_at) = (None, Some(began));
        }
        let blocks_resets = self.opens_all && plan.is_some() && !needs.to_close.is_empty();
        let outcome = match plan {
            Some(skipped) => self.watch(skipped, &mut xids),
            None if needs.is_urgent || self.is_spot_check_due(SPOT_CHECK_INTERVAL) => self.spot_check_only(),
            None => {
                began = self.queried_at.unwrap_or(began);
                Ok(())
            }
        };
        // Drain the old watcher only now that the new one listens, so that no XID is lost between them.
        if let Some((mut prober, skipped)) = old_watcher {
            prober.ask(&Query { skipped, tries_cuda: false });
            xids.extend(prober.answer().xids);
        }
        self.queried_at = Some(began);
        if outcome.is_err() {
            *self = Self::default();
        }
        Probe { began, gpus: outcome.map(|()| self.gpus()), xids, blocks_resets }
    }

    /// The GPUs that the watcher is to skip, or `None` for no watcher.
    fn plan(&self, needs: &ProbeNeeds) -> Option<BTreeSet<u32>> {
        let (to_close, watched): (Vec<_>, Vec<_>) =
            (0..).zip(&self.latest).partition(|(index, _)| needs.to_close.contains(index));
        let can_be_polled = watched.iter().flat_map(|(_, seen)| *seen).all(|seen| seen.recovery.is_some());
        match &self.watcher {
            // A new watcher could not start. Keep this one only while tasks run: the kernel module cannot be replaced
            // while it is open.
            watcher if self.spot_check_failure.is_some() => {
                watcher.as_ref().filter(|_| needs.is_busy).map(|(_, skipped)| skipped.clone())
            }
            _ if to_close.is_empty() => Some(BTreeSet::new()),
            _ if watched.is_empty() => None,
            _ if !self.opens_all => Some(to_close.into_iter().map(|(index, _)| index).collect()),
            _ => (needs.is_busy && !can_be_polled).then(BTreeSet::new),
        }
    }

    fn watch(&mut self, skipped: BTreeSet<u32>, xids: &mut Vec<(String, u64)>) -> Result<(), Failure> {
        let (mut prober, is_new) = match self.watcher.take() {
            Some((prober, _)) => (prober, false),
            None => (Prober::start()?, true),
        };
        prober.ask(&Query { skipped: skipped.clone(), tries_cuda: false });
        let mut answer = prober.answer();
        xids.append(&mut answer.xids);
        if skipped.is_empty() {
            self.latest = answer.gpus?;
        } else if let Some(gpus) = self.merge_with_latest(&answer, &skipped, is_new) {
            self.latest = gpus;
        } else {
            self.opens_all |= is_new;
            let outcome = self.watch(BTreeSet::new(), xids);
            prober.ask(&Query { skipped, tries_cuda: false });
            xids.extend(prober.answer().xids);
            return outcome;
        }
        let is_urgent =
            std::mem::replace(&mut self.library, answer.library) != answer.library || self.spot_checked_at.is_none();
        self.watcher = Some((prober, skipped));
        self.poll_spot_check(is_urgent);
        Ok(())
    }

    /// Merges a watcher's answer with the latest state of the GPUs that it skips. Returns `None` if skipping has not
    /// worked.
    fn merge_with_latest(&self, answer: &Answer, skipped: &BTreeSet<u32>, is_first: bool) -> Option<Answers> {
        let gpus = answer.gpus.as_ref().ok().filter(|gpus| are_same_gpus(gpus, &self.latest))?;
        let complete = |(index, (new, old)): (u32, (&Result<_, _>, &Result<SeenGpu, _>))| match (new, old) {
            (_, Ok(old)) if skipped.contains(&index) => {
                old.minor.is_none_or(|minor| !answer.open_minors.contains(&minor)).then(|| Ok(old.clone()))
            }
            _ if skipped.contains(&index) => Some(old.clone()),
            (Err(GpuCondition::Unknown), Ok(_)) if is_first => None,
            _ => Some(new.clone().map(|mut new: SeenGpu| {
                // Keep the old distances, since measuring them opens every GPU.
                new.gpu.distances = old.as_ref().map(|old| old.gpu.distances.clone()).unwrap_or_default();
                new
            })),
        };
        (0..).zip(gpus.iter().zip(&self.latest)).map(complete).collect()
    }

    fn is_spot_check_due(&self, interval: Duration) -> bool {
        self.spot_checked_at.is_none_or(|at| at.elapsed() >= interval)
    }

    fn start_spot_check(&mut self) -> Result<Prober, Failure> {
        self.spot_checked_at = Some(Instant::now());
        let mut prober = Prober::start()?;
        prober.ask(&Query { tries_cuda: self.awaits_fabric_manager != Some(false), ..Query::default() });
        Ok(prober)
    }

    fn apply_spot_check(&mut self, answer: Answer) -> Result<Answers, Failure> {
        self.awaits_fabric_manager = answer.awaits_fabric_manager.or(self.awaits_fabric_manager);
        self.spot_check_failure = answer.gpus.as_ref().err().cloned();
        answer.gpus
    }

    /// Probes with a spot check alone, when there is no watcher.
    fn spot_check_only(&mut self) -> Result<(), Failure> {
        let answer = self.start_spot_check()?.answer();
        self.latest = self.apply_spot_check(answer)?;
        Ok(())
    }

    /// Starts or collects a spot check beside the watcher. This waits for the result only if it `is_urgent`.
    fn poll_spot_check(&mut self, is_urgent: bool) {
        let skipped = self.watcher.as_ref().map(|(_, skipped)| skipped.clone()).unwrap_or_default();
        let is_waiting = !skipped.is_empty() || self.obstacle().is_some();
        let interval = if is_waiting { SPOT_CHECK_INTERVAL } else { IDLE_SPOT_CHECK_INTERVAL };
        if is_urgent || self.spot_check.is_none() && self.is_spot_check_due(interval) {
            self.spot_check = self.start_spot_check().ok();
        }
        let timeout = if is_urgent { SPOT_CHECK_TIMEOUT } else { Duration::ZERO };
        let Some(mut spot_check) = self.spot_check.take_if(|spot_check| spot_check.answers_within(timeout)) else {
            return;
        };
        let Ok(gpus) = self.apply_spot_check(spot_check.answer()) else { return };
        if !are_same_gpus(&gpus, &self.latest) {
            // NVML lists only the GPUs that were there when it started, so the watcher must be replaced.
            (self.watcher, self.latest) = (None, gpus);
            return;
        }
        for ((_, latest), seen) in (0..).zip(&mut self.latest).zip(gpus).filter(|((at, _), _)| skipped.contains(at)) {
            *latest = seen;
        }
    }

    /// The reason, if any, that a new job would fail on every GPU.
    fn obstacle(&self) -> Option<String> {
        let of_fabric = (self.awaits_fabric_manager == Some(true)).then(|| AWAITS_FABRIC_MANAGER.to_owned());
        self.spot_check_failure.as_ref().map(Failure::to_string).or(of_fabric)
    }

    fn gpus(&self) -> Answers {
        let mut gpus = self.latest.clone();
        gpus.iter_mut().flatten().for_each(|seen| seen.note_obstacle(self.obstacle()));
        gpus
    }
}

fn are_same_gpus(one: &Answers, other: &Answers) -> bool {
    one.len() == other.len()
        && one.iter().zip(other).all(|pair| !matches!(pair, (Ok(one), Ok(other)) if one.gpu.uuid != other.gpu.uuid))
}
