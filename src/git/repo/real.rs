//! The real repository: finding it, reading its refs, config and index, and changing them.
//!
//! Every change is made by a plumbing command of git's, with hooks and filters switched off.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use bstr::ByteSlice;
use jiff::Timestamp;
use rustc_hash::FxHashSet;

use super::command::{self, Git, GitProgram, Talk};
use super::{Objects, Source, dir};
use crate::backing;
use crate::error::{Context, Error, Result};
use crate::git::format::{
    BRANCHES, Config, Edits, Format, HEAD, Id, Index, MAX_OBJECT, OPERATIONS, Pointer, Refs, Target, TreePath,
};
use crate::text::shown;

/// The message that the real reflog gets for each change.
const REASON: &str = "veilfs: from the view";

/// A ref update that holds the ref's lock and waits to be completed. If it is dropped, or if veilfs dies, git releases
/// the lock and the ref stays as it was.
pub struct Prepared {
    talk: Talk,
    since: Timestamp,
}

pub struct RealRepo {
    pub git: Git,
    /// Where the refs and objects are. It differs from the git directory in an added work tree.
    pub common: PathBuf,
    /// The project's path in the work tree. It is empty unless the project is a subdirectory.
    pub prefix: TreePath,
    pub format: Format,
    /// The real directory that the shadow's work tree shows: the project, or a nested repository's directory in it.
    pub project_root: PathBuf,
    /// The configuration as `read_config` last found it.
    pub config: Arc<Config>,
    pub objects: Objects,
    /// The refs as `read_refs` last found them, with the changes that landing has made since.
    pub refs: Refs,
}

impl RealRepo {
    /// Finds the repository that tracks the project at `root`.
    pub fn find(program: GitProgram, root: &Path) -> Result<Option<Self>> {
        // Git's own search is not used, because the agent could make the project look like a bare repository to it.
        let top = root.ancestors().find(|dir| dir.join(".git").symlink_metadata().is_ok());
        let Some(top) = top else { return Ok(None) };
        let mut ask = program.command();
        ask.current_dir(top).env("GIT_CEILING_DIRECTORIES", top.parent().unwrap_or(top));
        ask.args(["rev-parse", "--path-format=absolute", "--show-object-format"]);
        let answer = command::run(ask.args(["--git-dir", "--git-common-dir", "--show-toplevel"]), b"")?;
        let lines: Vec<&Path> = answer.lines().map(|line| Path::new(OsStr::from_bytes(line))).collect();
        let [format, git_dir, common, work_tree] = lines[..] else {
            return Err(Error::failure("git 2.31 or later is needed"));
        };
        if work_tree != top {
            return Err(Error::failure(format!("the repository's work tree is {}", shown(work_tree))));
        }
        let git = Git { program, git_dir: git_dir.into(), start_in: top.into() };
        let format = if format == Path::new("sha256") { Format::Sha256 } else { Format::Sha1 };
        let prefix = TreePath::new(root.strip_prefix(top).unwrap_or(root).as_os_str().as_bytes());
        let (objects, refs) = (Objects::new(Source::Real(git.clone().into()), format), Refs::new());
        let (common, project_root, config) = (common.into(), root.into(), Arc::default());
        let repository = Self { git, common, prefix, format, project_root, config, objects, refs };
        Ok((top == root || !repository.tracked("")?.is_empty()).then_some(repository))
    }

    /// Returns the project's files in the index that match `magic`, which is git's pathspec syntax.
    pub fn tracked(&self, magic: &str) -> Result<Vec<TreePath>> {
        let pathspec = [format!(":(top,literal{magic})").as_bytes(), self.prefix.bytes()].concat();
        let listing = self.git.run([OsStr::new("ls-files"), OsStr::new("-z"), OsStr::from_bytes(&pathspec)])?;
        let paths = listing.split_str("\0").filter(|path| !path.is_empty());
        Ok(paths.filter_map(|path| self.inside(&TreePath::new(path))).collect())
    }

    /// Turns a path in the real repository into one in the shadow, or returns `None` if it is outside the project.
    pub fn inside(&self, full: &TreePath) -> Option<TreePath> {
        self.prefix.below(full).map(TreePath::new)
    }

