//! Hands notices to the host's `sendmail`.

use std::io;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use mail_builder::MessageBuilder;
use mail_builder::headers::raw::Raw;
use neap_spec::text::printable;
use neap_spec::units::format_duration;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::process::Command;

use super::{Batch, TIMEOUT, Undelivered, describe, id_of};

pub const HOST_SENDMAIL: &str = "/usr/sbin/sendmail";
/// A shell's exit code for a missing program.
const NOT_FOUND: i32 = 127;
/// The exit codes of sysexits.h for a message, a user or a host that is wrong.
const WILL_NEVER_GO: [i32; 3] = [65, 67, 68];
/// In characters.
const MAX_SUBJECT_LENGTH: usize = 150;

pub enum Sendmail {
    Program(PathBuf),
    /// The socket of `neap-mail@.service`, which runs [`HOST_SENDMAIL`] outside the coordinator's sandbox.
    Service(PathBuf),
}

pub struct Mailer {
    pub sendmail: Sendmail,
    pub from: String,
}

/// An exit code, and what the program wrote.
type Outcome = (Option<i32>, String);

impl Mailer {
    pub(super) async fn send(&self, address: &str, domain: Option<&str>, batch: &Batch) -> Result<(), Undelivered> {
        let to = domain
            .filter(|_| !address.contains('@'))
            .map_or(address.to_owned(), |domain| format!("{address}@{domain}"));
        let program = match &self.sendmail {
            Sendmail::Program(program) => program.display().to_string(),
            Sendmail::Service(_) => HOST_SENDMAIL.to_owned(),
        };
        let attempt = async {
            let text = self.compose(&to, batch)?;
            match &self.sendmail {
                Sendmail::Program(program) => self.run(program, &to, &text).await,
                Sendmail::Service(socket) => self.call(socket, &to, &text).await,
            }
        };
        match tokio::time::timeout(TIMEOUT, attempt).await {
            Ok(Ok((Some(0), _))) => Ok(()),
            Ok(Ok((Some(NOT_FOUND), _))) => Err(Undelivered::ForGood(format!(
                "the coordinator's host has no {program}; ask an administrator to install one, or use a webhook"
            ))),
            Ok(Ok((code, said))) => {
                let problem = format!("{program} failed for {to}: {:.200}", printable(said.trim()));
                let is_final = code.is_some_and(|code| WILL_NEVER_GO.contains(&code));
                Err(if is_final { Undelivered::ForGood(problem) } else { Undelivered::ForNow(problem) })
            }
            Ok(Err(error)) => Err(Undelivered::ForNow(format!("cannot run {program}: {error}"))),
            Err(_) => Err(Undelivered::ForNow(format!("{program} did not finish in {}", format_duration(TIMEOUT)))),
        }
    }

    async fn run(&self, program: &Path, to: &str, text: &str) -> io::Result<Outcome> {
        let mut command = Command::new(program);
        command.args(["-i", "-f", &self.from, "--", to]).kill_on_drop(true);
        let mut child = match command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok((Some(NOT_FOUND), String::new())),
            spawned => spawned?,
        };
        if let Some(mut input) = child.stdin.take() {
            // A program that has stopped reading says why when it exits.
            let _ = input.write_all(text.as_bytes()).await;
        }
        let output = child.wait_with_output().await?;
        Ok((output.status.code(), String::from_utf8_lossy(&output.stderr).into_owned()))
    }

    async fn call(&self, socket: &Path, to: &str, text: &str) -> io::Result<Outcome> {
        let (mut stream, mut reply) = (UnixStream::connect(socket).await?, Vec::new());
        stream.write_all(format!("{}\n{to}\n{text}", self.from).as_bytes()).await?;
        stream.shutdown().await?;
        // If sendmail leaves the message unread, a reset follows the reply.
        let _ = stream.read_to_end(&mut reply).await;
        let reply = String::from_utf8_lossy(&reply);
        let (said, code) = reply.trim_end().rsplit_once('\n').unwrap_or((&reply, ""));
        Ok((code.parse().ok(), said.to_owned()))
    }

    fn compose(&self, to: &str, batch: &Batch) -> io::Result<String> {
        let (first, host) = (&batch[0].1, self.from.rsplit('@').next().unwrap_or_default());
        let more = if batch.len() > 1 { format!(", and {} more", batch.len() - 1) } else { String::new() };
        let lines = batch.iter().map(|(_, notice)| format!("{}  {}\n", notice.at.rfc3339(), describe(notice)));
        let hint = first.message.job.as_ref().map(|(job, _)| format!("\n`neap show {job}` says more.\n"));
        let message = MessageBuilder::new()
            .from(("neap", &*self.from))
            .to(to)
            .subject(format!("[neap] {:.MAX_SUBJECT_LENGTH$}{more}", printable(&first.message.summary)))
            .date(first.at.0 / 1000)
            .message_id(format!("{}@{host}", id_of(&batch[0])))
            .header("Auto-Submitted", Raw::new("auto-generated"))
            .text_body(lines.chain(hint).collect::<String>());
        // sendmail takes the host's line endings.
        Ok(message.write_to_string()?.replace("\r\n", "\n"))
    }
}
