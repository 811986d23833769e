//! `neap login-node`: the service that gives each of a trusted host's users a short-lived token in their own name.

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use neap_client::config::parse_urls;
use neap_files::text_file;
use neap_protocol::api::SYSTEM_SOCKET;
use neap_protocol::credential::{Answer, Credential, LOGIN_NODE_SOCKET};
use neap_service::login_node::Key;
use neap_service::{lock, supervision, token};
use neap_spec::ids::NodeName;
use neap_spec::units::Time;
use nix::sys::socket::{getsockopt, sockopt};
use nix::unistd::User;
use serde::{Deserialize, Serialize};

use neap_client::console::StopSignals;

/// How long a token holds. It must exceed the difference between this host's clock and the servers'.
const LIFETIME: Duration = Duration::from_secs(300);
/// Each waits for one look-up of a user, which may go to a directory server.
const THREADS: usize = 8;
/// The ids that systemd lends to services, and `nobody`.
const SERVICE_UIDS: [std::ops::RangeInclusive<u32>; 2] = [61_184..=65_519, 65_534..=65_535];

/// `login-node.toml`.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    pub name: NodeName,
    pub urls: Vec<String>,
    pub pin: Option<String>,
    pub key_file: PathBuf,
    #[serde(default = "usual_socket")]
    pub socket: PathBuf,
    /// Accounts with lower ids belong to the system, and get no token.
    #[serde(default = "usual_min_uid")]
    pub min_uid: u32,
}

pub fn usual_socket() -> PathBuf {
    LOGIN_NODE_SOCKET.into()
}

pub fn usual_min_uid() -> u32 {
    1000
}

struct Service {
    config: Config,
    key: Key,
    listener: UnixListener,
}

pub async fn run(config: Config) -> Result<()> {
    ensure!(!config.urls.is_empty(), "`urls` is empty; list the coordinators, like https://HOST:7410");
    config.urls.iter().try_for_each(|url| parse_urls(url).map(drop)).context("`urls` is not valid")?;
    let damaged = || format!("{} is damaged; run `neap login-nodes add --new-key`", config.key_file.display());
    let key = Key::parse(&text_file::read(&config.key_file)?).with_context(damaged)?;
    let (socket, mut signals) = (&config.socket, StopSignals::listen()?);
    let _lock = lock::try_lock(&socket.with_extension("lock"))
        .context("check that the folder of `socket` exists and is writable")?
        .with_context(|| format!("another service has {}; stop it first", socket.display()))?;
    if fs::symlink_metadata(socket).is_ok_and(|stale| stale.file_type().is_socket()) {
        fs::remove_file(socket)?;
    }
    let listener = UnixListener::bind(socket).with_context(|| format!("cannot listen on {}", socket.display()))?;
    // Everyone may connect, since the kernel identifies each caller.
    fs::set_permissions(socket, Permissions::from_mode(0o666))?;
    tracing::info!("vouching for the users of {} on {}", config.name, socket.display());
    let service: &'static Service = Box::leak(Box::new(Service { config, key, listener }));
    for _ in 0..THREADS {
        std::thread::Builder::new().spawn(|| service.serve())?;
    }
    supervision::ready();
    signals.next().await;
    Ok(())
}

impl Service {
    fn serve(&self) {
        for caller in self.listener.incoming() {
            match caller {
                // The caller may have gone.
                Ok(caller) => drop(self.answer(caller)),
                Err(_) => std::thread::sleep(Duration::from_millis(100)),
            }
        }
    }

    fn answer(&self, mut caller: UnixStream) -> io::Result<()> {
        let answer = self.vouch_for(getsockopt(&caller, sockopt::PeerCredentials)?.uid());
        caller.set_nonblocking(true)?;
        caller.write_all(&serde_json::to_vec(&answer)?)
    }

    fn vouch_for(&self, uid: u32) -> Answer {
        let Config { name, urls, pin, min_uid, .. } = &self.config;
        let refuse = |why: String| format!("this login node cannot vouch for you, since {why}; use `neap login`");
        if uid < (*min_uid).max(1) || SERVICE_UIDS.iter().any(|range| range.contains(&uid)) {
            return Err(refuse(format!("the user id {uid} is a system account's")));
        }
        let user = User::from_uid(uid.into()).map_err(|error| refuse(format!("looking you up failed ({error})")))?;
        let user = user.ok_or_else(|| refuse(format!("the user id {uid} has no name")))?;
        let token = token::with_pin(self.key.vouch(name, &user.name, Time::now() + LIFETIME), pin.as_deref());
        Ok(Credential { urls: urls.clone(), socket: Some(SYSTEM_SOCKET.to_owned()), token: Some(token) })
    }
}
