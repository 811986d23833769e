//! Copies of a trace with jittered submissions. One replay is a single draw: moving submissions by under a minute can
//! move a mean wait by a fifth.

use neap_import::trace::TraceJob;
use serde::Serialize;

use crate::{Group, Report, Waits};

const MAX_DELAY_SECONDS: u64 = 60;

/// The trace with each submission delayed by under a minute. A number always gives the same copy.
pub fn jittered(jobs: &[TraceJob], number: u64) -> Vec<TraceJob> {
    let mut random = fastrand::Rng::with_seed(number);
    let delayed = |job: &TraceJob| TraceJob { submit: job.submit + random.u64(..MAX_DELAY_SECONDS), ..job.clone() };
    let mut copy: Vec<TraceJob> = jobs.iter().map(delayed).collect();
    copy.sort_by_key(|job| job.submit);
    copy
}

/// The least and the greatest of each wait among the copies, in seconds.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Spread {
    pub copies: u64,
    pub mean_wait: [u64; 2],
    pub p95_wait: [u64; 2],
    pub max_wait: [u64; 2],
    pub multi_node_mean_wait: Option<[u64; 2]>,
}

impl Report {
    /// Replaces each figure with its mean over this report and the others. The jobs that were not run stay this one's.
    pub fn averaged_with(self, others: &[Self]) -> Self {
        if others.is_empty() {
            return self;
        }
        let all = || [&self].into_iter().chain(others);
        let whole = |figure: fn(&Self) -> u64| whole_mean(all().map(figure)).unwrap_or(0);
        let range =
            |figure: fn(&Self) -> Option<u64>| Some([all().filter_map(figure).min()?, all().filter_map(figure).max()?]);
        let groups = |groups: fn(&Self) -> &Vec<Group>| {
            let alike =
                |name| all().flat_map(groups).filter(move |group: &&Group| group.name == name).map(|group| group.waits);
            let average =
                |group: &Group| Group { name: group.name.clone(), waits: mean_waits(alike(group.name.clone())) };
            groups(&self).iter().map(average).collect()
        };
        Self {
            waits: mean_waits(all().map(|each| each.waits)),
            multi_node_mean_wait: whole_mean(all().filter_map(|each| each.multi_node_mean_wait)),
            allocation: mean(all().filter_map(|each| each.allocation), 4),
            training_allocation: mean(all().filter_map(|each| each.training_allocation), 4),
            preemptions: whole(|each| each.preemptions),
            lost_gpu_hours: mean(all().map(|each| each.lost_gpu_hours), 2).unwrap_or(0.0),
            replicas_preempted: whole(|each| each.replicas_preempted),
            timed_out: whole(|each| each.timed_out),
            by_size: groups(|each| &each.by_size),
            by_bank: groups(|each| &each.by_bank),
            spread: Some(Spread {
                copies: all().count() as u64,
                mean_wait: range(|each| Some(each.waits.mean_wait)).unwrap_or_default(),
                p95_wait: range(|each| Some(each.waits.p95_wait)).unwrap_or_default(),
                max_wait: range(|each| Some(each.waits.max_wait)).unwrap_or_default(),
                multi_node_mean_wait: range(|each| each.multi_node_mean_wait),
            }),
            ..self
        }
    }
}

fn mean_waits(all: impl Iterator<Item = Waits>) -> Waits {
    let all: Vec<Waits> = all.collect();
    let of = |figure: fn(&Waits) -> u64| whole_mean(all.iter().map(figure)).unwrap_or(0);
    Waits {
        jobs: of(|each| each.jobs),
        mean_wait: of(|each| each.mean_wait),
        p95_wait: of(|each| each.p95_wait),
        max_wait: of(|each| each.max_wait),
    }
}

fn whole_mean(figures: impl Iterator<Item = u64>) -> Option<u64> {
    mean(figures.map(|figure| figure as f64), 0).map(|mean| mean as u64)
}

fn mean(figures: impl Iterator<Item = f64>, places: i32) -> Option<f64> {
    let (count, sum) = figures.fold((0.0, 0.0), |(count, sum), figure| (count + 1.0, sum + figure));
    (count > 0.0).then(|| crate::report::rounded(sum / count, places))
}
