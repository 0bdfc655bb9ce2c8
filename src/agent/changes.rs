//! The agent's changes to its settings, which `review` accepts or discards.

use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use bstr::ByteSlice;
use similar::TextDiff;

use super::copies::{self, Copies, File};
use super::keys::{self, Flat, Keys};
use super::settings::{self, Setting, parse};
use super::{Spot, listing};
use crate::backing;
use crate::error::{Context, Error, Result};
use crate::mask::Masker;
use crate::text::{count, shown};

/// A listing shows this many lines of one change, and then says where the rest can be read.
const MAX_LINES: usize = 400;

/// What the agent has changed in one entry of its settings, such as a file or a plugin's directory.
pub(crate) struct Change {
    /// The entry as the user would write it.
    pub name: PathBuf,
    /// The changed files, each with a hash of the agent's version.
    pub files: Vec<(PathBuf, String)>,
    /// The differences, not yet masked or made safe to print.
    pub lines: Vec<Vec<u8>>,
    home: String,
    spot: Spot,
    entry: PathBuf,
}

/// The changes of every agent that has run in the project.
pub(crate) fn pending(masker: &Masker) -> Result<Vec<Change>> {
    let records = masker.project.state.dir().join("agents").read_dir().into_iter().flatten().flatten();
    let mut homes: Vec<_> =
        records.filter_map(|it| Some(it.file_name().to_str()?.strip_suffix(".json")?.to_owned())).collect();
    homes.sort();
    let changes = homes.iter().map(|home| of(&Copies::open(masker, home)?)).collect::<Result<Vec<_>>>()?;
    Ok(changes.into_iter().flatten().collect())
}

fn of(copies: &Copies) -> Result<Vec<Change>> {
    let mut changes = Vec::new();
    for spot in &copies.record.spots {
        for entry in settings::entries(copies, spot) {
            let (mut files, mut lines) = (Vec::new(), Vec::new());
            for path in listing::own_files(&copies.home, &spot.own, &entry) {
                let file = File { spot, path: &path, is_entry: path == entry };
                // One file that cannot be read must not keep the user from the others.
                match Edit::of(copies, file) {
                    Ok(None) => {}
                    Ok(Some(edit)) => {
                        lines.extend((lines.len() <= MAX_LINES).then(|| edit.lines(copies)).into_iter().flatten());
                        files.push((path.clone(), edit.hash()));
                    }
                    Err(cause) => tracing::warn!("cannot read the agent's {}: {cause}", shown(spot.name_of(&path))),
                }
            }
            if lines.len() > MAX_LINES {
                let (all, own) = (count(files.len(), "file"), shown(copies.home_path.join(&spot.own).join(&entry)));
                lines.truncate(MAX_LINES);
                lines.push(format!("NOT ALL IS SHOWN: read the changes to {all} in {own}").into_bytes());
            }
            if !files.is_empty() {
                let (name, home) = (spot.name_of(&entry), copies.home_name.to_owned());
                changes.push(Change { name, files, lines, home, spot: spot.clone(), entry });
            }
        }
    }
    Ok(changes)
}

impl Change {
    /// Writes the agent's changes to the user's files. If one of them cannot be merged, none is written.
    pub fn accept(&self, masker: &Masker) -> Result<String> {
        let copies = &mut Copies::open(masker, &self.home)?;
        let edits = self.edits(copies)?;
        let by_hand = |edit: &Edit, cause: io::Error| {
            let (name, own) = (shown(edit.setting.file.name()), shown(copies.home_path.join(edit.setting.file.own())));
            Error::failure(format!("cannot merge {name}: {cause}; merge {own} by hand, then discard it"))
        };
        let stamps = Vec::from_iter(edits.iter().map(|edit| edit.setting.file.real_stamp()));
        let merged = edits.iter().map(|edit| edit.accepted(copies).map_err(|cause| by_hand(edit, cause)));
        for ((edit, content), stamp) in edits.iter().zip(merged.collect::<Result<Vec<_>>>()?).zip(stamps) {
            let file = &edit.setting.file;
            let mut write = || {
                let mode = file.real().metadata().map_or(0o600, |real| real.permissions().mode());
                let mode = mode | if edit.is_executable { 0o100 } else { 0 };
                // The file may hold a login that an agent outside has just refreshed.
                backing::replace_if(&copies.destination(file)?, &content, mode, || file.real_stamp() == stamp)?;
                edit.reset(copies)
            };
            write().context(|| format!("cannot write {}", shown(file.name())))?;
        }
        copies.save()?;
        Ok(format!("merged the agent's changes into {}", shown(&self.name)))
    }

    pub fn discard(&self, masker: &Masker) -> Result<String> {
        let copies = &mut Copies::open(masker, &self.home)?;
        for edit in self.edits(copies)? {
            edit.reset(copies).context(|| format!("cannot reset the agent's {}", shown(edit.setting.file.name())))?;
        }
        copies.save()?;
        Ok(format!("discarded the agent's changes to {}", shown(&self.name)))
    }

    /// Reads the edits again, and fails unless they are still those that were listed.
    fn edits(&self, copies: &Copies) -> Result<Vec<Edit<'_>>> {
        let name = shown(&self.name);
        let read = self.files.iter().map(|(path, hash)| {
            let file = File { spot: &self.spot, path, is_entry: *path == self.entry };
            let edit = Edit::of(copies, file).context(|| format!("cannot read the agent's {name}"))?;
            let again = || Error::failure(format!("the agent has just changed {name} again; review it once more"));
            edit.filter(|edit| edit.hash() == *hash).ok_or_else(again)
        });
        read.collect()
    }
}

