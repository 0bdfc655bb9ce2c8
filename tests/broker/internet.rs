//! A small internet inside the test's network namespace. Real host names lead to the test's own servers, which have
//! certificates from the test's own authority.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use crate::api::Api;
use crate::common::{Ran, Shop};
use crate::harness::Sandboxed;
use crate::keys;

/// These addresses are reserved for documentation, and the test gives them to its own loopback interface.
pub const ADDRESS: &str = "192.0.2.10";
const IMPOSTOR: &str = "192.0.2.66";
const NAMES: &str = "api.stripe.com api.openai.com api.anthropic.com api.github.com github.com crm.test eu.crm.test \
                     other.test db.test";

pub struct Internet<'a> {
    pub shop: &'a Shop,
    /// Answers at every name, and on port 8080 of the loopback.
    pub api: Api,
    /// Answers at `files.stripe.com`, with a certificate that no trusted authority has signed.
    pub impostor: Api,
    /// The certificate and the key of the honest servers, as PEM.
    pub identity: [String; 2],
    pub authority: PathBuf,
}

/// Returns a new authority's certificate, and a certificate that it has signed for `names` with its key.
fn certify(names: &str) -> (String, [String; 2]) {
    let mut own = CertificateParams::default();
    own.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    own.distinguished_name.push(DnType::CommonName, "the test's authority");
    let issuer = CertifiedIssuer::self_signed(own, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let leaf = CertificateParams::new(Vec::from_iter(names.split(' ').map(String::from))).unwrap();
    (issuer.pem(), [leaf.signed_by(&key, &issuer).unwrap().pem(), key.serialize_pem()])
}

impl<'a> Internet<'a> {
    /// Also fills `.env` with one key of each kind.
    pub fn start(shop: &'a Shop) -> Self {
        for address in [ADDRESS, IMPOSTOR] {
            Ran::of(Command::new("ip").args(["address", "add", address, "dev", "lo"])).ok();
        }
        let (hosts, authority) = (shop.dir.join("hosts"), shop.dir.join("authority.pem"));
        fs::write(&hosts, format!("127.0.0.1 localhost\n{ADDRESS} {NAMES}\n{IMPOSTOR} files.stripe.com\n")).unwrap();
        rustix::mount::mount_bind(&hosts, "/etc/hosts").unwrap();
        let (certificate, identity) = certify(NAMES);
        fs::write(&authority, certificate).unwrap();
        let names = ["STRIPE_KEY", "GH_TOKEN", "OPENAI_API_KEY", "ANTHROPIC_API_KEY", "CRM"];
        shop.write(".env", String::from_iter(names.iter().zip(keys()).map(|(name, key)| format!("{name}={key}\n"))));
        let addresses = [&*format!("{ADDRESS}:443"), &format!("{ADDRESS}:80"), "127.0.0.1:8080"];
        let api = Api::start(&addresses, &identity, shop.dir.clone());
        let impostor = Api::start(&[&format!("{IMPOSTOR}:443")], &certify("files.stripe.com").1, shop.dir.clone());
        Self { shop, api, impostor, identity, authority }
    }

    /// veilfs, for a user who trusts the test's authority and has `policy` as their own.
    pub fn veilfs(&self, policy: &str) -> Command {
        self.shop.configure(policy);
        let mut command = self.shop.command("veilfs");
        command.env("SSL_CERT_FILE", &self.authority);
        command
    }

    /// `veilfs run` for a script that may use the secrets in `names`, which are separated by spaces.
    pub fn sandbox(&self, policy: &str, names: &str, script: &str) -> Command {
        let mut command = self.veilfs(policy);
        command.arg("run").args(names.split_whitespace().flat_map(|name| ["--use", name]));
        command.args(["--", "bash", "-ec", &format!("{CURL}\n{script}")]);
        command
    }

    /// Runs that, and asserts that no key came out.
    #[track_caller]
    pub fn run(&self, policy: &str, names: &str, script: &str) -> Ran {
        without_keys(Ran::of(&mut self.sandbox(policy, names, script)))
    }

    /// Makes the npm packages that tests/run.sh has installed importable in the project, and returns the line of policy
    /// that shares them.
    pub fn share_packages(&self) -> String {
        let (installed, shared) = (concat!(env!("CARGO_TARGET_TMPDIR"), "/sdks/node_modules"), "node_modules");
        let shared = self.shop.dir.join(shared);
        fs::create_dir(&shared).unwrap();
        rustix::mount::mount_bind(installed, &shared).expect("tests/run.sh installs the SDKs");
        format!("sandbox.read = [{shared:?}]\n")
    }
}

/// `stripe PATH [OPTION…]` calls Stripe with the key.
const CURL: &str = r#"stripe() { curl -sS -H "Authorization: Bearer $STRIPE_KEY" "https://api.stripe.com$@"; }"#;

#[track_caller]
pub fn without_keys(ran: Ran) -> Ran {
    for key in keys() {
        assert!(!ran.to_string().contains(&key[key.len() - 14..]), "a key leaked: {ran}");
    }
    ran
}
