//! Finding the cluster's coordinators, and the user's token.

use std::env;
use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use hyper::Uri;
use neap_files::text_file;
use neap_protocol::api::SYSTEM_SOCKET;
use neap_protocol::credential::{Credential, LOGIN_NODE_CONFIG, LOGIN_NODE_SOCKET};
use neap_service::token;
use serde::{Deserialize, Serialize};

use crate::credential;

pub const SOCKET_NAME: &str = "neap.sock";
pub const SERVER_CONFIG: &str = "/etc/neap/coordinator.toml";

#[derive(Clone, PartialEq)]
pub enum Endpoint {
    Unix(PathBuf),
    /// Plain HTTP to `HOST:PORT`.
    Tcp(String),
    /// HTTPS to `HOST:PORT`.
    Tls(String),
}

impl Endpoint {
    pub(crate) fn advice_if_absent(&self) -> &'static str {
        match self {
            Self::Unix(path) if path == SYSTEM_SOCKET => "on a server, see `systemctl status neap-coordinator`",
            Self::Unix(_) => "start a personal cluster with `neap up`, `neap login` to a shared one, or check NEAP_URL",
            Self::Tcp(_) | Self::Tls(_) => "check that it runs, and the URL's host and port, which is usually 7410",
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unix(path) => write!(formatter, "unix:{}", path.display()),
            Self::Tcp(address) => write!(formatter, "http://{address}"),
            Self::Tls(address) => write!(formatter, "https://{address}"),
        }
    }
}

/// The contents of `client.toml`, which `neap login` writes.
#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ClientFile {
    pub url: Option<String>,
    pub token: Option<String>,
}

#[derive(Clone)]
pub struct Config {
    /// The coordinators, in the order to try them. There must be at least one.
    pub endpoints: Vec<Endpoint>,
    pub token: Option<String>,
    pub token_source: Option<TokenSource>,
}

#[derive(Clone)]
pub enum TokenSource {
    File(PathBuf),
    /// The socket of a login node's service. Its tokens last minutes, so the client asks again.
    LoginNode(PathBuf),
}

impl Config {
    pub fn socket(path: impl Into<PathBuf>) -> Self {
        Self { endpoints: vec![Endpoint::Unix(path.into())], token: None, token_source: None }
    }

    /// Finds the cluster as the CLI does: from `NEAP_URL`, else the job that this process is in, else `client.toml`, else
    /// the system socket, else a login node's service, else `neap up`'s socket.
    pub fn discover() -> Result<Self> {
        let given_token = variable(token::VARIABLE);
        if let Some(url) = variable("NEAP_URL") {
            // The token in the file is not used, since it must not be sent to another cluster.
            let endpoints = parse_urls(&url).context("NEAP_URL is not valid")?;
            return Self { endpoints, token: given_token, token_source: None }.or_vouched();
        }
        let of_job = credential::of_job()?.map(|credential| Self::vouched(credential, None)).transpose()?;
        if let Some(config) = of_job.clone().filter(|_| given_token.is_none()) {
            return Ok(config);
        }
        let read = |path| text_file::read_secret_toml(path, "it takes `url` and `token`, or run `neap login`");
        let path = client_file().ok().filter(|path| path.exists());
        let file: ClientFile = path.as_deref().map(read).transpose()?.unwrap_or_default();
        let found = match (file.url, of_job, login_node_socket()) {
            (Some(url), ..) => {
                let endpoints = parse_urls(&url).context("the url in client.toml is not valid")?;
                Self { endpoints, token: None, token_source: None }
            }
            (None, Some(config), _) => config,
            (None, None, Some(socket)) if !is_server() => {
                Self::vouched(credential::of_login_node(&socket)?, Some(TokenSource::LoginNode(socket)))?
            }
            (None, None, _) => Self::socket(local_socket()?),
        };
        Ok(match (given_token, file.token) {
            (Some(token), _) => Self { token: Some(token), token_source: None, ..found },
            (None, Some(token)) => Self { token: Some(token), token_source: path.map(TokenSource::File), ..found },
            (None, None) => found,
        })
    }

    fn vouched(Credential { urls, token, .. }: Credential, token_source: Option<TokenSource>) -> Result<Self> {
        let endpoints = urls.iter().map(|url| parse_urls(url)).collect::<Result<Vec<_>>>()?.concat();
        ensure!(!endpoints.is_empty(), "the coordinator has no address for this host; set `url` in coordinator.toml");
        Ok(Self { endpoints, token, token_source })
    }

