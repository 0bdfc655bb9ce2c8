//! How much work and memory one container may cost.

use std::cell::Cell;
use std::io::{self, Read};

use super::outcome::Withheld;

const RULE: &str = "container-limit";

/// The largest container, and the most that one may unpack to.
const MAX_SIZE: u64 = 1 << 30;
/// A container may unpack to this many times its size, or to `ALWAYS_ALLOWED` if that is more.
const MAX_RATIO: u64 = 200;
const ALWAYS_ALLOWED: u64 = 64 << 20;
/// Each entry counts as this many bytes more than it holds, so that a flood of empty ones meets the limit too.
pub(super) const ENTRY_COST: u64 = 1 << 10;
/// A `.tar.gz` counts as two levels.
const MAX_DEPTH: usize = 8;
/// A nested zip or database, and a database's row, must be in memory to be read. Together they may take this much.
const MAX_HELD: u64 = 128 << 20;
/// The largest window that a decompressor may ask for. It is enough for `xz -9` and `zstd -19`.
pub(super) const MAX_WINDOW: u64 = 65 << 20;

pub(super) struct Budget {
    allowed: u64,
    spent: Cell<u64>,
    held: Cell<u64>,
}

fn past(cause: String) -> Withheld {
    Withheld::new(RULE, cause)
}

pub(super) fn check_size(size: u64) -> Result<(), Withheld> {
    if size > MAX_SIZE { Err(past(format!("it is larger than {} GiB", MAX_SIZE >> 30))) } else { Ok(()) }
}

pub(super) fn check_depth(depth: usize) -> Result<(), Withheld> {
    if depth > MAX_DEPTH { Err(past(format!("it is nested more than {MAX_DEPTH} levels deep"))) } else { Ok(()) }
}

impl Budget {
    pub fn for_size(size: u64) -> Self {
        let allowed = size.saturating_mul(MAX_RATIO).clamp(ALWAYS_ALLOWED, MAX_SIZE);
        Self { allowed, spent: Cell::new(0), held: Cell::new(0) }
    }

    /// Fails if unpacking `more` bytes would pass the limit.
    pub fn check(&self, more: u64) -> Result<(), Withheld> {
        match self.spent.get().saturating_add(more) {
            total if total <= self.allowed => Ok(()),
            _ if self.allowed == MAX_SIZE => Err(past(format!("it unpacks to more than {} GiB", MAX_SIZE >> 30))),
            _ => Err(past(format!("it unpacks to more than {MAX_RATIO} times its size"))),
        }
    }

    pub fn spend(&self, bytes: u64) -> Result<(), Withheld> {
        self.spent.set(self.spent.get().saturating_add(bytes));
        self.check(0)
    }

    /// How many more bytes may be held in memory.
    pub fn room(&self) -> u64 {
        MAX_HELD - self.held.get()
    }

    /// Runs `work`, during which `bytes` are held in memory.
    pub fn holding<T>(&self, bytes: u64, work: impl FnOnce() -> Result<T, Withheld>) -> Result<T, Withheld> {
        if bytes > self.room() {
            return Err(past(format!("a zip, database or row in it needs more than {} MiB of memory", MAX_HELD >> 20)));
        }
        let before = self.held.replace(self.held.get() + bytes);
        let result = work();
        self.held.set(before);
        result
    }

    /// Wraps a decompressor, so that its output is counted and ends with an error at the limit.
    pub fn metered<R: Read>(&self, inner: R) -> Metered<'_, R> {
        Metered { budget: self, inner }
    }
}

pub(super) struct Metered<'a, R> {
    budget: &'a Budget,
    inner: R,
}

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(buffer)?;
        self.budget.spend(count as u64).map_err(|_| io::ErrorKind::FileTooLarge)?;
        Ok(count)
    }
}
