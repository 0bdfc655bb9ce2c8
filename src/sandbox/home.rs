//! Who the user is inside: the account files, the private home and its git identity.

use std::collections::BTreeMap;
use std::fmt::Write as _;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use bstr::ByteSlice;
use nix::unistd::{User, getgid, getuid};
use rustix::fs::{AtFlags, Mode, OFlags};

use super::places::Places;
use crate::error::{Context, Result};
use crate::policy::sandbox::Place;
use crate::programs::TrustedPath;
use crate::state::State;
use crate::text::shown;

/// The git settings that hold no credential and run nothing.
const GIT_KEYS: &str = r"^(user\.(name|email)|init\.defaultbranch|core\.(autocrlf|excludesfile)|pull\.rebase)$";

const GIT_MARK: &str = "# veilfs writes the part above this line anew at each start.\n";

pub(super) fn user_name() -> String {
    User::from_uid(getuid()).ok().flatten().map_or_else(|| "user".into(), |user| user.name)
}

/// The host's own files list other people, and leave out a user who comes from a directory service.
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

/// Creates the home called `name`, and writes today's git identity into it.
pub(super) fn prepare(state: &State, name: &str, places: &Places, user: &str) -> Result<PathBuf> {
    let home = state.subdir(&format!("homes/{name}"))?;
    let (config, ignore) = git_settings(places, user);
    let write = || -> io::Result<()> {
        let (dir, name) = (open_below(&home, Path::new(""))?, Path::new(".gitconfig"));
        let old = read(&dir, name, 1 << 20).ok().flatten().unwrap_or_default();
        let kept = old.split_once_str(GIT_MARK).map_or(&*old, |(_, kept)| kept);
        replace(&dir, name, &[config.as_bytes(), GIT_MARK.as_bytes(), kept].concat())?;
        replace(&open_below(&home, Path::new(".config/git"))?, "ignore".as_ref(), &ignore)
    };
    write().context(|| format!("cannot write the git identity in the private home {}", shown(&home)))?;
    Ok(home)
}

/// The text of the git configuration and of the global ignore file, without which `git status` would differ inside.
fn git_settings(places: &Places, user: &str) -> (String, Vec<u8>) {
    let output = Command::new("git")
        .args(["config", "--global", "--includes", "--null", "--get-regexp", GIT_KEYS])
        .env("PATH", TrustedPath::outside(&places.project).variable())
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
    // One in the project could be a link that the agent made.
    let file = places.expand(&ignore).into_iter().find(|file| !file.starts_with(&places.project));
    (config, file.and_then(|file| std::fs::read(file).ok()).unwrap_or_default())
}

/// A directory of a private home, made if it is missing. The agent owns the home, so no symlink is followed.
pub(super) fn open_below(home: &Path, relative: &Path) -> io::Result<OwnedFd> {
    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    relative.iter().try_fold(File::open(home)?.into(), |dir: OwnedFd, name| {
        rustix::fs::openat(&dir, name, flags, Mode::empty()).or_else(|_| {
            let _ = rustix::fs::unlinkat(&dir, name, AtFlags::empty());
            let _ = rustix::fs::mkdirat(&dir, name, Mode::RWXU);
            Ok(rustix::fs::openat(&dir, name, flags, Mode::empty())?)
        })
    })
}

/// The content of a regular file of at most `limit` bytes, or `None` if nothing has that name.
pub(super) fn read(dir: &OwnedFd, name: &Path, limit: u64) -> io::Result<Option<Vec<u8>>> {
    let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = match rustix::fs::openat(dir, name, flags, Mode::empty()) {
        Err(rustix::io::Errno::NOENT) => return Ok(None),
        opened => File::from(opened?),
    };
    if !file.metadata().map(|found| found.is_file() && found.len() <= limit)? {
        return Err(io::Error::other(format!("it is not a regular file of at most {} MiB", limit >> 20)));
    }
    let mut content = Vec::new();
    io::copy(&mut io::Read::take(file, limit), &mut content)?;
    Ok(Some(content))
}

/// Replaces `name` in one step, whatever it is now, unless it has this content already.
pub(super) fn replace(dir: &OwnedFd, name: &Path, content: &[u8]) -> io::Result<()> {
    if read(dir, name, content.len() as u64).is_ok_and(|old| old.as_deref() == Some(content)) {
        return Ok(());
    }
    let draft = format!(".veilfs-{}", std::process::id());
    let _ = rustix::fs::unlinkat(dir, &draft, AtFlags::empty());
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    File::from(rustix::fs::openat(dir, &draft, flags, Mode::RUSR | Mode::WUSR)?).write_all(content)?;
    Ok(rustix::fs::renameat(dir, &draft, dir, name)?)
}
