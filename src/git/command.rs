//! Running git and the file tools, in an environment that the agent has no say in.

use std::ffi::{OsStr, OsString};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};

use bstr::ByteSlice;

use super::owner::Owner;
use crate::error::{Context, Error, Result};
use crate::programs::TrustedPath;
use crate::text::shown_bytes;

/// What git needs to find the user's own configuration.
const INHERITED: [&str; 5] =
    ["HOME", "XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM", "GIT_CONFIG_NOSYSTEM"];

/// Settings under which plumbing starts no other program.
const INERT: [&str; 3] = ["core.hooksPath=/dev/null", "core.fsmonitor=false", "safe.bareRepository=explicit"];

/// The user's `PATH` without the directories that the agent can write, such as `node_modules/.bin`.
#[derive(Clone)]
pub(super) struct Programs {
    path: TrustedPath,
    pub owner: Option<Owner>,
}

impl Programs {
    pub fn outside(project: &Path) -> Self {
        Self { path: TrustedPath::outside(project), owner: Owner::of(project) }
    }

    pub fn command(&self, name: &str) -> Command {
        let found = self.path.find(name);
        let mut command = Command::new(found.unwrap_or_else(|| Path::new("/usr/bin").join(name)));
        // A group of its own, so that Ctrl-C does not cut the last landing short.
        command.env_clear().env("LC_ALL", "C").process_group(0);
        command.env("PATH", self.path.variable());
        command
    }

    /// Git with the user's configuration, and no repository chosen yet.
    pub fn git(&self) -> Command {
        let mut command = self.command("git");
        command.envs(INHERITED.iter().filter_map(|&name| Some((name, std::env::var_os(name)?))));
        command.envs([("GIT_NO_REPLACE_OBJECTS", "1"), ("GIT_NO_LAZY_FETCH", "1"), ("GIT_ALLOW_PROTOCOL", "")]);
        // Root's git trusts the repositories of this user too, and of no other.
        command.envs(self.owner.map(|owner| ("SUDO_UID", owner.uid.to_string())));
        command.args(INERT.iter().flat_map(|setting| ["-c", setting]));
        command
    }
}

/// Git for one repository that is not the shadow: no git process of veilfs's ever opens that.
#[derive(Clone)]
pub(super) struct Git {
    pub programs: Programs,
    pub git_dir: PathBuf,
    /// The top of the work tree, or the directory of a bare repository.
    pub start_in: PathBuf,
}

impl Git {
    pub fn command(&self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Command {
        let mut command = self.programs.git();
        command.env("GIT_DIR", &self.git_dir).current_dir(&self.start_in).args(args);
        command
    }

    pub fn run(&self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Result<Vec<u8>> {
        run(&mut self.command(args), b"")
    }

    /// The output of a command that answers "none" with exit code 1.
    pub fn ask(&self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Result<Option<Vec<u8>>> {
        let command = &mut self.command(args);
        let output = output(command, b"")?;
        if output.status.code() == Some(1) { Ok(None) } else { checked(command, output).map(Some) }
    }
}

/// A running command that answers requests with lines. Dropping it closes its input and waits for it.
pub(super) struct Talk {
    command: Command,
    child: Option<Child>,
}

impl Talk {
    pub fn start(mut command: Command) -> Result<Self> {
        Ok(Self { child: Some(spawn(&mut command)?), command })
    }

    pub fn say(&mut self, request: &str, answer: &str) -> Result<()> {
        if let Some(Child { stdin: Some(input), stdout: Some(output), .. }) = &mut self.child
            && input.write_all(request.as_bytes()).is_ok()
            && BufReader::new(output).lines().map_while(Result::ok).any(|line| line == answer)
        {
            return Ok(());
        }
        if let Some(Ok(output)) = self.child.take().map(Child::wait_with_output) {
            checked(&self.command, output)?;
        }
        Err(Error::failure(format!("{} did not answer", name(&self.command))))
    }
}

impl Drop for Talk {
    fn drop(&mut self) {
        self.child.take().map(Child::wait_with_output);
    }
}

fn spawn(command: &mut Command) -> Result<Child> {
    let spawned = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    spawned.context(|| format!("cannot run {}", name(command)))
}

/// The standard output of a command that must succeed.
pub(super) fn run(command: &mut Command, input: &[u8]) -> Result<Vec<u8>> {
    let output = output(command, input)?;
    checked(command, output)
}

fn output(command: &mut Command, input: &[u8]) -> Result<Output> {
    let mut child = spawn(command)?;
    let stdin = child.stdin.take().filter(|_| !input.is_empty());
    std::thread::scope(|scope| {
        if let Some(mut stdin) = stdin {
            // A command that stops reading says why in its exit code.
            scope.spawn(move || stdin.write_all(input));
        }
        child.wait_with_output().context(|| format!("cannot run {}", name(command)))
    })
}

fn checked(command: &Command, output: Output) -> Result<Vec<u8>> {
    if output.status.success() {
        return Ok(output.stdout);
    }
    let cause = ByteSlice::lines(&output.stderr[..]).next().map_or_else(|| output.status.to_string(), shown_bytes);
    Err(Error::failure(format!("{} failed: {cause}", name(command))))
}

fn name(command: &Command) -> String {
    let program = Path::new(command.get_program()).file_name().unwrap_or_default();
    let verb = command.get_args().nth(2 * INERT.len()).filter(|_| program == "git");
    let words: Vec<OsString> = [Some(program), verb].into_iter().flatten().map(Into::into).collect();
    words.join(OsStr::new(" ")).to_string_lossy().into_owned()
}
