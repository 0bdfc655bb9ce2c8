//! Scans the project's tracked files on an idle core, so that the agent's first search need not wait for that.
//!
//! This is what a first open does, with no handle and so no event. The open itself still checks the real file.

use std::time::{Duration, Instant};

use rustix::fs::OFlags;

use super::View;
use super::ids::NodeId;
use super::nodes::Layer;
use crate::fault::{Answer, Wait};

/// A short command has ended by then, and a longer one has started its own work.
const PAUSE: Duration = Duration::from_millis(250);

/// The limits of the whole work. They bound its cost in battery and memory, whatever the project's size.
const LONGEST: Duration = Duration::from_secs(30);
const MAX_FILES: usize = 30_000;
const MAX_BYTES: u64 = 256 << 20;

/// A larger file is rarely source code.
const LARGEST: u64 = 32 << 20;

impl View {
    /// Returns when the files have been scanned, a limit is reached or the view is closed.
    pub fn scan_ahead(&self) {
        let (began, cores) = (Instant::now(), std::thread::available_parallelism().map_or(1, usize::from));
        // Pauses until `is_ready`, and tells whether the work goes on.
        let wait_until = |is_ready: &mut dyn FnMut() -> bool| loop {
            match self.is_closed() || began.elapsed() > LONGEST {
                true => break false,
                false if is_ready() => break true,
                false => std::thread::sleep(PAUSE),
            }
        };
        // The kernel learns of the files as the tree is listed after mounting.
        let mut known = Vec::new();
        let mut is_listed = || std::mem::replace(&mut known, self.nodes.lock().ids()).len() == known.len();
        if self.options.task.is_some() || !self.masker.masks() || !wait_until(&mut is_listed) {
            return;
        }
        // Inode numbers are roughly the order on disk.
        known.sort_unstable_by_key(|id| id.0);
        let mut bytes = 0;
        for id in known.into_iter().filter(|&id| self.is_unread_source(id)).take(MAX_FILES) {
            if bytes > MAX_BYTES || !wait_until(&mut || running_threads().is_some_and(|running| running <= cores)) {
                return;
            }
            // If this fails, so does the file's open, which then says why.
            bytes += self.scan_unopened(id).unwrap_or(0);
        }
    }

    fn is_unread_source(&self, id: NodeId) -> bool {
        let nodes = self.nodes.lock();
        let is_unread = nodes
            .get(id)
            .is_ok_and(|node| node.layer == Layer::Project && node.kind.is_file() && node.content.is_none());
        let path = is_unread.then(|| nodes.path(id).ok()).flatten();
        drop(nodes);
        path.is_some_and(|path| self.builds.tracked.has(&path))
    }

    /// Returns how many bytes it has read.
    fn scan_unopened(&self, id: NodeId) -> Answer<u64> {
        self.catch_up();
        self.masker.protected.sources.check_complete()?;
        let content = self.content(id)?;
        let mut mask = content.lock(Wait::AsNeeded)?;
        let (path, layer, file, stat) = self.open_node(id, OFlags::RDONLY)?;
        let open = self.open_file(&self.own_caller(), &path, layer, &self.verdict_now(&path, layer, &stat)?, &file);
        if stat.size > LARGEST || !open.scanned || content.opened.swap(true, std::sync::atomic::Ordering::AcqRel) {
            return Ok(0);
        }
        self.send_ahead(id, &content, &mut mask, &open, &stat)?;
        mask.refresh(&open, &stat)?;
        mask.drop_scanners();
        Ok(stat.size)
    }
}

/// How many of the machine's threads want a core now, this one included. A low priority would not do in place of this,
/// because a scan holds locks that requests wait for.
fn running_threads() -> Option<usize> {
    std::fs::read_to_string("/proc/loadavg").ok()?.split([' ', '/']).nth(3)?.parse().ok()
}
