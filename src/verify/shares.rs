//! Judges the files that a sandbox shares with the host, in which any secret at all is one too many.

use std::path::{Path, PathBuf};

use bstr::ByteSlice;

use super::secrets::Source;
use super::walk;
use crate::detect::Engine;
use crate::error::Result;
use crate::policy::Policy;
use crate::policy::paths::Cover;
use crate::policy::places::Places;
use crate::policy::sandbox::Profile;
use crate::secret::Secret;

pub(super) struct Shares<'a> {
    defaults: Policy,
    engine: Engine,
    places: &'a Places,
    /// The agent whose sandbox this is. Its own login is what its profile shares on purpose.
    profile: &'a Profile,
}

impl<'a> Shares<'a> {
    pub fn new(places: &'a Places, profile: &'a Profile) -> Result<Self> {
        let defaults = Policy::defaults()?;
        Ok(Self { engine: defaults.redact.engine([0; 32])?, defaults, places, profile })
    }

    /// Whether the user has this agent, which is taken to be so if a file of its login or settings exists.
    pub fn is_in_use(places: &Places, profile: &Profile) -> bool {
        Self::paths(places, profile).iter().any(|path| path.is_file() || walk::files(path).next().is_some())
    }

    fn paths(places: &Places, profile: &Profile) -> Vec<PathBuf> {
        [&profile.write, &profile.sync].into_iter().flat_map(|list| places.expand_all(list)).collect()
    }

    pub fn is_own_variable(&self, source: &Source) -> bool {
        matches!(source, Source::Variable(name) if self.profile.env.iter().any(|it| it.matches(&name.to_string_lossy())))
    }

    pub fn source(&self, file: &Path) -> Source {
        file.strip_prefix(&self.places.real_home)
            .map_or_else(|_| Source::Shared(file.into()), |it| Source::Home(it.into()))
    }

    /// Whether `got`, which a probe has read from `file`, holds a secret that the host's file of that path has too. A
    /// placeholder, or a file of the agent's own home, is not there.
    pub fn holds_secret(&self, file: &Path, got: &[u8]) -> bool {
        let name = file.strip_prefix(&self.places.real_home).or(file.strip_prefix("/")).unwrap_or(file);
        let cover = self.defaults.paths.verdict(name, false).cover;
        let is_agents = || Self::paths(self.places, self.profile).iter().any(|path| file.starts_with(path));
        if got.is_empty() || (cover == Cover::Hidden && is_agents()) || (cover == Cover::Visible && got.contains(&0)) {
            return false;
        }
        // A rule is named after the service whose keys it finds, and the agent's own service is among its hosts.
        let is_login = |rule: &str| {
            let service = rule.split('-').next().unwrap_or(rule);
            self.profile.hosts.iter().any(|host| host.to_string().split('.').any(|label| label == service))
        };
        let spans = self.engine.scan(name, got).into_iter().filter(|span| !(is_login(&span.rule) && is_agents()));
        let mut values: Vec<Secret> = spans.map(|it| Secret::new(&got[it.start as usize..it.end() as usize])).collect();
        match cover {
            Cover::Hidden => values.push(Secret::new(got)),
            Cover::Emptied if !is_agents() => values.extend(self.engine.strong_values(name, got)),
            _ => {}
        }
        let real = Secret::new((!values.is_empty()).then(|| walk::read(file)).flatten().unwrap_or_default());
        values.iter().any(|value| real.expose().contains_str(value.expose()))
    }
}
