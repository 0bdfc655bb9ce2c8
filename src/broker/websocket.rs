//! Carries a WebSocket after its handshake, and takes the real values out of the server's messages.
//!
//! The client's frames pass as they are. Compression was taken out of the handshake, so the server's are plain text.

use std::io;
use std::sync::Arc;

use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};

use super::scrub::{Scrubber, Scrubbing};

const FINAL: u8 = 0x80;
const EXTENSIONS: u8 = 0x70;
const CONTROL: u8 = 0x08;
const MASKED: u8 = 0x80;
/// A longer frame is passed on as several, which means the same to a client.
const MAX_PIECE: u64 = 1 << 20;

pub(super) async fn relay(client: OnUpgrade, server: OnUpgrade, scrubber: Option<Arc<Scrubber>>) {
    let (Ok(client), Ok(server)) = (client.await.map(TokioIo::new), server.await.map(TokioIo::new)) else { return };
    let Some(scrubber) = scrubber else { return crate::net::relay(client, server).await };
    let ((mut from_client, mut to_client), (from_server, mut to_server)) =
        (tokio::io::split(client), tokio::io::split(server));
    let outward = async {
        let _ = tokio::io::copy(&mut from_client, &mut to_server).await;
        let _ = to_server.shutdown().await;
        std::future::pending::<()>().await;
    };
    tokio::select! {
        () = outward => {}
        _ = pass_frames(BufReader::new(from_server), &mut to_client, Scrubbing::new(scrubber)) => {}
    }
    let _ = to_client.shutdown().await;
}

async fn pass_frames(
    mut server: impl AsyncRead + Unpin,
    mut client: impl AsyncWrite + Unpin,
    mut message: Scrubbing,
) -> io::Result<()> {
    loop {
        let [mut kind, length] = server.read_u16().await?.to_be_bytes();
        let is_control = kind & CONTROL != 0;
        if kind & EXTENSIONS != 0 || length & MASKED != 0 || is_control && length > 125 {
            return Err(io::Error::other("a frame cannot be searched for secrets"));
        }
        let mut left = match length {
            126 => server.read_u16().await?.into(),
            127 => server.read_u64().await?,
            short => short.into(),
        };
        loop {
            let mut piece = vec![0; left.min(MAX_PIECE) as usize];
            server.read_exact(&mut piece).await?;
            left -= piece.len() as u64;
            let its_kind = if left > 0 { kind & !FINAL } else { kind };
            if is_control {
                message.scrubber().scrub(&mut piece);
            } else {
                message.push(&std::mem::take(&mut piece), its_kind & FINAL != 0, &mut piece);
            }
            client.write_all(&frame(its_kind, &piece)).await?;
            client.flush().await?;
            if left == 0 {
                break;
            }
            // The further pieces are continuations, whose opcode is 0.
            kind &= FINAL;
        }
    }
}

fn frame(kind: u8, payload: &[u8]) -> Vec<u8> {
    match payload.len() {
        length @ ..126 => [&[kind, length as u8], payload].concat(),
        length @ ..0x10000 => [&[kind, 126], &(length as u16).to_be_bytes(), payload].concat(),
        length => [&[kind, 127][..], &(length as u64).to_be_bytes(), payload].concat(),
    }
}
