//! Putting real values back into a blob of the agent's, and checking that they belong there.

use std::fs::File;
use std::path::Path;

use bstr::ByteSlice;
use rustix::fs::OFlags;

use super::dir;
use super::exchange::Exchange;
use super::import::{Import, Incoming};
use super::journal::Fact;
use super::object::{Id, Kind, Node};
use super::path::TreePath;
use crate::detect;
use crate::error::{Context, Result};
use crate::mask::Restored;

/// Where the values of one changed path can come from.
pub(super) struct Origins<'a> {
    /// The path in the first real parent, and what the agent saw of it.
    pub ours: Option<Node>,
    pub seen: Option<Node>,
    pub incoming: Option<Incoming>,
    /// The masked files that the commit deletes, each with its real and shadow blob. It may have moved them here.
    pub renamed: &'a [(TreePath, Id, Id)],
}

/// A real content, and the path under which its placeholders were made.
type Source = (TreePath, Vec<u8>);

impl Import<'_> {
    /// The real content for the agent's blob `id` at `path`.
    pub fn restore(&mut self, path: &TreePath, id: Id, origins: &Origins) -> Result<Vec<u8>> {
        let view = self.exchange.shadow.read(id, Kind::Blob)?;
        let [ours, theirs, base] =
            [origins.ours, origins.incoming.and_then(|it| it.theirs), origins.incoming.and_then(|it| it.base)]
                .map(|node| self.source(path, node.filter(|node| node.is_blob()).map(|node| node.id)));
        let (ours, theirs, base) = (ours?, theirs?, base?);
        if let Some((_, real)) =
            ours.as_ref().filter(|_| theirs.is_none() && origins.seen.is_some_and(|it| it.id == id))
        {
            return Ok(real.clone());
        }

        // Blobs whose values have been committed at this path, or come with a rename: each with its shadow.
        let mut committed: Vec<(TreePath, Id, Id)> = origins.renamed.to_vec();
        committed.sort_by_key(|&(_, _, shadow)| shadow != id);
        let history = self.exchange.journal.masked.get(path).cloned().unwrap_or_default();
        let mut others = Vec::new();
        for (from, real) in committed.iter().map(|(from, real, _)| (from, *real)) {
            others.extend(self.source(from, Some(real))?);
        }
        others.splice(..0, self.source(path, history.iter().find(|(_, shadow)| *shadow == id).map(|(real, _)| *real))?);
        committed.splice(..0, origins.ours.zip(origins.seen).map(|(real, seen)| (path.clone(), real.id, seen.id)));
        committed.extend(history.into_iter().map(|(real, shadow)| (path.clone(), real, shadow)));
        let unmasked = self.exchange.journal.unmasked.get(path).into_iter().flatten();
        let unmasked = unmasked.map(|&id| self.exchange.blob_masker.recall(id)).collect::<Result<Vec<_>>>()?;
        others.extend(unmasked.iter().map(|content| (path.clone(), content.clone())));
        others.extend(self.exchange.work_file(path).ok().flatten().map(|content| (path.clone(), content)));

        let with = |first: &[&Option<Source>]| {
            let sources = first.iter().copied().flatten().chain(&others);
            let from: Vec<(&Path, &[u8])> = sources.map(|(path, content)| (path.as_path(), &content[..])).collect();
            self.exchange.masker.restore(path.as_path(), &view, &from)
        };
        let mut restored = with(&[&ours, &theirs])?;
        // One placeholder can stand for another weak value on each side of a merge. The side that changed it wins.
        if theirs.is_some() {
            let (other, unchanged) = (with(&[&theirs, &ours])?, with(&[&base, &ours, &theirs])?);
            if unchanged.bytes == restored.bytes {
                restored = other;
            } else if other.bytes != restored.bytes && other.bytes != unchanged.bytes {
                self.object(format!("both sides of its merge change a masked value in {path}"))?;
            }
        }

        for value in restored.values.iter().map(|value| value.expose()) {
            if !unmasked.iter().any(|content| content.contains_str(value)) && !self.is_masked_in(&committed, value)? {
                self.object(format!("it puts a secret in {path}, where it was never committed"))?;
            }
        }
        if self.would_show(path, &view, &restored) {
            self.object(format!("it moves a secret in {path} to where it would not be masked"))?;
        }
        let is_old = |text: &[u8]| ours.iter().chain(&theirs).any(|(_, content)| content.contains_str(text));
        if detect::placeholders(&restored.bytes).any(|range| !is_old(&restored.bytes[range])) {
            self.object(format!("it has a placeholder in {path} that stands for no value of that file"))?;
        }
        let written = self.exchange.blob_masker.written(path, &view, &restored.bytes)?;
        self.facts.push(Fact::Written(
            path.clone(),
            self.exchange.real.format.id_of(Kind::Blob, &restored.bytes),
            written,
        ));
        Ok(restored.bytes)
    }

    fn source(&mut self, path: &TreePath, id: Option<Id>) -> Result<Option<Source>> {
        match id {
            Some(id) if self.exchange.real.fresh.contains_key(&id) || self.exchange.real.has(id)? => {
                Ok(Some((path.clone(), self.exchange.real.read(id, Kind::Blob)?)))
            }
            _ => Ok(None),
        }
    }

    /// Whether one of the blobs has `value` where its shadow does not. A match in plain sight could be a guess.
    fn is_masked_in(&mut self, blobs: &[(TreePath, Id, Id)], value: &[u8]) -> Result<bool> {
        for (path, real, shadow) in blobs.iter().filter(|(_, real, shadow)| real != shadow) {
            let Some((_, real)) = self.source(path, Some(*real))?.filter(|(_, real)| real.contains_str(value)) else {
                continue;
            };
            let shadow = self.exchange.shadow.read(*shadow, Kind::Blob)?;
            if real.find_iter(value).any(|at| shadow.get(at..at + value.len()) != Some(value)) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether the view would show a restored value, once the user's git has written this content to the work tree.
    fn would_show(&self, path: &TreePath, view: &[u8], restored: &Restored) -> bool {
        if restored.values.is_empty() {
            return false;
        }
        let real = &restored.bytes;
        let rendered = self.exchange.masker.render(path.as_path(), real);
        let rendered = rendered.as_ref().unwrap_or(real);
        let mut places = restored
            .values
            .iter()
            .flat_map(|value| real.find_iter(value.expose()).map(|at| at..at + value.expose().len()));
        places.any(|place| {
            let secret = place.filter(|&at| view[at] != real[at]);
            // A placeholder can equal its value in a byte here and there.
            2 * secret.clone().filter(|&at| rendered[at] == real[at]).count() > secret.count()
        })
    }
}

impl Exchange {
    /// The real content of a regular file of the project.
    pub fn work_file(&self, path: &TreePath) -> Result<Option<Vec<u8>>> {
        let root = File::open(&self.project.root).context(|| "cannot open the project")?;
        let Some(place) = dir::open_beneath(&root, path.as_path(), OFlags::PATH)? else { return Ok(None) };
        dir::content(&place, path.as_path()).map(Some)
    }
}
