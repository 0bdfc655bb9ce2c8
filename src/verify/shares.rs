//! Judges the files that a sandbox shares with the host, in which any secret at all is one too many.

use std::path::{Path, PathBuf};

use bstr::ByteSlice;

use super::secrets::Source;
use super::walk;
use crate::agent::keys::{self, Keys};
use crate::agent::{Spot, listing};
use crate::detect::Engine;
use crate::error::Result;
use crate::policy::Policy;
use crate::policy::paths::Cover;
use crate::policy::places::Places;
use crate::policy::sandbox::Profile;
use crate::project::Project;
use crate::secret::Secret;

pub(super) struct Shares<'a> {
    defaults: Policy,
    engine: Engine,
    places: &'a Places,
    /// The agent whose sandbox this is. Its own login is what its profile shares on purpose.
    profile: &'a Profile,
    /// The directories of which that agent has copies.
    spots: Vec<Spot>,
}

impl<'a> Shares<'a> {
    pub fn new(project: &Project, places: &'a Places, profile: &'a Profile) -> Result<Self> {
        let (defaults, spots) = (Policy::defaults()?, Spot::all(project, profile, places));
        Ok(Self { engine: defaults.redact.engine([0; 32])?, defaults, places, profile, spots })
    }

    /// Whether the user has this agent, which is taken to be so if a file of its login or settings exists.
    pub fn is_in_use(project: &Project, places: &Places, profile: &Profile) -> bool {
        let mut paths = Self::paths(places, profile);
        for Spot { real, rules, .. } in Spot::all(project, profile, places) {
            // Any other directory, such as `~/.agents`, is common to many agents.
            if !rules.logins.is_empty() || !rules.note.is_empty() || !rules.unmasked.is_empty() {
                let entries = listing::real_entries(&real, &rules.settings);
                paths.extend(entries.iter().chain(rules.logins.keys()).map(|entry| real.join(entry)));
            }
        }
        paths.iter().any(|path| path.is_file() || walk::files(path).next().is_some())
    }

    fn paths(places: &Places, profile: &Profile) -> Vec<PathBuf> {
        [&profile.write, &profile.sync].into_iter().flat_map(|list| places.expand_all(list)).collect()
    }

    /// Returns the parts of `got`, the agent's copy of `file`, that the profile leaves unmasked as the agent's login.
    fn login_in(&self, file: &Path, got: &[u8]) -> Vec<Secret> {
        let mut parts = Vec::new();
        for Spot { real, rules, .. } in &self.spots {
            let Ok(inside) = file.strip_prefix(real) else { continue };
            let login = rules.logins.get(inside).map_or(&[][..], Vec::as_slice);
            if login == ["*"] {
                return vec![Secret::new(got)];
            }
            let Ok(own) = Keys::new(&[login, &rules.unmasked].concat()) else { continue };
            for (_, value) in keys::from_file(file, got).iter().flatten().filter(|(key, _)| own.has(key)) {
                parts.extend(keys::strings(value).into_iter().map(Secret::new));
            }
        }
        parts
    }

    /// Whether a secret that a probe has found in `got` is the agent's login, which its profile shares on purpose.
    fn is_login(&self, file: &Path, got: &[u8], value: &Secret) -> bool {
        self.login_in(file, got).iter().any(|part| part.expose().contains_str(value.expose()))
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
            Cover::Hidden if self.login_in(file, got).is_empty() => values.push(Secret::new(got)),
            Cover::Emptied if !is_agents() => values.extend(self.engine.strong_values(name, got)),
            _ => {}
        }
        let real = Secret::new((!values.is_empty()).then(|| walk::read(file)).flatten().unwrap_or_default());
        values.iter().any(|value| real.expose().contains_str(value.expose()) && !self.is_login(file, got, value))
    }
}
