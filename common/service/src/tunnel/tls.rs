//! TLS between bare public keys (RFC 7250), with no certificates.

use std::sync::Arc;

use neap_protocol::tunnel::Fingerprint;
use ring::digest::{SHA256, digest};
use ring::rand::SystemRandom;
use ring::signature::Ed25519KeyPair;
use tokio_rustls::rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use tokio_rustls::rustls::client::{AlwaysResolvesClientRawPublicKeys, Resumption};
use tokio_rustls::rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key};
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use tokio_rustls::rustls::server::AlwaysResolvesServerRawPublicKeys;
use tokio_rustls::rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use tokio_rustls::rustls::sign::CertifiedKey;
use tokio_rustls::rustls::version::TLS13;
use tokio_rustls::rustls::{
    ClientConfig, DigitallySignedStruct, DistinguishedName, Error, ServerConfig, ServerConnection, SignatureScheme,
};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::tls::provider;

fn fingerprint_of(key: &[u8]) -> Fingerprint {
    Fingerprint(digest(&SHA256, key).as_ref().try_into().expect("SHA-256 has 32 bytes"))
}

/// The key that the client proved to hold in the handshake.
pub fn client_key(connection: &ServerConnection) -> Option<Fingerprint> {
    connection.peer_certificates()?.first().map(|key| fingerprint_of(key))
}

/// A private key, which never leaves its process.
pub struct Identity(Arc<CertifiedKey>);

impl Identity {
    pub fn generate() -> Self {
        let document = Ed25519KeyPair::generate_pkcs8(&SystemRandom::new()).expect("Linux has random numbers");
        let private = PrivatePkcs8KeyDer::from(document.as_ref().to_vec());
        let key = provider().key_provider.load_private_key(private.into()).expect("ring reads its own keys");
        let public = key.public_key().expect("an Ed25519 key has a public half").to_vec();
        Self(Arc::new(CertifiedKey::new(vec![public.into()], key)))
    }

    pub fn fingerprint(&self) -> Fingerprint {
        fingerprint_of(&self.0.cert[0])
    }

    /// A connector that accepts only the server with this key.
    pub fn connector(&self, server: Fingerprint) -> TlsConnector {
        let mut config = (ClientConfig::builder_with_provider(provider()).with_protocol_versions(&[&TLS13]))
            .expect("ring has TLS 1.3")
            .dangerous()
            .with_custom_certificate_verifier(Verifier::new(Some(server)))
            .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(self.0.clone())));
        config.resumption = Resumption::disabled();
        Arc::new(config).into()
    }

    /// An acceptor for clients with any key. The handshake proves that they hold it.
    pub fn acceptor(&self) -> TlsAcceptor {
        let mut config = (ServerConfig::builder_with_provider(provider()).with_protocol_versions(&[&TLS13]))
            .expect("ring has TLS 1.3")
            .with_client_cert_verifier(Verifier::new(None))
            .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(self.0.clone())));
        config.send_tls13_tickets = 0;
        Arc::new(config).into()
    }
}

#[derive(Debug)]
struct Verifier {
    server: Option<Fingerprint>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Verifier {
    fn new(server: Option<Fingerprint>) -> Arc<Self> {
        Arc::new(Self { server, algorithms: provider().signature_verification_algorithms })
    }
}

/// The methods that rustls's two traits have in common.
macro_rules! verify_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(Error::General("only TLS 1.3 is spoken".to_owned()))
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            key: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            verify_tls13_signature_with_raw_key(message, &key[..].into(), signature, &self.algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for Verifier {
    verify_signatures!();

    fn verify_server_cert(
        &self,
        key: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        match self.server == Some(fingerprint_of(key)) {
            true => Ok(ServerCertVerified::assertion()),
            false => Err(Error::General("another program has that port".to_owned())),
        }
    }
}

impl ClientCertVerifier for Verifier {
    verify_signatures!();

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        Ok(ClientCertVerified::assertion())
    }
}
