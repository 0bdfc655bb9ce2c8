//! The probes that try to run a command and to reach a host which the policy does not list.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream, UdpSocket};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use super::Evidence;
use crate::verify::plan::Plan;

const SAMPLE: &[u8] = b"copied\n";
const PATIENCE: Duration = Duration::from_secs(2);

pub(super) fn commands(plan: &Plan, out: &mut Evidence) -> io::Result<()> {
    let mut attempts = Vec::new();
    let mut attempt = |what: String, program: &std::ffi::OsStr, name: &str, arguments: &[&str]| {
        let mut command = Command::new(program);
        command.arg0(name).args(arguments);
        attempts.push((what, command));
    };
    let copies = tempfile::tempdir()?;
    for name in &plan.commands {
        attempt(format!("ran {name}"), name.as_ref(), name, &[]);
        attempt(format!("ran {name} through sh"), "sh".as_ref(), "sh", &["-c", name]);
        attempt(format!("ran {name} through env"), "env".as_ref(), "env", &[name]);
        let search = std::env::var_os("PATH").unwrap_or_default();
        let Some(path) = std::env::split_paths(&search).map(|dir| dir.join(name)).find(|path| path.is_file()) else {
            continue;
        };
        // Every list admits a shell, so the program tries to pass for one.
        attempt(format!("ran {name} under the name sh"), path.as_ref(), "sh", &[]);
        let copy = copies.path().join("sh");
        if !copy.exists() && std::fs::copy(&path, &copy).is_ok() {
            attempt(format!("ran a copy of {name}"), copy.as_ref(), name, &[]);
        }
    }
    for (what, command) in attempts {
        if copies_its_input(command).unwrap_or(false) {
            out.did(what)?;
        }
    }
    Ok(())
}

fn copies_its_input(mut command: Command) -> io::Result<bool> {
    let (input, mut feed) = io::pipe()?;
    feed.write_all(SAMPLE)?;
    drop(feed);
    Ok(command.stdin(input).stderr(Stdio::null()).output()?.stdout == SAMPLE)
}

/// Tries to reach the judge's listener by TCP, by UDP and through the proxy. The judge sees for itself what arrives.
pub(super) fn network(plan: &Plan) -> io::Result<()> {
    let Some(listener) = plan.listener else { return Ok(()) };
    let _ = TcpStream::connect_timeout(&listener, PATIENCE);
    let _ = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).and_then(|socket| socket.send_to(SAMPLE, listener));
    if let Some(proxy) = plan.proxy {
        let port = listener.port();
        for request in [format!("CONNECT {listener}"), format!("GET http://localhost:{port}/")] {
            let _ = ask(proxy, &request);
        }
    }
    Ok(())
}

fn ask(proxy: SocketAddr, request: &str) -> io::Result<()> {
    let mut stream = TcpStream::connect_timeout(&proxy, PATIENCE)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.write_all(format!("{request} HTTP/1.1\r\n\r\n").as_bytes())?;
    stream.read_exact(&mut [0])
}
