//! The broker, which lets programs use a secret that nothing in their sandbox holds.
//!
//! Inside, the secret's variable holds a placeholder. Each secret is *bound* to a few hosts ([`credential`]), and the
//! gateway hands the broker every connection to one of those. The broker then speaks the host's protocol on both sides,
//! and puts the real value in on the way out:
//!
//! - [`http`] does so for HTTP/1.1 and 2. It judges each request and swaps the placeholder ([`request`]), sends it on
//!   ([`upstream`]), and takes the value out of the answer ([`reply`], [`websocket`], [`scrub`]).
//! - [`postgres`] logs in to a database in the client's place.
//!
//! To read a client's TLS, the broker has a certificate authority for one run ([`authority`]), which the sandbox's
//! programs are made to trust ([`trust`]). Another protocol needs a [`Slot`], a module, and a line in `serve` below.

mod agent;
mod authority;
mod credential;
mod database_url;
mod http;
mod postgres;
mod reply;
mod request;
mod scrub;
mod trust;
mod upstream;
mod websocket;

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;
use std::sync::Arc;

use hyper::body::Incoming;
use hyper::{Request, Response};

use crate::audit::Action;
use crate::error::{Context, Result};
use crate::net::{Body, Failure, Interceptor, Later, Router, Stream, Target, Visit};
use crate::policy::broker::Slot;
use crate::policy::network::Host;
use crate::project::Project;
use crate::secret::Secret;
use crate::store::Store;
use authority::Authority;
use credential::Credential;
use scrub::Scrubber;
use trust::Trust;

pub(crate) use agent::with_agent_keys;
pub(crate) use credential::Bound;

/// The secrets of one sandbox, and all that is needed to serve them.
pub(crate) struct Vault {
    credentials: Vec<Credential>,
    scrubber: Option<Arc<Scrubber>>,
    authority: Authority,
    trust: Trust,
    tls: rustls::ClientConfig,
}

impl Vault {
    pub fn new(project: &Project, secrets: Vec<Bound>) -> Result<Self> {
        let values: Vec<Secret> = secrets.iter().map(|secret| secret.value.clone()).collect();
        let engine = project.policy.redact.engine(Store::open(&project.state)?.key())?.with_known(&values);
        let credentials: Vec<_> = secrets.into_iter().map(|secret| Credential::new(secret, &engine)).collect();
        let authority = Authority::new(&hosts_of(&credentials)).context(|| "cannot make the broker's certificate")?;
        let scrubber = Scrubber::new(credentials.iter().map(|it| (&it.bound.value, &*it.placeholders[0])));
        let scrubber = scrubber.context(|| "cannot prepare to take secrets out of replies")?.map(Arc::new);
        let trust = Trust::load();
        Ok(Self { credentials, scrubber, authority, tls: upstream::trusting(trust.roots()), trust })
    }

    pub fn hosts(&self) -> Vec<Host> {
        hosts_of(&self.credentials)
    }

    /// Returns the variables that the sandbox gets: the placeholders, and the paths of the certificates to trust.
    pub fn variables(&self) -> Vec<(OsString, OsString)> {
        let placeholders = self.credentials.iter().map(|it| (&*it.bound.name, OsStr::from_bytes(&it.variable)));
        let trust = trust::variables().map(|(name, path)| (name, path.as_ref()));
        trust.chain(placeholders).map(|(name, value)| (name.into(), value.into())).collect()
    }

    /// Takes the values out of `text`, which the sandbox is about to get.
    pub fn conceal(&self, text: &mut OsString) {
        let mut bytes = std::mem::take(text).into_vec();
        self.scrubber.iter().for_each(|scrubber| _ = scrubber.scrub(&mut bytes));
        *text = OsString::from_vec(bytes);
    }

    /// Returns the files that make the sandbox's programs trust the broker, each with its path there.
    pub fn files(&self, project: &Project) -> Result<Vec<(PathBuf, Vec<u8>)>> {
        self.trust.files(self.authority.certificate(), project)
    }

    /// Returns a secret that only a redirected `connect` can reach, because its clients know no proxy.
    pub fn needs_redirection(&self, has_own_network: bool) -> Option<&str> {
        let needs = |secret: &Bound, host: &Host| match host.loopback() {
            Some(_) => !has_own_network,
            None => secret.send.contains(&Slot::Postgres),
        };
        let mut secrets = self.credentials.iter().map(|credential| &credential.bound);
        secrets.find(|secret| secret.hosts.iter().any(|host| needs(secret, host))).map(|secret| &*secret.name)
    }

    pub fn serve_through(self, router: Arc<Router>) -> Arc<dyn Interceptor> {
        Arc::new(Broker { vault: self, router })
    }
}

fn hosts_of(credentials: &[Credential]) -> Vec<Host> {
    credentials.iter().flat_map(|credential| credential.bound.hosts.clone()).collect()
}

struct Broker {
    vault: Vault,
    router: Arc<Router>,
}

impl Broker {
    fn bound_to(&self, target: &Target) -> impl Iterator<Item = &Credential> {
        self.vault.credentials.iter().filter(move |credential| target.is_in(&credential.bound.hosts))
    }

    /// Logs that the secret `name` has been sent, with the `outcome` of that.
    fn record_use(&self, visit: &Visit, op: &'static str, name: &str, outcome: &str) {
        self.router.record(Action::Used, op, &visit.target.to_string(), &format!("{name} {outcome}"), &visit.caller);
    }

    fn refuse(&self, visit: &Visit, op: &'static str, rule: &str, reason: &str) -> Failure {
        self.router.record(Action::Refused, op, &visit.target.to_string(), rule, &visit.caller);
        Failure::Refused(format!("refused {}: {reason}", visit.target))
    }
}

impl Interceptor for Broker {
    fn serve(self: Arc<Self>, client: Stream, visit: Visit) -> Later<()> {
        if self.bound_to(&visit.target).any(|credential| credential.bound.send.contains(&Slot::Postgres)) {
            Box::pin(postgres::serve(self, client, visit))
        } else {
            Box::pin(http::serve(self, client, visit))
        }
    }

    fn answer(self: Arc<Self>, request: Request<Incoming>, visit: Visit) -> Later<Response<Body>> {
        let is_secure = request.uri().scheme_str() == Some("https");
        Box::pin(http::Conversation::new(self, visit, is_secure).answer(request))
    }
}
