//! Which probers run, and when.
//!
//! The *watcher* keeps GPUs open, since only then are their XIDs heard. But a GPU that is open cannot be reset, so it
//! skips those that *rest*. Now and then a *glance* by a new prober looks at those, and shows whether a new job could
//! use the driver at all.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use neap_spec::hardware::GpuCondition;

use super::nvml::{Answer, Answers, Failure, Library, SeenGpu};
use super::prober::{Prober, Question};
use super::readiness::AWAITS_FABRIC_MANAGER;

/// While a glance has something to wait for. One that meets a reset makes it fail, so they are not more frequent.
pub const GLANCE_INTERVAL: Duration = Duration::from_secs(10);
/// Otherwise it is only for what a change of the library's file does not announce.
const IDLE_GLANCE_INTERVAL: Duration = Duration::from_secs(30);
/// For a glance that decides whether the GPUs are in service. A slower one is taken in at a later probe.
const GLANCE_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Wishes {
    /// The indices of the GPUs that may be about to be reset.
    pub resting: BTreeSet<u32>,
    /// Some task has a GPU.
    pub is_busy: bool,
    /// A GPU waits to be seen clean.
    pub is_urgent: bool,
}

pub struct Probe {
    pub began: Instant,
    pub gpus: Result<Answers, Failure>,
    /// Those since the last probe, by UUID.
    pub xids: Vec<(String, u64)>,
    /// Resting GPUs are open all the same.
    pub blocks_resets: bool,
}

#[derive(Default)]
pub struct Probing {
    /// With the GPUs that it skips.
    watcher: Option<(Prober, BTreeSet<u32>)>,
    glance: Option<Prober>,
    glanced: Option<Instant>,
    /// The latest of each GPU. It is empty until a prober has seen them all.
    latest: Answers,
    /// When the last probe that asked the driver began.
    asked: Option<Instant>,
    library: Option<Library>,
    /// What the last glance met, while the watcher still works.
    newcomers_failure: Option<Failure>,
    /// `None` until CUDA has been tried.
    awaits_fabric_manager: Option<bool>,
    /// This NVML cannot open some GPUs without the others.
    opens_all: bool,
}

impl Probing {
    pub fn probe(&mut self, wishes: &Wishes) -> Probe {
        let (mut began, mut xids) = (Instant::now(), Vec::new());
        let plan = self.plan(wishes);
        let former = self.watcher.take_if(|(_, skipped)| Some(&*skipped) != plan.as_ref());
        if former.is_some() {
            (self.glance, self.glanced) = (None, Some(began));
        }
        let blocks_resets = self.opens_all && plan.is_some() && !wishes.resting.is_empty();
        let outcome = match plan {
            Some(skipped) => self.watch(skipped, &mut xids),
            None if wishes.is_urgent || self.is_glance_due(GLANCE_INTERVAL) => self.look_once(),
            None => {
                began = self.asked.unwrap_or(began);
                Ok(())
            }
        };
        // Only now that its successor listens, so that no XID falls between the two.
        if let Some((mut prober, skipped)) = former {
            prober.ask(&Question { skipped, tries_cuda: false });
            xids.extend(prober.answer().xids);
        }
        self.asked = Some(began);
        if outcome.is_err() {
            *self = Self::default();
        }
        Probe { began, gpus: outcome.map(|()| self.gpus()), xids, blocks_resets }
    }

    /// The GPUs that the watcher is to skip, or `None` for no watcher.
    fn plan(&self, wishes: &Wishes) -> Option<BTreeSet<u32>> {
        let (resting, watched): (Vec<_>, Vec<_>) =
            (0..).zip(&self.latest).partition(|(index, _)| wishes.resting.contains(index));
        let can_be_polled = watched.iter().flat_map(|(_, seen)| *seen).all(|seen| seen.recovery.is_some());
        match &self.watcher {
            // No successor could start, and the kernel's module can be replaced only once nothing has it open.
            watcher if self.newcomers_failure.is_some() => {
                watcher.as_ref().filter(|_| wishes.is_busy).map(|(_, skipped)| skipped.clone())
            }
            _ if resting.is_empty() => Some(BTreeSet::new()),
            _ if watched.is_empty() => None,
            _ if !self.opens_all => Some(resting.into_iter().map(|(index, _)| index).collect()),
            _ => (wishes.is_busy && !can_be_polled).then(BTreeSet::new),
        }
    }

