//! Makes the user's hooks run on the agent's commits. The agent's git runs them, so they run wherever the agent does.
//!
//! The shadow's `hooks` directory holds one small script under several names. It runs the user's hook of that name,
//! either from the project, as with husky, or from a masked copy in `user-hooks`.

use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use bstr::ByteSlice;

use super::Exporter;
use crate::error::{Context, Result};
use crate::git::repo::command::without_dots;
use crate::mask::is_git_path;

const SCRIPT: &str = include_str!("template/hook.sh");
const SCRIPT_MARK: &str = "# veilfs wrote this hook.";
/// The copies are as deep in `.git` as hooks usually are, so that a path relative to a hook leads to the same file.
const COPIES: &str = "user-hooks";
/// The hooks that check or follow what someone does in a work tree. The first four are needed by veilfs itself.
const NAMES: [&str; 13] = [
    "pre-push",
    "post-commit",
    "post-merge",
    "post-rewrite",
    "pre-commit",
    "prepare-commit-msg",
    "commit-msg",
    "pre-merge-commit",
    "pre-rebase",
    "post-checkout",
    "applypatch-msg",
    "pre-applypatch",
    "post-applypatch",
];
const MAX_FILES: usize = 200;
const MAX_SIZE: u64 = 1 << 20;

#[derive(Debug, Default)]
pub(super) struct Hooks {
    /// The hooks that the user has, or may have if their directory is in the project.
    pub names: Vec<&'static str>,
    /// The hooks' directory relative to the top of the work tree, if the agent can see it there.
    pub in_project: Option<PathBuf>,
    copies: Vec<(PathBuf, Copy)>,
}

#[derive(Debug)]
enum Copy {
    File {
        content: Vec<u8>,
        is_program: bool,
    },
    /// A link to this file of the work tree, which is never followed outside the view.
    Link(PathBuf),
}

impl Exporter<'_> {
    /// Returns where a path leads in the work tree, after at most one link, unless it leads into a `.git` or elsewhere.
    fn in_work_tree(&self, path: &Path) -> Option<PathBuf> {
        let inside = |path: &Path| {
            path.strip_prefix(&self.real.git.start_in).ok().filter(|inside| !is_git_path(inside)).map(Path::to_owned)
        };
        inside(path).or_else(|| inside(&without_dots(&path.parent()?.join(path.read_link().ok()?))))
    }

    fn hooks_dir(&self) -> PathBuf {
        self.real.config_path("core.hookspath").unwrap_or_else(|| self.real.common.join("hooks"))
    }

    /// Gives the shadow its work tree, and its own hooks if a tool in the view has set the user's directory again.
    pub fn open_for_work(&self) -> Result<()> {
        self.shadow.dir.open_for_work(self.in_work_tree(&self.hooks_dir()).as_deref())
    }

    pub(super) fn users_hooks(&self) -> Hooks {
        let dir = self.hooks_dir();
        if let Some(inside) = self.in_work_tree(&dir) {
            return Hooks { names: NAMES.into(), in_project: Some(inside), copies: Vec::new() };
        }
        let walk = ignore::WalkBuilder::new(&dir).standard_filters(false).sort_by_file_name(Ord::cmp).build().flatten();
        let files = walk.map(|entry| entry.into_path()).filter(|file| file.extension().is_none_or(|it| it != "sample"));
        let copy = |file: PathBuf| {
            let name = file.strip_prefix(&dir).ok().filter(|name| !name.as_os_str().is_empty())?.to_owned();
            if let Some(target) = self.in_work_tree(&file) {
                return Some((name, Copy::Link(target)));
            }
            // The agent could make such a file a link to any other, and would be given a copy of that.
            let target = file.read_link().map_or(file.clone(), |target| file.with_file_name("").join(target));
            if self.real.git.program.is_exposed(&target) {
                return None;
            }
            let content = crate::backing::read_following_links(&file, MAX_SIZE).ok()?;
            Some((name, Copy::File { content, is_program: file.metadata().ok()?.permissions().mode() & 0o100 != 0 }))
        };
        let copies: Vec<_> = files.take(MAX_FILES).filter_map(copy).collect();
        let names = NAMES.into_iter().filter(|name| copies.iter().any(|(file, _)| file == Path::new(name))).collect();
        Hooks { names, in_project: None, copies }
    }

    pub(super) fn export_hooks(&self, hooks: &Hooks) -> Result<()> {
        let (dir, none) = (&self.shadow.dir, Hooks::default());
        // A hook expects to start at the top of the real repository.
        let hooks = if self.real.prefix.is_top() { hooks } else { &none };
        for file in dir.walk(COPIES).unwrap_or_default() {
            if !hooks.copies.iter().any(|(name, _)| Path::new(COPIES).join(name) == file) {
                dir.remove(file)?;
            }
        }
        for (name, copy) in &hooks.copies {
            let path = Path::new(COPIES).join(name);
            match copy {
                Copy::File { content, is_program } => {
                    let masked = self.masking.mask(&path.with_extension("sh"), content.clone());
                    if *is_program { dir.ensure_program(&path, &masked)? } else { dir.put(&path, &masked)? }
                }
                Copy::Link(target) => {
                    let (link, up) = (dir.scratch_path()?, "../".repeat(path.iter().count()));
                    std::os::unix::fs::symlink(Path::new(&up).join(target), &link).context(|| "cannot link a hook")?;
                    dir.place(&link, &path)?;
                }
            }
        }

        let script = hooks.in_project.as_ref().map_or(SCRIPT.into(), |inside| {
            let quoted = [b"'./", &inside.as_os_str().as_bytes().replace("'", r"'\''")[..], b"'"].concat();
            SCRIPT.as_bytes().replace(format!("$git_dir/{COPIES}"), quoted)
        });
        // A list of allowed commands would refuse the script, and log that at every commit.
        let own = &NAMES[..if self.masking.masker.policy().commands.is_set() { 1 } else { 4 }];
        for name in NAMES {
            let path = Path::new("hooks").join(name);
            // A hook that the agent has installed stays, unless the user has one of that name. Earlier releases wrote a
            // `pre-push` without the mark.
            let old = dir.read(&path).ok().flatten();
            let is_ours =
                old.as_ref().is_some_and(|old| old.contains_str(SCRIPT_MARK) || old.contains_str("'veilfs: "));
            if hooks.names.contains(&name) || own.contains(&name) && (is_ours || old.is_none()) {
                dir.ensure_program(path, &script)?;
            } else if is_ours {
                dir.remove(path)?;
            }
        }
        Ok(())
    }
}
