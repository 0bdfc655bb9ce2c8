//! What the store holds, as it is written in its journal.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::ops::Range;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::backing::{FileId, Stamp};
use crate::secret::Secret;

pub(super) const VERSION: u32 = 1;

/// A strong value shorter than this, such as a key's last line, can be guessed or occur by chance.
const UNGUESSABLE: usize = 16;

/// One line of the journal.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[expect(clippy::large_enum_variant, reason = "lines live only until they are applied")]
pub(super) enum Line {
    /// The first line. The key is for placeholders and for the hashes below.
    Store {
        version: u32,
        #[serde(with = "secret")]
        key: Secret,
    },
    Value(Arc<Value>),
    /// Masked text that values stood in.
    Text {
        id: TextId,
        #[serde(with = "hex")]
        bytes: Vec<u8>,
    },
    /// Replaces what is known of a file.
    File {
        at: Key,
        record: Record,
    },
    /// A write to a file is about to begin.
    Write {
        at: Key,
        write: Write,
    },
    /// That write is over.
    Wrote(Key),
    Known(#[serde(with = "secret")] Secret),
    Bound(Binding),
}

/// A weak placeholder that has been shown, and the value that it stands for.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Binding {
    /// A hash of the path at which it was shown.
    pub(super) path: u64,
    /// A keyed hash of that path and the value.
    pub(super) value: u64,
    #[serde(with = "hex")]
    pub(super) placeholder: Vec<u8>,
}

/// What a write changes in its file's [`Record`].
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Write {
    /// The values that are new to the record.
    pub restorable: Vec<ValueId>,
    pub torn: Vec<(u64, ValueId)>,
    pub occurrences: Replacement,
    pub bindings_before: usize,
}

/// A change to a list of occurrences.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Replacement {
    pub replaced: Range<usize>,
    pub with: Vec<OccurrenceHash>,
}

impl Replacement {
    pub(super) fn apply(self, list: &mut Vec<OccurrenceHash>) {
        let end = self.replaced.end.min(list.len());
        list.splice(self.replaced.start.min(end)..end, self.with);
    }
}

/// A keyed hash of a value, its placeholder and the path that it came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct ValueId(pub u64);

/// A keyed hash of a masked text.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct TextId(pub u64);

/// A real value and the placeholder that stands for it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Value {
    pub id: ValueId,
    /// The file that it came from.
    #[serde(with = "path")]
    pub origin: PathBuf,
    #[serde(with = "hex")]
    pub placeholder: Vec<u8>,
    #[serde(with = "secret")]
    pub secret: Secret,
    pub rule: Arc<str>,
    pub strong: bool,
    /// `review` never reports that it has left its file, because git's history has it or the user has let it go.
    pub quiet: bool,
    pub time: jiff::Timestamp,
    /// The id of its masked text: the whole file, or the line if the file was large.
    pub text: TextId,
    pub whole: bool,
}

impl Value {
    pub fn guessable(&self) -> bool {
        !self.strong || self.placeholder.len() < UNGUESSABLE
    }
}

/// A file by identity. The device is left out, since its number can change at a reboot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Inode(pub(super) u64, i64);

impl Inode {
    /// Stands for a file that has left its path.
    pub const NONE: Self = Self(0, 0);
}

impl From<FileId> for Inode {
    fn from(id: FileId) -> Self {
        Self(id.ino, id.born)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Key {
    Path(#[serde(with = "path")] PathBuf),
    /// For a file with several names, not all of which are known.
    Inode(Inode),
}

impl From<&Path> for Key {
    fn from(path: &Path) -> Self {
        Self::Path(path.to_owned())
    }
}

/// An occurrence of a guessable value: a keyed hash of it with the bytes around it, whether it is masked, and which
/// stored value lends it its placeholder.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct OccurrenceHash(pub u64, pub bool, #[serde(default)] pub Option<ValueId>);

/// What is known of one file.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Record {
    /// The values whose placeholders are restored here. Where two share a placeholder, the later wins.
    #[serde(rename = "rights")]
    pub restorable: Vec<ValueId>,
    /// The file that last held these values, and its mode.
    pub holder: Option<(Inode, u32)>,
    /// The occurrences of guessable values, in file order. Where there are several lists, the file may match any of them.
    #[serde(rename = "marks")]
    pub occurrences: Vec<Vec<OccurrenceHash>>,
    /// What a write that is under way does to the first of those lists.
    pub coming: Option<Replacement>,
    /// Offsets and values that a write under way could leave in part.
    pub torn: Vec<(u64, ValueId)>,
    /// Hashes of the placeholders of strong values that the agent wrote itself.
    pub own: Vec<u64>,
    pub exact: Option<Exact>,
    /// Hashes of the places where a placeholder is restored although it usually would not be, or the other way round.
    pub exceptions: BTreeSet<u64>,
    /// The file is about to replace another, so the placeholders in it are to be restored, and are no exceptions.
    pub is_draft: bool,
    /// How many bindings the store had when the agent last changed this path, or 0 if it had none for the path.
    pub bindings_before: usize,
    /// The restorable values that were not in the file when it had this size and these times.
    pub missing: Option<(Stamp, Vec<ValueId>)>,
}

impl Record {
    /// Each list of occurrences that the file may match.
    pub fn possible_occurrences(&self) -> impl Iterator<Item = Vec<OccurrenceHash>> {
        let after_write = self.coming.clone().zip(self.occurrences.first().cloned()).map(|(change, mut list)| {
            change.apply(&mut list);
            list
        });
        self.occurrences.iter().cloned().chain(after_write)
    }
}

/// The view of one exact content, as the agent left it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Exact {
    pub digest: u64,
    /// The offset and value of each masked span.
    pub masked: Vec<(u64, ValueId)>,
    /// The start and end of each finding that the agent wrote itself.
    pub own: Vec<(u64, u64)>,
}

mod secret {
    use super::*;

    pub fn serialize<S: Serializer>(secret: &Secret, to: S) -> Result<S::Ok, S::Error> {
        hex::serialize(secret.expose(), to)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Secret, D::Error> {
        hex::deserialize::<D, Vec<u8>>(from).map(Secret::new)
    }
}

mod path {
    use percent_encoding::{CONTROLS, percent_decode_str, percent_encode};

    use super::*;

    const ESCAPED: &percent_encoding::AsciiSet = &CONTROLS.add(b'%');

    pub fn serialize<S: Serializer>(path: &Path, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(&percent_encode(path.as_os_str().as_bytes(), ESCAPED))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<PathBuf, D::Error> {
        Ok(OsString::from_vec(percent_decode_str(&String::deserialize(from)?).collect()).into())
    }
}
