//! Stored values that are no longer in their file.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use aho_corasick::AhoCorasick;
use bstr::ByteSlice;
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Decision, Item, Subject, displayed, short_id};
use crate::backing::{Io, Stat, present};
use crate::error::{Context, Result};
use crate::mask::Masker;
use crate::policy::paths::Cover;
use crate::secret::Secret;
use crate::store::{Key, Record, TextId, Value, ValueId};
use crate::text::{count, shown};

/// The values of a larger file are taken to be still in it.
const LIMIT: u64 = 256 << 20;

const MOST_DETAILS: usize = 20;

/// The values that have left one file.
pub(super) struct Left {
    path: PathBuf,
    values: Vec<Arc<Value>>,
}

/// A stored value and the paths that may hold it.
struct Holding {
    value: Arc<Value>,
    paths: Vec<PathBuf>,
    /// A file whose other names are not known holds it too.
    linked: bool,
}

fn holdings(masker: &Masker) -> Result<Vec<Holding>> {
    let contents = masker.store.current().context(|| "cannot read the store")?;
    let mut all: BTreeMap<ValueId, Holding> = BTreeMap::new();
    for (key, record) in &contents.files {
        for value in contents.resolve(&record.restorable) {
            let holding = all.entry(value.id).or_insert(Holding { value, paths: Vec::new(), linked: false });
            match key {
                Key::Path(path) => holding.paths.push(path.clone()),
                Key::Inode(_) => holding.linked = true,
            }
        }
    }
    Ok(all.into_values().collect())
}

/// A file whose last change is this recent could change again with no new time to show it.
const TIME_GRAIN: Duration = Duration::from_millis(50);

/// The content of the regular file at `path`, if there is one.
fn content(masker: &Masker, path: &Path) -> Io<Option<(Secret, Stat)>> {
    let stat = present(masker.tree().stat(path))?.filter(Stat::is_file);
    stat.map(|stat| Ok((Secret::new(masker.tree().read(path, LIMIT)?), stat))).transpose()
}

/// The ids of those `values` that occur in any of `texts`.
fn occurring<'a>(values: &[Arc<Value>], texts: impl IntoIterator<Item = &'a [u8]>) -> FxHashSet<ValueId> {
    let mut by_secret: FxHashMap<&[u8], Vec<ValueId>> = FxHashMap::default();
    values.iter().for_each(|value| by_secret.entry(value.secret.expose()).or_default().push(value.id));
    let Ok(search) = AhoCorasick::new(by_secret.keys()) else { return values.iter().map(|value| value.id).collect() };
    let mut ids: Vec<Vec<ValueId>> = by_secret.into_values().collect();
    let found = texts.into_iter().flat_map(|text| search.find_overlapping_iter(text));
    found.flat_map(|found| std::mem::take(&mut ids[found.pattern()])).collect()
}

/// The restorable values of `path` that its file does not hold, or `None` if it has no file. The answer is kept in the
/// store, so that a file is read again only after it has changed.
fn missing_from(masker: &Masker, path: &Path) -> Io<Option<FxHashSet<ValueId>>> {
    let Some(stat) = present(masker.tree().stat(path))?.filter(Stat::is_file) else { return Ok(None) };
    let record = masker.store.cached().at(path);
    if let Some((_, missing)) = record.missing.filter(|(stamp, _)| *stamp == stat.stamp()) {
        return Ok(Some(missing.into_iter().collect()));
    }
    let settled = jiff::Timestamp::now() - TIME_GRAIN;
    let Some((content, stat)) = content(masker, path)? else { return Ok(None) };
    let (content, values) = (content.expose(), masker.store.cached().resolve(&record.restorable));
    // A weak value may stand in the file by chance, so only a masked occurrence counts.
    let held = match masker.masks() && masker.protected.verdict(path, false).unscanned.is_none() {
        true => occurring(
            &values,
            masker.spans(path, content).iter().map(|it| &content[it.start as usize..it.end() as usize]),
        ),
        false => occurring(&values, [content]),
    };
    let missing: Vec<ValueId> = record.restorable.into_iter().filter(|id| !held.contains(id)).collect();
    if i128::from(stat.stamp().ctime) < settled.as_nanosecond() {
        // If this cannot be stored, the file is simply read again next time.
        let _ = masker.store.update(|contents, batch| {
            batch.file(
                contents,
                path.into(),
                Record { missing: Some((stat.stamp(), missing.clone())), ..contents.at(path) },
            )
        });
    }
    Ok(Some(missing.into_iter().collect()))
}

