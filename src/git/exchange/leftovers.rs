//! Finds the agent's work that cannot cross to the project, so that the user is told of it.
//!
//! It also keeps the agent's work trees out of the user's commits. Their `.git` files are in the overlay, so the user's
//! git would take them for plain directories.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use bstr::ByteSlice;

use super::Exchange;
use crate::error::Result;
use crate::git::format::{HEAD, TreePath, refs};
use crate::git::repo::{IndexSnapshot, ShadowDir};
use crate::text::{count, shown};

/// This line comes before each that veilfs adds to the real `info/exclude`.
const EXCLUDE_MARK: &[u8] = b"# veilfs: a work tree of the agent's";
const MAX_WORK_TREES: usize = 200;

/// A work tree that the agent has added to a shadow.
pub struct WorkTree {
    /// Its directory in the shadow, such as `worktrees/fix`.
    pub admin: PathBuf,
    /// Where it is, as the agent's git wrote it down.
    pub recorded: PathBuf,
    /// Where it is relative to the project, if it is in the project.
    pub inside: Option<PathBuf>,
}

pub fn work_trees(dir: &ShadowDir) -> Vec<WorkTree> {
    let work_tree = |admin: PathBuf| {
        let text = dir.read(admin.join("gitdir")).ok()??;
        let file = Path::new(OsStr::from_bytes(text.trim_end()));
        // The path starts with wherever the view was at the time, so each of its ends is tried in the overlay.
        let points_back = |end: &PathBuf| {
            let text = dir.overlay().read(end, 4096).unwrap_or_default();
            Path::new(OsStr::from_bytes(text.trim_end())).ends_with(dir.in_project(&admin))
        };
        let ends = (1..file.iter().count()).map(|skipped| file.iter().skip(skipped).collect::<PathBuf>());
        let inside = ends.filter(|end| TreePath::of(&end.with_file_name("x")).is_safe()).find(points_back);
        Some(WorkTree {
            recorded: file.parent()?.into(),
            inside: inside.and_then(|it| Some(it.parent()?.into())),
            admin,
        })
    };
    dir.work_trees().unwrap_or_default().into_iter().skip(1).take(MAX_WORK_TREES).filter_map(work_tree).collect()
}

impl Exchange {
    /// Makes the user's git ignore the agent's work trees `dirs`, which are relative to this repository. A line stays
    /// for as long as its directory does.
    pub fn exclude(&self, dirs: &[&Path]) -> Result<()> {
        let real = &self.repos.real;
        let file = real.common.join("info/exclude");
        let old = std::fs::read(&file).unwrap_or_default();
        let (mut lines, mut new) = (old.lines_with_terminator(), Vec::new());
        while let Some(line) = lines.next() {
            let pattern = (line.trim_end() == EXCLUDE_MARK).then(|| lines.next()).flatten().unwrap_or_default();
            let dir = pattern.trim_end().strip_prefix(b"/").map(|dir| dir.replace("\\", ""));
            if dir.is_none_or(|dir| real.git.start_in.join(OsStr::from_bytes(&dir)).is_dir()) {
                new.extend([line, pattern].concat());
            }
        }
        for dir in dirs.iter().map(|dir| TreePath::of(dir)).filter(|dir| !dir.is_top()) {
            let entry = [EXCLUDE_MARK, b"\n", &real.prefix.join(dir.bytes()).pattern()].concat();
            // The agent must not be able to hide new files in a directory of the user's in this way.
            if !new.contains_str(&entry) && !real.tracked("")?.iter().any(|path| dir.below(path).is_some()) {
                new.extend(new.last().is_some_and(|&last| last != b'\n').then_some(b'\n'));
                new.extend(entry);
            }
        }
        if new == old { Ok(()) } else { real.write_file(&file, &new) }
    }

    pub fn may_have_leftovers(&self) -> bool {
        !self.not_copied.is_empty() || !self.records.ledger.left.is_empty()
    }

    /// Records in the ledger the stashes, tags and staged files that only the shadow has. The caller holds the lock.
    pub fn record_leftovers(&mut self) -> Result<()> {
        let mut left = self.not_copied.clone();
        let staged = self.staged_only_in_shadow()?;
        if !staged.is_empty() {
            let names: Vec<String> = staged.iter().take(5).map(TreePath::to_string).collect();
            let (files, more) = (count(staged.len(), "file"), if staged.len() > names.len() { ", …" } else { "" });
            left.push(format!(
                "the agent has staged {files} ({}{more}); your own index does not have that",
                names.join(", ")
            ));
        }
        self.records.ledger.left = left.iter().map(|text| self.masking.mask_message(&shown(text))).collect();
        Ok(())
    }

    /// Returns the paths whose entries in the shadow's index are neither committed nor staged by the user.
    fn staged_only_in_shadow(&mut self) -> Result<Vec<TreePath>> {
        let (shadow, id_map) = (&mut self.repos.shadow, &self.records.id_map);
        let Some(index) = IndexSnapshot::take(&shadow.dir, Path::new("index"), self.repos.real.format)?.entries else {
            return Ok(Vec::new());
        };
        let head = shadow.tree_of(refs::resolve(&shadow.dir.branches()?, HEAD), id_map)?;
        let (committed, users) =
            (shadow.objects.diff(shadow.objects.empty_tree, head)?, self.records.dir.seen_index()?);
        let mut paths: Vec<&TreePath> =
            index.keys().chain(committed.keys().filter(|it| !index.contains_key(it))).collect();
        paths.retain(|&path| {
            let node = index.get(path).map(|entries| entries[0].node());
            let is_users = match (node, users.get(path).map(|entries| (path.clone(), entries[0].id))) {
                (Some(node), Some(key)) => [
                    id_map.staged.get(&key).copied(),
                    id_map.entries.get(&key).copied().flatten(),
                    id_map.submodules.get(&key).copied(),
                ]
                .contains(&Some(node.id)),
                (node, users) => node.is_none() && users.is_none(),
            };
            node != committed.get(path).and_then(|change| change.new) && !is_users
        });
        Ok(paths.into_iter().cloned().collect())
    }
}