    /// Reads `HEAD`, the branches, the remote-tracking branches and the tags into `refs`.
    pub fn read_refs(&mut self) -> Result<()> {
        let format = "--format=%(refname) %(objectname) %(symref)";
        let listing = self.git.run(["for-each-ref", format, BRANCHES, "refs/remotes/", "refs/tags/"])?;
        let parse = |line: &[u8]| {
            let [name, id, symbolic] = line.to_str().ok()?.splitn(3, ' ').collect::<Vec<_>>()[..] else { return None };
            let target = if symbolic.is_empty() { Target::Id(Id::parse(id)?) } else { Target::Ref(symbolic.into()) };
            Some((name.to_owned(), target))
        };
        let mut refs: Refs = listing.lines().filter_map(parse).collect();
        // In a reftable repository the `HEAD` file holds an invalid name, so git has to be asked.
        let head = match fs::read(self.git.git_dir.join(HEAD)).ok().and_then(|text| Target::parse(&text)) {
            Some(head) => Some(head),
            None => match self.git.ask(["symbolic-ref", "-q", HEAD])? {
                Some(name) => name.trim_end().to_str().ok().map(|name| Target::Ref(name.into())),
                None => Id::parse(self.git.run(["rev-parse", "--verify", HEAD])?.trim_end()).map(Target::Id),
            },
        };
        refs.insert(HEAD.into(), head.ok_or_else(|| Error::failure("the current branch's name is not UTF-8"))?);
        self.refs = refs;
        Ok(())
    }

    /// Whether `name` is `HEAD` or the branch that the user is on.
    pub fn is_current(&self, name: &str) -> bool {
        name == HEAD || matches!(self.refs.get(HEAD), Some(Target::Ref(branch)) if branch == name)
    }

    /// Returns the tree of `commit`, or the empty tree if there is no commit.
    pub fn tree_of(&mut self, commit: Option<Id>) -> Result<Id> {
        commit.map_or(Ok(self.objects.empty_tree), |commit| Ok(self.objects.commit(commit)?.tree))
    }

    /// Returns the part of a commit's tree `top` that is the project.
    pub fn project_tree(&mut self, top: Id) -> Result<Id> {
        let node = self.objects.lookup(top, &self.prefix)?;
        Ok(node.filter(|node| node.is_tree()).map_or(self.objects.empty_tree, |node| node.id))
    }

    /// Reads the real content of a regular file in the project.
    pub fn work_file(&self, path: &TreePath) -> Result<Option<Vec<u8>>> {
        let project = backing::Tree::at(&self.project_root).context(|| "cannot open the project")?;
        dir::locate(&project, path.as_path())?.map(|found| dir::content(&found, path.as_path())).transpose()
    }

    /// Returns the commits that `tip` reaches and none of `others` does.
    pub fn only_in(&self, tip: Id, others: impl IntoIterator<Item = Id>) -> Result<Vec<Id>> {
        let others: String = others.into_iter().map(|id| format!("^{id}\n")).collect();
        let input = format!("{tip}\n{others}");
        let listing = command::run(&mut self.git.command(["rev-list", "--stdin"]), input.as_bytes())?;
        Ok(listing.lines().filter_map(Id::parse).collect())
    }

    /// Returns the commit that `git reset --hard` or `git stash` put `name` back on, if the reflog shows that one of
    /// them did so right after the ref had moved to `tip`.
    pub fn reset_from(&self, name: &str, tip: Id) -> Option<Id> {
        let format = "--format=%H %gs";
        let reflog = self.git.run(["log", "-g", "-20", "--no-show-signature", format, name, "--"]).ok()?;
        let entries: Vec<_> = reflog.lines().filter_map(|line| line.split_once_str(" ")).collect();
        let after = entries.windows(2).find(|pair| Id::parse(pair[1].0) == Some(tip) && pair[0].0 != pair[1].0)?[0];
        Id::parse(after.0).filter(|_| after.1 == b"reset: moving to HEAD")
    }

