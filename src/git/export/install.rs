//! Writes exported objects to the shadow: a few as loose files, and many as packs.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use bstr::ByteSlice;

use super::Exporter;
use crate::error::{Context, Error, Result};
use crate::git::format::{Format, Id, Kind, Object, REPLACEMENTS, TreePath, pack};
use crate::git::repo::{Found, command};
use crate::git::state::Fact;

/// Up to this many objects are written loose, since every pack slows every git command a little.
const LOOSE: usize = 40;
/// More objects than this are packed on several cores.
const SPLIT: usize = 1000;

/// Why objects are being exported, which decides how they are packed.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Purpose {
    /// The objects of the user's latest changes.
    #[default]
    Follow,
    /// The first objects of a generation.
    Build,
    /// Older history, which is written in the background and seldom read.
    Deepen,
    /// The agent's own objects, which a rebuild carries into the new generation.
    Carry,
}

/// The objects that the next `install` will write, besides the shadow's unwritten ones.
#[derive(Default)]
pub(super) struct Batch {
    /// Real objects that the shadow gets as they are, each with a path as a hint for deltas.
    copies: Vec<(Id, TreePath)>,
    /// Whether the batch has commits or tags.
    pub has_history: bool,
    pub purpose: Purpose,
}

impl Batch {
    pub fn copy(&mut self, id: Id, path: &TreePath) -> Id {
        self.copies.push((id, path.clone()));
        id
    }
}

/// Whether `object` is a twin and `id` is the real id.
fn is_alias(format: Format, id: Id, object: &Object) -> bool {
    matches!(object.kind, Kind::Commit | Kind::Tag) && format.id_of(object.kind, &object.data) != id
}

/// Makes a file of objects look old. `git gc` checks recent objects that nothing refers to against their ids, and would
/// fail on a twin that is stored under the real id.
fn backdate(file: &Path) -> Result<()> {
    let long_ago = SystemTime::UNIX_EPOCH + Duration::from_secs(1);
    File::open(file).and_then(|it| it.set_modified(long_ago)).context(|| "cannot date a file of objects")
}

