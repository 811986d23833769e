//! Passes the standard input of `neap run` to rank 0 of its job.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Result, ensure};
use neap_client::console::InputReader;
use neap_client::{Method, job_path};
use neap_protocol::api::{JobDetail, TaskState, TaskView};
use neap_protocol::session::{Action, MAIN, MAX_INPUT_LENGTH, Progress};
use neap_spec::ids::{JobId, TaskId};
use neap_spec::text::OsText;
use neap_spec::units::format_size;

use super::Context;

/// This much input is kept, for a job that is started again.
const MAX_KEPT: u64 = 16 << 20;
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// The input so far, as far as it is kept.
#[derive(Default)]
struct Input {
    reader: InputReader,
    /// The offset of `bytes`. Above 0, the start has been dropped.
    start: u64,
    bytes: Vec<u8>,
    is_whole: bool,
}

/// Gives each attempt the whole input. It returns only if it cannot, so that the job never runs on a part of it.
pub async fn pass_on(context: &Context, job: JobId) -> Result<Infallible> {
    let mut detail: JobDetail = context.client.get_through_outages(&job_path(job)).await?;
    let mut input = Input::default();
    while !detail.job.state.is_finished() {
        let Some(task) = reading_task(&detail) else {
            detail = context.client.next_change(&detail).await?;
            continue;
        };
        let most = format_size(MAX_KEPT);
        ensure!(
            input.start == 0,
            "job {job} was started again, and over {most} of input cannot be repeated; use a file"
        );
        let task_ended = async {
            while reading_task(&detail) == Some(task) {
                detail = context.client.next_change(&detail).await?;
            }
            anyhow::Ok(())
        };
        tokio::select! {
            ended = task_ended => ended?,
            never = input.write_to(context, task) => match never {},
        }
    }
    std::future::pending().await
}

fn reading_task(detail: &JobDetail) -> Option<TaskId> {
    let is_live = |task: &&TaskView| task.index == 0 && matches!(task.state, TaskState::Running | TaskState::Stopping);
    detail.tasks.iter().find(is_live).map(|task| task.id)
}

impl Input {
    async fn write_to(&mut self, context: &Context, task: TaskId) -> Infallible {
        let mut offset = 0;
        loop {
            if offset == self.start + self.bytes.len() as u64 && !self.is_whole {
                self.read_more().await;
            }
            let rest = &self.bytes[(offset - self.start) as usize..];
            let bytes = OsText(rest[..rest.len().min(MAX_INPUT_LENGTH)].to_vec());
            let (end, is_last) = (offset + bytes.0.len() as u64, self.is_whole && bytes.0.len() == rest.len());
            match write(context, task, &Action::Write { offset, bytes, is_last }).await {
                Ok(written) if is_last && written >= end => return std::future::pending().await,
                Ok(written) => offset = written.clamp(offset, end),
                // If the task has ended, the caller learns of it.
                Err(_) => tokio::time::sleep(RETRY_INTERVAL).await,
            }
        }
    }

    async fn read_more(&mut self) {
        let Some(more) = self.reader.next().await else {
            self.is_whole = true;
            return;
        };
        if self.start > 0 || (self.bytes.len() + more.len()) as u64 > MAX_KEPT {
            self.start += std::mem::take(&mut self.bytes).len() as u64;
        }
        self.bytes.extend(more);
    }
}

async fn write(context: &Context, task: TaskId, action: &Action) -> Result<u64> {
    let path = format!("/v1/tasks/{task}/sessions/{MAIN}");
    let reply = context.client.request(Method::POST, &path, serde_json::to_vec(action)?).await?;
    Ok(neap_client::parse::<Progress>(&reply)?.written)
}
