//! Logs in to PostgreSQL in a client's place.
//!
//! When the server asks for a password, the broker asks the client for one as plain text. If that is a placeholder, it
//! answers the server with the real password, and otherwise with what the client gave. From then on it only copies bytes.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bstr::ByteSlice;
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{ChannelBinding, SCRAM_SHA_256, ScramSha256};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::credential::Credential;
use super::database_url::{Login, Tls};
use super::{Broker, upstream};
use crate::net::{Failure, Stream, Visit, relay};
use crate::policy::broker::Slot;

/// A client's first message starts with one of these numbers, or else with the protocol's version.
const CANCEL: [u8; 4] = 80877102u32.to_be_bytes();
const START_TLS: [u8; 4] = 80877103u32.to_be_bytes();
const START_GSS: [u8; 4] = 80877104u32.to_be_bytes();

/// The steps of a login, as the server numbers them.
const ACCEPTED: u32 = 0;
const PLAIN: u32 = 3;
const MD5: u32 = 5;
const SASL: u32 = 10;
const SASL_CONTINUE: u32 = 11;
const SASL_FINAL: u32 = 12;

/// No message of a login is longer than this.
const MAX_MESSAGE: usize = 64 << 10;
const LOGIN_TIME: Duration = Duration::from_secs(60);

pub(super) async fn serve(broker: Arc<Broker>, client: Stream, visit: Visit) {
    let log_in = async {
        let (mut client, startup) = greet(&broker, client, &visit).await?;
        match (Session { broker: &broker, visit: &visit, client: &mut client }).log_in(&startup).await {
            Ok(server) => return Some((client, server)),
            Err(failure) => {
                let fields = format!("SFATAL\0VFATAL\0C08004\0M{failure}\0\0");
                let _ = send(&mut client, b"E", fields.as_bytes()).await;
            }
        }
        None
    };
    if let Ok(Some((client, server))) = tokio::time::timeout(LOGIN_TIME, log_in).await {
        relay(client, server).await;
    }
}

/// Grants the client TLS if it wants that, and returns its first real message.
async fn greet(broker: &Broker, mut client: Stream, visit: &Visit) -> Option<(Stream, Vec<u8>)> {
    // Each kind of encryption can be asked for once.
    for _ in 0..3 {
        let message = receive_body(&mut client).await.ok()?;
        if message == START_TLS {
            client.write_all(b"S").await.ok()?;
            client = broker.accept_tls(client, visit, &["postgresql"]).await?;
        } else if message == START_GSS {
            client.write_all(b"N").await.ok()?;
        } else {
            return Some((client, message));
        }
    }
    None
}

struct Session<'a> {
    broker: &'a Broker,
    visit: &'a Visit,
    client: &'a mut Stream,
}

impl<'a> Session<'a> {
    fn failed(&self) -> impl Fn(io::Error) -> Failure + use<'a> {
        let target = &self.visit.target;
        move |cause| Failure::unreachable(target, cause)
    }

    /// Returns the connection to the server, once the client has been told how the login went.
    async fn log_in(mut self, startup: &[u8]) -> Result<Stream, Failure> {
        let (broker, visit, failed) = (self.broker, self.visit, self.failed());
        let fields: Vec<&[u8]> = startup.get(4..).unwrap_or_default().split_str("\0").collect();
        // As on the server, an empty name ends the list, and the last entry of a name counts.
        let entries = fields.as_chunks().0.iter().take_while(|[name, _]| !name.is_empty());
        let user = entries.filter(|[name, _]| *name == b"user").last().map_or(&[][..], |[_, user]| user);
        let mut logins: Vec<&Credential> =
            broker.bound_to(&visit.target).filter(|it| it.bound.send.contains(&Slot::Postgres)).collect();
        let is_for_user = |it: &Credential| it.bound.login.user.as_ref().is_none_or(|own| own == user);
        logins.sort_by_key(|it| !is_for_user(it));
        let (mut server, is_known) =
            self.connect(logins.first().map_or(&Login::default(), |it| &it.bound.login)).await?;
        send(&mut server, b"", startup).await.map_err(&failed)?;
        if startup.starts_with(&CANCEL) {
            return Ok(server);
        }

        let (mut kind, mut message) = receive(&mut server).await.map_err(&failed)?;
        // The server first says so if it knows only an older version of the protocol.
        if kind == b'v' {
            send(self.client, b"v", &message).await.map_err(&failed)?;
            (kind, message) = receive(&mut server).await.map_err(&failed)?;
        }
        if kind == b'R' && step(&message).0 != ACCEPTED {
            let given = self.ask_password().await.map_err(&failed)?;
            let meant: Vec<_> = logins.into_iter().filter(|it| it.placeholders.contains(&given)).collect();
            let secret = meant.first().map(|it| (&it.bound, is_for_user(it)));
            if let Some((secret, is_for_user)) = secret {
                let refuse = |reason| {
                    let (name, rule) = (&secret.name, format!("secrets.{}", secret.name));
                    Err(broker.refuse(visit, "login", &rule, &format!("{name} {reason}")))
                };
                if !is_for_user {
                    return refuse("is the password of another user");
                } else if !is_known && step(&message).0 != SASL {
                    return refuse("is not sent without TLS unless the server uses SCRAM");
                }
            }
            let password = secret.map_or(&*given, |(secret, _)| secret.value.expose());
            let outcome = authenticate(&mut server, &message, user, password).await;
            if let Some((secret, _)) = secret {
                let word = if matches!(outcome, Ok((b'R', _))) { "accepted" } else { "rejected" };
                broker.record_use(visit, "login", &secret.name, word);
            }
            (kind, message) = outcome.map_err(&failed)?;
            broker.vault.scrubber.iter().for_each(|scrubber| _ = scrubber.scrub(&mut message));
        }
        send(self.client, &[kind], &message).await.map_err(&failed)?;
        Ok(server)
    }

    /// Returns the connection to the server, and whether that is known to be the right one: by its certificate, or by its
    /// process on this machine.
    async fn connect(&mut self, login: &Login) -> Result<(Stream, bool), Failure> {
        let (broker, visit, failed) = (self.broker, self.visit, self.failed());
        let (mut server, is_local) = (broker.router.connect_unverified(visit).await?, visit.target.is_loopback());
        if login.tls == Tls::Off {
            return Ok((server, is_local));
        }
        send(&mut server, b"", &START_TLS).await.map_err(&failed)?;
        match server.read_u8().await.map_err(&failed)? {
            b'S' => {}
            b'N' if login.tls == Tls::Preferred => return Ok((server, is_local)),
            _ => return Err(failed(io::Error::other("the server does not offer TLS"))),
        }
        let config = if is_local && login.tls < Tls::Verified {
            upstream::trusting_anyone()
        } else if login.roots.is_empty() {
            broker.vault.tls.clone()
        } else {
            upstream::trusting(login.roots.iter())
        };
        let advice = "add the file of the server's authority to the real URL, as sslrootcert=FILE";
        let server = broker.start_tls(server, config, (&visit.target.machine.to_string(), visit), advice).await?;
        Ok((Box::new(server), true))
    }

    async fn ask_password(&mut self) -> io::Result<Vec<u8>> {
        send(self.client, b"R", &PLAIN.to_be_bytes()).await?;
        let (kind, mut password) = receive(self.client).await?;
        let is_password = kind == b'p' && password.pop() == Some(0);
        is_password.then_some(password).ok_or_else(|| io::Error::other("the client gave no password"))
    }
}

