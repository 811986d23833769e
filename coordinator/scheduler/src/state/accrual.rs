//! How much of its wait counts towards a job's priority. A backlog's age is spent by the jobs that run from it.
//!
//! When a run ends, the association's backlog of that kind grows younger by more than the run took, or
//! for larger jobs, by its part of that. So a sweep that has
//! the cluster has no age, while short jobs that have waited together still run one after another. The oldest jobs that
//! the run overtook keep their age, or a user's own stream of jobs would starve them.

use std::collections::BTreeSet;
use std::sync::Arc;

use neap_spec::ids::JobId;
use neap_spec::job::Shape;
use neap_spec::states::Tier;
use neap_spec::units::Time;
use serde::{Deserialize, Serialize};

use super::{Demand, Job, Line, Place, Places, State};

/// Waiting jobs are a backlog if they would fill their room more than this many times. Fewer delay nobody for long.
const WAVES: f64 = 2.0;
/// So that a handful of jobs is never a backlog.
const FEWEST_AT_ONCE: f64 = 2.0;
/// Times the run. Above 1, so that even jobs which run one at a time spend age faster than they gain it.
const AGE_SPENT: f64 = 1.5;
/// Enough for a few odd jobs, and too few for a sweep in which every job is odd.
const OVERTAKEN_KEPT: usize = 4;

/// An association's waiting jobs of one kind and size. Snapshots store this.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Backlog {
    kind: Kind,
    gpus: u64,
    /// What its jobs' ages count from, at the earliest.
    since: Time,
    /// The same for the jobs that have kept their age.
    exempt: Vec<(JobId, Time)>,
}

impl Backlog {
    pub(super) fn replaces(&self, old: &Self) -> bool {
        (old.gpus, &old.kind) == (self.gpus, &self.kind)
    }
}

/// Jobs for other hardware, or of another tier, wait for other reasons.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Kind {
    tier: Tier,
    has_gpus: bool,
    gpu_model: Option<Arc<str>>,
    constraint: Vec<String>,
}

impl Kind {
    fn of(job: &Job) -> Self {
        let Shape { gpus, gpu_model, constraint, .. } = job.spec.shape.clone();
        Self { tier: job.tier(), has_gpus: gpus > 0, gpu_model, constraint }
    }

    fn includes(&self, tier: Tier, shape: &Shape) -> bool {
        (tier, shape.gpus > 0, &shape.gpu_model, &shape.constraint)
            == (self.tier, self.has_gpus, &self.gpu_model, &self.constraint)
    }
}

impl State {
    /// What a waiting job's age counts from.
    pub(crate) fn aging_since(&self, job: &Job) -> Time {
        let own = |backlog: &Backlog| backlog.exempt.iter().find(|(id, _)| *id == job.id).map(|&(_, since)| since);
        let since = self.backlog_of(job).map(|backlog| own(backlog).unwrap_or(backlog.since));
        job.waiting_since().max(since.unwrap_or_default())
    }

    fn backlog_of(&self, job: &Job) -> Option<&Backlog> {
        let mut backlogs = self.backlogs().get(job.association())?.iter();
        backlogs.find(|each| each.gpus == job.gpus() && each.kind.includes(job.tier(), &job.spec.shape))
    }

    pub(crate) fn is_in_a_backlog(&self, job: &Job) -> bool {
        self.waves(job, u64::MAX) > WAVES
    }

    /// Its association's, of its kind.
    fn lines_like<'a>(&'a self, job: &Job) -> impl Iterator<Item = (&'a Demand, &'a Line)> + use<'a> {
        let (kind, lines) = (Kind::of(job), &self.accounts()[job.association()].lines);
        lines.iter().filter(move |(demand, _)| kind.includes(demand.tier, &demand.shape))
    }

    /// How many times over the waiting jobs like it, up to a size, would fill the nodes, or if held, their limits.
    fn waves(&self, job: &Job, most_gpus: u64) -> f64 {
        let count = |places: &Places| places.by_terms().map(|each| each.len() as f64).sum::<f64>();
        let allowed = self.accounts()[job.association()].placed.len() as f64;
        let waves = |(demand, line): (&Demand, &Line)| {
            let builds = self.nodes().builds().iter();
            let seats: f64 = builds.map(|(build, &nodes)| build.capacity(&demand.shape) as f64 * nodes as f64).sum();
            let at_once = (seats / f64::from(demand.count.max(1))).max(FEWEST_AT_ONCE);
            count(&line.queued) / at_once + count(&line.held) / allowed.clamp(FEWEST_AT_ONCE, at_once)
        };
        self.lines_like(job).filter(|(demand, _)| demand.gpus() <= most_gpus).map(waves).sum()
    }

    /// The backlogs whose age changes because this job's run has ended.
    pub(super) fn backlogs_after(&self, ended: &Job) -> Vec<Backlog> {
        // A few small jobs cost a backlog of large ones nothing.
        if self.waves(ended, ended.gpus()) <= WAVES {
            return Vec::new();
        }
        let sizes: BTreeSet<u64> = self.lines_like(ended).map(|(demand, _)| demand.gpus()).collect();
        sizes.into_iter().map(|gpus| self.backlog_after(ended, gpus)).collect()
    }

    fn backlog_after(&self, ended: &Job, gpus: u64) -> Backlog {
        let lines = self.lines_like(ended).filter(|(demand, _)| demand.gpus() == gpus);
        let firsts = lines.flat_map(|(_, line)| line.held.firsts().chain(line.queued.firsts()));
        let mut firsts: Vec<Place> = firsts.map(|(_, first)| first).collect();
        firsts.sort_unstable();
        let overtaken = firsts.partition_point(|&each| each < ended.place()).min(OVERTAKEN_KEPT);
        let keeps_age = |&(at, first): &(usize, &Place)| at < overtaken || self.has_reservation(first.job);
        let exempt = firsts.iter().enumerate().filter(keeps_age).map(|(_, first)| &self.jobs()[&first.job]);

        // An odd job that has waited for weeks lends no age to a new sweep.
        let oldest = &self.jobs()[&firsts[overtaken.min(firsts.len() - 1)].job];
        let before =
            self.backlog_of(oldest).map(|backlog| backlog.since).unwrap_or_default().max(oldest.waiting_since());
        let part = if ended.gpus() < gpus { ended.gpus() as f64 / gpus as f64 } else { 1.0 };
        Backlog {
            kind: Kind::of(ended),
            gpus,
            since: self.now().min(before + self.now().since(ended.began()).mul_f64(part * AGE_SPENT)),
            exempt: exempt.map(|job| (job.id, self.aging_since(job))).collect(),
        }
    }
}
