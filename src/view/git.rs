//! Which `.git` the view shows. A real one is never served: in its place is one from the overlay, or nothing.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::ids::NodeId;
use super::nodes::Layer;
use super::request::Caller;
use super::resolve::{Entry, Resolved};
use super::{Git, View};
use crate::backing::{self, Errno, Io, OWN_SUFFIX, present};
use crate::fault::{Answer, Wait, check_caller};
use crate::mask::is_git_path;
use crate::policy::git::Mode;
use crate::policy::paths::{Cover, Verdict};
use crate::progress::Progress;

/// What the view needs to know of the project's repositories. No method may block.
pub(crate) trait Repositories: Send + Sync {
    /// Hears that the agent has changed something below a `.git`.
    fn changed(&self);
    /// Whether the overlay's `.git` in `dir` may be served. `has_real` says whether the project has a `.git` there.
    fn serves(&self, dir: &Path, has_real: bool) -> bool;
    /// Whether the shadows are still being made, so that nothing in a `.git` may be served yet.
    fn are_starting(&self) -> bool;
    /// Hears that the file at `path` is withheld, so that `git add -A` would fail on it.
    fn withheld(&self, path: &Path);
    /// Whether a real repository is in `dir` or below it.
    fn has_any_in(&self, dir: &Path) -> bool;
}

/// Returns the file in the overlay that marks `dir` as a work tree which the agent began in an empty directory.
fn work_tree_note(dir: &Path) -> PathBuf {
    dir.join(format!("work-tree{OWN_SUFFIX}"))
}

impl View {
    pub fn wait_for_shadows(&self, wait: Wait) -> Answer<()> {
        while self.repositories.get().is_some_and(|repositories| repositories.are_starting()) {
            wait.allow_slow_work()?;
            check_caller()?;
            std::thread::sleep(Duration::from_millis(5));
        }
        Ok(())
    }

    /// Waits until the names in `dir` may be served. Nothing below a `.git` can be reached but through those.
    pub(super) fn wait_if_git(&self, caller: &Caller, dir: NodeId) -> Answer<()> {
        let is_starting = self.repositories.get().is_some_and(|repositories| repositories.are_starting());
        if !is_starting || self.nodes.lock().get(dir)?.layer != Layer::Git {
            return Ok(());
        }
        caller.wait.allow_slow_work()?;
        // The daemon's own walk comes from outside the sandbox, and so has no process id.
        let _progress = (caller.pid != 0).then(|| Progress::of("git waits until its history has been masked"));
        self.wait_for_shadows(caller.wait)
    }

    pub(super) fn resolve_git(&self, path: &Path) -> Answer<Resolved> {
        let is_top = path.parent().is_some_and(|dir| !is_git_path(dir));
        let served = if is_top && !self.serves_git(path) { None } else { present(self.overlay.stat(path))? };
        Ok(match served {
            Some(stat) => Resolved::Entry(Entry::new(Layer::Git, stat, Verdict::default())),
            None if is_top && present(self.masker.tree().stat(path))?.is_some() => Resolved::Hidden(".git".into()),
            None => Resolved::Absent,
        })
    }

    /// Whether the policy lets the view have the `.git` that `path` is or lies in.
    pub(super) fn allows_git(&self, path: &Path) -> bool {
        let top = path.ancestors().take_while(|it| is_git_path(it)).last().unwrap_or(path);
        self.options.git != Git::None
            && self.masker.policy().git.mode != Mode::Hidden
            && self.masker.protected.verdict(top, true).cover != Cover::Hidden
    }

    /// Whether the `.git` at `path` comes from the overlay.
    pub(super) fn serves_git(&self, path: &Path) -> bool {
        let is_allowed = self.allows_git(path);
        let dir = path.parent().unwrap_or(path);
        let has_real = || self.masker.tree().stat(&dir.join(".git")).is_ok();
        is_allowed && self.repositories.get().is_none_or(|repositories| repositories.serves(dir, has_real()))
    }

    /// Notes that the agent is about to make the `.git` file at `path`. If its directory is empty, as that of a new work
    /// tree is, then everything that will be in it is the agent's own checkout.
    pub(super) fn note_work_tree(&self, path: &Path) -> Answer<()> {
        let dir = path.parent().unwrap_or(path);
        if backing::list(self.masker.tree().open_dir(dir)?)?.is_empty() {
            self.overlay.replace(&work_tree_note(dir), &self.identity_of(dir)?, 0o600)?;
        }
        Ok(())
    }

    fn identity_of(&self, dir: &Path) -> Io<Vec<u8>> {
        self.masker.tree().stat(dir).map(|stat| format!("{} {}", stat.id.ino, stat.id.born).into())
    }

    /// Whether the read-only `path` is only the copy of a read-only file in a work tree of the agent's. Git could not
    /// check such a work tree out, or remove it, if it could not write that copy.
    pub(super) fn is_copy_in_work_tree(&self, path: &Path) -> bool {
        let is_read_only = |path: &Path| self.masker.protected.policy().paths.verdict(path, true).read_only.is_some();
        path.ancestors().skip(1).filter(|dir| !dir.as_os_str().is_empty()).any(|dir| {
            let is_noted = self.overlay.read(&work_tree_note(dir), 64).is_ok_and(|it| Ok(it) == self.identity_of(dir));
            is_noted && !is_read_only(dir) && path.strip_prefix(dir).is_ok_and(is_read_only)
        })
    }

    /// Refuses a rename that would move a real repository. veilfs runs git there by its path, so the agent could
    /// otherwise put a link to some other repository in its place, and would be shown that one.
    pub fn check_no_repository_moves(&self, caller: &Caller, ends: [(NodeId, &OsStr); 2]) -> Answer<()> {
        let Some(repositories) = self.repositories.get().filter(|_| self.options.git != Git::None) else {
            return Ok(());
        };
        for (parent, name) in ends {
            let path = self.path_in(parent, name)?;
            if repositories.has_any_in(&path) && self.masker.tree().stat(&path).is_ok() {
                return Err(self.request(caller, "rename").refuse(&path, "holds a git repository", Errno::PERM));
            }
        }
        Ok(())
    }
}
