//! Judges one file inside a container, by its name and by its content.
//!
//! An entry is judged as the same file would be if the container were unpacked at the top of the project. The exceptions
//! are the entries of an installed package, and those that [`Package`] takes for public.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use super::outcome::{Checked, Withheld};
use super::package::Package;
use crate::detect::{self, Engine, Kind, Span};
use crate::policy::paths::{Cover, Paths};
use crate::text::{shown, shown_bytes};

/// Only the end of a longer name is kept.
const MAX_NAME: usize = 1024;

/// The directory in which a public file is taken to lie, so that it is judged as an installed package's files are.
const INSTALLED: &str = "node_modules/package";

/// The rules by which the content of a container is judged.
#[derive(Clone, Copy)]
pub(crate) struct Inspector<'a> {
    pub engine: &'a Engine,
    pub paths: &'a Paths,
}

#[derive(Clone)]
pub(super) struct Entry {
    /// The path that selects the rules for it.
    pub path: PathBuf,
    /// If it is a container, the directory in which its own entries are taken to lie.
    pub dir: PathBuf,
    /// Its name in the archive that holds it. It is empty if no archive does.
    name: PathBuf,
    /// The package that it lies in, if any.
    within: Option<Package>,
    /// What it would be if it turned out to be a package itself.
    as_package: Package,
    /// How many containers lie around it.
    pub depth: usize,
}

fn is_installed(path: &Path) -> bool {
    Kind::of(&path.join("entry")) == Kind::of(&Path::new(INSTALLED).join("entry"))
}

/// Whether a container is sure to get the same judgement at two paths that end in the same name.
pub(crate) fn is_judged_alike(one: &Path, other: &Path) -> bool {
    let place = |path| (is_installed(path), Package::at(path));
    place(one) == place(other) && decompressed(one) == one
}

/// The name of a compressed file's content.
fn decompressed(path: &Path) -> PathBuf {
    let known = |it: &OsStr| ["gz", "zst", "zstd", "xz", "bz2"].iter().any(|known| it.eq_ignore_ascii_case(known));
    if path.extension().is_some_and(known) { path.with_extension("") } else { path.to_owned() }
}

impl Entry {
    pub fn outermost(path: &Path) -> Self {
        let dir = if is_installed(path) { INSTALLED.into() } else { PathBuf::new() };
        Self { path: path.to_owned(), dir, name: PathBuf::new(), within: None, as_package: Package::at(path), depth: 0 }
    }

    pub fn child(&self, name: &[u8]) -> Self {
        // Some programs for Windows write backslashes.
        let slashed = name[name.len().saturating_sub(MAX_NAME)..].iter().map(|&it| if it == b'\\' { b'/' } else { it });
        let slashed: Vec<u8> = slashed.collect();
        let parts = Path::new(OsStr::from_bytes(&slashed)).components();
        let name: PathBuf = parts.filter(|part| matches!(part, Component::Normal(_))).collect();
        let within = Package::is_one(&self.path, &name).then_some(self.as_package).or(self.within);
        let as_package = if within.is_some() { Package::Library } else { Package::at(&name) };
        let path = self.dir.join(&name);
        Self { dir: path.clone(), path, name, within, as_package, depth: self.depth + 1 }
    }

    /// The content of a compressed file.
    pub fn decompressed(&self) -> Self {
        Self { path: decompressed(&self.path), name: decompressed(&self.name), depth: self.depth + 1, ..self.clone() }
    }

    /// Moves a package's public file to where it is judged as one. `size` may be less than its real size.
    pub fn placed(mut self, size: usize) -> Self {
        if self.within.is_some_and(|package| package.publishes(&self.name, size)) {
            self.path = Path::new(INSTALLED).join(&self.name);
            self.dir = self.path.clone();
        }
        self
    }

    /// `what` continues a sentence that begins with the entry.
    pub fn withheld(&self, rules: Inspector, rule: impl Into<Arc<str>>, what: &str) -> Withheld {
        let cause = match self.name.as_os_str().as_bytes() {
            [] => format!("it {what}"),
            name => format!("its entry `{}` {what}", shown_bytes(&rules.engine.mask(name))),
        };
        Withheld::new(rule, cause)
    }

    /// Its name in a copy of the project that has a directory of its own around it.
    fn below_top(&self) -> PathBuf {
        self.name.components().skip(1).collect()
    }

    /// Whether it is a copy of a protected file of which the baseline has accepted all.
    pub fn is_accepted(&self, rules: Inspector, content: &[u8]) -> bool {
        let is_accepted = |name: &Path| {
            rules.paths.verdict(name, false).in_baseline && rules.engine.protected_spans(name, content).is_empty()
        };
        is_accepted(&self.name) || is_accepted(&self.below_top())
    }

    pub fn check_name(&self, rules: Inspector, is_harmless: bool) -> Checked {
        if let Some(span) = rules.engine.scan(&self.path, self.name.as_os_str().as_bytes()).first() {
            return Err(self.withheld(rules, span.rule.clone(), "has a secret in its name"));
        }
        let in_place = rules.paths.verdict(&self.path, false);
        if is_harmless || (in_place.cover == Cover::Visible && in_place.rule.is_some()) {
            return Ok(());
        }
        // A pattern that starts at the project's root must also match in a copy of the project, which may have a
        // directory of its own around it.
        let below_top = self.below_top();
        let elsewhere = [&self.name, &below_top].into_iter().map(|name| rules.paths.verdict(name, false));
        match std::iter::once(in_place).chain(elsewhere).find(|verdict| verdict.cover != Cover::Visible) {
            Some(verdict) => Err(self.withheld(rules, shown(verdict.pattern()), "has a protected name")),
            None => Ok(()),
        }
    }

    pub fn check_content(&self, rules: Inspector, content: &[u8]) -> Checked {
        // A wheel lists a checksum of each file, and among thousands one may start as a token does.
        let is_checksum = |span: &Span| {
            self.name.ends_with("RECORD")
                && content[..span.start as usize]
                    .rsplit(|&it| it == b',')
                    .next()
                    .is_some_and(|field| field.starts_with(b"sha256="))
        };
        let is_accepted = |span: &Span| {
            let value = detect::value_of(content, span);
            *span.rule != *detect::KNOWN_RULE
                && [&self.name, &self.below_top()].iter().any(|name| rules.engine.accepts(name, value.expose()))
        };
        match rules.engine.scan(&self.path, content).iter().find(|span| !is_checksum(span) && !is_accepted(span)) {
            Some(span) => Err(self.withheld(rules, span.rule.clone(), "holds a secret")),
            None => Ok(()),
        }
    }
}
