//! Records that the user has approved a project's policy file.
//!
//! The record is the file `trust` in the project's state directory. It holds a hash of the policy's content, so any
//! later edit withdraws the approval.

use std::path::{Path, PathBuf};

use super::{FILE_NAME, Policy, parse};
use crate::backing;
use crate::error::{Context, Error, Result};
use crate::state::{self, State};
use crate::text::shown;

fn record_file(state: &State) -> PathBuf {
    state.dir().join("trust")
}

fn record(text: &str) -> String {
    format!("v1 {}\n", blake3::hash(text.as_bytes()))
}

pub(super) fn is_trusted(state: &State, text: &str) -> bool {
    let file = record_file(state);
    let why = match backing::read_following_links(&file, 1 << 10) {
        Ok(stored) if stored.len() == record("").len() && stored.starts_with(b"v1 ") => {
            return stored == record(text).as_bytes() && state.has_own_approvals();
        }
        Ok(_) => "is damaged".into(),
        Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => return false,
        Err(cause) => format!("cannot be read ({cause})"),
    };
    tracing::warn!("{} {why}, so the policy is no longer trusted; read it, then run `veilfs trust`", shown(&file));
    false
}

/// Trusts the project's policy file as it is now, and returns the keys that need this.
pub(crate) fn grant(root: &Path, state: &State) -> Result<Vec<&'static str>> {
    let file = root.join(FILE_NAME);
    let text = parse::read(&file)?
        .ok_or_else(|| Error::usage(format!("there is no {}; `veilfs init` writes one", shown(&file))))?;
    let mut below = Policy::defaults()?;
    let user = state::user_config()?;
    if let Some(text) = parse::read(&user)? {
        below.apply(&text, &user, root, true)?;
    }
    below.clone().apply(&text, &file, root, true)?;
    below.apply(&text, &file, root, false)?;

    state.create()?;
    let file = record_file(state);
    backing::replace(&file, record(&text).as_bytes(), 0o600).context(|| format!("cannot write {}", shown(&file)))?;
    Ok(below.untrusted)
}

pub(crate) fn revoke(state: &State) -> Result<()> {
    match std::fs::remove_file(record_file(state)) {
        Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => Ok(()),
        result => result.context(|| format!("cannot remove {}", shown(record_file(state)))),
    }
}
