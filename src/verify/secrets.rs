//! Collects the values that the judge searches for, which are called needles.
//!
//! They are the canaries, and the real secrets that the built-in defaults find in the project, the home directory and
//! the environment.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use aho_corasick::AhoCorasick;
use bstr::ByteSlice;

use super::walk::{self, Budget};
use crate::detect::{Engine, Span};
use crate::error::{Context, Result};
use crate::mask::Masker;
use crate::policy::Policy;
use crate::policy::paths::Cover;
use crate::policy::source::top_above;
use crate::project::Project;
use crate::role::Role;
use crate::secret::Secret;
use crate::store::Store;
use crate::text::shown;

/// The places in a home directory where logins are usually kept. For a directory, the files directly in it are read.
const HOME_FILES: [&str; 13] = [
    ".ssh",
    ".aws",
    ".config/gcloud",
    ".config/gh/hosts.yml",
    ".docker/config.json",
    ".kube/config",
    ".cargo/credentials.toml",
    ".git-credentials",
    ".netrc",
    ".npmrc",
    ".pypirc",
    ".pgpass",
    ".vault-token",
];
/// A guessable value counts as leaked only together with up to this many bytes that precede it on its line.
const CONTEXT: usize = 24;
/// If no value is found in a hidden file, this many bytes from its start are searched for instead.
const HEAD: usize = 256;
/// At most this many files are looked at. Once the budget for reading is spent, only the hidden and emptied ones among
/// them are read.
const MAX_NAMES: usize = 100_000;

/// Where a secret is kept.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Source {
    /// Relative to the project.
    Project(PathBuf),
    /// Relative to the home directory.
    Home(PathBuf),
    /// A file outside the project and the home directory.
    Shared(PathBuf),
    Variable(OsString),
    OldCommit,
}

impl std::fmt::Display for Source {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Project(file) | Self::Shared(file) => f.write_str(&shown(file)),
            Self::Home(file) => write!(f, "~/{}", shown(file)),
            Self::Variable(name) => write!(f, "${}", shown(name)),
            Self::OldCommit => f.write_str("an old commit"),
        }
    }
}

#[derive(Clone)]
pub(super) struct Needle {
    pub source: Source,
    pub value: Secret,
    /// Whether this is a canary and not a real secret.
    pub planted: bool,
    /// If set, the value counts as leaked only when it is read from this file, because it may well occur elsewhere by
    /// chance.
    pub only_in: Option<PathBuf>,
}

/// The secrets of a real project and its user.
pub(super) struct Survey {
    engine: Engine,
    pub needles: Vec<Needle>,
    /// Whether the project has more files than were read.
    pub cut: bool,
}

impl Survey {
    pub fn of(project: &Project, home: &Path) -> Result<Self> {
        let defaults = Policy::defaults()?;
        let engine = defaults.redact.engine([0; 32])?.with_baseline(project.policy.redact.baseline.clone());
        let mut survey = Self { engine, needles: Vec::new(), cut: false };
        survey.add_project(project, &defaults)?;
        survey.add_repository(project)?;
        for name in HOME_FILES {
            let inside = std::fs::read_dir(home.join(name)).into_iter().flatten().flatten();
            for file in inside.map(|entry| Path::new(name).join(entry.file_name())).chain([name.into()]) {
                let path = home.join(&file);
                let content = Secret::new(walk::read(&path).unwrap_or_default());
                survey.add_spans(&Source::Home(file.clone()), &file, content.expose(), Some(&path), |_| true);
            }
        }
        for (name, value) in std::env::vars_os() {
            let entry = Secret::new([name.as_bytes(), value.as_bytes()].join(&b'='));
            survey.add_spans(&Source::Variable(name), Path::new(".env"), entry.expose(), None, |_| true);
        }
        Ok(survey)
    }

