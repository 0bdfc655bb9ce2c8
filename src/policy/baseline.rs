//! Reads and writes the record of the project's baseline: the findings that the user has accepted as no secrets.
//!
//! The record is the file `baseline` in the state directory. It has the user's own decisions, and those that came from the
//! team's file when the user last trusted that. The latter count only while the team's file stays as it was.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::source::policy_dirs;
use super::{Policy, floor};
use crate::backing;
use crate::detect::Accepted;
use crate::error::{Context, Error, Result};
use crate::state::{self, State};
use crate::text::shown;

/// The name of the file in which a team shares its baseline.
pub(crate) const TEAM_FILE: &str = "veilfs.baseline";

const VERSION: u32 = 1;
const MAX_SIZE: u64 = 16 << 20;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Record {
    version: u32,
    pub own: Accepted,
    pub team: Accepted,
    /// What [`TeamFile::digest`] was when the user trusted the team's file.
    pub trusted: Option<String>,
}

pub(super) fn record_file(state: &State) -> PathBuf {
    state.dir().join("baseline")
}

impl Record {
    /// The record in `state`, if there is one that can be read.
    pub fn read(state: &State) -> Option<Self> {
        let file = record_file(state);
        let record = match backing::read_following_links(&file, MAX_SIZE) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => return None,
            read => read.ok().and_then(|text| serde_json::from_slice::<Self>(&text).ok()),
        };
        let record = record.filter(|record| record.version == VERSION);
        if record.is_none() {
            tracing::warn!("{} cannot be read, so its findings are masked again; run `veilfs baseline`", shown(&file));
        }
        record.filter(|_| state.has_own_approvals())
    }

    /// The record of the project at `root`, without the team's part if that is no longer trusted. Returns too whether
    /// the team's file waits for trust.
    pub fn load(root: &Path, state: &State) -> (Self, bool) {
        let mut record = Self::read(state).unwrap_or_default();
        let digest = TeamFile::read(root).map(|team| team.map(|team| team.digest()));
        let is_trusted = digest.as_ref().is_ok_and(|digest| *digest == record.trusted);
        if !is_trusted {
            (record.team, record.trusted) = Default::default();
        }
        (record, !is_trusted && !matches!(digest, Ok(None)))
    }

    pub fn save(&mut self, state: &State) -> Result<()> {
        self.version = VERSION;
        state.create()?;
        let (file, text) = (record_file(state), serde_json::to_vec(self).context(|| "cannot write JSON")?);
        backing::replace(&file, &text, 0o600).context(|| format!("cannot write {}", shown(&file)))
    }

    /// The user's own decisions and the team's, together.
    pub fn accepted(&self) -> Accepted {
        let mut all = self.own.clone();
        self.team.iter().for_each(|(path, values)| all.entry(path.clone()).or_default().extend(values));
        all
    }
}

impl Policy {
    pub fn set_baseline(&mut self, accepted: Accepted) {
        self.redact.baseline = Arc::new(accepted);
        self.paths.baseline = self.redact.baseline.clone();
    }

    /// Whether the project has a policy of its own, or is given one.
    pub fn has_project_file(&self) -> bool {
        // The first source is the user's config.
        self.sources.iter().skip(1).any(|source| source.text.is_some())
    }

    /// Whether the emptied file at `path` starts with its content, less the secrets.
    pub fn shows_content(&self, path: &Path) -> bool {
        self.shows_keys(path) || self.paths.verdict(path, false).in_baseline
    }

    /// Applies the baselines of the project at `root` and of the directories above it in its repository, from every work
    /// tree.
    pub fn load_baseline(&mut self, root: &Path, state: &State) -> Result<()> {
        let mut accepted = Accepted::new();
        for dir in policy_dirs(root) {
            let (own, prefix) = (if dir == root { state.clone() } else { State::of(dir)? }, root.strip_prefix(dir));
            let mut waits = true;
            for state in state::of_other_work_trees(dir).iter().chain([&own]) {
                let (record, waits_there) = Record::load(dir, state);
                waits &= waits_there;
                for (path, values) in record.accepted() {
                    if let Ok(inside) = prefix.clone().and_then(|prefix| path.strip_prefix(prefix)) {
                        accepted.entry(inside.into()).or_default().extend(values);
                    }
                }
            }
            if waits {
                let file = shown(dir.join(TEAM_FILE));
                self.ignored.push(format!("ignoring {file}; read the file, then run `veilfs trust` beside it"));
            }
        }
        if !accepted.is_empty() && self.floor.closes("baseline") {
            self.ignored.push(format!("ignoring the baseline, since {} forbids it", floor::FILE));
        } else {
            self.set_baseline(accepted);
        }
        Ok(())
    }
}

/// The team's file. Each of its lines names one finding by a tag, and its path.
#[derive(Default)]
pub(crate) struct TeamFile(pub BTreeSet<(PathBuf, u64)>);

impl TeamFile {
    const HEADER: &str = "# Committed findings that are no secrets. `veilfs baseline --share` writes this file, and it applies after\n\
        # `veilfs trust`. A tag is the hash of a random value, or of the place of a guessable one.\n";

    pub fn read(root: &Path) -> Result<Option<Self>> {
        let file = root.join(TEAM_FILE);
        let fail = |cause: &dyn std::fmt::Display| Error::usage(format!("cannot read {}: {cause}", shown(&file)));
        let text = match backing::read_following_links(&file, MAX_SIZE) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(None),
            read => read.map_err(|cause| fail(&cause))?,
        };
        let text = String::from_utf8(text).ok().filter(|text| !text.contains('\0'));
        let text = text.ok_or_else(|| fail(&"it is not UTF-8 text; save it as UTF-8"))?;
        let lines = (1..).zip(
            text.trim_start_matches('\u{feff}')
                .replace("\r\n", "\n")
                .split(['\n', '\r'])
                .map(|line| line.trim().to_owned())
                .collect::<Vec<_>>(),
        );
        let entry = |(number, line): (usize, String)| {
            let parts = line.split_once(char::is_whitespace).filter(|(tag, _)| tag.len() == 16);
            let entry = parts.and_then(|(tag, path)| Some((path.trim().into(), u64::from_str_radix(tag, 16).ok()?)));
            entry.ok_or_else(|| {
                fail(&format!("line {number} is not a tag and a path; mend it, or run `veilfs baseline --share`"))
            })
        };
        let entries = lines.filter(|(_, line)| !line.is_empty() && !line.starts_with('#')).map(entry);
        entries.collect::<Result<_>>().map(|entries| Some(Self(entries)))
    }

    fn lines(&self) -> String {
        self.0.iter().map(|(path, tag)| format!("{tag:016x}  {}\n", path.display())).collect()
    }

    /// A hash of the entries. Comments, order and line ends do not count.
    pub fn digest(&self) -> String {
        blake3::hash(self.lines().as_bytes()).to_string()
    }

    pub fn write(&self, root: &Path) -> Result<()> {
        let (file, text) = (root.join(TEAM_FILE), Self::HEADER.to_owned() + &self.lines());
        backing::replace(&file, text.as_bytes(), 0o644).context(|| format!("cannot write {}", shown(&file)))
    }
}
