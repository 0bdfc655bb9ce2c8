//! Notices when an agent changes settings that run commands, such as its hooks.
//!
//! Those commands would run unconfined the next time that the user starts the agent without veilfs. So `veilfs run`
//! takes a digest of such settings before and after the run, and warns about each file that differs.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::Places;
use crate::policy::sandbox::Profile;

const MAX_SIZE: u64 = 64 << 20;
/// The walk is limited because the agent can make a watched path a link to any directory.
const MAX_FILES: usize = 20_000;

/// For each watched file, a digest of the part of it that can run commands.
pub(super) struct Hooks(BTreeMap<PathBuf, blake3::Hash>);

impl Hooks {
    pub fn survey(profile: &Profile, places: &Places) -> Self {
        let mut found = BTreeMap::new();
        for path in places.expand_all(&profile.watch).filter(|path| path.symlink_metadata().is_ok()) {
            found.extend(digest(&path, &profile.watch_keys).map(|digest| (path, digest)));
        }
        Self(found)
    }

    pub fn changed_since<'a>(&'a self, before: &'a Self) -> BTreeSet<&'a PathBuf> {
        self.0.keys().chain(before.0.keys()).filter(|path| self.0.get(*path) != before.0.get(*path)).collect()
    }
}

fn digest(path: &Path, keys: &[String]) -> Option<blake3::Hash> {
    let mut hasher = blake3::Hasher::new();
    if let Some(settings) = parse(path).filter(|_| !keys.is_empty()) {
        feed_keys(&settings, keys, "", &mut hasher);
    } else {
        let walk = ignore::WalkBuilder::new(path).standard_filters(false).sort_by_file_name(Ord::cmp).build();
        for entry in walk.take(MAX_FILES) {
            if let Ok(entry) = entry
                && let Some(found) = entry.metadata().ok().filter(|found| !found.is_dir())
            {
                hasher.update(format!("{:?} {} {}", entry.path(), found.ctime(), found.ctime_nsec()).as_bytes());
            }
        }
    }
    (hasher.count() > 0).then(|| hasher.finalize())
}

fn parse(path: &Path) -> Option<Value> {
    let text = String::from_utf8(crate::backing::read_following_links(path, MAX_SIZE).ok()?).ok()?;
    serde_json::from_str(&text)
        .ok()
        .or_else(|| toml::from_str(&text).ok().filter(|_| path.extension() == Some("toml".as_ref())))
}

/// Hashes the values of `keys`, at any depth. Agents write their own counters and preferences to these files all the
/// time, so the other keys are ignored.
fn feed_keys(value: &Value, keys: &[String], place: &str, hasher: &mut blake3::Hasher) {
    let Value::Object(entries) = value else { return };
    for (key, value) in entries {
        if !keys.contains(key) {
            feed_keys(value, keys, &format!("{place}/{key}"), hasher);
        } else if !matches!(value.to_string().as_str(), "{}" | "[]" | "null") {
            hasher.update(format!("{place}/{key}={value}\n").as_bytes());
        }
    }
}
