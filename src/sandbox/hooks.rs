//! Notices changes to the agent's settings that would run commands when it next starts with no sandbox.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::places::Places;
use crate::policy::sandbox::Profile;

const MAX_SIZE: u64 = 64 << 20;
/// The agent can make a watched path a link to any directory.
const MAX_FILES: usize = 20_000;

/// For each watched file that runs something, a digest of that part.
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
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path).ok()?;
    let text = std::io::read_to_string(file.take(MAX_SIZE)).ok()?;
    serde_json::from_str(&text)
        .ok()
        .or_else(|| toml::from_str(&text).ok().filter(|_| path.extension() == Some("toml".as_ref())))
}

/// Agents write their own counters and preferences to these files all the time, so only `keys` count.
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
