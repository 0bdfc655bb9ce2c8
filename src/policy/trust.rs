//! Records that the user has approved a project's policy file.
//!
//! The record is the file `trust` in the project's state directory. It holds a hash of what the policy says, so any edit
//! withdraws the approval, unless it changes only comments or layout. A record in any work tree of a repository holds
//! for all of them.

use std::path::{Path, PathBuf};

use super::baseline::TEAM_FILE;
use super::{FILE_NAME, Policy, parse, source};
use crate::backing;
use crate::error::{Context, Error, Result};
use crate::state::{self, State};
use crate::text::shown;

pub(super) fn record_file(state: &State) -> PathBuf {
    state.dir().join("trust")
}

fn record(text: &str) -> String {
    // JSON has one spelling for each value, and the keys of a table are sorted.
    let meaning = serde_json::to_vec(&parse::meaning(text)).unwrap_or_else(|_| text.into());
    format!("v2 {}\n", blake3::hash(&meaning))
}

/// The record that earlier releases wrote, which hashes the text itself.
fn first_record(text: &str) -> String {
    format!("v1 {}\n", blake3::hash(text.as_bytes()))
}

/// Whether `text` is trusted as the policy of `dir`, whose state is `state`.
pub(super) fn is_trusted(dir: &Path, state: &State, text: &str) -> bool {
    has_record(state, text) || state::of_other_work_trees(dir).iter().any(|state| has_record(state, text))
}

fn has_record(state: &State, text: &str) -> bool {
    let file = record_file(state);
    let why = match backing::read_following_links(&file, 1 << 10) {
        Ok(stored) if stored.len() == record("").len() && matches!(&stored[..3], b"v1 " | b"v2 ") => {
            let matches = [record, first_record].iter().any(|record| stored == record(text).as_bytes());
            return matches && state.has_own_approvals();
        }
        Ok(_) => "is damaged".into(),
        Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => return false,
        Err(cause) => format!("cannot be read ({cause})"),
    };
    tracing::warn!("{} {why}, so the policy is no longer trusted; read it, then run `veilfs trust`", shown(&file));
    false
}

fn write_record(state: &State, text: &str) -> Result<()> {
    let file = record_file(state);
    backing::replace(&file, record(text).as_bytes(), 0o600).context(|| format!("cannot write {}", shown(&file)))
}

/// Rewrites the record of an earlier release while it still matches, so that a comment added later does not end it.
pub(crate) fn upgrade(policy: &Policy, state: &State) -> Result<()> {
    let stored = std::fs::read(record_file(state)).unwrap_or_default();
    let mut texts = policy.sources.iter().filter_map(|source| source.text.as_deref());
    texts
        .find(|text| state.has_own_approvals() && stored == first_record(text).as_bytes())
        .map_or(Ok(()), |text| write_record(state, text))
}

/// The directory of the policy file that is nearest to the project at `root`, or else `root` itself.
pub(crate) fn nearest(root: &Path) -> &Path {
    let has_policy = |dir: &&Path| [FILE_NAME, TEAM_FILE].iter().any(|name| dir.join(name).symlink_metadata().is_ok());
    source::policy_dirs(root).into_iter().rfind(has_policy).unwrap_or(root)
}

/// Trusts the project's policy file as it is now, and returns the keys that need this.
pub(crate) fn grant(root: &Path, state: &State) -> Result<Vec<&'static str>> {
    let file = root.join(FILE_NAME);
    let text = parse::read(&file)?
        .ok_or_else(|| Error::usage(format!("there is no {}; `veilfs init` writes one", shown(&file))))?;
    let keys = Policy::keys_to_trust(root, state, &text)?;

    state.create()?;
    write_record(state, &text)?;
    Ok(keys)
}

/// Withdraws the trust in the policy of `root`, in every work tree.
pub(crate) fn revoke(root: &Path, state: &State) -> Result<()> {
    state::of_other_work_trees(root).iter().chain([state]).try_for_each(|state| {
        match std::fs::remove_file(record_file(state)) {
            Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => Ok(()),
            result => result.context(|| format!("cannot remove {}", shown(record_file(state)))),
        }
    })
}
