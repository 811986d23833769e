//! The cluster's own certificate authority.

use std::time::Duration;

use anyhow::Result;
use neap_spec::units::Time;
use rcgen::ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth};
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair, KeyUsagePurpose};
use serde::{Deserialize, Serialize};

const DAY: Duration = Duration::from_secs(86_400);
const AUTHORITY_DAYS: u32 = 20 * 365;
/// Apple's systems refuse a server's certificate that lasts over 825 days.
const SERVER_DAYS: u32 = 800;

/// A certificate chain and its private key, both in PEM.
#[derive(Serialize, Deserialize)]
pub struct CertifiedKey {
    /// The key's own certificate comes first, and the authority's last.
    pub chain: String,
    pub key: String,
}

impl CertifiedKey {
    pub fn new_authority() -> Result<Self> {
        let key = KeyPair::generate()?;
        Ok(Self { chain: authority_params().self_signed(&key)?.pem(), key: key.serialize_pem() })
    }

    /// Issues a server certificate. NATS servers authenticate each other by certificates that are `also_for_clients`,
    /// so no other service may get one.
    pub fn issue(&self, host: &str, also_for_clients: bool) -> Result<Self> {
        let mut params = valid_for(SERVER_DAYS, CertificateParams::new([host.to_owned()])?);
        params.distinguished_name.push(DnType::CommonName, "neap server");
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = [ServerAuth].into_iter().chain(also_for_clients.then_some(ClientAuth)).collect();
        params.use_authority_key_identifier_extension = true;
        let (key, issuer) = (KeyPair::generate()?, Issuer::new(authority_params(), KeyPair::from_pem(&self.key)?));
        Ok(Self { chain: params.signed_by(&key, &issuer)?.pem() + &self.chain, key: key.serialize_pem() })
    }
}

/// The authority's parameters. Renewal rebuilds the issuer from them, so the name must never change.
fn authority_params() -> CertificateParams {
    let mut params = valid_for(AUTHORITY_DAYS, CertificateParams::default());
    params.distinguished_name.push(DnType::CommonName, "neap cluster authority");
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    params
}

/// Sets the validity period. It starts yesterday, for hosts whose clocks are behind.
fn valid_for(days: u32, mut params: CertificateParams) -> CertificateParams {
    let now = rcgen::date_time_ymd(1970, 1, 1) + Time::now().since(Time(0));
    (params.not_before, params.not_after) = (now - DAY, now + days * DAY);
    params
}
