//! The copies in one private home, and the record of what each of them started as.
//!
//! The record tells an agent's change from the user's, and spares a start from reading files that have not changed. It
//! is `agents/HOME.json` in the project's state, where no sandbox can reach it.

use std::collections::BTreeMap;
use std::fs::FileTimes;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{Spot, listing};
use crate::backing::{self, Draft, Errno, Tree, present};
use crate::error::{Context, Error, Result};
use crate::mask::Masker;
use crate::policy::Policy;
use crate::policy::paths::Paths;
use crate::policy::places::Places;
use crate::text::shown;
use crate::{programs, state};

const VERSION: u32 = 1;
/// A larger file is not copied in either direction.
pub(super) const MAX_SIZE: u64 = 256 << 20;

/// A file's inode number, size and time of last change.
pub(super) type Stamp = (u64, u64, i64);

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Record {
    version: u32,
    /// The private home's inode number and birth time. If the user removes that home, the record starts again.
    home: (u64, i64),
    /// The directories as the last run had them, since `review` may run with other variables.
    pub spots: Vec<Spot>,
    /// The copies, by their real files.
    pub files: BTreeMap<PathBuf, Given>,
}

/// What the agent was last given of one file.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Given {
    pub real: Option<Stamp>,
    /// The copy's stamp, if it then held just what was given.
    pub own: Option<Stamp>,
    /// The masker's fingerprint at the time.
    pub masks: u64,
    pub length: usize,
    pub hash: String,
    /// The content itself, for a file whose changes on both sides are merged.
    pub text: Option<String>,
}

impl Given {
    pub fn is(&self, content: &[u8]) -> bool {
        self.length == content.len() && self.hash == hash(content)
    }
}

pub(super) fn hash(content: &[u8]) -> String {
    blake3::hash(content).to_hex()[..32].into()
}

/// One file of an agent's directory, which may exist on either side.
pub(super) struct File<'a> {
    pub spot: &'a Spot,
    pub path: &'a Path,
    /// Whether a pattern names this very file, and not a directory above it.
    pub is_entry: bool,
}

impl File<'_> {
    pub fn real(&self) -> PathBuf {
        self.spot.real.join(self.path)
    }

    pub fn own(&self) -> PathBuf {
        self.spot.own.join(self.path)
    }

    pub fn name(&self) -> PathBuf {
        self.spot.name_of(self.path)
    }

    pub fn real_stamp(&self) -> Option<Stamp> {
        let found = self.real().metadata().ok()?;
        Some((found.ino(), found.size(), found.ctime() * 1_000_000_000 + found.ctime_nsec()))
    }

    pub fn read_real(&self) -> io::Result<Option<Vec<u8>>> {
        match backing::read_following_links(&self.real(), MAX_SIZE + 1) {
            Err(cause) if matches!(cause.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => Ok(None),
            Ok(content) if content.len() as u64 > MAX_SIZE => Err(io::Error::other("it is larger than 256 MiB")),
            read => read.map(Some),
        }
    }
}

pub(super) struct Copies<'a> {
    pub masker: &'a Masker,
    pub home_name: &'a str,
    pub home_path: PathBuf,
    pub home: Tree,
    pub record: Record,
    /// The built-in path rules. What a project's policy shows was not meant for the user's home.
    pub rules: Paths,
    pub masks: u64,
    /// The directories in which an agent could have made a link, or which no link may lead into.
    exposed: Vec<PathBuf>,
    file: PathBuf,
    stored: Vec<u8>,
    _lock: std::fs::File,
}

impl<'a> Copies<'a> {
    /// Reads the record of the private home called `name`, and keeps other processes from it until this is dropped.
    pub fn open(masker: &'a Masker, name: &'a str) -> Result<Self> {
        let project = &masker.project;
        let (dir, home_path) = (project.state.subdir("agents")?, project.state.subdir(&format!("homes/{name}"))?);
        let file = dir.join(format!("{name}.json"));
        let open = || -> io::Result<_> {
            let lock = std::fs::File::create(dir.join(format!("{name}.lock")))?;
            lock.lock()?;
            let home = Tree::at(&home_path)?;
            let stored = present(Tree::at(&dir)?.read(format!("{name}.json").as_ref(), u64::MAX))?;
            Ok((lock, home.stat(Path::new(""))?.id, home, stored.unwrap_or_default()))
        };
        let (lock, id, home, stored) = open().context(|| format!("cannot open {}", shown(&file)))?;
        let mut record = Record { version: VERSION, home: (id.ino, id.born), ..Record::default() };
        match serde_json::from_slice::<Record>(&stored) {
            Ok(read) if read.version > VERSION => {
                return Err(Error::failure(format!("{} is from a later veilfs; upgrade this one", shown(&file))));
            }
            Ok(read) if read.home == record.home => record = read,
            // The state was restored or moved to another disk, or the home was removed. What is still there is compared anew.
            Ok(read) => {
                let kept = |real: &Path| {
                    read.spots
                        .iter()
                        .any(|spot| real.strip_prefix(&spot.real).is_ok_and(|it| home.stat(&spot.own.join(it)).is_ok()))
                };
                record.files =
                    read.files.iter().filter(|(real, _)| kept(real)).map(|(k, v)| (k.clone(), v.clone())).collect();
                record.spots = read.spots;
            }
            Err(_) if stored.is_empty() => {}
            Err(_) => tracing::warn!(
                "{} is damaged, so each of the agent's settings that differs from yours counts as its change; see `veilfs review`",
                shown(&file)
            ),
        }
        let places = Places::new(&project.root)?;
        let sandbox = &project.policy.sandbox;
        let written = [&sandbox.write, &sandbox.also].into_iter().flat_map(|list| places.expand_all(list));
        // A directory that holds the user's home would make every link suspect, and the user has given it away already.
        let written = written.filter(|dir| !places.real_home.starts_with(dir));
        let exposed = written.chain([project.root.clone(), state::home()?]).map(|dir| state::resolved(&dir)).collect();
        let (rules, masks) = (Policy::defaults()?.paths, masker.fingerprint());
        Ok(Self { masker, home_name: name, home_path, home, record, rules, masks, exposed, file, stored, _lock: lock })
    }

