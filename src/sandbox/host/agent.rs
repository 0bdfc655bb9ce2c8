//! Looks after what an agent keeps outside the view during one run: its directories, its login, and the files that
//! would later run outside.

use std::collections::BTreeSet;
use std::path::PathBuf;

use super::hooks::{self, Hooks};
use super::login::Logins;
use super::{Places, Sandbox};
use crate::agent::{Spot, Visit};
use crate::error::Result;
use crate::policy::sandbox::Profile;
use crate::progress::Progress;

pub(super) struct Belongings<'a> {
    pub logins: Logins,
    visit: Option<Visit>,
    hooks: Vec<Hooks<'a>>,
    root: PathBuf,
}

impl<'a> Belongings<'a> {
    /// Call this before the command starts.
    pub fn bring_in(sandbox: &Sandbox, profile: &'a Profile, places: &Places) -> Result<Self> {
        let _progress = Progress::of("copying the agent's settings and conversations");
        let (project, home) = (sandbox.session.project(), &sandbox.private_home);
        let spots = Spot::all(project, profile, places);
        // The logins come first, because the time of a file decides between them, and copying settings changes it.
        let logins = Logins::start(&profile.sync, &spots, places, &project.state, home)?;
        let name = home.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let visit =
            (!spots.is_empty()).then(|| Visit::start(sandbox.session.masker().clone(), name, spots)).transpose()?;
        let hooks =
            sandbox.session.views().map(|view| Hooks::survey(view.project(), profile)).collect::<Result<_>>()?;
        Ok(Self { logins, visit, hooks, root: project.root.clone() })
    }

    /// Call this once the command has ended. It warns of what has changed.
    pub fn finish(self) {
        let _progress = Progress::of("carrying the agent's conversations out");
        self.logins.finish();
        if let Some(Err(error)) = self.visit.map(Visit::finish) {
            tracing::warn!("{error}; the agent's conversations are carried out at its next start");
        }
        let mut changed = BTreeSet::new();
        for hooks in &self.hooks {
            match hooks.changed() {
                Ok(files) => changed.extend(files),
                Err(error) => tracing::warn!("cannot tell whether hooks have changed: {error}"),
            }
        }
        if let Some(warning) = hooks::warning(&changed, &self.root) {
            tracing::warn!("{warning}");
        }
    }
}
