//! Makes the broker's connections to the real hosts, and checks their certificates.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use hyper::Uri;
use hyper::body::Incoming;
use hyper_util::client::legacy::connect::{Connected, Connection};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::Broker;
use crate::net::{Failure, Later, Stream, Visit};

const HANDSHAKE_TIME: Duration = Duration::from_secs(30);

pub(super) type Client = hyper_util::client::legacy::Client<Connector, Incoming>;

#[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds with a C compiler alone")]
pub(super) fn trusting<'a>(roots: impl Iterator<Item = &'a CertificateDer<'static>>) -> ClientConfig {
    let mut store = RootCertStore::empty();
    store.add_parsable_certificates(roots.cloned());
    ClientConfig::builder().with_root_certificates(store).with_no_client_auth()
}

/// Returns the settings for a server on this machine that has been recognised by its process, and so needs no certificate.
#[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds with a C compiler alone")]
pub(super) fn trusting_anyone() -> ClientConfig {
    let verifier = Arc::new(AnyCertificate(crypto::ring::default_provider().signature_verification_algorithms));
    ClientConfig::builder().dangerous().with_custom_certificate_verifier(verifier).with_no_client_auth()
}

impl Broker {
    /// Starts TLS with the server that is known as `name`. `advice` says how to make a certificate trusted.
    pub(super) async fn start_tls(
        &self,
        server: Stream,
        config: ClientConfig,
        (name, visit): (&str, &Visit),
        advice: &str,
    ) -> Result<TlsStream<Stream>, Failure> {
        let failed = |cause: &dyn std::fmt::Display| Failure::unreachable(&visit.target, cause);
        let name = ServerName::try_from(name.trim_matches(['[', ']']).to_owned()).map_err(|cause| failed(&cause))?;
        let handshake =
            tokio::time::timeout(HANDSHAKE_TIME, TlsConnector::from(Arc::new(config)).connect(name, server));
        handshake.await.map_err(|cause| failed(&cause))?.map_err(|cause| {
            if !matches!(cause.get_ref().and_then(|it| it.downcast_ref()), Some(rustls::Error::InvalidCertificate(_))) {
                return failed(&cause);
            }
            self.refuse(visit, "connect", "a bad certificate", "");
            failed(&format!("{cause}; {advice}"))
        })
    }
}

/// Connects an HTTP client to the target of one visit.
#[derive(Clone)]
pub(super) struct Connector {
    pub broker: Arc<Broker>,
    pub visit: Visit,
    pub is_secure: bool,
    /// Whether the sandbox's client speaks HTTP/2, which the server is then offered too.
    pub is_http2: bool,
}

impl Connector {
    pub fn into_client(self) -> Client {
        hyper_util::client::legacy::Client::builder(TokioExecutor::new()).http1_preserve_header_case(true).build(self)
    }

    async fn connect(self, uri: Uri) -> Result<Server, Failure> {
        let Self { broker, visit, is_secure, is_http2 } = self;
        let server = match is_secure && !visit.target.is_loopback() {
            true => broker.router.connect(&visit, true).await?,
            false => broker.router.connect_unverified(&visit).await?,
        };
        if !is_secure {
            return Ok(Server { stream: TokioIo::new(server), is_http2 });
        }
        let mut config = broker.vault.tls.clone();
        config.alpn_protocols =
            [&b"h2"[..], b"http/1.1"][usize::from(!is_http2)..].iter().map(|&it| it.into()).collect();
        let advice = "if its authority is your own, start veilfs with that in SSL_CERT_FILE";
        let server = broker.start_tls(server, config, (uri.host().unwrap_or_default(), &visit), advice).await?;
        let is_http2 = server.get_ref().1.alpn_protocol() == Some(b"h2");
        Ok(Server { stream: TokioIo::new(Box::new(server)), is_http2 })
    }
}

impl tower_service::Service<Uri> for Connector {
    type Response = Server;
    type Error = Failure;
    type Future = Later<Result<Server, Failure>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Failure>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        Box::pin(self.clone().connect(uri))
    }
}

/// A connection to a real host, in the form that hyper's client needs.
pub(super) struct Server {
    stream: TokioIo<Stream>,
    is_http2: bool,
}

impl Connection for Server {
    fn connected(&self) -> Connected {
        if self.is_http2 { Connected::new().negotiated_h2() } else { Connected::new() }
    }
}

impl hyper::rt::Read for Server {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, into: hyper::rt::ReadBufCursor) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, into)
    }
}

impl hyper::rt::Write for Server {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

#[derive(Debug)]
struct AnyCertificate(WebPkiSupportedAlgorithms);

type Checked = Result<HandshakeSignatureValid, rustls::Error>;

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(&self, _: &[u8], _: &CertificateDer, _: &DigitallySignedStruct) -> Checked {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(&self, _: &[u8], _: &CertificateDer, _: &DigitallySignedStruct) -> Checked {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
