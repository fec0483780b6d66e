//! A cluster's own certificate authority, and TLS under it.
//!
//! The CA signs nothing but the cluster's servers, so Forte's own dialers accept any certificate
//! that it signed, at whichever address they reached the host. A certificate also lists its host's
//! names and addresses, for `curl` and browsers.

use std::{fmt, sync::Arc};

use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use rustls::{
    ClientConfig, RootCertStore, ServerConfig,
    crypto::CryptoProvider,
    pki_types::{
        CertificateDer, InvalidDnsNameError, PrivateKeyDer, ServerName,
        pem::{self, PemObject},
    },
};
use serde::{Deserialize, Serialize};
use tokio_rustls::{TlsAcceptor, TlsConnector};

/// A name in every server's certificate. It is never looked up.
const ANY_SERVER: &str = "server.forte.invalid";

/// A certificate or key that could not be made or used.
#[derive(Debug, thiserror::Error)]
pub enum TlsError {
    /// Generating or signing failed.
    #[error("cannot make a certificate: {0}")]
    Issue(#[from] rcgen::Error),
    /// The text holds no certificate or key.
    #[error("not a certificate or key in PEM format: {0}")]
    Pem(#[from] pem::Error),
    /// The certificate or key is malformed, or they do not match.
    #[error("unusable certificate or key: {0}")]
    Unusable(#[from] rustls::Error),
}

/// A cluster's CA, in PEM. Clients need only its certificate.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Authority {
    /// What `ca.pem` holds.
    pub certificate: String,
    /// A secret, needed only to issue certificates.
    pub key: String,
}

/// A server's certificate and key, in PEM.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    /// Signed by the cluster's [`Authority`].
    pub certificate: String,
    /// A secret.
    pub key: String,
}

impl Authority {
    /// A new CA.
    pub fn generate() -> Result<Self, TlsError> {
        let key = KeyPair::generate()?;
        let certificate = Self::parameters().self_signed(&key)?.pem();
        Ok(Self { certificate, key: key.serialize_pem() })
    }

    /// A certificate for a server reached at `hosts` (names or addresses) or on loopback.
    pub fn issue(
        &self,
        hosts: impl IntoIterator<Item = impl Into<String>>,
    ) -> Result<Identity, TlsError> {
        let always = [ANY_SERVER, "localhost", "127.0.0.1", "::1"].map(String::from);
        let names: Vec<_> = hosts.into_iter().map(Into::into).chain(always).collect();
        let mut parameters = CertificateParams::new(names)?;
        parameters.distinguished_name.push(DnType::CommonName, "Forte server");
        parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        parameters.use_authority_key_identifier_extension = true;

        let issuer = Issuer::new(Self::parameters(), KeyPair::from_pem(&self.key)?);
        let key = KeyPair::generate()?;
        let certificate = parameters.signed_by(&key, &issuer)?.pem();
        Ok(Identity { certificate, key: key.serialize_pem() })
    }

    /// The same for every CA, so a stored one can sign without its certificate being parsed.
    fn parameters() -> CertificateParams {
        let mut parameters = CertificateParams::default();
        parameters.distinguished_name.push(DnType::CommonName, "Forte cluster CA");
        parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        parameters
    }
}

pub(super) fn server_name() -> Result<ServerName<'static>, InvalidDnsNameError> {
    ANY_SERVER.try_into()
}

#[expect(
    deprecated,
    reason = "ring has no post-quantum key exchange, but is small and quick to build"
)]
fn provider() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

pub(super) fn connector(ca_pem: &str) -> Result<TlsConnector, TlsError> {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(ca_pem.as_bytes())?)?;
    let config = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    Ok(Arc::new(config).into())
}

pub(super) fn acceptor(identity: &Identity) -> Result<TlsAcceptor, TlsError> {
    let chain = vec![CertificateDer::from_pem_slice(identity.certificate.as_bytes())?];
    let key = PrivateKeyDer::from_pem_slice(identity.key.as_bytes())?;
    let config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, key)?;
    Ok(Arc::new(config).into())
}

impl fmt::Debug for Authority {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Authority(..)")
    }
}

impl fmt::Debug for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Identity(..)")
    }
}
