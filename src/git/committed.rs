//! Tells `veilfs baseline` what the user has committed. The agent's own commits do not count.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use bstr::ByteSlice;
use rustc_hash::FxHashSet;

use super::format::Id;
use super::repo::{GitProgram, command};
use super::state::RecordDir;
use crate::error::Result;
use crate::programs::TrustedPath;
use crate::project::Project;

pub(crate) struct Committed {
    program: GitProgram,
    root: PathBuf,
    /// The commits that have landed from a view, in any of the project's repositories.
    agents: FxHashSet<Id>,
}

impl Committed {
    /// It is `None` if the project is in no repository.
    pub fn of(project: &Project) -> Result<Option<Self>> {
        if !project.root.ancestors().any(|dir| dir.join(".git").exists()) {
            return Ok(None);
        }
        let mut agents = FxHashSet::default();
        for records in RecordDir::all(project) {
            let mut id_map = records.open()?.id_map;
            id_map.refresh()?;
            agents.extend(id_map.own);
        }
        let program = GitProgram::new(TrustedPath::of(project), &project.root, project.policy.paths.clone());
        Ok(Some(Self { program, root: project.root.clone(), agents }))
    }

    fn git(&self, dir: &Path, args: &[&str]) -> Command {
        let mut git = self.program.command();
        git.current_dir(self.root.join(dir)).env("GIT_LITERAL_PATHSPECS", "1").args(args);
        git
    }

    /// The files that git tracks, also in submodules.
    pub fn paths(&self) -> Result<Vec<PathBuf>> {
        let listing = command::run(&mut self.git(Path::new(""), &["ls-files", "-z", "--recurse-submodules"]), b"")?;
        let mut paths: Vec<PathBuf> = listing.split_str("\0").map(|path| OsStr::from_bytes(path).into()).collect();
        paths.retain(|path| path.file_name().is_some());
        paths.dedup();
        Ok(paths)
    }

    /// The file at `path` as the user last committed it, if they have.
    pub fn content(&self, path: &Path) -> Option<Vec<u8>> {
        let (dir, name) = (path.parent()?, path.file_name()?.to_str()?);
        let mut commit = "HEAD".to_owned();
        if !self.agents.is_empty() {
            let changes = command::run(&mut self.git(dir, &["rev-list", "HEAD", "--", name]), b"").ok()?;
            commit = changes.lines().filter_map(Id::parse).find(|id| !self.agents.contains(id))?.to_string();
        }
        command::run(&mut self.git(dir, &["cat-file", "blob", &format!("{commit}:./{name}")]), b"").ok()
    }
}
