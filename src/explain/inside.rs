//! Lists for an agent what its view keeps back, which is what `veilfs scan` prints in a sandbox.
//!
//! The list names only paths that the view lists too. So it has no hidden path, nothing from the real side of a private
//! directory, and no entry of a withheld archive.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;

use super::report::{Finding, Report, Unopened, Verdict, shown_path};
use super::{Reader, advice, judged, masked_parts};
use crate::backing::{self, Io, Stat};
use crate::builds::PrivateDirs;
use crate::detect::{self, Engine};
use crate::fault::Answer;
use crate::mask::{Masker, is_git_path};
use crate::policy::paths::{self, Cover};

/// A longer list would not fit in one message.
const MAX_FINDINGS: usize = 20_000;

struct Scan<'a> {
    masker: &'a Masker,
    private: &'a PrivateDirs,
    engine: Engine,
    /// The directory that is scanned. The report's paths are relative to it.
    top: &'a Path,
    is_wanted: &'a (dyn Fn() -> bool + Sync),
    found: Mutex<Found>,
}

#[derive(Default)]
struct Found {
    files: usize,
    bytes: u64,
    findings: Vec<Finding>,
    unopened: Vec<Unopened>,
    has_emptied_env_file: bool,
}

impl Scan<'_> {
    /// The verdict for the real file at `path`, if the view lists that file.
    fn listed(&self, path: &Path, stat: &Stat) -> Option<paths::Verdict> {
        let is_replaced = is_git_path(path) || self.private.rule(path, Some(stat)).is_some();
        Some(self.masker.protected.verdict_of(path, stat)).filter(|it| !is_replaced && it.cover != Cover::Hidden)
    }

    fn name<'p>(&self, path: &'p Path) -> &'p Path {
        path.strip_prefix(self.top).unwrap_or(path)
    }

    fn unreadable(&self, path: &Path, cause: impl ToString) {
        let finding = Finding::new(&self.engine, self.name(path), Verdict::Unreadable, &cause.to_string());
        self.found.lock().findings.push(finding);
    }

    /// Looks at each entry of `dir`, and returns the directories among them.
    fn directory(&self, dir: &Path, opened: Io<OwnedFd>) -> Io<Vec<PathBuf>> {
        let Some(opened) = backing::present(opened)? else { return Ok(Vec::new()) };
        let mut below = Vec::new();
        for entry in backing::list(&opened)?.into_iter().take_while(|_| (self.is_wanted)()) {
            let (path, Ok(stat)) = (dir.join(&entry.name), Stat::at(&opened, &entry.name)) else { continue };
            let Some(verdict) = self.listed(&path, &stat) else { continue };
            if verdict.cover == Cover::Emptied {
                self.emptied(&path, &verdict);
            } else if stat.is_dir() {
                below.push(path);
            } else if stat.is_file()
                && verdict.unscanned.is_none()
                && self.masker.masks()
                && let Err(fault) = self.file(&path, stat.size)
                && fault.errno() != backing::Errno::NOENT
            {
                self.unreadable(&path, fault.errno());
            }
        }
        Ok(below)
    }

    fn emptied(&self, path: &Path, verdict: &paths::Verdict) {
        let policy = self.masker.policy();
        let parts = policy.shows_content(path).then(|| masked_parts(self.masker, path)).flatten();
        if parts.as_ref().is_some_and(Vec::is_empty) {
            return;
        }
        let kind = Verdict::of_covered(&policy, path, verdict);
        let reason = parts.map(|parts| format!("placeholders for {}", parts.join(", ")));
        let found = &mut *self.found.lock();
        found.has_emptied_env_file |= kind == Verdict::Emptied && detect::is_env_file(path);
        found.findings.push(Finding { reason, ..Finding::new(&self.engine, self.name(path), kind, verdict.pattern()) });
    }

    fn file(&self, path: &Path, size: u64) -> Answer<()> {
        let (judged, name) = (judged(self.masker, path, Reader::Agent)?, self.name(path));
        let findings = match judged.withheld {
            Some(withheld) => vec![Finding::withheld(&self.engine, name, withheld)],
            None => Finding::masked(&self.engine, name, judged.file, &judged.spans, Reader::Agent)?,
        };
        let found = &mut *self.found.lock();
        (found.files, found.bytes) = (found.files + 1, found.bytes + size);
        found.findings.extend(findings);
        let unopened = |format: &str| Unopened { path: shown_path(&self.engine, name), format: format.into() };
        found.unopened.extend(judged.unopened.map(unopened));
        Ok(())
    }
}

/// The report on the directory `top` of the view, or `None` if the view has no such directory of the project. The work
/// stops early once `is_wanted` says no.
pub(crate) fn scan(
    masker: &Masker,
    private: &PrivateDirs,
    top: &Path,
    is_wanted: &(dyn Fn() -> bool + Sync),
) -> Option<Report> {
    let scan = Scan { masker, private, engine: masker.known.engine(), top, is_wanted, found: Mutex::default() };
    let is_listed =
        |dir: &Path| masker.tree().stat(dir).is_ok_and(|stat| stat.is_dir() && scan.listed(dir, &stat).is_some());
    if !top.ancestors().filter(|dir| dir.parent().is_some()).all(is_listed) {
        return None;
    }
    let threads = std::thread::available_parallelism().map_or(1, |count| count.get().min(4));
    masker.tree().walk(top, threads, |dir, opened| {
        scan.directory(dir, opened).inspect_err(|errno| scan.unreadable(dir, errno)).unwrap_or_default()
    });

    let Found { files, bytes, findings, unopened, has_emptied_env_file } = scan.found.into_inner();
    let verdicts = Vec::from_iter(findings.iter().map(|it| it.verdict).filter(|&it| it != Verdict::Unreadable));
    let mut report = Report::new(files, bytes, findings, unopened);
    report.advice = advice::steps(&masker.policy(), &verdicts, has_emptied_env_file);
    report.left_out = report.findings.len().saturating_sub(MAX_FINDINGS);
    report.findings.truncate(MAX_FINDINGS);
    report.unopened.truncate(MAX_FINDINGS);
    Some(report)
}
