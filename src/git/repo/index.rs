//! Reads index files with git's help, and replaces the shadow's without losing a change of the agent's.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::command::{self, Git};
use super::dir::{self, ShadowDir};
use crate::error::{Context, Error, Result};
use crate::git::format::{Format, Index, index};

/// Reads the entries of the index file at `file`. A missing file has none.
pub(super) fn read(git: &Git, file: &Path) -> Result<Index> {
    let written = fs::metadata(file).map_or(0, |it| it.mtime() as u32);
    let listing = command::run(git.command(["ls-files", "-z", "--stage", "--debug"]).env("GIT_INDEX_FILE", file), b"")?;
    index::parse(&listing, written).ok_or_else(|| Error::failure("git ls-files printed something unexpected"))
}

/// One of the shadow's index files, as it was at one moment.
pub struct IndexSnapshot {
    /// This is `None` if the file is missing, or if git cannot read it without the rest of the shadow.
    pub entries: Option<Index>,
    original: Option<Vec<u8>>,
    path: PathBuf,
    format: Format,
}

impl IndexSnapshot {
    /// Reads the index at `path`, by running git on a copy. Anything there that is not a readable file is removed.
    pub fn take(dir: &ShadowDir, path: &Path, format: Format) -> Result<Self> {
        if dir.read(path).is_err() {
            dir.remove(path)?;
        }
        let missing = Self { entries: None, original: None, path: path.into(), format };
        let Some(found) = dir.locate(path)? else { return Ok(missing) };
        let original = dir::content(&found, path)?;
        let written = fs::File::from(found.0).metadata().and_then(|it| it.modified());
        let copy = dir.scratch_file(&original)?;
        written.and_then(|time| fs::File::open(&copy)?.set_modified(time)).context(|| "cannot copy an index")?;
        Ok(Self { entries: read(&dir.scratch_repository(format)?, &copy).ok(), original: Some(original), ..missing })
    }

    /// Replaces the file with `index`. Returns false if the agent has changed or locked it since the snapshot.
    pub fn replace(&self, dir: &ShadowDir, index: &Index) -> Result<bool> {
        let (path, format) = (&self.path, self.format);
        let file = dir.scratch_file(&index::bytes(index, format))?;
        // `git write-tree` adds the cache of tree ids, which spares `git status` a walk through `HEAD`. It fails during
        // a conflict, and the index is valid without it.
        let mut write_tree = dir.scratch_repository(format)?.command(["write-tree", "--missing-ok"]);
        let _ = command::run(write_tree.env("GIT_INDEX_FILE", &file), b"");
        match dir.lock(path, &fs::read(&file).context(|| "cannot read back an index")?)? {
            Some(lock) if dir.read(path)? == self.original => lock.commit().map(|()| true),
            _ => Ok(false),
        }
    }
}
