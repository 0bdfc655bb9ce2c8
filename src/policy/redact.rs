//! The policy's `[redact]` section, which says what is masked. The detection engine is built from it.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::Deserialize;
use toml::Spanned;

use super::{Origin, parse};
use crate::detect::{Accepted, CustomRule, Engine, KNOWN_RULE, LazyRegex, gitleaks};
use crate::error::Result;
use crate::state;
use crate::text::shown;

/// gitleaks follows `[extend]` this many times, and so does veilfs.
const MAX_GITLEAKS_DEPTH: usize = 2;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Layer {
    enabled: Option<bool>,
    env_files: Option<EnvFiles>,
    internal_domains: Vec<Spanned<String>>,
    allow: Vec<Spanned<String>>,
    rules: Vec<Rule>,
    gitleaks: Option<Spanned<PathBuf>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum EnvFiles {
    Empty,
    Keys,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Rule {
    id: Spanned<String>,
    regex: Spanned<String>,
}

#[derive(Clone)]
pub(crate) struct Redact {
    pub enabled: bool,
    /// Whether `env_files = "keys"` is set, so that env files show their names and harmless values.
    pub env_keys: bool,
    rules: Vec<CustomRule>,
    allow: Vec<LazyRegex>,
    files: Vec<PathBuf>,
    /// Those of the rules that come from gitleaks files.
    from_files: Vec<CustomRule>,
    pub baseline: Arc<Accepted>,
}

impl Default for Redact {
    fn default() -> Self {
        let (rules, allow, files, from_files, baseline) = Default::default();
        Self { enabled: true, env_keys: false, rules, allow, files, from_files, baseline }
    }
}

fn regex(source: &Spanned<String>, origin: &Origin) -> Result<LazyRegex> {
    LazyRegex::new(source.get_ref()).map_err(|cause| origin.error(source.span().start, cause))
}

fn domain<'a>(written: &'a Spanned<String>, origin: &Origin) -> Result<&'a str> {
    let domain = written.get_ref().trim().trim_start_matches(['*', '@', '.']).trim_end_matches('.');
    let is_label = |label: &str| !label.is_empty() && label.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
    if !domain.split('.').all(is_label) {
        let message = format!("`{}` is not a domain; write it like corp.example", shown(written.get_ref()));
        return Err(origin.error(written.span().start, message));
    }
    Ok(domain)
}

/// Returns the gitleaks file that `written` names, unless it lies outside the project and the policy is not trusted.
fn gitleaks_path(written: &Path, origin: &mut Origin) -> Option<PathBuf> {
    let file = match (written.strip_prefix("~"), std::env::home_dir()) {
        (Ok(below), Some(home)) => home.join(below),
        _ => origin.root.join(written),
    };
    let resolved = state::resolved(&file);
    // A path that does not resolve may be a dangling link, and the error would say whether its target exists.
    let inside = resolved.starts_with(origin.root) && !resolved.is_symlink();
    (inside || origin.may_loosen("redact.gitleaks")).then_some(file)
}

impl Redact {
    pub(super) fn apply(&mut self, layer: Layer, origin: &mut Origin) -> Result<()> {
        if let Some(enabled) = layer.enabled
            && (enabled || origin.may_loosen("redact.enabled"))
        {
            self.enabled = enabled;
        }
        match layer.env_files {
            Some(EnvFiles::Empty) => self.env_keys = false,
            Some(EnvFiles::Keys) => self.env_keys |= origin.may_loosen("redact.env_files"),
            None => {}
        }
        for source in &layer.allow {
            let allow = regex(source, origin)?;
            if allow.get().is_match(b"") {
                return Err(origin.error(source.span().start, "this regex in redact.allow matches every value"));
            }
            if origin.may_loosen("redact.allow") {
                self.allow.push(allow);
            }
        }
        for rule in &layer.rules {
            let id = rule.id.get_ref().trim();
            if id.is_empty() || id.len() > 64 || id == KNOWN_RULE || shown(id) != id {
                let message = format!("a rule's id is 1 to 64 printable characters, and not `{KNOWN_RULE}`");
                return Err(origin.error(rule.id.span().start, message));
            }
            self.rules.push(CustomRule::new(id, regex(&rule.regex, origin)?, origin.trusted));
        }
        if let Some(first) = layer.internal_domains.first() {
            let domains = layer.internal_domains.iter().map(|one| domain(one, origin)).collect::<Result<Vec<_>>>()?;
            let rule = CustomRule::addresses(&domains, origin.trusted);
            self.rules.push(rule.map_err(|cause| origin.error(first.span().start, cause))?);
        }
        layer.gitleaks.map_or(Ok(()), |file| self.add_gitleaks(file.get_ref(), file.span().start, origin))
    }

