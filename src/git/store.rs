//! Reading the objects of either repository, and holding new ones until they are written.

use std::fs;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::Path;
use std::process::{Child, ChildStdin, ChildStdout, Stdio};
use std::sync::Arc;

use bstr::ByteSlice;
use flate2::read::ZlibDecoder;
use rustc_hash::FxHashMap;
use rustix::process::{Pid, Resource, Rlimit};

use super::command::Git;
use super::dir::{self, Dir};
use super::object::{self, Commit, Format, Id, Kind, MAX_OBJECT, Object, Tree};
use crate::error::{Context, Error, Result};
use crate::state::create_private;

/// Few enough ids to fit in the smallest pipe, so that asking never blocks.
const READ_AHEAD: usize = 60;
/// What git may spend on the agent's packs, whose deltas can form a loop.
const HOSTILE_LIMITS: [(Resource, u64); 2] = [(Resource::Cpu, 60), (Resource::Data, 2 << 30)];

pub(super) enum Found {
    Missing,
    TooLarge,
    Object(Object),
}

enum Source {
    Real(Git),
    /// Only its loose objects and packs are read: never its config or alternates.
    Shadow(Arc<Dir>),
}

pub(super) struct Store {
    pub format: Format,
    pub empty_tree: Id,
    /// Objects that are not written yet.
    pub fresh: FxHashMap<Id, Object>,
    source: Source,
    reader: Option<Reader>,
    trees: FxHashMap<Id, Arc<Tree>>,
}

impl Store {
    pub fn real(git: Git, format: Format) -> Self {
        Self::new(Source::Real(git), format)
    }

    pub fn shadow(dir: Arc<Dir>, format: Format) -> Self {
        Self::new(Source::Shadow(dir), format)
    }

    fn new(source: Source, format: Format) -> Self {
        let empty_tree = format.id_of(Kind::Tree, b"");
        Self { format, empty_tree, fresh: FxHashMap::default(), source, reader: None, trees: FxHashMap::default() }
    }

    /// Ends the reading process and frees all memory, unwritten objects included.
    pub fn rest(&mut self) {
        (self.reader, self.fresh, self.trees) = Default::default();
    }

    pub fn put(&mut self, kind: Kind, data: Vec<u8>) -> Id {
        let id = self.format.id_of(kind, &data);
        self.fresh.insert(id, Object { kind, data });
        id
    }

    pub fn find(&mut self, id: Id) -> Result<Found> {
        match self.fresh.get(&id) {
            Some(object) => Ok(Found::Object(object.clone())),
            None => self.find_written(id),
        }
    }

    /// Whether the repository itself has the object.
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
        let tree = object::parse_tree(&data, self.format);
        let tree = Arc::new(tree.ok_or_else(|| Error::failure(format!("tree {} is malformed", id.short())))?);
        self.trees.insert(id, tree.clone());
        Ok(tree)
    }

    /// Reads many objects of the real repository, which unpacks the next while `each` works on one.
    pub fn stream(&mut self, ids: &[Id], mut each: impl FnMut(usize, Found) -> Result<()>) -> Result<()> {
        let mut reader = self.reader()?;
        let mut asked = 0;
        for index in 0..ids.len() {
            if asked - index <= READ_AHEAD / 2 {
                let next = &ids[asked..ids.len().min(index + READ_AHEAD)];
                reader.ask(next)?;
                asked += next.len();
            }
            each(index, reader.answer()?)?;
        }
        self.reader = Some(reader);
        Ok(())
    }

    fn find_written(&mut self, id: Id) -> Result<Found> {
        let Source::Shadow(dir) = &self.source else { return self.ask(id) };
        let found = match dir.file(loose_path(id))?.and_then(|file| dir::reopened(&file).ok()) {
            Some(file) => inflate(file).ok_or_else(|| Error::failure(format!("object {} is corrupt", id.short())))?,
            None => self.ask(id)?,
        };
        match &found {
            Found::Object(object) if self.format.id_of(object.kind, &object.data) != id => {
                Err(Error::failure(format!("object {} does not match its id", id.short())))
            }
            _ => Ok(found),
        }
    }

    fn ask(&mut self, id: Id) -> Result<Found> {
        let mut reader = self.reader()?;
        reader.ask(&[id])?;
        let found = reader.answer()?;
        self.reader = Some(reader);
        Ok(found)
    }

    /// The caller puts it back, unless an error has left it out of step.
    fn reader(&mut self) -> Result<Reader> {
        match (self.reader.take(), &self.source) {
            (Some(reader), _) => Ok(reader),
            (None, Source::Real(git)) => Reader::start(git),
            (None, Source::Shadow(dir)) => {
                let git = private_repository(dir, self.format)?;
                for (name, _) in dir.list("objects/pack")? {
                    let path = Path::new("objects/pack").join(name);
                    if path.extension().is_some_and(|it| it == "pack" || it == "idx") {
                        // What cannot be linked is no pack, and its objects count as missing.
                        let _ = dir.link_out(&path, &git.git_dir.join(&path));
                    }
                }
                let reader = Reader::start(&git)?;
                for (resource, limit) in HOSTILE_LIMITS {
                    let limit = Rlimit { current: Some(limit), maximum: Some(limit) };
                    // It fails only where the limit is lower already.
                    let _ = rustix::process::prlimit(Some(Pid::from_child(&reader.child)), resource, limit);
                }
                Ok(reader)
            }
        }
    }
}

pub(super) fn loose_path(id: Id) -> String {
    let hex = id.to_string();
    format!("objects/{}/{}", &hex[..2], &hex[2..])
}

/// An empty repository in the stage, in which git can read a file of the agent's and find nothing else.
pub(super) fn private_repository(dir: &Dir, format: Format) -> Result<Git> {
    let git_dir = dir.scratch()?;
    ["objects/pack", "refs"].iter().try_for_each(|sub| create_private(&git_dir.join(sub)))?;
    fs::write(git_dir.join("HEAD"), "ref: refs/heads/main\n")
        .and_then(|()| fs::write(git_dir.join("config"), format.config() + "[core]\nbare\nsplitIndex = false\n"))
        .context(|| "cannot make a scratch repository")?;
    Ok(Git { programs: dir.programs.clone(), start_in: git_dir.clone(), git_dir })
}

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
    input.read_exact(&mut data)?;
    Ok(Found::Object(Object { kind, data }))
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
        let spawned = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn();
        let mut child = spawned.context(|| "cannot run git")?;
        let (input, output) = child.stdin.take().zip(child.stdout.take()).expect("both are piped");
        // Only a matter of speed: git can then unpack further ahead.
        let _ = rustix::pipe::fcntl_setpipe_size(&output, 1 << 20);
        Ok(Self { child, input, output: BufReader::with_capacity(1 << 16, output) })
    }

    fn ask(&mut self, ids: &[Id]) -> Result<()> {
        let lines: String = ids.iter().map(|id| format!("{id}\n")).collect();
        self.input.write_all(lines.as_bytes()).context(|| "git cat-file failed")
    }

    fn answer(&mut self) -> Result<Found> {
        let mut read = || {
            let mut line = Vec::new();
            self.output.read_until(b'\n', &mut line)?;
            let (_, answer) = line.trim_end().split_once_str(" ").ok_or(io::ErrorKind::UnexpectedEof)?;
            let Some((kind, size)) = kind_and_size(answer) else { return Ok(Found::Missing) };
            let found = if size > MAX_OBJECT {
                io::copy(&mut self.output.by_ref().take(size), &mut io::sink()).map(|_| Found::TooLarge)
            } else {
                body(&mut self.output, kind, size)
            }?;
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
