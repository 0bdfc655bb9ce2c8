//! What veilfs knows about build tools and their files, from `config/builds.toml`.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::LazyLock;

use serde::Deserialize;

use crate::backing;

/// The file explains each key.
#[derive(Deserialize)]
struct Tools {
    private_beside: BTreeMap<String, String>,
    output_dirs: Vec<String>,
    log_endings: Vec<String>,
    editors: Vec<String>,
}

static TOOLS: LazyLock<Tools> =
    LazyLock::new(|| toml::from_str(include_str!("../../config/builds.toml")).expect("a built-in file"));

/// The file that makes a directory of this name private, if it stands beside it.
pub(super) fn private_beside(name: &str) -> Option<&'static str> {
    TOOLS.private_beside.get(name).map(String::as_str)
}

pub(super) fn is_log(path: &Path) -> bool {
    TOOLS.log_endings.iter().any(|ending| path.as_os_str().as_bytes().ends_with(ending.as_bytes()))
}

/// Whether a file lies in a directory of outputs, or is binary.
pub(super) fn looks_like_output(path: &Path, file: &File) -> bool {
    let mut dirs = path.parent().into_iter().flatten();
    // Text in UTF-16 has NULs too, but never three in a row.
    dirs.any(|name| TOOLS.output_dirs.iter().any(|dir| **dir == *name))
        || backing::read_range(file, 0..4096).is_ok_and(|head| memchr::memmem::find(&head, &[0; 3]).is_some())
}

/// Whether a request's thread belongs to a program that builds nothing. A thread can have a name of its own, so its
/// process is asked. Neither file waits for the process, as its command line could.
pub(super) fn is_editor(thread: u32) -> bool {
    let name = || {
        let status = std::fs::read_to_string(format!("/proc/{thread}/status")).ok()?;
        let process: u32 = status.lines().find_map(|line| line.strip_prefix("Tgid:"))?.trim().parse().ok()?;
        std::fs::read_to_string(format!("/proc/{process}/comm")).ok()
    };
    name().is_some_and(|name| TOOLS.editors.iter().any(|editor| editor == name.trim_end()))
}
