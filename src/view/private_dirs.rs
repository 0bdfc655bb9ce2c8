//! Serves the private directories, and keeps them in step with the directories of the project that hold them.
//!
//! [`crate::builds`] decides which directories are private. They are kept in the state directory at their paths in the
//! project, so the directories above one have *mirrors* there, which the view never shows.

use std::ffi::OsStr;
use std::os::fd::AsFd;
use std::path::Path;

use rustix::fs::{self, Mode};

use super::View;
use super::cache::Notice;
use super::ids::NodeId;
use super::nodes::Layer;
use super::request::Request;
use super::resolve::{Entry, Resolved};
use crate::backing::{self, Errno, Io, Stat, Tree, present};
use crate::builds::PrivateDirs;
use crate::fault::{Answer, Fault};
use crate::mask::FileMask;
use crate::policy::paths::Verdict;
use crate::text::shown;

impl View {
    pub fn private_dirs(&self) -> &PrivateDirs {
        &self.builds.private
    }

    /// What the view has at `path`, if that is a private directory or lies in one. `real` is what the project has there.
    pub(super) fn resolve_private(&self, path: &Path, real: Option<&Stat>) -> Answer<Option<Resolved>> {
        if self.builds.private.rule(path, real).is_none() {
            return Ok(None);
        }
        let stat = present(self.builds.private_tree.stat(path))?;
        // A name that is private only as a directory is judged as usual until the agent has made that directory.
        if stat.is_none() && real.is_none() && !self.builds.private.holds(path) {
            return Ok(None);
        }
        let entry = |stat| Resolved::Entry(Entry::new(Layer::PrivateDir, stat, Verdict::default()));
        Ok(Some(stat.map_or(Resolved::Absent, entry)))
    }

    /// Whether something new at `path` belongs in the private directories.
    pub(super) fn admits_privately(&self, path: &Path, is_dir: bool) -> Answer<bool> {
        let private = &self.builds.private;
        Ok(private.holds(path)
            || (is_dir && private.rule(path, present(self.masker.tree().stat(path))?.as_ref()).is_some()))
    }

    /// `EXDEV` makes `mv` copy what it sees and delete the source, which must not happen to what is protected.
    pub(super) fn check_may_be_copied(
        &self,
        request: Request,
        path: &Path,
        entry: &Entry,
        mask: &FileMask,
    ) -> Answer<()> {
        let holds_protected = entry.layer == Layer::Project && self.masker.protected.any_below(path);
        let rule = mask.rule().map(|rule| &**rule).or(holds_protected.then_some("holds protected files"));
        rule.map_or(Ok(()), |rule| Err(request.refuse(path, rule, Errno::PERM)))
    }

    /// Clears the real directories that the agent cannot see out of `dir`, which it is about to remove or replace, if
    /// nothing else is in it. A cache is deleted, as it would be natively. What the user has named is kept in the state.
    pub(super) fn clear_real_private_dirs(&self, request: Request, dir: &Path) -> Answer<()> {
        let project = self.masker.tree();
        let Ok(opened) = project.open_dir(dir) else { return Ok(()) };
        let mut unseen = Vec::new();
        for entry in backing::list(&opened)? {
            let path = dir.join(&entry.name);
            let real = present(Stat::at(&opened, &entry.name))?.filter(Stat::is_dir);
            match real.and_then(|real| self.builds.private.rule(&path, Some(&real))) {
                Some(rule) if !self.masker.protected.any_below(&path) => unseen.push((entry.name, path, rule)),
                _ => return Ok(()),
            }
        }
        for (name, path, rule) in unseen {
            request.caller.wait.allow_slow_work()?;
            if rule.is_built_in() {
                remove_all(&opened, &name)?;
                continue;
            }
            let kept = Path::new("removed").join(jiff::Timestamp::now().to_string()).join(&path);
            let (above, _) = Tree::at(&self.state_dir)?.make_parent(&kept)?;
            fs::renameat(&opened, &name, above, &name)
                .map_err(|_| request.refuse(&path, &rule.pattern, Errno::NOTEMPTY))?;
            let (dir, path, kept) = (shown(dir), shown(&path), shown(self.state_dir.join(kept)));
            tracing::warn!("the agent has removed {dir}, so your own {path} is now at {kept}");
        }
        Ok(())
    }

    /// Removes the mirror of a directory that is gone from the project. The view showed nothing of what it holds.
    pub(super) fn remove_private_mirror(&self, dir: &Path) {
        if let Ok((above, name)) = self.builds.private_tree.parent(dir) {
            let _ = remove_all(above, name);
        }
    }

    /// Renames a new directory of the project to a private name. Cargo makes its `target` in that way, with nothing but
    /// the tag in it, and does not fall back to copying.
    pub(super) fn adopt_cache(
        &self,
        from: (NodeId, &OsStr, &Path),
        to: (NodeId, &OsStr, &Path),
        entry: &Entry,
    ) -> Answer<()> {
        let (project, own) = (self.masker.tree(), &self.builds.private_tree);
        let source = project.open_dir(from.2)?;
        let names = backing::list(&source)?;
        if names.iter().any(|entry| entry.name != PrivateDirs::TAG || entry.kind != fs::FileType::RegularFile) {
            return Err(apart());
        }
        let (above, name) = own.make_parent(to.2)?;
        match fs::mkdirat(above, name, Mode::from_raw_mode(entry.stat.permissions())) {
            Err(Errno::EXIST) if !backing::list(own.open_dir(to.2)?)?.is_empty() => return Err(Errno::NOTEMPTY.into()),
            Ok(()) | Err(Errno::EXIST) => {}
            Err(other) => return Err(other.into()),
        }
        if !names.is_empty() {
            // The tag is written anew, because no real bytes may get to where nothing is masked.
            own.replace(&to.2.join(PrivateDirs::TAG), &[PrivateDirs::SIGNATURE, b"\n"].concat(), 0o644)?;
            fs::unlinkat(&source, PrivateDirs::TAG, fs::AtFlags::empty())?;
        }
        for path in [to.2.to_owned(), to.2.join(PrivateDirs::TAG)] {
            // Only root can give a file away, and only root needs to.
            let (uid, gid) = (fs::Uid::from_raw(entry.stat.uid), fs::Gid::from_raw(entry.stat.gid));
            let _ = own.locate(&path).and_then(|it| fs::chownat(it, "", Some(uid), Some(gid), fs::AtFlags::EMPTY_PATH));
        }
        // The node keeps its id, so the old inode's number must not be given to another file yet.
        self.keep_remains(from.0, from.1, from.2, entry, true);
        fs::unlinkat(project.parent(from.2)?.0, from.1, fs::AtFlags::REMOVEDIR)?;
        let stat = own.stat(to.2)?;
        let mut nodes = self.nodes.lock();
        if let Some(id) = nodes.unlink(from.0, from.1) {
            nodes.unlink(id, PrivateDirs::TAG.as_ref());
            nodes.link(id, to.0, to.1, false);
            let node = nodes.get_mut(id)?;
            (node.layer, node.file, node.watched) = (Layer::PrivateDir, stat.id, false);
            self.notify(Notice::Name { parent: id, name: PrivateDirs::TAG.into() });
        }
        Ok(())
    }
}

/// The answer to a rename or a link into or out of a private directory. Tools then copy, as between two filesystems.
pub(super) fn apart() -> Fault {
    Fault::new(Errno::XDEV, "a private directory is kept apart from the project")
}

fn remove_all(dir: impl AsFd, name: &OsStr) -> Io<()> {
    std::fs::remove_dir_all(backing::by_descriptor(&dir).join(name)).map_err(backing::errno)
}
