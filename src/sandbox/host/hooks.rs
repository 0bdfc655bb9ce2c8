//! Notices when an agent changes files that later run outside, such as a project's git hooks or its MCP servers.
//!
//! The view lets those changes through, since they may be the very work that was asked for. But `git status` does not
//! show an ignored one, so `veilfs run` names them all at exit. It compares digests from before and after the run. In
//! subdirectories it goes by the time of the last change instead, so that the start needs no walk of its own.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use parking_lot::Mutex;
use rustix::fs::FileType;
use serde::Deserialize;
use serde_json::Value;

use super::Places;
use crate::backing::{self, Tree};
use crate::error::{Context, Result};
use crate::policy::sandbox::{Place, Profile};
use crate::programs::TrustedPath;
use crate::project::Project;
use crate::text::{count, shown};

/// Of a larger file, only the time of the last change counts.
const MAX_SIZE: u64 = 16 << 20;
/// The walk is limited because the agent can make a watched path a link to any directory.
const MAX_FILES: usize = 20_000;
const MAX_NAMED: usize = 12;
/// Installed packages and further work trees bring such files of their own, which no tool reads from here.
const NOT_ENTERED: [&str; 5] = [".git", "node_modules", "site-packages", "worktrees", ".worktrees"];

#[derive(Deserialize)]
struct BuiltIn {
    watch: Vec<Place>,
}

/// The watched files of one view's directory, as they were at the start.
pub(super) struct Hooks<'a> {
    project: Project,
    profile: &'a Profile,
    built_in: Vec<Place>,
    started: (i64, i64),
    before: BTreeMap<PathBuf, blake3::Hash>,
}

impl<'a> Hooks<'a> {
    pub fn survey(project: &Project, profile: &'a Profile) -> Result<Self> {
        let built_in: BuiltIn =
            toml::from_str(include_str!("../../../config/watch.toml")).context(|| "config/watch.toml")?;
        // The time is taken from a new file, because files get theirs from a clock that lags behind the exact one.
        let dir = project.state.dir();
        let now = tempfile::tempfile_in(dir).and_then(|file| file.metadata());
        let now = now.context(|| format!("cannot create a file in {}", shown(dir)))?;
        let (started, before) = ((now.ctime(), now.ctime_nsec()), BTreeMap::new());
        let hooks = Self { project: project.clone(), profile, built_in: built_in.watch, started, before };
        Ok(Self { before: hooks.digests()?, ..hooks })
    }

    fn digests(&self) -> Result<BTreeMap<PathBuf, blake3::Hash>> {
        let places = Places::new(&self.project.root)?;
        let built_in = places.expand_all(&self.built_in).map(|path| (path, &[][..]));
        let watched = places.expand_all(&self.profile.watch).map(|path| (path, &self.profile.watch_keys[..]));
        let files = watched.chain(built_in).flat_map(|(path, keys)| files_at(&path).map(move |file| (file, keys)));
        Ok(files.filter_map(|(file, keys)| Some((file.clone(), digest(&file, keys)?))).collect())
    }

    /// The files that have been added, changed or removed since the start.
    pub fn changed(&self) -> Result<BTreeSet<PathBuf>> {
        let after = self.digests()?;
        let is_new = |file: &PathBuf| {
            !after.contains_key(file)
                && file.symlink_metadata().is_ok_and(|it| (it.ctime(), it.ctime_nsec()) >= self.started)
        };
        let others = self.in_subdirectories()?.into_iter().chain(self.git_hooks());
        let differing =
            self.before.keys().chain(after.keys()).filter(|file| self.before.get(*file) != after.get(*file));
        Ok(others.flat_map(|path| files_at(&path)).filter(is_new).chain(differing.cloned()).collect())
    }

    fn in_subdirectories(&self) -> Result<Vec<PathBuf>> {
        let root = &self.project.root;
        let starts: BTreeSet<&OsStr> = self.built_in.iter().filter_map(|it| Path::new(&it.0).iter().next()).collect();
        let dirs = Mutex::new(Vec::new());
        let tree = Tree::at(root).context(|| format!("cannot open {}", shown(root)))?;
        tree.walk(Path::new(""), 2, |dir, opened| {
            let mut entries = opened.and_then(backing::list).unwrap_or_default();
            if entries.iter().any(|entry| starts.contains(&*entry.name)) {
                dirs.lock().push(root.join(dir));
            }
            entries.retain(|it| it.kind == FileType::Directory && NOT_ENTERED.iter().all(|name| it.name != *name));
            entries.into_iter().map(|entry| dir.join(entry.name)).collect()
        });
        let places = dirs.into_inner().iter().map(|dir| Places::new(dir)).collect::<Result<Vec<_>>>()?;
        Ok(places.iter().flat_map(|places| places.expand_all(&self.built_in)).collect())
    }

