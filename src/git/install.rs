//! Writing exported objects to the shadow.

use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::time::SystemTime;

use bstr::ByteSlice;

use super::dir::Dir;
use super::exchange::Exchange;
use super::journal::Fact;
use super::object::{Id, Kind, Object};
use super::path::TreePath;
use super::real::Repository;
use super::refs::REPLACEMENTS;
use super::store::{Found, loose_path, private_repository};
use super::{command, pack};
use crate::error::{Context, Error, Result};
use crate::state::create_private;

/// Starts the names of the packs that can be made again from the real repository.
pub(super) const DERIVED: &str = "pack-veilfs";
/// Up to this many objects are written loose, since every pack slows every git command a little.
const LOOSE: usize = 40;
/// More objects than this are packed on several cores.
const SPLIT: usize = 1000;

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
    pub fn install(&mut self, mut batch: Batch) -> Result<()> {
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
            self.install_copies(&mut batch)?;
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

    fn install_copies(&mut self, batch: &mut Batch) -> Result<()> {
        let mut made = Vec::new();
        let mut share = batch.copies.len().max(1);
        if batch.purpose == Purpose::Deepen && !batch.copies.is_empty() {
            // Versions of a sanitized tree or blob differ little, so git makes deltas of them too.
            made.extend(self.shadow.fresh.extract_if(|_, object| matches!(object.kind, Kind::Tree | Kind::Blob)));
        } else if share > SPLIT {
            // The user waits, and git writes a pack on one core. A path's versions stay together, for their deltas.
            batch.copies.sort_by(|a, b| a.1.cmp(&b.1));
            share = share.div_ceil(std::thread::available_parallelism().map_or(1, |cores| cores.get().min(4)));
        }
        let window = if batch.purpose == Purpose::Deepen { "--window=10" } else { "--window=0" };
        let (dir, repository, made) = (&*self.dir, &self.repository, &made[..]);
        let packs: Vec<_> = std::thread::scope(|scope| {
            let start = |copies| scope.spawn(move || pack_copies(dir, repository, copies, made, window));
            let writers: Vec<_> = batch.copies.chunks(share).map(start).collect();
            writers.into_iter().map(|it| it.join().unwrap_or_else(|_| Err(Error::failure("cannot pack")))).collect()
        });
        packs.into_iter().try_for_each(|pack| pack.and_then(|(sum, files)| self.install_pack(sum, files, batch)))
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

/// Packs real objects and `made` ones in the stage. Objects are named one by one and the pack is not thin, so no delta
/// can rest on an object that was left out.
fn pack_copies(
    dir: &Dir,
    repository: &Repository,
    copies: &[(Id, TreePath)],
    made: &[(Id, Object)],
    window: &str,
) -> Result<(Id, [PathBuf; 2])> {
    // Git makes its temporary files in the object directory, and the real one may be on another filesystem.
    let git = private_repository(dir, repository.format)?;
    // Loose, since git tries no delta between two objects of one pack.
    for (id, object) in made {
        let file = git.git_dir.join(loose_path(*id));
        create_private(file.parent().unwrap_or(&file))?;
        fs::write(file, pack::loose(object)).context(|| "cannot write an object")?;
    }
    let objects = repository.common.join("objects").into_os_string().into_vec();
    let objects = [b"\"", &objects.replace("\\", "\\\\").replace("\"", "\\\"")[..], b"\""].concat();
    let mut write =
        git.command(["pack-objects", "-q", "--delta-base-offset", "--threads=1", "--compression=1", window]);
    write.env("GIT_ALTERNATE_OBJECT_DIRECTORIES", OsString::from_vec(objects)).env("GIT_CONFIG_GLOBAL", "/dev/null");
    let lines = copies.iter().map(|(id, path)| format!("{id} {path}\n"));
    let input: String = lines.chain(made.iter().map(|(id, _)| format!("{id}\n"))).collect();
    let checksum = command::run(write.arg("new"), input.as_bytes())?;
    let checksum = Id::parse(checksum.trim_end()).ok_or_else(|| Error::failure("git pack-objects named no pack"))?;
    Ok((checksum, ["pack", "idx"].map(|extension| git.git_dir.join(format!("new-{checksum}.{extension}")))))
}
