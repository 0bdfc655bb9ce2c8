//! The policy's `[paths]` section, which says what is hidden, emptied, read-only, private or not scanned.
//!
//! The rules are gitignore patterns, and they look only at a path's name, never at the file. [`Paths::verdict`] is
//! called for nearly every request, so it caches its results for directories and for files that no rule matches.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ignore::gitignore::{Gitignore, GitignoreBuilder};
use parking_lot::RwLock;
use rustc_hash::FxHashMap;
use serde::Deserialize;
use toml::Spanned;

use super::Origin;
use super::unmatched::Unmatched;
use crate::detect::Accepted;
use crate::error::{Context, Result};
use crate::text::shown;

/// How the source of a rule begins if no policy file of the user's holds it.
pub(crate) const BUILT_IN: &str = "built-in defaults";

const REMEMBERED_DIRS: usize = 4096;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Layer {
    hide: Vec<Spanned<String>>,
    empty: Vec<Spanned<String>>,
    read_only: Vec<Spanned<String>>,
    private: Vec<Spanned<String>>,
    show: Vec<Spanned<String>>,
    unscanned: Vec<Spanned<String>>,
}

/// One pattern, and where it was written.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Rule {
    pub pattern: String,
    pub source: String,
}

impl Rule {
    pub fn is_built_in(&self) -> bool {
        self.source.starts_with(BUILT_IN)
    }
}

/// How much of a path the view shows, from the most to the least.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Cover {
    #[default]
    Visible,
    Emptied,
    Hidden,
}

/// What the policy says about one path.
#[derive(Clone, Debug, Default)]
pub(crate) struct Verdict {
    pub cover: Cover,
    /// The rule that gave `cover`; for a visible path, the `show` rule if there is one.
    pub rule: Option<Arc<Rule>>,
    pub read_only: Option<Arc<Rule>>,
    pub unscanned: Option<Arc<Rule>>,
    /// For a directory, the rule that asks for it to be private. [`crate::builds`] decides whether it is.
    pub private: Option<Arc<Rule>>,
    /// Whether this emptied file starts with its content, as far as the baseline has accepted that. Git has it too.
    pub in_baseline: bool,
}

impl Verdict {
    /// The pattern that gave the cover, for the audit log.
    pub fn pattern(&self) -> &str {
        self.rule.as_ref().map_or("", |rule| &rule.pattern)
    }
}

/// One list of one layer. A `!` pattern is an exception to this list only, so it never loosens another layer.
#[derive(Clone)]
struct List {
    globs: Gitignore,
    rules: FxHashMap<String, Arc<Rule>>,
    patterns: Vec<String>,
    /// The way down to the project from the directory that the patterns are relative to.
    prefix: PathBuf,
}

impl List {
    /// The rule that matches `path` itself, which is relative to the patterns' own directory and spelt by [`spelt`].
    fn rule(&self, kind: Kind, path: &[u8], is_dir: bool) -> Option<&Arc<Rule>> {
        match self.globs.matched(Path::new(OsStr::from_bytes(path)), is_dir) {
            // The pattern `.env` is meant for files. A directory of that name is a Python virtualenv, and its files are
            // not emptied.
            ignore::Match::Ignore(glob) if kind == Kind::Empty && is_dir && !glob.is_only_dir() => None,
            ignore::Match::Ignore(glob) => self.rules.get(glob.original()),
            _ => None,
        }
    }

    /// The rule that matches the project's own directory, or one between it and the patterns' directory.
    fn rule_from_above(&self, kind: Kind) -> Option<Arc<Rule>> {
        let mut dirs = self.prefix.ancestors().filter(|dir| *dir != Path::new("") && kind != Kind::Private);
        dirs.find_map(|dir| self.rule(kind, &spelt(dir, kind.protects()), true)).cloned()
    }

    /// The patterns as they would be written in the project, without those that name something outside it.
    fn patterns_in_project(&self) -> impl Iterator<Item = String> {
        self.patterns.iter().filter_map(|line| {
            let (negation, body) = line.strip_prefix('!').map_or(("", &**line), |body| ("!", body));
            if self.prefix == Path::new("") || body.starts_with("**/") || !body.trim_end_matches('/').contains('/') {
                return Some(line.clone());
            }
            let rest = body.trim_start_matches('/').strip_prefix(self.prefix.to_str()?)?;
            rest.starts_with('/').then(|| format!("{negation}{rest}"))
        })
    }
}