pub(super) fn pending(masker: &Masker) -> Result<Vec<Item>> {
    let mut files: FxHashMap<PathBuf, Io<Option<FxHashSet<ValueId>>>> = FxHashMap::default();
    let mut by_path: BTreeMap<PathBuf, Vec<Arc<Value>>> = BTreeMap::new();
    for Holding { value, mut paths, .. } in holdings(masker)? {
        // The values in a private copy are the agent's own.
        if value.quiet || masker.protected.verdict(&value.origin, false).cover != Cover::Visible {
            continue;
        }
        paths.sort_by_key(|path| (*path != value.origin, path.clone()));
        let (mut existing, mut found) = (None, false);
        for path in &paths {
            match files.entry(path.clone()).or_insert_with(|| missing_from(masker, path)) {
                Ok(None) => {}
                Ok(Some(missing)) => {
                    found |= !missing.contains(&value.id);
                    existing = existing.or(Some(path));
                }
                Err(_) => found = true,
            }
        }
        if !found {
            by_path.entry(existing.unwrap_or(&value.origin).clone()).or_default().push(value);
        }
    }
    Ok(by_path.into_iter().map(|(path, values)| item(masker, Left::new(masker, path, values))).collect())
}

fn item(masker: &Masker, left: Left) -> Item {
    let describe = |value: &Arc<Value>| {
        let text = text_of(masker, value);
        let line = text.lines().find(|line| line.contains_str(&value.placeholder)).unwrap_or(&value.placeholder);
        let at = line.find(&value.placeholder).unwrap_or(0);
        let near = &line[at.saturating_sub(60)..line.len().min(at + 60)];
        format!(
            "- {} ({}, stored {})",
            displayed(masker, near.trim_ascii()),
            shown(&*value.rule),
            value.time.strftime("%F %R UTC")
        )
    };
    let mut details: Vec<String> = left.values.iter().take(MOST_DETAILS).map(describe).collect();
    details
        .extend((left.values.len() > MOST_DETAILS).then(|| format!("and {} more", left.values.len() - MOST_DETAILS)));
    Item {
        id: short_id(left.values.iter().fold(0, |all, value| all ^ value.id.0)),
        kind: "value",
        path: shown(&left.path),
        summary: format!("{} left the file", count(left.values.len(), "value")),
        details,
        decisions: [Decision::Restore, Decision::Prune],
        subject: Subject::Left(left),
    }
}

fn text_of(masker: &Masker, value: &Value) -> Vec<u8> {
    masker.store.cached().texts.get(&value.text).cloned().unwrap_or_else(|| [&value.placeholder[..], b"\n"].concat())
}

impl Left {
    /// Keeps the values in the order in which they were stored and stood, each secret in each place once.
    fn new(masker: &Masker, path: PathBuf, mut values: Vec<Arc<Value>>) -> Self {
        let mut first_stored: FxHashMap<TextId, jiff::Timestamp> = FxHashMap::default();
        for value in &values {
            first_stored.entry(value.text).and_modify(|time| *time = value.time.min(*time)).or_insert(value.time);
        }
        let contents = masker.store.cached();
        let place = |value: &Value| contents.texts.get(&value.text).and_then(|text| text.find(&value.placeholder));
        values.sort_by_cached_key(|value| (first_stored[&value.text], value.text, place(value)));
        Self { path, values }
    }

    /// Puts each value back where it was, as nearly as the file still allows.
    pub fn restore(&self, masker: &Masker) -> Result<String> {
        let (tree, fail) = (masker.tree(), || format!("cannot restore {}", shown(&self.path)));
        let _lock = masker.store.lock_all_files().context(fail)?;
        let stat = present(tree.stat(&self.path)).context(fail)?;
        let mut content = present(tree.read(&self.path, LIMIT)).context(fail)?.unwrap_or_default();
        let contents = masker.store.current().context(fail)?;
        let record = contents.at(&self.path);
        let restorable = contents.resolve(&record.restorable);
        drop(contents);

        let mut placed: FxHashSet<ValueId> = FxHashSet::default();
        let latest_whole = self.values.iter().rev().find(|value| value.whole);
        if let Some(latest) = latest_whole.filter(|_| content.trim_ascii().is_empty()) {
            content = real_text(&text_of(masker, latest), latest, &restorable);
            placed.extend(
                self.values.iter().filter(|value| content.contains_str(value.secret.expose())).map(|value| value.id),
            );
        }
        for value in self.values.iter().filter(|value| !placed.contains(&value.id)) {
            let text = text_of(masker, value);
            content = put_back(&content, value, &text, &real_text(&text, value, &restorable));
        }
        let mode = stat.map(|stat| stat.permissions()).or(record.holder.map(|(_, mode)| mode)).unwrap_or(0o600);
        tree.replace(&self.path, Secret::new(content).expose(), mode).context(fail)?;
        Ok(format!("restored {} to {}", count(self.values.len(), "value"), shown(&self.path)))
    }

