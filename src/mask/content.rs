//! Masks and restores a whole content that is in memory, such as a git blob.

use std::path::Path;
use std::sync::Arc;

use bstr::ByteSlice;
use rustc_hash::FxHashSet;

use super::masker::Masker;
use super::naming::{self, Source};
use super::pass::{Content, Pass, Scanned};
use super::restorable::{self, Exceptions, Restorable};
use super::spans::{filler, overlapping, overlay};
use super::withheld;
use crate::container::{self, Format, Inspector, Outcome, Withheld};
use crate::detect::{self, Span};
use crate::error::{Context, Result};
use crate::fault::Answer;
use crate::secret::Secret;
use crate::store::{Record, Value};
use crate::text::shown;

/// Real bytes made from the view's, and the values that were put back.
pub(crate) struct Restored {
    pub bytes: Vec<u8>,
    pub values: Vec<Secret>,
}

impl Masker {
    /// The masked spans of `real` as the content of `path`. If it is withheld, or if the store cannot be read, all of it is
    /// one masked span.
    pub fn spans(&self, path: &Path, real: &[u8]) -> Vec<Span> {
        if self.is_protected_in_baseline(path) {
            return self.known.engine().protected_spans(path, real);
        }
        if !self.is_scanned(path) {
            return Vec::new();
        }
        let scan = || -> Answer<Vec<Span>> {
            Ok(match self.inspect(path, real)? {
                Some((_, Outcome::Withheld(withheld))) => vec![filler(0..real.len() as u64, withheld.rule)],
                Some((scanned, _)) => scanned.spans,
                None => self.pass_over(path, real)?.0.finish(path, Content::InMemory)?.spans,
            })
        };
        scan().unwrap_or_else(|fault| {
            tracing::error!("all of {} is masked: {fault}", shown(path));
            vec![filler(0..real.len() as u64, "store-unreadable".into())]
        })
    }

    /// Why `real` is withheld as the content of `path`, if it is.
    pub fn withheld(&self, path: &Path, real: &[u8]) -> Option<Withheld> {
        match (self.is_scanned(path) && !self.is_protected_in_baseline(path)).then(|| self.inspect(path, real))? {
            Ok(Some((_, Outcome::Withheld(withheld)))) => Some(withheld),
            Ok(_) => None,
            Err(fault) => Some(Withheld::new("store-unreadable", format!("it cannot be inspected: {fault}"))),
        }
    }

    fn is_protected_in_baseline(&self, path: &Path) -> bool {
        self.protected.verdict(path, false).in_baseline
    }

    fn is_scanned(&self, path: &Path) -> bool {
        self.masks() && self.protected.verdict(path, false).unscanned.is_none()
    }

    fn pass_over(&self, path: &Path, real: &[u8]) -> Answer<(Pass<'_>, Option<Arc<Record>>)> {
        let searches = self.searches(&*self.known.current_engine()?, &[path]);
        let record = self.store.cached().files.get(&path.into()).cloned();
        let history = if record.is_some() { self.history_of(path) } else { Vec::new() };
        let mut pass = Pass::new(&self.store, searches, Vec::new()).with_record(record.clone(), history, 0)?;
        pass.feed(0, real);
        Ok((pass, record))
    }