    /// Uses a job's or a login node's credential if `NEAP_URL` names their cluster, and cannot work as it stands. A job
    /// inherits the variable from a host where it may have needed no token.
    fn or_vouched(self) -> Result<Self> {
        let is_here = |endpoint: &Endpoint| matches!(endpoint, Endpoint::Unix(path) if path.exists());
        let needs_token = self.endpoints.iter().any(|endpoint| !matches!(endpoint, Endpoint::Unix(_)));
        if self.endpoints.iter().any(is_here) || needs_token && self.token.is_some() {
            return Ok(self);
        }
        let of_login_node = || {
            let socket = login_node_socket()?;
            Some((credential::of_login_node(&socket).ok()?, Some(TokenSource::LoginNode(socket))))
        };
        let Some((credential, source)) = credential::of_job()?.map(|own| (own, None)).or_else(of_login_node) else {
            return Ok(self);
        };
        let socket = credential.socket.as_ref().map(|path| Endpoint::Unix(path.into()));
        let vouched = Self::vouched(credential, source)?;
        let is_named = vouched.endpoints.iter().chain(&socket).any(|endpoint| self.endpoints.contains(endpoint));
        Ok(if is_named { vouched } else { self })
    }
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn login_node_socket() -> Option<PathBuf> {
    let usual = || Path::new(LOGIN_NODE_CONFIG).exists().then(|| LOGIN_NODE_SOCKET.to_owned());
    variable("NEAP_LOGIN_NODE_SOCKET").or_else(usual).map(PathBuf::from)
}

fn is_server() -> bool {
    Path::new(SYSTEM_SOCKET).parent().is_some_and(Path::exists)
}

fn local_socket() -> Result<PathBuf> {
    if is_server() {
        return Ok(SYSTEM_SOCKET.into());
    }
    let own = default_up_folder()?.join(SOCKET_NAME);
    // systemd removes the socket's folder when the coordinator stops.
    Ok(if !own.exists() && Path::new(SERVER_CONFIG).exists() { SYSTEM_SOCKET.into() } else { own })
}

pub fn client_file() -> Result<PathBuf> {
    Ok(user_folder("XDG_CONFIG_HOME", ".config").context("there is no home folder; set HOME")?.join("client.toml"))
}

pub fn default_up_folder() -> Result<PathBuf> {
    user_folder("XDG_STATE_HOME", ".local/state").context("there is no home folder; set HOME, or name the cluster")
}

/// Returns neap's folder under an XDG base directory.
pub fn user_folder(variable: &str, under_home: &str) -> Option<PathBuf> {
    let base = env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute());
    Some(base.or_else(|| Some(env::home_dir()?.join(under_home)))?.join("neap"))
}

/// Parses URLs that are separated by commas.
pub fn parse_urls(text: &str) -> Result<Vec<Endpoint>> {
    // A single socket's path may contain a comma.
    let is_list = text.split(',').skip(1).any(|url| url.trim().starts_with("unix:") || url.contains("://"));
    if let Some(path) = text.strip_prefix("unix:").filter(|_| !is_list) {
        return Ok(vec![Endpoint::Unix(path.into())]);
    }
    let parse = |url: &str| {
        if let Some(path) = url.trim().strip_prefix("unix:") {
            return Ok(Endpoint::Unix(path.into()));
        }
        let uri = url.trim().parse::<Uri>().unwrap_or_default();
        // `Uri` accepts a port that is not valid, and then reports none.
        let has_only_a_host = uri.authority().is_some_and(|authority| authority.as_str() == authority.host());
        let usual_port = if uri.scheme_str() == Some("http") { 80 } else { 443 };
        match (uri.scheme_str(), uri.host(), uri.port_u16().or(has_only_a_host.then_some(usual_port))) {
            (Some("http"), Some(host), Some(port)) => Ok(Endpoint::Tcp(format!("{host}:{port}"))),
            (Some("https"), Some(host), Some(port)) => Ok(Endpoint::Tls(format!("{host}:{port}"))),
            _ => bail!("{url:?} is neither unix:PATH nor https://HOST:PORT"),
        }
    };
    text.split(',').map(parse).collect()
}

#[cfg(test)]
mod tests {
    use super::parse_urls;

    #[test]
    fn only_a_missing_port_is_the_usual_one() {
        let read = |url: &str| parse_urls(url).ok().map(|endpoints| endpoints[0].to_string());
        for (url, endpoint) in [
            ("https://head:7410/", "https://head:7410"),
            ("https://head", "https://head:443"),
            ("http://[::1]", "http://[::1]:80"),
        ] {
            assert_eq!(read(url).as_deref(), Some(endpoint));
        }
        for url in ["https://head:74100", "http://head:741O", "https://head:"] {
            assert_eq!(read(url), None, "{url}");
        }
    }
}
