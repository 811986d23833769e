//! The leader's counters and histograms. They start from zero in each process.

use neap_scheduler::{Changes, Event, State, Victim};
use neap_service::metrics::{Page, counters};
use neap_spec::states::JobState;
use prometheus::{Counter, CounterVec, Histogram, HistogramOpts};

const SECONDS: [f64; 10] = [0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0];

#[derive(Clone)]
pub struct Metrics {
    pub(super) rounds: Histogram,
    pub(super) appends: Histogram,
    finished: CounterVec,
    preempted: CounterVec,
    pub failed_deliveries: Counter,
}

impl Default for Metrics {
    fn default() -> Self {
        let timer = |name: &str, help: &str| {
            Histogram::with_opts(HistogramOpts::new(name, help).buckets(SECONDS.into())).expect("its buckets rise")
        };
        let ends = [JobState::Succeeded, JobState::Failed, JobState::Cancelled].map(JobState::word);
        Self {
            rounds: timer("neap_round_seconds", "The time that each round of the scheduler took."),
            appends: timer("neap_journal_append_seconds", "The time that NATS took to store each entry."),
            finished: counters("neap_jobs_finished_total", "Jobs that have finished.", "state", &ends),
            preempted: counters(
                "neap_preemptions_total",
                "Training jobs and surplus replicas that gave way.",
                "victim",
                &["training", "surplus"],
            ),
            failed_deliveries: Counter::new(
                "neap_notification_failures_total",
                "Attempts to deliver a notification that failed.",
            )
            .expect("its name is valid"),
        }
    }
}

impl Metrics {
    pub(super) fn count(&self, changes: &Changes, state: &State) {
        for ending in changes.jobs.iter().filter_map(|&job| state.ending(job)) {
            self.finished.with_label_values(&[ending.word()]).inc();
        }
        for event in &changes.events {
            if matches!(event, Event::Evicted { .. }) {
                self.preempted.with_label_values(&["training"]).inc();
            }
            let Event::Placed { victims, .. } = event else { continue };
            for victim in victims {
                let kind = if matches!(victim, Victim::Training(_)) { "training" } else { "surplus" };
                self.preempted.with_label_values(&[kind]).inc();
            }
        }
    }

    pub fn add_to(&self, page: &Page) {
        [&self.rounds, &self.appends].into_iter().for_each(|timer| page.add(timer.clone()));
        [&self.finished, &self.preempted].into_iter().for_each(|counters| page.add(counters.clone()));
        page.add(self.failed_deliveries.clone());
    }
}