/// Answers the server's `challenge`, and returns its verdict, which is an acceptance or an error.
async fn authenticate(
    server: &mut Stream,
    challenge: &[u8],
    user: &[u8],
    password: &[u8],
) -> io::Result<(u8, Vec<u8>)> {
    match step(challenge) {
        (PLAIN, _) => send(server, b"p", &[password, b"\0"].concat()).await?,
        (MD5, &[a, b, c, d]) => send(server, b"p", (md5_hash(user, password, [a, b, c, d]) + "\0").as_bytes()).await?,
        (SASL, offered) if offered.split_str("\0").any(|name| name == SCRAM_SHA_256.as_bytes()) => {
            let mut scram = ScramSha256::new(password, ChannelBinding::unsupported());
            let length = (scram.message().len() as u32).to_be_bytes();
            send(server, b"p", &[SCRAM_SHA_256.as_bytes(), b"\0", &length, scram.message()].concat()).await?;
            for expected in [SASL_CONTINUE, SASL_FINAL] {
                let (kind, message) = receive(server).await?;
                match (kind, step(&message)) {
                    (b'E', _) => return Ok((kind, message)),
                    (b'R', (SASL_CONTINUE, data)) if expected == SASL_CONTINUE => {
                        scram.update(data)?;
                        send(server, b"p", scram.message()).await?;
                    }
                    (b'R', (SASL_FINAL, data)) if expected == SASL_FINAL => scram.finish(data)?,
                    _ => return Err(io::Error::other("the server did not prove that it knows the password")),
                }
            }
        }
        _ => return Err(io::Error::other("the server wants a kind of login other than SCRAM, MD5 or a password")),
    }
    match receive(server).await? {
        (b'R', message) if step(&message).0 != ACCEPTED => Err(io::Error::other("the server asked twice")),
        verdict => Ok(verdict),
    }
}

/// Splits a message of the login into the number of its step and its data.
fn step(message: &[u8]) -> (u32, &[u8]) {
    message.split_first_chunk().map_or((u32::MAX, &[]), |(number, data)| (u32::from_be_bytes(*number), data))
}

/// Sends a message. `kind` is one letter, or empty for a client's first message.
async fn send(stream: &mut Stream, kind: &[u8], body: &[u8]) -> io::Result<()> {
    stream.write_all(&[kind, &(body.len() as u32 + 4).to_be_bytes(), body].concat()).await?;
    stream.flush().await
}

async fn receive(stream: &mut Stream) -> io::Result<(u8, Vec<u8>)> {
    Ok((stream.read_u8().await?, receive_body(stream).await?))
}

async fn receive_body(stream: &mut Stream) -> io::Result<Vec<u8>> {
    let length = (stream.read_u32().await? as usize).checked_sub(4).filter(|&length| length <= MAX_MESSAGE);
    let mut body = vec![0; length.ok_or_else(|| io::Error::other("it does not speak PostgreSQL's protocol"))?];
    stream.read_exact(&mut body).await?;
    Ok(body)
}
