//! Relays a session's input, output and window size between this process and a task.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context as _, Result};
use neap_client::console::InputReader;
use neap_client::console::terminal::{self, RawMode};
use neap_client::{Method, RelayInput, RelayOutput};
use neap_protocol::output::Stream;
use neap_protocol::session::{Action, Progress};
use neap_spec::exit::Exit;
use neap_spec::ids::TaskId;
use neap_spec::program::DEFAULT_HANG_UP_AFTER;
use neap_spec::text::OsText;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{sleep, timeout};

use super::{Context, output};

const CTRL_D: u8 = 4;
/// The pause before resending input that did not fit in the command's buffer.
const RESEND_DELAY: Duration = Duration::from_millis(20);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
/// Added to the timeout, since the task holds a read for some seconds when there is no output.
const READ_MARGIN: Duration = Duration::from_secs(10);

pub struct Session<'a> {
    pub context: &'a Context,
    pub task: TaskId,
    pub name: String,
    pub has_terminal: bool,
    /// How long the task waits for a silent client before it hangs up.
    pub hang_up_timeout: Duration,
}

impl<'a> Session<'a> {
    /// A session that is not open yet, and has no terminal.
    pub fn new(context: &'a Context, task: TaskId) -> Self {
        let name = uuid::Uuid::new_v4().simple().to_string();
        Self { context, task, name, has_terminal: false, hang_up_timeout: DEFAULT_HANG_UP_AFTER }
    }

    fn path(&self) -> String {
        format!("/v1/tasks/{}/sessions/{}", self.task, self.name)
    }

    /// Carries the open session on a connection of its own, whose end closes it.
    pub async fn stream(&self) -> Result<(RelayInput, RelayOutput)> {
        Ok(self.context.client.relay(&self.path()).await?)
    }

    /// Runs a command, and returns its standard output and how it ended.
    pub async fn output_of(&self, command: &[&str]) -> Result<(Vec<u8>, Exit)> {
        let command = command.iter().map(|&word| word.into()).collect();
        self.send(&Action::Open { command, window: None, term: None }).await?;
        let (mut offset, mut text) = (0, Vec::new());
        loop {
            let Progress { output, exit, .. } = self.send(&Action::Read { offset }).await?;
            offset += output.len() as u64;
            text.extend(
                output.into_iter().filter(|piece| piece.stream == Stream::Stdout).flat_map(|piece| piece.bytes.0),
            );
            if let Some(exit) = exit {
                self.close().await;
                return Ok((text, exit));
            }
        }
    }

    pub async fn send(&self, action: &Action) -> Result<Progress> {
        let path = self.path();
        let exchange = self.context.client.request_through_outages(Method::POST, &path, serde_json::to_vec(action)?);
        let reply = timeout(self.hang_up_timeout + READ_MARGIN, exchange).await;
        let reply = reply.ok().context("the cluster was out of reach for too long, so the session is over")??;
        Ok(neap_client::parse(&reply)?)
    }

    /// Relays input and output until the command ends.
    pub async fn relay(&self, stdin: &InputReader) -> Result<Exit> {
        let _raw_mode = self.has_terminal.then(RawMode::enter);
        // The session is over only when its output has been read to the end.
        tokio::select! {
            exit = self.copy_output() => exit,
            never = async { tokio::join!(self.copy_input(stdin), self.follow_window()).1 } => match never {},
        }
    }

    /// Closes the session. If this request is lost, the task closes it after a timeout.
    pub async fn close(&self) {
        let _ = timeout(CLOSE_TIMEOUT, self.send(&Action::Close)).await;
    }

    async fn copy_output(&self) -> Result<Exit> {
        let mut offset = 0;
        loop {
            let Progress { output, exit, .. } = self.send(&Action::Read { offset }).await?;
            offset += output.len() as u64;
            let mut writing =
                std::pin::pin!(output::write(output.into_iter().map(|piece| (piece.stream, piece.bytes.0)).collect()));
            // While a pager blocks the output, send empty writes so that the task does not hang up.
            while timeout(self.hang_up_timeout / 4, &mut writing).await.ok().transpose()?.is_none() {
                let _ = self.send(&Action::Write { offset: 0, bytes: OsText::default(), is_last: false }).await;
            }
            if let Some(exit) = exit {
                return Ok(exit);
            }
        }
    }

    async fn copy_input(&self, stdin: &InputReader) -> Result<()> {
        let (mut offset, mut ends_a_line) = (0, true);
        loop {
            let next = stdin.next().await;
            // After a partial line, the first Ctrl-D only flushes that line, so two are needed.
            let end = vec![CTRL_D; if self.has_terminal { 2 - usize::from(ends_a_line) } else { 0 }];
            let (is_last, mut bytes) = (next.is_none(), next.unwrap_or(end));
            ends_a_line = bytes.ends_with(b"\n");
            loop {
                let written =
                    self.send(&Action::Write { offset, bytes: OsText(bytes.clone()), is_last }).await?.written;
                bytes.drain(..bytes.len().min(written.saturating_sub(offset) as usize));
                offset = written;
                if bytes.is_empty() {
                    break;
                }
                sleep(RESEND_DELAY).await;
            }
            if is_last {
                return Ok(());
            }
        }
    }

    async fn follow_window(&self) -> Infallible {
        if let Some(mut changes) = signal(SignalKind::window_change()).ok().filter(|_| self.has_terminal) {
            // Send the size at once, since it may have changed while the job was queued.
            while self.send(&Action::Resize(terminal::window())).await.is_ok() && changes.recv().await.is_some() {}
        }
        std::future::pending().await
    }
}
