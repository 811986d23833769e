//! The tokens and the certificate, which SIGHUP reads again.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};
use hyper::HeaderMap;
use hyper::header::{AUTHORIZATION, HeaderName};
use neap_files::text_file;
use neap_protocol::token::TokenHash;
use neap_service::tls::Tls;
use neap_service::token::MIN_TOKEN_LENGTH;
use neap_spec::units::Time;
use subtle::ConstantTimeEq;
use tokio_rustls::TlsAcceptor;

use crate::config::Config;
use crate::table::{Model, Table, User};

/// Where Anthropic's and Azure's clients put a token.
pub static KEY_HEADERS: [HeaderName; 2] = [HeaderName::from_static("x-api-key"), HeaderName::from_static("api-key")];

pub struct Secrets {
    tokens: Vec<String>,
    pub tls: Option<TlsAcceptor>,
}

/// What a request sent to authenticate itself.
pub enum Token {
    Missing,
    /// A token from `token_files`, which gives access to every model.
    Global,
    /// The hashes of the tokens that were sent, and the user of the first that is valid.
    Other(Vec<TokenHash>, Option<Arc<User>>),
}

impl Token {
    pub fn user(&self) -> Option<&User> {
        if let Self::Other(_, user) = self { user.as_deref() } else { None }
    }

    /// Whether it is valid, even if it opens no model.
    pub fn is_valid(&self, table: &Table) -> bool {
        match self {
            Self::Missing => false,
            Self::Global | Self::Other(_, Some(_)) => true,
            // A coordinator of release 3afa9a4 sends only the owners' tokens.
            Self::Other(_, None) => table.any(|model| self.is_owners(model)),
        }
    }

    pub fn is_owners(&self, model: &Model) -> bool {
        let Self::Other(hashes, _) = self else { return false };
        model.route(|route| hashes.iter().filter_map(|hash| route.tokens.get(hash)).any(|&expiry| Time::now() < expiry))
    }

    pub fn has_full_access(&self, model: &Model) -> bool {
        matches!(self, Self::Global) || self.is_owners(model)
    }

    pub fn may_use(&self, model: &Model) -> bool {
        let is_guest = |user: &User| model.route(|route| user.is_among(&route.share));
        model.is_public() || self.has_full_access(model) || self.user().is_some_and(is_guest)
    }
}

impl Secrets {
    pub fn read(config: &Config) -> Result<Self> {
        let tokens = config.token_files.iter().map(|file| read_tokens(file)).collect::<Result<Vec<_>>>()?.concat();
        Ok(Self { tokens, tls: config.tls.as_ref().map(Tls::acceptor).transpose()? })
    }

    pub fn authenticate(&self, headers: &HeaderMap, table: &Table) -> Token {
        let bearer = headers.get(AUTHORIZATION).map(|value| match value.as_bytes().split_at_checked("bearer ".len()) {
            Some((scheme, token)) if scheme.eq_ignore_ascii_case(b"bearer ") => token.trim_ascii(),
            _ => &[],
        });
        let given = bearer.into_iter().chain(KEY_HEADERS.iter().filter_map(|name| Some(headers.get(name)?.as_bytes())));
        let mut hashes = Vec::new();
        for given in given {
            if self.tokens.iter().any(|token| token.as_bytes().ct_eq(given).into()) {
                return Token::Global;
            }
            hashes.push(neap_service::token::hash(given));
        }
        let user = hashes.iter().find_map(|hash| table.user_of(hash));
        if hashes.is_empty() { Token::Missing } else { Token::Other(hashes, user) }
    }
}

fn read_tokens(file: &Path) -> Result<Vec<String>> {
    let mut tokens = Vec::new();
    for (number, line) in (1..).zip(text_file::read(file)?.lines().map(str::trim)) {
        if !line.is_empty() && !line.starts_with('#') {
            ensure!(
                line.len() >= MIN_TOKEN_LENGTH && line.bytes().all(|byte| byte.is_ascii_graphic()),
                "{}, line {number}: a token has at least {MIN_TOKEN_LENGTH} ASCII characters and no space; put each on a \
                 line of its own, and start comments with #",
                file.display()
            );
            tokens.push(line.to_owned());
        }
    }
    Ok(tokens)
}
