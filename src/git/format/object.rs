//! Object ids, the four kinds of object, and the text of a commit.

use std::fmt;

use bstr::ByteSlice;
use serde::{Deserialize, Serialize};
use sha2::Digest;

use crate::error::{Error, Result};

/// The largest object that is read into memory.
pub const MAX_OBJECT: u64 = 256 << 20;

const OWN_HEADER: &str = "veilfs-twin-of ";

/// A repository's hash function.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    Sha1,
    Sha256,
}

impl Format {
    pub fn id_len(self) -> usize {
        if self == Self::Sha1 { 20 } else { 32 }
    }

    pub fn digest(self, parts: &[&[u8]]) -> Id {
        fn with<D: Digest>(parts: &[&[u8]]) -> Id {
            Id::from_bytes(&parts.iter().fold(D::new(), |hash, part| hash.chain_update(part)).finalize())
        }
        if self == Self::Sha1 { with::<sha1::Sha1>(parts) } else { with::<sha2::Sha256>(parts) }
    }

    pub fn id_of(self, kind: Kind, data: &[u8]) -> Id {
        self.digest(&[kind.header(data.len()).as_bytes(), data])
    }

    /// Returns the all-zero id, which git uses for "no object".
    pub fn null(self) -> Id {
        Id::from_bytes(&[0; 32][..self.id_len()])
    }

    /// Returns the lines that the config file of a repository in this format must start with.
    pub fn config(self) -> String {
        let extension = if self == Self::Sha1 { "" } else { "[extensions]\n\tobjectFormat = sha256\n" };
        format!("[core]\n\trepositoryFormatVersion = {}\n{extension}", u8::from(self == Self::Sha256))
    }
}

/// The id of an object, in either hash function.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Id {
    bytes: [u8; 32],
    len: u8,
}

/// The id of an object in the shadow, where it is passed around next to a real id and could be mistaken for one.
///
/// Most ids need no such wrapper, because an object that has nothing to mask has the same id in both repositories.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ShadowId(pub Id);

impl Id {
    pub(super) fn from_bytes(raw: &[u8]) -> Self {
        let mut bytes = [0; 32];
        bytes[..raw.len()].copy_from_slice(raw);
        Self { bytes, len: raw.len() as u8 }
    }

    pub fn parse(hex: impl AsRef<[u8]>) -> Option<Self> {
        let hex = hex.as_ref();
        let mut id = Self { bytes: [0; 32], len: matches!(hex.len(), 40 | 64).then_some(hex.len() as u8 / 2)? };
        hex::decode_to_slice(hex, &mut id.bytes[..hex.len() / 2]).ok()?;
        Some(id)
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.len.into()]
    }

    pub fn short(&self) -> String {
        hex::encode(&self.bytes[..4])
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.bytes()))
    }
}

impl fmt::Debug for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Serialize for Id {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Id {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::parse(<&str>::deserialize(deserializer)?).ok_or_else(|| serde::de::Error::custom("not an object id"))
    }
}

/// The type of an object. The numbers are the type codes that a pack uses.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Commit = 1,
    Tree = 2,
    Blob = 3,
    Tag = 4,
}

impl Kind {
    pub fn parse(name: &[u8]) -> Option<Self> {
        [Self::Commit, Self::Tree, Self::Blob, Self::Tag].into_iter().find(|kind| kind.name().as_bytes() == name)
    }

    pub fn name(self) -> &'static str {
        ["commit", "tree", "blob", "tag"][self as usize - 1]
    }

    pub fn header(self, len: usize) -> String {
        format!("{} {len}\0", self.name())
    }
}

#[derive(Clone)]
pub struct Object {
    pub kind: Kind,
    pub data: Vec<u8>,
}

#[derive(Clone)]
pub struct Commit {
    pub tree: Id,
    pub parents: Vec<Id>,
    /// The other headers and the message.
    pub rest: Vec<u8>,
}

impl Commit {
    pub fn parse(id: Id, data: &[u8]) -> Result<Self> {
        let malformed = || Error::failure(format!("commit {} is malformed", id.short()));
        let (tree, mut rest) = id_line(data, "tree ").ok_or_else(malformed)?;
        let mut parents = Vec::new();
        while let Some((parent, after)) = id_line(rest, "parent ") {
            parents.push(parent);
            rest = after;
        }
        Ok(Self { tree, parents, rest: rest.to_vec() })
    }

