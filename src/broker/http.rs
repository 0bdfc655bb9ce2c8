//! Serves one client's HTTP connection to a bound host.
//!
//! The client may speak HTTP/1.1 or 2, with or without TLS. Each request is judged by itself and goes to the one host that
//! the connection was made to. A redirect is given to the client like any other answer, and never followed.

use std::convert::Infallible;
use std::error::Error;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::header::{self, HeaderValue};
use hyper::{Request, Response, StatusCode, Version};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncBufReadExt, BufReader};

use super::request::{self, Refusal};
use super::upstream::{Client, Connector};
use super::{Broker, reply, websocket};
use crate::net::{Body, Cause, Failure, Stream, Visit, strip_hop_headers};

/// The first byte of a TLS handshake.
const HANDSHAKE: u8 = 0x16;
/// How long a client has to begin. One for MySQL or SMTP would wait for ever for the server to do so.
const SILENCE: Duration = Duration::from_secs(20);
/// How long the body of a refused request is waited for.
const DRAIN_TIME: Duration = Duration::from_secs(2);
const METHODS: [&str; 9] = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "TRACE", "CONNECT"];

pub(super) async fn serve(broker: Arc<Broker>, client: Stream, visit: Visit) {
    let mut client = BufReader::new(client);
    let Ok(start) = tokio::time::timeout(SILENCE, client.fill_buf()).await else {
        // On a port of the web, this is only a client that has connected ahead of time.
        if !matches!(visit.target.port, 80 | 443) {
            broker.refuse(&visit, "connect", "a protocol that the broker does not speak", "");
        }
        return;
    };
    let Ok([first, ..]) = start else { return };
    let (is_secure, mut client) = (*first == HANDSHAKE, Box::new(client) as Stream);
    if is_secure {
        let Some(decrypted) = broker.accept_tls(client, &visit, &["h2", "http/1.1", "http/1.0"]).await else { return };
        client = decrypted;
    }
    let conversation = Conversation::new(broker, visit, is_secure);
    let service = hyper::service::service_fn(move |request| {
        let answer = conversation.clone().answer(request);
        async { Ok::<_, Infallible>(answer.await) }
    });
    let mut server = hyper_util::server::conn::auto::Builder::new(TokioExecutor::new());
    server.http1().preserve_header_case(true).auto_date_header(false);
    server.http2().auto_date_header(false).max_header_list_size(256 << 10);
    let _ = server.serve_connection_with_upgrades(TokioIo::new(client), service).await;
}

pub(super) struct Conversation {
    broker: Arc<Broker>,
    visit: Visit,
    is_secure: bool,
    upstream: OnceLock<Client>,
}

impl Conversation {
    pub fn new(broker: Arc<Broker>, visit: Visit, is_secure: bool) -> Arc<Self> {
        Arc::new(Self { broker, visit, is_secure, upstream: OnceLock::new() })
    }

    pub async fn answer(self: Arc<Self>, request: Request<Incoming>) -> Response<Body> {
        self.pass_on(request).await.unwrap_or_else(explained)
    }

    async fn pass_on(&self, mut request: Request<Incoming>) -> Result<Response<Body>, Failure> {
        let Self { broker, visit, is_secure, .. } = self;
        let op = METHODS.into_iter().find(|&method| request.method() == method).unwrap_or("request");
        let is_http2 = request.version() == Version::HTTP_2;
        let near = strip_hop_headers(request.headers_mut()).then(|| hyper::upgrade::on(&mut request));
        let (mut head, mut body) = request.into_parts();
        let used = match request::prepare(&mut head, &broker.vault.credentials, &visit.target, *is_secure) {
            Ok(used) => used,
            Err(Refusal { rule, reason }) => {
                let refusal = broker.refuse(visit, op, &rule, &reason);
                // A client that is answered while it still sends may report a broken stream, and not the reason.
                let _ = tokio::time::timeout(DRAIN_TIME, async { while let Some(Ok(_)) = body.frame().await {} }).await;
                return Err(refusal);
            }
        };
        let scrubber = &broker.vault.scrubber;
        if scrubber.is_some() {
            reply::ask_for_readable(&mut head.headers);
        }
        let connector = || Connector { broker: broker.clone(), visit: visit.clone(), is_secure: *is_secure, is_http2 };
        let upstream = self.upstream.get_or_init(|| connector().into_client());

        let mut uses = Uses { conversation: self, op, names: used, status: None };
        let mut response = upstream.request(Request::from_parts(head, body)).await.map_err(|error| {
            let causes = || std::iter::successors(Some(&error as &dyn Error), |&cause| cause.source());
            if error.is_connect() {
                uses.names.clear();
            }
            // Only the outermost causes are hyper's own words. One further in can quote what the server sent.
            let known = causes().find_map(|cause| cause.downcast_ref::<Failure>()).cloned();
            known.unwrap_or_else(|| Failure::unreachable(&visit.target, causes().take(2).last().unwrap_or(&error)))
        })?;
        uses.status = Some(response.status());
        drop(uses);

        let is_websocket = strip_hop_headers(response.headers_mut());
        let unreadable =
            |cause| Failure::Unreachable(format!("not passing on the answer of {}: {cause}", visit.target));
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            let near =
                near.filter(|_| is_websocket).ok_or_else(|| unreadable("it leaves HTTP for another protocol"))?;
            tokio::spawn(websocket::relay(near, hyper::upgrade::on(&mut response), scrubber.clone()));
        }
        // An offer of HTTP/3 would lead the client past the broker.
        response.headers_mut().remove(header::ALT_SVC);
        *response.version_mut() = Version::HTTP_11;
        match scrubber {
            Some(scrubber) => reply::scrubbed(response, scrubber).map_err(unreadable),
            None => Ok(response.map(|body| body.map_err(Cause::from).boxed_unsync())),
        }
    }
}

/// The secrets that a request has taken with it. They are logged when this is dropped, so that a client cannot keep a use
/// out of the log by hanging up before the answer.
struct Uses<'a> {
    conversation: &'a Conversation,
    op: &'static str,
    names: Vec<&'a str>,
    status: Option<StatusCode>,
}

impl Drop for Uses<'_> {
    fn drop(&mut self) {
        let Conversation { broker, visit, .. } = self.conversation;
        let status = self.status.as_ref().map_or("unanswered", StatusCode::as_str);
        self.names.iter().for_each(|name| broker.record_use(visit, self.op, name, status));
    }
}

/// Turns a failure into a response. The body has the message in both places from which SDKs take one to show.
fn explained(failure: Failure) -> Response<Body> {
    let message = failure.to_string();
    let body = serde_json::json!({ "message": message, "error": { "message": message } }).to_string() + "\n";
    let mut response = Response::new(Full::from(body).map_err(Cause::from).boxed_unsync());
    *response.status_mut() = failure.status();
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}
