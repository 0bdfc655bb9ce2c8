//! Ways to start and watch a sandbox, shared with the tests of tasks.
#![allow(dead_code, reason = "each test binary uses a part of it")]

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};

use rustix::process::{Pid, Signal};
use rustix::pty::OpenptFlags;
use rustix::termios::Winsize;

use crate::common::{Ran, Shop, eventually, isolated};

/// Runs each story as the user who started the tests, and again, on a new fixture, as an ordinary user.
#[macro_export]
macro_rules! as_both_users {
    ($($name:ident),* $(,)?) => {$(
        mod $name {
            #[test]
            fn as_root() {
                $crate::common::isolated(super::$name);
            }

            #[test]
            fn as_ordinary_user() {
                $crate::harness::as_ordinary_user(super::$name);
            }
        }
    )*};
}

pub fn as_ordinary_user(story: impl FnOnce(&mut Shop)) {
    isolated(|shop| {
        shop.become_ordinary_user();
        story(shop);
    });
}

pub trait Sandboxed {
    /// `veilfs run` for a bash script.
    fn sandbox(&self, flags: &[&str], script: &str) -> Command;

    fn run(&self, script: &str) -> Ran {
        Ran::of(&mut self.sandbox(&["--quiet"], script))
    }

    /// Writes the user's own policy, which needs no `veilfs trust`.
    fn configure(&self, policy: &str);

    /// Writes a file below the home directory, as the current user.
    fn write_home(&self, path: &str, content: &str);
}

impl Sandboxed for Shop {
    fn sandbox(&self, flags: &[&str], script: &str) -> Command {
        let mut command = self.command("veilfs");
        command.arg("run").args(flags).args(["--", "bash", "-ec", script]);
        command
    }

    fn configure(&self, policy: &str) {
        self.write_home(".config/veilfs/config.toml", policy);
    }

    fn write_home(&self, path: &str, content: &str) {
        let script = r#"mkdir -p "$(dirname "$0")" && printf %s "$1" > "$0""#;
        Ran::of(self.command("sh").args(["-c", script]).arg(self.home.join(path)).arg(content)).ok();
    }
}

/// A program that runs while the test talks to it, on pipes or on a terminal.
pub struct Talk {
    pub child: Child,
    input: File,
    output: Arc<Mutex<Vec<u8>>>,
    seen: usize,
}

impl Talk {
    /// In a process group of its own.
    pub fn piped(mut command: Command) -> Self {
        let (output, writer) = std::io::pipe().unwrap();
        command.stdin(Stdio::piped()).stdout(writer.try_clone().unwrap()).stderr(writer).process_group(0);
        let mut child = command.spawn().unwrap();
        let input = std::os::fd::OwnedFd::from(child.stdin.take().unwrap());
        Self::new(child, input.into(), output)
    }

    /// The user's interactive shell, in the real project, on a terminal of 24 rows and 80 columns.
    pub fn shell(shop: &Shop) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = File::from(rustix::pty::openpt(flags).unwrap());
        rustix::pty::unlockpt(&master).unwrap();
        let slave = File::from(rustix::pty::ioctl_tiocgptpeer(&master, flags).unwrap());
        slave.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666)).unwrap();
        let mut command = shop.command("setsid");
        command.args(["--ctty", "bash", "--norc", "--noediting", "-i"]).env("PS1", "outer> ").env("TERM", "dumb");
        command.stdin(slave.try_clone().unwrap()).stdout(slave.try_clone().unwrap()).stderr(slave);
        let mut shell = Self::new(command.spawn().unwrap(), master.try_clone().unwrap(), master);
        shell.resize(24, 80);
        shell.expect("outer> ");
        shell
    }

    fn new(child: Child, input: File, mut from: impl Read + Send + 'static) -> Self {
        let output = Arc::<Mutex<Vec<u8>>>::default();
        let collected = output.clone();
        std::thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(length @ 1..) = from.read(&mut buffer) {
                collected.lock().unwrap().extend(&buffer[..length]);
            }
        });
        Self { child, input, output, seen: 0 }
    }

    pub fn send(&mut self, keys: &str) {
        self.input.write_all(keys.as_bytes()).unwrap();
    }

    /// Waits for `text`, after whatever was last expected.
    #[track_caller]
    pub fn expect(&mut self, text: &str) {
        let find = || self.transcript()[self.seen..].find(text);
        let waited = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| eventually(text, || find().is_some())));
        assert!(waited.is_ok(), "expected {text:?} in:\n{}", self.transcript());
        self.seen += find().unwrap() + text.len();
    }

    pub fn transcript(&self) -> String {
        String::from_utf8_lossy(&self.output.lock().unwrap()).into_owned()
    }

    pub fn resize(&self, rows: u16, columns: u16) {
        let size = Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 };
        rustix::termios::tcsetwinsize(&self.input, size).unwrap();
    }

    pub fn signal(&self, signal: Signal) {
        rustix::process::kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn signal_group(&self, signal: Signal) {
        rustix::process::kill_process_group(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn exit_code(&mut self) -> Option<i32> {
        self.child.wait().unwrap().code()
    }
}

/// The command lines of the live processes in the test's own PID namespace, by id.
pub fn processes() -> Vec<(u32, String)> {
    let entries = fs::read_dir("/proc").unwrap().flatten();
    let line = |dir: &Path| Some(String::from_utf8_lossy(&fs::read(dir.join("cmdline")).ok()?).replace('\0', " "));
    entries.filter_map(|entry| Some((entry.file_name().to_str()?.parse().ok()?, line(&entry.path())?))).collect()
}

/// Waits until no veilfs and no `sleep` is left.
#[track_caller]
pub fn expect_nothing_left() {
    let left = |line: &str| line.starts_with("veilfs ") || line.starts_with("sleep ");
    eventually("no process is left", || !processes().iter().any(|(_, line)| left(line)));
    assert!(!fs::read_to_string("/proc/self/mountinfo").unwrap().contains("fuse.veilfs"));
}
