//! Finds the patterns that other tools already keep from agents, and works out what each one would hide. `veilfs init`
//! offers these to the user.

use std::path::{Path, PathBuf};

use rustix::fs::FileType;
use serde::Deserialize;

use crate::backing::{self, Tree};
use crate::error::{Context, Error, Result};
use crate::mask::is_git_path;
use crate::policy::paths::{Cover, Paths};
use crate::policy::{FILE_NAME, Policy};
use crate::text::shown;

const IGNORE_FILES: [&str; 5] = [".cursorignore", ".aiignore", ".aiexclude", ".geminiignore", ".agentignore"];
const CLAUDE_FILES: [&str; 2] = [".claude/settings.json", ".claude/settings.local.json"];
const MAX_SIZE: u64 = 1 << 20;

/// People list these names only to save an agent's time. Hiding them would break its builds.
const BUILD_NAMES: &str = "node_modules bower_components vendor .venv venv env .tox site-packages __pycache__ .pnpm-store \
    .yarn Pods deps _build target build dist out bin obj coverage .next .nuxt .svelte-kit .turbo .cache .parcel-cache \
    .gradle .terraform .pytest_cache .mypy_cache .ruff_cache tmp .git package-lock.json pnpm-lock.yaml go.sum";
const BUILD_ENDINGS: &str =
    ".lock .lockb .pyc .py[cod] .o .a .so .class .jar .wasm .map .min.js .min.css .egg-info .tsbuildinfo";

