//! Appends lines to the log and rotates it, while other processes may be doing the same.
//!
//! Writers take turns by locking the log file with `flock`. Everything that the next writer needs is in the files, so a
//! writer that is killed at any point leaves at worst one incomplete, or *torn*, line.

use std::fs::{File, Permissions, TryLockError};
use std::io::{self, Seek, Write};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::fs::OFlags;

use super::chain::{self, Link, ORIGIN};
use super::files::Files;
use super::record::{Record, ZEROS, starts_like_log};
use crate::backing::Stat;

const ROTATE_AT_BYTES: u64 = 16 << 20;
/// A rotated file is deleted only when this many are newer and it is also older than `KEEP_SECONDS`. So a flood of
/// events cannot push a recent one out.
const KEEP_FILES: usize = 4;
const KEEP_SECONDS: i64 = 30 * 24 * 3600;
/// How much of a file's end is read to find its last hash. It is several times the longest line.
const TAIL_BYTES: u64 = 64 << 10;

pub(super) struct Appender {
    path: PathBuf,
    files: Files,
    file: File,
    /// The size of `file` and its last hash, just after this process last wrote to it.
    left: Option<(u64, Link)>,
    pub rotate_at: u64,
}

impl Appender {
    pub fn open(path: &Path) -> io::Result<Self> {
        let files = Files::of(path)?;
        let file = open_current(&files)?;
        Ok(Self { path: path.into(), files, file, left: None, rotate_at: ROTATE_AT_BYTES })
    }

    /// Writes either all of `records` or none. If another writer holds the lock for longer than `patience`, as it does
    /// when it has been stopped, this fails.
    pub fn append(&mut self, records: &[Record<'_>], patience: Duration) -> io::Result<()> {
        let deadline = Instant::now() + patience;
        loop {
            self.lock(deadline)?;
            let written = self.append_in_turn(records);
            self.file.unlock()?;
            if written? {
                return Ok(());
            }
            self.file = match open_current(&self.files) {
                Err(cause) if cause.kind() == io::ErrorKind::NotFound => self.bring_back()?,
                opened => opened?,
            };
            self.left = None;
        }
    }

    /// Opens the log in the directory that has taken the place of its removed one. If the log is new there, it gets
    /// the events of the removed file.
    fn bring_back(&mut self) -> io::Result<File> {
        let files = Files::of(&self.path)?;
        let mut file = open_current(&files)?;
        if file.try_lock().is_ok() {
            if file.metadata()?.len() == 0 {
                self.file.rewind()?;
                io::copy(&mut self.file, &mut file)?;
            }
            file.unlock()?;
        }
        self.files = files;
        Ok(file)
    }

    /// Brings the log back if its directory has been removed and made again, even though there is nothing to append.
    pub fn keep(&mut self, patience: Duration) {
        if Stat::of(&self.file).is_ok_and(|stat| stat.nlink == 0) {
            let _ = self.append(&[], patience);
        }
    }

    pub fn sync(&self) -> io::Result<()> {
        self.file.sync_data()
    }

    fn lock(&self, deadline: Instant) -> io::Result<()> {
        loop {
            match self.file.try_lock() {
                Ok(()) => return Ok(()),
                Err(TryLockError::Error(cause)) => return Err(cause),
                Err(_) if Instant::now() < deadline => std::thread::sleep(Duration::from_micros(200)),
                Err(_) => return Err(io::Error::other("another process keeps it locked")),
            }
        }
    }

    /// Appends while the lock is held. Returns false, with nothing written, if the open file is no longer the current
    /// one and must be opened again.
    fn append_in_turn(&mut self, records: &[Record<'_>]) -> io::Result<bool> {
        let stat = Stat::of(&self.file)?;
        match self.files.stat(None) {
            Ok(named) if named.id == stat.id => {}
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => return Err(cause),
            _ => return Ok(false),
        }
        let size = stat.size;
        // If rotation fails, the file goes on growing, which is better than losing events.
        if size >= self.rotate_at && self.rotate().is_ok() {
            return Ok(false);
        }

        let mut text = Vec::new();
        let (mut hash, mut opens) = match self.left {
            Some((left, hash)) if left == size => (hash, false),
            left => {
                let tail = tail(&self.file)?;
                if tail.last().is_some_and(|&byte| byte != b'\n') {
                    text.push(b'\n');
                }
                match (left, last_hash(&tail)) {
                    // The file has shrunk, so someone has cut lines off. Continuing the chain from the lost lines makes
                    // `veilfs audit --check` report a break.
                    (Some((left, hash)), found) if left > size => (hash, found.is_none()),
                    (_, Some(hash)) => (hash, false),
                    (_, None) => (self.last_rotated_hash()?, true),
                }
            }
        };
        for record in records {
            hash = chain::seal(record, &hash, std::mem::take(&mut opens), &mut text)?;
        }
        if let Err(cause) = self.file.write_all(&text) {
            let _ = self.file.set_len(size);
            return Err(cause);
        }
        self.left = Some((size + text.len() as u64, hash));
        Ok(true)
    }

    fn last_rotated_hash(&self) -> io::Result<Link> {
        let Some(&newest) = self.files.rotated()?.last() else { return Ok(ORIGIN) };
        Ok(last_hash(&tail(&self.files.open(Some(newest), OFlags::RDONLY)?)?).unwrap_or(ORIGIN))
    }

    fn rotate(&self) -> io::Result<()> {
        let rotated = self.files.rotated()?;
        self.files.retire(rotated.last().map_or(1, |newest| newest.saturating_add(1)))?;
        let limit = jiff::Timestamp::now().as_second() - KEEP_SECONDS;
        for &number in &rotated[..(rotated.len() + 1).saturating_sub(KEEP_FILES)] {
            let expired = self.files.stat(Some(number)).is_ok_and(|stat| stat.mtime.tv_sec < limit);
            if !expired || self.files.remove(number).is_err() {
                break;
            }
        }
        Ok(())
    }
}

fn open_current(files: &Files) -> io::Result<File> {
    let file = files.open(None, OFlags::RDWR | OFlags::APPEND | OFlags::CREATE)?;
    let mut start = [0; ZEROS];
    let length = file.read_at(&mut start, 0)?;
    if !starts_like_log(&start[..length]) {
        return Err(io::Error::other(
            "the file holds something else; name another with --audit-log. If it is a damaged log, move it away: only \
             its events are lost, and a new log starts",
        ));
    }
    // This fails if the log belongs to another user, and then its mode is that user's concern.
    let _ = file.set_permissions(Permissions::from_mode(0o600));
    Ok(file)
}

fn tail(file: &File) -> io::Result<Vec<u8>> {
    let size = file.metadata()?.len();
    let mut tail = vec![0; size.min(TAIL_BYTES) as usize];
    file.read_exact_at(&mut tail, size.saturating_sub(TAIL_BYTES))?;
    Ok(tail)
}

fn last_hash(text: &[u8]) -> Option<Link> {
    text.rsplit(|&byte| byte == b'\n').find_map(chain::unseal).map(|(_, hash)| hash)
}
