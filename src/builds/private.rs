//! Decides which directories are private: the agent has one of its own there, and never sees the real one.
//!
//! A directory is private if `paths.private` names it, if it is a build tool's cache by its name and its neighbour, or
//! if the real one has a `CACHEDIR.TAG`. It is never private if git tracks a file in it. Each directory is judged when
//! it is first seen, and the answer holds for the session, so that it cannot change in the middle of an `rm -rf`.

use std::ffi::OsStr;
use std::path::Path;
use std::sync::Arc;

use parking_lot::RwLock;
use rustc_hash::FxHashMap;
use rustix::fs::FileType;

use super::tracked::Tracked;
use super::{after_move, open, tools};
use crate::backing::{self, Stat, Tree};
use crate::error::Result;
use crate::mask::is_git_path;
use crate::policy::paths::{BUILT_IN, Cover, Paths, Rule};
use crate::project::Project;

#[derive(Clone)]
enum Judged {
    Shared,
    /// A rule would make it private, but git tracks a file in it.
    Tracked,
    /// It is a private directory, or lies in one.
    Private(Arc<Rule>),
}

pub(crate) struct PrivateDirs {
    project: Tree,
    paths: RwLock<Paths>,
    tracked: Arc<Tracked>,
    /// Where the private directories are kept, if this session may make some.
    own: Option<Tree>,
    judged: RwLock<FxHashMap<Box<OsStr>, Judged>>,
}

impl PrivateDirs {
    /// The file by which a tool marks its cache directory, and how that file begins (https://bford.info/cachedir/).
    pub const TAG: &str = "CACHEDIR.TAG";
    pub const SIGNATURE: &[u8] = b"Signature: 8a477f597d28d172789f06886806bc55";

    pub(super) fn new(project: &Project, tracked: Arc<Tracked>, own: Option<Tree>) -> Result<Self> {
        let paths = RwLock::new(project.policy.paths.clone());
        Ok(Self { project: open(&project.root)?, paths, tracked, own, judged: RwLock::default() })
    }

    /// For a command that only reports.
    pub fn of(project: &Project) -> Result<Self> {
        Self::new(project, Arc::new(Tracked::new(project)), None)
    }

    /// Replaces the path rules. Only the directories of which the new ones say something else are judged again.
    pub fn set_paths(&self, paths: &Paths) {
        let old = std::mem::replace(&mut *self.paths.write(), paths.clone());
        let says = |paths: &Paths, dir: &Path| {
            let verdict = paths.verdict(dir, true);
            (verdict.cover, verdict.private.is_some(), verdict.read_only.is_some())
        };
        self.judged.write().retain(|dir, _| says(&old, Path::new(dir)) == says(paths, Path::new(dir)));
    }

    /// The rule by which `path` is a private directory or lies in one. `real` is what the project has at `path`.
    pub fn rule(&self, path: &Path, real: Option<&Stat>) -> Option<Arc<Rule>> {
        let judged = match real {
            Some(real) if real.is_dir() => self.judge(path, true),
            Some(_) => self.judge(path.parent()?, true),
            None => self.judge(path, false),
        };
        if let Judged::Private(rule) = judged { Some(rule) } else { None }
    }

    /// Whether the directory that holds `path` is private.
    pub fn holds(&self, path: &Path) -> bool {
        path.parent().is_some_and(|dir| matches!(self.judge(dir, true), Judged::Private(_)))
    }

    /// `is_dir` is false for a name that may never become a directory, which is not worth remembering.
    fn judge(&self, dir: &Path, is_dir: bool) -> Judged {
        let Some(parent) = dir.parent() else { return Judged::Shared };
        if let Some(judged) = self.judged.read().get(dir.as_os_str()) {
            return judged.clone();
        }
        let judged = match self.judge(parent, true) {
            Judged::Private(_) if !is_dir => return self.judge(parent, true),
            inside @ Judged::Private(_) => inside,
            _ => match self.matching_rule(dir, is_dir) {
                None if !is_dir => return Judged::Shared,
                None => Judged::Shared,
                Some(_) if self.tracked.has(dir) => Judged::Tracked,
                Some(rule) => {
                    self.provide(dir, &rule);
                    Judged::Private(rule)
                }
            },
        };
        self.judged.write().entry(dir.as_os_str().into()).or_insert(judged).clone()
    }

    fn matching_rule(&self, dir: &Path, may_have_tag: bool) -> Option<Arc<Rule>> {
        if is_git_path(dir) {
            return None;
        }
        let verdict = self.paths.read().verdict(dir, true);
        if verdict.cover == Cover::Hidden || verdict.read_only.is_some() {
            return None;
        }
        // A visible path has a rule only if `show` matches it, and that keeps it shared.
        if verdict.private.is_some() || verdict.rule.is_some() {
            return verdict.private;
        }
        let name = dir.file_name()?.to_str().unwrap_or_default();
        let exists = |path: &Path| self.project.stat(path).is_ok();
        let has_tag =
            || self.project.read(&dir.join(Self::TAG), 4096).is_ok_and(|tag| tag.starts_with(Self::SIGNATURE));
        let pattern = match tools::private_beside(name).filter(|file| exists(&dir.with_file_name(file))) {
            Some(file) => format!("{name}/ beside {file}"),
            // A virtualenv may have the tag too, but it holds the packages that the user has installed.
            None if may_have_tag && has_tag() && !exists(&dir.join("pyvenv.cfg")) => Self::TAG.into(),
            None => return None,
        };
        Some(Arc::new(Rule { pattern, source: BUILT_IN.into() }))
    }

    /// A tool makes its cache when it needs it, but a program may count on a directory that the user has named. So
    /// that one starts out empty, if the real one exists.
    fn provide(&self, dir: &Path, rule: &Rule) {
        if let Some(own) = self.own.as_ref().filter(|_| !rule.is_built_in() && self.project.dir(dir).is_ok()) {
            // If this fails, so does the agent's own `mkdir`, which then gives the reason.
            let _ = own.make_parent(&dir.join("file"));
        }
    }

    /// Makes the agent's side of each directory at the top of the project that the user has named or that a build tool
    /// fills, if the real one exists. A sandbox can then mount it before the agent's first build.
    pub fn provide_build_dirs(&self) {
        let top = self.project.open_dir(Path::new("")).and_then(backing::list).unwrap_or_default();
        for entry in top.iter().filter(|entry| entry.kind == FileType::Directory) {
            let dir = Path::new(&entry.name);
            if let (Judged::Private(_), Some(own)) = (self.judge(dir, true), &self.own)
                && dir.to_str().and_then(tools::private_beside).is_some()
            {
                let _ = own.make_parent(&dir.join("file"));
            }
        }
    }

    /// A directory that was shared stays so at its new path, unless a rule names that path.
    pub(super) fn moved(&self, from: &Path, to: &Path) {
        let mut judged = self.judged.write();
        let affected = |dir: &Path| dir.starts_with(from) || dir.starts_with(to);
        let before: Vec<_> = judged.extract_if(|dir, _| affected(Path::new(dir))).collect();
        for (old, was) in before {
            let Some(new) = after_move(Path::new(&old), from, to) else { continue };
            if matches!(was, Judged::Tracked)
                || matches!(was, Judged::Shared if self.matching_rule(&new, false).is_none())
            {
                judged.insert(new.into_os_string().into(), was);
            }
        }
    }
}