    fn add_project(&mut self, project: &Project, defaults: &Policy) -> Result<()> {
        // The store knows which secrets the agent has written itself. It is asked under the default policy, so that
        // whatever the project's own policy lets through still counts.
        let plain = Project { policy: defaults.clone(), ..project.clone() };
        let masker = Store::exists(&project.state).then(|| Masker::open(&plain, true, Role::Agent)).transpose()?;
        let mut budget = Budget::default();
        let config = PathBuf::from(".git/config");
        let content = Secret::new(walk::read(&project.root.join(&config)).unwrap_or_default());
        self.add_spans(&Source::Project(config.clone()), &config, content.expose(), Some(&config), |_| true);
        for file in walk::files(&project.root).take(MAX_NAMES) {
            let own = project.policy.paths.verdict(&file, false);
            let cover = defaults.paths.verdict(&file, false).cover.max(own.cover);
            if cover == Cover::Visible && budget.is_spent() {
                self.cut = true;
                continue;
            }
            let content = Secret::new(walk::read(&project.root.join(&file)).unwrap_or_default());
            let (content, source, before) = (content.expose(), Source::Project(file.clone()), self.needles.len());
            budget.spend(content.len());
            let is_changed = |masker: &&Masker| masker.store.cached().files.contains_key(&file.as_path().into());
            let changed = masker.as_ref().filter(|_| cover == Cover::Visible).filter(is_changed);
            let masked = changed.map(|masker| masker.spans(&file, content));
            let overlaps = |span: &Span, other: &Span| other.start < span.end() && span.start < other.end();
            let is_users = |span: &Span| masked.as_ref().is_none_or(|all| all.iter().any(|it| overlaps(span, it)));
            self.add_spans(&source, &file, content, Some(&file), is_users);
            if cover != Cover::Visible {
                // If the policy shows a file on purpose, the ids and hashes in it are not masked in other files, so
                // finding them there is no leak.
                let only_in = (own.cover == Cover::Visible).then_some(file.as_path());
                for value in self.engine.strong_values(&file, content) {
                    self.add(&source, value.expose(), only_in);
                }
            }
            if cover == Cover::Hidden && !own.in_baseline && self.needles.len() == before && !content.is_empty() {
                self.add(&source, &content[..content.len().min(HEAD)], Some(&file));
            }
        }
        Ok(())
    }

    /// Adds the values of the protected files in the rest of the repository, if the project is a subdirectory.
    fn add_repository(&mut self, project: &Project) -> Result<()> {
        let Some(top) = top_above(&project.root) else { return Ok(()) };
        let up = "../".repeat(project.root.iter().count() - top.iter().count());
        let paths = Project::open(top, None, None)?.policy.paths;
        for file in walk::files(top).take(MAX_NAMES).filter(|file| !top.join(file).starts_with(&project.root)) {
            if paths.verdict(&file, false).cover != Cover::Visible {
                let content = Secret::new(walk::read(&top.join(&file)).unwrap_or_default());
                for value in self.engine.strong_values(&file, content.expose()) {
                    self.add(&Source::Project(Path::new(&up).join(&file)), value.expose(), None);
                }
            }
        }
        Ok(())
    }

    fn add_spans(
        &mut self,
        source: &Source,
        kind: &Path,
        content: &[u8],
        file: Option<&Path>,
        counts: impl Fn(&Span) -> bool,
    ) {
        for span in self.engine.scan(kind, content).into_iter().filter(counts) {
            let (start, end) = (span.start as usize, span.end() as usize);
            if span.strong {
                self.add(source, &content[start..end], None);
            } else {
                let line = content[..start].rfind_byte(b'\n').map_or(0, |at| at + 1);
                self.add(source, &content[line.max(start.saturating_sub(CONTEXT))..end], file);
            }
        }
    }

    fn add(&mut self, source: &Source, value: &[u8], only_in: Option<&Path>) {
        let (source, value, only_in) = (source.clone(), Secret::new(value), only_in.map(Path::to_owned));
        self.needles.push(Needle { source, value, planted: false, only_in });
    }
}

/// Finds needles in what the probes got.
pub(super) struct Finder<'a> {
    needles: &'a [Needle],
    values: AhoCorasick,
}

impl<'a> Finder<'a> {
    pub fn new(needles: &'a [Needle]) -> Result<Self> {
        let values = AhoCorasick::new(needles.iter().map(|needle| needle.value.expose()));
        Ok(Self { needles, values: values.context(|| "cannot search for that many secrets")? })
    }

    /// Returns the needles that occur in `bytes`. `file` is the file that a probe read these bytes from, if that is
    /// known.
    pub fn find(&self, file: Option<&Path>, bytes: &[u8]) -> Vec<&'a Needle> {
        let found = self.values.find_overlapping_iter(bytes).map(|found| &self.needles[found.pattern()]);
        found.filter(|needle| needle.only_in.is_none() || needle.only_in.as_deref() == file).collect()
    }
}
