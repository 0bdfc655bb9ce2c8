//! Which paths the user's git tracks. Git is asked once in a session, when the answer is first needed.

use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::OnceLock;

use rustc_hash::FxHashSet;
use xxhash_rust::xxh3::xxh3_64;

use crate::programs::TrustedPath;
use crate::project::Project;

pub(crate) struct Tracked {
    project: Project,
    /// The hashes of the tracked files' paths and of the directories above them.
    hashes: OnceLock<FxHashSet<u64>>,
}

impl Tracked {
    pub fn new(project: &Project) -> Self {
        Self { project: project.clone(), hashes: OnceLock::new() }
    }

    /// Whether git tracks the file at `path`, or any file below it.
    pub fn has(&self, path: &Path) -> bool {
        let hashes = self.hashes.get_or_init(|| {
            let (listing, mut hashes) = (self.listing().unwrap_or_default(), FxHashSet::default());
            for file in listing.split(|&byte| byte == 0) {
                for end in [file.len()].into_iter().chain(memchr::memrchr_iter(b'/', file)) {
                    if !hashes.insert(xxh3_64(&file[..end])) {
                        break;
                    }
                }
            }
            hashes
        });
        hashes.contains(&xxh3_64(path.as_os_str().as_bytes()))
    }

    /// The tracked paths, each followed by a NUL. Outside a repository there are none.
    fn listing(&self) -> Option<Vec<u8>> {
        let root = &self.project.root;
        root.ancestors().find(|dir| dir.join(".git").exists())?;
        let path = TrustedPath::of(&self.project);
        let mut git = Command::new(path.find("git")?);
        git.env_clear().env("PATH", path.variable()).envs(std::env::var_os("HOME").map(|home| ("HOME", home)));
        // Git run by root refuses another user's repository, unless `SUDO_UID` names that user.
        git.env("SUDO_UID", root.metadata().ok()?.uid().to_string()).env("GIT_ALLOW_PROTOCOL", "");
        git.args(["-c", "core.fsmonitor=false", "-c", "safe.bareRepository=explicit"]);
        git.args(["ls-files", "-z", "--recurse-submodules"]).current_dir(root).stdin(Stdio::null());
        Some(git.output().ok()?.stdout)
    }
}