    pub fn bytes(&self) -> Vec<u8> {
        let parents: String = self.parents.iter().map(|parent| format!("parent {parent}\n")).collect();
        [format!("tree {}\n{parents}", self.tree).as_bytes(), &self.rest].concat()
    }

    /// Returns this commit with another tree or other parents. If either differs, the signature would no longer be
    /// valid, so it is dropped.
    pub fn moved(&self, tree: Id, parents: Vec<Id>) -> Self {
        let same = tree == self.tree && parents == self.parents;
        Self { tree, parents, rest: if same { self.rest.clone() } else { self.unsigned() } }
    }

    /// Adds a header that names the real commit, so that this twin's id differs from that of any other commit.
    pub fn distinguish(&mut self, real: Id) {
        let end = self.rest.find("\n\n").map_or(self.rest.len(), |at| at + 1);
        self.rest.splice(end..end, format!("{OWN_HEADER}{real}\n").bytes());
    }

    /// Returns `rest` without the signature headers, and without the one that `distinguish` adds.
    pub fn unsigned(&self) -> Vec<u8> {
        let (headers, message) = self.rest.split_at(self.rest.find("\n\n").map_or(self.rest.len(), |at| at + 1));
        let mut signature = false;
        let kept = headers.lines_with_terminator().filter(|line| {
            signature = line.starts_with(b"gpgsig") || signature && line.starts_with(b" ");
            !signature && !line.starts_with(OWN_HEADER.as_bytes())
        });
        bstr::concat(kept.chain([message]))
    }

    /// Returns the value of the header `name`, such as `author`.
    pub fn header(&self, name: &str) -> Option<&[u8]> {
        let mut headers = self.rest.lines().take_while(|line| !line.is_empty());
        headers.find_map(|line| line.strip_prefix(name.as_bytes())?.strip_prefix(b" "))
    }

    /// Returns the committer's time in seconds.
    pub fn time(&self) -> i64 {
        self.header("committer").and_then(|line| line.rsplit_str(" ").nth(1)?.to_str().ok()?.parse().ok()).unwrap_or(0)
    }

    pub fn message(&self) -> &[u8] {
        self.rest.split_once_str("\n\n").map_or(&[], |(_, message)| message)
    }

    pub fn subject(&self) -> &[u8] {
        self.message().lines().next().unwrap_or_default()
    }

    /// Returns a hash of the author, the author's time and the subject, which a cherry-pick or rebase keeps.
    pub fn authorship(&self) -> u64 {
        xxhash_rust::xxh3::xxh3_64(&[self.header("author").unwrap_or_default(), self.subject()].concat())
    }
}

/// Splits a first line of the form `<key><id>` off `data`.
pub fn id_line<'a>(data: &'a [u8], key: &str) -> Option<(Id, &'a [u8])> {
    let (hex, rest) = data.strip_prefix(key.as_bytes())?.split_once_str("\n")?;
    Some((Id::parse(hex)?, rest))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_empty_tree_has_gits_id() {
        assert_eq!(Format::Sha1.id_of(Kind::Tree, b"").to_string(), "4b825dc642cb6eb9a060e54bf8d69288fbee4904");
        assert!(Format::Sha256.id_of(Kind::Tree, b"").to_string().starts_with("6ef19b41225c5369"));
    }

    #[test]
    fn a_moved_commit_loses_its_signature_and_nothing_else() {
        let null = Format::Sha1.null();
        let text = format!("tree {null}\ncommitter A <a@b> 7 +0000\ngpgsig x\n y\nencoding z\n\ngpgsig stays\n");
        let commit = Commit::parse(null, text.as_bytes()).unwrap();
        assert_eq!(commit.moved(null, vec![]).bytes(), text.as_bytes());
        assert_eq!(commit.moved(null, vec![null]).rest, b"committer A <a@b> 7 +0000\nencoding z\n\ngpgsig stays\n");
        assert_eq!((commit.time(), commit.subject()), (7, &b"gpgsig stays"[..]));
    }
}
