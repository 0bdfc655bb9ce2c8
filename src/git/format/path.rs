//! A path as git holds it: any bytes, with `/` between the names.
//!
//! In JSON it is percent-encoded, so that a name which is not UTF-8 survives.

use std::borrow::Cow;
use std::ffi::OsStr;
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use percent_encoding::{AsciiSet, CONTROLS};
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::text::shown_bytes;

const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');

/// A path in a git tree. The empty path is the top of the tree.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct TreePath(Vec<u8>);

impl TreePath {
    pub fn new(bytes: impl Into<Vec<u8>>) -> Self {
        Self(bytes.into())
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn as_path(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.0))
    }

    pub fn of(path: &Path) -> Self {
        Self::new(path.as_os_str().as_bytes())
    }

    pub fn is_top(&self) -> bool {
        self.0.is_empty()
    }

    pub fn join(&self, name: &[u8]) -> Self {
        if self.is_top() { Self::new(name) } else { Self([&self.0, &b"/"[..], name].concat()) }
    }

    /// Returns the part of `path` that lies below this directory, or `None` if `path` is elsewhere.
    pub fn below<'a>(&self, path: &'a Self) -> Option<&'a [u8]> {
        if self.is_top() { Some(&path.0) } else { path.0.strip_prefix(&self.0[..])?.strip_prefix(b"/") }
    }

    pub fn names(&self) -> impl Iterator<Item = &[u8]> {
        self.0.split(|&byte| byte == b'/')
    }

    /// Returns a line for an ignore file that matches this path. A line break in the path matches any character.
    pub fn pattern(&self) -> Vec<u8> {
        let escaped = self.0.iter().flat_map(|&byte| match byte {
            b'\n' | b'\r' => vec![b'?'],
            b'\\' | b'*' | b'?' | b'[' | b' ' => vec![b'\\', byte],
            _ => vec![byte],
        });
        [b'/'].into_iter().chain(escaped).chain([b'\n']).collect()
    }

    /// Whether a checkout of this path stays in the work tree and out of any repository.
    pub fn is_safe(&self) -> bool {
        self.names().all(|name| !matches!(name, b"" | b"." | b"..") && !name.eq_ignore_ascii_case(b".git"))
    }
}

impl fmt::Display for TreePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&shown_bytes(&self.0))
    }
}

impl Serialize for TreePath {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&percent_encoding::percent_encode(&self.0, ESCAPED))
    }
}

impl<'de> Deserialize<'de> for TreePath {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self(percent_encoding::percent_decode_str(&Cow::<str>::deserialize(deserializer)?).collect()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_bytes_survive_storage() {
        let path = TreePath::new(b"a\"%41\\\n\xff/b");
        assert_eq!(serde_json::from_str::<TreePath>(&serde_json::to_string(&path).unwrap()).unwrap(), path);
    }

    #[test]
    fn paths_that_leave_the_work_tree_are_not_safe() {
        for bad in ["..", "a/../b", "/etc", "a//b", ".git/config", "a/.GiT/hooks/x", "./a", ""] {
            assert!(!TreePath::new(bad).is_safe(), "{bad}");
        }
        assert!(TreePath::new("a/.gitignore").is_safe());
    }
}
