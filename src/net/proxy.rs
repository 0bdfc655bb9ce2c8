//! The HTTP proxy for programs that follow the proxy variables.
//!
//! It opens a tunnel for each CONNECT request, which is how clients send HTTPS, and it passes plain HTTP requests on.
//! It decrypts nothing itself, but gives what is meant for a bound host to the broker.

use std::convert::Infallible;
use std::sync::Arc;

use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::ext::ReasonPhrase;
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Request, Response, StatusCode, Uri};
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::sync::watch;

use super::bridge::{Stream, relay, reset};
use super::capture::Capture;
use super::owner::Caller;
use super::route::{Body, Cause, Failure, Route, Router, Target, Visit, send};

/// What a client's connection is joined to once it has stopped speaking HTTP.
enum FarEnd {
    Stream(Stream),
    Upgrade(OnUpgrade),
    Broker,
}

/// Headers that concern only one connection, which a proxy must not pass on. Those that frame the body are not listed,
/// because hyper writes them anew.
const HOP_HEADERS: [&str; 6] =
    ["connection", "proxy-connection", "keep-alive", "proxy-authorization", "proxy-authenticate", "upgrade"];

struct Client {
    capture: Arc<Capture>,
    caller: Caller,
    /// The target of the latest request that was passed on.
    target: watch::Sender<Option<Target>>,
    tunnel: Mutex<Option<(OnUpgrade, FarEnd, Visit)>>,
}

pub(super) async fn serve(stream: TcpStream, capture: Arc<Capture>) {
    let Some(caller) = capture.caller_of(&stream).await else { return reset(&stream) };
    let client = Client { capture, caller, target: watch::Sender::default(), tunnel: Mutex::default() };
    tokio::select! {
        () = client.converse(stream) => {}
        () = withdrawn(&client.capture.router, client.target.subscribe()) => {}
    }
}

/// Returns once the latest of `targets` has been taken off the list.
async fn withdrawn(router: &Router, mut targets: watch::Receiver<Option<Target>>) {
    loop {
        let latest = targets.borrow_and_update().clone();
        tokio::select! {
            Some(()) = async { router.withdrawn(latest.as_ref()?).await; Some(()) } => return,
            _ = targets.changed() => {}
        }
    }
}

impl Client {
    async fn converse(&self, stream: TcpStream) {
        let service = hyper::service::service_fn(|request| async move {
            Ok::<_, Infallible>(self.answer(request).await.unwrap_or_else(explained))
        });
        let mut server = hyper::server::conn::http1::Builder::new();
        server.timer(TokioTimer::new()).half_close(true).preserve_header_case(true).auto_date_header(false);
        let _ = server.serve_connection(TokioIo::new(stream), service).with_upgrades().await;

        let Some((near, far, visit)) = self.tunnel.lock().take() else { return };
        let Ok(near) = near.await.map(TokioIo::new) else { return };
        match far {
            FarEnd::Stream(server) => relay(near, server).await,
            FarEnd::Broker => self.capture.intercept(Box::new(near), visit).await,
            FarEnd::Upgrade(upgrade) => {
                if let Ok(server) = upgrade.await {
                    relay(near, TokioIo::new(server)).await;
                }
            }
        }
    }

    async fn answer(&self, mut request: Request<Incoming>) -> Result<Response<Body>, Failure> {
        let router = &self.capture.router;
        let target = target(&request, router).map_err(|reason| {
            let host = request.uri().host().unwrap_or("a request with no host");
            router.refuse(host, "network.allow", reason, &self.caller)
        })?;
        router.check(&target, &self.caller)?;
        self.target.send_replace(Some(target.clone()));
        let (is_bound, is_tunnel) = (router.is_bound(&target), request.method() == Method::CONNECT);
        let visit = Visit { target, caller: self.caller.clone() };
        if let Some(broker) = self.capture.broker.clone().filter(|_| is_bound && !is_tunnel) {
            return Ok(broker.answer(request, visit).await);
        }
        let near = hyper::upgrade::on(&mut request);
        let (answer, far) = if is_bound {
            (Response::default(), Some(FarEnd::Broker))
        } else if is_tunnel {
            (Response::default(), Some(FarEnd::Stream(router.connect(&visit, true).await?)))
        } else {
            let route = router.open(&visit, Some("http")).await?;
            pass_on(request, route, &visit.target).await.map_err(|cause| Failure::unreachable(&visit.target, cause))?
        };
        *self.tunnel.lock() = far.map(|far| (near, far, visit));
        Ok(answer)
    }
}

