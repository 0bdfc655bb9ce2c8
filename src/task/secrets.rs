//! Fetches the secrets that a task is given.
//!
//! Each comes from a command such as a password manager, from a dotenv file, or from an environment variable. All of
//! this happens in the runner, outside any sandbox.

use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, PidfdFlags};
use zeroize::Zeroizing;

use crate::channel::Channel;
use crate::detect::{Engine, dotenv};
use crate::error::{Error, Result};
use crate::mask::given::{Given, is_ordinary};
use crate::policy::sandbox::{Place, is_variable_name};
use crate::policy::tasks::{Source, Task};
use crate::programs::TrustedPath;
use crate::project::Project;
use crate::sandbox::Places;
use crate::secret::Secret;
use crate::sys::process;
use crate::text::shown;

/// The kernel takes 128 KiB for one variable, its name included.
const MAX_VALUE: usize = 127 << 10;
const MAX_DOTENV: u64 = 4 << 20;

pub(super) struct Variable {
    pub given: Given,
    /// Whether the value need not be masked in the task's output. When a task gets a whole dotenv file, that is so for
    /// entries such as `DEBUG=false`.
    pub harmless: bool,
}

impl Variable {
    fn named(name: &str, value: Secret) -> Self {
        Self { given: Given { name: name.into(), value, named: true }, harmless: false }
    }
}

pub(super) struct Fetcher<'a> {
    pub project: &'a Project,
    pub places: &'a Places,
    /// A command that fetches a secret is killed if this client goes away.
    pub client: Option<&'a Channel>,
    pub for_agent: bool,
}