    /// Returns where the histories of two commits part. Commits that are not in the repository yet are read from the
    /// object directory `more`.
    pub fn merge_base(&self, a: Id, b: Id, more: &Path) -> Result<Option<Id>> {
        let mut command = self.git.command(["merge-base", &a.to_string(), &b.to_string()]);
        let base = command::ask(command.env("GIT_ALTERNATE_OBJECT_DIRECTORIES", command::quoted(more)))?;
        Ok(base.and_then(|base| Id::parse(base.trim_end())))
    }

    /// Returns the trees and blobs that a partial clone lacks. `flags` and `revisions` choose the commits to look at.
    pub fn missing(&self, flags: &[&str], revisions: impl Iterator<Item = String>) -> Result<FxHashSet<Id>> {
        let input: String = revisions.map(|revision| revision + "\n").collect();
        let mut list = self.git.command(["rev-list", "--objects", "--no-object-names", "--missing=print"]);
        let listing = command::run(list.args(flags).arg("--stdin"), input.as_bytes())?;
        Ok(listing.lines().filter_map(|line| Id::parse(line.strip_prefix(b"?")?)).collect())
    }

    /// Returns the file in which LFS keeps the content that `pointer` names.
    pub fn large_file(&self, pointer: Pointer) -> PathBuf {
        let file = pointer.file();
        self.common
            .join(self.config.get("lfs.storage").unwrap_or("lfs"))
            .join(file.strip_prefix("lfs").unwrap_or(&file))
    }

    /// Reads the content that `pointer` names, if the repository has it.
    pub fn large_content(&self, pointer: Pointer) -> Option<Vec<u8>> {
        let content = backing::read_following_links(&self.large_file(pointer), MAX_OBJECT).ok();
        content.filter(|content| Pointer::to(content) == pointer)
    }

    /// Writes a file in the git directory whole or not at all.
    pub fn write_file(&self, file: &Path, content: &[u8]) -> Result<()> {
        let (since, failed) = (Timestamp::now(), || format!("cannot write {}", shown(file)));
        fs::create_dir_all(file.parent().unwrap_or(file)).context(failed)?;
        backing::replace(file, content, 0o644).context(failed)?;
        self.give_to_owner(since)
    }

    fn operation(&self) -> Option<&str> {
        OPERATIONS.iter().find(|(file, _)| self.git.git_dir.join(file).exists()).map(|(_, name)| *name)
    }

    /// If the user is in a rebase, a merge or the like, returns how long it has made no progress.
    pub fn paused_for(&self) -> Option<Duration> {
        self.operation().and_then(|_| self.git.git_dir.metadata().ok()?.modified().ok()?.elapsed().ok())
    }

    /// Refuses to move `name`, a branch or `HEAD`, while the user's git relies on it.
    pub fn check_free(&self, name: &str) -> Result<()> {
        if let Some(operation) = self.operation().filter(|_| self.is_current(name)) {
            return Err(Error::failure(format!("a {operation} is under way in the project")));
        }
        let added = fs::read_dir(self.common.join("worktrees")).into_iter().flatten().flatten().map(|it| it.path());
        for dir in added.chain([self.common.clone()]) {
            let names = |file: &str| fs::read(dir.join(file)).is_ok_and(|text| text.trim_end() == name.as_bytes());
            if names("rebase-merge/head-name") || names("rebase-apply/head-name") {
                return Err(Error::failure("a rebase is under way in the project"));
            }
        }
        if !self.is_current(name) && self.common.join("worktrees").exists() {
            let listing = self.git.run(["for-each-ref", "--format=%(refname) %(worktreepath)", name])?;
            let mut places = listing.lines().filter_map(|line| line.strip_prefix(format!("{name} ").as_bytes()));
            if places.any(|place| !place.is_empty()) {
                return Err(Error::failure("the branch is checked out in another work tree"));
            }
        }
        Ok(())
    }

    /// Adds the objects of `pack` to the repository, if they pass git's strictest checks.
    pub fn unpack(&self, pack: &[u8]) -> Result<()> {
        // `--strict` also wants every object that a tree names to be present, which a partial clone cannot promise.
        let args = match self.config.is_partial() {
            true => ["index-pack", "--stdin", "--fsck-objects"],
            false => ["unpack-objects", "-q", "--strict"],
        };
        self.write(&mut self.git.command(args), pack).map(drop)
    }

