//! The HTTP proxy through which a sandbox reaches the listed hosts.
//!
//! It opens a tunnel for each CONNECT request, which is how clients send HTTPS, and it passes plain HTTP requests on.
//! It never decrypts anything.

use std::convert::Infallible;
use std::sync::Arc;

use http_body_util::{Either, Empty, Full};
use hyper::body::{Body, Bytes, Incoming};
use hyper::ext::ReasonPhrase;
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Request, Response, StatusCode, Uri};
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;
use tokio::net::TcpStream;

use super::bridge::relay;
use super::route::{Failure, Route, Router, Target};

type Answer = Response<Either<Incoming, Full<Bytes>>>;

/// What a client's connection is joined to once it has stopped speaking HTTP.
enum FarEnd {
    Socket(TcpStream),
    Upgrade(OnUpgrade),
}

/// Headers that concern only one connection, which a proxy must not pass on. Those that frame the body are not listed,
/// because hyper writes them anew.
const HOP_HEADERS: [&str; 6] =
    ["connection", "proxy-connection", "keep-alive", "proxy-authorization", "proxy-authenticate", "upgrade"];

pub(super) async fn serve(client: TcpStream, router: Arc<Router>) {
    let tunnel = Mutex::new(None);
    let service = hyper::service::service_fn(|mut request: Request<Incoming>| {
        let (router, tunnel) = (&router, &tunnel);
        async move {
            let near = hyper::upgrade::on(&mut request);
            let (answer, far) = answer(request, router).await.unwrap_or_else(|failure| (explained(failure), None));
            *tunnel.lock() = far.map(|far| (near, far));
            Ok::<_, Infallible>(answer)
        }
    });
    let mut server = hyper::server::conn::http1::Builder::new();
    server.timer(TokioTimer::new()).half_close(true).preserve_header_case(true).auto_date_header(false);
    let _ = server.serve_connection(TokioIo::new(client), service).with_upgrades().await;

    let Some((near, far)) = tunnel.into_inner() else { return };
    let Ok(near) = near.await.map(TokioIo::new) else { return };
    match far {
        FarEnd::Socket(server) => relay(near, server).await,
        FarEnd::Upgrade(upgrade) => {
            if let Ok(server) = upgrade.await {
                relay(near, TokioIo::new(server)).await;
            }
        }
    }
}

async fn answer(request: Request<Incoming>, router: &Router) -> Result<(Answer, Option<FarEnd>), Failure> {
    let target = target(&request).map_err(|reason| {
        router.refuse(request.uri().host().unwrap_or("a request with no host"), "network.allow", reason)
    })?;
    let route = router.open(&target).await?;
    let result = if target.tunnel { tunnel(route, &target).await } else { pass_on(request, route, &target).await };
    result.map_err(|cause| Failure::Unreachable(format!("cannot reach {target}: {cause}")))
}

fn target(request: &Request<Incoming>) -> Result<Target, &'static str> {
    let uri = request.uri();
    let tunnel = request.method() == Method::CONNECT;
    if !tunnel && uri.scheme_str() != Some("http") {
        return Err("this proxy takes CONNECT, and requests for a whole http:// URL");
    }
    if request.method() == Method::TRACE {
        return Err("TRACE could bring back the credentials of an upstream proxy");
    }
    let port = uri.port_u16().or((!tunnel).then_some(80)).ok_or("CONNECT needs a port")?;
    Ok(Target { machine: uri.host().unwrap_or_default().parse()?, port, tunnel })
}

type Outcome = Result<(Answer, Option<FarEnd>), Box<dyn std::error::Error + Send + Sync>>;

async fn tunnel(route: Route, target: &Target) -> Outcome {
    let far = match route {
        Route::Direct(server) => FarEnd::Socket(server),
        Route::Upstream(proxy, credentials) => {
            let mut request = Request::connect(target.to_string()).header(header::HOST, target.to_string());
            if let Some(credentials) = credentials {
                request = request.header(header::PROXY_AUTHORIZATION, credentials);
            }
            let response = send(proxy, request.body(Empty::<Bytes>::new())?).await?;
            if !response.status().is_success() {
                return Err(format!("the upstream proxy answered {}", response.status()).into());
            }
            FarEnd::Upgrade(hyper::upgrade::on(response))
        }
    };
    Ok((Response::new(Either::Right(Full::default())), Some(far)))
}

async fn pass_on(mut request: Request<Incoming>, route: Route, target: &Target) -> Outcome {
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
    Ok((response.map(Either::Left), far))
}

async fn send<B>(stream: TcpStream, request: Request<B>) -> hyper::Result<Response<Incoming>>
where
    B: Body<Data = Bytes, Error: Into<Box<dyn std::error::Error + Send + Sync>>> + Send + 'static,
{
    let mut client = hyper::client::conn::http1::Builder::new();
    let (mut sender, connection) =
        client.preserve_header_case(true).title_case_headers(true).handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection.with_upgrades());
    sender.send_request(request).await
}

/// Removes the headers that must not be passed on. An upgrade is kept only if it is to WebSocket, because after an
/// upgrade to HTTP/2 a client could name other hosts without the proxy seeing it.
fn strip_hop_headers(headers: &mut HeaderMap) {
    let websocket = headers.get(header::UPGRADE).is_some_and(|to| to.as_bytes().eq_ignore_ascii_case(b"websocket"));
    for name in HOP_HEADERS {
        headers.remove(name);
    }
    if websocket {
        headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
        headers.insert(header::UPGRADE, HeaderValue::from_static("websocket"));
    }
}

/// Turns a failure into a response. The reason goes in the status line as well as the body, since most clients show
/// only the status line of a failed CONNECT.
fn explained(failure: Failure) -> Answer {
    let (status, text) = match failure {
        Failure::Refused(text) => (StatusCode::FORBIDDEN, format!("veilfs: {text}")),
        Failure::Unreachable(text) => (StatusCode::BAD_GATEWAY, format!("veilfs: {text}")),
    };
    let mut response = Response::new(Either::Right(Full::from(format!("{text}\n"))));
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
    if let Ok(reason) = ReasonPhrase::try_from(text) {
        response.extensions_mut().insert(reason);
    }
    response
}
