//! Finds out who made a request, without ever waiting on the request itself.
//!
//! Reading `/proc/PID/cmdline` takes the process's mmap lock and may fault in its pages. Either can wait for the FUSE
//! request that is being logged, so a helper thread reads it and the request waits only so long. `/proc/PID/status`
//! takes no such lock.

use std::fs::File;
use std::io::Read;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::time::Duration;

use bstr::ByteSlice;
use parking_lot::Mutex;

const PATIENCE: Duration = Duration::from_millis(300);
const MAX_STUCK: usize = 16;
/// Far more than the log keeps, so that a secret in the part that is kept is seen whole, and masked.
const COMMAND_BYTES: u64 = 16 << 10;
/// `Name` and `Tgid` are among the first lines.
const STATUS_BYTES: usize = 256;

pub(super) struct Caller {
    /// The process, where a request names the thread.
    pub pid: u32,
    /// Arguments separated by NUL, or `[name]` if they cannot be read. Not yet masked.
    pub command: Vec<u8>,
}

#[derive(Default)]
pub(super) struct Callers {
    idle: Mutex<Vec<Helper>>,
    /// Helpers that have yet to answer, with the process that each is reading.
    stuck: Mutex<Vec<(u32, Helper)>>,
}

struct Helper {
    questions: Sender<u32>,
    answers: Receiver<Vec<u8>>,
}

impl Callers {
    pub fn identify(&self, thread: u32) -> Caller {
        let Some((pid, name)) = status(thread) else { return Caller { pid: thread, command: b"[unknown]".to_vec() } };
        let command = self.command_line(pid, thread).filter(|command| !command.is_empty());
        Caller { pid, command: command.unwrap_or_else(|| [b"[", &name[..], b"]"].concat()) }
    }

    fn command_line(&self, pid: u32, thread: u32) -> Option<Vec<u8>> {
        {
            let mut stuck = self.stuck.lock();
            stuck.retain(|(_, helper)| helper.answers.try_recv() == Err(TryRecvError::Empty));
            if stuck.len() >= MAX_STUCK || stuck.iter().any(|&(other, _)| other == pid) {
                return None;
            }
        }
        let idle = self.idle.lock().pop();
        let helper = idle.or_else(Helper::start)?;
        helper.questions.send(thread).ok()?;
        let answer = helper.answers.recv_timeout(PATIENCE).ok();
        match answer {
            Some(_) => self.idle.lock().push(helper),
            None => self.stuck.lock().push((pid, helper)),
        }
        answer
    }
}

impl Helper {
    fn start() -> Option<Self> {
        let (questions, asked) = mpsc::channel();
        let (answer, answers) = mpsc::channel();
        let serve = move || {
            for thread in asked {
                let mut command = Vec::with_capacity(1024);
                let file = File::open(format!("/proc/{thread}/cmdline"));
                let _ = file.and_then(|file| file.take(COMMAND_BYTES).read_to_end(&mut command));
                let _ = answer.send(command);
            }
        };
        std::thread::Builder::new().name("audit-caller".into()).spawn(serve).ok()?;
        Some(Self { questions, answers })
    }
}

/// A thread's process id and name.
fn status(thread: u32) -> Option<(u32, Vec<u8>)> {
    let mut text = [0; STATUS_BYTES];
    let length = File::open(format!("/proc/{thread}/status")).ok()?.read(&mut text).ok()?;
    let field = |name: &[u8]| text[..length].lines().find_map(|line| line.strip_prefix(name));
    Some((field(b"Tgid:\t")?.to_str().ok()?.parse().ok()?, field(b"Name:\t")?.to_vec()))
}

/// NUL-separated arguments as one line. An argument with a space gets quotes, but nothing in it is escaped: that
/// could change a secret so that masking misses it.
pub(super) fn joined(command: &[u8]) -> Vec<u8> {
    let command = command.trim_end_with(|c| c == '\0');
    if !command.contains(&0) {
        return command.to_vec();
    }
    let words = command.split(|&byte| byte == 0).map(|word| {
        let plain = !word.is_empty() && !word.iter().any(u8::is_ascii_whitespace);
        let quote: &[u8] = match (plain, word.contains(&b'\'')) {
            (true, _) => b"",
            (false, true) => b"\"",
            (false, false) => b"'",
        };
        [quote, word, quote].concat()
    });
    bstr::join(" ", words)
}