    /// The real repository's hooks that lie in the project, by `core.hooksPath` or as the targets of links.
    fn git_hooks(&self) -> Vec<PathBuf> {
        let (root, mut git) = (&self.project.root, TrustedPath::of(&self.project).command("git"));
        let asked = git.args(["rev-parse", "--git-path", "hooks"]).current_dir(root).stdin(Stdio::null()).output();
        let Some(output) = asked.ok().filter(|output| output.status.success()) else { return Vec::new() };
        let hooks =
            root.join(OsStr::from_bytes(output.stdout.trim_ascii_end())).read_dir().into_iter().flatten().flatten();
        let hooks = hooks.flat_map(|hook| [hook.path().canonicalize().unwrap_or_default(), hook.path()]);
        hooks
            .filter(|hook| hook.strip_prefix(root).is_ok_and(|it| !it.starts_with(".git") && !it.starts_with("..")))
            .collect()
    }
}

/// Words the warning about the changed `files`, with those of the project at `root` relative to it.
pub(super) fn warning(files: &BTreeSet<PathBuf>, root: &Path) -> Option<String> {
    let short = |file: &PathBuf| file.strip_prefix(root).unwrap_or(file).to_owned();
    let mut names: BTreeSet<PathBuf> = files.iter().map(short).collect();
    // Directories stand in for the deepest files, so that many files in one place cannot push another out of the list.
    while let Some(depth) =
        names.iter().map(|name| name.iter().count()).max().filter(|&most| most > 2 && names.len() > MAX_NAMED)
    {
        names = names.iter().map(|name| name.iter().take(depth - 1).collect()).collect();
    }
    let all = names.iter().map(shown).reduce(|all, name| format!("{all}, {name}"))?;
    let files = count(files.len(), "file");
    Some(format!(
        "{all} changed, and can run commands without veilfs; check the {files} before you use git or an agent there"
    ))
}

/// The file at `path`, or the files below it. A link counts as a file.
fn files_at(path: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let walk = || ignore::WalkBuilder::new(path).standard_filters(false).build().take(MAX_FILES).flatten();
    let below =
        path.is_dir().then(walk).into_iter().flatten().filter(|it| it.file_type().is_some_and(|kind| !kind.is_dir()));
    let own = path.symlink_metadata().is_ok_and(|found| !found.is_dir()).then(|| path.to_owned());
    below.map(ignore::DirEntry::into_path).chain(own)
}

/// A digest of the part of `file` that can run commands, if it has one.
fn digest(file: &Path, keys: &[String]) -> Option<blake3::Hash> {
    let mut hasher = blake3::Hasher::new();
    let found = file.metadata().ok().filter(|found| found.is_file());
    let content = found
        .as_ref()
        .filter(|it| it.len() <= MAX_SIZE)
        .and_then(|_| backing::read_following_links(file, MAX_SIZE).ok());
    match content.as_ref().filter(|_| !keys.is_empty()).and_then(|content| parse(file, content)) {
        Some(settings) => feed_keys(&settings, keys, "", &mut hasher),
        None => {
            let facts = found.map(|it| (it.mode(), content.is_none().then(|| (it.ctime(), it.ctime_nsec()))));
            hasher
                .update(format!("{:?} {facts:?}", file.read_link().ok()).as_bytes())
                .update(&content.unwrap_or_default());
        }
    }
    (hasher.count() > 0).then(|| hasher.finalize())
}

fn parse(file: &Path, content: &[u8]) -> Option<Value> {
    let as_toml = || toml::from_slice(content).ok().filter(|_| file.extension() == Some("toml".as_ref()));
    serde_json::from_slice(content).ok().or_else(as_toml)
}

/// Hashes the values of `keys`, at any depth. Agents write their own counters and preferences to these files all the
/// time, so the other keys are ignored.
fn feed_keys(value: &Value, keys: &[String], place: &str, hasher: &mut blake3::Hasher) {
    let Value::Object(entries) = value else { return };
    for (key, value) in entries {
        if !keys.contains(key) {
            feed_keys(value, keys, &format!("{place}/{key}"), hasher);
        } else if !matches!(value.to_string().as_str(), "{}" | "[]" | "null") {
            hasher.update(format!("{place}/{key}={value}\n").as_bytes());
        }
    }
}
