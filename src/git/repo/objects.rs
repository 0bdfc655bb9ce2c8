//! Reads the objects of either repository, and keeps new ones in memory until they are written.
//!
//! Real objects come from a running `git cat-file`. The shadow's loose objects are read directly, and its packs are
//! read by git through hard links in a scratch repository. Every object from the shadow is checked against its id.

use std::fs;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::path::Path;
use std::process::{Child, ChildStdin, ChildStdout, Stdio};
use std::sync::Arc;

use bstr::ByteSlice;
use flate2::read::ZlibDecoder;
use rustc_hash::{FxHashMap, FxHashSet};
use rustix::fs::OFlags;
use rustix::process::{Pid, Resource, Rlimit};

use super::{command::Git, dir::ShadowDir};
use crate::backing;
use crate::error::{Context, Error, Result};
use crate::git::format::{Commit, Format, Id, Kind, MAX_OBJECT, Object, Placed, Tree, pack, parse_tree};

/// How many objects are asked for ahead of time. Their ids fit in the smallest pipe, so asking never blocks.
const READ_AHEAD: usize = 60;
const MAX_COMMITS: usize = 20_000;
/// The CPU time and memory that git may spend on the agent's packs, whose deltas can form a loop.
const HOSTILE_LIMITS: [(Resource, u64); 2] = [(Resource::Cpu, 60), (Resource::Data, 2 << 30)];

pub enum Found {
    Missing,
    TooLarge,
    Object(Object),
}

/// Which repository the objects are read from.
pub enum Source {
    Real(Box<Git>),
    /// Only the shadow's loose objects and packs are read, never its config or its alternates.
    Shadow(Arc<ShadowDir>),
}

/// The objects of one repository.
pub struct Objects {
    pub format: Format,
    pub empty_tree: Id,
    /// New objects that are only in memory so far.
    pub unwritten: FxHashMap<Id, Object>,
    source: Source,
    reader: Option<Reader>,
    trees: FxHashMap<Id, Arc<Tree>>,
}

impl Objects {
    pub fn new(source: Source, format: Format) -> Self {
        let empty_tree = format.id_of(Kind::Tree, b"");
        Self { format, empty_tree, unwritten: FxHashMap::default(), source, reader: None, trees: FxHashMap::default() }
    }

    /// Ends the `git cat-file` process and frees all memory. Unwritten objects are lost.
    pub fn release(&mut self) {
        (self.reader, self.unwritten, self.trees) = Default::default();
    }

    /// Adds an object to the unwritten ones, and returns its id.
    pub fn put(&mut self, kind: Kind, data: Vec<u8>) -> Id {
        let id = self.format.id_of(kind, &data);
        self.unwritten.insert(id, Object { kind, data });
        id
    }

    pub fn find(&mut self, id: Id) -> Result<Found> {
        self.unwritten.get(&id).cloned().map_or_else(|| self.find_written(id), |object| Ok(Found::Object(object)))
    }

    /// Whether the object is on disk. An unwritten object does not count.
    pub fn has(&mut self, id: Id) -> Result<bool> {
        Ok(!matches!(self.find_written(id)?, Found::Missing))
    }

    pub fn read(&mut self, id: Id, kind: Kind) -> Result<Vec<u8>> {
        let problem = match self.find(id)? {
            Found::Object(object) if object.kind == kind => return Ok(object.data),
            Found::Object(_) => "has another type",
            Found::Missing => "is missing",
            Found::TooLarge => "is larger than 256 MiB",
        };
        Err(Error::failure(format!("{} {} {problem}", kind.name(), id.short())))
    }

    pub fn commit(&mut self, id: Id) -> Result<Commit> {
        Commit::parse(id, &self.read(id, Kind::Commit)?)
    }

    pub fn tree(&mut self, id: Id) -> Result<Arc<Tree>> {
        if let Some(tree) = self.trees.get(&id) {
            return Ok(tree.clone());
        }
        let data = if id == self.empty_tree { Vec::new() } else { self.read(id, Kind::Tree)? };
        let tree = parse_tree(&data, self.format);
        let tree = Arc::new(tree.ok_or_else(|| Error::failure(format!("tree {} is malformed", id.short())))?);
        self.trees.insert(id, tree.clone());
        Ok(tree)
    }

    /// Returns the commits that `tip` reaches without passing one that `is_old` accepts, parents first.
    pub fn new_commits(&mut self, tip: Id, mut is_old: impl FnMut(Id) -> Result<bool>) -> Result<Vec<(Id, Commit)>> {
        let (mut order, mut seen) = (Vec::new(), FxHashSet::default());
        let mut stack = vec![(tip, None)];
        while let Some((id, read)) = stack.pop() {
            if let Some(commit) = read {
                order.push((id, commit));
            } else if seen.insert(id) && !is_old(id)? {
                let commit = self.commit(id)?;
                let parents = commit.parents.clone();
                stack.push((id, Some(commit)));
                stack.extend(parents.into_iter().map(|parent| (parent, None)));
            }
            if seen.len() > MAX_COMMITS {
                return Err(Error::failure(format!("it has over {MAX_COMMITS} new commits")));
            }
        }
        Ok(order)
    }