    fn watch(&mut self, skipped: BTreeSet<u32>, xids: &mut Vec<(String, u64)>) -> Result<(), Failure> {
        let (mut prober, is_new) = match self.watcher.take() {
            Some((prober, _)) => (prober, false),
            None => (Prober::start()?, true),
        };
        prober.ask(&Question { skipped: skipped.clone(), tries_cuda: false });
        let mut answer = prober.answer();
        xids.append(&mut answer.xids);
        if skipped.is_empty() {
            self.latest = answer.gpus?;
        } else if let Some(gpus) = self.completed(&answer, &skipped, is_new) {
            self.latest = gpus;
        } else {
            self.opens_all |= is_new;
            let outcome = self.watch(BTreeSet::new(), xids);
            prober.ask(&Question { skipped, tries_cuda: false });
            xids.extend(prober.answer().xids);
            return outcome;
        }
        let is_pressing =
            std::mem::replace(&mut self.library, answer.library) != answer.library || self.glanced.is_none();
        self.watcher = Some((prober, skipped));
        self.keep_glancing(is_pressing);
        Ok(())
    }

    /// A watcher's answer, with the latest of the GPUs that it skips. `None` if it cannot stand in for a whole one.
    fn completed(&self, answer: &Answer, skipped: &BTreeSet<u32>, is_first: bool) -> Option<Answers> {
        let gpus = answer.gpus.as_ref().ok().filter(|gpus| are_same_gpus(gpus, &self.latest))?;
        let complete = |(index, (new, old)): (u32, (&Result<_, _>, &Result<SeenGpu, _>))| match (new, old) {
            (_, Ok(old)) if skipped.contains(&index) => {
                old.minor.is_none_or(|minor| !answer.open_minors.contains(&minor)).then(|| Ok(old.clone()))
            }
            _ if skipped.contains(&index) => Some(old.clone()),
            (Err(GpuCondition::Unknown), Ok(_)) if is_first => None,
            _ => Some(new.clone().map(|mut new: SeenGpu| {
                // Measuring them opens every GPU.
                new.gpu.distances = old.as_ref().map(|old| old.gpu.distances.clone()).unwrap_or_default();
                new
            })),
        };
        (0..).zip(gpus.iter().zip(&self.latest)).map(complete).collect()
    }

    fn is_glance_due(&self, interval: Duration) -> bool {
        self.glanced.is_none_or(|at| at.elapsed() >= interval)
    }

    fn start_glance(&mut self) -> Result<Prober, Failure> {
        self.glanced = Some(Instant::now());
        let mut prober = Prober::start()?;
        prober.ask(&Question { tries_cuda: self.awaits_fabric_manager != Some(false), ..Question::default() });
        Ok(prober)
    }

    fn note_glance(&mut self, answer: Answer) -> Result<Answers, Failure> {
        self.awaits_fabric_manager = answer.awaits_fabric_manager.or(self.awaits_fabric_manager);
        self.newcomers_failure = answer.gpus.as_ref().err().cloned();
        answer.gpus
    }

    /// With no watcher.
    fn look_once(&mut self) -> Result<(), Failure> {
        let answer = self.start_glance()?.answer();
        self.latest = self.note_glance(answer)?;
        Ok(())
    }

    /// Beside the watcher, which it keeps waiting only if it `is_pressing`.
    fn keep_glancing(&mut self, is_pressing: bool) {
        let skipped = self.watcher.as_ref().map(|(_, skipped)| skipped.clone()).unwrap_or_default();
        let is_waiting = !skipped.is_empty() || self.obstacle().is_some();
        let interval = if is_waiting { GLANCE_INTERVAL } else { IDLE_GLANCE_INTERVAL };
        if is_pressing || self.glance.is_none() && self.is_glance_due(interval) {
            self.glance = self.start_glance().ok();
        }
        let patience = if is_pressing { GLANCE_PATIENCE } else { Duration::ZERO };
        let Some(mut glance) = self.glance.take_if(|glance| glance.answers_within(patience)) else { return };
        let Ok(gpus) = self.note_glance(glance.answer()) else { return };
        if !are_same_gpus(&gpus, &self.latest) {
            // NVML lists the GPUs that were there when it started.
            (self.watcher, self.latest) = (None, gpus);
            return;
        }
        for ((_, latest), seen) in (0..).zip(&mut self.latest).zip(gpus).filter(|((at, _), _)| skipped.contains(at)) {
            *latest = seen;
        }
    }

    /// What would make a new job fail on any of the GPUs.
    fn obstacle(&self) -> Option<String> {
        let of_fabric = (self.awaits_fabric_manager == Some(true)).then(|| AWAITS_FABRIC_MANAGER.to_owned());
        self.newcomers_failure.as_ref().map(Failure::to_string).or(of_fabric)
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
