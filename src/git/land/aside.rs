//! Copies the agent's work that is on no branch to the real repository, below `refs/veilfs/`, where it is in nobody's way.
//!
//! That work is its stashes, its tags, the commits of its detached work trees, and those of a rebase that veilfs ended.

use std::collections::BTreeMap;

use super::{Lander, Landing};
use crate::error::{Error, Result};
use crate::git::format::{self, Id, Kind, Object, ShadowId};
use crate::git::import::Objections;
use crate::git::repo::{Found, UNFINISHED};
use crate::text::{count, shown};

const MAX_REFS: usize = 200;

impl Lander<'_> {
    /// Brings the real copies of `others`, which `ShadowDir::other_refs` returned, up to date. Returns a sentence about
    /// each that cannot be copied.
    pub fn copy_aside(&mut self, others: &BTreeMap<String, Id>) -> Result<Vec<String>> {
        let is_news = |name: &str, id| !name.starts_with("refs/worktrees/") || !self.id_map.has_landed(id);
        let own = others.iter().filter(|&(name, &id)| !self.ledger.refs.contains_key(name) && is_news(name, id));
        let real_name =
            |name: &String| if name.starts_with(UNFINISHED) { name.clone() } else { name.replacen("/", "/veilfs/", 1) };
        let wanted: BTreeMap<String, Id> = own.map(|(name, &id)| (real_name(name), id)).collect();
        let mut failures = Vec::new();
        for (name, &id) in wanted.iter().take(MAX_REFS) {
            if self.ledger.copied.get(name) != Some(&id) {
                match self.copy(name, id) {
                    Ok(()) => drop(self.ledger.copied.insert(name.clone(), id)),
                    Err(stop) => {
                        let (name, reasons) = (shown(name.trim_start_matches("refs/veilfs/")), self.reasons(&stop).0);
                        failures.push(format!("{name} is only in the view's repository: {}", reasons.join("; ")));
                    }
                }
                self.real.objects.unwritten.clear();
            }
        }
        if wanted.len() > MAX_REFS {
            failures.push(format!("{} or stashes are only in the view", count(wanted.len() - MAX_REFS, "more tag")));
        }
        // A rebuild renames a stash, so nothing is removed while some copy is missing.
        let gone = self.ledger.copied.keys().filter(|name| failures.is_empty() && !wanted.contains_key(*name));
        for name in gone.cloned().collect::<Vec<_>>() {
            self.real.set_ref(&name, None)?;
            self.ledger.copied.remove(&name);
        }
        Ok(failures)
    }

    fn copy(&mut self, name: &str, id: Id) -> Landing {
        self.objections = Objections::default();
        let tag = match self.shadow.objects.find(id)? {
            Found::Object(Object { kind: Kind::Tag, data }) => Some(data),
            _ => None,
        };
        let tagged =
            tag.as_ref().map(|tag| format::id_line(tag, "object ").ok_or_else(|| Error::failure("it is malformed")));
        let tagged = tagged.transpose()?;
        let rebuilt = self.importer().import(ShadowId(tagged.map_or(id, |(commit, _)| commit)), None)?;
        if name.starts_with("refs/veilfs/stash/") {
            self.objections.raised.retain(|(_, objection)| objection.applies_to_stash());
        }
        self.check()?;
        let real = tagged.map_or(rebuilt.tip, |(_, rest)| {
            self.real.objects.put(Kind::Tag, [format!("object {}\n", rebuilt.tip).as_bytes(), rest].concat())
        });
        self.importer().write_aside(rebuilt)?;
        Ok(self.real.set_ref(name, Some(real))?)
    }
}