/// A path as the globs are matched against it. A glob's `*` does not match a line break, which must not be a way round
/// a rule.
fn spelt(path: &Path, folds_case: bool) -> Vec<u8> {
    let bytes = path.as_os_str().as_bytes().iter().map(|&byte| if byte == b'\n' { b' ' } else { byte });
    bytes.map(|byte| if folds_case { byte.to_ascii_lowercase() } else { byte }).collect()
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Hide,
    Empty,
    ReadOnly,
    Show,
    Unscanned,
    Private,
}

impl Kind {
    /// Lists that protect ignore ASCII case, so that `.ENV` is covered. Lists that loosen match exactly.
    fn protects(self) -> bool {
        matches!(self, Self::Hide | Self::Empty | Self::ReadOnly)
    }
}

/// For each list, the rule that matches a directory or one of its parents.
type Matches = Vec<Option<Arc<Rule>>>;

/// The path rules of every layer, in the order in which they apply.
#[derive(Clone, Default)]
pub(crate) struct Paths {
    lists: Vec<(Kind, List)>,
    /// The floor's rules alone. Whatever they cover is covered, whichever later rule shows it.
    floor: Option<Box<Paths>>,
    /// The files that a task is given.
    pub(super) unmasked: BTreeSet<PathBuf>,
    /// The files for which the baseline has values.
    pub(super) baseline: Arc<Accepted>,
    dirs: Arc<RwLock<FxHashMap<Box<OsStr>, Arc<Matches>>>>,
    unmatched: Arc<Unmatched>,
}

impl Paths {
    pub(super) fn apply(&mut self, layer: Layer, origin: &mut Origin) -> Result<()> {
        for (kind, key, patterns) in [
            (Kind::Hide, "paths.hide", layer.hide),
            (Kind::Empty, "paths.empty", layer.empty),
            (Kind::ReadOnly, "paths.read_only", layer.read_only),
            (Kind::Private, "paths.private", layer.private),
            (Kind::Show, "paths.show", layer.show),
            (Kind::Unscanned, "paths.unscanned", layer.unscanned),
        ] {
            let mut rules = Vec::new();
            for pattern in &patterns {
                let at = pattern.span().start;
                let pattern = normalized(pattern.get_ref(), origin.root)
                    .map_err(|cause| origin.error(at, format!("bad glob in {key}: {cause}")))?;
                rules.push(Rule { pattern, source: origin.place(at) });
            }
            if !rules.is_empty() && (kind.protects() || kind == Kind::Private || origin.may_loosen(key)) {
                self.push(kind, rules, origin.prefix)?;
            }
        }
        Ok(())
    }

    /// Hides one of veilfs's own files that lies inside the project. `suffix` is a glob that is appended to the path,
    /// to hide related files such as rotated logs too.
    pub fn hide_own(&mut self, path: &Path, suffix: &str, what: &str) -> Result<()> {
        self.push(Kind::Hide, vec![Rule { pattern: literal(path) + suffix, source: what.into() }], Path::new(""))
    }

    /// Makes a policy file inside the project read-only.
    pub(super) fn make_read_only(&mut self, path: &Path) -> Result<()> {
        if path == Path::new(super::FILE_NAME) {
            return Ok(()); // The defaults cover it.
        }
        self.push(Kind::ReadOnly, vec![Rule { pattern: literal(path), source: "a policy file".into() }], Path::new(""))
    }

    /// Shows `files` read-only and as they are. Of a hidden directory on the way to one, nothing else is shown.
    pub fn unmask(&mut self, files: &BTreeSet<PathBuf>) -> Result<()> {
        let is_hidden = |dir: &&Path| *dir != Path::new("") && self.verdict(dir, true).cover == Cover::Hidden;
        let dirs: BTreeSet<_> = files.iter().flat_map(|file| file.ancestors().skip(1)).filter(is_hidden).collect();
        let dirs = dirs.into_iter().flat_map(|dir| [(Kind::Show, literal(dir)), (Kind::Hide, literal(dir) + "/*")]);
        let kinds = [Kind::Show, Kind::Unscanned, Kind::ReadOnly];
        for (kind, pattern) in dirs.chain(files.iter().flat_map(|file| kinds.map(|kind| (kind, literal(file))))) {
            self.push(kind, vec![Rule { pattern, source: "the task's files".into() }], Path::new(""))?;
        }
        self.unmasked.clone_from(files);
        Ok(())
    }

    pub(super) fn set_floor(&mut self, floor: Self) {
        self.floor = Some(floor.into());
    }

    /// Whether the floor hides or empties `path`.
    pub fn is_covered_by_floor(&self, path: &Path, is_dir: bool) -> bool {
        self.floor.as_ref().is_some_and(|floor| floor.verdict(path, is_dir).cover != Cover::Visible)
    }

