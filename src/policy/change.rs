//! Compares a policy with the one before it, and carries over what a running view must not lose.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::source::{Source, Standing};
use super::{Policy, baseline, floor, parse, trust};
use crate::error::Result;
use crate::state::State;

/// The sections that go into a sandbox when it starts.
const FIXED: [&str; 4] = ["sandbox", "agents", "commands", "broker"];

impl Policy {
    /// The files on which this policy depends, whether they exist or not. `state` is the project's own.
    pub fn inputs(&self, state: &State) -> Vec<PathBuf> {
        let mut files = [vec![floor::FILE.into(), baseline::record_file(state)], self.redact.files()].concat();
        for source in &self.sources {
            files.extend([source.file.clone(), source.dir.join(baseline::TEAM_FILE)]);
            if let Some(Ok(state)) = (source.standing != Standing::UsersOwn).then(|| State::of(&source.dir)) {
                files.extend([trust::record_file(&state), baseline::record_file(&state)]);
            }
        }
        files
    }

    /// Whether one of the user's policy files has changed since it was read.
    pub fn is_outdated(&self) -> bool {
        self.sources.iter().any(|source| parse::read(&source.file).ok().as_ref() != Some(&source.text))
    }

    /// Whether `other` was made from the same things.
    pub fn is_same(&self, other: &Self) -> bool {
        let agree = |ours: &[Source], theirs: &[Source]| {
            let is_same = |(a, b): (&Source, &Source)| a.says_the_same(b) && a.standing == b.standing;
            ours.len() == theirs.len() && ours.iter().zip(theirs).all(is_same)
        };
        agree(&self.sources, &other.sources)
            && agree(&self.earlier, &other.earlier)
            && (&self.floor, &self.encrypted, &self.ignored) == (&other.floor, &other.encrypted, &other.ignored)
            && (&self.redact.baseline, &self.alerts.commands) == (&other.redact.baseline, &other.alerts.commands)
            && self.redact.lacks(&other.redact).is_empty()
            && other.redact.lacks(&self.redact).is_empty()
    }

    /// The versions of this policy's files that have something which the present ones lack. `sources` are the present
    /// ones of the project at `root`. The user has just `trusted` a directory, whose file then has no past.
    pub fn versions_to_keep(&self, root: &Path, sources: &[Source], trusted: Option<&Path>) -> Result<Vec<Source>> {
        let config = Source::user_config(root)?;
        let mut kept: Vec<Source> = Vec::new();
        for old in self.earlier.iter().chain(&self.sources) {
            let now = sources.iter().chain([&config]).find(|now| now.file == old.file);
            // The file may have changed once more since the user read it.
            let is_read = now.is_none_or(|now| now.text.is_none() || now.standing != Standing::Untrusted);
            let is_meant = |dir| {
                let is_gone = now.is_none_or(|now| now.text.is_none());
                old.dir == dir || old.standing == Standing::UsersOwn || is_gone
            };
            let is_approved = is_read && trusted.is_some_and(is_meant);
            if !is_approved && old.has_more_than(now) && !kept.iter().any(|other| other.says_the_same(old)) {
                // Sessions that have seen different versions must arrive at the same rules, since they share a shadow.
                kept.retain(|older| older.file != old.file || older.has_more_than(Some(old)));
                kept.push(old.clone());
            }
        }
        Ok(kept)
    }

    /// Adds what `old` has from elsewhere than the policy files. Unless the user `is_trusting` this policy now, it also
    /// keeps the rules of gitleaks files and the alerts, which an edit that ends the trust must not silence.
    pub fn carry_over(&mut self, old: &Self, root: &Path, is_trusting: bool) -> Result<()> {
        old.encrypted.iter().try_for_each(|layer| self.add_encrypted(layer.clone(), root))?;
        self.paths.unmask(&old.paths.unmasked)?;
        if !is_trusting {
            self.kept.extend(self.redact.keep_rules_of(&old.redact).then(|| "redact.gitleaks".into()));
            let now = std::mem::replace(&mut self.alerts.commands, old.alerts.commands.clone());
            self.alerts.commands.extend(now.into_iter().filter(|command| !old.alerts.commands.contains(command)));
        }
        Ok(())
    }

    /// Whether the list of hosts comes in part from a file that the user has not trusted.
    pub fn has_untrusted_hosts(&self) -> bool {
        self.sources.iter().any(|it| it.standing == Standing::Untrusted && it.meaning().contains_key("network"))
    }

    /// The keys that a running sandbox cannot take up, and in which this policy differs from `other`.
    pub fn fixed_keys_unlike(&self, other: &Self) -> Vec<String> {
        let (ours, theirs) = (self.fixed_keys(), other.fixed_keys());
        let all: BTreeMap<_, _> = ours.iter().chain(&theirs).collect();
        all.into_keys().filter(|key| ours.get(*key) != theirs.get(*key)).cloned().collect()
    }

    /// What each layer says of those keys, as far as it takes effect.
    fn fixed_keys(&self) -> BTreeMap<String, Vec<toml::Value>> {
        let own = self.sources.iter().map(|source| (source.meaning(), source.standing == Standing::Untrusted));
        let mut values = BTreeMap::<String, Vec<_>>::new();
        for (layer, is_untrusted) in self.floor.table.iter().map(|table| (table.clone(), false)).chain(own) {
            for section in FIXED {
                for (name, value) in layer.get(section).and_then(toml::Value::as_table).into_iter().flatten() {
                    let key = format!("{section}.{name}");
                    if !is_untrusted || !self.untrusted.iter().any(|ignored| [section, &key].contains(ignored)) {
                        values.entry(key).or_default().push(value.clone());
                    }
                }
            }
        }
        values
    }
}
