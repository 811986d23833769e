//! The gateway's `/metrics`. A label is the name of an unfinished inference job, or a fixed word.

use std::sync::atomic::{AtomicU64, Ordering};

use hyper::StatusCode;
use neap_service::metrics::Page;
use prometheus::{CounterVec, Opts};

use crate::Gateway;

#[derive(Default)]
pub struct Count(AtomicU64);

impl Count {
    pub fn inc(&self) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }

    fn get(&self) -> f64 {
        self.0.load(Ordering::Relaxed) as f64
    }
}

/// Counts of replies, by the first digit of their status.
#[derive(Default)]
pub struct ReplyCounts([Count; 5]);

impl ReplyCounts {
    pub fn count(&self, status: StatusCode) {
        self.0[usize::from(status.as_u16() / 100).clamp(1, 5) - 1].inc();
    }
}

impl Gateway {
    pub(crate) fn metrics(&self) -> Page {
        let (page, models) = (Page::new("gateway"), self.table.all());
        page.gauge("neap_gateway_has_routes", "Whether it has had every route.", self.table.is_complete().into());
        let help = "Replies begun, by status. Without a model, they are the gateway's own refusals.";
        let replies = CounterVec::new(Opts::new("neap_gateway_replies_total", help), &["model", "status"]);
        let replies = replies.expect("neap's own names are valid");
        for (model, counts) in models.iter().map(|model| (&*model.name, &model.replies)).chain([("", &self.refusals)]) {
            for (digit, count) in (1..).zip(&counts.0) {
                replies.with_label_values(&[model, &format!("{digit}xx")]).inc_by(count.get());
            }
        }
        page.add(replies);
        let counters = [
            ("neap_gateway_hand_overs_total", "Requests that left a replica because it had to stop."),
            ("neap_gateway_retries_total", "Requests that a replica failed, and that could go to another."),
            ("neap_gateway_cut_replies_total", "Streams that ended with an error."),
        ];
        for (at, (name, help)) in counters.into_iter().enumerate() {
            let counter = CounterVec::new(Opts::new(name, help), &["model"]).expect("neap's own names are valid");
            for model in &models {
                let count = [&model.hand_overs, &model.retries, &model.cut_replies][at];
                counter.with_label_values(&[&model.name]).inc_by(count.get());
            }
            page.add(counter);
        }
        let values: Vec<_> = models.iter().map(|model| (&*model.name, model.gauges())).collect();
        let gauges = [
            ("neap_gateway_ready_replicas", "Replicas that get requests."),
            ("neap_gateway_requests_in_flight", "Requests that a replica has."),
            ("neap_gateway_requests_waiting", "Requests that wait for a ready replica."),
        ];
        for (at, (name, help)) in gauges.into_iter().enumerate() {
            page.gauges(name, help, ["model"], values.iter().map(|(model, values)| ([model], values[at].into())));
        }
        page
    }
}
