//! Turns the paths that a policy writes into paths of the host.
//!
//! [`Places`] expands `~`, variables and `*`. [`Route`] finds the symlinks on the way to a path, and [`MountTable`]
//! finds the other paths at which bind mounts show it.

use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use crate::error::{Context, Error, Result};
use crate::policy::sandbox::Place;
use crate::state;
use crate::text::mount_table_path;

const MAX_LINKS: usize = 40;

/// What `~` and relative paths stand for.
pub(crate) struct Places {
    /// The home directory as $HOME spells it, which may lead through symlinks.
    pub home: PathBuf,
    pub real_home: PathBuf,
    pub project: PathBuf,
}

impl Places {
    pub fn new(project: &Path) -> Result<Self> {
        let home = std::env::home_dir()
            .filter(|home| home.is_absolute() && home.parent().is_some())
            .ok_or_else(|| Error::usage("the sandbox needs a home directory other than /; set HOME"))?;
        Ok(Self { real_home: state::resolved(&home), home, project: project.to_owned() })
    }

    /// Returns the paths that `place` names. There are none if it uses a variable that is not set. If it holds a `*`,
    /// they are the matching paths that exist.
    pub fn expand(&self, place: &Place) -> Vec<PathBuf> {
        let Some((start, rest)) = self.split(&place.0) else { return Vec::new() };
        let mut paths = vec![start];
        for part in rest.split('/').filter(|part| !part.is_empty() && *part != ".") {
            paths = match part {
                ".." => paths.iter().map(|dir| state::resolved(&dir.join(part))).collect(),
                _ if part.contains('*') => paths.iter().flat_map(|dir| matching(dir, part)).collect(),
                _ => paths.iter().map(|dir| dir.join(part)).collect(),
            };
        }
        paths
    }

    pub fn expand_all<'a>(&'a self, places: &'a [Place]) -> impl Iterator<Item = PathBuf> + 'a {
        places.iter().flat_map(|place| self.expand(place))
    }

    /// Splits `text` into the directory that it starts from and the rest of the path.
    fn split<'a>(&self, text: &'a str) -> Option<(PathBuf, &'a str)> {
        let Some(text) = text.strip_prefix('$') else {
            return Some(match text.strip_prefix('~') {
                Some(rest) => (self.real_home.clone(), rest),
                None if text.starts_with('/') => ("/".into(), text),
                None => (self.project.clone(), text),
            });
        };
        let (variable, rest) = match text.strip_prefix('{') {
            Some(braced) => braced.split_once('}')?,
            None => text.split_once('/').unwrap_or((text, "")),
        };
        let (name, fallback) = variable.split_once(":-").map_or((variable, None), |(name, or)| (name, Some(or)));
        let value = std::env::var_os(name).map(PathBuf::from).filter(|value| value.is_absolute());
        let start =
            value.or_else(|| self.split(fallback?).map(|(dir, rest)| dir.join(rest.trim_start_matches('/'))))?;
        Some((start.components().collect(), rest))
    }
}

/// The entries of `dir` that match `pattern`, in which only `*` is special.
fn matching(dir: &Path, pattern: &str) -> Vec<PathBuf> {
    let Ok(entries) = dir.read_dir() else { return Vec::new() };
    let Ok(glob) = globset::Glob::new(&globset::escape(pattern).replace("[*]", "*")) else { return Vec::new() };
    let glob = glob.compile_matcher();
    entries.flatten().filter(|entry| glob.is_match(entry.file_name())).map(|entry| entry.path()).collect()
}

/// Where a path leads once every symlink in it has been followed.
pub(super) struct Route {
    pub end: PathBuf,
    /// The symlinks on the way, each with its target as it is written.
    pub links: Vec<(PathBuf, PathBuf)>,
}

impl Route {
    /// Follows the absolute `path`. Returns `None` if nothing exists there.
    pub fn of(path: &Path) -> Option<Self> {
        let mut route = Self { end: PathBuf::new(), links: Vec::new() };
        route.follow(path)?;
        Some(route)
    }

    fn follow(&mut self, path: &Path) -> Option<()> {
        for part in path.components() {
            if part == Component::ParentDir {
                self.end.pop();
            } else if part != Component::CurDir {
                self.end.push(part);
                if self.end.symlink_metadata().ok()?.is_symlink() {
                    let text = self.end.read_link().ok().filter(|_| self.links.len() < MAX_LINKS)?;
                    self.links.push((self.end.clone(), text.clone()));
                    self.end.pop();
                    self.follow(&text)?;
                }
            }
        }
        Some(())
    }
}

/// The host's mounts. A bind mount can show a directory at a second path.
pub(super) struct MountTable(Vec<HostMount>);

struct HostMount {
    device: Vec<u8>,
    /// The directory of the mounted filesystem that appears at `at`.
    root: PathBuf,
    at: PathBuf,
}

impl MountTable {
    pub fn read() -> Result<Self> {
        let table = std::fs::read("/proc/self/mountinfo").context(|| "cannot read /proc/self/mountinfo")?;
        let mounts = table.split(|&byte| byte == b'\n').filter_map(|line| {
            let mut fields = line.split(|&byte| byte == b' ').skip(2);
            let (device, root, at) =
                (fields.next()?.into(), mount_table_path(fields.next()?), mount_table_path(fields.next()?));
            Some(HostMount { device, root, at })
        });
        Ok(Self(mounts.collect()))
    }

    /// The other paths that show the canonical `path`, or a part of it.
    pub fn aliases(&self, path: &Path) -> Vec<PathBuf> {
        let holders = self.0.iter().filter_map(|mount| Some((mount, path.strip_prefix(&mount.at).ok()?)));
        let Some((holder, below)) = holders.max_by_key(|(mount, _)| mount.at.as_os_str().len()) else {
            return Vec::new();
        };
        let inner = holder.root.join(below);
        let identity = |path: &Path| path.symlink_metadata().ok().map(|found| (found.dev(), found.ino()));
        let same_filesystem = self.0.iter().filter(|mount| mount.device == holder.device);
        let aliases = same_filesystem.filter_map(|mount| match inner.strip_prefix(&mount.root) {
            Ok(rest) => Some(mount.at.join(rest).components().collect::<PathBuf>())
                .filter(|alias| identity(alias).is_some_and(|found| Some(found) == identity(path))),
            Err(_) => mount.root.starts_with(&inner).then(|| mount.at.clone()),
        });
        aliases.filter(|alias| !alias.starts_with(path)).collect()
    }
}
