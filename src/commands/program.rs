//! What a process that is stopped at its exec event is about to run.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use bstr::ByteSlice;
use nix::unistd::Pid;

use super::fixed::{self, FileId, Found};

/// The kernel reads no more of a script's first line.
const FIRST_LINE: u64 = 256;
/// How many options a first line may give its interpreter.
const MAX_OPTIONS: usize = 6;

pub(super) struct Program {
    /// The file that the kernel mapped: for a script, its interpreter.
    pub path: PathBuf,
    pub id: FileId,
    /// Never empty.
    pub argv: Vec<OsString>,
    /// `NAME=value` entries.
    pub environment: Vec<OsString>,
    pub directory: FileId,
    pub user_namespace: FileId,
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
            id: FileId::of(proc.join("exe"))?,
            argv: list("cmdline")?,
            environment: list("environ")?,
            directory: FileId::of(proc.join("cwd"))?,
            user_namespace: FileId::of(proc.join("ns/user"))?,
        })
    }

    /// The name that the program sees itself called by. Whoever started it chose that.
    pub fn called(&self) -> &OsStr {
        let name = base_name(self.argv[0].as_bytes());
        // A login shell's name starts with a dash.
        OsStr::from_bytes(name.strip_prefix(b"-").unwrap_or(name))
    }

    pub fn file_name(&self) -> &OsStr {
        self.path.file_name().unwrap_or_default()
    }

    /// Whether `path` is a fixed path to this program.
    pub fn is_at(&self, path: &Path) -> bool {
        fixed::find(path) == Found::Fixed(self.id)
    }

    /// The positions in `argv` where a script could stand.
    pub fn script_positions(&self) -> impl Iterator<Item = usize> {
        1..self.argv.len().min(MAX_OPTIONS + 2)
    }

    /// Whether the first line of `script` asks for this program, with just the arguments that precede `position`.
    pub fn interprets(&self, script: &Path, position: usize) -> bool {
        let mut head = Vec::new();
        let read = File::options()
            .read(true)
            .custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY)
            .open(script)
            .and_then(|file| file.take(FIRST_LINE).read_to_end(&mut head));
        let given = self.argv[1..position].iter().flat_map(|argument| argument.as_bytes().fields());
        read.is_ok()
            && interpreter(&head).is_some_and(|(name, options)| name == self.called().as_bytes() && options.eq(given))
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

/// The text that patterns see. An argument that could pass for several, or for none, is quoted.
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
