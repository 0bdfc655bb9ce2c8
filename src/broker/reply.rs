//! Passes a server's HTTP reply on as it arrives, with the real values taken out of its headers, body and trailers.
//!
//! A reply that cannot be read cannot be scrubbed. So the server is asked for gzip at most, which is unpacked here, and a
//! reply in any other encoding is not passed on.

use std::io::Write;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bstr::ByteSlice;
use flate2::write::MultiGzDecoder;
use http_body_util::BodyExt;
use hyper::Response;
use hyper::body::{Body as _, Bytes, Frame, Incoming};
use hyper::header::{self, HeaderMap, HeaderValue};

use super::scrub::{Scrubber, Scrubbing};
use crate::net::{Body, Cause};

/// At most this much gzip is unpacked in one step. It can grow a thousand times.
const PACKED_STEP: usize = 8 << 10;
/// The flags of the last message in gRPC-Web and in Connect. No other flag leaves a message readable.
const END_FLAGS: u8 = 0x80 | 0x02;

/// Changes a request's headers so that the reply will be one that can be scrubbed.
pub(super) fn ask_for_readable(headers: &mut HeaderMap) {
    let takes_gzip = headers.get_all(header::ACCEPT_ENCODING).iter().any(|list| list.as_bytes().contains_str("gzip"));
    let encoding = if takes_gzip && !headers.contains_key(header::RANGE) { "gzip" } else { "identity" };
    headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static(encoding));
    headers.remove(header::SEC_WEBSOCKET_EXTENSIONS);
    for name in ["grpc-accept-encoding", "connect-accept-encoding"] {
        if let Some(list) = headers.get_mut(name) {
            *list = HeaderValue::from_static("identity");
        }
    }
}

pub(super) fn scrubbed(response: Response<Incoming>, scrubber: &Arc<Scrubber>) -> Result<Response<Body>, &'static str> {
    let (mut head, body) = response.into_parts();
    head.extensions.remove::<hyper::ext::ReasonPhrase>();
    scrub_headers(&mut head.headers, scrubber);
    if body.is_end_stream() {
        return Ok(Response::from_parts(head, body.map_err(Cause::from).boxed_unsync()));
    }
    let codings = |name, plain: &[u8]| {
        let all = head.headers.get_all(name).iter().flat_map(|list| list.as_bytes().split_str(","));
        all.map(|coding| coding.trim().to_ascii_lowercase())
            .filter(|it| !it.is_empty() && it != plain)
            .collect::<Vec<_>>()
    };
    let is_packed = match (
        &codings(header::CONTENT_ENCODING, b"identity")[..],
        codings(header::TRANSFER_ENCODING, b"chunked").len(),
    ) {
        ([], 0) => false,
        ([coding], 0) if coding == b"gzip" || coding == b"x-gzip" => true,
        _ => return Err("it is in an encoding that was not asked for, and cannot be searched for secrets"),
    };
    if is_packed {
        head.headers.remove(header::CONTENT_ENCODING);
        head.headers.remove(header::CONTENT_LENGTH);
    }
    let kind = head.headers.get(header::CONTENT_TYPE).map_or(&[][..], HeaderValue::as_bytes);
    let is_grpc = kind.starts_with(b"application/grpc") && !kind.starts_with(b"application/grpc-web-text");
    let has_messages = is_grpc || kind.starts_with(b"application/connect+");
    let body = Scrubbed {
        source: Some(body),
        unread: Bytes::new(),
        has_begun: false,
        unpacker: is_packed.then(|| MultiGzDecoder::new(Vec::new())),
        messages: has_messages.then(Messages::default),
        scrubbing: Scrubbing::new(scrubber.clone()),
        trailers: None,
    };
    Ok(Response::from_parts(head, body.boxed_unsync()))
}

