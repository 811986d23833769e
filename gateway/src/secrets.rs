//! The tokens and the certificate, which SIGHUP reads again.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use hyper::HeaderMap;
use hyper::header::{AUTHORIZATION, HeaderName};
use neap_common::text_file;
use subtle::ConstantTimeEq;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::config::{Config, Tls};

const SHORTEST_TOKEN: usize = 16;
/// Where Anthropic's and Azure's clients put a token.
pub static KEY_HEADERS: [HeaderName; 2] = [HeaderName::from_static("x-api-key"), HeaderName::from_static("api-key")];

pub struct Secrets {
    tokens: Vec<String>,
    pub tls: Option<TlsAcceptor>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Token {
    Missing,
    Wrong,
    Right,
}

impl Secrets {
    pub fn read(config: &Config) -> Result<Self> {
        let tokens = config.token_files.iter().map(|file| read_tokens(file)).collect::<Result<Vec<_>>>()?.concat();
        Ok(Self { tokens, tls: config.tls.as_ref().map(read_tls).transpose()? })
    }

    pub fn has_tokens(&self) -> bool {
        !self.tokens.is_empty()
    }

    pub fn judge(&self, headers: &HeaderMap) -> Token {
        let bearer = headers.get(AUTHORIZATION).map(|value| match value.as_bytes().split_at_checked("bearer ".len()) {
            Some((scheme, token)) if scheme.eq_ignore_ascii_case(b"bearer ") => token.trim_ascii(),
            _ => &[],
        });
        let given = bearer.into_iter().chain(KEY_HEADERS.iter().filter_map(|name| Some(headers.get(name)?.as_bytes())));
        let mut verdict = Token::Missing;
        for given in given {
            if self.tokens.iter().any(|token| token.as_bytes().ct_eq(given).into()) {
                return Token::Right;
            }
            verdict = Token::Wrong;
        }
        verdict
    }
}

fn read_tokens(file: &Path) -> Result<Vec<String>> {
    let mut tokens = Vec::new();
    for (number, line) in (1..).zip(text_file::read(file)?.lines().map(str::trim)) {
        if !line.is_empty() && !line.starts_with('#') {
            ensure!(
                line.len() >= SHORTEST_TOKEN && line.bytes().all(|byte| byte.is_ascii_graphic()),
                "{}, line {number}: a token has at least {SHORTEST_TOKEN} ASCII characters and no space; put each on a \
                 line of its own, and start comments with #",
                file.display()
            );
            tokens.push(line.to_owned());
        }
    }
    Ok(tokens)
}

fn read_tls(Tls { certificate_file, key_file }: &Tls) -> Result<TlsAcceptor> {
    let (certificates, key) = (certificate_file.display(), key_file.display());
    // Read as bytes first, so that a DER file is told what it should be, and not to be saved as UTF-8.
    let pem = |file: &Path| {
        let bytes = fs::read(file).with_context(|| format!("cannot read {}", file.display()))?;
        anyhow::Ok(text_file::decode(&bytes).unwrap_or_default())
    };
    let chain = CertificateDer::pem_slice_iter(pem(certificate_file)?.as_bytes()).collect::<Result<Vec<_>, _>>();
    let chain = (chain.ok().filter(|chain| !chain.is_empty()))
        .with_context(|| format!("{certificates} has no certificate; tls.certificate_file takes a PEM chain"))?;
    let private = (PrivateKeyDer::from_pem_slice(pem(key_file)?.as_bytes()).ok())
        .with_context(|| format!("{key} has no private key; tls.key_file takes PEM, without a passphrase"))?;
    #[expect(deprecated, reason = "ring has no post-quantum key exchange, but needs no CMake to build")]
    let builder =
        ServerConfig::builder_with_provider(ring::default_provider().into()).with_safe_default_protocol_versions()?;
    let mut config = (builder.with_no_client_auth().with_single_cert(chain, private))
        .with_context(|| format!("cannot use {key} with {certificates}; the key's own certificate must come first"))?;
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    Ok(TlsAcceptor::from(Arc::new(config)))
}
