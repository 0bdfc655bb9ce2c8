//! Reads and writes a record as JSON with a format version, and refuses a record that a newer veilfs wrote.

use std::fs;
use std::path::Path;

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::error::{Context, Error, Result};
use crate::text::shown;

/// The format version of the ledger, the id map and the seen index.
pub const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    content: T,
}

/// Reads a record. Returns the default value if the file does not exist.
pub fn load<T: DeserializeOwned + Default>(file: &Path) -> Result<T> {
    let failed = || format!("cannot read {}", shown(file));
    let text = match fs::read(file) {
        Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => return Ok(T::default()),
        text => text.context(failed)?,
    };
    check_version(serde_json::from_slice::<Versioned<serde::de::IgnoredAny>>(&text).context(failed)?.version, file)?;
    Ok(serde_json::from_slice::<Versioned<T>>(&text).context(failed)?.content)
}

pub fn save<T: Serialize>(file: &Path, content: &T) -> Result<()> {
    replace(file, &serde_json::to_vec(&Versioned { version: VERSION, content }).context(|| "cannot write JSON")?)
}

pub fn check_version(version: u32, file: &Path) -> Result<()> {
    if version > VERSION {
        return Err(Error::failure(format!("{} was written by a newer veilfs; upgrade this one", shown(file))));
    }
    Ok(())
}

/// Writes a record whole or not at all.
pub fn replace(file: &Path, bytes: &[u8]) -> Result<()> {
    crate::backing::replace(file, bytes, 0o600).context(|| format!("cannot write {}", shown(file)))
}
