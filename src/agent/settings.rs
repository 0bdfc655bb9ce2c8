//! Gives the agent masked copies of the user's settings, and keeps the changes that it has made to earlier copies.
//!
//! Two things in a copy are no setting, and are set aside whenever it is read: the note on veilfs, and the keys of the
//! login where a file holds both.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use similar::TextMerge;

use super::copies::{Copies, File};
use super::keys::{self, Flat, Keys, LoginKeys};
use super::{Spot, listing, note};
use crate::error::Result;
use crate::text::shown;

/// The entries of `spot` that hold settings, on either side.
pub(super) fn entries(copies: &Copies, spot: &Spot) -> BTreeSet<PathBuf> {
    let rules = &spot.rules;
    let mut entries = listing::real_entries(&spot.real, &rules.settings);
    entries.extend(listing::own_entries(&copies.home, &spot.own, &rules.settings));
    entries.extend(rules.note.iter().chain(rules.logins.keys()).cloned());
    entries.retain(|entry| rules.logins.get(entry).is_none_or(|keys| keys != &["*"]));
    entries
}

pub(super) fn bring_in(copies: &mut Copies, spot: &Spot, note: &str) -> Result<()> {
    let has_text = |path: &&PathBuf| spot.real.join(path).metadata().is_ok_and(|found| found.len() > 0);
    let noted = spot.rules.note.iter().find(has_text).or(spot.rules.note.last());
    for entry in entries(copies, spot).into_iter().chain(spot.rules.caches.iter().cloned()) {
        let listing::RealFiles { mut files, links } = copies.real_files(spot, &entry);
        let is_link = |path: &Path| links.iter().any(|(link, _)| path.starts_with(link));
        // A copy goes when the user has removed its file.
        let is_gone =
            |path: &PathBuf| !spot.real.join(path).exists() && copies.record.files.contains_key(&spot.real.join(path));
        files.extend(listing::own_files(&copies.home, &spot.own, &entry).into_iter().filter(is_gone));
        let is_noted = spot.rules.note.contains(&entry);
        files.extend((is_noted && !spot.real.join(&entry).exists()).then(|| entry.clone()));
        for path in files.iter().filter(|path| !is_link(path)) {
            let file = File { spot, path, is_entry: *path == entry };
            // A file with the login may have been made anew with only the login in it.
            let is_rewritten = is_noted || spot.rules.logins.contains_key(path);
            if is_rewritten || !copies.is_current(&file) || copies.own_stamp(&file).is_none() {
                let note = is_noted.then_some(if noted == Some(path) { note } else { "" });
                if let Err(cause) = Setting::of(file).and_then(|setting| setting.refresh(copies, note)) {
                    tracing::warn!("the agent does not get your {}: {cause}", shown(spot.name_of(path)));
                }
            }
        }
        for (link, target) in links {
            // This fails if the link is there already, or if the agent has put something of its own there.
            let _ = copies
                .home
                .make_parent(&spot.own.join(link))
                .and_then(|(dir, name)| rustix::fs::symlinkat(target, dir, name));
        }
    }
    Ok(())
}

/// One file of settings.
pub(super) struct Setting<'a> {
    pub file: File<'a>,
    /// The keys that are the login, if the file holds that too.
    pub login: Option<LoginKeys>,
}

fn not_json() -> io::Error {
    io::Error::other("it is not valid JSON")
}

pub(super) fn parse(content: &[u8]) -> io::Result<Flat> {
    keys::from_json(content).ok_or_else(not_json)
}

impl<'a> Setting<'a> {
    pub fn of(file: File<'a>) -> io::Result<Self> {
        Ok(Self { login: LoginKeys::of(&file.spot.rules, file.path).map_err(io::Error::other)?, file })
    }

    /// The user's settings, not yet masked. A file that holds the login often has a table for each directory in which
    /// the agent has run, and those of other projects are left out. Unless the profile lists the file as settings too,
    /// its other keys are other logins, and only the reviewed ones count.
    pub fn users(&self, copies: &Copies) -> io::Result<Option<Vec<u8>>> {
        let (real, rules) = (self.file.read_real()?, &self.file.spot.rules);
        let (Some(login), Some(content)) = (&self.login, &real) else { return Ok(real) };
        let (_, mut rest) = login.split(parse(content)?);
        let is_listed = rules.settings.iter().any(|it| Path::new(it) == self.file.path);
        let reviewed = Keys::new(&rules.reviewed).map_err(io::Error::other)?;
        let is_foreign =
            |name: &String| name.starts_with('/') && !Path::new(name).starts_with(&copies.masker.project.root);
        rest.retain(|key, _| (is_listed || reviewed.has(key)) && !key.iter().any(is_foreign));
        Ok(Some(keys::to_json(&rest)))
    }