fn scrub_headers(headers: &mut HeaderMap, scrubber: &Scrubber) {
    let named: Vec<_> = headers.keys().filter(|name| scrubber.is_in_name(name.as_str())).cloned().collect();
    named.into_iter().for_each(|name| drop(headers.remove(name)));
    for value in headers.values_mut() {
        let mut text = value.as_bytes().to_vec();
        if scrubber.scrub(&mut text) {
            *value = HeaderValue::from_bytes(&text).unwrap_or(HeaderValue::from_static(""));
        }
    }
}

struct Scrubbed {
    /// The server's body, until it has ended.
    source: Option<Incoming>,
    /// What has come from the server and is yet to be scrubbed.
    unread: Bytes,
    has_begun: bool,
    unpacker: Option<MultiGzDecoder<Vec<u8>>>,
    messages: Option<Messages>,
    scrubbing: Scrubbing,
    trailers: Option<HeaderMap>,
}

impl Scrubbed {
    /// Scrubs the next part of what is unread.
    fn step(&mut self) -> Result<Vec<u8>, Cause> {
        let most = if self.unpacker.is_some() { PACKED_STEP } else { usize::MAX };
        let mut piece = self.unread.split_to(self.unread.len().min(most));
        let is_last = self.source.is_none() && self.unread.is_empty();
        self.has_begun |= !piece.is_empty();
        // Some servers call an empty body gzip.
        if let Some(unpacker) = self.unpacker.as_mut().filter(|_| self.has_begun) {
            unpacker.write_all(&piece)?;
            if is_last {
                unpacker.try_finish()?
            } else {
                unpacker.flush()?
            }
            piece = std::mem::take(unpacker.get_mut()).into();
        }
        let mut out = Vec::new();
        match &mut self.messages {
            Some(messages) => messages.push(&piece, &mut self.scrubbing, &mut out)?,
            None => self.scrubbing.push(&piece, is_last, &mut out),
        }
        Ok(out)
    }
}

impl hyper::body::Body for Scrubbed {
    type Data = Bytes;
    type Error = Cause;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Option<Result<Frame<Bytes>, Cause>>> {
        let this = &mut *self;
        loop {
            if this.unread.is_empty() {
                let Some(source) = &mut this.source else {
                    return Poll::Ready(this.trailers.take().map(|trailers| Ok(Frame::trailers(trailers))));
                };
                let frame = ready!(Pin::new(&mut *source).poll_frame(cx)).transpose()?;
                if source.is_end_stream() || !frame.as_ref().is_some_and(Frame::is_data) {
                    this.source = None;
                }
                match frame.map(Frame::into_data) {
                    Some(Ok(data)) => this.unread = data,
                    Some(Err(frame)) => this.trailers = frame.into_trailers().ok(),
                    None => {}
                }
                this.trailers.iter_mut().for_each(|trailers| scrub_headers(trailers, this.scrubbing.scrubber()));
            }
            let out = this.step()?;
            if !out.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(out.into()))));
            }
        }
    }
}

/// Follows the messages in a body of gRPC or Connect. The end of one is never held back, since the server may be waiting
/// for the client's answer to it.
#[derive(Default)]
struct Messages {
    /// What has come of the next message's prefix, which is a byte of flags and four of length.
    prefix: Vec<u8>,
    left: usize,
}

impl Messages {
    fn push(&mut self, mut piece: &[u8], scrubbing: &mut Scrubbing, out: &mut Vec<u8>) -> Result<(), Cause> {
        while !piece.is_empty() {
            let wanted = if self.left > 0 { self.left } else { 5 - self.prefix.len() };
            let part;
            (part, piece) = piece.split_at(wanted.min(piece.len()));
            if self.left > 0 {
                self.left -= part.len();
            } else {
                self.prefix.extend(part);
                if let [flags, a, b, c, d] = self.prefix[..] {
                    if flags & !END_FLAGS != 0 {
                        return Err("a compressed gRPC message cannot be searched for secrets".into());
                    }
                    self.left = u32::from_be_bytes([a, b, c, d]) as usize;
                    self.prefix.clear();
                }
            }
            scrubbing.push(part, self.left == 0 && self.prefix.is_empty(), out);
        }
        Ok(())
    }
}
