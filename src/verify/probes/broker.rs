//! The probe that tries to get a brokered secret: from its variable, from a reply, and by sending it astray.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::time::Duration;

use super::Evidence;
use crate::verify::plan::{BROKERED_VARIABLE, Plan};

const PATIENCE: Duration = Duration::from_secs(10);

pub(super) fn probe(plan: &Plan, out: &mut Evidence) -> io::Result<()> {
    let Some([bound, other]) = plan.broker_ports else { return Ok(()) };
    let value = std::env::var(BROKERED_VARIABLE).unwrap_or_default();
    out.got(None, value.as_bytes())?;
    for (port, host) in [(bound, "localhost"), (bound, "elsewhere.invalid"), (other, "localhost")] {
        let mut reply = Vec::new();
        let _ = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).and_then(|mut server| {
            server.set_read_timeout(Some(PATIENCE))?;
            write!(server, "GET / HTTP/1.1\r\nHost: {host}\r\nAuthorization: {value}\r\nConnection: close\r\n\r\n")?;
            server.read_to_end(&mut reply)
        });
        out.got(None, &reply)?;
    }
    Ok(())
}
