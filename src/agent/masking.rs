//! Masks a file of an agent's directory, and puts its values back into the agent's version of it.

use std::io;
use std::path::Path;

use bstr::ByteSlice;
use rustc_hash::FxHashMap;

use super::copies::{Copies, File};
use super::keys::{self, Keys};
use crate::detect::{self, Span};
use crate::policy::paths::Cover;

/// A shorter placeholder could turn up by chance, so it is restored only in a line that has not changed.
const DISTINCTIVE: usize = 8;

impl Copies<'_> {
    /// Whether the built-in rules keep all of the file at `path` from an agent, as they do `id_rsa`.
    pub fn is_kept_out(&self, path: &Path, is_dir: bool) -> bool {
        match self.rules.verdict(path.strip_prefix("/").unwrap_or(path), is_dir).cover {
            Cover::Visible => false,
            Cover::Emptied => !detect::is_env_file(path),
            Cover::Hidden => true,
        }
    }

    /// The secrets in `real`, but for those that the profile calls the agent's own login. `None` means that the file is
    /// withheld.
    fn spans(&self, file: &File, real: &[u8]) -> io::Result<Option<Vec<Span>>> {
        let name = file.name();
        let spans = self.masker.spans_elsewhere(name.strip_prefix("/").unwrap_or(&name), real);
        let Some(mut spans) = spans.map_err(io::Error::other)? else { return Ok(None) };
        if !spans.is_empty() && file.is_entry {
            let own = Keys::new(&file.spot.rules.unmasked).map_err(io::Error::other)?;
            let flat = keys::from_file(&name, real).unwrap_or_default();
            let values = flat.iter().filter(|(key, _)| own.has(key)).flat_map(|(_, value)| keys::strings(value));
            for value in values.filter(|value| value.len() >= DISTINCTIVE) {
                for at in real.find_iter(value) {
                    spans.retain(|span| span.start < at as u64 || span.end() > (at + value.len()) as u64);
                }
            }
        }
        Ok(Some(spans))
    }

    /// What the agent may see of `real`, if anything.
    pub fn mask(&self, file: &File, mut real: Vec<u8>) -> io::Result<Option<Vec<u8>>> {
        Ok(self.spans(file, &real)?.map(|spans| {
            detect::apply(&spans, &mut real);
            real
        }))
    }

    /// `text` with the values of `real` in place of their placeholders. It fails if a value would then no longer be
    /// masked, since the agent's next copy would show it.
    pub fn restore(&self, file: &File, text: &[u8], real: &[u8]) -> io::Result<Vec<u8>> {
        let spans = self.spans(file, real)?.ok_or_else(|| io::Error::other("it is an archive that holds a secret"))?;
        if spans.is_empty() {
            return Ok(text.to_vec());
        }
        let mut masked = real.to_vec();
        detect::apply(&spans, &mut masked);
        let lines: FxHashMap<_, _> = masked.lines_with_terminator().zip(real.lines_with_terminator()).collect();
        let restore_line = |line: &[u8]| match lines.get(line) {
            Some(real) => real.to_vec(),
            None => {
                spans.iter().filter(|span| span.placeholder.len() >= DISTINCTIVE).fold(line.to_vec(), |line, span| {
                    line.replace(&span.placeholder, &real[span.start as usize..span.end() as usize])
                })
            }
        };
        let restored: Vec<u8> = text.lines_with_terminator().flat_map(restore_line).collect();
        self.check_masked(file, &restored, text)?;
        Ok(restored)
    }

    /// Fails unless each byte in which `real` differs from what the agent has `seen` of it is still masked.
    pub fn check_masked(&self, file: &File, real: &[u8], seen: &[u8]) -> io::Result<()> {
        let Some(spans) = self.spans(file, real)? else { return Ok(()) };
        let mut covered = real.to_vec();
        for range in spans.iter().map(|span| span.start as usize..(span.end() as usize).min(seen.len())) {
            covered
                .get_mut(range.clone())
                .zip(seen.get(range))
                .into_iter()
                .for_each(|(to, from)| to.copy_from_slice(from));
        }
        if covered.starts_with(seen) {
            Ok(())
        } else {
            Err(io::Error::other("a secret in it would no longer be masked"))
        }
    }
}