    pub fn save(&mut self) -> Result<()> {
        let fail = || format!("cannot write {}", shown(&self.file));
        let content = serde_json::to_vec(&self.record).context(fail)?;
        if content == self.stored { Ok(()) } else { backing::replace(&self.file, &content, 0o600).context(fail) }
    }

    /// Whether the user's `link` may be followed for the agent.
    fn may_follow(&self, link: &Path) -> bool {
        let is_fine = |end: PathBuf| {
            !self.is_kept_out(&end, end.is_dir()) && !self.exposed.iter().any(|dir| dir.starts_with(&end))
        };
        !programs::leads_through(link, &self.exposed) && link.canonicalize().is_ok_and(is_fine)
    }

    /// The user's files of `entry`, without those that the agent may not have.
    pub fn real_files(&self, spot: &Spot, entry: &Path) -> listing::RealFiles {
        if programs::leads_through(spot.real.join(entry).parent().unwrap_or(&spot.real), &self.exposed) {
            return listing::RealFiles::default();
        }
        let mut found = listing::real_files(&spot.real, entry, |link| self.may_follow(link));
        found.files.retain(|path| path == entry || !self.is_kept_out(path, false));
        found
    }

    pub fn given(&self, file: &File) -> Option<&Given> {
        self.record.files.get(&file.real())
    }

    pub fn own_stamp(&self, file: &File) -> Option<Stamp> {
        self.home.stat(&file.own()).ok().filter(|it| it.is_file()).map(|it| (it.id.ino, it.size, it.stamp().ctime))
    }

    /// Whether the agent's file is known to be as it was given, without reading it.
    pub fn is_untouched(&self, file: &File) -> bool {
        self.given(file).is_some_and(|given| given.own.is_some() && given.own == self.own_stamp(file))
    }

    /// Whether the user's file would be given just as it was last time, without reading it.
    pub fn is_current(&self, file: &File) -> bool {
        self.given(file).is_some_and(|given| given.real == file.real_stamp() && given.masks == self.masks)
    }

    /// A link or a pipe that the agent has put there counts as no file.
    pub fn read_own(&self, file: &File) -> io::Result<Option<Vec<u8>>> {
        Ok(self.own_stamp(file).map(|_| self.home.read(&file.own(), MAX_SIZE)).transpose()?)
    }

    /// Replaces the agent's file, unless it has changed since it had the stamp `old`. It gets the mode and the time of the
    /// user's, since agents resume the latest conversation.
    pub fn write_own(&self, file: &File, content: &[u8], old: Option<Stamp>) -> io::Result<()> {
        let (own, real) = (file.own(), file.real().metadata().ok());
        let (dir, name) = self.home.make_parent(&own)?;
        let draft = Draft::new(dir.as_fd(), real.as_ref().map_or(0o600, |real| real.permissions().mode() | 0o600))?;
        backing::write_all_at(&draft.file, content, 0)?;
        if let Some(real) = real {
            draft.file.set_times(FileTimes::new().set_modified(real.modified()?))?;
        }
        match draft.finish_if(name, || self.own_stamp(file) == old) {
            Err(Errno::AGAIN) => Err(io::Error::other("a running agent has just changed its copy")),
            finished => Ok(finished?),
        }
    }

    pub fn remove_own(&self, file: &File) -> io::Result<()> {
        if self.own_stamp(file).is_some() {
            let own = file.own();
            let (dir, name) = self.home.parent(&own)?;
            rustix::fs::unlinkat(dir, name, rustix::fs::AtFlags::empty())?;
        }
        Ok(())
    }

    /// Where the user's file is written, once its directory has been made.
    pub fn destination(&self, file: &File) -> io::Result<PathBuf> {
        if programs::leads_through(&file.real(), &self.exposed) {
            return Err(io::Error::other("it leads through a place that an agent can write to"));
        }
        let real = state::resolved(&file.real());
        real.parent().map_or(Ok(()), state::create_private).map_err(io::Error::other)?;
        Ok(real)
    }

    /// Records that `content` is what the user's file, with the stamp `real`, gives the agent.
    pub fn note_given(
        &mut self,
        file: &File,
        real: Option<Stamp>,
        content: &[u8],
        own: Option<Stamp>,
        keep_text: bool,
    ) {
        let text = keep_text.then(|| String::from_utf8(content.to_vec()).ok()).flatten();
        let given = Given { real, own, masks: self.masks, length: content.len(), hash: hash(content), text };
        self.record.files.insert(file.real(), given);
    }
}
