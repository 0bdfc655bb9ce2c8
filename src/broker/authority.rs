//! The certificate authority of one run, with which the broker stands in for the bound hosts.
//!
//! Its key never leaves memory, and its certificate says that it may vouch for those hosts alone.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, CidrSubnet, DistinguishedName, DnType,
    ExtendedKeyUsagePurpose, GeneralSubtree, IsCa, KeyPair, KeyUsagePurpose, NameConstraints,
};
use rustls::ServerConfig;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};
use tokio_rustls::LazyConfigAcceptor;

use super::Broker;
use crate::net::{Cause, Stream, Visit};
use crate::policy::network::{Host, Machine};

const DAY: Duration = Duration::from_secs(24 * 60 * 60);
/// A bound `*.` entry admits any number of names, so only this many certificates are kept.
const MAX_KEPT: usize = 256;

pub(super) struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    issued: Mutex<HashMap<String, ServerConfig>>,
}

/// Returns the names and addresses by which a client may know `machine`.
fn spellings(machine: &Machine) -> Vec<String> {
    match machine {
        Machine::Name(name) => vec![name.clone()],
        Machine::Address(address) => vec![address.to_string()],
        Machine::Local => ["localhost", "127.0.0.1", "::1"].map(String::from).into(),
    }
}

fn parameters(names: Vec<String>, title: &str) -> Result<CertificateParams, Cause> {
    let mut parameters = CertificateParams::new(names)?;
    parameters.distinguished_name = DistinguishedName::new();
    // The title has spaces, so no client takes it for a host name.
    parameters.distinguished_name.push(DnType::CommonName, title);
    let now = SystemTime::now();
    (parameters.not_before, parameters.not_after) = ((now - DAY).into(), (now + 365 * DAY).into());
    parameters.use_authority_key_identifier_extension = true;
    Ok(parameters)
}

impl Authority {
    pub fn new(hosts: &[Host]) -> Result<Self, Cause> {
        let subnet = |address: IpAddr, bits| GeneralSubtree::IpAddress(CidrSubnet::from_addr_prefix(address, bits));
        let (mut permitted, mut excluded) = (Vec::new(), Vec::new());
        for name in hosts.iter().flat_map(|host| spellings(host.machine())) {
            permitted.push(match name.parse::<IpAddr>() {
                Ok(address) => subnet(address, if address.is_ipv4() { 32 } else { 128 }),
                Err(_) => GeneralSubtree::DnsName(name),
            });
        }
        // A kind of name for which nothing is permitted would otherwise be free.
        if !permitted.iter().any(|subtree| matches!(subtree, GeneralSubtree::IpAddress(_))) {
            excluded = vec![subnet(Ipv4Addr::UNSPECIFIED.into(), 0), subnet(Ipv6Addr::UNSPECIFIED.into(), 0)];
        }
        permitted.push(GeneralSubtree::DnsName("veilfs.invalid".into()));
        let mut own = parameters(Vec::new(), "veilfs broker for one run")?;
        own.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        own.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        own.name_constraints = Some(NameConstraints { permitted_subtrees: permitted, excluded_subtrees: excluded });
        Ok(Self { issuer: CertifiedIssuer::self_signed(own, KeyPair::generate()?)?, issued: Mutex::default() })
    }

    pub fn certificate(&self) -> &CertificateDer<'static> {
        self.issuer.der()
    }

    fn config_for(&self, machine: &Machine) -> Result<ServerConfig, Cause> {
        let mut issued = self.issued.lock();
        if let Some(config) = issued.get(&machine.to_string()) {
            return Ok(config.clone());
        }
        let mut leaf = parameters(spellings(machine), "a host through the veilfs broker")?;
        leaf.is_ca = IsCa::ExplicitNoCa;
        leaf.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        leaf.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let key = KeyPair::generate()?;
        let chain = vec![leaf.signed_by(&key, &self.issuer)?.der().clone()];
        let key = PrivatePkcs8KeyDer::from(key.serialize_der()).into();
        #[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds with a C compiler alone")]
        let config = ServerConfig::builder().with_no_client_auth().with_single_cert(chain, key)?;
        if issued.len() < MAX_KEPT {
            issued.insert(machine.to_string(), config.clone());
        }
        Ok(config)
    }
}

impl Broker {
    /// Answers a client's TLS handshake as the visit's target, with the first of `protocols` that the client offers.
    pub(super) async fn accept_tls(&self, client: Stream, visit: &Visit, protocols: &[&str]) -> Option<Stream> {
        let handshake = LazyConfigAcceptor::new(Default::default(), client).await.ok()?;
        let hello = handshake.client_hello();
        if hello.server_name().is_some_and(|name| name.parse().as_ref() != Ok(&visit.target.machine)) {
            self.refuse(visit, "connect", "another host in the TLS handshake", "");
            return None;
        }
        let mut config = self.vault.authority.config_for(&visit.target.machine).ok()?;
        config.alpn_protocols = protocols.iter().map(|protocol| protocol.as_bytes().into()).collect();
        match handshake.into_stream(Arc::new(config)).await {
            Ok(stream) => Some(Box::new(stream)),
            Err(cause) => {
                // An alert is how a client says that it does not trust the certificate.
                let alert = cause.get_ref().and_then(|cause| cause.downcast_ref());
                if matches!(alert, Some(rustls::Error::AlertReceived(_))) {
                    self.refuse(visit, "connect", "the program does not trust the broker's certificate", "");
                }
                None
            }
        }
    }
}