/// What would become of a pattern in the new policy.
pub(super) enum Standing {
    /// The paths that it would hide now, without what lies below them.
    Hides(Vec<PathBuf>),
    /// A `!` pattern.
    Exception,
    LeftOut(&'static str),
}

pub(super) struct Offer {
    pub pattern: String,
    pub source: &'static str,
    pub standing: Standing,
}

/// The text of a file in the project, unless it is missing or a link that leads out.
fn read(root: &Path, tree: &Tree, name: &str) -> Result<Option<String>> {
    let target = root.join(name).canonicalize().unwrap_or_default();
    let Ok(inside) = target.strip_prefix(root) else { return Ok(None) };
    let fail = |cause: &dyn std::fmt::Display| Error::usage(format!("cannot read {name}: {cause}"));
    match String::from_utf8(tree.read(inside, MAX_SIZE).map_err(|cause| fail(&cause))?) {
        Ok(text) if !text.contains('\0') => Ok(Some(text.trim_start_matches('\u{feff}').to_owned())),
        _ => Err(fail(&"it is not UTF-8 text; save it as UTF-8")),
    }
}

/// The paths of the `Read(…)` deny rules, as gitignore patterns.
fn claude_patterns(root: &Path, text: &str) -> serde_json::Result<Vec<String>> {
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Settings {
        permissions: Permissions,
    }
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Permissions {
        deny: Vec<String>,
    }
    let pattern = |rule: &String| {
        let path = rule.trim().strip_prefix("Read(")?.strip_suffix(')')?.trim();
        // Two slashes start an absolute path.
        Some(match path.strip_prefix("//") {
            Some(anywhere) if anywhere.starts_with("**/") => anywhere.to_owned(),
            Some(_) => match Path::new(&path[1..]).strip_prefix(root) {
                Ok(inside) => format!("/{}", inside.display()),
                Err(_) => path.to_owned(),
            },
            None => path.strip_prefix('.').filter(|rest| rest.starts_with('/')).unwrap_or(path).to_owned(),
        })
    };
    Ok(serde_json::from_str::<Settings>(text)?.permissions.deny.iter().filter_map(pattern).collect())
}

fn is_for_builds(pattern: &str) -> bool {
    let last = pattern.rsplit('/').find(|part| !matches!(*part, "" | "*" | "**")).unwrap_or_default();
    BUILD_NAMES.split(' ').any(|name| name == last) || BUILD_ENDINGS.split(' ').any(|ending| last.ends_with(ending))
}

/// The path rules of a policy that hides `patterns` and nothing else.
fn hiding(root: &Path, patterns: &[&str]) -> Result<Paths> {
    let mut policy = Policy::default();
    let text = format!("[paths]\nhide = {}", toml::Value::from(patterns.to_vec()));
    policy.apply(&text, Path::new(FILE_NAME), root, false).map(|()| policy.paths)
}

fn standing(root: &Path, defaults: &Paths, pattern: &str) -> Standing {
    // The defaults are tried on a sample path that is made from the pattern. That works only for simple patterns.
    let sample = PathBuf::from(pattern.trim_matches('/').replace("**/", "").replace('*', ".x").replace("..", "."));
    let covered = defaults.verdict(&sample, pattern.ends_with('/')).cover != Cover::Visible;
    match () {
        () if pattern.starts_with("//") || pattern.starts_with("~/") => Standing::LeftOut("outside the project"),
        () if hiding(root, &[pattern]).is_err() => Standing::LeftOut("not a pattern for paths in the project"),
        () if pattern.starts_with('!') => Standing::Exception,
        () if is_for_builds(pattern) => Standing::LeftOut("builds and tools need it"),
        () if covered => Standing::LeftOut("protected by default"),
        () => Standing::Hides(Vec::new()),
    }
}

/// Fills in what each pattern would hide.
fn try_out(root: &Path, tree: &Tree, offers: &mut [Offer]) -> Result<()> {
    let usable = offers.iter().filter(|offer| !matches!(offer.standing, Standing::LeftOut(_)));
    let paths = hiding(root, &usable.map(|offer| &*offer.pattern).collect::<Vec<_>>())?;
    let mut dirs = vec![PathBuf::new()];
    while let Some(dir) = dirs.pop() {
        let mut entries = tree.open_dir(&dir).and_then(|opened| backing::list(&opened)).unwrap_or_default();
        entries.sort_by(|a, b| a.name.cmp(&b.name));
        for entry in entries {
            let (path, is_dir) = (dir.join(entry.name), entry.kind == FileType::Directory);
            let verdict = paths.verdict(&path, is_dir);
            let by =
                |offer: &&mut Offer| offer.pattern.trim_start_matches('.') == verdict.pattern().trim_start_matches('.');
            if verdict.cover == Cover::Visible {
                dirs.extend((is_dir && !is_git_path(&path)).then_some(path));
            } else if let Some(Offer { standing: Standing::Hides(hidden), .. }) = offers.iter_mut().find(by) {
                hidden.push(if is_dir { path.join("") } else { path });
            }
        }
    }
    Ok(())
}

pub(super) fn collect(root: &Path) -> Result<Vec<Offer>> {
    let tree = Tree::at(root).context(|| format!("cannot open the project {}", shown(root)))?;
    let defaults = Policy::defaults()?.paths;
    let mut offers: Vec<Offer> = Vec::new();
    for source in IGNORE_FILES.into_iter().chain(CLAUDE_FILES) {
        let Some(text) = read(root, &tree, source)? else { continue };
        let patterns = match CLAUDE_FILES.contains(&source) {
            // The error's own text may quote a value.
            true => claude_patterns(root, &text)
                .map_err(|error| Error::usage(format!("{source}:{}: not valid settings in JSON", error.line())))?,
            false => text.split(['\n', '\r']).map(|line| line.trim().to_owned()).collect(),
        };
        for pattern in patterns.into_iter().filter(|pattern| !pattern.is_empty() && !pattern.starts_with('#')) {
            if offers.iter().all(|offer| offer.pattern != pattern) {
                offers.push(Offer { standing: standing(root, &defaults, &pattern), pattern, source });
            }
        }
    }
    if offers.iter().any(|offer| matches!(offer.standing, Standing::Hides(_))) {
        try_out(root, &tree, &mut offers)?;
    }
    Ok(offers)
}

/// The lines that say what would become of each pattern.
pub(super) fn preview(offers: &[Offer]) -> Vec<String> {
    let width = offers.iter().map(|offer| shown(&offer.pattern).chars().count()).max().unwrap_or(0);
    let mut lines = Vec::new();
    for group in offers.chunk_by(|a, b| a.source == b.source) {
        lines.push(format!("{}:", group[0].source));
        for offer in group {
            let effect = match &offer.standing {
                Standing::Exception => "an exception".to_owned(),
                Standing::Hides(paths) => match &paths[..] {
                    [] => "matches nothing yet".to_owned(),
                    [path] => format!("hides {}", shown(path)),
                    [first, rest @ ..] => format!("hides {} and {} more", shown(first), rest.len()),
                },
                Standing::LeftOut(reason) => format!("left out: {reason}"),
            };
            lines.push(format!("  {:width$}  {effect}", shown(&offer.pattern)));
        }
    }
    lines
}
