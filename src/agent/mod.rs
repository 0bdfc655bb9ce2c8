//! An agent's own directories, such as `~/.claude`, as a sandbox has them.
//!
//! The real directories are never in a sandbox. They hold sockets of processes that run outside, other projects'
//! secrets, and settings that run commands when the agent next starts without veilfs. The agent gets directories of the
//! same names in its private home, and its profile lists what crosses between the two:
//!
//! - *Settings* are copied in, masked, at each start ([`settings`]). The agent's changes to them stay its own until the
//!   user accepts them in `review` ([`changes`]).
//! - This project's *conversations* are copied in, masked, and what the agent adds is carried out ([`conversations`]).
//! - The *login* is kept the same on both sides by the sandbox's host. Where it shares a file with other things, only
//!   some of that file's [`keys`] cross.
//!
//! Nothing else crosses, so the agent's databases, daemons and caches are its own. [`copies`] records what each copy
//! started as, and [`note`] is what the agent is told about veilfs.

pub(crate) mod changes;
mod conversations;
mod copies;
pub(crate) mod keys;
pub(crate) mod listing;
mod masking;
pub(crate) mod note;
mod settings;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::error::{Context, Result};
use crate::mask::Masker;
use crate::policy::places::Places;
use crate::policy::sandbox::{Dir, Profile};
use crate::project::Project;
use crate::text::shown;
use copies::Copies;

/// The directory of a private home that holds the agent's version of whatever lies outside the user's home.
const ELSEWHERE: &str = ".veilfs-elsewhere";

/// One of an agent's directories on this machine.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Spot {
    pub real: PathBuf,
    /// The agent's version, relative to its private home.
    pub own: PathBuf,
    pub rules: Dir,
}

impl Spot {
    /// The directories of `profile`, but for those that the view serves or that the policy shares as they are.
    pub fn all(project: &Project, profile: &Profile, places: &Places) -> Vec<Self> {
        let shared = [&profile.write, &project.policy.sandbox.write];
        let shared: Vec<_> = shared.into_iter().flat_map(|list| places.expand_all(list)).collect();
        Self::of(profile, places)
            .filter(|it| !shared.contains(&it.real) && !it.real.starts_with(&project.root))
            .collect()
    }

    /// Every directory that `profile` lists.
    pub fn of(profile: &Profile, places: &Places) -> impl Iterator<Item = Self> {
        Dir::joined(&profile.dirs, |path| places.expand(path)).into_iter().map(|(real, rules)| {
            let below = real.strip_prefix(&places.real_home).or_else(|_| real.strip_prefix(&places.home));
            let elsewhere = || Path::new(ELSEWHERE).join(real.strip_prefix("/").unwrap_or(&real));
            Self { own: below.map_or_else(|_| elsewhere(), Path::to_owned), real, rules }
        })
    }

    /// Whether this is the user's home directory itself, of which only the listed files are the agent's.
    pub fn is_home(&self) -> bool {
        self.own.as_os_str().is_empty()
    }

    /// The user's directory, or for the home itself, the agent's files in it.
    pub fn real_paths(&self) -> Vec<PathBuf> {
        if !self.is_home() {
            return vec![self.real.clone()];
        }
        let settings = listing::real_entries(&self.real, &self.rules.settings);
        settings.iter().chain(self.rules.logins.keys()).map(|file| self.real.join(file)).collect()
    }

    pub fn is_outside_home(&self) -> bool {
        self.own.starts_with(ELSEWHERE)
    }

    /// The path of `file` in this directory, as the user would write it.
    fn name_of(&self, file: &Path) -> PathBuf {
        if self.is_outside_home() { self.real.join(file) } else { Path::new("~").join(&self.own).join(file) }
    }
}

/// An agent's directories during one run.
pub(crate) struct Visit {
    masker: Arc<Masker>,
    home: String,
    /// Each run holds a shared lock on this file.
    _running: File,
}

impl Visit {
    /// Brings the copies in the private home called `home` up to date.
    pub fn start(masker: Arc<Masker>, home: String, spots: Vec<Spot>) -> Result<Self> {
        let mut copies = Copies::open(&masker, &home)?;
        let file = masker.project.state.subdir("agents")?.join(format!("{home}.running"));
        let running = File::create(&file).context(|| format!("cannot create {}", shown(&file)))?;
        let is_alone = running.try_lock().is_ok();
        running.lock_shared().context(|| format!("cannot lock {}", shown(&file)))?;
        let note = note::text(&masker.project);
        for spot in &spots {
            settings::bring_in(&mut copies, spot, &note)?;
            // A run that was killed has not carried its conversations out.
            conversations::carry_out(&mut copies, spot)?;
            conversations::bring_in(&mut copies, spot, is_alone)?;
        }
        copies.record.spots = spots;
        copies.save()?;
        drop(copies);
        Ok(Self { masker, home, _running: running })
    }

    /// Carries out what the agent has added to its conversations.
    pub fn finish(self) -> Result<()> {
        let mut copies = Copies::open(&self.masker, &self.home)?;
        for spot in copies.record.spots.clone() {
            conversations::carry_out(&mut copies, &spot)?;
        }
        copies.save()
    }
}