    /// Runs a command that changes the repository.
    pub fn write(&self, command: &mut Command, input: &[u8]) -> Result<Vec<u8>> {
        let (since, output) = (Timestamp::now(), command::run(command, input));
        self.give_to_owner(since).and(output)
    }

    fn give_to_owner(&self, since: Timestamp) -> Result<()> {
        // File times come from a coarser clock, so the search starts a second earlier.
        self.git.program.owner.map_or(Ok(()), |owner| owner.give(&self.common, since.as_second() - 1))
    }

    /// Sets or deletes one of veilfs's own refs, whatever its old value is.
    pub fn set_ref(&self, name: &str, id: Option<Id>) -> Result<()> {
        let line = id.map_or(format!("delete {name}\n"), |id| format!("update {name} {id}\n"));
        self.write(&mut self.git.command(["update-ref", "--no-deref", "--stdin"]), line.as_bytes()).map(drop)
    }

    /// Moves `name` from `old` to `new` in one step, or not at all.
    pub fn swap(&self, name: &str, old: Option<Id>, new: Option<Id>) -> Result<()> {
        self.complete(self.prepare(name, old, new)?)
    }

    /// Does the first half of `swap`: it locks the ref and checks that it points at `old`.
    pub fn prepare(&self, name: &str, old: Option<Id>, new: Option<Id>) -> Result<Prepared> {
        let [old, new] = [old, new].map(|id| id.unwrap_or(self.format.null()));
        let since = Timestamp::now();
        let mut talk = Talk::start(self.git.command(["update-ref", "-m", REASON, "--no-deref", "-z", "--stdin"]))?;
        talk.say(&format!("start\0update {name}\0{new}\0{old}\0prepare\0"), "prepare: ok")?;
        Ok(Prepared { talk, since })
    }

    pub fn complete(&self, Prepared { mut talk, since }: Prepared) -> Result<()> {
        let done = talk.say("commit\0", "commit: ok");
        self.give_to_owner(since).and(done)
    }

    /// Refuses while a git command of the user's is writing the index, and may be about to move `HEAD`.
    pub fn check_index_free(&self) -> Result<()> {
        let lock = self.index_file().with_extension("lock");
        let locked = || Error::failure(format!("the project's index is locked by {}", shown(&lock)));
        if lock.exists() { Err(locked()) } else { Ok(()) }
    }

    pub fn switch_to(&self, branch: &str) -> Result<()> {
        self.write(&mut self.git.command(["symbolic-ref", "-m", REASON, HEAD, branch]), b"").map(drop)
    }

    pub fn index_file(&self) -> PathBuf {
        self.git.git_dir.join("index")
    }

    pub fn read_index(&self) -> Result<Index> {
        super::index::read(&self.git, &self.index_file())
    }

    /// Changes entries of the index. Those at the paths `skipped` are marked as having no file in the work tree.
    pub fn update_index(&mut self, edits: &Edits, skipped: &[&TreePath], empty_dir: &Path) -> Result<()> {
        let mut input = Vec::new();
        for (path, node) in edits {
            let (mode, id) = node.map_or((0, self.format.null()), |node| (node.mode, node.id));
            input.extend([format!("{mode:o} {id}\t").as_bytes(), path.bytes(), b"\0"].concat());
        }
        // When git writes an index, it reads recently changed files through the filters that the agent's attributes
        // choose. So every filter is switched off. If the agent could add one at any moment, git is shown no files.
        self.read_config()?;
        let off = |name: &str| ["clean", "process", "required"].map(|key| (format!("filter.{name}.{key}"), ""));
        let settings: Vec<_> = self.config.filters().into_iter().flat_map(off).collect();
        let is_exposed = self.config.has_includes() && self.check_config_files().is_err();
        let update = |args: &[&str], input: &[u8]| {
            let mut update = self.git.command(["update-index", "-z"]);
            command::configure(update.args(args), &settings);
            self.write(update.envs(is_exposed.then_some(("GIT_WORK_TREE", empty_dir))), input).map(drop)
        };
        update(&["--index-info"], &input)?;
        let names = bstr::concat(skipped.iter().flat_map(|path| [path.bytes(), b"\0"]));
        if names.is_empty() { Ok(()) } else { update(&["--skip-worktree", "--stdin"], &names) }
    }
}
