//! The real repository: finding it, reading its refs, config and index, and changing them.
//!
//! Every change is made by a plumbing command of git's, with hooks and filters switched off.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use bstr::ByteSlice;
use jiff::Timestamp;

use super::command::{self, Git, GitProgram, Talk};
use super::{Objects, Source, dir};
use crate::backing;
use crate::error::{Context, Error, Result};
use crate::git::format::{BRANCHES, Edits, Format, HEAD, Id, Index, OPERATIONS, Refs, Target, TreePath};
use crate::text::shown;

/// The message that the real reflog gets for each change.
const REASON: &str = "veilfs: from the view";

/// The effective configuration, as keys with their values. A later value of a key overrides an earlier one.
pub struct Config(pub Vec<(String, String)>);

impl Config {
    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.iter().rev().find(|(name, _)| name == key).map(|(_, value)| value.as_str())
    }

    fn is_on(&self, key: &str) -> bool {
        self.get(key).is_some_and(|value| ["true", "yes", "on", "1"].contains(&value.to_lowercase().as_str()))
    }

    /// Returns the names of the filter drivers, which are commands that git runs on the work tree's files.
    fn filters(&self) -> BTreeSet<&str> {
        self.0.iter().filter_map(|(key, _)| Some(key.strip_prefix("filter.")?.rsplit_once('.')?.0)).collect()
    }
}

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
    pub project_root: PathBuf,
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
        let (objects, refs) = (Objects::new(Source::Real(git.clone()), format), Refs::new());
        let repository = Self { git, common: common.into(), prefix, format, project_root: root.into(), objects, refs };
        Ok((top == root || repository.tracks("")?).then_some(repository))
    }

    /// Whether the index has a file in the project that matches `magic`, which is git's pathspec syntax.
    fn tracks(&self, magic: &str) -> Result<bool> {
        let pathspec = [format!(":(top,literal{magic})").as_bytes(), self.prefix.bytes()].concat();
        Ok(!self.git.run([OsStr::new("ls-files"), OsStr::from_bytes(&pathspec)])?.is_empty())
    }

    pub fn config(&self) -> Result<Config> {
        let listing = self.git.run(["config", "-z", "--list"])?;
        let items = listing.split_str("\0").filter_map(|item| item.to_str().ok()).filter(|item| !item.is_empty());
        let pairs = items.map(|item| item.split_once('\n').unwrap_or((item, "true")));
        Ok(Config(pairs.map(|(key, value)| (key.into(), value.into())).collect()))
    }

    /// Refuses a repository in which the agent's git would write false files or false commits.
    pub fn check_supported(&self, config: &Config) -> Result<()> {
        let promisor = |key: &str| key.starts_with("remote.") && key.ends_with(".promisor") && config.is_on(key);
        if config.get("extensions.partialclone").is_some() || config.0.iter().any(|(key, _)| promisor(key)) {
            return Err(Error::failure("it is a partial clone, which lacks the content of its history"));
        }
        if config.is_on("core.sparsecheckout") {
            return Err(Error::failure("it is a sparse checkout; `git sparse-checkout disable` ends that"));
        }
        for name in config.filters() {
            if self.tracks(&format!(",attr:filter={name}"))? {
                let name = if name == "lfs" { "Git LFS".into() } else { format!("the {} filter", shown(name)) };
                return Err(Error::failure(format!("it stores files through {name}, which cannot run in the view")));
            }
        }
        Ok(())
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

    pub fn merge_base(&self, a: Id, b: Id) -> Result<Option<Id>> {
        let base = self.git.ask(["merge-base", &a.to_string(), &b.to_string()])?;
        Ok(base.and_then(|base| Id::parse(base.trim_end())))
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
        self.write(&mut self.git.command(["unpack-objects", "-q", "--strict"]), pack).map(drop)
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

    pub fn update_index(&self, edits: &Edits) -> Result<()> {
        let mut input = Vec::new();
        for (path, node) in edits {
            let (mode, id) = node.map_or((0, self.format.null()), |node| (node.mode, node.id));
            input.extend([format!("{mode:o} {id}\t").as_bytes(), path.bytes(), b"\0"].concat());
        }
        let mut update = self.git.command(["update-index", "-z", "--index-info"]);
        // When git writes an index, it reads recently changed files through the filters that the agent's attributes
        // choose. So every filter is switched off.
        let off = |name: &str| ["clean", "process", "required"].map(|key| format!("filter.{name}.{key}"));
        let keys: Vec<String> = self.config()?.filters().into_iter().flat_map(off).collect();
        for (n, key) in keys.iter().enumerate() {
            update.env(format!("GIT_CONFIG_KEY_{n}"), key).env(format!("GIT_CONFIG_VALUE_{n}"), "");
        }
        self.write(update.env("GIT_CONFIG_COUNT", keys.len().to_string()), &input).map(drop)
    }
}
