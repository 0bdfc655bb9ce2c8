//! Hears through inotify of changes to the real repositories, and to the records, which other processes write too.

use std::collections::BTreeSet;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

use crate::git::exchange::Exchange;

/// One inotify instance for all repositories. It is `None` once the kernel has no watches left to give.
pub struct Watches(pub Option<OwnedFd>);

/// The watches that have reported something.
#[derive(Default)]
pub struct Events {
    changed: BTreeSet<i32>,
    /// Those that reported the index's lock, which a held change may be waiting for.
    index_locks: BTreeSet<i32>,
    overflowed: bool,
}

impl Events {
    pub fn concern(&self, watches: &BTreeSet<i32>, has_holds: bool) -> bool {
        self.overflowed || !self.changed.is_disjoint(watches) || has_holds && !self.index_locks.is_disjoint(watches)
    }
}

impl Watches {
    pub fn new() -> Self {
        Self(inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok())
    }

    /// Watches the refs, index, config and hooks of one repository, and its ledger. Returns the numbers of the watches.
    pub fn add(&mut self, exchange: &Exchange) -> BTreeSet<i32> {
        let Some(instance) = &self.0 else { return BTreeSet::new() };
        let repository = exchange.real();
        let below = ["refs", "reftable", "info"].map(|name| repository.common.join(name));
        let below = below.into_iter().chain([repository.git.git_dir.join("reftable")]).flat_map(|top| {
            let entries = ignore::WalkBuilder::new(top).standard_filters(false).build().flatten();
            entries.filter(|entry| entry.file_type().is_some_and(|kind| kind.is_dir())).map(|entry| entry.into_path())
        });
        let changes = WatchFlags::MOVED_TO | WatchFlags::CREATE | WatchFlags::DELETE | WatchFlags::CLOSE_WRITE;
        let dirs = below.chain([repository.git.git_dir.clone(), repository.common.clone()]).map(|dir| (dir, changes));
        let hooks = (repository.common.join("hooks"), changes | WatchFlags::ATTRIB);
        let dirs = dirs.chain([hooks, (exchange.records().dir.path.clone(), WatchFlags::MOVED_TO)]);
        let added: Vec<_> = dirs.map(|(dir, flags)| inotify::add_watch(instance, dir, flags)).collect();
        if added.contains(&Err(rustix::io::Errno::NOSPC)) {
            self.0 = None;
        }
        added.into_iter().flatten().collect()
    }

    /// Adds what has been reported to `events`, and returns whether there was anything.
    pub fn take(&self, events: &mut Events) -> bool {
        let Some(instance) = &self.0 else { return false };
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let (mut reader, mut is_news) = (inotify::Reader::new(instance, &mut buffer), false);
        while let Ok(event) = reader.next() {
            events.overflowed |= event.events().contains(ReadFlags::QUEUE_OVERFLOW);
            // Lock files are ignored, or a failed landing would wake the worker for ever by taking a ref's lock.
            match event.file_name().map_or(&[][..], |name| name.to_bytes()) {
                b"index.lock" => events.index_locks.insert(event.wd()),
                name if name.ends_with(b".lock") => continue,
                _ => events.changed.insert(event.wd()),
            };
            is_news = true;
        }
        is_news
    }
}