/// The agent's version of one file.
struct Edit<'a> {
    setting: Setting<'a>,
    own: Vec<u8>,
    is_executable: bool,
    /// For a file that also holds the login, the keys that are reviewed, as they were given and as they are now.
    keys: Option<(Flat, Flat)>,
}

impl<'a> Edit<'a> {
    fn of(copies: &Copies, file: File<'a>) -> io::Result<Option<Self>> {
        if copies.is_untouched(&file) {
            return Ok(None);
        }
        let (setting, given) = (Setting::of(File { ..file })?, copies.given(&file));
        let Some(mut own) = setting.agents(copies)?.filter(|own| given.is_none_or(|given| !given.is(own))) else {
            return Ok(None);
        };
        let mut keys = None;
        if setting.login.is_some() {
            let (before, after) = (given.and_then(|given| given.text.as_deref()).unwrap_or_default(), &own);
            let [before, after] = [reviewed(file.spot, before.as_bytes())?, reviewed(file.spot, after)?];
            if before == after {
                return Ok(None);
            }
            own = keys::to_json(&after);
            keys = Some((before, after));
        }
        let is_executable = copies.home.stat(&file.own())?.mode & 0o100 != 0;
        Ok(Some(Self { setting, own, is_executable, keys }))
    }

    fn hash(&self) -> String {
        copies::hash(&[&self.own[..], &[self.is_executable.into()]].concat())
    }

    /// What accepting would change in the user's file, as a unified diff.
    fn lines(&self, copies: &Copies) -> Vec<Vec<u8>> {
        let now = self.setting.masked(copies).ok().flatten();
        let state = match &now {
            None if self.is_executable => " (new, executable)",
            None => " (new)",
            Some(_) => "",
        };
        let now = now.unwrap_or_default();
        let (before, after, conflict) = match (&self.keys, self.setting.merged(copies, &self.own, &now)) {
            (Some((before, _)), _) => (keys::to_json(before), self.own.clone(), ""),
            (None, Some(merged)) => (now, merged, ""),
            (None, None) => (now, self.own.clone(), " (you have changed it too)"),
        };
        let mut lines = vec![format!("{}{state}{conflict}", self.setting.file.name().display()).into_bytes()];
        if after.contains(&0) {
            lines.push(format!("  {} of binary data", count(after.len(), "byte")).into_bytes());
            return lines;
        }
        let diff = TextDiff::configure().timeout(std::time::Duration::from_secs(1)).diff_lines(&before[..], &after[..]);
        let changes =
            diff.grouped_ops(2).into_iter().flatten().flat_map(|op| diff.iter_changes(&op).collect::<Vec<_>>());
        lines.extend(changes.take(MAX_LINES + 1).map(|it| [format!("{} ", it.tag()).as_bytes(), it.value()].concat()));
        lines
    }

    /// The user's file with this edit in it, and with its real values.
    fn accepted(&self, copies: &Copies) -> io::Result<Vec<u8>> {
        let Self { setting, .. } = self;
        let (real, now) = (setting.users(copies)?.unwrap_or_default(), setting.masked(copies)?.unwrap_or_default());
        let merged = match &self.keys {
            Some((before, after)) => {
                let mut merged = parse(&now)?;
                keys::apply(&mut merged, before, after);
                keys::to_json(&merged)
            }
            None => {
                setting.merged(copies, &self.own, &now).ok_or_else(|| io::Error::other("you have changed it too"))?
            }
        };
        let restored = copies.restore(&setting.file, &merged, &real)?;
        let placeholders = |text: &[u8]| text.find_iter("REDACTED").count();
        if real != now && placeholders(&restored) > placeholders(&real) {
            return Err(io::Error::other("it holds a placeholder whose value is not in your file"));
        }
        if self.keys.is_none() {
            return Ok(restored);
        }
        let mut whole = parse(&setting.file.read_real()?.unwrap_or_default())?;
        keys::apply(&mut whole, &parse(&real)?, &parse(&restored)?);
        Ok(keys::to_json(&whole))
    }

    /// Takes this edit out of the agent's copy, and brings the copy up to date.
    fn reset(&self, copies: &mut Copies) -> io::Result<()> {
        let mut rest = None;
        if let Some((before, after)) = &self.keys {
            let mut own = parse(&self.setting.agents(copies)?.unwrap_or_default())?;
            keys::apply(&mut own, after, before);
            rest = Some(keys::to_json(&own));
        }
        self.setting.give(copies, rest.as_deref(), None)?;
        self.setting.refresh(copies, None)
    }
}

/// The keys of `content` whose changes are offered to the user. The others are the agent's own bookkeeping.
fn reviewed(spot: &Spot, content: &[u8]) -> io::Result<Flat> {
    let (keys, mut flat) = (Keys::new(&spot.rules.reviewed).map_err(io::Error::other)?, parse(content)?);
    flat.retain(|key, value| keys.has(key) && !matches!(value.to_string().as_str(), "{}" | "[]"));
    Ok(flat)
}

/// Whether `word`, which a shell may have expanded, is the path `name`.
pub(crate) fn is_named(name: &str, word: &str) -> bool {
    let below = name.strip_prefix("~/").zip(std::env::home_dir());
    below.is_some_and(|(below, home)| home.join(below) == Path::new(word))
}
