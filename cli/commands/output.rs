//! Copies one task's output to the terminal.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::convert::Infallible;
use std::io::{self, IsTerminal};
use std::time::Duration;

use anyhow::{Context as _, Result};
use neap_client::Method;
use neap_protocol::api::{ErrorCode, JobView, TaskView, output_header};
use neap_protocol::output::{MAX_PAYLOAD_LENGTH, Stream, frames};
use neap_spec::ids::{JobId, TaskId};
use neap_spec::job::JobKind;
use neap_spec::text::{OsText, printable_json};
use neap_spec::units::format_size;
use serde_json::json;

use super::tail::{self, Place};
use super::{Context, show};
use crate::print;

/// How often a blocked follower renews its registration with the node. It is well under the node's timeout.
const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(10);

pub struct Printer<'a> {
    pub context: &'a Context,
    pub job: JobId,
    /// The word for the job's tasks: `rank` or `replica`.
    pub role: &'static str,
    /// Several tasks may be printed together, so each must print whole lines.
    pub has_several: bool,
    pub always_labels: bool,
    pub separates_streams: bool,
    pub only: Option<Stream>,
    /// Of these tasks, print only this many last lines. A task that starts later is printed whole.
    pub tail: Option<(BTreeSet<TaskId>, usize)>,
    /// This follower's name. Tasks wait for a named reader instead of dropping output.
    pub reader: String,
    pub has_missed_some: Cell<bool>,
}

impl<'a> Printer<'a> {
    pub fn new(context: &'a Context, job: &JobView, always_labels: bool) -> Self {
        let role = if job.kind == JobKind::Inference { "replica" } else { "rank" };
        Self {
            context,
            job: job.id,
            role,
            has_several: job.request.nodes != Some(1),
            always_labels,
            separates_streams: false,
            only: None,
            tail: None,
            reader: uuid::Uuid::new_v4().simple().to_string(),
            has_missed_some: Cell::new(false),
        }
    }

    pub fn announce(&self, task: &TaskView) {
        let (number, node) = (show::task_number(task), show::node_name(task));
        print::note(format!("{} {number}, attempt {}, on {node}:", self.role, task.attempt));
    }

    /// Prints a task's output: to its end if `follows`, and otherwise what has been written so far.
    pub async fn copy(&self, task: &TaskView, follows: bool) -> Result<()> {
        let by_lines = self.has_several || self.always_labels || self.context.json;
        let mut unfinished = [(Stream::Stdout, Vec::new()), (Stream::Stderr, Vec::new())];
        let Place { mut offset, mut skip } = self.start(task, follows).await?;
        loop {
            let path = self.path(task, offset, follows);
            let reply = match follows {
                true => self.context.client.request_through_outages(Method::GET, &path, Vec::new()).await,
                false => self.context.client.request(Method::GET, &path, Vec::new()).await,
            };
            let reply = match reply {
                // Keep following, since the job may continue in another attempt.
                Err(error) if follows && error.code() == Some(ErrorCode::OutputGone) => {
                    print::note(error);
                    self.has_missed_some.set(true);
                    break;
                }
                reply => reply?,
            };
            let header = |name| reply.headers().get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
            let number = |name| header(name).parse::<u64>().context("the coordinator's answer has no offset");
            let dropped = number(output_header::DROPPED)?;
            if dropped > 0 {
                let (role, index, size) = (self.role, show::task_number(task), format_size(dropped));
                print::note(format!("about {size} of {role} {index}'s output was not kept here"));
                self.has_missed_some.set(true);
            }
            let mut pieces = Vec::new();
            for (stream, payload) in
                frames(reply.body()).filter(|(stream, _)| self.only.is_none_or(|only| only == *stream))
            {
                let held = &mut unfinished[usize::from(stream == Stream::Stderr)].1;
                held.extend(payload.get(std::mem::take(&mut skip)..).unwrap_or_default());
                let whole = if by_lines { whole_lines(held) } else { held.len() };
                pieces.push(self.render(task, stream, held.drain(..whole).as_slice()));
            }
            offset = number(output_header::NEXT_OFFSET)?;
            tokio::select! {
                written = write(pieces) => written?,
                never = self.stay_attached(task, offset), if follows => match never {},
            }
            if header(output_header::COMPLETE) == "true" || !follows && reply.body().is_empty() && dropped == 0 {
                break;
            }
        }
        for (stream, mut rest) in unfinished.into_iter().filter(|(_, rest)| !rest.is_empty()) {
            rest.extend((!self.context.json).then_some(b'\n'));
            write(vec![self.render(task, stream, &rest)]).await?;
        }
        Ok(())
    }

