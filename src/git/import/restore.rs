//! Puts the real values back into a blob of the agent's, and checks that they belong there.

use std::path::{Path, PathBuf};

use bstr::ByteSlice;

use super::{Importer, objection::Objection};
use crate::detect;
use crate::error::{Error, Result};
use crate::git::format::{Id, Kind, Node, Pointer, ShadowId, TreePath};
use crate::git::state::Large;
use crate::mask::Restored;

/// How another parent of a merge has changed one path, as real entries.
#[derive(Clone, Copy)]
pub(super) struct Incoming {
    pub base: Option<Node>,
    pub theirs: Option<Node>,
    /// What the agent sees of `theirs`.
    pub shown: Option<Node>,
}

/// A committed blob with masked spans: its path, its real id and its id in the shadow.
type MaskedBlob = (TreePath, Id, ShadowId);

/// Where the values of one changed path can come from.
pub(super) struct Origins<'a> {
    /// The path's entry in the first real parent.
    pub ours: Option<Node>,
    /// What the agent saw of `ours`.
    pub seen: Option<Node>,
    pub incoming: Option<Incoming>,
    /// The masked files that the commit deletes. It may have moved one of them to this path.
    pub renamed: &'a [MaskedBlob],
}

/// Real content that values can be taken from, and the path that its placeholders were made for.
type Source = (PathBuf, Vec<u8>);

