//! Holds a read back while another process may be overwriting the file.
//!
//! A program that writes over a file without emptying it first leaves new bytes followed by old ones until it is done.
//! The seam can cut a token from its prefix, or a password from its name, and then no rule finds the rest. So a scan
//! counts only if no write was under way, or if the file has only been appended to.

use std::fs::File;
use std::time::{Duration, Instant, SystemTime};

use rustix::fs::OFlags;

use super::checked::changed_meanwhile;
use crate::backing::{self, Io, Stat};
use crate::fault::{self, Answer, Wait};
use crate::sys::lease;

/// A process that has the file open counts as being in the middle of it for this long after a write.
const PAUSE: Duration = Duration::from_millis(500);
/// The same, where the kernel does not tell whether there is such a process.
const BLIND_PAUSE: Duration = Duration::from_millis(50);
/// A read fails if it has found no moment of rest for this long.
const PATIENCE: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_millis(1);

/// A descriptor of the view's own that can write counts as a writer, so it cannot tell of others.
pub(super) fn can_write(file: &File) -> bool {
    rustix::fs::fcntl_getfl(file).is_ok_and(|flags| flags.contains(OFlags::RDWR))
}

fn has_writer(file: &File) -> Option<bool> {
    if can_write(file) { None } else { lease::has_writer(file) }
}

/// Whether no write was under way when `stat` was taken. One that begins later changes the file's stamp.
pub(super) fn is_at_rest(file: &File, stat: &Stat) -> bool {
    let changed = Duration::from_nanos(stat.stamp().ctime.max(0) as u64);
    let age = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().abs_diff(changed);
    age >= PAUSE || has_writer(file).map_or(age >= BLIND_PAUSE, |has_writer| !has_writer)
}

/// How a scan's content relates to that of the scan before.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Change {
    None,
    Appended,
    Other,
}

/// What is known of other processes' writes to one file.
#[derive(Clone, Copy, Default)]
pub(super) struct Writes {
    /// The last scan may have seen parts of two versions, so none of it is served.
    pub is_mixed: bool,
    /// A writer has outlasted a wait, as that of a log or a database does. It is not waited for again, unless it
    /// overwrites a file with masked values.
    writer_stays: bool,
}

impl Writes {
    /// The state after a scan that no write has overlapped.
    pub fn after_rest(self, file: &File) -> Self {
        Self { is_mixed: false, writer_stays: self.writer_stays && has_writer(file) != Some(false) }
    }

    /// The state after a scan that a write may have overlapped.
    pub fn after_overlap(self, change: Change, was_ever_masked: bool) -> Self {
        let is_whole = (change == Change::None && !self.is_mixed)
            || (self.writer_stays && (change == Change::Appended || !was_ever_masked));
        Self { is_mixed: !is_whole, ..self }
    }

    /// Waits until a new scan is worth trying. The last one has seen `size` bytes, and the read has waited since `began`.
    pub fn wait(&mut self, file: &File, size: u64, began: Instant, wait: Wait) -> Answer<()> {
        wait.allow_slow_work()?;
        wait_until(file, began, |stat| stat.size > size || is_at_rest(file, stat))?;
        self.writer_stays = began.elapsed() > PAUSE || has_writer(file) != Some(false);
        Ok(())
    }
}

/// Waits until `holds`, but for one pause at most. It fails for a read that `began` too long ago.
fn wait_until(file: &File, began: Instant, holds: impl Fn(&Stat) -> bool) -> Answer<()> {
    let this_wait = Instant::now();
    if began.elapsed() > PATIENCE {
        return Err(changed_meanwhile());
    }
    while !holds(&Stat::of(file)?) && this_wait.elapsed() <= PAUSE {
        fault::check_caller()?;
        std::thread::sleep(POLL);
    }
    Ok(())
}

/// The content of a file of at most `limit` bytes, read while no write was under way.
pub(crate) fn read_at_rest(file: &File, limit: u64) -> Io<Vec<u8>> {
    let began = Instant::now();
    loop {
        let stat = Stat::of(file)?;
        let content = is_at_rest(file, &stat).then(|| backing::read_whole(file, limit)).transpose()?;
        match content {
            Some(content) if Stat::of(file)?.stamp() == stat.stamp() => return Ok(content),
            _ => wait_until(file, began, |stat| is_at_rest(file, stat)).map_err(|it| it.errno())?,
        }
    }
}
