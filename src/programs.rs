//! Decides where veilfs looks for the programs that it runs outside the sandbox, such as git.
//!
//! The user's `PATH` may name directories in which an agent could put a program of the same name: those in the project,
//! and those that a sandbox shares writable. Such a program would stay there after the policy has changed, and would be
//! found from other projects too. So every directory that a sandbox has ever shared writable is kept on a list.

use std::ffi::{OsStr, OsString};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use bstr::ByteSlice;

use crate::error::{Context, Result};
use crate::policy::places::Places;
use crate::project::Project;
use crate::state;
use crate::text::shown;

/// The file, beside the projects' state directories, that lists what sandboxes have shared writable.
const SHARED_LIST: &str = "shared-writable";
/// Where systems install fusermount3. It is set-uid root, so no user's own directory can hold a working one.
const SYSTEM_DIRS: [&str; 6] = ["/run/wrappers/bin", "/usr/local/bin", "/usr/bin", "/bin", "/usr/sbin", "/sbin"];
const MAX_LINKS: usize = 40;

/// The user's `PATH` without the directories that an agent can write to, such as `node_modules/.bin`.
#[derive(Clone)]
pub(crate) struct TrustedPath {
    dirs: Vec<PathBuf>,
    /// The files and directories that an agent can write to.
    exposed: Vec<PathBuf>,
}

impl TrustedPath {
    /// Leaves out the project, what its policy and any profile would share writable, and what has been shared before.
    pub fn of(project: &Project) -> Self {
        let (sandbox, mut exposed) = (&project.policy.sandbox, vec![project.root.clone()]);
        // If either of these fails, no sandbox can start, so nothing is shared.
        if let (Ok(places), Ok(profiles)) = (Places::new(&project.root), sandbox.profiles(false)) {
            let lists = profiles.values().map(|profile| &profile.write).chain([&sandbox.write]);
            exposed.extend(lists.flat_map(|list| places.expand_all(list)).map(|path| state::resolved(&path)));
        }
        Self::without(exposed)
    }

    /// Leaves out `exposed`, and what sandboxes have shared writable so far.
    pub fn without(mut exposed: Vec<PathBuf>) -> Self {
        exposed.extend(shared_before());
        // The private homes are there.
        exposed.extend(state::home().map(|home| state::resolved(&home)));
        let mut path = Self { dirs: Vec::new(), exposed };
        let search = std::env::var_os("PATH").unwrap_or_default();
        let dirs = std::env::split_paths(&search).chain(["/usr/bin".into(), "/bin".into()]);
        // Links are followed now, so that redirecting one later changes nothing.
        path.dirs = dirs.filter(|dir| !path.is_exposed(dir)).filter_map(|dir| dir.canonicalize().ok()).collect();
        path
    }

    /// Whether an agent could change what is at `path`, or a link on the way to it. A relative path counts as such.
    pub fn is_exposed(&self, path: &Path) -> bool {
        leads_through(path, &self.exposed)
    }

    /// Returns the value for a child's `PATH` variable.
    pub fn variable(&self) -> OsString {
        let dirs = self.dirs.iter().filter(|dir| !dir.as_os_str().as_bytes().contains(&b':'));
        // An empty value would mean the current directory.
        std::env::join_paths(dirs).ok().filter(|value| !value.is_empty()).unwrap_or_else(|| "/dev/null".into())
    }

    /// Finds `program`, passing over one that is a link to a file which an agent can write to.
    pub fn find(&self, program: impl AsRef<Path>) -> Option<PathBuf> {
        self.dirs.iter().map(|dir| dir.join(&program)).find(|path| is_program(path) && !self.is_exposed(path))
    }

    /// Returns a command for the `program` that `find` gives. If there is none, starting the command fails.
    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new(self.find(program).unwrap_or_else(|| Path::new("/nonexistent").join(program)));
        command.env("PATH", self.variable());
        command
    }
}

/// Whether `path`, or a link on the way to it, lies in one of `dirs`. A relative path counts as such.
pub(crate) fn leads_through(path: &Path, dirs: &[PathBuf]) -> bool {
    let mut pending = vec![path.to_owned()];
    for _ in 0..MAX_LINKS {
        let Some(path) = pending.pop() else { return false };
        for step in path.ancestors() {
            let (Some(dir), Some(name)) = (step.parent(), step.file_name()) else { continue };
            let dir = state::resolved(dir);
            if path.is_relative() || dirs.iter().any(|top| dir.join(name).starts_with(top)) {
                return true;
            }
            pending.extend(step.read_link().map(|target| dir.join(target)));
        }
        if path.is_relative() {
            return true;
        }
    }
    true
}

pub(crate) fn is_program(path: &Path) -> bool {
    path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
}

/// What sandboxes have shared writable so far.
pub(crate) fn shared_before() -> Vec<PathBuf> {
    let list = state::home().ok().and_then(|home| std::fs::read(home.join(SHARED_LIST)).ok()).unwrap_or_default();
    let paths = list.lines().map(|line| PathBuf::from(OsStr::from_bytes(line)));
    paths.filter(|path| path.is_absolute()).collect()
}

/// Records that a sandbox is about to share `paths` writable.
pub(crate) fn remember_shared<'a>(paths: impl Iterator<Item = &'a PathBuf>) -> Result<()> {
    let known = shared_before();
    let new = paths.filter(|path| !known.contains(path));
    let lines = bstr::concat(new.flat_map(|path| [path.as_os_str().as_bytes(), b"\n"]));
    if lines.is_empty() {
        return Ok(());
    }
    let home = state::home()?;
    state::create_private(&home)?;
    let file = home.join(SHARED_LIST);
    let list = std::fs::File::options().create(true).append(true).open(&file);
    list.and_then(|mut list| list.write_all(&lines)).context(|| format!("cannot write {}", shown(&file)))
}

/// Returns where the system's fusermount3 is, or where it would be if it were installed.
pub(crate) fn fusermount() -> PathBuf {
    let installed = SYSTEM_DIRS.iter().map(|dir| Path::new(dir).join("fusermount3")).find(|path| is_program(path));
    installed.unwrap_or_else(|| "/usr/bin/fusermount3".into())
}
