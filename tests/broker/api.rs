//! An HTTP server that stands in for every provider. It speaks HTTP/1.1 and 2, with and without TLS, and takes a request
//! only if that holds one of the real keys.

use std::convert::Infallible;
use std::io::Write;
use std::path::PathBuf;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use http_body_util::BodyExt;
use hyper::body::{Bytes, Frame, Incoming};
use hyper::{HeaderMap, Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use sha1::Digest;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::{Notify, mpsc};

use crate::keys;

/// An answer with which each SDK is content.
pub const WELCOME: &str = "{\"id\":\"welcome\",\"username\":\"welcome\"}\n";

#[derive(Clone)]
pub struct Api(Arc<Shared>);

struct Shared {
    /// Each request as text, with Basic and the query decoded.
    seen: Mutex<Vec<String>>,
    /// The directory that has the repository `shop.git`.
    files: PathBuf,
    go_on: Notify,
}

/// A body that is sent frame by frame.
struct Frames(mpsc::Receiver<Frame<Bytes>>);

impl hyper::body::Body for Frames {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        self.0.poll_recv(cx).map(|frame| frame.map(Ok))
    }
}

impl Api {
    pub fn start(addresses: &[&str], [certificate, key]: &[String; 2], files: PathBuf) -> Self {
        let api = Self(Arc::new(Shared { seen: Mutex::default(), files, go_on: Notify::new() }));
        let chain = vec![CertificateDer::from_pem_slice(certificate.as_bytes()).unwrap()];
        let key = PrivateKeyDer::from_pem_slice(key.as_bytes()).unwrap();
        #[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds with a C compiler alone")]
        let mut tls = rustls::ServerConfig::builder().with_no_client_auth().with_single_cert(chain, key).unwrap();
        tls.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        let tls = tokio_rustls::TlsAcceptor::from(Arc::new(tls));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        for address in addresses {
            let listener = runtime.block_on(tokio::net::TcpListener::bind(address)).unwrap();
            let (api, tls) = (api.clone(), address.ends_with(":443").then(|| tls.clone()));
            runtime.spawn(async move {
                while let Ok((client, _)) = listener.accept().await {
                    client.set_nodelay(true).unwrap();
                    let (api, tls) = (api.clone(), tls.clone());
                    tokio::spawn(async move {
                        let service = hyper::service::service_fn(move |request| api.clone().answer(request));
                        let server = hyper_util::server::conn::auto::Builder::new(TokioExecutor::new());
                        let Some(tls) = tls else {
                            return server.serve_connection_with_upgrades(TokioIo::new(client), service).await;
                        };
                        server.serve_connection_with_upgrades(TokioIo::new(tls.accept(client).await?), service).await
                    });
                }
            });
        }
        std::thread::spawn(move || runtime.block_on(std::future::pending::<()>()));
        api
    }

    /// Returns the requests since the last call.
    pub fn take_seen(&self) -> Vec<String> {
        std::mem::take(&mut self.0.seen.lock())
    }

    /// Asserts that no request since the last look has held a real key.
    #[track_caller]
    pub fn assert_no_key(&self) {
        let seen = self.take_seen().concat();
        assert!(!keys().iter().any(|key| seen.contains(key)), "{seen}");
    }

