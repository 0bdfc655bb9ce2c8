//! Writing exported objects to the shadow.

use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::time::SystemTime;

use bstr::ByteSlice;

use super::exchange::Exchange;
use super::journal::Fact;
use super::object::{Id, Kind, Object};
use super::path::TreePath;
use super::refs::REPLACEMENTS;
use super::store::{Found, loose_path, private_repository};
use super::{command, pack};
use crate::error::{Context, Error, Result};

/// Starts the names of the packs that can be made again from the real repository.
pub(super) const DERIVED: &str = "pack-veilfs";
/// Up to this many objects are written loose, since every pack slows every git command a little.
const LOOSE: usize = 40;

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Purpose {
    #[default]
    Follow,
    /// The first objects of a generation.
    Build,
    /// Older history, which is written in the background and seldom read.
    Deepen,
    /// The agent's own objects, through a rebuild.
    Carry,
}

#[derive(Default)]
pub(super) struct Batch {
    /// Real objects that the shadow gets as they are, each with a path as a hint for deltas.
    copies: Vec<(Id, TreePath)>,
    /// Whether it has commits or tags.
    pub has_history: bool,
    pub purpose: Purpose,
}

impl Batch {
    pub fn copy(&mut self, id: Id, path: &TreePath) -> Id {
        self.copies.push((id, path.clone()));
        id
    }
}

impl Exchange {
    /// Writes the copies and the fresh objects, then what makes git use them, then the journal.
    pub fn install(&mut self, batch: Batch) -> Result<()> {
        if batch.purpose == Purpose::Follow && batch.copies.len() + self.shadow.fresh.len() <= LOOSE {
            for &(id, _) in &batch.copies {
                let Found::Object(object) = self.real.find(id)? else {
                    return Err(Error::failure(format!("the repository has lost object {}", id.short())));
                };
                self.shadow.fresh.insert(id, object);
            }
            for (&id, object) in &self.shadow.fresh {
                self.dir.put(loose_path(id), &pack::loose(object))?;
                self.installed.insert(loose_path(id).into());
            }
        } else {
            self.install_copies(&batch)?;
            self.install_fresh(&batch)?;
        }
        self.shadow.rest();
        if batch.has_history || batch.purpose == Purpose::Build {
            self.publish_history()?;
        }
        self.journal.flush()
    }

    pub fn install_fresh(&mut self, batch: &Batch) -> Result<()> {
        let fresh = std::mem::take(&mut self.shadow.fresh);
        if fresh.is_empty() {
            return Ok(());
        }
        let pack = pack::pack(self.shadow.format, &fresh);
        self.install_pack(pack.checksum, [self.dir.stage(&pack.data)?, self.dir.stage(&pack.index)?], batch)
    }

    /// Objects are named one by one and the pack is not thin, so no delta can rest on an object that was left out.
    fn install_copies(&mut self, batch: &Batch) -> Result<()> {
        if batch.copies.is_empty() {
            return Ok(());
        }
        let line = |(id, path): &(Id, TreePath)| format!("{id} {path}\n");
        let base = self.dir.scratch()?;
        let window = if batch.purpose == Purpose::Deepen { "--window=10" } else { "--window=0" };
        // Git makes its temporary files in the object directory, and the real one may be on another filesystem.
        let git = private_repository(&self.dir, self.shadow.format)?;
        let mut write = git.command(["pack-objects", "-q", "--delta-base-offset", "--threads=1", window]);
        let objects = self.repository.common.join("objects").into_os_string().into_vec();
        let objects = [b"\"", &objects.replace("\\", "\\\\").replace("\"", "\\\"")[..], b"\""].concat();
        write
            .env("GIT_ALTERNATE_OBJECT_DIRECTORIES", OsString::from_vec(objects))
            .env("GIT_CONFIG_GLOBAL", "/dev/null");
        let mut input: String = batch.copies.iter().map(line).collect();
        if batch.purpose == Purpose::Deepen {
            // Versions of a sanitized tree or blob differ little, so git makes deltas of them too.
            let is_content = |_: &Id, object: &mut Object| matches!(object.kind, Kind::Tree | Kind::Blob);
            let made: Vec<_> = self.shadow.fresh.extract_if(is_content).collect();
            input.extend(made.iter().map(|(id, _)| format!("{id}\n")));
            let pack = pack::pack(self.shadow.format, made.iter().map(|(id, object)| (id, object)));
            let file = |extension| git.git_dir.join("objects/pack/made").with_extension(extension);
            let written = fs::write(file("pack"), pack.data).and_then(|()| fs::write(file("idx"), pack.index));
            written.context(|| "cannot write a pack")?;
        }
        let checksum = command::run(write.args(["--compression=1", "--max-pack-size=0"]).arg(&base), input.as_bytes())?;
        let checksum =
            Id::parse(checksum.trim_end()).ok_or_else(|| Error::failure("git pack-objects named no pack"))?;
        let file = |extension| {
            base.with_file_name(format!("{}-{checksum}.{extension}", base.file_name().unwrap_or_default().display()))
        };
        self.install_pack(checksum, [file("pack"), file("idx")], batch)
    }

    fn install_pack(&mut self, checksum: Id, [data, index]: [PathBuf; 2], batch: &Batch) -> Result<()> {
        let name = format!("{}-{checksum}", if batch.purpose == Purpose::Carry { "pack" } else { DERIVED });
        if batch.purpose == Purpose::Deepen {
            // Git searches the newest packs first.
            File::open(&data)
                .and_then(|it| it.set_modified(SystemTime::UNIX_EPOCH))
                .context(|| "cannot date a pack")?;
        }
        self.dir.place(&data, format!("objects/pack/{name}.pack"))?;
        self.dir.place(&index, format!("objects/pack/{name}.idx"))?;
        self.journal.add(Fact::Pack(name));
        Ok(())
    }

    /// Tells git which objects have twins, and where the history ends.
    fn publish_history(&mut self) -> Result<()> {
        let commits = self.journal.commits.iter().map(|(id, commit)| (id, &commit.twin));
        let twins =
            commits.chain(&self.journal.tags).filter_map(|(id, twin)| Some((format!("{REPLACEMENTS}{id}"), (*twin)?)));
        let twins = twins.collect();
        if self.dir.packed(REPLACEMENTS)? != twins {
            self.dir.edit_packed(|refs| {
                refs.retain(|name, _| !name.starts_with(REPLACEMENTS));
                refs.extend(twins);
            })?;
        }
        let ends = self.journal.boundary().flat_map(|(&id, commit)| [Some(id), commit.twin]).flatten();
        let mut lines: Vec<String> = ends.map(|id| format!("{id}\n")).collect();
        lines.sort_unstable();
        if lines.is_empty() {
            self.dir.remove("shallow")
        } else {
            self.dir.ensure("shallow", lines.concat().as_bytes())
        }
    }
}
