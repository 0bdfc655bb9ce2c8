//! Finds the process id and the command line of the process that made a request.
//!
//! Reading `/proc/PID/cmdline` takes the process's memory lock and may load its pages from a file. Either can wait for
//! the very FUSE request that is being logged, which would be a deadlock. So a helper thread reads it, and the request
//! waits for the helper only for a limited time. `/proc/PID/status` takes no such lock and is read directly.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::time::Duration;

use bstr::ByteSlice;
use parking_lot::Mutex;

const PATIENCE: Duration = Duration::from_millis(300);
const MAX_STUCK: usize = 16;
/// Far more is read than the log keeps. A secret that starts in the kept part is then seen whole, and so is recognised
/// and masked.
const COMMAND_BYTES: u64 = 16 << 10;
/// `Name` and `Tgid` are among the first lines.
const STATUS_BYTES: usize = 256;

pub(super) struct Caller {
    /// The id of the process. A FUSE request names only the thread.
    pub pid: u32,
    /// The arguments, separated by NUL, or `[name]` if they cannot be read. They are not yet masked.
    pub command: Vec<u8>,
}

pub(super) struct Callers {
    proc: PathBuf,
    idle: Mutex<Vec<Helper>>,
    /// Helpers that have yet to answer, with the process that each is reading.
    stuck: Mutex<Vec<(u32, Helper)>>,
}

struct Helper {
    questions: Sender<PathBuf>,
    answers: Receiver<Vec<u8>>,
}

impl Callers {
    /// `proc` is where procfs is mounted.
    pub fn new(proc: &Path) -> Self {
        Self { proc: proc.to_owned(), idle: Mutex::default(), stuck: Mutex::default() }
    }

    pub fn identify(&self, thread: u32) -> Caller {
        let dir = self.proc.join(thread.to_string());
        let Some((pid, name)) = status(&dir) else { return Caller { pid: thread, command: b"[unknown]".to_vec() } };
        let command = self.command_line(pid, &dir).filter(|command| !command.is_empty());
        Caller { pid, command: command.unwrap_or_else(|| [b"[", &name[..], b"]"].concat()) }
    }

    fn command_line(&self, pid: u32, dir: &Path) -> Option<Vec<u8>> {
        {
            let mut stuck = self.stuck.lock();
            stuck.retain(|(_, helper)| helper.answers.try_recv() == Err(TryRecvError::Empty));
            if stuck.len() >= MAX_STUCK || stuck.iter().any(|&(other, _)| other == pid) {
                return None;
            }
        }
        let idle = self.idle.lock().pop();
        let helper = idle.or_else(Helper::start)?;
        helper.questions.send(dir.join("cmdline")).ok()?;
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
            for path in asked {
                let mut command = Vec::with_capacity(1024);
                let file = File::open(path);
                let _ = file.and_then(|file| file.take(COMMAND_BYTES).read_to_end(&mut command));
                let _ = answer.send(command);
            }
        };
        std::thread::Builder::new().name("audit-caller".into()).spawn(serve).ok()?;
        Some(Self { questions, answers })
    }
}

/// A thread's process id and name.
fn status(dir: &Path) -> Option<(u32, Vec<u8>)> {
    let mut text = [0; STATUS_BYTES];
    let length = File::open(dir.join("status")).ok()?.read(&mut text).ok()?;
    let field = |name: &[u8]| text[..length].lines().find_map(|line| line.strip_prefix(name));
    Some((field(b"Tgid:\t")?.to_str().ok()?.parse().ok()?, field(b"Name:\t")?.to_vec()))
}

/// Joins NUL-separated arguments into one line. An argument with a space gets quotes, but nothing in it is escaped,
/// since that could change a secret so that masking misses it.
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
        // The quotes go around the value only, as in `--password='a b'`. That is how a person would type it, and what
        // masking expects.
        let name = word.iter().take_while(|&&byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte)).count();
        let (name, value) = word.split_at(if word.get(name) == Some(&b'=') { name + 1 } else { 0 });
        [name, quote, value, quote].concat()
    });
    bstr::join(" ", words)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_command_line_that_blocks_gives_the_name_and_holds_up_no_other() {
        let proc = tempfile::tempdir().unwrap();
        for (thread, status) in [("11", "Name:\tstuck\nTgid:\t10\n"), ("20", "Name:\tcat\nTgid:\t20\n")] {
            fs::create_dir(proc.path().join(thread)).unwrap();
            fs::write(proc.path().join(thread).join("status"), status).unwrap();
        }
        nix::unistd::mkfifo(&proc.path().join("11/cmdline"), nix::sys::stat::Mode::S_IRWXU).unwrap();
        fs::write(proc.path().join("20/cmdline"), "cat\0.env\0").unwrap();

        let callers = Callers::new(proc.path());
        let identify = |thread| {
            let Caller { pid, command } = callers.identify(thread);
            format!("{pid} {}", joined(&command).as_bstr())
        };
        for _ in 0..2 * MAX_STUCK {
            assert_eq!(identify(11), "10 [stuck]");
        }
        assert_eq!(callers.stuck.lock().len(), 1);
        assert_eq!(identify(20), "20 cat .env");
        assert_eq!(identify(0), "0 [unknown]");
    }

    #[test]
    fn arguments_keep_their_bytes_and_their_bounds() {
        assert_eq!(joined(b"x\0--to=a b\0N=1\0").as_bstr(), "x --to='a b' N=1");
        assert_eq!(joined(b"sh\0-c\0cat .env\0\0it's a\\b\0").as_bstr(), r#"sh -c 'cat .env' '' "it's a\b""#);
    }
}
