//! Reads and writes a record as JSON with a format version, and refuses a record that a newer veilfs wrote.

use std::fs;
use std::path::Path;

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::error::{Context, Error, ErrorKind, Result};
use crate::text::shown;

/// The format version of the ledger, the id map and the seen index.
pub const VERSION: u32 = 2;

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
    let head = serde_json::from_slice::<Versioned<serde::de::IgnoredAny>>(&text).map_err(|_| damaged(file))?;
    check_version(head.version, file)?;
    Ok(serde_json::from_slice::<Versioned<T>>(&text).map_err(|_| damaged(file))?.content)
}

/// Returns the error for a record that cannot be parsed. No other error of this module has the kind `State`.
pub fn damaged(file: &Path) -> Error {
    let message = format!(
        "{} is damaged, so veilfs cannot tell which of the agent's commits have yet to land. The project's repository \
         has lost nothing. `veilfs run` and `veilfs mount` set the view's repository aside, say where, and make a new one",
        shown(file)
    );
    Error::new(ErrorKind::State, message)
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
