//! Hands notices to the host's `sendmail`.

use std::io;
use std::path::PathBuf;
use std::process::Stdio;

use mail_builder::MessageBuilder;
use mail_builder::headers::raw::Raw;
use neap_spec::text::printable;
use neap_spec::units::format_duration;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use super::{Batch, TIMEOUT, Undelivered, describe, id_of};

/// The exit codes of sysexits.h for a message, a user or a host that is wrong.
const WILL_NEVER_GO: [i32; 3] = [65, 67, 68];
/// In characters.
const MAX_SUBJECT_LENGTH: usize = 150;

pub struct Mailer {
    pub sendmail: PathBuf,
    pub from: String,
}

impl Mailer {
    pub(super) async fn send(&self, address: &str, domain: Option<&str>, batch: &Batch) -> Result<(), Undelivered> {
        let to = domain
            .filter(|_| !address.contains('@'))
            .map_or(address.to_owned(), |domain| format!("{address}@{domain}"));
        let (program, late) = (self.sendmail.display(), format_duration(TIMEOUT));
        match tokio::time::timeout(TIMEOUT, self.run(&to, batch)).await {
            Ok(Ok(output)) if output.status.success() => Ok(()),
            Ok(Ok(output)) => {
                let said = printable(String::from_utf8_lossy(&output.stderr).trim());
                let problem = format!("{program} failed for {to} ({}): {said:.200}", output.status);
                let is_final = output.status.code().is_some_and(|code| WILL_NEVER_GO.contains(&code));
                Err(if is_final { Undelivered::ForGood(problem) } else { Undelivered::ForNow(problem) })
            }
            Ok(Err(error)) if error.kind() == io::ErrorKind::NotFound => Err(Undelivered::ForGood(format!(
                "the coordinator's host has no {program}; ask an administrator to install one, or use a webhook"
            ))),
            Ok(Err(error)) => Err(Undelivered::ForNow(format!("cannot run {program}: {error}"))),
            Err(_) => Err(Undelivered::ForNow(format!("{program} did not finish in {late}"))),
        }
    }

    async fn run(&self, to: &str, batch: &Batch) -> io::Result<std::process::Output> {
        let mut command = Command::new(&self.sendmail);
        command
            .args(["-i", "-f", &self.from, "--", to])
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::piped());
        let (text, mut child) = (self.compose(to, batch)?, command.kill_on_drop(true).spawn()?);
        if let Some(mut input) = child.stdin.take() {
            // A program that has stopped reading says why when it exits.
            let _ = input.write_all(text.as_bytes()).await;
        }
        child.wait_with_output().await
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
