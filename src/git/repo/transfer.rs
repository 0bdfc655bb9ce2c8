//! Fetches from and pushes to the real repository's remotes, with the user's own settings and credentials.
//!
//! A transfer can take long, so it is first put together, and then run on a thread of its own with no lock held.

use std::io::{Read, Seek, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use bstr::ByteSlice;
use rustix::process::{Pid, Signal};

use super::{RealRepo, command};
use crate::error::{Context, Error, Result};
use crate::text::shown;

const TIME_LIMIT: Duration = Duration::from_secs(30 * 60);
/// Only this much of what git says is passed on.
const SAID_LIMIT: u64 = 64 << 10;

/// Commands that run one after another, each with its input, until one fails.
#[derive(Default)]
pub struct Transfer(Vec<(Command, Vec<u8>)>);

impl Transfer {
    /// Adds a git command that talks to `remote`, which must be one of the configured remotes.
    pub fn then(mut self, real: &RealRepo, remote: &str, args: &[&str], input: Vec<u8>) -> Result<Self> {
        if !real.config.remotes().contains(remote) || remote.starts_with('-') {
            return Err(Error::failure(format!("the project has no remote called {}", shown(remote))));
        }
        let mut command = real.as_user(args)?;
        let mut urls = real.git.run(["remote", "get-url", "--all", remote])?;
        urls.extend(real.git.run(["remote", "get-url", "--all", "--push", remote])?);
        let mut settings = vec![(format!("remote.{remote}.mirror"), "false")];
        for path in urls.lines().filter_map(|url| local_path(url.to_str().ok()?)) {
            let full = real.git.start_in.join(path);
            // Git would run that repository's hooks. It also tries the path with `.git` added.
            if [full.clone(), format!("{}.git", full.display()).into()].iter().any(|it| real.git.program.is_exposed(it))
            {
                let message = format!("the remote {} is in a directory that the agent can write to", shown(remote));
                return Err(Error::failure(message));
            }
            // The command does not start in the work tree, which is what a relative path starts from.
            settings.extend(Path::new(path).is_relative().then(|| (format!("url.{}.insteadOf", full.display()), path)));
        }
        command::configure(&mut command, &settings);
        self.0.push((command, input));
        Ok(self)
    }

    /// Returns what the commands said on standard error, and whether they all succeeded.
    pub fn run(self) -> (Vec<u8>, Result<()>) {
        let mut said = Vec::new();
        let result = self.0.into_iter().try_for_each(|(mut command, input)| {
            let name = command::name(&command);
            match run(&mut command, &input, &mut said).context(|| format!("cannot run {name}"))? {
                true => Ok(()),
                false => Err(Error::failure(format!("{name} failed outside the view"))),
            }
        });
        (said, result)
    }
}

/// Returns the directory that a remote's URL names, if it is on this machine.
fn local_path(url: &str) -> Option<&str> {
    let is_remote = url.split('/').next().is_some_and(|start| start.contains(':'));
    url.strip_prefix("file://").or((!is_remote && !url.starts_with('~')).then_some(url))
}

/// Runs a command with files for its streams, because a helper that it leaves running would keep a pipe open.
fn run(command: &mut Command, input: &[u8], said: &mut Vec<u8>) -> std::io::Result<bool> {
    let memory = || rustix::fs::memfd_create("git", rustix::fs::MemfdFlags::CLOEXEC).map(std::fs::File::from);
    let (mut stdin, mut stderr) = (memory()?, memory()?);
    stdin.write_all(input).and_then(|()| stdin.rewind())?;
    let mut child = command.stdin(stdin).stdout(Stdio::null()).stderr(stderr.try_clone()?).spawn()?;
    let began = Instant::now();
    let status = loop {
        if let Some(status) = child.try_wait()? {
            break status;
        }
        if began.elapsed() > TIME_LIMIT {
            rustix::process::kill_process_group(Pid::from_child(&child), Signal::KILL)?;
        }
        std::thread::sleep(Duration::from_millis(10));
    };
    stderr.rewind().and_then(|()| stderr.take(SAID_LIMIT).read_to_end(said))?;
    Ok(status.success())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_directory_is_a_local_path() {
        for (url, path) in [
            ("../up.git", Some("../up.git")),
            ("/srv/a:b", Some("/srv/a:b")),
            ("file:///srv/up", Some("/srv/up")),
            ("git@example.com:a/b.git", None),
            ("https://example.com/a.git", None),
        ] {
            assert_eq!(local_path(url), path);
        }
    }
}
