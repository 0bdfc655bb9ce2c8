//! Decides which files are hidden, emptied or read-only.
//!
//! The policy protects names. But a file keeps its secrets when it is renamed or linked, so each file that has had a
//! protected name is remembered by its identity, and the strictest of its names wins.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use parking_lot::RwLock;
use rustc_hash::{FxHashMap, FxHashSet};
use rustix::fs::FileType;

use super::sources::Sources;
use crate::backing::{Errno, FileId, OWN_SUFFIX, Stamp, Stat, Tree};
use crate::container;
use crate::detect::{Engine, Kind};
use crate::error::{Context, Result};
use crate::policy::Policy;
use crate::policy::paths::{Cover, Rule, Verdict};
use crate::project::Project;
use crate::secret::Secret;
use crate::store::Store;
use crate::text::shown;

/// Whether `path` is a `.git` or lies in one.
pub(crate) fn is_git_path(path: &Path) -> bool {
    path.as_os_str().as_bytes().split(|&byte| byte == b'/').any(|name| name.eq_ignore_ascii_case(b".git"))
}

/// Whether the view leaves the real file of this name alone, whatever the policy says.
pub(super) fn is_reserved(name: &OsStr) -> bool {
    name.eq_ignore_ascii_case(".git") || name.as_bytes().ends_with(OWN_SUFFIX.as_bytes())
}

/// The rule that hides a git repository which is not called `.git`.
pub(super) const SHAPE_RULE: &str = "a git repository";
/// The patterns in `config/paths.toml` that hide the stores of version control systems.
const STORE_RULES: [&str; 10] =
    [".jj", ".hg", ".sl", ".svn", ".bzr", "_darcs", ".pijul", ".fslckout", "*.fossil", ".bare"];

/// Whether a file is hidden for being part of a store. Such a file gives no known values: it holds commit ids and copies
/// of ordinary files, which must not be masked elsewhere.
fn is_store(verdict: &Verdict) -> bool {
    verdict.pattern() == SHAPE_RULE || STORE_RULES.contains(&verdict.pattern())
}

struct ProtectedFile {
    verdict: Verdict,
    path: PathBuf,
    stamp: Stamp,
    /// Whether there is no point in reading it again as it is.
    is_read: bool,
}

#[derive(Default)]
struct Followed {
    /// Files that have had a protected name during this session.
    files: FxHashMap<FileId, ProtectedFile>,
    /// The same files by their inode numbers alone. Some filesystems have no birth times, and overlayfs changes them.
    by_inode: FxHashMap<u64, FileId>,
    /// Other paths of such files. A path stays here, so that saving a new file over it changes nothing.
    aliases: FxHashMap<PathBuf, Verdict>,
    /// The names of hard-linked files, where the names call for different scans.
    link_names: FxHashMap<u64, Vec<PathBuf>>,
}

pub(crate) struct Protected {
    pub(super) tree: Tree,
    pub(super) policy: RwLock<Arc<Policy>>,
    root: PathBuf,
    pub sources: Sources,
    followed: RwLock<Followed>,
}

impl Protected {
    pub fn new(project: &Project, rules: Engine, store: Option<Arc<Store>>) -> Result<Self> {
        let tree = Tree::at(&project.root).context(|| format!("cannot open the project {}", shown(&project.root)))?;
        Ok(Self {
            tree,
            policy: RwLock::new(Arc::new(project.policy.clone())),
            root: project.root.clone(),
            sources: Sources::new(rules, store),
            followed: RwLock::default(),
        })
    }

    pub fn policy(&self) -> Arc<Policy> {
        self.policy.read().clone()
    }

    /// Replaces the policy, and forgets each file that only the old one protected.
    pub(super) fn set_policy(&self, policy: Arc<Policy>, rules: Engine) {
        self.sources.set_rules(rules);
        let old = std::mem::replace(&mut *self.policy.write(), policy.clone());
        let is_lifted = |path: &Path, noted: &Verdict| {
            let (before, now) = (old.paths.verdict(path, false), policy.paths.verdict(path, false));
            // A file that has been renamed or linked is protected by a rule that does not match its present name.
            let is_gone = |rule: &Arc<Rule>| old.paths.has(rule) && !policy.paths.has(rule);
            now.cover < before.cover
                || (before.read_only.is_some() && now.read_only.is_none())
                || noted.rule.iter().filter(|_| noted.cover != Cover::Visible).chain(&noted.read_only).any(is_gone)
        };
        let Followed { files, by_inode, aliases, .. } = &mut *self.followed.write();
        let lifted: FxHashSet<_> = files.extract_if(|_, it| is_lifted(&it.path, &it.verdict)).map(|it| it.0).collect();
        by_inode.retain(|_, id| !lifted.contains(id));
        aliases.retain(|path, verdict| !is_lifted(path, verdict));
        // New rules may find other values in them.
        files.values_mut().for_each(|noted| noted.is_read = false);
    }

