//! A replay's statistics, as `--json` prints them.

use std::collections::BTreeMap;

use neap_import::trace::LeftOut;
use neap_spec::states::Tier;
use neap_spec::text::counted;
use serde::Serialize;

use crate::{Replay, ReplayedJob, Spread};

#[derive(Debug, PartialEq, Serialize)]
pub struct Report {
    pub policy: String,
    /// Always true: no hardware ran these jobs.
    pub simulated: bool,
    /// The waits of all the jobs that ran.
    #[serde(flatten)]
    pub waits: Waits,
    pub multi_node_mean_wait: Option<u64>,
    /// The fraction of all GPU time that any work held, between the first and the last submission.
    pub allocation: Option<f64>,
    pub training_allocation: Option<f64>,
    pub preemptions: u64,
    pub lost_gpu_hours: f64,
    pub replicas_preempted: u64,
    /// Jobs that were stopped at their time limit.
    pub timed_out: u64,
    pub by_size: Vec<Group>,
    pub by_bank: Vec<Group>,
    pub not_run: Vec<JobNotRun>,
    /// Set if the figures are means over copies of the trace.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub spread: Option<Spread>,
}

/// Waits in seconds, from a job's submission to the start of its last attempt.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Waits {
    pub jobs: u64,
    pub mean_wait: u64,
    pub p95_wait: u64,
    pub max_wait: u64,
}

#[derive(Debug, PartialEq, Serialize)]
pub struct Group {
    pub name: String,
    #[serde(flatten)]
    pub waits: Waits,
}

#[derive(Debug, PartialEq, Serialize)]
pub struct JobNotRun {
    pub id: String,
    pub reason: String,
}

impl Waits {
    fn of<'a>(jobs: impl IntoIterator<Item = &'a ReplayedJob<'a>>) -> Self {
        let mut waits: Vec<u64> =
            jobs.into_iter().filter_map(|job| Some(job.run.as_ref().ok()?.start - job.submit)).collect();
        waits.sort_unstable();
        let Some(&max_wait) = waits.last() else { return Self::default() };
        Self {
            jobs: waits.len() as u64,
            mean_wait: (waits.iter().map(|&wait| wait as f64).sum::<f64>() / waits.len() as f64).round() as u64,
            p95_wait: waits[(waits.len() * 95).div_ceil(100) - 1],
            max_wait,
        }
    }
}

impl Replay<'_> {
    pub fn report(&self, policy: &str, left_out: &[LeftOut]) -> Report {
        let multi_node = Waits::of(self.jobs.iter().filter(|job| job.nodes > 1));
        let allocation = |tiers: &[usize]| {
            let mean =
                self.mean(0.0, self.last_submission() as f64, |at| tiers.iter().map(|&tier| at.gpus[tier]).sum());
            Some(rounded(mean / self.gpus as f64, 4)).filter(|part| part.is_finite())
        };
        let was_cut_short =
            |job: &&ReplayedJob| job.run.as_ref().is_ok_and(|run| run.end - run.start < job.job.duration);
        let refused = self.jobs.iter().filter_map(|job| Some((&job.job.id, job.run.as_ref().err()?)));
        let not_run = left_out.iter().map(|job| (&job.id, &job.reason)).chain(refused);
        Report {
            policy: policy.to_owned(),
            simulated: true,
            waits: Waits::of(&self.jobs),
            multi_node_mean_wait: (multi_node.jobs > 0).then_some(multi_node.mean_wait),
            allocation: allocation(&Tier::ALL.map(|tier| tier as usize)),
            training_allocation: allocation(&[Tier::Guaranteed as usize, Tier::Preemptible as usize]),
            preemptions: self.usage.preemptions,
            lost_gpu_hours: rounded(self.usage.lost_gpu_hours, 2),
            replicas_preempted: self.usage.replicas_preempted,
            timed_out: self.jobs.iter().filter(was_cut_short).count() as u64,
            by_size: self.grouped(|job| if job.gpus == 0 { 0 } else { job.gpus.next_power_of_two() }, size_label),
            by_bank: self.grouped(|job| job.bank.clone(), |bank| bank),
            not_run: not_run.map(|(id, reason)| JobNotRun { id: id.clone(), reason: reason.clone() }).collect(),
            spread: None,
        }
    }

    fn grouped<K: Ord>(&self, key: impl Fn(&ReplayedJob) -> K, name: impl Fn(K) -> String) -> Vec<Group> {
        let mut groups: BTreeMap<K, Vec<&ReplayedJob>> = BTreeMap::new();
        self.jobs.iter().for_each(|job| groups.entry(key(job)).or_default().push(job));
        groups.into_iter().map(|(key, jobs)| Group { name: name(key), waits: Waits::of(jobs) }).collect()
    }
}

fn size_label(max: u64) -> String {
    if max <= 2 { counted(max, "GPU") } else { format!("{}-{max} GPUs", max / 2 + 1) }
}

pub fn rounded(number: f64, places: i32) -> f64 {
    (number * 10f64.powi(places)).round() / 10f64.powi(places)
}
