//! How much of a job's wait counts towards its priority.
//!
//! A large sweep would otherwise age until it outranked every newcomer. So when a run ends, the association's backlog
//! of similar jobs loses more age than the run took, or for larger jobs a proportional part of that. A sweep that fills
//! the cluster thus gains no age, while a few short jobs that have waited together still run one after another. The
//! oldest jobs that the run overtook keep their age, or a user's own stream of jobs would starve them.

use std::collections::BTreeSet;

use neap_spec::ids::JobId;
use neap_spec::job::Shape;
use neap_spec::states::Tier;
use neap_spec::units::Time;
use serde::{Deserialize, Serialize};

use super::{Demand, Job, JobClass, QueuePosition, State};

/// Waiting jobs are a backlog if they would fill their nodes more than this many times over.
const BACKLOG_DEPTH: f64 = 2.0;
/// At least this many jobs are assumed to run at once, so that a handful of jobs is never a backlog.
const MIN_AT_ONCE: f64 = 2.0;
/// The age that a run costs, as a multiple of its length. It is above 1, so that even jobs which run one at a time lose
/// age faster than they gain it.
const AGE_SPENT: f64 = 1.5;
/// How many overtaken jobs keep their age. Enough for a few unusual jobs, but not a sweep in which all differ.
const OVERTAKEN_KEPT: usize = 4;

/// The age of an association's waiting jobs of one kind and size. Snapshots store this type.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Backlog {
    kind: BacklogKind,
    /// The GPUs that each of these jobs needs.
    gpus: u64,
    /// The earliest time from which these jobs' ages count.
    since: Time,
    /// The jobs that have kept their age, each with the time that it counts from.
    exempt: Vec<(JobId, Time)>,
}

impl Backlog {
    pub(super) fn replaces(&self, old: &Self) -> bool {
        old.gpus == self.gpus && self.kind.includes(old.kind.tier, &old.kind.example)
    }
}

/// What the jobs of a backlog have in common. Jobs for other hardware, or of another tier, wait for other reasons.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct BacklogKind {
    tier: Tier,
    /// The shape of any one of the jobs. Only its [`Shape::hardware_kind`] counts.
    example: Shape,
}

impl BacklogKind {
    fn of(job: &Job) -> Self {
        Self { tier: job.tier(), example: job.spec.shape.clone() }
    }

    fn includes(&self, tier: Tier, shape: &Shape) -> bool {
        tier == self.tier && shape.hardware_kind() == self.example.hardware_kind()
    }
}

impl State {
    /// The time from which a waiting job's age counts.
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
        self.backlog_depth(job, u64::MAX) > BACKLOG_DEPTH
    }

    /// The classes of the job's association that are of the job's kind.
    fn classes_like<'a>(&'a self, job: &Job) -> impl Iterator<Item = (&'a Demand, &'a JobClass)> + use<'a> {
        let (kind, classes) = (BacklogKind::of(job), &self.accounts()[job.association()].classes);
        classes.iter().filter(move |(demand, _)| kind.includes(demand.tier, &demand.shape))
    }

    /// How many times over the similar waiting jobs, up to `most_gpus` each, would fill the nodes. Held jobs are
    /// measured against the number that their limits let run.
    fn backlog_depth(&self, job: &Job, most_gpus: u64) -> f64 {
        let allowed = self.accounts()[job.association()].placed.len() as f64;
        let backlog_depth = |demand: &Demand, [queued, held]: [u64; 2]| {
            let node_types = self.nodes().node_types_for(&demand.shape);
            let capacity: f64 = node_types
                .iter()
                .map(|(node_type, &nodes)| node_type.capacity(&demand.shape) as f64 * nodes as f64)
                .sum();
            let at_once = (capacity / f64::from(demand.count.max(1))).max(MIN_AT_ONCE);
            queued as f64 / at_once + held as f64 / allowed.clamp(MIN_AT_ONCE, at_once)
        };
        let classes = self.classes_like(job).filter(|(demand, _)| demand.gpus() <= most_gpus);
        let seen = classes.map(|(demand, class)| backlog_depth(demand, [class.queued.count(), class.held.count()]));
        let deferred = self.accounts()[job.association()].deferred_jobs().filter_map(|(jobs, is_held)| {
            let (oldest, count) = (self.jobs()[&jobs.first()?.job].demand(), jobs.len() as u64);
            let is_alike = oldest.gpus() <= most_gpus && BacklogKind::of(job).includes(oldest.tier, &oldest.shape);
            is_alike.then(|| backlog_depth(&oldest, if is_held { [0, count] } else { [count, 0] }))
        });
        seen.chain(deferred).sum()
    }

    /// The backlogs whose age changes because this job's run has ended.
    pub(super) fn backlogs_after(&self, ended: &Job) -> Vec<Backlog> {
        // A few small jobs cost a backlog of large ones nothing.
        if self.backlog_depth(ended, ended.gpus()) <= BACKLOG_DEPTH {
            return Vec::new();
        }
        let sizes: BTreeSet<u64> = self.classes_like(ended).map(|(demand, _)| demand.gpus()).collect();
        sizes.into_iter().map(|gpus| self.backlog_after(ended, gpus)).collect()
    }

    fn backlog_after(&self, ended: &Job, gpus: u64) -> Backlog {
        let classes = self.classes_like(ended).filter(|(demand, _)| demand.gpus() == gpus);
        let heads = classes.flat_map(|(_, class)| class.held.heads().chain(class.queued.heads()));
        let mut heads: Vec<QueuePosition> = heads.map(|(_, first)| first).collect();
        heads.sort_unstable();
        let overtaken = heads.partition_point(|&each| each < ended.queue_position()).min(OVERTAKEN_KEPT);
        let keeps_age = |&(at, first): &(usize, &QueuePosition)| at < overtaken || self.has_reservation(first.job);
        let exempt = heads.iter().enumerate().filter(keeps_age).map(|(_, first)| &self.jobs()[&first.job]);

        // An unusual job that has waited for weeks must not lend its age to a new sweep.
        let oldest = &self.jobs()[&heads[overtaken.min(heads.len() - 1)].job];
        let before =
            self.backlog_of(oldest).map(|backlog| backlog.since).unwrap_or_default().max(oldest.waiting_since());
        let part = if ended.gpus() < gpus { ended.gpus() as f64 / gpus as f64 } else { 1.0 };
        Backlog {
            kind: BacklogKind::of(ended),
            gpus,
            since: self.now().min(before + self.now().since(ended.began()).mul_f64(part * AGE_SPENT)),
            exempt: exempt.map(|job| (job.id, self.aging_since(job))).collect(),
        }
    }
}