impl Exporter<'_> {
    /// Writes the batch and the unwritten objects, then the files that make git use them, and last the id map. In this
    /// order, the id map never names an object that a crash kept from being written.
    pub(super) fn install(&mut self) -> Result<()> {
        let mut batch = std::mem::take(&mut self.batch);
        self.batch.purpose = batch.purpose;
        if batch.purpose == Purpose::Follow && batch.copies.len() + self.shadow.objects.unwritten.len() <= LOOSE {
            for &(id, _) in &batch.copies {
                let Found::Object(object) = self.real.objects.find(id)? else {
                    return Err(Error::failure(format!("the repository has lost object {}", id.short())));
                };
                self.shadow.objects.unwritten.insert(id, object);
            }
            for (&id, object) in &self.shadow.objects.unwritten {
                let file = self.shadow.dir.scratch_file(&pack::loose(object))?;
                if is_alias(self.real.format, id, object) {
                    backdate(&file)?;
                }
                self.shadow.dir.place(&file, pack::loose_path(id))?;
                self.id_map.add(Fact::Loose(id));
            }
        } else {
            self.install_copies(&mut batch)?;
            self.install_unwritten()?;
        }
        self.shadow.objects.release();
        if batch.has_history || batch.purpose == Purpose::Build {
            self.write_history_files()?;
        }
        self.id_map.flush()
    }

    /// Writes the shadow's unwritten objects as packs. The twins that are stored under real ids get one of their own,
    /// because git dates a pack anew when it is about to write an object that the pack has.
    pub(super) fn install_unwritten(&mut self) -> Result<()> {
        let (objects, format) = (std::mem::take(&mut self.shadow.objects.unwritten), self.real.format);
        let (aliases, others): (Vec<_>, Vec<_>) = objects.iter().partition(|(id, it)| is_alias(format, **id, it));
        for (objects, is_old) in [(others, false), (aliases, true)].into_iter().filter(|(all, _)| !all.is_empty()) {
            let (pack, dir) = (pack::pack(format, objects), &self.shadow.dir);
            let files = [dir.scratch_file(&pack.data)?, dir.scratch_file(&pack.index)?];
            if is_old {
                backdate(&files[0])?;
            }
            self.install_pack(pack.checksum, files)?;
        }
        Ok(())
    }

    fn install_copies(&mut self, batch: &mut Batch) -> Result<()> {
        let mut made = Vec::new();
        let mut share = batch.copies.len().max(1);
        if batch.purpose == Purpose::Deepen && !batch.copies.is_empty() {
            // Versions of a masked tree or blob differ little, so git is given them too, to make deltas of.
            let unwritten = &mut self.shadow.objects.unwritten;
            made.extend(unwritten.extract_if(|_, object| matches!(object.kind, Kind::Tree | Kind::Blob)));
        } else if share > SPLIT {
            // The user is waiting and git writes a pack on one core, so the work is split into several packs. Sorting
            // keeps the versions of a path together, so that their deltas can be reused.
            batch.copies.sort_by(|a, b| a.1.cmp(&b.1));
            share = share.div_ceil(std::thread::available_parallelism().map_or(1, |cores| cores.get().min(4)));
        }
        let (this, made) = (&*self, &made[..]);
        let packs: Vec<_> = std::thread::scope(|scope| {
            let start = |copies| scope.spawn(move || this.pack_copies(copies, made));
            let writers: Vec<_> = batch.copies.chunks(share).map(start).collect();
            writers.into_iter().map(|it| it.join().unwrap_or_else(|_| Err(Error::failure("cannot pack")))).collect()
        });
        packs.into_iter().try_for_each(|pack| pack.and_then(|(sum, files)| self.install_pack(sum, files)))
    }

    fn install_pack(&mut self, checksum: Id, [data, index]: [PathBuf; 2]) -> Result<()> {
        let name = format!("pack-{checksum}");
        // This file makes `git gc` leave the pack alone. It also marks a pack that the real repository can give again.
        if self.batch.purpose != Purpose::Carry {
            self.shadow.dir.put(format!("objects/pack/{name}.keep"), b"")?;
        }
        if self.batch.purpose == Purpose::Deepen {
            // Git searches the newest packs first, so old history is dated to be searched last.
            backdate(&data)?;
        }
        self.shadow.dir.place(&data, format!("objects/pack/{name}.pack"))?;
        self.shadow.dir.place(&index, format!("objects/pack/{name}.idx"))?;
        self.id_map.add(Fact::Pack(name));
        Ok(())
    }

    /// Writes the replace refs, which lead git from a real id to its twin and from a cut twin to its graft, and
    /// `shallow`, which tells git where the history ends.
    fn write_history_files(&mut self) -> Result<()> {
        let commits = self.id_map.commits.iter().map(|(id, commit)| (id, &commit.twin));
        let twins = commits.chain(&self.id_map.tags).filter_map(|(&id, twin)| Some((id, (*twin)?)));
        let grafts = self.id_map.grafts.iter().filter_map(|(&id, &graft)| Some((self.id_map.to_shadow(id)?, graft)));
        let twins = twins.chain(grafts).map(|(id, twin)| (format!("{REPLACEMENTS}{id}"), twin)).collect();
        if self.shadow.dir.packed(REPLACEMENTS)? != twins {
            self.shadow.dir.edit_packed(|refs| {
                refs.retain(|name, _| !name.starts_with(REPLACEMENTS));
                refs.extend(twins);
            })?;
        }
        let ends = self.id_map.boundary().map(|(&id, commit)| commit.twin.unwrap_or(id));
        let mut lines: Vec<String> = ends.map(|id| format!("{id}\n")).collect();
        lines.sort_unstable();
        let dir = &self.shadow.dir;
        if lines.is_empty() { dir.remove("shallow") } else { dir.ensure("shallow", lines.concat().as_bytes()) }
    }

    /// Has git pack the real objects `copies` and the masked objects `made`, in the scratch directory. The objects are
    /// named one by one and the pack is not thin, so no delta can be based on an object that was left out.
    fn pack_copies(&self, copies: &[(Id, TreePath)], made: &[(Id, Object)]) -> Result<(Id, [PathBuf; 2])> {
        let window = if self.batch.purpose == Purpose::Deepen { "--window=10" } else { "--window=0" };
        // Git makes its temporary files in the object directory, and the real one may be on another filesystem. So it
        // runs in a scratch repository that borrows the real objects.
        let git = self.shadow.dir.scratch_repository(self.real.format)?;
        // They are written loose, because git tries no delta between two objects that come from the same pack.
        git.write_loose(made.iter().map(|(id, object)| (id, object)))?;
        let mut write =
            git.command(["pack-objects", "-q", "--delta-base-offset", "--threads=1", "--compression=1", window]);
        write.env("GIT_ALTERNATE_OBJECT_DIRECTORIES", command::quoted(&self.real.common.join("objects")));
        let lines = copies.iter().map(|(id, path)| format!("{id} {path}\n"));
        let input: String = lines.chain(made.iter().map(|(id, _)| format!("{id}\n"))).collect();
        let checksum = command::run(write.env("GIT_CONFIG_GLOBAL", "/dev/null").arg("new"), input.as_bytes())?;
        let checksum =
            Id::parse(checksum.trim_end()).ok_or_else(|| Error::failure("git pack-objects named no pack"))?;
        Ok((checksum, ["pack", "idx"].map(|extension| git.git_dir.join(format!("new-{checksum}.{extension}")))))
    }
}
