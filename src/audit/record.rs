//! Defines one line of the log, as it is stored.

use std::borrow::Cow;

use jiff::Timestamp;
use serde::{Deserialize, Serialize, Serializer};

use super::Action;

/// The version of the stored format.
pub(super) const VERSION: u32 = 1;

/// Stands for a field that differed among the attempts that one line counts.
pub(super) const VARIOUS: &str = "*";

const LINE_START: &[u8] = br#"{"v":"#;
/// A file counts as a log that was zeroed by a power cut only if it starts with this many zeros. The usual binary
/// formats start with fewer.
pub(super) const ZEROS: usize = 128;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Record<'a> {
    pub v: u32,
    /// The time of the last attempt that this line counts.
    #[serde(serialize_with = "milliseconds")]
    pub time: Timestamp,
    #[serde(borrow)]
    pub run: Cow<'a, str>,
    pub action: Action,
    #[serde(borrow)]
    pub op: Cow<'a, str>,
    #[serde(borrow)]
    pub path: Cow<'a, str>,
    #[serde(borrow)]
    pub rule: Cow<'a, str>,
    pub pid: u32,
    pub uid: u32,
    #[serde(borrow)]
    pub command: Cow<'a, str>,
    /// How many attempts this line stands for.
    pub count: u64,
}

/// Whether a file that starts with `bytes` may be a log, in any version. Its first line may be torn, and after a power
/// cut it may hold zeros where data never reached the disk.
pub(super) fn starts_like_log(bytes: &[u8]) -> bool {
    let first_line = bytes.iter().take_while(|&&byte| byte != b'\n' && byte != 0);
    let start: Vec<u8> = first_line.copied().take(LINE_START.len()).collect();
    LINE_START.starts_with(&start) && (!start.is_empty() || bytes.iter().take(ZEROS).all(|&byte| byte == 0))
}

/// Writes a time with exactly three decimals, so that times also sort correctly as text.
fn milliseconds<S: Serializer>(time: &Timestamp, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&format_args!("{time:.3}"))
}

impl Record<'_> {
    /// The file name of the command's first word, or the `[name]` that stands in for a command.
    pub fn program(&self) -> &str {
        let word = match self.command.split_at_checked(1) {
            Some(("'", rest)) => rest.split('\'').next(),
            Some(("[", rest)) if !rest.starts_with(' ') => rest.split(']').next(),
            _ => self.command.split(' ').next(),
        };
        word.and_then(|word| word.rsplit('/').next()).unwrap_or_default()
    }

    pub fn to_static(&self) -> Record<'static> {
        let [run, op, path, rule, command] =
            [&self.run, &self.op, &self.path, &self.rule, &self.command].map(|text| text.to_string().into());
        Record { run, op, path, rule, command, ..*self }
    }

    /// Makes this line stand for `other`'s attempts too, keeping what they have in common.
    pub(super) fn absorb(&mut self, other: &Record) {
        if self.command != other.command {
            let same = self.program() == other.program();
            self.command = if same { format!("{} {VARIOUS}", self.program()).into() } else { VARIOUS.into() };
        }
        for (mine, theirs) in [(&mut self.op, &other.op), (&mut self.path, &other.path)] {
            if mine != theirs {
                *mine = VARIOUS.into();
            }
        }
        if self.pid != other.pid {
            self.pid = 0;
        }
        self.time = self.time.max(other.time);
        self.count += other.count;
    }
}
