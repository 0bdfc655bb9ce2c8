//! Carries refusals from the tracer, inside the sandbox, to the audit log outside.
//!
//! The tracer writes each refusal to a pipe as one line of JSON, and a thread of the host reads them.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::thread::JoinHandle;

use serde::{Deserialize, Serialize};

use crate::audit::{Action, Event, Log};

#[derive(Serialize, Deserialize)]
pub(super) struct Report {
    #[serde(with = "hex")]
    pub program: Vec<u8>,
    #[serde(with = "hex")]
    pub line: Vec<u8>,
}

impl Report {
    pub fn send(&self, to: &mut File) -> std::io::Result<()> {
        let mut line = serde_json::to_vec(self)?;
        line.push(b'\n');
        to.write_all(&line)
    }
}

/// Logs the refusals that arrive on `reports`, until its other end is closed.
pub(crate) fn record(reports: OwnedFd, log: Log) -> JoinHandle<()> {
    std::thread::spawn(move || {
        for line in BufReader::new(File::from(reports)).lines().map_while(Result::ok) {
            let Ok(report) = serde_json::from_str::<Report>(&line) else { continue };
            // The event has no process id, because the tracer knows only the ids of the sandbox's own PID namespace.
            let program = Path::new(OsStr::from_bytes(&report.program));
            log.record(Event::own(Action::Refused, "exec", program, "commands.allow", &report.line));
        }
    })
}
