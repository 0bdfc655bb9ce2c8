//! Which `.git` the view shows. A real one is never served: in its place is one from the overlay, or nothing.

use std::path::Path;

use super::nodes::Layer;
use super::resolve::{Entry, Resolved};
use super::{Git, View};
use crate::backing::present;
use crate::fault::Answer;
use crate::mask::is_git_path;
use crate::policy::paths::{Cover, Verdict};

impl View {
    pub(super) fn resolve_git(&self, path: &Path) -> Answer<Resolved> {
        let is_top = path.parent().is_some_and(|dir| !is_git_path(dir));
        let served = if is_top && !self.serves_git(path) { None } else { present(self.overlay.stat(path))? };
        Ok(match served {
            Some(stat) => Resolved::Entry(Entry::new(Layer::Git, stat, Verdict::default())),
            None if is_top && present(self.masker.tree().stat(path))?.is_some() => Resolved::Hidden(".git".into()),
            None => Resolved::Absent,
        })
    }

    /// Whether the `.git` at `path` comes from the overlay.
    pub(super) fn serves_git(&self, path: &Path) -> bool {
        let allowed = match self.options.git {
            Git::All | Git::ReadOnly => true,
            Git::Nested => path.components().count() > 1,
            Git::None => false,
        };
        allowed && self.masker.protected.verdict(path, true).cover != Cover::Hidden
    }
}
