//! Tells the masker about secrets that only git has: those in old versions of files, and the logins in remotes' URLs.

use rustc_hash::FxHashMap;

use super::Exporter;
use crate::error::Result;
use crate::git::format::Placed;
use crate::git::repo::Found;
use crate::git::state::Fact;
use crate::secret::Secret;

impl Exporter<'_> {
    /// Reads the id map's new lines, and tells the masker what earlier and other sessions found in the history.
    pub fn catch_up(&mut self) -> Result<()> {
        let news = self.id_map.refresh()?;
        let withheld = news.iter().filter_map(|fact| if let Fact::Withheld(path) = fact { Some(path) } else { None });
        self.masking.withheld.write().extend(withheld.cloned());
        let sources = news.iter().filter_map(|fact| match fact {
            Fact::Source(path, id) if !self.masking.is_ordinary(path) => Some((path.clone(), *id)),
            _ => None,
        });
        self.learn_from(&sources.collect::<Vec<_>>())?;
        for fact in news {
            let (path, content) = match fact {
                Fact::Values(path, id, _) if self.masking.shows(&path) => match self.real.objects.find(id)? {
                    Found::Object(blob) => (path, blob.data),
                    _ => continue,
                },
                Fact::Unmasked(path, id) => (path, self.masking.recall(id)?),
                _ => continue,
            };
            self.masking.allow(&path, &content);
        }
        Ok(())
    }

    /// Makes the strong values in these protected blobs known values, so that they are masked wherever else they occur.
    pub(super) fn learn_from(&mut self, blobs: &[Placed]) -> Result<()> {
        if blobs.is_empty() {
            return Ok(());
        }
        let engine = self.masking.masker.known.engine();
        let mut values = FxHashMap::default();
        self.real.objects.stream(blobs, |(path, id), found| {
            let Found::Object(blob) = found else { return Ok(()) };
            let before = values.len();
            let found = engine.strong_values(&self.masking.in_project(path), &blob.data);
            values.extend(found.into_iter().map(|value| (blake3::hash(value.expose()), value)));
            if values.len() > before {
                self.id_map.add(Fact::Source(path.clone(), *id));
            }
            Ok(())
        })?;
        self.masking.masker.known.learn(values.into_values().collect());
        Ok(())
    }

    /// Makes the credentials in remotes' URLs known values.
    pub fn learn_credentials(&self) {
        let urls = self.real.config.0.iter().filter(|(key, _)| key.starts_with("remote.") && key.ends_with("url"));
        let secrets = urls.filter_map(|(_, url)| without_credentials(url).1).filter_map(|it| it.rsplit(':').next());
        self.masking.masker.known.learn(secrets.map(Secret::new).collect());
    }
}

/// Splits a URL into the URL without its login and query, and the login. Text that is no URL stays as it is.
pub(super) fn without_credentials(url: &str) -> (String, Option<&str>) {
    let Some((scheme, rest)) = url.split_once("://") else { return (url.into(), None) };
    let (login, place) = rest.rsplit_once('@').map_or((None, rest), |(login, place)| (Some(login), place));
    if scheme.contains("ssh") && login.is_some_and(|login| !login.contains(':')) {
        return (url.into(), None);
    }
    (format!("{scheme}://{}", place.split(['?', '#']).next().unwrap_or_default()), login)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_keeps_only_its_place() {
        for (url, plain, login) in [
            ("https://me:p@ss@example.com/a.git", "https://example.com/a.git", Some("me:p@ss")),
            ("https://word@example.com/a.git?key=1", "https://example.com/a.git", Some("word")),
            ("ssh://git@example.com/a.git", "ssh://git@example.com/a.git", None),
            ("git@example.com:a.git", "git@example.com:a.git", None),
        ] {
            assert_eq!(without_credentials(url), (plain.into(), login));
        }
    }
}
