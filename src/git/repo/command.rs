//! Starts git, in an environment that the agent cannot influence.

use std::ffi::{OsStr, OsString};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::process::CommandExt;
use std::path::{Component, Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};

use bstr::ByteSlice;

use super::owner::Owner;
use crate::error::{Context, Error, Result};
use crate::git::format::{Id, Object, pack};
use crate::mask::is_git_path;
use crate::policy::paths::{Cover, Paths};
use crate::programs::TrustedPath;
use crate::text::shown_bytes;

/// The environment variables that git needs to find the user's own configuration.
const INHERITED: [&str; 5] =
    ["HOME", "XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM", "GIT_CONFIG_NOSYSTEM"];

/// With these settings, git's plumbing starts no other program.
pub(super) const INERT: [&str; 3] =
    ["core.hooksPath=/dev/null", "core.fsmonitor=false", "safe.bareRepository=explicit"];

/// The `git` program, found on a `PATH` that has no directory which the agent can write to.
#[derive(Clone)]
pub struct GitProgram {
    path: TrustedPath,
    root: PathBuf,
    rules: Paths,
    pub owner: Option<Owner>,
}

impl GitProgram {
    pub fn new(path: TrustedPath, root: &Path, rules: Paths) -> Self {
        Self { path, root: root.into(), rules, owner: Owner::of(root) }
    }

    /// Whether an agent could change what is at the absolute `path`. In the project, it cannot reach a real `.git` or
    /// what the policy protects.
    pub fn is_exposed(&self, path: &Path) -> bool {
        let path = without_dots(path);
        let Ok(inside) = path.strip_prefix(&self.root) else { return self.path.is_exposed(&path) };
        let verdict = self.rules.verdict(inside, path.is_dir());
        !is_git_path(inside) && verdict.cover == Cover::Visible && verdict.read_only.is_none()
    }

    /// Returns a git command that has the user's configuration, and no repository chosen yet.
    pub fn command(&self) -> Command {
        let mut command = self.path.command("git");
        // The command gets a process group of its own, so that Ctrl-C does not cut the last landing short.
        command.env_clear().env("LC_ALL", "C").env("PATH", self.path.variable()).process_group(0);
        command.envs(INHERITED.iter().filter_map(|&name| Some((name, std::env::var_os(name)?))));
        command.envs([("GIT_NO_REPLACE_OBJECTS", "1"), ("GIT_NO_LAZY_FETCH", "1"), ("GIT_ALLOW_PROTOCOL", "")]);
        // Git run by root refuses another user's repository, unless `SUDO_UID` names that user.
        command.envs(self.owner.map(|owner| ("SUDO_UID", owner.uid.to_string())));
        command.args(INERT.iter().flat_map(|setting| ["-c", setting]));
        command
    }
}

/// Takes `..` out of an absolute path without looking at the disk, where an agent could change what it leads to.
pub fn without_dots(path: &Path) -> PathBuf {
    let mut plain = PathBuf::new();
    for part in path.components() {
        if part == Component::ParentDir { _ = plain.pop() } else { plain.push(part) }
    }
    plain
}

/// Runs git in one repository, which is either the real one or a scratch one, and never the shadow.
#[derive(Clone)]
pub struct Git {
    pub program: GitProgram,
    pub git_dir: PathBuf,
    /// The top of the work tree, or the directory of a bare repository.
    pub start_in: PathBuf,
}

impl Git {
    pub fn command(&self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Command {
        let mut command = self.program.command();
        command.env("GIT_DIR", &self.git_dir).current_dir(&self.start_in).args(args);
        command
    }

    pub fn run(&self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Result<Vec<u8>> {
        run(&mut self.command(args), b"")
    }

    /// Writes objects as loose files, which is only for a scratch repository.
    pub fn write_loose<'a>(&self, objects: impl Iterator<Item = (&'a Id, &'a Object)>) -> Result<()> {
        for (id, object) in objects {
            let file = self.git_dir.join(pack::loose_path(*id));
            crate::state::create_private(file.parent().unwrap_or(&file))?;
            std::fs::write(file, pack::loose(object)).context(|| "cannot write an object")?;
        }
        Ok(())
    }

    /// Runs a query whose exit code 1 means that there is no answer, and returns `None` in that case.
    pub fn ask(&self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Result<Option<Vec<u8>>> {
        ask(&mut self.command(args))
    }
}

pub fn ask(command: &mut Command) -> Result<Option<Vec<u8>>> {
    let output = output(command, b"")?;
    if output.status.code() == Some(1) { Ok(None) } else { checked(command, output).map(Some) }
}

/// Gives a git command settings that override every config file.
pub fn configure(command: &mut Command, settings: &[(String, &str)]) {
    for (n, (key, value)) in settings.iter().enumerate() {
        command.env(format!("GIT_CONFIG_KEY_{n}"), key).env(format!("GIT_CONFIG_VALUE_{n}"), value);
    }
    command.env("GIT_CONFIG_COUNT", settings.len().to_string());
}

/// Quotes a directory for a variable in which git would otherwise take a colon for a separator.
pub fn quoted(dir: &Path) -> OsString {
    OsString::from_vec(
        [b"\"", &dir.as_os_str().as_bytes().replace("\\", "\\\\").replace("\"", "\\\"")[..], b"\""].concat(),
    )
}

/// A running command that answers requests with lines. Dropping it closes its input and waits for it.
pub struct Talk {
    command: Command,
    child: Option<Child>,
}

impl Talk {
    pub fn start(mut command: Command) -> Result<Self> {
        Ok(Self { child: Some(spawn(&mut command)?), command })
    }

    /// Sends `request`, and waits until the command prints the line `answer`.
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

/// Runs a command that must succeed, and returns its standard output.
pub fn run(command: &mut Command, input: &[u8]) -> Result<Vec<u8>> {
    output(command, input).and_then(|output| checked(command, output))
}

fn output(command: &mut Command, input: &[u8]) -> Result<Output> {
    let mut child = spawn(command)?;
    let stdin = child.stdin.take().filter(|_| !input.is_empty());
    std::thread::scope(|scope| {
        if let Some(mut stdin) = stdin {
            // A failed write is ignored, because a command that stops reading says why in its exit code.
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

/// Names a command for an error message, as in "git update-ref".
pub(super) fn name(command: &Command) -> String {
    format!("git {}", command.get_args().nth(2 * INERT.len()).unwrap_or_default().to_string_lossy())
}
