//! Exports everything again when the policy or the known values have changed.
//!
//! The new generation of objects is written beside the old one, the agent's own work is carried across, and only then
//! are the old objects taken out. A rebuild that is cut short is done again, since the ledger has no fingerprint until
//! the end.

use std::path::PathBuf;

use rustc_hash::FxHashSet;

use super::install::{DERIVED, Purpose};
use super::{Exporter, carry::Carry};
use crate::error::Result;
use crate::text::{count, shown};

impl Exporter<'_> {
    /// Whether the shadow needs a rebuild, because it may show what the masker now masks or has lost a pack.
    pub fn is_stale(&mut self) -> bool {
        let now = Some(self.masking.masker.fingerprint());
        if self.ledger.fingerprint == now {
            self.progress.masked_with = now;
        }
        // Another session with the same policy may know other values. Each session rebuilds only when its own
        // fingerprint changes, or the two would keep rebuilding in turn.
        self.ledger.fingerprint.is_none()
            || self.progress.masked_with != now
            || !self.id_map.packs.iter().all(|pack| self.shadow.dir.has(format!("objects/pack/{pack}.pack")))
    }

    /// Remembers the fingerprint that this generation is masked with. Call it before masking anything for the shadow.
    pub(super) fn note_masking(&mut self) {
        self.progress.masked_with.get_or_insert_with(|| self.masking.masker.fingerprint());
    }

    /// Builds a new generation with about `depth` commits. Returns the old generation's object files, which the caller
    /// passes to `retire` once the refs no longer need them.
    pub fn rebuild(&mut self, depth: usize) -> Result<Vec<PathBuf>> {
        (self.progress.masked_with, self.progress.installed) = (None, Some(FxHashSet::default()));
        let files = self.shadow.dir.walk("objects")?;
        let old = self.id_map.start_generation();

        // Every real commit that the agent's own work is based on must be in the new generation too.
        let mut tips = self.next_tips();
        for id in self.mentions()? {
            let is_real = |id| Ok(old.to_real(id).inspect(|&real| tips.push(real)).is_some());
            let _ = self.shadow.objects.new_commits(id, is_real);
        }
        self.batch.purpose = Purpose::Build;
        self.history(tips.iter().copied().collect::<FxHashSet<_>>(), depth.max(self.first_depth()) + tips.len())?;
        self.install()?;
        self.note_masking();

        let dropped = Carry::new(self, &old).run()?;
        if dropped > 0 {
            let (changes, attic) = (count(dropped, "change"), shown(&self.record_dir.attic));
            tracing::warn!(
                "git: {changes} of the agent's that had not landed cannot be shown under this policy; the objects are in {attic}"
            );
        }
        self.id_map.replace_file()?;
        Ok(files)
    }

    /// Takes the old generation's object files out of the shadow, and records that the rebuild is complete. Files that
    /// may hold the agent's work go to the attic.
    pub fn retire(&mut self, files: &[PathBuf]) -> Result<()> {
        let installed = self.progress.installed.take().unwrap_or_default();
        for file in files.iter().filter(|file| !installed.contains(*file)) {
            let name = file.file_stem().unwrap_or_default().to_string_lossy();
            match self.id_map.packs.iter().any(|pack| *pack == name) || !self.shadow.dir.has(file) {
                true => {}
                false if name.starts_with(DERIVED) => self.shadow.dir.remove(file)?,
                false => self.shadow.dir.move_out(file, &self.record_dir.attic.join(file))?,
            }
        }
        self.shadow.objects.release();
        (self.ledger.policy, self.ledger.fingerprint) =
            (self.masking.masker.policy_fingerprint(), self.progress.masked_with);
        Ok(())
    }
}
