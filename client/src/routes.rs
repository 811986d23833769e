//! Building paths, and typed calls for the routes that many callers use.

use std::fmt::Display;

use neap_protocol::api::{Explanation, JobDetail, JobView, NodeView, Requeue, SignalRequest, Status, Update};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use crate::{Client, Method, Result};

/// Escapes text for use as one segment of a path.
pub fn segment(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}

/// Builds a query string from the parameters that have a value.
pub fn query<'a>(parameters: impl IntoIterator<Item = (&'a str, Option<String>)>) -> String {
    let pairs = parameters.into_iter().filter_map(|(key, value)| Some(format!("{key}={}", segment(&value?))));
    pairs.collect::<Vec<_>>().join("&")
}

/// Returns the path of a job. `reference` is an id, an element like `7_3`, or a model's name.
pub fn job_path(reference: impl Display) -> String {
    format!("/v1/jobs/{}", segment(&reference.to_string()))
}

impl Client {
    pub async fn status(&self) -> Result<Status> {
        self.get("/v1/status").await
    }

    pub async fn nodes(&self) -> Result<Vec<NodeView>> {
        self.get("/v1/nodes").await
    }

    pub async fn job(&self, reference: impl Display) -> Result<JobDetail> {
        self.get(&job_path(reference)).await
    }

    pub async fn why(&self, reference: impl Display) -> Result<Explanation> {
        self.get(&format!("{}/why", job_path(reference))).await
    }

    pub async fn cancel(&self, reference: impl Display) -> Result<JobView> {
        self.send(Method::POST, &format!("{}/cancel", job_path(reference)), &()).await
    }

    /// With `let_run`, a job that has started goes on, and is paused only if it would be queued again.
    pub async fn pause(&self, reference: impl Display, let_run: bool) -> Result<JobView> {
        let verb = if let_run { "pause-later" } else { "pause" };
        self.send(Method::POST, &format!("{}/{verb}", job_path(reference)), &()).await
    }

    pub async fn resume(&self, reference: impl Display) -> Result<JobView> {
        self.send(Method::POST, &format!("{}/resume", job_path(reference)), &()).await
    }

    pub async fn requeue(&self, reference: impl Display, paused: bool) -> Result<JobView> {
        self.send(Method::POST, &format!("{}/requeue", job_path(reference)), &Requeue { paused }).await
    }

    pub async fn update(&self, reference: impl Display, update: &Update) -> Result<JobView> {
        self.send(Method::POST, &format!("{}/update", job_path(reference)), update).await
    }

    pub async fn signal(&self, reference: impl Display, request: &SignalRequest) -> Result<JobView> {
        self.send(Method::POST, &format!("{}/signal", job_path(reference)), request).await
    }

    /// Returns the job as soon as it differs from `seen`, or unchanged after some seconds. It waits out any outage.
    pub async fn next_change(&self, seen: &JobDetail) -> Result<JobDetail> {
        self.get_through_outages(&format!("/v1/jobs/{}?after={}", seen.job.id, seen.job.revision)).await
    }
}