impl Fetcher<'_> {
    pub fn fetch(&self, task: &Task) -> Result<Vec<Variable>> {
        let mut variables = Vec::new();
        for (name, source) in sources(self.project, task) {
            variables.extend(self.fetch_one(name, source)?);
        }
        // A task that gets a whole dotenv file still has only a placeholder for what it uses through the broker.
        variables.retain(|variable| !task.r#use.iter().any(|used| used.0 == variable.given.name));
        Ok(variables)
    }

    pub(super) fn fetch_one(&self, name: &str, source: &Source) -> Result<Vec<Variable>> {
        let fail = |cause| Error::failure(format!("cannot get the secret {name}: {cause}"));
        let one = |value| vec![Variable::named(name, value)];
        let found = match source {
            Source::Command { command, directory, timeout } => self.run(command, directory.as_ref(), *timeout).map(one),
            Source::Dotenv { file, key } => self.read_dotenv(name, file, key.as_deref()),
            Source::Variable(variable) => {
                host_variable(variable).map(one).ok_or_else(|| format!("{variable} is not set"))
            }
        };
        let found = found.map_err(fail)?;
        if found.iter().map(|it| it.given.value.expose()).any(|value| value.contains(&0) || value.len() > MAX_VALUE) {
            return Err(fail("a variable cannot hold a NUL byte or more than 127 KiB".into()));
        }
        Ok(found)
    }

    /// Reads one value from a dotenv file. If no key is given and the file has none called `name`, all its entries are
    /// returned.
    fn read_dotenv(&self, name: &str, file: &Place, key: Option<&str>) -> Result<Vec<Variable>, String> {
        let content =
            read_file(self.places, file).map_err(|cause| format!("cannot read {}: {cause}", shown(&file.0)))?;
        if let Some(value) = value_of(&content, key.unwrap_or(name)) {
            return Ok(vec![Variable::named(name, value)]);
        }
        if let Some(key) = key {
            return Err(format!("{} has no key {}", shown(&file.0), shown(key)));
        }
        let engine = rules(self.project).map_err(|error| error.to_string())?;
        let mut scanner = engine.env_scanner(Path::new(".env"));
        scanner.feed(&content);
        let spans = scanner.finish();
        let entries = dotenv::expanded(&content, &host_variable).into_iter().filter_map(|item| {
            let given = Given { name: item.key.filter(|key| is_variable_name(key))?, value: item.value?, named: false };
            let value = given.value.expose();
            // A reference may have brought in a secret from outside the file.
            let is_masked = spans.iter().any(|span| item.range.contains(&(span.start as usize)))
                || content[item.range].contains(&b'$') && engine.env_placeholder(&given.name, value) != value;
            Some(Variable { harmless: !is_masked || is_ordinary(&engine, value), given })
        });
        Some(entries.collect::<Vec<_>>())
            .filter(|all| !all.is_empty())
            .ok_or_else(|| format!("{} has no keys", shown(&file.0)))
    }

    fn run(&self, words: &[String], directory: Option<&Place>, timeout: Duration) -> Result<Secret, String> {
        // Many tools read settings from the current directory, and the agent can write to the project. So the command
        // runs in the home directory, unless the policy names a directory or the command names a project file.
        let directory = match directory.and_then(|place| self.places.expand(place).pop()) {
            Some(directory) => directory,
            None if named_files(words, &self.project.root).is_empty() => self.places.home.clone(),
            None => self.project.root.clone(),
        };
        // A program that the policy names by its path is pinned, if it is in the project.
        let path = TrustedPath::of(self.project);
        let mut command = if words[0].contains('/') { Command::new(&words[0]) } else { path.command(&words[0]) };
        let program = Path::new(&words[0]);
        if program.is_absolute() && !program.starts_with(&self.project.root) && path.is_exposed(program) {
            return Err(format!("{} is in a directory that a sandbox can write to; move it elsewhere", shown(program)));
        }
        command.args(&words[1..]).current_dir(directory).env("PATH", path.variable());
        process::die_with_parent(command.stdin(Stdio::null()).stdout(Stdio::piped()));
        let program = shown(&words[0]);
        let mut child = command.spawn().map_err(|cause| format!("cannot start {program}: {cause}"))?;
        let output = self.collect(&mut child, timeout);
        let _ = child.kill();
        let status = child.wait().map_err(|cause| cause.to_string())?;
        let output = output.map_err(|cause| format!("{program} {cause}"))?;
        if !status.success() {
            let hint = if self.for_agent { "; the user can run the task outside the sandbox to see why" } else { "" };
            return Err(format!("{program} failed ({status}){hint}"));
        }
        let length =
            output.iter().rposition(|byte| !b"\r\n".contains(byte)).ok_or(format!("{program} printed nothing"))?;
        Ok(Secret::new(&output[..=length]))
    }

    /// Returns the child's output once the child has exited. This does not wait for the pipe to close, because a daemon
    /// that the child leaves behind, as gpg does, may keep it open.
    fn collect(&self, child: &mut Child, timeout: Duration) -> io::Result<Zeroizing<Vec<u8>>> {
        let deadline = Instant::now() + timeout;
        let exit = rustix::process::pidfd_open(Pid::from_child(child), PidfdFlags::empty())?;
        let mut pipe = child.stdout.take();
        let mut output = Zeroizing::new(vec![0; MAX_VALUE + 1]);
        let mut length = 0;
        loop {
            let left =
                Timespec::try_from(deadline.saturating_duration_since(Instant::now())).map_err(io::Error::other)?;
            let readable = pipe.as_ref().map_or(exit.as_fd(), AsFd::as_fd);
            let mut ready = [
                PollFd::from_borrowed_fd(readable, PollFlags::IN),
                PollFd::new(&exit, PollFlags::IN),
                PollFd::from_borrowed_fd(self.client.map_or(exit.as_fd(), AsFd::as_fd), PollFlags::RDHUP),
            ];
            rustix::io::retry_on_intr(|| rustix::event::poll(&mut ready, Some(&left)))?;
            match (ready.map(|fd| !fd.revents().is_empty()), &mut pipe) {
                ([_, _, true], _) if self.client.is_some() => return Err(io::Error::other("was given up")),
                ([true, ..], Some(open)) => match open.read(&mut output[length..])? {
                    0 => pipe = None,
                    more if length + more > MAX_VALUE => return Err(io::Error::other("printed more than 127 KiB")),
                    more => length += more,
                },
                ([_, true, _], _) => break,
                _ => return Err(io::Error::other(format!("did not finish in {} s", timeout.as_secs()))),
            }
        }
        output.truncate(length);
        Ok(output)
    }
}

