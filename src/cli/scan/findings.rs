//! Goes through a project as the view would, and lists what it would not show.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;
use rustc_hash::FxHashSet;
use rustix::fs::{FileType, OFlags};

use crate::backing::{self, Tree};
use crate::container::{self, Ends, Format, Inspector, OnDisk, Outcome, Withheld};
use crate::detect::{self, Engine, Span};
use crate::error::{Context, Result};
use crate::explain::Reader;
use crate::explain::report::{Finding, Report, Unopened, Verdict, shown_path};
use crate::mask::{self, PasswordCopies};
use crate::progress::Progress;
use crate::project::Project;
use crate::text::shown;

const CHUNK: usize = 256 << 10;

struct Scan<'a> {
    project: &'a Project,
    engine: Engine,
    passwords: PasswordCopies,
    tree: Tree,
    bytes: AtomicU64,
    findings: Mutex<Vec<Finding>>,
    unopened: Mutex<Vec<Unopened>>,
    /// The SQLite files that are withheld, for what they hold themselves.
    databases: Mutex<Vec<(PathBuf, Withheld)>>,
}

impl Scan<'_> {
    fn note(&self, path: &Path, verdict: Verdict, rule: &str) {
        self.findings.lock().push(Finding::new(&self.engine, path, verdict, rule));
    }

    fn note_withheld(&self, path: &Path, withheld: Withheld) {
        self.findings.lock().push(Finding::withheld(&self.engine, path, withheld));
    }

    fn container(&self, path: &Path, format: Format, file: File, spans: &[Span]) -> io::Result<()> {
        let inspector = Inspector { engine: &self.engine, paths: &self.project.policy.paths };
        let database = container::open_database_of(&self.tree, path);
        match inspector.inspect(path, format, OnDisk::new(file)?.source(), spans, database.as_ref().map(OnDisk::source))
        {
            Outcome::Clean => {}
            Outcome::Unopened(format) => {
                self.unopened.lock().push(Unopened { path: shown_path(&self.engine, path), format: format.into() })
            }
            Outcome::Withheld(withheld) => {
                if withheld.is_database {
                    self.databases.lock().push((path.to_owned(), withheld.clone()));
                }
                self.note_withheld(path, withheld);
            }
        }
        Ok(())
    }

    /// Adds the files that are withheld only because they belong with a SQLite file that is.
    fn companions(&self, files: &[PathBuf]) {
        let databases = std::mem::take(&mut *self.databases.lock());
        let mut noted: FxHashSet<PathBuf> = databases.iter().map(|(path, _)| path.clone()).collect();
        for (path, withheld) in &databases {
            for other in container::family_of(path).filter(|other| files.contains(other) && noted.insert(other.clone()))
            {
                self.note_withheld(&other, withheld.of_companion(path));
            }
        }
    }

    /// Adds a finding for each hidden or emptied path, and returns those paths.
    fn covered(&self) -> Result<FxHashSet<PathBuf>> {
        let covered = mask::survey(self.project, &self.engine)?;
        for (path, found) in &covered {
            let verdict = Verdict::of_covered(&self.project.policy, path, found);
            let is_dir = self.tree.stat(path).is_ok_and(|stat| stat.is_dir());
            self.note(&if is_dir { path.join("") } else { path.clone() }, verdict, found.pattern());
        }
        Ok(covered.into_iter().map(|(path, _)| path).collect())
    }

    fn is_unscanned(&self, path: &Path) -> bool {
        let mut names = std::iter::once(path).chain(container::database_of(path));
        names.any(|name| self.project.policy.paths.verdict(name, false).unscanned.is_some())
    }

    /// The regular files whose content the view scans.
    fn files(&self, covered: &FxHashSet<PathBuf>, threads: usize) -> Vec<PathBuf> {
        let files = Mutex::new(Vec::new());
        self.tree.walk(Path::new(""), threads, |dir, opened| {
            let entries = opened.and_then(|opened| backing::list(&opened));
            let entries = entries.inspect_err(|cause| self.note(dir, Verdict::Unreadable, &cause.to_string()));
            let mut below = Vec::new();
            for entry in entries.unwrap_or_default() {
                let path = dir.join(&entry.name);
                match entry.kind {
                    _ if mask::is_git_path(Path::new(&entry.name)) || covered.contains(&path) => {}
                    FileType::Directory => below.push(path),
                    FileType::RegularFile if !self.is_unscanned(&path) => {
                        files.lock().push(path);
                    }
                    _ => {}
                }
            }
            below
        });
        files.into_inner()
    }

    fn file(&self, path: &Path, buffer: &mut Vec<u8>) -> io::Result<()> {
        let Some(file) = backing::present(self.tree.known_file(path, OFlags::RDONLY))? else { return Ok(()) };
        let (mut scanner, mut ends, mut size) = (None, Ends::default(), 0);
        let mut copies = self.passwords.search(path);
        let mut spans = loop {
            buffer.clear();
            let len = (&file).take(CHUNK as u64).read_to_end(buffer)?;
            self.bytes.fetch_add(len as u64, Relaxed);
            ends.feed(size, buffer);
            copies.iter_mut().for_each(|copies| copies.feed(buffer));
            size += len as u64;
            match scanner.take() {
                None if len == CHUNK && ends.too_large(path, file.metadata()?.len()).is_some() => break Vec::new(),
                None if len < CHUNK => break self.engine.scan(path, buffer),
                Some(fed) if len == 0 => break detect::Scanner::finish(fed),
                earlier => scanner.insert(earlier.unwrap_or_else(|| self.engine.scanner(path))).feed(buffer),
            }
        };
        if let Some(format) = ends.format(path) {
            return self.container(path, format, file, &spans);
        }
        copies.into_iter().for_each(|copies| copies.add_to(&mut spans));
        if !spans.is_empty() {
            self.findings.lock().extend(Finding::masked(&self.engine, path, file, &spans, Reader::User)?);
        }
        Ok(())
    }
}

pub(super) fn collect(project: &Project) -> Result<Report> {
    let progress = Progress::of("looking for protected files");
    let tree = Tree::at(&project.root).context(|| format!("cannot open the project {}", shown(&project.root)))?;
    let (engine, passwords) = mask::searches_for(project)?;
    let (bytes, findings, unopened, databases) = Default::default();
    let scan = Scan { project, engine, passwords, tree, bytes, findings, unopened, databases };
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let covered = scan.covered()?;
    let files = if project.policy.redact.enabled { scan.files(&covered, threads) } else { Vec::new() };

    progress.count_files("looking for secrets", files.len());
    let next = AtomicUsize::new(0);
    let work = || {
        let mut buffer = Vec::with_capacity(CHUNK);
        while let Some(path) = files.get(next.fetch_add(1, Relaxed)) {
            if let Err(cause) = scan.file(path, &mut buffer) {
                scan.note(path, Verdict::Unreadable, &cause.to_string());
            }
            progress.step();
        }
    };
    std::thread::scope(|scope| (0..threads).for_each(|_| _ = scope.spawn(work)));
    scan.companions(&files);
    Ok(Report::new(files.len(), scan.bytes.into_inner(), scan.findings.into_inner(), scan.unopened.into_inner()))
}
