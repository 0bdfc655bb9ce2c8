//! Forgets the stored secrets of tasks once masking no longer needs them.
//!
//! A task's secret is stored because the task may have written it to a file. It is needed as long as a file that the
//! agent can read holds it, or git's history does, unless a protected file has the same value.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::process::{Command, Stdio};

use bstr::ByteSlice;
use zeroize::Zeroizing;

use crate::detect::Engine;
use crate::error::{Context, Result};
use crate::mask::Masker;
use crate::policy::paths::Cover;
use crate::programs::TrustedPath;
use crate::secret::Secret;
use crate::text::{count, shown};

const CHUNK: u64 = 4 << 20;
/// Each chunk is searched with this much of the one before it, which is more than any spelling of a known value takes.
const OVERLAP: usize = 256 << 10;

/// Returns how many secrets were forgotten.
pub(super) fn prune(masker: &Masker) -> Result<usize> {
    let project = &masker.project;
    let stored = masker.store.current().context(|| "cannot read the store")?.known.clone();
    if stored.is_empty() {
        return Ok(0);
    }
    let lock = project.state.tasks_lock()?;
    if lock.try_lock().is_err() {
        tracing::warn!("a task is running, so the secrets of tasks stay in the store; prune again when it has ended");
        return Ok(0);
    }
    let (mut unneeded, unseen): (Vec<Secret>, _) = stored.iter().cloned().partition(|it| masker.known.has_own(it));
    let mut search = Search::new(masker.known.engine().with_known(&[]), unseen);
    search.tree(&project.state.overlay()?, None, |_| true)?;
    search.tree(&project.root, Some(&TrustedPath::of(project)), |path| {
        masker.protected.verdict(path, false).cover == Cover::Visible
    })?;
    unneeded.extend(search.unseen);
    masker.store.forget_known(&unneeded).context(|| "cannot write to the store")?;
    if let Some(first) = search.first_holder {
        let kept = count(stored.len() - unneeded.len(), "secret");
        tracing::info!("the store keeps {kept} of tasks, to mask what is in {first} or elsewhere");
    }
    Ok(unneeded.len())
}

struct Search {
    rules: Engine,
    /// The rules together with all the values that are looked for.
    engine: Engine,
    unseen: Vec<Secret>,
    first_holder: Option<String>,
}

impl Search {
    fn new(rules: Engine, unseen: Vec<Secret>) -> Self {
        Self { engine: rules.with_known(&unseen), rules, unseen, first_holder: None }
    }

    /// Searches the files below `top` that are `visible`. With `history`, it searches each repository's objects too.
    fn tree(&mut self, top: &Path, history: Option<&TrustedPath>, visible: impl Fn(&Path) -> bool) -> Result<()> {
        let fail = |path: &Path| format!("cannot tell whether {} holds a task's secret, so all are kept", shown(path));
        let outside_git = |entry: &ignore::DirEntry| entry.file_name() != ".git";
        for entry in ignore::WalkBuilder::new(top).standard_filters(false).filter_entry(outside_git).build() {
            if self.unseen.is_empty() {
                break;
            }
            let entry = entry.context(|| fail(top))?;
            let (path, git_dir) = (entry.path(), entry.path().join(".git"));
            let relative = path.strip_prefix(top).unwrap_or(path);
            if entry.file_type().is_some_and(|kind| kind.is_file()) && visible(relative) {
                File::open(path).and_then(|file| self.read(file, relative)).context(|| fail(path))?;
            } else if let Some(programs) = history.filter(|_| git_dir.exists()) {
                self.objects(programs, &git_dir).context(|| fail(&git_dir))?;
            }
        }
        Ok(())
    }

    fn objects(&mut self, programs: &TrustedPath, git_dir: &Path) -> io::Result<()> {
        let program = programs.find("git").ok_or(io::Error::other("git is not installed"))?;
        let mut command = Command::new(program);
        command.env_clear().envs([("GIT_DIR", git_dir.as_os_str()), ("GIT_NO_LAZY_FETCH", OsStr::new("1"))]);
        command.args(["cat-file", "--batch-all-objects", "--batch", "--unordered"]);
        let mut git = command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;
        let read = git.stdout.take().map_or(Ok(()), |objects| self.read(objects, Path::new("git's history")));
        if git.wait()?.success() { read } else { Err(io::Error::other("git cannot read it")) }
    }

    fn read(&mut self, mut source: impl Read, name: &Path) -> io::Result<()> {
        let (mut text, before) = (Zeroizing::new(Vec::new()), self.unseen.len());
        while source.by_ref().take(CHUNK).read_to_end(&mut text)? > 0 {
            let scan = |engine: &Engine| engine.scan(Path::new(""), &text);
            self.unseen.retain(|value| !text.contains_str(value.expose()));
            // A value in another spelling, such as base64, shows by the difference that it makes to the masking.
            let by_rules = scan(&self.rules);
            if scan(&self.engine) != by_rules {
                self.unseen.retain(|value| scan(&self.rules.with_known(std::slice::from_ref(value))) == by_rules);
            }
            let searched = text.len().saturating_sub(OVERLAP);
            text.drain(..searched);
        }
        if self.unseen.len() < before {
            self.first_holder.get_or_insert_with(|| shown(name));
        }
        Ok(())
    }
}
