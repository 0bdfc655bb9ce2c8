//! What the view refuses for the sake of withheld files.
//!
//! A file's mask keeps its own content from being read or changed. Two things need more than one file's mask. A SQLite
//! database and its companions are of use only together, so all are withheld if one is. And a file must not be moved to
//! where other rules would serve it.

use std::ffi::OsStr;
use std::path::Path;

use rustix::fs::OFlags;

use super::View;
use super::ids::NodeId;
use super::nodes::Layer;
use super::request::Request;
use super::resolve::{Entry, Resolved};
use crate::backing::{Errno, Stat, present};
use crate::container::{self, Format, Withheld};
use crate::detect::Kind;
use crate::fault::{Answer, Fault};
use crate::mask::{FileMask, OpenFile};

/// The size of each SQLite database is a multiple of this.
const SMALLEST_PAGE: u64 = 512;

impl Request<'_> {
    /// Puts an attempt on a withheld file in the audit log, and returns its fault.
    pub fn withhold(&self, path: &Path, withheld: &Withheld) -> Fault {
        self.view.repositories.get().inspect(|repositories| repositories.withheld(path));
        self.refuse(path, &format!("withheld: {withheld}"), Errno::ACCESS)
    }
}

impl View {
    /// Runs `work` on the file at `path`, if that is a file of the project whose content is scanned.
    fn with_scanned<T>(
        &self,
        request: Request,
        path: &Path,
        work: impl FnOnce(&OpenFile, &Entry) -> Answer<Option<T>>,
    ) -> Answer<Option<T>> {
        let Resolved::Entry(entry) = self.resolve(path)? else { return Ok(None) };
        let has_content = entry.layer == Layer::Project && entry.stat.is_file() && entry.stat.size > 0;
        if !has_content || !self.is_scanned(entry.layer, &entry.verdict) {
            return Ok(None);
        }
        match present(self.masker.tree().file(path, OFlags::RDONLY)) {
            // What the daemon cannot read, it never serves.
            Ok(None) | Err(Errno::ACCESS) => Ok(None),
            Ok(Some(file)) => work(&self.open_file(request.caller, path, entry.layer, &entry.verdict, &file), &entry),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Why the SQLite file at `path` is withheld for what it holds itself, if it is.
    fn withheld_database(&self, request: Request, path: &Path) -> Answer<Option<Withheld>> {
        self.with_scanned(request, path, |open, _| {
            if !matches!(open.format()?, Some(Format::Sqlite(_))) {
                return Ok(None);
            }
            let stat = open.stat()?;
            let nodes = self.nodes.lock();
            let id = Some(nodes.id_of(stat.id)).filter(|&id| nodes.get(id).is_ok_and(|node| node.is(&stat)));
            drop(nodes);
            // Only the node's own mask knows what the agent has just written.
            let content = id.and_then(|id| self.content(id).ok()).unwrap_or_default();
            let mut mask = content.lock(request.caller.wait)?;
            mask.refresh(open, &open.stat()?)?;
            Ok(mask.withheld().cloned())
        })
    }

    /// Fails if `path` is a SQLite database or a companion of one, and any of those is withheld. The caller holds no lock.
    pub(super) fn check_family(&self, request: Request, path: &Path) -> Answer<()> {
        let is_database = |open: &OpenFile, _: &Entry| Ok(open.format()?.filter(|it| matches!(it, Format::Sqlite(_))));
        if container::database_of(path).is_none() && self.with_scanned(request, path, is_database)?.is_none() {
            return Ok(());
        }
        for member in container::family_of(path) {
            if let Some(withheld) = self.withheld_database(request, &member)? {
                return Err(
                    request.withhold(path, &if member == path { withheld } else { withheld.of_companion(&member) })
                );
            }
        }
        Ok(())
    }

    /// The same for `name` in the directory `parent`.
    pub(super) fn check_family_named(&self, request: Request, parent: NodeId, name: &OsStr) -> Answer<()> {
        let path = self.path_in(parent, name)?;
        // This spares most removals a look into the file. A database of any other size still answers for itself.
        let has_whole_pages = || self.masker.tree().stat(&path).is_ok_and(|stat| stat.size % SMALLEST_PAGE == 0);
        if container::database_of(&path).is_some() || has_whole_pages() {
            self.check_family(request, &path)
        } else {
            Ok(())
        }
    }

    /// Fails if the file at `from` is withheld, and would be served at `to`. `mask` is its mask, if the caller has that.
    pub(super) fn check_stays_withheld(
        &self,
        request: Request,
        (from, to): (&Path, &Path),
        stat: &Stat,
        mask: Option<&FileMask>,
    ) -> Answer<()> {
        let is_scanned_at = |path| self.is_scanned(Layer::Project, &self.masker.protected.verdict(path, false));
        let may_differ = match mask {
            Some(mask) => mask.withheld().is_some(),
            None => Kind::of(from) != Kind::of(to) || !container::is_judged_alike(from, to) || !is_scanned_at(to),
        };
        if !stat.is_file() || !may_differ {
            return Ok(());
        }
        let loses = self.with_scanned(request, from, |open, entry| {
            let withheld_at = |open: &OpenFile| -> Answer<Option<Withheld>> {
                let mut fresh = FileMask::default();
                fresh.refresh(open, &entry.stat)?;
                Ok(fresh.withheld().cloned())
            };
            let now = match mask {
                Some(mask) => mask.withheld().cloned(),
                None if open.format()?.is_some() => withheld_at(open)?,
                None => None,
            };
            let moved = OpenFile { path: to, scanned: is_scanned_at(to), ..*open };
            Ok(if now.is_some() && withheld_at(&moved)?.is_none() { now } else { None })
        })?;
        loses.map_or(Ok(()), |withheld| Err(request.withhold(from, &withheld)))
    }
}
