//! Reads TLS certificates and keys from files.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use neap_files::text_file;
use serde::{Deserialize, Serialize};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::{CryptoProvider, ring};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use x509_parser::parse_x509_certificate;

use crate::token;

/// The `[tls]` table of a service's configuration.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tls {
    pub certificate_file: PathBuf,
    pub key_file: PathBuf,
}

impl Tls {
    pub fn acceptor(&self) -> Result<TlsAcceptor> {
        let (certificates, key) = (self.certificate_file.display(), self.key_file.display());
        let chain = read_certificates(&self.certificate_file)?;
        let private = (PrivateKeyDer::from_pem_slice(read_pem(&self.key_file)?.as_bytes()).ok())
            .with_context(|| format!("{key} has no private key; tls.key_file takes PEM, without a passphrase"))?;
        let builder = ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
        let mut config = (builder.with_no_client_auth().with_single_cert(chain, private)).with_context(|| {
            format!("cannot use {key} with {certificates}; the key's own certificate must come first")
        })?;
        config.alpn_protocols = vec![b"http/1.1".to_vec()];
        Ok(TlsAcceptor::from(Arc::new(config)))
    }

    /// The pin of the chain's root, if the chain includes it. Intermediates are not pinned: public authorities replace
    /// them without notice.
    pub fn pin(&self) -> Result<Option<String>> {
        let is_root = |der: &[u8]| parse_x509_certificate(der).is_ok_and(|(_, read)| read.issuer() == read.subject());
        let chain = read_certificates(&self.certificate_file)?;
        Ok(chain[1..].last().filter(|last| is_root(last)).map(|root| token::pin_for(root)))
    }
}

pub fn provider() -> Arc<CryptoProvider> {
    #[expect(deprecated, reason = "ring has no post-quantum key exchange, but needs no CMake to build")]
    ring::default_provider().into()
}

/// Reads a PEM chain, which must not be empty.
pub fn read_certificates(file: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let chain = CertificateDer::pem_slice_iter(read_pem(file)?.as_bytes()).collect::<Result<Vec<_>, _>>();
    (chain.ok().filter(|chain| !chain.is_empty()))
        .with_context(|| format!("{} has no certificate; it takes a PEM chain", file.display()))
}

/// Reads a PEM file. A binary (DER) file reads as empty, so that the error asks for PEM and not for UTF-8.
fn read_pem(file: &Path) -> Result<String> {
    Ok(text_file::decode(&text_file::read_bytes(file)?).unwrap_or_default())
}