impl Importer<'_> {
    /// Returns the real content for the agent's blob `id` at `path`, and raises the objections to it.
    pub(super) fn restore(&mut self, path: &TreePath, id: Id, origins: &Origins) -> Result<Vec<u8>> {
        let view = self.shadow.objects.read(id, Kind::Blob)?;
        let real = match Pointer::parse(&view).filter(|_| self.real.config.has_lfs()) {
            Some(pointer) => self.restore_large(path, pointer, origins)?.bytes(),
            None => self.restore_text(path, id, &view, origins)?,
        };
        if origins.seen.is_none_or(|seen| seen.id != id) || origins.incoming.is_some() {
            self.made.blobs.push((path.clone(), self.real.objects.put(Kind::Blob, real.clone()), ShadowId(id)));
        }
        Ok(real)
    }

    /// Returns the real pointer for an LFS pointer of the agent's, and prepares its content if that is new.
    fn restore_large(&mut self, path: &TreePath, shadow: Pointer, origins: &Origins) -> Result<Pointer> {
        let seen = origins.seen.filter(|node| node.is_blob()).map(|node| self.shadow.objects.read(node.id, Kind::Blob));
        let ours = self.source(path, origins.ours.filter(|node| node.is_blob()).map(|node| node.id))?;
        let ours = ours.and_then(|(_, blob)| Pointer::parse(&blob));
        if let Some(ours) = ours.filter(|_| seen.is_some_and(|seen| seen.is_ok_and(|seen| seen == shadow.bytes()))) {
            return Ok(ours);
        }
        if let Some(known) = self.id_map.large.get(&shadow.hash).filter(|known| known.shadow == shadow) {
            let is_moved = known.path == *path || origins.renamed.iter().any(|(from, ..)| *from == known.path);
            if known.real != shadow && !is_moved {
                self.objections.raise(Objection::CommitsSecret(path.clone()));
            }
            return Ok(known.real);
        }
        let view = self.shadow.dir.read(shadow.file())?.filter(|view| Pointer::to(view) == shadow);
        let view = view.ok_or_else(|| Error::failure(format!("LFS in the view lacks the content of {path}")))?;
        let (at, old) = (self.masking.in_project(path), ours.and_then(|ours| self.real.large_content(ours)));
        let on_disk = self.real.work_file(path).ok().flatten();
        let from: Vec<(&Path, &[u8])> = old.iter().chain(&on_disk).map(|content| (&*at, &content[..])).collect();
        let restored = self.masking.masker.restore(&at, &view, &from)?;
        let is_old = |text: &[u8]| old.as_ref().is_some_and(|old| old.contains_str(text));
        if !restored.values.iter().all(|value| is_old(value.expose())) {
            self.objections.raise(Objection::CommitsSecret(path.clone()));
        }
        self.check_restored(path, &view, &restored, is_old);
        let large = Large { path: path.clone(), real: Pointer::to(&restored.bytes), shadow };
        self.made.large.push((large.clone(), self.shadow.dir.scratch_file(&restored.bytes)?));
        Ok(large.real)
    }

    /// Raises the objections to what `restored` shows and to what it still hides. `is_old` says whether the file has
    /// been committed with some text before.
    fn check_restored(&mut self, path: &TreePath, view: &[u8], restored: &Restored, is_old: impl Fn(&[u8]) -> bool) {
        if self.would_show(path, view, restored) {
            self.objections.raise(Objection::ExposesSecret(path.clone()));
        }
        if detect::placeholders(&restored.bytes).any(|range| !is_old(&restored.bytes[range])) {
            self.objections.raise(Objection::StrayPlaceholder(path.clone()));
        }
    }

    fn restore_text(&mut self, path: &TreePath, id: Id, view: &[u8], origins: &Origins) -> Result<Vec<u8>> {
        let mut read = |node: Option<Node>| self.source(path, node.filter(|node| node.is_blob()).map(|node| node.id));
        let (theirs, base) = origins.incoming.map_or((None, None), |merged| (merged.theirs, merged.base));
        let (ours, theirs, base) = (read(origins.ours)?, read(theirs)?, read(base)?);
        let is_unchanged = theirs.is_none() && origins.seen.is_some_and(|seen| seen.id == id);
        if let Some((_, real)) = ours.as_ref().filter(|_| is_unchanged) {
            return Ok(real.clone());
        }

        // A value may be committed here if one of these blobs has it: an earlier version, or a renamed file.
        let mut committed: Vec<MaskedBlob> = origins.renamed.to_vec();
        committed.sort_by_key(|&(_, _, shadow)| shadow.0 != id);
        let history = self.id_map.masked.get(path).cloned().unwrap_or_default();
        let same_version = history.iter().find(|(_, shadow)| shadow.0 == id).map(|(real, _)| *real);
        let mut others = Vec::from_iter(self.source(path, same_version)?);
        for (from, real, _) in &committed {
            others.extend(self.source(from, Some(*real))?);
        }
        let parent = origins.ours.zip(origins.seen).map(|(real, seen)| (path.clone(), real.id, ShadowId(seen.id)));
        committed.splice(..0, parent);
        committed.extend(history.into_iter().map(|(real, shadow)| (path.clone(), real, shadow)));
        let at = self.masking.in_project(path);
        let unmasked = self.id_map.unmasked.get(path).into_iter().flatten();
        let unmasked = unmasked.map(|&id| self.masking.recall(id)).collect::<Result<Vec<_>>>()?;
        others.extend(unmasked.iter().map(|content| (at.clone(), content.clone())));
        others.extend(self.real.work_file(path).ok().flatten().map(|content| (at.clone(), content)));

        let with = |first: &[&Option<Source>]| {
            let sources = first.iter().copied().flatten().chain(&others);
            let from: Vec<(&Path, &[u8])> = sources.map(|(path, content)| (path.as_path(), &content[..])).collect();
            self.masking.masker.restore(&at, view, &from)
        };
        let mut restored = with(&[&ours, &theirs])?;
        // One placeholder can stand for a different weak value on each side of a merge. The side that changed it wins.
        if theirs.is_some() {
            let (other, unchanged) = (with(&[&theirs, &ours])?, with(&[&base, &ours, &theirs])?);
            if unchanged.bytes == restored.bytes {
                restored = other;
            } else if other.bytes != restored.bytes && other.bytes != unchanged.bytes {
                self.objections.raise(Objection::MergesMaskedValue(path.clone()));
            }
        }

        for value in restored.values.iter().map(|value| value.expose()) {
            if !unmasked.iter().any(|content| content.contains_str(value)) && !self.is_masked_in(&committed, value)? {
                // A password that the user has changed and not committed stays as it is in the parent.
                let masker = &self.masking.masker;
                match ours.as_ref().and_then(|(_, ours)| masker.changed_password(&at, ours, &restored.bytes, value)) {
                    Some((at, committed)) => restored.bytes[at..at + value.len()].copy_from_slice(committed),
                    None => self.objections.raise(Objection::CommitsSecret(path.clone())),
                }
            }
        }
        let is_old = |text: &[u8]| ours.iter().chain(&theirs).any(|(_, content)| content.contains_str(text));
        self.check_restored(path, view, &restored, is_old);
        Ok(restored.bytes)
    }

    fn source(&mut self, path: &TreePath, id: Option<Id>) -> Result<Option<Source>> {
        let Some(id) = id else { return Ok(None) };
        let exists = self.real.objects.unwritten.contains_key(&id) || self.real.objects.has(id)?;
        exists.then(|| Ok((self.masking.in_project(path), self.real.objects.read(id, Kind::Blob)?))).transpose()
    }

    /// Whether one of `blobs` has `value` at a place where it is masked. A place that the agent can see does not count,
    /// because the agent may have written a guess there.
    fn is_masked_in(&mut self, blobs: &[MaskedBlob], value: &[u8]) -> Result<bool> {
        for (path, real, shadow) in blobs.iter().filter(|(_, real, shadow)| *real != shadow.0) {
            let source = self.source(path, Some(*real))?;
            let Some((_, real)) = source.filter(|(_, real)| real.contains_str(value)) else { continue };
            let shadow = self.shadow.objects.read(shadow.0, Kind::Blob)?;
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
        let rendered = self.masking.render(path, real);
        let rendered = rendered.as_ref().unwrap_or(real);
        let values = restored.values.iter().map(|value| value.expose());
        let mut places = values.flat_map(|value| real.find_iter(value).map(|at| at..at + value.len()));
        places.any(|place| {
            let secret = place.filter(|&at| view[at] != real[at]);
            // A placeholder can equal its value in a few bytes by chance, so more than half of them must match.
            2 * secret.clone().filter(|&at| rendered[at] == real[at]).count() > secret.count()
        })
    }
}
