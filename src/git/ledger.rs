//! Where the two repositories last agreed, and what is held.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Held;
use super::refs::{Refs, Target};
use crate::error::{Context, Error, Result};
use crate::text::shown;

/// Of the ledger, the journal and the record of the real index.
pub(super) const VERSION: u32 = 1;
pub(super) const FILE: &str = "ledger.json";

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Ledger {
    /// The length of the shadow's object ids. 0 until there is a shadow.
    pub id_len: usize,
    /// The masker's two fingerprints when the shadow was built. The second is `None` while a rebuild is due.
    pub policy: u64,
    pub fingerprint: Option<u64>,
    /// The time of the oldest commit that `git.history` took in. Newer ones always belong in the shadow.
    pub horizon: Option<i64>,
    /// The real value of each ref when both sides last agreed on it.
    pub refs: Refs,
    /// The inode and change time of a real index that the shadow's has caught up with.
    pub index_stamp: Option<(u64, i64, i64)>,
    /// The real branches that the agent made.
    pub created: BTreeSet<String>,
    /// Refs of the shadow that give way to the real ones, as long as they have this value.
    pub yielded: BTreeMap<String, Option<Target>>,
    pub holds: Vec<Hold>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Hold {
    pub held: Held,
    /// The ref, and its value in the shadow.
    pub name: String,
    pub target: Option<Target>,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    content: T,
}

/// The default if the file does not exist.
pub(super) fn load<T: DeserializeOwned + Default>(file: &Path) -> Result<T> {
    let failed = || format!("cannot read {}", shown(file));
    let text = match fs::read(file) {
        Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => return Ok(T::default()),
        text => text.context(failed)?,
    };
    check_version(serde_json::from_slice::<Versioned<serde::de::IgnoredAny>>(&text).context(failed)?.version, file)?;
    Ok(serde_json::from_slice::<Versioned<T>>(&text).context(failed)?.content)
}

pub(super) fn save<T: Serialize>(file: &Path, content: &T) -> Result<()> {
    replace(file, &serde_json::to_vec(&Versioned { version: VERSION, content }).context(|| "cannot write JSON")?)
}

/// Writes a file of the exchange's own, whole or not at all. The caller holds the exchange's lock.
pub(super) fn replace(file: &Path, bytes: &[u8]) -> Result<()> {
    let new = file.with_extension("new");
    let write = |mut out: File| out.write_all(bytes).and_then(|()| out.sync_data());
    File::create(&new)
        .and_then(write)
        .and_then(|()| fs::rename(&new, file))
        .context(|| format!("cannot write {}", shown(file)))
}

pub(super) fn check_version(version: u32, file: &Path) -> Result<()> {
    if version > VERSION {
        return Err(Error::failure(format!("{} was written by a newer veilfs; upgrade this one", shown(file))));
    }
    Ok(())
}
