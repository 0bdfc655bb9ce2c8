//! Tells when one of a few files is written, replaced, made or removed. A file need not exist, nor need its directory.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;

use crate::state;

pub(super) struct Watch {
    events: Option<OwnedFd>,
    /// The names that matter in each watched directory. An empty name stands for all.
    names: BTreeMap<i32, BTreeSet<OsString>>,
    is_whole: bool,
}

impl Watch {
    pub fn new() -> Self {
        let events = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok();
        Self { is_whole: events.is_some(), events, names: BTreeMap::new() }
    }

    pub fn events(&self) -> Option<&OwnedFd> {
        self.events.as_ref()
    }

    /// Whether every change is reported. If not, the caller must look at the files from time to time.
    pub fn is_whole(&self) -> bool {
        self.is_whole
    }

    /// Watches `file`, and what it leads to if it is a link.
    pub fn file(&mut self, file: &Path) {
        for file in [file, &state::resolved(file)] {
            let steps = file.ancestors().filter_map(|step| step.parent().zip(step.file_name()));
            steps.take_while(|(dir, name)| self.add(dir, name).is_err()).for_each(drop);
        }
    }

    /// Watches every file that is directly in `dir`.
    pub fn dir(&mut self, dir: &Path) {
        let _ = self.add(dir, OsStr::new(""));
    }

    /// Fails if `dir` is missing.
    fn add(&mut self, dir: &Path, name: &OsStr) -> Result<(), Errno> {
        let Some(events) = &self.events else { return Ok(()) };
        let flags = WatchFlags::CLOSE_WRITE | WatchFlags::CREATE | WatchFlags::DELETE | WatchFlags::MOVE;
        match inotify::add_watch(events, dir, flags | WatchFlags::ONLYDIR) {
            Ok(watch) => drop(self.names.entry(watch).or_default().insert(name.into())),
            Err(errno @ (Errno::NOENT | Errno::NOTDIR)) => return Err(errno),
            Err(_) => self.is_whole = false,
        }
        Ok(())
    }

    /// Reads the events so far, and returns whether one of them matters.
    pub fn take(&mut self) -> bool {
        let Some(events) = &self.events else { return false };
        let (mut buffer, mut matters) = ([MaybeUninit::uninit(); 4096], false);
        let mut reader = inotify::Reader::new(events, &mut buffer);
        while let Ok(event) = reader.next() {
            let name = OsStr::from_bytes(event.file_name().map_or(&[][..], |name| name.to_bytes()));
            let is_named = |names: &BTreeSet<OsString>| names.contains(name) || names.contains(OsStr::new(""));
            matters |= event.events().intersects(ReadFlags::QUEUE_OVERFLOW | ReadFlags::IGNORED)
                || self.names.get(&event.wd()).is_some_and(is_named);
        }
        matters
    }
}
