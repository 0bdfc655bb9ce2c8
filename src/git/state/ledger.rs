//! The ledger records where the two repositories last agreed, and which changes are held.
//!
//! Comparing a ref with its agreed value tells which side has moved it since.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::id_map::IdMap;
use crate::git::format::{Id, Refs, Target, TreePath};

/// The inode number of the real index file and its ctime in seconds and nanoseconds, if the file exists.
pub type IndexStamp = Option<(u64, i64, i64)>;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Ledger {
    /// The version of the shadow's arrangement. A shadow with an older one is rebuilt.
    pub layout: u32,
    /// The length of the shadow's object ids. It is 0 until there is a shadow.
    pub id_len: usize,
    /// The masker's fingerprint of the policy alone, when the shadow was built.
    pub policy: u64,
    /// The masker's fingerprint of the policy and the known values at that time. It is `None` while a rebuild is due.
    pub fingerprint: Option<u64>,
    /// The time of the oldest commit that `git.history` took in. Newer ones always belong in the shadow.
    pub horizon: Option<i64>,
    /// The real value of each ref when both sides last agreed on it.
    pub refs: Refs,
    /// Identifies a version of the real index that the shadow's index has caught up with.
    pub index_stamp: IndexStamp,
    /// The real branches that the agent made.
    pub created: BTreeSet<String>,
    /// Refs of the shadow that will not land, because the real ref wins or the user has decided on them. An entry
    /// applies only as long as the ref has this value.
    pub yielded: BTreeMap<String, Option<Target>>,
    pub holds: Vec<Hold>,
    /// Whether any commit of this repository has ever needed a twin.
    pub has_twins: bool,
    /// The policy's `git.push` in the sessions that are running.
    pub push: Vec<String>,
    /// The real refs that differed from their agreed values when the agent was last in no rebase or merge.
    pub moved_before: Refs,
    /// The commit that the user moved to while the agent was in a rebase or merge, and the paths which that changed.
    pub overtaken: Option<(Id, BTreeSet<TreePath>)>,
    /// The real refs below `refs/veilfs/` that hold a stash or tag of the agent's, each with its id in the shadow.
    pub copied: BTreeMap<String, Id>,
    /// What only the shadow had when the last session ended, worded for the user.
    pub left: Vec<String>,
}

/// A held change, with what the exchange needs to land it later.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Hold {
    pub held: Held,
    /// The full name of the ref.
    pub name: String,
    /// The ref's value in the shadow, or `None` if the agent has deleted it.
    pub target: Option<Target>,
    /// A keyed hash of each objection that the description shows. Format 1 has none, and only the first as its reason.
    #[serde(default)]
    pub objections: Option<Vec<u64>>,
    /// The reasons, without the paths that the agent cannot see.
    #[serde(default)]
    pub for_agent: String,
}

/// A change of the agent's that waits for `veilfs review`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Held {
    pub id: String,
    pub branch: String,
    pub reason: String,
    /// The commits, their paths and their diffs, masked, on several lines.
    pub summary: String,
}

impl Ledger {
    /// Whether the shadow's ref `name`, which points at `target`, has nothing left that should land.
    pub fn is_agreed(&self, name: &str, target: Option<&Target>, id_map: &IdMap) -> bool {
        let base = self.refs.get(name);
        target == base
            || target.is_some_and(|target| Some(&id_map.real_target(target)) == base)
            || self.yielded.get(name).is_some_and(|yielded| yielded.as_ref() == target)
    }
}
