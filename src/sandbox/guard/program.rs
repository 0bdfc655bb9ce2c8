//! Reads from /proc what a traced process is about to run, while it is stopped just after its `exec`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use bstr::ByteSlice;
use nix::unistd::Pid;

use super::immutable::{self, Found, Inode};

/// The kernel reads at most this many bytes of a script's first line.
const FIRST_LINE: u64 = 256;
/// How many options a first line may give its interpreter.
const MAX_OPTIONS: usize = 6;

pub(super) struct Program {
    /// The file that the kernel has loaded. For a script, this is its interpreter.
    pub path: PathBuf,
    pub id: Inode,
    /// The command line, which always has at least one entry.
    pub argv: Vec<OsString>,
    /// The environment, as `NAME=value` entries.
    pub environment: Vec<OsString>,
    pub directory: Inode,
    pub user_namespace: Inode,
}

impl Program {
    pub fn of(pid: Pid) -> io::Result<Self> {
        let proc = PathBuf::from(format!("/proc/{pid}"));
        let list = |name: &str| -> io::Result<Vec<OsString>> {
            let bytes = fs::read(proc.join(name))?;
            let items = bytes.strip_suffix(b"\0").unwrap_or(&bytes).split(|&byte| byte == 0);
            Ok(items.map(|item| OsStr::from_bytes(item).to_owned()).collect())
        };
        Ok(Self {
            path: fs::read_link(proc.join("exe"))?,
            id: Inode::of(proc.join("exe"))?,
            argv: list("cmdline")?,
            environment: list("environ")?,
            directory: Inode::of(proc.join("cwd"))?,
            user_namespace: Inode::of(proc.join("ns/user"))?,
        })
    }

    /// Returns the name that the program was called by. Whoever started it chose that name, so it may be false.
    pub fn called(&self) -> &OsStr {
        let name = base_name(self.argv[0].as_bytes());
        // A login shell's name starts with a dash.
        OsStr::from_bytes(name.strip_prefix(b"-").unwrap_or(name))
    }

    pub fn file_name(&self) -> &OsStr {
        self.path.file_name().unwrap_or_default()
    }

    /// Whether `path` is immutable and leads to this program.
    pub fn is_at(&self, path: &Path) -> bool {
        immutable::find(path) == Found::Immutable(self.id)
    }

    /// The positions in `argv` where a script could stand.
    pub fn script_positions(&self) -> impl Iterator<Item = usize> {
        1..self.argv.len().min(MAX_OPTIONS + 2)
    }

    /// Whether the first line of `script` asks for this program, with just the arguments that precede `position`.
    pub fn interprets(&self, script: &Path, position: usize) -> bool {
        let Ok(head) = crate::backing::read_following_links(script, FIRST_LINE) else { return false };
        let given = self.argv[1..position].iter().flat_map(|argument| argument.as_bytes().fields());
        interpreter(&head).is_some_and(|(name, options)| name == self.called().as_bytes() && options.eq(given))
    }
}

/// The interpreter that a script's first line names, directly or through `env`, and its options.
fn interpreter(head: &[u8]) -> Option<(&[u8], impl Iterator<Item = &[u8]>)> {
    let mut words = head.strip_prefix(b"#!")?.lines().next()?.fields();
    let mut name = base_name(words.next()?);
    if name == b"env" {
        name = base_name(words.find(|word| is_command(word))?);
    }
    Some((name, words))
}

/// Whether an argument of `env` is neither an option nor an assignment.
pub(super) fn is_command(word: &[u8]) -> bool {
    !word.starts_with(b"-") && !word.contains(&b'=')
}

fn base_name(path: &[u8]) -> &[u8] {
    path.rsplit_str("/").next().unwrap_or(path)
}

/// Returns the command line as the policy's patterns see it. An argument that is empty or holds a space is quoted, so
/// that it cannot be mistaken for no argument or for several.
pub(super) fn line(name: &OsStr, arguments: &[OsString]) -> Vec<u8> {
    let words = std::iter::once(name).chain(arguments.iter().map(OsString::as_os_str));
    bstr::join(" ", words.map(|word| quoted(word.as_bytes())))
}

pub(super) fn quoted(word: &[u8]) -> Vec<u8> {
    if word.is_empty() || word.chars().any(|c| c.is_whitespace() || c.is_control() || c == '\'') {
        [b"'", &word.replace("'", r"'\''")[..], b"'"].concat()
    } else {
        word.to_vec()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_first_line_names_its_interpreter_in_any_usual_way() {
        let read = |head: &str| {
            interpreter(head.as_bytes()).map(|(name, options)| bstr::join(" ", std::iter::once(name).chain(options)))
        };
        assert_eq!(read("#!/bin/sh\necho x"), Some(b"sh".to_vec()));
        assert_eq!(read("#! /usr/bin/perl -w\n"), Some(b"perl -w".to_vec()));
        assert_eq!(read("#!/usr/bin/env node\n"), Some(b"node".to_vec()));
        assert_eq!(read("#!/usr/bin/env -S A=1 node --no-warnings\n"), Some(b"node --no-warnings".to_vec()));
        assert_eq!(read("echo x"), None);
        assert_eq!(read("#!\n/bin/sh"), None);
    }

    #[test]
    fn one_argument_never_reads_as_two() {
        let arguments = ["status x", "", "it's", "--format=%H"].map(OsString::from);
        assert_eq!(line("git".as_ref(), &arguments), br"git 'status x' '' 'it'\''s' --format=%H");
    }
}