    pub fn prune(&self, masker: &Masker) -> Result<String> {
        let ids: FxHashSet<ValueId> = self.values.iter().map(|value| value.id).collect();
        let (linked, free): (Vec<Holding>, Vec<Holding>) =
            holdings(masker)?.into_iter().filter(|held| ids.contains(&held.value.id)).partition(|held| held.linked);
        // Under another name, a file may still hold such a value with nothing else to mask it.
        let quiet = |held: &Holding| Arc::new(Value { quiet: true, ..Value::clone(&held.value) });
        let fail = || "cannot write to the store";
        masker.store.update(|_, batch| linked.iter().for_each(|held| batch.value(quiet(held)))).context(fail)?;
        masker.store.forget(&free.iter().map(|held| held.value.id).collect()).context(fail)?;
        Ok(format!("forgot {} of {}", count(ids.len(), "value"), shown(&self.path)))
    }
}

/// A stored text with its values back in it. Those that were stored with `value` win.
fn real_text(text: &[u8], value: &Value, restorable: &[Arc<Value>]) -> Vec<u8> {
    let (together, others): (Vec<&Arc<Value>>, Vec<&Arc<Value>>) =
        restorable.iter().rev().partition(|other| other.text == value.text);
    let all = [value].into_iter().chain(together.into_iter().chain(others).map(AsRef::as_ref));
    all.fold(text.to_vec(), |text, value| text.replace(&value.placeholder, value.secret.expose()))
}

/// `content` with `value` in it again. `masked` and `real` are the text that it stood in.
fn put_back(content: &[u8], value: &Value, masked: &[u8], real: &[u8]) -> Vec<u8> {
    if content.contains_str(&value.placeholder) {
        return content.replace(&value.placeholder, value.secret.expose());
    }
    let at = masked.find(&value.placeholder).unwrap_or(0);
    let start = masked[..at].rfind_byte(b'\n').map_or(0, |end| end + 1);
    let line = real[start..].lines_with_terminator().next().unwrap_or_default();
    let mut lines: Vec<&[u8]> = content.lines_with_terminator().collect();
    if lines.iter().any(|other| other.trim_ascii_end() == line.trim_ascii_end()) {
        return content.to_vec();
    }
    // After the nearest line above it that is still there, and just once.
    let only = |wanted: &[u8]| {
        let mut same = lines.iter().enumerate().filter(|(_, other)| other.trim_ascii_end() == wanted.trim_ascii_end());
        same.next().filter(|_| same.next().is_none()).map(|(index, _)| index + 1)
    };
    let above: Vec<&[u8]> = real[..start].lines_with_terminator().collect();
    let after = above.into_iter().rev().find_map(only);
    // A line that begins as its own did, and is new, holds what was put in the value's place.
    let key = &real[start..at];
    let is_stand_in = |other: &&[u8]| {
        !key.trim_ascii().is_empty()
            && other.starts_with(key)
            && !real.lines().any(|old| old == other.trim_end_with(|c| c == '\r' || c == '\n'))
    };
    let stand_in = lines.iter().skip(after.unwrap_or(0)).position(is_stand_in).map(|index| index + after.unwrap_or(0));
    match stand_in {
        Some(index) => lines[index] = line,
        None => lines.insert(after.unwrap_or(if value.whole && start == 0 { 0 } else { lines.len() }), line),
    }
    let last = lines.len() - 1;
    let ended = |(index, line): (usize, &&[u8])| {
        [*line, if index == last || line.ends_with(b"\n") { &b""[..] } else { b"\n" }].concat()
    };
    lines.iter().enumerate().flat_map(ended).collect()
}

/// Forgets the values that are still in their files and that the rules mask without the store. Returns how many.
pub(crate) fn prune_unneeded(masker: &Masker) -> Result<usize> {
    let _lock = masker.store.lock_all_files().context(|| "cannot lock the store")?;
    let rules = masker.known.engine().with_known(&[]);
    let holdings = holdings(masker)?;
    let (mut held, mut needed) = (FxHashSet::default(), FxHashSet::default());
    for path in holdings.iter().flat_map(|holding| &holding.paths).collect::<FxHashSet<_>>() {
        let restorable = masker.store.cached().at(path).restorable;
        let values = masker.store.cached().resolve(&restorable);
        match content(masker, path) {
            Ok(None) => {}
            Ok(Some((real, _))) => {
                let mut masked = real.expose().to_vec();
                crate::detect::apply(&rules.scan(path, real.expose()), &mut masked);
                held.extend(occurring(&values, [real.expose()]));
                needed.extend(occurring(&values, [Secret::new(masked).expose()]));
            }
            Err(_) => needed.extend(restorable),
        }
    }
    let is_unneeded =
        |it: &&Holding| (it.value.quiet || held.contains(&it.value.id)) && !it.linked && !needed.contains(&it.value.id);
    let unneeded: FxHashSet<ValueId> = holdings.iter().filter(is_unneeded).map(|holding| holding.value.id).collect();
    masker.store.forget(&unneeded).context(|| "cannot write to the store")?;
    Ok(unneeded.len())
}