/// The policy's rules, for finding secrets. No placeholder is made with them, so any hash key will do.
pub(super) fn rules(project: &Project) -> Result<Engine> {
    project.policy.redact.engine([0; 32])
}

fn sources<'a>(project: &'a Project, task: &'a Task) -> impl Iterator<Item = (&'a String, &'a Source)> {
    task.secrets.iter().filter_map(|name| project.policy.tasks.secrets.get_key_value(name))
}

fn host_variable(name: &str) -> Option<Secret> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(|value| Secret::new(value.into_vec()))
}

fn read_file(places: &Places, file: &Place) -> io::Result<Zeroizing<Vec<u8>>> {
    let path = places.expand(file).pop().ok_or(io::ErrorKind::NotFound)?;
    if !path.metadata().map(|found| found.is_file() && found.len() <= MAX_DOTENV)? {
        return Err(io::Error::other("it is not a regular file of at most 4 MiB"));
    }
    let content = Zeroizing::new(std::fs::read(path)?);
    if content.contains(&0) {
        return Err(io::Error::other("it is not UTF-8 text; save it as UTF-8"));
    }
    Ok(content)
}

/// Returns the value of `key` in a dotenv file. As in a shell, the last entry wins.
fn value_of(content: &[u8], key: &str) -> Option<Secret> {
    dotenv::expanded(content, &host_variable).into_iter().rfind(|item| item.key.as_deref() == Some(key))?.value
}

/// Returns the secret parts of those `[secrets]` that can be read without running a command. The agent's view masks
/// them from the start.
pub(crate) fn readable_secrets(project: &Project) -> Vec<Secret> {
    let secrets = &project.policy.tasks.secrets;
    if secrets.is_empty() {
        return Vec::new();
    }
    let (Ok(places), Ok(rules)) = (Places::new(&project.root), rules(project)) else { return Vec::new() };
    let values = secrets.iter().filter_map(|(name, source)| {
        let value = match source {
            Source::Command { .. } => None,
            Source::Dotenv { file, key } => value_of(&read_file(&places, file).ok()?, key.as_deref().unwrap_or(name)),
            Source::Variable(variable) => host_variable(variable),
        };
        Some(Variable::named(name, value?).given.secret_parts(&rules))
    });
    values.flatten().collect()
}

/// The project's files that a command names, also within a shell's script or after `--option=`.
fn named_files(words: &[String], root: &Path) -> Vec<PathBuf> {
    let parts = words.iter().flat_map(|word| word.split(|c: char| c.is_whitespace() || "=;&|<>()'\"".contains(c)));
    let paths =
        words.iter().map(String::as_str).chain(parts).map(|word| root.join(word).components().collect::<PathBuf>());
    let inside = |path: &PathBuf| path.starts_with(root) && !path.iter().any(|part| part == "..");
    paths.filter(|path| inside(path) && path.symlink_metadata().is_ok_and(|found| !found.is_dir())).collect()
}

/// The files that are run or read outside any sandbox to get a secret. Of a command's, only the project's are known.
pub(super) fn files_of(project: &Project, places: &Places, source: &Source) -> Vec<PathBuf> {
    match source {
        Source::Command { command, directory, .. } => {
            let directory = directory.iter().flat_map(|place| places.expand(place)).chain([project.root.clone()]);
            directory.flat_map(|directory| named_files(command, &directory)).collect()
        }
        Source::Dotenv { file, .. } => places.expand(file),
        Source::Variable(_) => Vec::new(),
    }
}

/// The project's files from which the task gets secrets.
pub(super) fn project_files(project: &Project, places: &Places, task: &Task) -> Vec<PathBuf> {
    let files = sources(project, task).flat_map(|(_, source)| files_of(project, places, source));
    let given = task.files.iter().map(|file| project.root.join(file.inside())).filter(|file| !file.is_dir());
    files.chain(given).filter(|file| file.starts_with(&project.root)).collect()
}