    /// The verdict for whatever is or will be at `path`.
    pub fn verdict(&self, path: &Path, is_dir: bool) -> Verdict {
        static OWN: LazyLock<Arc<Rule>> =
            LazyLock::new(|| Arc::new(Rule { pattern: format!("*{OWN_SUFFIX}"), source: "built in".into() }));
        if path.as_os_str().as_bytes().ends_with(OWN_SUFFIX.as_bytes()) {
            return Verdict { cover: Cover::Hidden, rule: Some(OWN.clone()), ..Verdict::default() };
        }
        let mut verdict = self.policy.read().paths.verdict(path, is_dir);
        if let Some(database) = container::database_of(path).filter(|_| !is_dir) {
            // A SQLite database's companions hold its rows too, and it cannot be used without them.
            let database = self.verdict(database, false);
            if database.cover == Cover::Hidden {
                tighten(&mut verdict, &Verdict { read_only: None, ..database.clone() });
            }
            verdict.unscanned = verdict.unscanned.or(database.unscanned);
        }
        let followed = self.followed.read();
        if !followed.aliases.is_empty() {
            for (depth, alias) in
                path.ancestors().enumerate().filter_map(|(depth, at)| Some((depth, followed.aliases.get(at)?)))
            {
                if alias.cover != Cover::Emptied || (depth == 0 && !is_dir) {
                    tighten(&mut verdict, alias);
                }
            }
        }
        verdict
    }

    /// The verdict for the file `stat` at `path`. The strictest of its names wins.
    pub fn verdict_of(&self, path: &Path, stat: &Stat) -> Verdict {
        let mut verdict = self.verdict(path, stat.is_dir());
        if stat.kind() == FileType::Symlink && verdict.cover != Cover::Hidden && self.may_lead_to_dir(path, &verdict) {
            verdict = self.verdict(path, true);
        }
        let followed = self.followed.read();
        if stat.nlink > 1
            && verdict.unscanned.is_some()
            && followed.link_names.get(&stat.id.ino).is_some_and(|names| {
                names.iter().any(|name| self.policy.read().paths.verdict(name, false).unscanned.is_none())
            })
        {
            verdict.unscanned = None;
        }
        // With no birth time, a file with one name may be a new one that was given the same inode number.
        let linked = stat.nlink > 1 && !stat.is_dir();
        let by_identity = followed.files.get(&stat.id).filter(|_| stat.id.born != 0 || linked);
        // A rename keeps the size and the time of the last write, and a new file does not get both by chance.
        let is_alike =
            |noted: &&ProtectedFile| (noted.stamp.size, noted.stamp.mtime) == (stat.size, stat.stamp().mtime);
        let by_look = || followed.files.get(followed.by_inode.get(&stat.id.ino)?).filter(is_alike);
        let Some(noted) = by_identity.or_else(by_look) else { return verdict };
        let mut inherited = noted.verdict.clone();
        drop(followed);
        inherited.read_only = inherited.read_only.filter(|_| linked);
        if tighten(&mut verdict, &inherited) {
            self.followed.write().aliases.insert(path.to_owned(), inherited);
        }
        verdict
    }

    /// Whether a link must be judged as a directory. One named `.env` may lead to a virtualenv, for example.
    fn may_lead_to_dir(&self, path: &Path, as_file: &Verdict) -> bool {
        self.verdict(path, true).cover != as_file.cover && self.root.join(path).is_dir()
    }

    /// Remembers a file that its name protects, and returns its strong values if it is new or has changed.
    pub fn note(&self, path: &Path, stat: &Stat, verdict: &Verdict) -> Vec<Secret> {
        if (verdict.cover == Cover::Visible && verdict.read_only.is_none()) || path.file_name().is_some_and(is_reserved)
        {
            return Vec::new();
        }
        if stat.kind() == FileType::Symlink {
            return self.note_target(path, verdict);
        }
        let is_new = self.note_file(path, stat, verdict);
        if !is_new || !stat.is_file() || verdict.cover == Cover::Visible || is_store(verdict) {
            return Vec::new();
        }
        self.values(path, stat, &self.tree, path)
    }

    /// Returns whether the file is new, has changed, or is now protected more strictly.
    fn note_file(&self, path: &Path, stat: &Stat, verdict: &Verdict) -> bool {
        let same = |noted: &ProtectedFile| {
            noted.is_read && noted.stamp == stat.stamp() && noted.verdict.cover >= verdict.cover
        };
        if self.followed.read().files.get(&stat.id).is_some_and(same) {
            return false;
        }
        let mut noted =
            ProtectedFile { verdict: verdict.clone(), path: path.to_owned(), stamp: stat.stamp(), is_read: true };
        let Followed { files, by_inode, .. } = &mut *self.followed.write();
        if let Some(earlier) = files.get(&stat.id).filter(|_| stat.id.born != 0 || stat.nlink > 1) {
            tighten(&mut noted.verdict, &earlier.verdict);
        }
        files.insert(stat.id, noted);
        by_inode.insert(stat.id.ino, stat.id);
        true
    }

    /// The file inside the project that the link at `path` leads to.
    pub fn target_of(&self, link: &Path) -> Option<Stat> {
        self.tree.stat(self.root.join(link).canonicalize().ok()?.strip_prefix(&self.root).ok()?).ok()
    }