    /// Makes the rules so far protect whatever they would if the project were the top of its repository, which is
    /// `prefix` further up.
    pub(super) fn also_from_above(&mut self, prefix: &Path) {
        for (kind, list) in std::mem::take(&mut self.lists) {
            let from_above = List { prefix: prefix.into(), ..list.clone() };
            // No built-in pattern is tied to the project's own directory, so one list does for both.
            let is_built_in = list.rules.values().all(|rule| rule.is_built_in());
            self.lists.extend((!is_built_in).then_some((kind, list)));
            self.lists.extend((is_built_in || kind.protects()).then_some((kind, from_above)));
        }
        (self.dirs, self.unmatched) = Default::default();
        self.floor.iter_mut().for_each(|floor| floor.also_from_above(prefix));
    }

    /// Whether some list has the pattern of `rule`.
    pub fn has(&self, rule: &Rule) -> bool {
        self.lists.iter().any(|(_, list)| list.patterns.contains(&rule.pattern))
    }

    fn push(&mut self, kind: Kind, rules: Vec<Rule>, prefix: &Path) -> Result<()> {
        let mut builder = GitignoreBuilder::new(".");
        let mut by_line = FxHashMap::default();
        let patterns = rules.iter().map(|rule| rule.pattern.clone()).collect();
        for rule in rules {
            let line = if kind.protects() { rule.pattern.to_ascii_lowercase() } else { rule.pattern.clone() };
            builder.add_line(None, &line).context(|| rule.source.clone())?;
            by_line.insert(line, Arc::new(rule));
        }
        let globs = builder.build().context(|| "cannot compile the path rules")?;
        self.lists.push((kind, List { globs, rules: by_line, patterns, prefix: prefix.into() }));
        (self.dirs, self.unmatched) = Default::default();
        Ok(())
    }

    /// Gitignore lines that match the emptied files and the private directories, which the agent must not commit.
    pub fn emptied_patterns(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for (kind, list) in &self.lists {
            match kind {
                Kind::Empty => lines.extend(list.patterns_in_project()),
                Kind::Private => {
                    lines.extend(list.patterns_in_project().map(|line| format!("{}/", line.trim_end_matches('/'))))
                }
                Kind::Show => lines.extend(
                    list.patterns_in_project().filter(|line| !line.starts_with('!')).map(|line| format!("!{line}")),
                ),
                _ => {}
            }
        }
        lines
    }

    /// Returns a number that is the same in every run with the same rules. Private directories do not count, since
    /// they hide nothing that git tracks.
    pub fn fingerprint(&self) -> u64 {
        let counted = self.lists.iter().filter(|(kind, _)| *kind != Kind::Private);
        let lists: Vec<_> = counted.map(|(kind, list)| (*kind as u8, &list.patterns)).collect();
        let prefixes = self.lists.iter().map(|(_, list)| list.prefix.to_string_lossy());
        let floor = self.floor.iter().map(|floor| floor.fingerprint().to_string().into());
        let floor = floor.chain(self.baseline.keys().map(|path| path.to_string_lossy()));
        xxhash_rust::xxh3::xxh3_64(format!("{lists:?}{}", String::from_iter(prefixes.chain(floor))).as_bytes())
    }

    /// The verdict for `path`, relative to the project. A rule for a directory covers everything below it.
    pub fn verdict(&self, path: &Path, is_dir: bool) -> Verdict {
        let mut verdict = self.judge(&self.matches(path, is_dir), is_dir);
        if verdict.cover != Cover::Visible
            && !is_dir
            && self.baseline.contains_key(path)
            && self.baseline_may_show(path)
        {
            (verdict.cover, verdict.in_baseline) = (Cover::Emptied, true);
        }
        if let Some(floor) = self.floor.as_ref().map(|floor| floor.verdict(path, is_dir)) {
            if floor.cover != Cover::Visible && floor.cover >= verdict.cover {
                (verdict.cover, verdict.rule) = (floor.cover, floor.rule);
            }
            (verdict.read_only, verdict.private) =
                (floor.read_only.or(verdict.read_only), floor.private.or(verdict.private));
        }
        verdict
    }

    /// Whether only the built-in rules protect the file at `path`, and its directory is visible.
    pub fn baseline_may_show(&self, path: &Path) -> bool {
        let matches = self.matches(path, false);
        let mut covering =
            self.lists.iter().zip(&*matches).filter(|((kind, _), _)| matches!(kind, Kind::Hide | Kind::Empty));
        covering.all(|(_, rule)| rule.as_ref().is_none_or(|rule| rule.is_built_in()))
            && path.parent().is_some_and(|dir| self.verdict(dir, true).cover != Cover::Hidden)
            && !self.is_covered_by_floor(path, false)
    }

