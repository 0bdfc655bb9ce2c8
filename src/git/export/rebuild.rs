//! Exports everything again when the policy or the known values have changed.
//!
//! The new generation of objects is written beside the old one, the agent's own work is carried across, and only then
//! are the old objects taken out. A rebuild that is cut short is done again, since the ledger has no fingerprint until
//! the end.

use std::path::PathBuf;

use rustc_hash::FxHashSet;

use super::install::Purpose;
use super::{Exporter, carry::Carry};
use crate::error::Result;
use crate::git::format::{BRANCHES, HEAD, Target, TreePath, pack};
use crate::git::state::Fact;
use crate::text::{count, shown};

/// The version of the shadow's arrangement. In version 0, refs pointed at real ids even where there were twins.
pub const LAYOUT: u32 = 1;
/// The start of the names that layout 0 gave to the packs which the real repository can give again.
const OLD_PACKS: &str = "pack-veilfs";

impl Exporter<'_> {
    /// Whether the shadow needs a rebuild, because it may show what the masker now masks, has lost objects, or names
    /// other commits than a submodule's shadow has.
    pub fn is_stale(&mut self) -> bool {
        let now = Some(self.masking.masker.fingerprint());
        if self.ledger.fingerprint == now {
            self.progress.masked_with = now;
        }
        // Another session with the same policy may know other values. Each session rebuilds only when its own
        // fingerprint changes, or the two would keep rebuilding in turn.
        self.ledger.fingerprint.is_none()
            || self.progress.is_outdated
            || self.ledger.layout != LAYOUT
            || self.progress.masked_with != now
            || self.has_lost_objects(usize::MAX)
            || self.submodules_differ()
    }

    /// Makes a rebuild due, even if one is under way.
    pub(super) fn outdate(&mut self) {
        (self.progress.is_outdated, self.ledger.fingerprint) = (true, None);
    }

    /// Whether a pack or a loose object that veilfs wrote is gone, as after `git gc`. Only the `newest` loose objects are
    /// looked for.
    pub fn has_lost_objects(&self, newest: usize) -> bool {
        let packs = self.id_map.packs.iter().map(|pack| format!("objects/pack/{pack}.pack"));
        let loose = self.id_map.loose.iter().rev().take(newest).map(|&id| pack::loose_path(id));
        !packs.chain(loose).all(|file| self.shadow.dir.has(file))
    }

    /// Whether a submodule's shadow is on a commit that this shadow knows by another id.
    fn submodules_differ(&mut self) -> bool {
        let paths: FxHashSet<&TreePath> = self.id_map.submodules.keys().map(|(path, _)| path).collect();
        paths.into_iter().any(|path| {
            let Some(head) = self.submodules.head(path) else { return false };
            let named = self.id_map.submodules.get(&(path.clone(), head)).copied();
            named.zip(self.submodules.id_map(path).to_shadow(head)).is_some_and(|(named, shown)| named != shown)
        })
    }

    /// Remembers the fingerprint that this generation is masked with. Call it before masking anything for the shadow.
    pub(super) fn note_masking(&mut self) {
        self.progress.masked_with.get_or_insert_with(|| self.masking.masker.fingerprint());
    }

    /// Builds a new generation with about `depth` commits. Returns the old generation's object files, which the caller
    /// passes to `retire` once the refs no longer need them.
    pub fn rebuild(&mut self, depth: usize) -> Result<Vec<PathBuf>> {
        self.progress.masked_with = None;
        let files = self.shadow.dir.walk("objects")?;
        let old = self.id_map.start_generation();
        for large in old.large.values().filter(|large| self.real.large_file(large.real).exists()) {
            self.shadow.dir.remove(large.shadow.file())?;
        }
        // A path stays withheld until the policy changes.
        if self.ledger.policy != self.masking.masker.policy_fingerprint() {
            self.masking.withheld.write().clear();
        }
        self.masking.withheld.read().iter().for_each(|path| self.id_map.add(Fact::Withheld(path.clone())));
        self.progress.is_outdated = false;

        // Every real commit that the agent's own work is based on must be in the new generation too.
        let mut tips = self.next_tips();
        for id in self.mentions()? {
            let is_real = |id| Ok(old.to_real(id).inspect(|&real| tips.push(real)).is_some());
            let _ = self.shadow.objects.new_commits(id, is_real);
        }
        self.batch.purpose = Purpose::Build;
        tips.sort_unstable();
        tips.dedup();
        let budget = depth.max(self.first_depth()) + tips.len();
        self.history(tips, budget)?;
        self.install()?;
        self.note_masking();

        let dropped = Carry::new(self, &old).run()?;
        if dropped > 0 {
            let (changes, attic) = (count(dropped, "change"), shown(&self.record_dir.attic));
            let label = self.masking.label();
            tracing::warn!(
                "{label}: {changes} of the agent's that had not landed cannot be shown under this policy; the objects are in {attic}"
            );
        }
        // No real ref has this value, so each tag and remote-tracking branch is exported again with its new id.
        let copies = self.ledger.refs.iter_mut().filter(|(name, _)| *name != HEAD && !name.starts_with(BRANCHES));
        copies.for_each(|(_, agreed)| *agreed = Target::Ref(String::new()));
        Ok(files)
    }

    /// Takes the old generation's object files out of the shadow, and records that the rebuild is complete. Files that
    /// may hold the agent's work go to the attic.
    pub fn retire(&mut self, files: &[PathBuf]) -> Result<()> {
        let installed: FxHashSet<PathBuf> = self.id_map.loose.iter().map(|&id| pack::loose_path(id).into()).collect();
        let kept = files.iter().filter(|file| file.extension().is_some_and(|it| it == "keep"));
        let derived: FxHashSet<_> = kept.filter_map(|file| file.file_stem()).collect();
        for file in files.iter().filter(|file| !installed.contains(*file)) {
            let name = file.file_stem().unwrap_or_default().to_string_lossy();
            match self.id_map.packs.iter().any(|pack| *pack == name) || !self.shadow.dir.has(file) {
                true => {}
                false if name.starts_with(OLD_PACKS) || derived.contains(file.file_stem().unwrap_or_default()) => {
                    self.shadow.dir.remove(file)?
                }
                false => self.shadow.dir.move_out(file, &self.record_dir.attic.join(file))?,
            }
        }
        self.shadow.objects.release();
        self.ledger.fingerprint = self.progress.masked_with.filter(|_| !self.progress.is_outdated);
        (self.ledger.policy, self.ledger.layout) = (self.masking.masker.policy_fingerprint(), LAYOUT);
        Ok(())
    }
}
