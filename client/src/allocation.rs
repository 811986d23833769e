//! An allocation that lasts as long as its client: a job that runs nothing, and is kept for steps.

use std::convert::Infallible;
use std::time::Duration;

use neap_protocol::api::{JobDetail, JobView, TaskState};
use neap_protocol::session::{Action, MAIN};
use neap_spec::program::RunOn;
use neap_spec::request::JobRequest;
use neap_spec::states::JobState;
use neap_spec::text::OsText;
use neap_spec::units::format_duration;

use crate::{Client, Method, Result, job_path};

/// The job ends once its client has been silent for this long, unless a step is running. It outlasts an upgrade.
const HANG_UP_AFTER: Duration = Duration::from_secs(300);
const HEARTBEAT: Duration = Duration::from_secs(30);
const RELEASE_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Allocation<'a> {
    client: &'a Client,
    /// The job, as it was last seen.
    pub detail: JobDetail,
}

impl<'a> Allocation<'a> {
    /// Submits the request, which must have no command. The caller must end with `release` or `cancel`.
    pub async fn submit(client: &'a Client, request: JobRequest) -> Result<Self> {
        let hang_up_after = Some(format_duration(HANG_UP_AFTER));
        Self::submit_detached(client, JobRequest { stdin: true, hang_up_after, ..request }).await
    }

    /// Submits an allocation that outlasts its client, until it is cancelled or reaches its time limit.
    pub async fn submit_detached(client: &'a Client, request: JobRequest) -> Result<Self> {
        let request = JobRequest { run_on: Some(RunOn::None), ..request };
        let job: JobView = client.send(Method::POST, "/v1/jobs", &request).await?;
        Ok(Self { client, detail: client.get_through_outages(&job_path(job.id)).await? })
    }

    /// Waits until the job runs or has finished, and returns whether it runs. `on_wait` sees each state before that.
    pub async fn wait(&mut self, mut on_wait: impl FnMut(&JobView)) -> Result<bool> {
        while self.detail.job.state != JobState::Running && !self.detail.job.state.is_finished() {
            on_wait(&self.detail.job);
            self.detail = self.client.next_change(&self.detail).await?;
        }
        Ok(self.detail.job.state == JobState::Running)
    }

    /// Keeps the allocation alive. It returns only if that is taken away, with the job as it then is.
    pub async fn keep(&self) -> Result<JobView> {
        let watch = async {
            let mut seen = self.detail.clone();
            while seen.job.state == JobState::Running && seen.job.attempt == self.detail.job.attempt {
                seen = self.client.next_change(&seen).await?;
            }
            Ok(seen.job)
        };
        tokio::select! {
            revoked = watch => revoked,
            never = self.send_heartbeats() => match never {},
        }
    }

    async fn send_heartbeats(&self) -> Infallible {
        loop {
            tokio::time::sleep(HEARTBEAT).await;
            // If the job is over, `keep` learns of it.
            let _ = self.write(OsText::default(), false).await;
        }
    }

    /// Ends the job with this exit code. One that has been stopped, and would be queued again, is cancelled.
    pub async fn release(self, exit_code: u8) -> Result<()> {
        let written = self.write(exit_code.to_string().as_str().into(), true);
        let is_released = matches!(tokio::time::timeout(RELEASE_TIMEOUT, written).await, Ok(Some(())));
        let is_same_run = |job: &JobView| job.state == JobState::Running && job.attempt == self.detail.job.attempt;
        let mut seen = self.client.job(self.detail.job.id).await?;
        // A job that is stopping at its time limit must not be recorded as cancelled.
        while is_released && is_same_run(&seen.job) || seen.job.state == JobState::Stopping {
            seen = self.client.next_change(&seen).await?;
        }
        if seen.job.state.is_finished() { Ok(()) } else { self.cancel().await }
    }

    pub async fn cancel(self) -> Result<()> {
        self.client.cancel(self.detail.job.id).await.map(drop)
    }

    /// Writes to the input of rank 0, whose idle process exits with the code that it reads.
    async fn write(&self, bytes: OsText, is_last: bool) -> Option<()> {
        let task = self.detail.tasks.iter().find(|task| task.index == 0 && task.state == TaskState::Running)?;
        let body = serde_json::to_vec(&Action::Write { offset: 0, bytes, is_last }).ok()?;
        let path = format!("/v1/tasks/{}/sessions/{MAIN}", task.id);
        self.client.request_through_outages(Method::POST, &path, body).await.ok().map(drop)
    }
}
