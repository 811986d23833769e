//! `ssh-config`, and the `ssh-proxy` that it names: SSH into a job, through the coordinator.
//!
//! The API decides who gets in. SSH wants keys too, so the user has one pair that serves as the client's and the host's.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context as _, Result, bail, ensure};
use neap_client::config::client_file;
use neap_protocol::session::{Action, SSH_READY, SshLogin};
use neap_spec::text::printable;
use tokio::io::AsyncWriteExt;

use super::Context;
use super::interactive::{job_to_enter, running_task};
use super::session::Session;
use crate::{files, print};

const DOMAIN: &str = ".neap";
const HOST_KEY_ALIAS: &str = "neap-job";

fn key_file() -> Result<PathBuf> {
    Ok(client_file()?.with_file_name("ssh_key"))
}

pub async fn print_config(context: &Context) -> Result<()> {
    let (user, key) = (context.client.status().await?.user, key_file()?);
    if !key.exists() {
        make_key(&key)?;
    }
    let known_hosts = key.with_file_name("ssh_known_hosts");
    files::write_private(&known_hosts, &format!("{HOST_KEY_ALIAS} {}", read_key(&key.with_extension("pub"))?))?;
    // An editor starts ssh without this shell's variables.
    let setting = |name| Some(format!("{name}={}", std::env::var(name).ok().filter(|value| !value.is_empty())?));
    let settings = Vec::from_iter(["NEAP_URL", "XDG_CONFIG_HOME", "XDG_STATE_HOME"].into_iter().filter_map(setting));
    let program = std::env::current_exe()?.to_string_lossy().into_owned();
    let words = (!settings.is_empty()).then(|| "env".to_owned()).into_iter().chain(settings).chain([program]);
    let proxy = print::joined(words.map(|word| print::shell_word(&word).replace('%', "%%")), " ");
    let quoted = |text: &str| format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""));
    let path = |path: &Path| quoted(&path.to_string_lossy().replace('%', "%%"));
    let lines = [
        format!("ProxyCommand {proxy} ssh-proxy %h %r"),
        format!("User {}", quoted(&user)),
        format!("IdentityFile {}", path(&key)),
        "IdentitiesOnly yes".to_owned(),
        format!("HostKeyAlias {HOST_KEY_ALIAS}"),
        format!("UserKnownHostsFile {}", path(&known_hosts)),
        "StrictHostKeyChecking yes".to_owned(),
        "UpdateHostKeys no".to_owned(),
    ];
    // The empty line keeps this apart from a file that does not end with a line break.
    print::line(format!("\nHost *{DOMAIN}\n  {}", lines.join("\n  ")))
}

fn make_key(key: &Path) -> Result<()> {
    key.parent().map(fs::create_dir_all).transpose()?;
    let mut keygen = Command::new("ssh-keygen");
    keygen.args(["-q", "-t", "ed25519", "-N", "", "-C", "neap", "-f"]).arg(key).stdin(Stdio::null());
    let made = keygen.output().context("cannot run ssh-keygen; install openssh-client")?;
    ensure!(made.status.success(), "cannot make a key: {}", String::from_utf8_lossy(&made.stderr).trim());
    Ok(())
}

fn read_key(file: &Path) -> Result<String> {
    let remedy = "delete ssh_key there if it exists, and run `neap ssh-config`";
    fs::read_to_string(file).with_context(|| format!("cannot read {}; {remedy}", file.display()))
}

/// `host` is `JOB.neap` or `rankN.JOB.neap`, where the job is an id or the name of one of the caller's own.
pub async fn proxy(context: &Context, host: &str, user: String) -> Result<()> {
    let host = host.strip_suffix(DOMAIN).unwrap_or(host);
    let ranked = || host.strip_prefix("rank")?.split_once('.').and_then(|(rank, job)| Some((rank.parse().ok()?, job)));
    let (rank, job) = ranked().map_or((None, host), |(rank, job)| (Some(rank), job));
    let detail = job_to_enter(context, job).await?;
    let (session, key) = (Session::new(context, running_task(context, detail, rank).await?.id), key_file()?);
    let login = SshLogin { user, private_key: read_key(&key)?, public_key: read_key(&key.with_extension("pub"))? };
    session.send(&Action::Ssh(login)).await?;
    let (mut input, mut output) = session.stream().await?;
    let receive = async {
        let mut start = Vec::new();
        let end_of_line = loop {
            match start.iter().position(|&byte| byte == b'\n') {
                Some(at) => break at,
                None => {
                    start.extend(output.next_piece().await?.context("the job ended before its SSH server started")?)
                }
            }
        };
        if start[..end_of_line] != *SSH_READY.as_bytes() {
            bail!("{}", printable(&String::from_utf8_lossy(&start[..end_of_line])));
        }
        let mut stdout = tokio::io::stdout();
        stdout.write_all(&start[end_of_line + 1..]).await?;
        stdout.flush().await?;
        Ok(output.copy_to(stdout).await?)
    };
    let send = async {
        // If this fails, the output says why.
        let _ = input.send_all(tokio::io::stdin()).await;
        input.keep_alive().await
    };
    tokio::select! {
        received = receive => received,
        never = send => match never {},
    }
}