fn target(request: &Request<Incoming>, router: &Router) -> Result<Target, &'static str> {
    const FORMS: &str = "this proxy takes CONNECT, and requests for a whole http:// URL";
    let uri = request.uri();
    let usual_port = match uri.scheme_str() {
        _ if request.method() == Method::CONNECT => None,
        Some("http") => Some(80),
        Some("https") => Some(443),
        _ => return Err(FORMS),
    };
    if request.method() == Method::TRACE {
        return Err("TRACE could bring back the credentials of an upstream proxy");
    }
    let port = uri.port_u16().or(usual_port).ok_or("CONNECT needs a port")?;
    let target = Target { machine: uri.host().unwrap_or_default().parse()?, port };
    // Some clients, such as axios, leave TLS to the proxy. Only the broker speaks it.
    if usual_port == Some(443) && !router.is_bound(&target) { Err(FORMS) } else { Ok(target) }
}

async fn pass_on(
    mut request: Request<Incoming>,
    route: Route,
    target: &Target,
) -> Result<(Response<Body>, Option<FarEnd>), Cause> {
    // The server is told the name that was checked, whatever the client's own header said.
    let host = if target.port == 80 { target.machine.to_string() } else { target.to_string() };
    let path = request.uri().path_and_query().map_or("/", |path| path.as_str()).to_owned();
    strip_hop_headers(request.headers_mut());
    request.headers_mut().insert(header::HOST, host.parse()?);
    let uri = Uri::builder().path_and_query(path);
    let (stream, uri) = match route {
        Route::Direct(server) => (server, uri),
        Route::Upstream(proxy, credentials) => {
            request.headers_mut().extend(credentials.map(|value| (header::PROXY_AUTHORIZATION, value)));
            (proxy, uri.scheme("http").authority(host))
        }
    };
    *request.uri_mut() = uri.build()?;
    let mut response = send(stream, request).await?;
    strip_hop_headers(response.headers_mut());
    let switched = response.status() == StatusCode::SWITCHING_PROTOCOLS;
    let far = switched.then(|| FarEnd::Upgrade(hyper::upgrade::on(&mut response)));
    Ok((response.map(|body| body.map_err(Cause::from).boxed_unsync()), far))
}

/// Removes the headers that must not be passed on. An upgrade is kept only if it is to WebSocket, because after an
/// upgrade to HTTP/2 a client could name other hosts without the proxy seeing it. Returns whether one is kept.
pub(crate) fn strip_hop_headers(headers: &mut HeaderMap) -> bool {
    let websocket = headers.get(header::UPGRADE).is_some_and(|to| to.as_bytes().eq_ignore_ascii_case(b"websocket"));
    for name in HOP_HEADERS {
        headers.remove(name);
    }
    if websocket {
        headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
        headers.insert(header::UPGRADE, HeaderValue::from_static("websocket"));
    }
    websocket
}

/// Turns a failure into a response. The reason goes in the status line as well as the body, since most clients show
/// only the status line of a failed CONNECT.
fn explained(failure: Failure) -> Response<Body> {
    let mut response = Response::new(Full::from(format!("{failure}\n")).map_err(Cause::from).boxed_unsync());
    *response.status_mut() = failure.status();
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
    if let Ok(reason) = ReasonPhrase::try_from(failure.to_string()) {
        response.extensions_mut().insert(reason);
    }
    response
}
