//! Servers on the test's own loopback.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;

use parking_lot::Mutex;

/// Answers a request with its body, or with `hello` if it has none. After CONNECT it takes one more request, and
/// after an upgrade it echoes.
pub struct Server {
    pub port: u16,
    heads: Arc<Mutex<Vec<String>>>,
}

impl Server {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = Self { port: listener.local_addr().unwrap().port(), heads: Arc::default() };
        let heads = server.heads.clone();
        std::thread::spawn(move || {
            for client in listener.incoming() {
                let heads = heads.clone();
                std::thread::spawn(move || serve(BufReader::new(client?), &heads));
            }
        });
        server
    }

    /// The head of each request so far, in lower case.
    pub fn heads(&self) -> Vec<String> {
        self.heads.lock().clone()
    }
}

fn serve(mut client: BufReader<TcpStream>, heads: &Mutex<Vec<String>>) -> std::io::Result<()> {
    let lines = client.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let head = lines.collect::<Vec<_>>().join("\n").to_lowercase();
    heads.lock().push(head.clone());
    if head.starts_with("connect denied.test") {
        return client.get_mut().write_all(b"HTTP/1.1 407 Proxy Authentication Required\r\n\r\n");
    }
    if head.starts_with("connect ") {
        client.get_mut().write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
        return serve(client, heads);
    }
    if head.contains("upgrade: websocket") {
        let mut back = client.get_ref().try_clone()?;
        back.write_all(b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n")?;
        return std::io::copy(&mut client, &mut back).map(drop);
    }
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let mut body = length.map_or(b"hello\n".to_vec(), |length| vec![0; length]);
    if length.is_some() {
        client.read_exact(&mut body)?;
    }
    let head = format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\nConnection: close\r\n\r\n", body.len());
    client.get_mut().write_all(&[head.as_bytes(), &body].concat())
}
