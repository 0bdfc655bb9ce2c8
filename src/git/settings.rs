//! The shadow's config, ignore rules and attributes: what git needs to judge the work tree as the user's does.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use bstr::ByteSlice;

use super::exchange::Exchange;
use super::object::Format;
use super::real::Config;
use crate::error::{Context, Result};
use crate::secret::Secret;
use crate::state::create_private;

/// Included from the shadow's `config`, which is the agent's. It also marks the directory as a shadow.
pub(super) const COPIED_CONFIG: &str = "veilfs/config";

/// The keys that are copied, with `*` for a subsection. None names a command or holds a credential.
const COPIED_KEYS: [&str; 20] = [
    "user.name",
    "user.email",
    "core.autocrlf",
    "core.eol",
    "core.filemode",
    "core.ignorecase",
    "core.symlinks",
    "core.trustctime",
    "core.checkstat",
    "i18n.commitencoding",
    "init.defaultbranch",
    "merge.conflictstyle",
    "merge.ff",
    "pull.ff",
    "pull.rebase",
    "remote.*.url",
    "remote.*.fetch",
    "branch.*.remote",
    "branch.*.merge",
    "branch.*.rebase",
];

/// Repacking would check each twin against its real id, and pruning would take what the journal counts on.
const OWN_CONFIG: &str = "[core]
\tbare = false
\tlogAllRefUpdates = true
\tfilesRefLockTimeout = 2000
\tpackedRefsTimeout = 2000
[extensions]
\tpreciousObjects = true
[gc]
\tauto = 0
\twriteCommitGraph = false
[maintenance]
\tauto = false
[log]
\texcludeDecoration = refs/replace/*
[include]
\tpath = veilfs/config
";

const PRE_PUSH: &str = r#"#!/bin/sh
test -z "$(git for-each-ref --count=1 refs/replace/)" && exit
echo 'veilfs: commits here lack protected files and values. They land in the project, and the user pushes from there.' >&2
exit 1
"#;

/// Makes a repository with no commit at `dir`.
pub(super) fn skeleton(dir: &Path, format: Format, head: &str) -> Result<()> {
    let subdirs = ["hooks", "info", "objects/info", "objects/pack", "refs/heads", "refs/tags", "veilfs"];
    let config = format.config() + OWN_CONFIG;
    let files = [("HEAD", head), ("config", &config), (COPIED_CONFIG, ""), ("hooks/pre-push", PRE_PUSH)];
    create_private(dir.parent().unwrap_or(dir))?;
    (subdirs.iter().try_for_each(|sub| fs::create_dir_all(dir.join(sub))))
        .and_then(|()| files.iter().try_for_each(|(name, text)| fs::write(dir.join(name), text)))
        .and_then(|()| fs::set_permissions(dir.join("hooks/pre-push"), fs::Permissions::from_mode(0o755)))
        .context(|| "cannot create the shadow")
}

impl Exchange {
    /// Makes the credentials in remotes' URLs known values.
    pub fn learn_credentials(&self, config: &Config) {
        let urls = config.0.iter().filter(|(key, _)| key.starts_with("remote.") && key.ends_with("url"));
        let secrets = urls.filter_map(|(_, url)| without_credentials(url).1).filter_map(|it| it.rsplit(':').next());
        self.masker.known.learn(secrets.map(Secret::new).collect());
    }

    pub fn publish_settings(&self, config: &Config) -> Result<()> {
        let mut exclude = self.project.policy.paths.emptied_patterns().join("\n").into_bytes();
        exclude.extend(self.rules(config, "core.excludesfile", ["ignore", "info/exclude", ".gitignore"]));
        let attributes = self.rules(config, "core.attributesfile", ["attributes", "info/attributes", ".gitattributes"]);
        // Global attributes give way to the project's, which those in `info` would not.
        let attributes_file = "[core]\n\tattributesFile = .git/veilfs/attributes\n";
        let copied = copied(config) + if attributes.trim().is_empty() { "" } else { attributes_file };
        let files =
            [(COPIED_CONFIG, copied.into_bytes()), ("veilfs/exclude", exclude), ("veilfs/attributes", attributes)];
        let [config, exclude, attributes] = files.map(|(path, text)| (path, self.mask_text(&text)));

        // The agent and its tools add lines of their own to `info/exclude`, which stay.
        let before = self.dir.read(exclude.0).ok().flatten().unwrap_or_default();
        let mut merged = exclude.1.clone();
        let current = self.dir.read("info/exclude").ok().flatten().unwrap_or_default();
        let is_new = |line: &&[u8]| !before.lines().chain(exclude.1.lines()).any(|old| old == line.trim_end());
        merged.extend(current.lines_with_terminator().filter(is_new).flatten());
        self.dir.ensure("info/exclude", &merged)?;
        [config, exclude, attributes].iter().try_for_each(|(path, text)| self.dir.ensure(path, text))
    }

    /// The ignore or attribute rules that apply to the project from outside it, weakest first.
    fn rules(&self, config: &Config, key: &str, [global, info, in_tree]: [&str; 3]) -> Vec<u8> {
        let home = std::env::home_dir().unwrap_or_default();
        let global = match config.get(key) {
            Some(path) => path.strip_prefix("~/").map_or_else(|| path.into(), |path| home.join(path)),
            None => {
                std::env::var_os("XDG_CONFIG_HOME").map_or(home.join(".config"), PathBuf::from).join("git").join(global)
            }
        };
        let top = &self.repository.git.start_in;
        let mut files = vec![(global, top.as_path()), (self.repository.common.join(info), top)];
        let above: Vec<&Path> = self.project.root.ancestors().skip(1).filter(|dir| dir.starts_with(top)).collect();
        files.extend(above.into_iter().rev().map(|dir| (dir.join(in_tree), dir)));
        // The agent could turn a file in the project into a link to any other.
        let is_outside = |file: &Path| {
            let inside = file.strip_prefix(&self.project.root);
            file.is_absolute() && inside.ok().is_none_or(|inside| inside.starts_with(".git"))
        };
        let mut rules = b"\n".to_vec();
        for (file, dir) in files.iter().filter(|(file, _)| is_outside(file) && file.is_file()) {
            let below = self.project.root.strip_prefix(dir).unwrap_or(Path::new("")).to_string_lossy();
            let text = fs::read(file).unwrap_or_default();
            for line in text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text).lines() {
                rules.extend(rerooted(line, &below).into_iter().flatten());
            }
        }
        rules
    }
}

/// A rule of some directory, as one of its subdirectory `below`. `None` if it cannot apply there.
fn rerooted(line: &[u8], below: &str) -> Option<Vec<u8>> {
    let (negation, rule) = line.split_at(usize::from(line.starts_with(b"!")));
    let pattern = rule.fields().next().filter(|_| !line.starts_with(b"#"))?;
    let anchored = pattern[..pattern.len() - 1].contains(&b'/');
    let mut rest = rule;
    if anchored && !below.is_empty() {
        rest = rule.strip_prefix(b"/").unwrap_or(rule);
        for name in below.split('/') {
            let (first, after) = rest.split_once_str("/")?;
            if first == b"**" {
                break;
            }
            globset::Glob::new(first.to_str().ok()?).ok()?.compile_matcher().is_match(name).then_some(())?;
            rest = after;
        }
        return Some([negation, b"/", rest, b"\n"].concat());
    }
    Some([negation, rest, b"\n"].concat())
}

fn copied(config: &Config) -> String {
    let quoted = |text: &str| format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"));
    let mut text = String::new();
    for (key, value) in &config.0 {
        let Some((section, name)) = key.rsplit_once('.') else { continue };
        let (pattern, heading) = match section.split_once('.') {
            Some((section, sub)) => (format!("{section}.*.{name}"), format!("{section} {}", quoted(sub))),
            None => (key.clone(), section.to_owned()),
        };
        if COPIED_KEYS.contains(&pattern.as_str()) {
            text += &format!("[{heading}]\n\t{name} = {}\n", quoted(&without_credentials(value).0));
        }
    }
    text
}

/// A URL with no login and no query, and the login that it had. Other text stays as it is.
fn without_credentials(url: &str) -> (String, Option<&str>) {
    let Some((scheme, rest)) = url.split_once("://") else { return (url.into(), None) };
    match rest.rsplit_once('@') {
        Some((user, _)) if scheme.contains("ssh") && !user.contains(':') => (url.into(), None),
        split => {
            let place = split.map_or(rest, |(_, place)| place);
            (
                format!("{scheme}://{}", place.split(['?', '#']).next().unwrap_or_default()),
                split.map(|(login, _)| login),
            )
        }
    }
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

    #[test]
    fn rules_from_above_follow_the_project_down() {
        for (rule, below) in [
            ("*.log", Some("*.log\n")),
            ("build/", Some("build/\n")),
            ("/apps/shop/dist/", Some("/dist/\n")),
            ("!apps/*/keep", Some("!/keep\n")),
            ("**/tmp/x", Some("/**/tmp/x\n")),
            ("/apps/blog/dist", None),
            ("/dist", None),
            ("# a note", None),
        ] {
            assert_eq!(rerooted(rule.as_bytes(), "apps/shop").as_deref(), below.map(str::as_bytes), "{rule}");
        }
    }
}