    async fn answer(self, mut request: Request<Incoming>) -> Result<Response<Frames>, Infallible> {
        let header = |name: &str| request.headers().get(name).map_or("", |value| value.to_str().unwrap()).to_owned();
        let basic = header("authorization").strip_prefix("Basic ").map(|login| BASE64_STANDARD.decode(login).unwrap());
        let (socket_key, is_grpc) = (header("sec-websocket-key"), header("content-type") == "application/grpc");
        let uri = percent_encoding::percent_decode_str(&request.uri().to_string()).decode_utf8_lossy().into_owned();
        let basic = String::from_utf8(basic.unwrap_or_default()).unwrap();
        let seen = format!("{:?} {} {uri} {:?} {basic}", request.version(), request.method(), request.headers());
        self.0.seen.lock().push(seen.clone());
        let key = keys().into_iter().find(|key| seen.contains(key));

        let (sender, frames) = mpsc::channel(1);
        let mut response = Response::builder().header("content-type", "application/json");
        let mut parts: Vec<Vec<u8>> = Vec::new();
        let path = request.uri().path().to_owned();
        match (&*path, key) {
            ("/open", _) => parts.push("open\n".into()),
            (_, None) => response = response.status(401).header("www-authenticate", "Basic realm=\"test\""),
            (_, Some(key)) if is_grpc => {
                tokio::spawn(answer_calls(request.into_body(), key, sender));
                return Ok(Response::builder()
                    .header("content-type", "application/grpc")
                    .body(Frames(frames))
                    .unwrap());
            }
            ("/socket", Some(key)) => {
                tokio::spawn(answer_messages(hyper::upgrade::on(&mut request), key));
                let accept = sha1::Sha1::digest(socket_key + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11");
                response = response.status(101).header("connection", "upgrade").header("upgrade", "websocket");
                response = response.header("sec-websocket-accept", BASE64_STANDARD.encode(accept));
            }
            ("/empty", _) => response = response.header("content-encoding", "gzip"),
            ("/events" | "/messages", _) => {
                let mut first = "data: first\n\n";
                if path == "/messages" {
                    response = Response::builder().header("content-type", "application/connect+proto");
                    first = "\0\0\0\0\x05first";
                }
                tokio::spawn(async move {
                    let _ = sender.send(Frame::data(first.into())).await;
                    self.0.go_on.notified().await;
                    let last = if path == "/messages" { "\x02\0\0\0\x04last" } else { "data: last\n\n" };
                    let _ = sender.send(Frame::data(last.into())).await;
                });
                return Ok(response.body(Frames(frames)).unwrap());
            }
            ("/go-on", _) => self.0.go_on.notify_one(),
            ("/redirect", _) => response = response.status(307).header("location", "https://other.test/landed"),
            ("/body", _) => parts.push(request.into_body().collect().await.unwrap().to_bytes().into()),
            ("/echo" | "/split" | "/gzip" | "/brotli", Some(key)) => {
                let text = format!("is {key} {} {}\n", hex::encode(&key), BASE64_STANDARD.encode(&key)).into_bytes();
                response = response.header("x-echo", &key).header(format!("x-{key}"), "named");
                parts = match &*path {
                    "/split" => text.chunks(1).map(Vec::from).collect(),
                    "/gzip" => {
                        let mut packer = flate2::write::GzEncoder::new(Vec::new(), Default::default());
                        packer.write_all(&text.repeat(3000)).unwrap();
                        response = response.header("content-encoding", "gzip");
                        packer.finish().unwrap().chunks(100).map(Vec::from).collect()
                    }
                    "/brotli" => {
                        response = response.header("content-encoding", "br");
                        vec![text]
                    }
                    _ => {
                        response = response.header("content-length", text.len());
                        vec![text]
                    }
                };
            }
            (path, _) if path.starts_with("/shop.git/") => match std::fs::read(self.0.files.join(&path[1..])) {
                Ok(content) => parts.push(content),
                Err(_) => response = response.status(404),
            },
            _ => parts.extend(request.into_body().collect().await.map(|_| WELCOME.into())),
        }
        tokio::spawn(async move {
            for part in parts {
                let _ = sender.send(Frame::data(part.into())).await;
            }
        });
        Ok(response.body(Frames(frames)).unwrap())
    }
}

/// Answers each gRPC message with itself and the key, and ends with the key in a trailer.
async fn answer_calls(mut calls: Incoming, key: String, answers: mpsc::Sender<Frame<Bytes>>) {
    while let Some(Ok(frame)) = calls.frame().await {
        if let Some(message) = frame.data_ref().and_then(|data| data.get(5..)) {
            let length = (message.len() + 1 + key.len()) as u32;
            let answer = [&[0][..], &length.to_be_bytes(), message, b" ", key.as_bytes()].concat();
            let _ = answers.send(Frame::data(answer.into())).await;
        }
    }
    let trailers =
        [("grpc-status", "0"), ("x-echo", &key)].map(|(name, it)| (name.parse().unwrap(), it.parse().unwrap()));
    let _ = answers.send(Frame::trailers(HeaderMap::from_iter(trailers))).await;
}

/// Answers one short WebSocket message with itself and the key, which is split between two frames.
async fn answer_messages(upgrade: hyper::upgrade::OnUpgrade, key: String) -> std::io::Result<()> {
    let mut socket = TokioIo::new(upgrade.await.unwrap());
    let mut head = [0; 6];
    socket.read_exact(&mut head).await?;
    let mut text = vec![0; usize::from(head[1] & 0x7f)];
    socket.read_exact(&mut text).await?;
    text.iter_mut().zip(head[2..].iter().cycle()).for_each(|(byte, mask)| *byte ^= mask);
    let (first, rest) = ([&text, &b" "[..], &key.as_bytes()[..20]].concat(), &key.as_bytes()[20..]);
    let frames = [&[0x01, first.len() as u8], &first[..], &[0x80, rest.len() as u8], rest, &[0x88, 0]];
    socket.write_all(&frames.concat()).await?;
    socket.flush().await?;
    socket.read(&mut head).await.map(drop)
}
