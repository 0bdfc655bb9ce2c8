//! Goes through a project as the view would, and lists what it would not show.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use parking_lot::Mutex;
use rustc_hash::FxHashSet;
use rustix::fs::{FileType, OFlags};
use serde::Serialize;

use crate::backing::{self, Tree};
use crate::detect::{self, Engine, Span};
use crate::error::{Context, Result};
use crate::mask;
use crate::policy::paths::Cover;
use crate::project::Project;
use crate::text::{shown, shown_bytes};

const FORMAT_VERSION: u32 = 1;
const CHUNK: usize = 256 << 10;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(into = "&str")]
pub(super) enum Verdict {
    Hidden,
    Emptied,
    /// Emptied, under `env_files = "keys"`.
    Keys,
    Masked,
    Unreadable,
}

impl Verdict {
    pub fn name(self) -> &'static str {
        match self {
            Self::Hidden => "hidden",
            Self::Emptied => "emptied",
            Self::Keys => "keys-only",
            Self::Masked => "masked",
            Self::Unreadable => "unreadable",
        }
    }
}

impl From<Verdict> for &str {
    fn from(verdict: Verdict) -> Self {
        verdict.name()
    }
}

/// One row. Its texts are safe on a terminal and hold no secret.
#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub(super) struct Finding {
    pub path: String,
    pub line: Option<u64>,
    pub verdict: Verdict,
    /// The path pattern, the detection rule, or why the path could not be read.
    pub rule: String,
}

#[derive(Serialize)]
pub(super) struct Report {
    version: u32,
    pub files: usize,
    pub bytes: u64,
    pub findings: Vec<Finding>,
}

impl Report {
    pub fn count(&self, verdict: Verdict) -> usize {
        self.findings.iter().filter(|finding| finding.verdict == verdict).count()
    }
}

struct Scan<'a> {
    project: &'a Project,
    engine: Engine,
    tree: Tree,
    bytes: AtomicU64,
    findings: Mutex<Vec<Finding>>,
}

/// The line of each span, counted from 1.
fn lines(mut file: File, spans: &[Span]) -> io::Result<Vec<u64>> {
    file.rewind()?;
    let mut reader = BufReader::new(file).take(0);
    let (mut line, mut at) = (1, 0);
    let line_of = |span: &Span| {
        reader.set_limit(span.start - std::mem::replace(&mut at, span.start));
        while let chunk @ [_, ..] = reader.fill_buf()? {
            line += memchr::memchr_iter(b'\n', chunk).count() as u64;
            let len = chunk.len();
            reader.consume(len);
        }
        Ok(line)
    };
    spans.iter().map(line_of).collect()
}

impl Scan<'_> {
    fn note(&self, path: &Path, line: Option<u64>, verdict: Verdict, rule: &str) {
        // A file can be named after a token.
        let path = shown_bytes(&self.engine.mask(path.as_os_str().as_bytes()));
        self.findings.lock().push(Finding { path, line, verdict, rule: shown(rule) });
    }

    /// Adds a finding for each hidden or emptied path, and returns those paths.
    fn covered(&self) -> Result<FxHashSet<PathBuf>> {
        let covered = mask::survey(self.project, &self.engine)?;
        for (path, found) in &covered {
            let redact = &self.project.policy.redact;
            let verdict = match found.cover {
                Cover::Hidden => Verdict::Hidden,
                _ if redact.env_keys && detect::is_env_file(path) => Verdict::Keys,
                _ => Verdict::Emptied,
            };
            let is_dir = self.tree.stat(path).is_ok_and(|stat| stat.is_dir());
            self.note(&if is_dir { path.join("") } else { path.clone() }, None, verdict, found.pattern());
        }
        Ok(covered.into_iter().map(|(path, _)| path).collect())
    }

    /// The regular files whose content the view scans.
    fn files(&self, covered: &FxHashSet<PathBuf>, threads: usize) -> Vec<PathBuf> {
        let files = Mutex::new(Vec::new());
        self.tree.walk(Path::new(""), threads, |dir, opened| {
            let entries = opened.and_then(|opened| backing::list(&opened));
            let entries = entries.inspect_err(|cause| self.note(dir, None, Verdict::Unreadable, &cause.to_string()));
            let mut below = Vec::new();
            for entry in entries.unwrap_or_default() {
                let path = dir.join(&entry.name);
                match entry.kind {
                    _ if mask::is_git_path(Path::new(&entry.name)) || covered.contains(&path) => {}
                    FileType::Directory => below.push(path),
                    FileType::RegularFile if self.project.policy.paths.verdict(&path, false).unscanned.is_none() => {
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
        let mut scanner = None;
        let spans = loop {
            buffer.clear();
            let len = (&file).take(CHUNK as u64).read_to_end(buffer)?;
            self.bytes.fetch_add(len as u64, Relaxed);
            match scanner.take() {
                None if len < CHUNK => break self.engine.scan(path, buffer),
                Some(fed) if len == 0 => break detect::Scanner::finish(fed),
                earlier => scanner.insert(earlier.unwrap_or_else(|| self.engine.scanner(path))).feed(buffer),
            }
        };
        if spans.is_empty() {
            return Ok(());
        }
        let mut previous: Option<&Span> = None;
        for (span, line) in spans.iter().zip(lines(file, &spans)?) {
            if !previous.replace(span).is_some_and(|previous| span.continues(previous)) {
                self.note(path, Some(line), Verdict::Masked, &span.rule);
            }
        }
        Ok(())
    }
}

pub(super) fn collect(project: &Project) -> Result<Report> {
    // It draws nothing unless standard error is a terminal.
    let progress = ProgressBar::new_spinner().with_message("looking for protected files");
    progress.enable_steady_tick(Duration::from_millis(100));
    let tree = Tree::at(&project.root).context(|| format!("cannot open the project {}", shown(&project.root)))?;
    let engine = mask::engine_for(project)?;
    let scan = Scan { project, engine, tree, bytes: AtomicU64::new(0), findings: Mutex::default() };
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let covered = scan.covered()?;
    let files = if project.policy.redact.enabled { scan.files(&covered, threads) } else { Vec::new() };

    progress.set_length(files.len() as u64);
    progress.set_style(
        ProgressStyle::with_template("{wide_bar} {pos}/{len} files").context(|| "cannot draw the progress bar")?,
    );
    let next = AtomicUsize::new(0);
    let work = || {
        let mut buffer = Vec::with_capacity(CHUNK);
        while let Some(path) = files.get(next.fetch_add(1, Relaxed)) {
            if let Err(cause) = scan.file(path, &mut buffer) {
                scan.note(path, None, Verdict::Unreadable, &cause.to_string());
            }
            progress.inc(1);
        }
    };
    std::thread::scope(|scope| (0..threads).for_each(|_| _ = scope.spawn(work)));
    progress.finish_and_clear();

    let mut findings = scan.findings.into_inner();
    findings.sort();
    Ok(Report { version: FORMAT_VERSION, files: files.len(), bytes: scan.bytes.into_inner(), findings })
}
