//! Where veilfs keeps what it knows about a project, outside the project.

use std::fs::{DirBuilder, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use crate::error::{Context, Error, Result};
use crate::text::shown;

/// One project's state directory. Naming it creates nothing.
#[derive(Clone, Debug)]
pub(crate) struct State {
    dir: PathBuf,
}

impl State {
    /// `root` is the project's canonical path.
    pub fn of(root: &Path) -> Result<Self> {
        let name = root.file_name().unwrap_or_default().to_string_lossy();
        let label: String = name.chars().filter(|c| c.is_ascii_alphanumeric() || "-_".contains(*c)).take(40).collect();
        let hash = blake3::hash(root.as_os_str().as_bytes()).to_hex();
        Ok(Self::at(home()?.join(format!("{label}-{}", &hash[..16]))))
    }

    pub fn at(dir: PathBuf) -> Self {
        Self { dir }
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// A directory inside the state directory, created with mode 0700 if it is missing.
    pub fn subdir(&self, name: &str) -> Result<PathBuf> {
        let dir = self.dir.join(name);
        create_private(&dir)?;
        Ok(dir)
    }

    /// Where the audit log is, unless the user names another place.
    pub fn audit_log(&self) -> PathBuf {
        self.dir.join("audit.jsonl")
    }

    /// The mirror of the project's tree that holds the agent's own emptied files and `.git` directories.
    pub fn overlay(&self) -> Result<PathBuf> {
        self.subdir("overlay")
    }

    /// What each running task holds a shared lock on, so that its secrets are not pruned before it writes them.
    pub fn tasks_lock(&self) -> Result<File> {
        let dir = self.subdir("homes")?;
        File::open(&dir).context(|| format!("cannot open {}", shown(&dir)))
    }
}

/// Creates `dir` and its missing parents with mode 0700.
pub(crate) fn create_private(dir: &Path) -> Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(dir).context(|| format!("cannot create {}", shown(dir)))
}

/// The directory that holds every project's state.
pub(crate) fn home() -> Result<PathBuf> {
    Ok(xdg("XDG_STATE_HOME", ".local/state")?.join("veilfs"))
}

/// The user's own policy file, which need not exist.
pub(crate) fn user_config() -> Result<PathBuf> {
    Ok(xdg("XDG_CONFIG_HOME", ".config")?.join("veilfs/config.toml"))
}

fn xdg(variable: &str, below_home: &str) -> Result<PathBuf> {
    // The XDG specification says to ignore a relative value.
    std::env::var_os(variable)
        .map(PathBuf::from)
        .filter(|dir| dir.is_absolute())
        .or_else(|| Some(std::env::home_dir()?.join(below_home)))
        .ok_or_else(|| Error::usage(format!("there is no home directory; set HOME or {variable}")))
}

/// `path` made absolute and free of symlinks, as far as it exists.
pub(crate) fn resolved(path: &Path) -> PathBuf {
    let path = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
    match (path.canonicalize(), path.parent(), path.file_name()) {
        (Ok(real), ..) => real,
        (Err(_), Some(parent), Some(name)) => resolved(parent).join(name),
        _ => path,
    }
}
