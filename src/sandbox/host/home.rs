//! Sets up the user's identity inside a sandbox: the account files in /etc, the private home, and git's settings.
//!
//! The *private home* is a directory in the project's state that is mounted in place of the user's home. Each agent
//! profile and each task has its own, and it lasts from one run to the next.

use std::collections::BTreeMap;
use std::fmt::Write as _;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use bstr::ByteSlice;
use nix::unistd::{User, getgid, getuid};

use super::Places;
use crate::backing::{Io, Tree};
use crate::error::{Context, Result};
use crate::policy::sandbox::Place;
use crate::programs::TrustedPath;
use crate::project::Project;
use crate::sandbox::entries;
use crate::text::shown;

/// The git settings that are copied into the private home. None of them holds a credential or runs a program.
const GIT_KEYS: &str = r"^(user\.(name|email)|init\.defaultbranch|core\.(autocrlf|excludesfile)|pull\.rebase)$";

const GIT_DIVIDER: &str = "# veilfs writes the part above this line anew at each start.\n";

pub(super) fn user_name() -> String {
    User::from_uid(getuid()).ok().flatten().map_or_else(|| "user".into(), |user| user.name)
}

/// Returns the paths and contents of the sandbox's account files. The host's own are not shared, because they list
/// other people and leave out a user who comes from a directory service.
pub(super) fn account_files(user: &str, home: &Path) -> Vec<(&'static str, String)> {
    let (uid, gid) = (getuid(), getgid());
    let home = shown(home).replace(':', "_");
    let shell = std::env::var_os("SHELL").map_or_else(|| "/bin/sh".into(), shown);
    vec![
        ("/etc/passwd", format!("{user}:x:{uid}:{gid}::{home}:{shell}\nnobody:x:65534:65534::/:/bin/false\n")),
        ("/etc/group", format!("{user}:x:{gid}:\nnogroup:x:65534:\n")),
        ("/etc/nsswitch.conf", "passwd: files\ngroup: files\nhosts: files dns\n".into()),
    ]
}

/// Creates the private home called `name` if it is missing, and writes the user's current git settings into it.
pub(super) fn prepare(project: &Project, name: &str, places: &Places, user: &str) -> Result<PathBuf> {
    let home = project.state.subdir(&format!("homes/{name}"))?;
    let (config, ignore) = git_settings(&TrustedPath::of(project), places, user);
    let write = || -> Io<()> {
        let (dir, name) = (open_below(&home, Path::new(""))?, Path::new(".gitconfig"));
        let old = dir.read(name, 1 << 20).unwrap_or_default();
        let kept = old.split_once_str(GIT_DIVIDER).map_or(&*old, |(_, kept)| kept);
        update(&dir, name, &[config.as_bytes(), GIT_DIVIDER.as_bytes(), kept].concat())?;
        update(&open_below(&home, Path::new(".config/git"))?, "ignore".as_ref(), &ignore)
    };
    write().context(|| format!("cannot write the git identity in the private home {}", shown(&home)))?;
    Ok(home)
}

/// Returns the text of the git configuration and of the user's global ignore file. Without the ignore file, `git
/// status` would show other files inside the sandbox than outside.
fn git_settings(path: &TrustedPath, places: &Places, user: &str) -> (String, Vec<u8>) {
    let output = (path.command("git"))
        .args(["config", "--global", "--includes", "--null", "--get-regexp", GIT_KEYS])
        .current_dir(&places.project)
        .stdin(Stdio::null())
        .output();
    let listed = output.map(|output| String::from_utf8_lossy(&output.stdout).into_owned()).unwrap_or_default();
    let fallback = format!("user.name\n{user}\0user.email\n{user}@localhost\0");
    let mut config = String::new();
    let mut ignore = Place("${XDG_CONFIG_HOME:-~/.config}/git/ignore".into());
    let entries = fallback.split('\0').chain(listed.split('\0')).filter_map(|entry| entry.split_once('\n'));
    for (key, value) in entries.collect::<BTreeMap<_, _>>() {
        match key.split_once('.') {
            Some(("core", "excludesfile")) => ignore = Place(value.into()),
            Some((section, name)) => {
                let value = value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
                let _ = writeln!(config, "[{section}]\n\t{name} = \"{value}\"");
            }
            None => {}
        }
    }
    // An ignore file that the agent can write is skipped, since it could have made it a link to a secret.
    let file = places.expand(&ignore).into_iter().find(|file| !path.is_exposed(file));
    (config, file.and_then(|file| std::fs::read(file).ok()).unwrap_or_default())
}

/// Opens a directory of a private home, and creates it if it is missing or if the agent has put something else there.
pub(super) fn open_below(home: &Path, relative: &Path) -> Io<Tree> {
    entries::make_dirs(&Tree::at(home)?, relative, 0o700)
}

/// Replaces the file `name` in one step. If it has this content already, it is left alone, which saves a flush to disk.
pub(super) fn update(dir: &Tree, name: &Path, content: &[u8]) -> Io<()> {
    let same = dir.read(name, content.len() as u64).is_ok_and(|old| old == content);
    if same { Ok(()) } else { dir.replace(name, content, 0o600) }
}
