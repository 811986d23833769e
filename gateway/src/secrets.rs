//! The tokens and the certificate, which SIGHUP reads again.

use std::collections::BTreeMap;
use std::path::Path;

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
use crate::table::Model;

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
    /// The hashes of the tokens that were sent, any of which may be a user's.
    Other(Vec<TokenHash>),
}

impl Token {
    pub fn hashes(&self) -> &[TokenHash] {
        if let Self::Other(hashes) = self { hashes } else { &[] }
    }

    fn is_among(&self, tokens: &BTreeMap<TokenHash, Time>) -> bool {
        self.hashes().iter().any(|hash| tokens.get(hash).is_some_and(|&expiry| Time::now() < expiry))
    }

    pub fn is_owners(&self, model: &Model) -> bool {
        model.route(|route| self.is_among(&route.tokens))
    }

    pub fn has_full_access(&self, model: &Model) -> bool {
        matches!(self, Self::Global) || self.is_owners(model)
    }

    pub fn may_use(&self, model: &Model) -> bool {
        model.is_public() || self.has_full_access(model) || model.route(|route| self.is_among(&route.guests))
    }
}

impl Secrets {
    pub fn read(config: &Config) -> Result<Self> {
        let tokens = config.token_files.iter().map(|file| read_tokens(file)).collect::<Result<Vec<_>>>()?.concat();
        Ok(Self { tokens, tls: config.tls.as_ref().map(Tls::acceptor).transpose()? })
    }

    pub fn authenticate(&self, headers: &HeaderMap) -> Token {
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
        if hashes.is_empty() { Token::Missing } else { Token::Other(hashes) }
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
