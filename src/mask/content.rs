//! Masks and restores a whole content that is in memory, such as a git blob.

use std::path::Path;
use std::sync::Arc;

use super::masker::Masker;
use super::pass::Pass;
use super::restorable::{self, Restorable};
use super::spans::{filler, overlay};
use crate::detect::{self, Span};
use crate::error::{Context, Result};
use crate::fault::Answer;
use crate::secret::Secret;
use crate::store::Value;
use crate::text::shown;

/// Real bytes made from the view's, and the values that were put back.
pub(crate) struct Restored {
    pub bytes: Vec<u8>,
    pub values: Vec<Secret>,
}

impl Masker {
    /// The masked spans of `real` as the content of `path`. If the store cannot be read, all of it is one masked span.
    pub fn spans(&self, path: &Path, real: &[u8]) -> Vec<Span> {
        if !self.masks || self.protected.verdict(path, false).unscanned.is_some() {
            return Vec::new();
        }
        let scan = || -> Answer<Vec<Span>> {
            let scanners = vec![self.known.current_engine()?.scanner(path)];
            let record = self.store.cached().files.get(&path.into()).cloned();
            let mut pass = Pass::new(&self.store, scanners, Vec::new()).with_record(record)?;
            pass.feed(real);
            Ok(pass.finish().spans)
        };
        scan().unwrap_or_else(|fault| {
            tracing::error!("all of {} is masked: {fault}", shown(path));
            vec![filler(0..real.len() as u64, "store-unreadable".into())]
        })
    }

    /// The view's bytes for `real` as the content of `path`, or `None` if they are the same.
    pub fn render(&self, path: &Path, real: &[u8]) -> Option<Vec<u8>> {
        let spans = self.spans(path, real);
        (!spans.is_empty()).then(|| {
            let mut view = real.to_vec();
            overlay(&spans, 0, &mut view);
            view
        })
    }

    /// An env file with only its names and harmless values left.
    pub fn render_keys(&self, path: &Path, mut content: Vec<u8>) -> Vec<u8> {
        let mut scanner = self.known.engine().env_scanner(path);
        scanner.feed(&content);
        detect::apply(&scanner.finish(), &mut content);
        content
    }

    /// Lets the view restore the placeholders of `real`, which git's history holds at `path`. Checking out an old
    /// commit in the view then gives the real file its real values.
    pub fn allow_from_history(&self, path: &Path, real: &[u8]) {
        let values = self.values_of(path, real);
        let mut history = self.history.write();
        for value in values {
            let at_path = history.entry(path.to_owned()).or_default();
            if !at_path.iter().any(|other| other.id == value.id) {
                at_path.push(value);
            }
        }
    }

    fn values_of(&self, path: &Path, real: &[u8]) -> Vec<Arc<Value>> {
        let value = |span: &Span| {
            let secret = Secret::new(&real[span.start as usize..span.end() as usize]);
            Arc::new(Value { quiet: true, ..restorable::value(&self.store, path, span, secret) })
        };
        self.spans(path, real).iter().map(value).collect()
    }

    /// Puts real values back into `view`: those of the contents in `from`, of which the first wins, then the store's.
    pub fn restore(&self, path: &Path, view: &[u8], from: &[(&Path, &[u8])]) -> Result<Restored> {
        let fail = || format!("cannot restore the values of {}", shown(path));
        let mut values = self.history_of(path);
        let contents = self.store.current().context(fail)?;
        values.extend(contents.files.get(&path.into()).iter().flat_map(|record| contents.resolve(&record.restorable)));
        drop(contents);
        values.extend(from.iter().rev().flat_map(|(path, real)| self.values_of(path, real)));

        let mut restored = Restored { bytes: view.to_vec(), values: Vec::new() };
        for (at, value) in Restorable::new(values).context(fail)?.placeholders_in(view) {
            restored.bytes[at..at + value.placeholder.len()].copy_from_slice(value.secret.expose());
            restored.values.push(value.secret.clone());
        }
        Ok(restored)
    }
}
