//! Tells [`crate::builds`] what the agent reads and writes.

use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::Instant;

use super::View;
use super::ids::NodeId;
use super::nodes::Layer;
use super::request::Caller;
use crate::backing::{Io, Stat};
use crate::builds::Origin;
use crate::fault::Wait;

impl View {
    /// Called when the agent tries to read a protected file. A read-only view builds nothing, and so keeps no record.
    pub(super) fn note_source(&self, caller: &Caller, path: &Path, origin: Origin) {
        if !self.options.read_only {
            self.builds.sources.note_read(path, origin, caller.pid, &|file, change| self.keeping_mask(file, change));
        }
    }

    /// Called when the agent has changed a file, before the request is answered.
    pub(super) fn note_output(&self, caller: &Caller, id: NodeId) {
        let nodes = self.nodes.lock();
        let in_project = nodes.get(id).is_ok_and(|node| node.layer == Layer::Project);
        let path = in_project.then(|| nodes.path(id).ok()).flatten();
        drop(nodes);
        if let Some(path) = &path {
            self.builds.literals.note_write(path);
            self.builds.sources.note_write(path, caller.pid, &|file, change| self.keeping_mask(file, change));
        }
    }

    /// Makes a change to a file's times without making its mask scan it again. A mask that is busy does scan again.
    fn keeping_mask(&self, file: &OwnedFd, change: &dyn Fn() -> Io<()>) -> Io<()> {
        let file_id = Stat::of(file)?.id;
        let nodes = self.nodes.lock();
        let content = nodes.get(nodes.id_of(file_id)).ok().and_then(|node| node.content.clone());
        drop(nodes);
        let mask = content.as_ref().and_then(|content| content.lock(Wait::Briefly).ok());
        let before = Stat::of(file)?;
        change()?;
        if let Some(mut mask) = mask {
            mask.restamp(&before, &Stat::of(file)?);
        }
        Ok(())
    }

    /// Searches the files that the agent writes for placeholders, until [`Self::finish_outputs`] is called.
    pub fn keep_searching(&self) {
        self.builds.literals.keep_searching();
    }

    /// Does what is left to do about the agent's outputs. Returns the time from which no source lies in the future.
    pub fn finish_outputs(&self) -> Instant {
        self.builds.literals.finish();
        self.builds.sources.finish(&|file, change| self.keeping_mask(file, change))
    }
}
