//! The gateway's `/metrics`. A label is the name of an unfinished inference job, or a fixed word.

use std::sync::atomic::{AtomicU64, Ordering};

use hyper::StatusCode;
use neap_service::metrics::Page;
use prometheus::{CounterVec, Opts};

use crate::Gateway;

/// Counts of replies, by the first digit of their status.
#[derive(Default)]
pub struct ReplyCounts([AtomicU64; 5]);

impl ReplyCounts {
    pub fn count(&self, status: StatusCode) {
        self.0[usize::from(status.as_u16() / 100).clamp(1, 5) - 1].fetch_add(1, Ordering::Relaxed);
    }
}

impl Gateway {
    pub(crate) fn metrics(&self) -> Page {
        let (page, models) = (Page::new("gateway"), self.table.all());
        page.gauge("neap_gateway_has_routes", "Whether it has had every route.", models.is_some().into());
        let models = models.unwrap_or_default();
        let help = "Replies begun, by status. Without a model, they are the gateway's own refusals.";
        let replies = CounterVec::new(Opts::new("neap_gateway_replies_total", help), &["model", "status"]);
        let replies = replies.expect("neap's own names are valid");
        for (model, counts) in models.iter().map(|model| (&*model.name, &model.replies)).chain([("", &self.refusals)]) {
            for (digit, count) in (1..).zip(&counts.0) {
                replies.with_label_values(&[model, &format!("{digit}xx")]).inc_by(count.load(Ordering::Relaxed) as f64);
            }
        }
        page.add(replies);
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