    fn judge(&self, matches: &Matches, is_dir: bool) -> Verdict {
        let mut verdict = Verdict::default();
        for ((kind, _), rule) in self.lists.iter().zip(matches) {
            let Some(rule) = rule.clone() else { continue };
            match kind {
                Kind::Hide => (verdict.cover, verdict.rule) = (Cover::Hidden, Some(rule)),
                Kind::Empty if is_dir || verdict.cover == Cover::Hidden => {}
                Kind::Empty => (verdict.cover, verdict.rule) = (Cover::Emptied, Some(rule)),
                Kind::Show => (verdict.cover, verdict.rule, verdict.private) = (Cover::Visible, Some(rule), None),
                Kind::Private => verdict.private = Some(rule),
                Kind::ReadOnly => verdict.read_only = Some(rule),
                Kind::Unscanned => verdict.unscanned = Some(rule),
            }
        }
        verdict
    }

    fn matches(&self, path: &Path, is_dir: bool) -> Arc<Matches> {
        let Some(parent) = path.parent() else {
            return Arc::new(self.lists.iter().map(|(kind, list)| list.rule_from_above(*kind)).collect());
        };
        let above = self.dir_matches(parent);
        // As in git, no rule can make a path below a hidden directory visible again.
        if self.judge(&above, true).cover == Cover::Hidden {
            return above;
        }
        let unmatched = (!is_dir).then(|| self.unmatched.slot(path));
        if unmatched.as_ref().is_some_and(|slot| slot.is_taken()) {
            return above;
        }
        let (exact, folded, mut found) = (spelt(path, false), spelt(path, true), above.clone());
        for (index, (kind, list)) in self.lists.iter().enumerate() {
            let from_above = !list.prefix.as_os_str().is_empty();
            let longer = from_above.then(|| spelt(&list.prefix.join(path), kind.protects()));
            let path = longer.as_ref().unwrap_or(if kind.protects() { &folded } else { &exact });
            if let Some(rule) = list.rule(*kind, path, is_dir) {
                Arc::make_mut(&mut found)[index] = Some(rule.clone());
            }
        }
        if let Some(slot) = unmatched.filter(|_| Arc::ptr_eq(&found, &above)) {
            slot.take();
        }
        found
    }

    fn dir_matches(&self, dir: &Path) -> Arc<Matches> {
        if let Some(known) = self.dirs.read().get(dir.as_os_str()) {
            return known.clone();
        }
        let found = self.matches(dir, true);
        let mut dirs = self.dirs.write();
        if dirs.len() >= REMEMBERED_DIRS {
            dirs.clear();
        }
        dirs.insert(dir.as_os_str().into(), found.clone());
        found
    }
}

/// A pattern that matches just `path`.
fn literal(path: &Path) -> String {
    let path: PathBuf = path.components().collect();
    let escaped = globset::escape(&path.to_string_lossy()).replace('\\', "\\\\").replace(' ', "[ ]");
    format!("/{}", escaped.replace(['\u{fffd}', '\n'], "*"))
}

/// The pattern as gitignore wants it. Forms that gitignore would take and never match are mended or refused.
fn normalized(pattern: &str, root: &Path) -> Result<String, String> {
    let pattern = pattern.trim();
    let (negation, body) = pattern.strip_prefix('!').map_or(("", pattern), |body| ("!", body));
    let inside = root.to_str().filter(|root| root.matches('/').count() > 1).and_then(|root| body.strip_prefix(root));
    let body = inside.or(body.strip_prefix('.')).filter(|rest| rest.starts_with('/')).unwrap_or(body);
    let problem = if body.trim_matches('/').is_empty() {
        Some("it names nothing")
    } else if body.starts_with("~/") || body.split('/').any(|part| part == "..") {
        Some("patterns are relative to the project and cannot leave it")
    } else if body.starts_with('#') {
        Some("a leading # starts a comment; write \\#")
    } else if body
        .as_bytes()
        .windows(2)
        .any(|pair| pair[0] == b'\\' && (pair[1].is_ascii_alphanumeric() || pair[1] == b'.'))
    {
        Some("separate directories with /, not \\")
    } else {
        None
    };
    if let Some(problem) = problem {
        return Err(format!("`{}`: {problem}", shown(pattern)));
    }
    globset::Glob::new(body).map_err(|error| format!("`{}`: {}", shown(pattern), error.kind()))?;
    Ok(format!("{negation}{body}"))
}
