//! The pointer that Git LFS commits in place of a large file.

use std::path::PathBuf;

use super::object::{Format, Id};

const START: &str = "version https://git-lfs.github.com/spec/v1\noid sha256:";

/// Names the content of a large file, which LFS keeps in a directory of its own.
#[derive(Clone, Copy, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Pointer {
    pub hash: Id,
    pub size: u64,
}

impl Pointer {
    pub fn to(content: &[u8]) -> Self {
        Self { hash: Format::Sha256.digest(&[content]), size: content.len() as u64 }
    }

    pub fn parse(blob: &[u8]) -> Option<Self> {
        let (hash, size) = str::from_utf8(blob.strip_prefix(START.as_bytes())?).ok()?.split_once("\nsize ")?;
        Some(Self { hash: Id::parse(hash)?, size: size.strip_suffix('\n')?.parse().ok()? })
    }

    pub fn bytes(&self) -> Vec<u8> {
        format!("{START}{}\nsize {}\n", self.hash, self.size).into()
    }

    /// Returns where the content is kept, relative to the git directory.
    pub fn file(&self) -> PathBuf {
        let hash = self.hash.to_string();
        ["lfs/objects", &hash[..2], &hash[2..4], &hash].iter().collect()
    }
}
