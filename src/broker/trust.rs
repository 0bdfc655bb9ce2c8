//! Which certificate authorities are trusted: by the broker for the real hosts, and by the sandbox's programs.
//!
//! The broker trusts what the user's own programs do. The sandbox gets the same list with the run's authority added,
//! through every variable and file in `config/broker.toml`. Nothing on the host is changed.

use std::path::PathBuf;
use std::sync::LazyLock;

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde::Deserialize;
use sha1::{Digest, Sha1};

use crate::error::Result;
use crate::policy::places::Places;
use crate::policy::sandbox::Place;
use crate::programs::TrustedPath;
use crate::project::Project;

/// The file in the sandbox that holds every trusted authority.
pub(super) const BUNDLE: &str = "/run/veilfs/ca/bundle.pem";
/// The file that holds those beyond the system's. Node reads it at every start, which the whole list would slow down.
const EXTRA: &str = "/run/veilfs/ca/extra.pem";
/// The magic number and the version with which a Java key store starts.
const JAVA_START: [u8; 8] = [0xfe, 0xed, 0xfe, 0xed, 0, 0, 0, 2];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Clients {
    bundle_variables: Vec<String>,
    extra_variables: Vec<String>,
    bundles: Vec<Place>,
    java_stores: Vec<Place>,
}

static CLIENTS: LazyLock<Clients> =
    LazyLock::new(|| toml::from_str(include_str!("../../config/broker.toml")).expect("the built-in list is tested"));

type Certificate = CertificateDer<'static>;

pub(super) struct Trust {
    /// The system's authorities, or those in `SSL_CERT_FILE`.
    system: Vec<Certificate>,
    /// The authorities that the user has added for one kind of client, such as a company's own.
    added: Vec<Certificate>,
}

/// Returns each variable that tells a client what to trust, with its value in the sandbox.
pub(super) fn variables() -> impl Iterator<Item = (&'static str, &'static str)> {
    let bundle = CLIENTS.bundle_variables.iter().map(|name| (name.as_str(), BUNDLE));
    bundle.chain(CLIENTS.extra_variables.iter().map(|name| (name.as_str(), EXTRA)))
}

fn certificates_in(file: impl AsRef<std::path::Path>) -> Vec<Certificate> {
    CertificateDer::pem_file_iter(file).into_iter().flatten().flatten().collect()
}

impl Trust {
    pub fn load() -> Self {
        let files: std::collections::BTreeSet<_> = variables().filter_map(|(name, _)| std::env::var_os(name)).collect();
        let system = rustls_native_certs::load_native_certs().certs;
        let mut added: Vec<_> = files.into_iter().flat_map(certificates_in).collect();
        let for_node = CLIENTS.extra_variables.iter().filter_map(std::env::var_os).flat_map(certificates_in);
        added.retain(|certificate| !system.contains(certificate));
        added.extend(for_node.filter(|certificate| system.contains(certificate)));
        Self { system, added }
    }

    pub fn roots(&self) -> impl Iterator<Item = &Certificate> {
        self.system.iter().chain(&self.added)
    }

    /// Returns the files for the sandbox. Those at a path of the host take the place of the host's file there.
    pub fn files(&self, own: &Certificate, project: &Project) -> Result<Vec<(PathBuf, Vec<u8>)>> {
        let places = Places::new(&project.root)?;
        let existing = |paths: Vec<PathBuf>| {
            let paths = paths.into_iter().filter_map(|path| path.canonicalize().ok()).filter(|path| path.is_file());
            paths.filter(|path| !path.starts_with(&project.root)).collect::<std::collections::BTreeSet<_>>()
        };
        let own_text = pem([own]);
        let mut files = vec![
            (BUNDLE.into(), [pem(self.roots()), own_text.clone()].concat().into_bytes()),
            (EXTRA.into(), [pem(&self.added), own_text.clone()].concat().into_bytes()),
        ];
        for path in existing(places.expand_all(&CLIENTS.bundles).collect()) {
            let Ok(text) = std::fs::read(&path) else { continue };
            files.push((path, [&text, &b"\n"[..], own_text.as_bytes()].concat()));
        }
        let java = TrustedPath::of(project).find("java").and_then(|java| java.canonicalize().ok());
        let of_java = java.and_then(|java| Some(java.parent()?.parent()?.join("lib/security/cacerts")));
        for path in existing(places.expand_all(&CLIENTS.java_stores).chain(of_java).collect()) {
            let Ok(store) = std::fs::read(&path) else { continue };
            files.push((path, self.java_store(&store, own)));
        }
        Ok(files)
    }

    /// Returns a Java key store (JKS) with the entries of `old` and the run's authority. Newer JDKs ship their store as
    /// PKCS#12, but read either format. The system's authorities then stand in for the entries of `old`.
    fn java_store(&self, old: &[u8], own: &Certificate) -> Vec<u8> {
        const TRUSTED_CERTIFICATE: u32 = 2;
        const DIGEST_BYTES: usize = 20;
        let kept = old.strip_prefix(&JAVA_START).and_then(|rest| rest.split_first_chunk());
        let kept = kept.and_then(|(count, rest)| Some((*count, rest.split_last_chunk::<DIGEST_BYTES>()?.0)));
        let new: Vec<_> = self.roots().filter(|_| kept.is_none()).chain([own]).collect();
        let (count, entries) = kept.unwrap_or_default();
        let count = u32::from_be_bytes(count).saturating_add(new.len() as u32);
        let mut store = [&JAVA_START[..], &count.to_be_bytes(), entries].concat();
        let text = |text: &str| [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat();
        for (number, certificate) in new.into_iter().enumerate() {
            let (alias, time, length) = (text(&format!("veilfs-{number}")), [0; 8], certificate.len() as u32);
            let kind = TRUSTED_CERTIFICATE.to_be_bytes();
            store.extend([&kind[..], &alias, &time, &text("X.509"), &length.to_be_bytes(), certificate].concat());
        }
        // The format ends with a digest of the store's customary password, a fixed phrase and the content.
        let password: Vec<u8> = "changeit".encode_utf16().flat_map(u16::to_be_bytes).collect();
        let digest =
            Sha1::new().chain_update(password).chain_update("Mighty Aphrodite").chain_update(&store).finalize();
        store.extend(digest);
        store
    }
}

fn pem<'a>(certificates: impl IntoIterator<Item = &'a Certificate>) -> String {
    let block = |certificate: &Certificate| {
        let lines: String = certificate.chunks(48).map(|line| BASE64_STANDARD.encode(line) + "\n").collect();
        format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
    };
    certificates.into_iter().map(block).collect()
}