    /// What the agent gets of the user's settings, if anything.
    pub fn masked(&self, copies: &Copies) -> io::Result<Option<Vec<u8>>> {
        Ok(self.users(copies)?.map(|real| copies.mask(&self.file, real)).transpose()?.flatten())
    }

    /// The agent's settings. A file with none in it counts as no file.
    pub fn agents(&self, copies: &Copies) -> io::Result<Option<Vec<u8>>> {
        let own = copies.read_own(&self.file)?.map(|own| match &self.login {
            Some(login) => {
                let rest = keys::from_json(&own).map(|own| login.split(own).1).filter(|rest| !rest.is_empty());
                rest.as_ref().map(keys::to_json).unwrap_or_default()
            }
            None => note::split(&own).1,
        });
        Ok(own.filter(|own| !own.is_empty()))
    }

    /// Makes `content` the agent's settings. With no `note`, the file keeps the one that it has.
    pub fn give(&self, copies: &Copies, content: Option<&[u8]>, note: Option<&str>) -> io::Result<()> {
        let (stamp, old) = (copies.own_stamp(&self.file), copies.read_own(&self.file)?);
        let (had, settings) = (old.as_deref().unwrap_or_default(), content.unwrap_or_default());
        let new = match &self.login {
            // An agent that is running may be writing its login at this moment.
            Some(_) if !keys::is_json(had) => return Ok(()),
            Some(login) => {
                let new = login.take(had).and_then(|it| login.put(settings, &it)).ok_or_else(not_json)?;
                if keys::from_json(&new) == keys::from_json(had) {
                    return Ok(());
                }
                new
            }
            None => note::join(note.map_or(note::split(had).0, str::as_bytes), settings),
        };
        let is_executable = |mode: u32| mode & 0o100 != 0;
        let real_mode = self.file.real().metadata().map(|it| std::os::unix::fs::MetadataExt::mode(&it)).ok();
        let has_mode = real_mode.is_none_or(|mode| {
            copies.home.stat(&self.file.own()).is_ok_and(|own| is_executable(own.mode) == is_executable(mode))
        });
        match content {
            None if new.is_empty() => copies.remove_own(&self.file),
            _ if old.as_ref() == Some(&new) && has_mode => Ok(()),
            _ => copies.write_own(&self.file, &new, stamp),
        }
    }

    /// The agent's changes to `own`, made to what the user's file gives `now`. `None` means that they conflict.
    pub fn merged(&self, copies: &Copies, own: &[u8], now: &[u8]) -> Option<Vec<u8>> {
        let given = copies.given(&self.file);
        if own == now || given.map_or(now.is_empty(), |given| given.is(now)) {
            return Some(own.to_vec());
        }
        let before = given.map_or(Some(""), |given| given.text.as_deref())?.as_bytes();
        if self.login.is_some() {
            let mut merged = keys::from_json(now)?;
            keys::apply(&mut merged, &keys::from_json(before)?, &keys::from_json(own)?);
            return Some(keys::to_json(&merged));
        }
        let [before, own, now] = [before, own, now].map(std::str::from_utf8);
        let merge = TextMerge::from_lines(before.ok()?, own.ok()?, now.ok()?);
        (!merge.is_conflicted()).then(|| merge.to_string().into_bytes())
    }

    /// Brings the agent's copy up to date with the user's file.
    pub fn refresh(&self, copies: &mut Copies, note: Option<&str>) -> io::Result<()> {
        let (file, stamp) = (&self.file, self.file.real_stamp());
        let now = self.masked(copies)?;
        let is_edited = |own: &Vec<u8>| match copies.given(file) {
            Some(given) => !given.is(own),
            // An earlier release has left a whole copy of a file with the login, with other projects' secrets in it.
            None => self.login.is_none() || now.is_none(),
        };
        let new = match self.agents(copies)?.filter(is_edited) {
            None => now.clone(),
            Some(own) => match self.merged(copies, &own, now.as_deref().unwrap_or_default()) {
                None if file.spot.rules.caches.iter().any(|cache| file.path.starts_with(cache)) => now.clone(),
                None => {
                    self.give(copies, Some(&own), note)?;
                    return Err(io::Error::other("it has changed that file too; settle that with `veilfs review`"));
                }
                merged => merged,
            },
        };
        self.give(copies, new.as_deref(), note)?;
        match now {
            None if self.login.is_none() => drop(copies.record.files.remove(&file.real())),
            _ => {
                let own = copies.own_stamp(file).filter(|_| new == now);
                copies.note_given(file, stamp, &now.unwrap_or_default(), own, file.is_entry);
            }
        }
        Ok(())
    }
}