    fn add_gitleaks(&mut self, written: &Path, at: usize, origin: &mut Origin) -> Result<()> {
        let Some(file) = gitleaks_path(written, origin) else { return Ok(()) };
        let missing = origin.error(at, format!("the gitleaks file {} does not exist", shown(&file)));
        let rules = self.read_gitleaks(&file, 0, origin)?.ok_or(missing)?.rules();
        self.from_files.extend(rules.clone());
        self.rules.extend(rules);
        Ok(())
    }

    /// The rules that `other` has from gitleaks files, and this section has not.
    pub(super) fn lacks(&self, other: &Self) -> Vec<CustomRule> {
        let own: BTreeSet<_> = self.from_files.iter().map(|rule| format!("{rule:?}")).collect();
        other.from_files.iter().filter(|rule| !own.contains(&format!("{rule:?}"))).cloned().collect()
    }

    /// Adds the rules that a gitleaks file has lost since `old`, and returns whether there are any.
    pub(super) fn keep_rules_of(&mut self, old: &Self) -> bool {
        let lost = self.lacks(old);
        self.from_files.extend(lost.clone());
        self.rules.extend(lost.clone());
        !lost.is_empty()
    }

    /// Reads a gitleaks file together with those that it extends. `depth` is the number of files that led to it.
    fn read_gitleaks(&mut self, file: &Path, depth: usize, origin: &mut Origin) -> Result<Option<gitleaks::File>> {
        let Some(text) = parse::read(&state::resolved(file))? else { return Ok(None) };
        self.files.push(file.into());
        let source = Origin { file, text: &text, ignored: Vec::new(), ..*origin };
        let mut parsed = gitleaks::File::parse(&text).map_err(|(at, cause)| source.error(at, shown(cause)))?;
        if let Some((at, written)) = parsed.extends.take().filter(|_| depth < MAX_GITLEAKS_DEPTH)
            && let Some(base) = gitleaks_path(written.as_ref(), origin)
        {
            // Earlier releases passed over `[extend]`, and a file that they loaded must still load.
            match self.read_gitleaks(&base, depth + 1, origin) {
                Ok(Some(base)) => parsed.extend(base),
                Ok(None) => {
                    parsed.warnings.push((at, format!("{} does not exist; its rules are left out", shown(base))))
                }
                Err(error) => parsed.warnings.push((at, format!("the extended file's rules are left out: {error}"))),
            }
        }
        parsed.warnings.iter().for_each(|(at, warning)| tracing::warn!("{}: {}", source.place(*at), shown(warning)));
        Ok(Some(parsed))
    }

    /// An engine with every rule of the policy. `key` keys the hash in strong placeholders.
    pub fn engine(&self, key: [u8; 32]) -> Result<Engine> {
        Ok(Engine::new(key, &self.rules, &self.allow).with_baseline(self.baseline.clone()))
    }

    /// Other files that these settings were read from. The view makes them read-only.
    pub fn files(&self) -> Vec<PathBuf> {
        self.files.clone()
    }
}