    /// What the scan and the inspection of `real` find, if it is a container.
    fn inspect(&self, path: &Path, real: &[u8]) -> Answer<Option<(Scanned, Outcome)>> {
        let Some(format) = Format::of(path, real) else { return Ok(None) };
        let (engine, (pass, record)) = (self.known.current_engine()?, self.pass_over(path, real)?);
        let inspector = Inspector { engine: &engine, paths: &self.policy().paths };
        let source = container::Source { bytes: &real, size: real.len() as u64 };
        let inspect = |spans: &[Span]| inspector.inspect(path, format, source, spans, None);
        withheld::judge(pass, path, record.as_deref(), Content::InMemory, inspect).map(Some)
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

    /// What an emptied file starts as, if keys mode or the baseline shows any of its `content`.
    pub fn render_protected(&self, path: &Path, mut content: Vec<u8>) -> Vec<u8> {
        detect::apply(&self.known.engine().protected_spans(path, &content), &mut content);
        content
    }

    /// Lets the view restore the placeholders of `real`, which git's history holds at `path`. Checking out an old
    /// commit in the view then gives the real file its real values.
    pub fn allow_from_history(&self, path: &Path, real: &[u8]) {
        self.add_to_history(path, self.values_of(path, real, &self.restorable_spans(path, real)));
    }

    /// Nothing in a container or a protected file is ever restored.
    fn restorable_spans(&self, path: &Path, real: &[u8]) -> Vec<Span> {
        if Format::of(path, real).is_some() || self.is_protected_in_baseline(path) {
            Vec::new()
        } else {
            self.spans(path, real)
        }
    }

    /// The values behind `spans`. A weak one comes with each placeholder that it has ever had at `path`, since the
    /// shadow may hold any of them.
    pub(super) fn values_of(&self, path: &Path, real: &[u8], spans: &[Span]) -> Vec<Arc<Value>> {
        let (contents, mut seen, mut values) = (self.store.cached(), FxHashSet::default(), Vec::new());
        for span in spans {
            let key = naming::key(&self.store, path, span, Source::Rules);
            let earlier = seen.insert(key).then(|| contents.bindings.of(key)).into_iter().flatten();
            for placeholder in
                earlier.map(|(_, it)| it).filter(|it| **it != *span.placeholder).chain([&*span.placeholder])
            {
                let secret = Secret::new(&real[span.start as usize..span.end() as usize]);
                let span = Span { placeholder: placeholder.into(), ..span.clone() };
                values.push(Arc::new(Value { quiet: true, ..restorable::value(&self.store, path, &span, secret) }));
            }
        }
        values
    }

    /// Finds the password in `older` that the user has changed to `value` in `newer`: one of the same length, after the same
    /// text, that `newer` no longer holds. Returns the offset of `value`, and that password.
    pub fn changed_password<'a>(
        &self,
        path: &Path,
        older: &'a [u8],
        newer: &[u8],
        value: &[u8],
    ) -> Option<(usize, &'a [u8])> {
        let [at] = newer.find_iter(value).collect::<Vec<_>>()[..] else { return None };
        // The line before is compared too, since it often says whose password this is.
        let lead = |text: &[u8]| text.rsplitn_str(3, "\n").take(2).map(<[u8]>::to_vec).collect::<Vec<_>>();
        let spans = self.spans(path, older);
        let weak = spans.iter().filter(|span| !span.strong && span.placeholder.len() == value.len());
        let mut alike = weak.filter(|span| lead(&older[..span.start as usize]) == lead(&newer[..at]));
        let span = alike.next().filter(|_| alike.next().is_none())?;
        Some((at, &older[span.start as usize..span.end() as usize])).filter(|(_, old)| !newer.contains_str(old))
    }

    /// Puts real values back into `view`: those of the contents in `from`, of which the first wins, then the store's.
    pub fn restore(&self, path: &Path, view: &[u8], from: &[(&Path, &[u8])]) -> Result<Restored> {
        let fail = || format!("cannot restore the values of {}", shown(path));
        let mut values = self.history_of(path);
        let contents = self.store.current().context(fail)?;
        let record = contents.at(path);
        values.extend(contents.resolve(&record.restorable));
        drop(contents);
        let sources: Vec<_> =
            from.iter().rev().map(|(path, real)| (path, real, self.restorable_spans(path, real))).collect();
        values.extend(sources.iter().flat_map(|(path, real, spans)| self.values_of(path, real, spans)));
        let (restorable, mut exceptions) = (Restorable::new(values).context(fail)?, Exceptions(record.exceptions));
        for (_, real, spans) in &sources {
            let mut shown = real.to_vec();
            overlay(spans, 0, &mut shown);
            let is_masked = |start: u64| !overlapping(spans, start..start + 1).is_empty();
            let seen =
                restorable.sightings(&shown, 0).map(|it| (is_masked(it.start), it)).map(|(masked, it)| (it, masked));
            exceptions.learn(&Vec::from_iter(seen));
        }

        let mut restored = Restored { bytes: view.to_vec(), values: Vec::new() };
        for found in restorable.sightings(view, 0).filter(|found| exceptions.allow(found)) {
            let secret = &found.value.secret;
            restored.bytes[found.start as usize..][..secret.expose().len()].copy_from_slice(secret.expose());
            restored.values.push(secret.clone());
        }
        Ok(restored)
    }
}
