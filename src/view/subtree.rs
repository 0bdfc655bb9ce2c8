//! Checks what a directory's rename would do to everything below it.

use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use rustix::fs::FileType;

use super::View;
use super::nodes::Layer;
use super::request::Request;
use super::resolve::Entry;
use crate::backing::{self, Errno, FileId, Stat, present};
use crate::detect::Kind;
use crate::fault::Answer;
use crate::mask::{FileMask, is_git_path};
use crate::policy::paths::Cover;

#[derive(Default)]
pub(super) struct Below {
    /// Each directory, with its new path.
    pub dirs: Vec<(FileId, PathBuf)>,
    /// The old and new path of each file that gets values to restore at its new path.
    pub to_restore: Vec<(PathBuf, PathBuf)>,
}

impl View {
    /// Checks that everything below `from` is protected just as much below `to`.
    pub(super) fn check_below(&self, request: Request, from: &Path, to: &Path) -> Answer<Below> {
        let outcome = Mutex::new(Ok(Below::default()));
        let visit = |dir: &Path, opened| -> Answer<Vec<PathBuf>> {
            let new_dir: PathBuf = to.join(dir.strip_prefix(from).map_err(|_| Errno::IO)?).components().collect();
            // What cannot be listed cannot be checked.
            let opened: std::os::fd::OwnedFd =
                Result::map_err(opened, |_| request.refuse(from, "unreadable directory", Errno::PERM))?;
            let (mut below, mut to_restore) = (Vec::new(), Vec::new());
            for entry in backing::list(&opened)?.into_iter().filter(|entry| !is_git_path(Path::new(&entry.name))) {
                let Some(stat) = present(Stat::at(&opened, &entry.name))? else { continue };
                let (path, new) = (dir.join(&entry.name), new_dir.join(&entry.name));
                if self.check_moved(request, from, (&path, &new), &stat)? {
                    to_restore.push((path.clone(), new));
                }
                if entry.kind == FileType::Directory {
                    below.push(path);
                }
            }
            if let Ok(all) = &mut *outcome.lock() {
                all.dirs.push((Stat::of(&opened)?.id, new_dir));
                all.to_restore.append(&mut to_restore);
            }
            Ok(below)
        };
        self.masker.tree().walk(from, 1, |dir, opened| {
            let failed = outcome.lock().is_err();
            if failed { Ok(Vec::new()) } else { visit(dir, opened) }.unwrap_or_else(|fault| {
                *outcome.lock() = Err(fault);
                Vec::new()
            })
        });
        outcome.into_inner()
    }

    /// Returns whether the entry is a file that gets values to restore at its new path.
    fn check_moved(&self, request: Request, moved_dir: &Path, (old, new): (&Path, &Path), stat: &Stat) -> Answer<bool> {
        let was = self.masker.protected.verdict_of(old, stat);
        let will_be = self.masker.protected.verdict(new, stat.is_dir());
        if was.cover != will_be.cover {
            let (rule, errno) = if was.cover > will_be.cover {
                (was.pattern(), Errno::PERM)
            } else {
                (will_be.pattern(), Errno::ACCESS)
            };
            return Err(request.refuse(moved_dir, rule, errno));
        }
        if let (Some(rule), None) | (None, Some(rule)) = (&was.read_only, &will_be.read_only) {
            return Err(request.refuse(moved_dir, &rule.pattern, Errno::PERM));
        }
        self.check_stays_withheld(request, (old, new), stat, None)?;
        let stays_scanned = self.is_scanned(Layer::Project, &will_be);
        let is_readable = stat.is_file() && was.cover == Cover::Visible;
        let to_restore = is_readable && stays_scanned && self.gains_values(old, new, &was);
        if is_readable && (Kind::of(old) != Kind::of(new) || !stays_scanned || self.masker.restores_at(old)) {
            // At the new path the rules may find less, and a weak value would get another placeholder.
            let mut mask = FileMask::default();
            self.save_values(request, old, &Entry::new(Layer::Project, *stat, was), &mut mask)?;
            if let Some(rule) = mask.rule().filter(|_| !stays_scanned) {
                return Err(request.refuse(old, rule, Errno::PERM));
            }
        }
        Ok(to_restore)
    }
}