    /// Protects what a protected link leads to. A target outside the project still gives known values.
    fn note_target(&self, link: &Path, verdict: &Verdict) -> Vec<Secret> {
        let Ok(target) = self.root.join(link).canonicalize() else { return Vec::new() };
        let (Ok(machine), Ok(from_top)) = (Tree::at(Path::new("/")), target.strip_prefix("/")) else {
            return Vec::new();
        };
        let Ok(stat) = machine.stat(from_top) else { return Vec::new() };
        let mut place = link;
        if let Ok(inside) = target.strip_prefix(&self.root) {
            // A link in a hidden directory may lead back up, or be a mere shortcut to ordinary files.
            let by_own_name = link.parent().is_none_or(|dir| self.verdict(dir, true).cover != Cover::Hidden);
            if link.starts_with(inside) || verdict.cover == Cover::Visible || (stat.is_dir() && !by_own_name) {
                return Vec::new();
            }
            self.followed.write().aliases.insert(inside.to_owned(), verdict.clone());
            place = inside;
        }
        let covered = verdict.cover != Cover::Visible;
        if covered && self.note_file(place, &stat, verdict) && stat.is_file() {
            self.values(link, &stat, &machine, from_top)
        } else {
            Vec::new()
        }
    }

    /// If the file cannot be read, the next look at it tries again.
    fn values(&self, name: &Path, stat: &Stat, tree: &Tree, path: &Path) -> Vec<Secret> {
        self.sources.protected_values(name, tree, path).unwrap_or_else(|errno| {
            self.followed.write().files.entry(stat.id).and_modify(|noted| noted.is_read = errno == Errno::ACCESS);
            self.sources.failed(name, errno);
            Vec::new()
        })
    }

    /// The values of the file at `path` if it is a visible settings file that is new or has changed.
    pub fn note_settings(&self, path: &Path, stat: &Stat, verdict: &Verdict) -> Vec<Secret> {
        let counts = self.policy.read().redact.enabled
            && verdict.cover == Cover::Visible
            && verdict.unscanned.is_none()
            && Kind::is_settings_file(path);
        if counts { self.sources.settings_values(&self.tree, path, stat) } else { Vec::new() }
    }

    /// The values of what is at `path`, if it is new or has changed, and its attributes.
    pub fn note_path(&self, path: &Path) -> Option<(Vec<Secret>, Stat)> {
        let stat = self.tree.stat(path).inspect_err(|&errno| self.sources.failed(path, errno)).ok()?;
        let verdict = self.verdict_of(path, &stat);
        Some(([self.note(path, &stat, &verdict), self.note_settings(path, &stat, &verdict)].concat(), stat))
    }

    /// The values of the files that have changed since they were last read.
    pub fn changed_values(&self) -> Vec<Secret> {
        let mut paths = self.sources.settings_files();
        paths.extend(self.followed.read().files.values().map(|noted| noted.path.clone()));
        paths.iter().filter_map(|path| self.note_path(path)).flat_map(|(values, _)| values).collect()
    }

    /// Whether a hidden or emptied file lies below `dir`.
    pub fn any_below(&self, dir: &Path) -> bool {
        self.followed
            .read()
            .files
            .values()
            .any(|noted| noted.verdict.cover != Cover::Visible && noted.path.starts_with(dir))
    }

    /// Learns that a directory has moved.
    pub fn moved(&self, from: &Path, to: &Path) {
        let followed = &mut *self.followed.write();
        let paths =
            followed.files.values_mut().map(|noted| &mut noted.path).chain(followed.link_names.values_mut().flatten());
        for path in paths {
            if let Ok(below) = path.strip_prefix(from) {
                *path = to.join(below).components().collect();
            }
        }
    }

    pub(super) fn protected_inodes(&self) -> FxHashSet<u64> {
        self.followed.read().by_inode.keys().copied().collect()
    }

    pub(super) fn aliases(&self) -> Vec<PathBuf> {
        self.followed.read().aliases.keys().cloned().collect()
    }

    pub(super) fn set_link_names(&self, ino: u64, names: Vec<PathBuf>) {
        self.followed.write().link_names.insert(ino, names);
    }

    /// The names that the file at `path` is scanned under. Its other hard links count, since a name selects rules.
    pub(super) fn names_to_scan(&self, path: &Path, stat: &Stat) -> Vec<PathBuf> {
        let followed = self.followed.read();
        let others = followed.link_names.get(&stat.id.ino).filter(|_| stat.nlink > 1).into_iter().flatten();
        [path.to_owned()].into_iter().chain(others.filter(|name| *name != path).cloned()).collect()
    }
}

/// Makes `verdict` at least as strict as `other`, and tells whether that changed it.
fn tighten(verdict: &mut Verdict, other: &Verdict) -> bool {
    let covers = other.cover > verdict.cover;
    if covers {
        (verdict.cover, verdict.rule, verdict.in_baseline) = (other.cover, other.rule.clone(), false);
    }
    let freezes = verdict.read_only.is_none() && other.read_only.is_some();
    if freezes {
        verdict.read_only.clone_from(&other.read_only);
    }
    covers || freezes
}
