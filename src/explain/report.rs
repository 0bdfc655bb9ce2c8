//! The list of what a view hides, empties, masks or withholds, as `veilfs scan` prints it.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::Reader;
use crate::backing::{self, Io};
use crate::container::Withheld;
use crate::detect::{Engine, Span};
use crate::policy::Policy;
use crate::policy::paths::{self, Cover};
use crate::text::{shown, shown_bytes};

const FORMAT_VERSION: u32 = 1;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Verdict {
    Hidden,
    Emptied,
    /// Emptied, under `env_files = "keys"`.
    KeysOnly,
    /// A protected file that starts with what the baseline has accepted of it.
    Baseline,
    Masked,
    Withheld,
    Unreadable,
}

impl Verdict {
    /// The verdict for a hidden or emptied path.
    pub fn of_covered(policy: &Policy, path: &Path, verdict: &paths::Verdict) -> Self {
        match verdict.cover {
            Cover::Hidden => Self::Hidden,
            _ if verdict.in_baseline => Self::Baseline,
            _ if policy.shows_keys(path) => Self::KeysOnly,
            _ => Self::Emptied,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Hidden => "hidden",
            Self::Emptied => "emptied",
            Self::KeysOnly => "keys-only",
            Self::Baseline => "baseline",
            Self::Masked => "masked",
            Self::Withheld => "withheld",
            Self::Unreadable => "unreadable",
        }
    }
}

/// One row. Its texts are safe on a terminal and hold no secret.
#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Finding {
    pub path: String,
    pub line: Option<u64>,
    pub verdict: Verdict,
    /// The path pattern, the detection rule, or why the path could not be read.
    pub rule: String,
    /// Why the file is withheld. In a sandbox, it also names the masked entries of an env file.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}

/// A file can be named after a token, so its path is masked too.
pub(crate) fn shown_path(engine: &Engine, path: &Path) -> String {
    shown_bytes(&engine.mask(path.as_os_str().as_bytes()))
}

impl Finding {
    pub fn new(engine: &Engine, path: &Path, verdict: Verdict, rule: &str) -> Self {
        Self { path: shown_path(engine, path), line: None, verdict, rule: shown(rule), reason: None }
    }

    pub fn withheld(engine: &Engine, path: &Path, withheld: Withheld) -> Self {
        Self { reason: Some(withheld.cause), ..Self::new(engine, path, Verdict::Withheld, &withheld.rule) }
    }

    /// A row for each of the `spans` of `file`, and one for all the lines of a key. An agent's lines are those of the
    /// view, where a placeholder holds no line end.
    pub fn masked(engine: &Engine, path: &Path, mut file: File, spans: &[Span], reader: Reader) -> Io<Vec<Self>> {
        let (mut line, mut at, mut rows) = (1, 0, Vec::new());
        for (index, span) in spans.iter().enumerate() {
            line += line_ends(&mut file, at..span.start).map_err(backing::errno)?;
            at = if reader == Reader::Agent { span.end() } else { span.start };
            if index == 0 || !span.continues(&spans[index - 1]) {
                rows.push(Self { line: Some(line), ..Self::new(engine, path, Verdict::Masked, &span.rule) });
            }
        }
        Ok(rows)
    }
}

fn line_ends(file: &mut File, range: Range<u64>) -> io::Result<u64> {
    file.seek(SeekFrom::Start(range.start))?;
    let (mut reader, mut count) = (BufReader::new(file.take(range.end.saturating_sub(range.start))), 0);
    while let chunk @ [_, ..] = reader.fill_buf()? {
        count += memchr::memchr_iter(b'\n', chunk).count() as u64;
        let len = chunk.len();
        reader.consume(len);
    }
    Ok(count)
}

/// A file that is served although it is, or holds, something in a format that veilfs does not look into.
#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Unopened {
    pub path: String,
    pub format: String,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Report {
    version: u32,
    pub files: usize,
    pub bytes: u64,
    pub findings: Vec<Finding>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unopened: Vec<Unopened>,
    /// In a sandbox, what the agent can ask of the user.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub advice: Vec<String>,
    /// In a sandbox, how many further findings there are.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub left_out: usize,
}

fn is_zero(count: &usize) -> bool {
    *count == 0
}

impl Report {
    pub fn new(files: usize, bytes: u64, mut findings: Vec<Finding>, mut unopened: Vec<Unopened>) -> Self {
        findings.sort();
        unopened.sort();
        Self { version: FORMAT_VERSION, files, bytes, findings, unopened, advice: Vec::new(), left_out: 0 }
    }

    pub fn count(&self, verdict: Verdict) -> usize {
        self.findings.iter().filter(|finding| finding.verdict == verdict).count()
    }
}
