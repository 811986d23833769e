//! Finds the cluster: the environment, then the client's file, then the system socket, then `neap up`'s.

use std::env;
use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use hyper::Uri;
use neap_common::api::SYSTEM_SOCKET;
use neap_common::{text_file, token};
use serde::{Deserialize, Serialize};

pub const SOCKET_NAME: &str = "neap.sock";

#[derive(Clone)]
pub enum Endpoint {
    Unix(PathBuf),
    /// `HOST:PORT`.
    Tcp(String),
    Tls(String),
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

#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ClientFile {
    pub url: Option<String>,
    pub token: Option<String>,
}

/// The endpoints to try in order, and the token.
pub fn locate() -> Result<(Vec<Endpoint>, Option<String>)> {
    let variable = |name| env::var(name).ok().filter(|value| !value.is_empty());
    if let Some(url) = variable("NEAP_URL") {
        // The file's token is for the file's cluster, and is not sent to another.
        return Ok((parse_urls(&url).context("NEAP_URL is not valid")?, variable(token::VARIABLE)));
    }
    let read = |path: PathBuf| text_file::read_secret_toml(&path, "it takes `url` and `token`, or run `neap login`");
    let file: ClientFile = client_file().ok().filter(|path| path.exists()).map(read).transpose()?.unwrap_or_default();
    let endpoints = match file.url {
        Some(url) => parse_urls(&url).context("the url in client.toml is not valid")?,
        None if Path::new(SYSTEM_SOCKET).parent().is_some_and(Path::exists) => {
            vec![Endpoint::Unix(SYSTEM_SOCKET.into())]
        }
        None => vec![Endpoint::Unix(default_up_folder()?.join(SOCKET_NAME))],
    };
    Ok((endpoints, variable(token::VARIABLE).or(file.token)))
}

pub fn client_file() -> Result<PathBuf> {
    Ok(user_folder("XDG_CONFIG_HOME", ".config").context("there is no home folder; set HOME")?.join("client.toml"))
}

pub fn default_up_folder() -> Result<PathBuf> {
    user_folder("XDG_STATE_HOME", ".local/state").context("there is no home folder; set HOME, or name the cluster")
}

fn user_folder(variable: &str, under_home: &str) -> Option<PathBuf> {
    let base = env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute());
    Some(base.or_else(|| Some(env::home_dir()?.join(under_home)))?.join("neap"))
}

pub fn parse_urls(text: &str) -> Result<Vec<Endpoint>> {
    // A lone socket's path may have a comma in it.
    let is_list = text.split(',').skip(1).any(|url| url.trim().starts_with("unix:") || url.contains("://"));
    if let Some(path) = text.strip_prefix("unix:").filter(|_| !is_list) {
        return Ok(vec![Endpoint::Unix(path.into())]);
    }
    let parse = |url: &str| {
        if let Some(path) = url.trim().strip_prefix("unix:") {
            return Ok(Endpoint::Unix(path.into()));
        }
        let uri = url.trim().parse::<Uri>().unwrap_or_default();
        match (uri.scheme_str(), uri.host()) {
            (Some("http"), Some(host)) => Ok(Endpoint::Tcp(format!("{host}:{}", uri.port_u16().unwrap_or(80)))),
            (Some("https"), Some(host)) => Ok(Endpoint::Tls(format!("{host}:{}", uri.port_u16().unwrap_or(443)))),
            _ => bail!("{url:?} is neither unix:PATH nor https://HOST:PORT"),
        }
    };
    text.split(',').map(parse).collect()
}
