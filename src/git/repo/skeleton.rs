//! Makes an empty repository in the overlay, and tells whether a shadow still has all its parts.
//!
//! A new shadow is *closed*: its work tree is an empty directory inside it, so that `git clean` cannot take the
//! project's files for untracked ones while the index is still missing. A *boundary* is a repository that stays closed.
//! It stands where a real repository has no shadow, so that the git of an outer repository still leaves those files alone.

use std::fs;
use std::path::{Path, PathBuf};

use bstr::ByteSlice;

use super::dir::ShadowDir;
use crate::error::{Context, Result};
use crate::git::format::Format;

/// The file with the copied settings. The shadow's `config`, which the agent may edit, includes it. Its presence also
/// marks a directory as a shadow.
pub const COPIED_CONFIG: &str = "veilfs/config";
/// The directory through which the agent's git asks veilfs for something.
pub const REQUESTS: &str = "veilfs/requests";
const BOUNDARY: &str = "veilfs/boundary";

/// The shadow's own settings. They turn off automatic pruning, which would remove objects that the id map relies on.
const OWN_CONFIG: &str = include_str!("template/config");
/// The lines that `open_for_work` takes out of the config. Earlier releases wrote the second, which go-git refuses.
const CLOSING_LINES: [&str; 2] = ["worktree = veilfs/nothing", "preciousObjects = true"];
/// Git never removes one of these, so the lack of one shows damage.
const PARTS: [&str; 7] = ["config", "packed-refs", "logs", "objects/pack", "refs/heads", "refs/tags", REQUESTS];

impl ShadowDir {
    /// Makes a closed repository with no commit in the scratch directory, and returns its path.
    pub fn skeleton(&self, format: Format, head: &str) -> Result<PathBuf> {
        self.skeleton_with(format, head, (COPIED_CONFIG, ""))
    }

    pub fn boundary(&self) -> Result<PathBuf> {
        let note = "veilfs cannot show this repository, and has told the user why.\n";
        self.skeleton_with(Format::Sha1, "ref: refs/heads/hidden-by-veilfs\n", (BOUNDARY, note))
    }

    fn skeleton_with(&self, format: Format, head: &str, marker: (&str, &str)) -> Result<PathBuf> {
        let dir = self.scratch_path()?;
        let subdirs = ["hooks", "info", "objects/info", "veilfs/nothing"].iter().chain(&PARTS[2..]);
        let config = format.config() + OWN_CONFIG;
        let files = [("HEAD", head), ("config", &config), ("packed-refs", ""), marker];
        (subdirs.into_iter().try_for_each(|sub| fs::create_dir_all(dir.join(sub))))
            .and_then(|()| files.iter().try_for_each(|(name, text)| fs::write(dir.join(name), text)))
            .context(|| "cannot create the shadow")?;
        Ok(dir)
    }

    /// Puts a boundary in the shadow's place, if nothing is there.
    pub fn ensure_boundary(&self) -> Result<()> {
        if self.has("") { Ok(()) } else { self.place_if_free(&self.boundary()?) }
    }

    pub fn is_boundary(&self) -> bool {
        matches!(self.locate(BOUNDARY), Ok(Some(_))) && !self.has(COPIED_CONFIG)
    }

    pub fn has_all_parts(&self) -> bool {
        PARTS.iter().all(|part| matches!(self.locate(part), Ok(Some(_))))
    }

    /// Gives a shadow that an earlier release made the parts that it did not have then.
    pub fn add_missing_parts(&self) -> Result<()> {
        for part in PARTS[2..].iter().filter(|part| !self.has(part)) {
            let dir = self.scratch_path()?;
            fs::create_dir(&dir).context(|| "cannot create a directory in the shadow")?;
            self.place(&dir, part)?;
        }
        self.edit_packed(|_| {})
    }

    /// Gives the shadow its work tree. It also takes out a `core.hooksPath` of `hooks_path`, which tools such as husky
    /// set: the shadow's own hooks run those in that directory, and also tell the agent when a commit is held.
    pub fn open_for_work(&self, hooks_path: Option<&Path>) -> Result<()> {
        let hooks = hooks_path.map(|path| format!("hooksPath = {}", path.display()));
        let is_kept = |line: &&[u8]| {
            !CLOSING_LINES.into_iter().chain(hooks.as_deref()).any(|it| line.trim().eq_ignore_ascii_case(it.as_bytes()))
        };
        let old = self.read("config")?.unwrap_or_default();
        let new = bstr::concat(old.lines_with_terminator().filter(is_kept));
        if new == old {
            return Ok(());
        }
        match self.lock("config", &new)? {
            Some(lock) if self.read("config")?.as_ref() == Some(&old) => lock.commit(),
            _ => Err(self.locked_by_agent("config")),
        }
    }
}