    async fn start(&self, task: &TaskView, follows: bool) -> Result<Place> {
        let Some((_, lines)) = self.tail.as_ref().filter(|(tasks, _)| tasks.contains(&task.id)) else {
            return Ok(Place::default());
        };
        let route = format!("/v1/tasks/{}/output?job={}", task.id, self.job);
        match tail::find(&self.context.client, &route, *lines, self.only).await {
            // Reading from the start reports this, and goes on to the next attempt.
            Err(error) if follows && super::error_code(&error) == Some(ErrorCode::OutputGone) => Ok(Place::default()),
            place => place,
        }
    }

    fn path(&self, task: &TaskView, offset: u64, follows: bool) -> String {
        let following = if follows { format!("&wait=true&reader={}", self.reader) } else { String::new() };
        format!("/v1/tasks/{}/output?job={}&offset={offset}{following}", task.id, self.job)
    }

    /// Keeps this reader registered while printing is blocked, for instance by a pager.
    async fn stay_attached(&self, task: &TaskView, offset: u64) -> Infallible {
        loop {
            tokio::time::sleep(KEEP_ALIVE_INTERVAL).await;
            let _ = self.context.client.request(Method::GET, &self.path(task, offset, true), Vec::new()).await;
        }
    }

    /// Returns the stream of this process to write to, and the bytes to write.
    fn render(&self, task: &TaskView, stream: Stream, bytes: &[u8]) -> (Stream, Vec<u8>) {
        let lines = bytes.split_inclusive(|&byte| byte == b'\n');
        let text = if self.context.json {
            let record = |line: &[u8]| {
                let text = OsText(line.to_vec());
                json!({ "task": task.id, "index": task.index, "attempt": task.attempt, "stream": stream, "text": text })
            };
            lines.flat_map(|line| (printable_json(&record(line).to_string()) + "\n").into_bytes()).collect()
        } else if self.always_labels || self.has_several && io::stdout().is_terminal() {
            let label = format!("[{} {}] ", self.role, show::task_number(task));
            lines.flat_map(|line| [label.as_bytes(), line]).flatten().copied().collect()
        } else {
            bytes.to_vec()
        };
        (if self.separates_streams && !self.context.json { stream } else { Stream::Stdout }, text)
    }
}

/// Writes on another thread, so that Ctrl-C is still handled when the output is blocked.
pub async fn write(pieces: Vec<(Stream, Vec<u8>)>) -> Result<()> {
    let write_piece = |(stream, bytes): (Stream, Vec<u8>)| match stream {
        Stream::Stdout => print::bytes_to(io::stdout(), &bytes),
        Stream::Stderr => print::bytes_to(io::stderr(), &bytes),
    };
    tokio::task::spawn_blocking(move || pieces.into_iter().try_for_each(write_piece)).await?
}

/// Returns how many bytes can be printed now. `\r` ends a line too, for progress bars, and an endless line is flushed.
fn whole_lines(bytes: &[u8]) -> usize {
    let end = bytes.iter().rposition(|byte| matches!(byte, b'\n' | b'\r')).map_or(0, |last| last + 1);
    if bytes.len() - end > 16 * MAX_PAYLOAD_LENGTH { bytes.len() } else { end }
}