    /// Calls `each` with each of `blobs` and its content, while git unpacks the next ones. It does not check the
    /// content against the id, so it is only for the real repository.
    pub fn stream(&mut self, blobs: &[Placed], mut each: impl FnMut(&Placed, Found) -> Result<()>) -> Result<()> {
        let (mut reader, mut asked) = (self.reader()?, 0);
        for (index, blob) in blobs.iter().enumerate() {
            if asked - index <= READ_AHEAD / 2 {
                let next = &blobs[asked..blobs.len().min(index + READ_AHEAD)];
                reader.ask(next.iter().map(|(_, id)| id))?;
                asked += next.len();
            }
            each(blob, reader.answer()?)?;
        }
        self.reader = Some(reader);
        Ok(())
    }

    fn find_written(&mut self, id: Id) -> Result<Found> {
        let Source::Shadow(dir) = &self.source else { return self.ask(id) };
        let loose = dir.locate(pack::loose_path(id))?;
        let found = match loose.and_then(|(file, stat)| backing::reopen(file.as_fd(), &stat, OFlags::RDONLY).ok()) {
            Some(file) => inflate(file).ok_or_else(|| Error::failure(format!("object {} is corrupt", id.short())))?,
            None => self.ask(id)?,
        };
        let is_forged = matches!(&found, Found::Object(it) if self.format.id_of(it.kind, &it.data) != id);
        if is_forged { Err(Error::failure(format!("object {} does not match its id", id.short()))) } else { Ok(found) }
    }

    fn ask(&mut self, id: Id) -> Result<Found> {
        let mut reader = self.reader()?;
        let found = reader.ask(&[id]).and_then(|()| reader.answer());
        found.inspect(|_| self.reader = Some(reader))
    }

    /// Takes or starts the reader. The caller puts it back only on success, because an error can leave answers unread.
    fn reader(&mut self) -> Result<Reader> {
        let dir = match (self.reader.take(), &self.source) {
            (Some(reader), _) => return Ok(reader),
            (None, Source::Real(git)) => return Reader::start(git),
            (None, Source::Shadow(dir)) => dir,
        };
        let git = dir.scratch_repository(self.format)?;
        let files = dir.list("objects/pack")?.into_iter().map(|entry| Path::new("objects/pack").join(entry.name));
        for file in files.filter(|file| file.extension().is_some_and(|it| it == "pack" || it == "idx")) {
            // A file that cannot be linked is not a usable pack, so its objects count as missing.
            let _ = dir.link_out(&file, &git.git_dir.join(&file));
        }
        let reader = Reader::start(&git)?;
        for (resource, limit) in HOSTILE_LIMITS {
            let limit = Rlimit { current: Some(limit), maximum: Some(limit) };
            // This fails only if the limit is lower already.
            let _ = rustix::process::prlimit(Some(Pid::from_child(&reader.child)), resource, limit);
        }
        Ok(reader)
    }
}

/// Reads the file of a loose object. Returns `None` if it is corrupt.
fn inflate(file: fs::File) -> Option<Found> {
    let mut input = BufReader::new(ZlibDecoder::new(file));
    let mut header = Vec::new();
    input.by_ref().take(32).read_until(0, &mut header).ok()?;
    let (kind, size) = kind_and_size(header.strip_suffix(b"\0")?)?;
    if size > MAX_OBJECT { Some(Found::TooLarge) } else { body(&mut input, kind, size).ok() }
}

fn kind_and_size(text: &[u8]) -> Option<(Kind, u64)> {
    let (kind, size) = text.split_once_str(" ")?;
    Some((Kind::parse(kind)?, size.to_str().ok()?.parse().ok()?))
}

fn body(input: &mut impl Read, kind: Kind, size: u64) -> io::Result<Found> {
    let mut data = vec![0; size as usize];
    input.read_exact(&mut data).map(|()| Found::Object(Object { kind, data }))
}

/// A running `git cat-file --batch`.
struct Reader {
    child: Child,
    input: ChildStdin,
    output: BufReader<ChildStdout>,
}

impl Reader {
    fn start(git: &Git) -> Result<Self> {
        let mut command = git.command(["cat-file", "--batch"]);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut child = command.spawn().context(|| "cannot run git")?;
        let (input, output) = child.stdin.take().zip(child.stdout.take()).expect("both are piped");
        // A larger pipe lets git unpack further ahead. If this fails, reading is only slower.
        let _ = rustix::pipe::fcntl_setpipe_size(&output, 1 << 20);
        Ok(Self { child, input, output: BufReader::with_capacity(1 << 16, output) })
    }

    fn ask<'a>(&mut self, ids: impl IntoIterator<Item = &'a Id>) -> Result<()> {
        let lines: String = ids.into_iter().map(|id| format!("{id}\n")).collect();
        self.input.write_all(lines.as_bytes()).context(|| "git cat-file failed")
    }

    fn answer(&mut self) -> Result<Found> {
        let mut read = || {
            let mut line = Vec::new();
            self.output.read_until(b'\n', &mut line)?;
            let (_, answer) = line.trim_end().split_once_str(" ").ok_or(io::ErrorKind::UnexpectedEof)?;
            let Some((kind, size)) = kind_and_size(answer) else { return Ok(Found::Missing) };
            let mut skip = || io::copy(&mut self.output.by_ref().take(size), &mut io::sink()).map(|_| Found::TooLarge);
            let found = if size > MAX_OBJECT { skip()? } else { body(&mut self.output, kind, size)? };
            self.output.read_exact(&mut [0]).map(|()| found)
        };
        read().context(|| "git cat-file cannot read an object")
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
