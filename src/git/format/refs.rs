//! Ref names, what a ref points at, and sets of refs.

use std::collections::BTreeMap;

use bstr::ByteSlice;
use serde::{Deserialize, Serialize};

use super::object::Id;

pub const HEAD: &str = "HEAD";
pub const BRANCHES: &str = "refs/heads/";
pub const TAGS: &str = "refs/tags/";
pub const REPLACEMENTS: &str = "refs/replace/";

/// The files that git leaves while an operation waits to be continued, each with the name of that operation.
pub const OPERATIONS: [(&str, &str); 6] = [
    ("rebase-merge", "rebase"),
    ("rebase-apply", "rebase"),
    ("MERGE_HEAD", "merge"),
    ("CHERRY_PICK_HEAD", "cherry-pick"),
    ("REVERT_HEAD", "revert"),
    ("BISECT_LOG", "bisection"),
];

/// What a ref points at: an object, or another ref.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Target {
    Id(Id),
    Ref(String),
}

impl Target {
    pub fn parse(text: &[u8]) -> Option<Self> {
        match text.trim().strip_prefix(b"ref: ") {
            Some(name) => name.to_str().ok().filter(|name| is_valid(name)).map(|name| Self::Ref(name.into())),
            None => Id::parse(text.trim()).map(Self::Id),
        }
    }

    pub fn text(&self) -> String {
        match self {
            Self::Id(id) => format!("{id}\n"),
            Self::Ref(name) => format!("ref: {name}\n"),
        }
    }

    pub fn id(&self) -> Option<Id> {
        if let Self::Id(id) = self { Some(*id) } else { None }
    }
}

/// Refs by their full names. `HEAD` is among them.
pub type Refs = BTreeMap<String, Target>;

/// Returns the object that `name` points at, following at most one symbolic ref.
pub fn resolve(refs: &Refs, name: &str) -> Option<Id> {
    match refs.get(name)? {
        Target::Id(id) => Some(*id),
        Target::Ref(other) => refs.get(other)?.id(),
    }
}

pub fn set(refs: &mut Refs, name: &str, target: Option<Target>) {
    match target {
        Some(target) => refs.insert(name.into(), target),
        None => refs.remove(name),
    };
}

pub fn short(name: &str) -> &str {
    name.strip_prefix(BRANCHES).unwrap_or(name)
}

/// Whether git accepts `name` as a ref, by the rules of git-check-ref-format(1).
pub fn is_valid(name: &str) -> bool {
    let is_forbidden = |c: char| c.is_ascii_control() || " ~^:?*[\\".contains(c);
    let is_malformed = name.ends_with('.') || name.contains("..") || name.contains("@{") || name.contains(is_forbidden);
    let is_good_part = |part: &str| !part.is_empty() && !part.starts_with('.') && !part.ends_with(".lock");
    name.starts_with("refs/") && !is_malformed && name.split('/').all(is_good_part)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_that_git_refuses_are_not_refs() {
        for bad in ["refs/heads/../../config", "refs/heads/a b", "refs/heads/a\n", "refs/heads/x.lock", "config"] {
            assert!(!is_valid(bad), "{bad}");
        }
        assert!(is_valid("refs/heads/fix/naïve-1.2"));
    }
}
