//! Makes an empty shadow, and keeps its config, ignore rules and attributes up to date.
//!
//! The agent's git needs these to judge the work tree as the user's git does.

use std::fs;
use std::path::{Path, PathBuf};

use bstr::ByteSlice;

use super::{Exporter, LAYOUT, learn::without_credentials};
use crate::error::{Error, Result};
use crate::git::format::{BRANCHES, Config, HEAD, TreePath};
use crate::git::repo::COPIED_CONFIG;
use crate::text::shown;

/// The keys that are copied, where `*` stands for any subsection. None of them names a command or holds a credential.
const COPIED_KEYS: &str = include_str!("template/copied-keys");

/// The scripts through which the agent's git reaches the remotes, and the settings that make it use them.
const SCRIPTS: [(&str, &str); 3] = [
    ("veilfs/ask", include_str!("template/ask.sh")),
    ("veilfs/remote", include_str!("template/remote.sh")),
    ("veilfs/lfs", include_str!("template/lfs.sh")),
];
const REMOTE_CONFIG: &str = include_str!("template/remote-config");
const LFS_CONFIG: &str = include_str!("template/lfs-config");

impl Exporter<'_> {
    /// Whether the shadow exists, was made for this repository's hash function, and shows no sign of damage.
    pub fn shadow_is_sound(&self) -> bool {
        let (dir, is_old) = (&self.shadow.dir, self.ledger.layout != LAYOUT);
        let Ok(branches) = dir.branches() else { return false };
        // Git removes a branch's reflog along with the branch, so a reflog on its own means that something else did it.
        let mut agreed = self.ledger.refs.keys().filter(|name| name.starts_with(BRANCHES));
        let has_lost_branch = agreed.any(|name| !branches.contains_key(name) && dir.has_file(format!("logs/{name}")));
        let is_whole = dir.has(COPIED_CONFIG) && dir.list("objects/pack").is_ok() && (is_old || dir.has_all_parts());
        is_whole && !has_lost_branch && self.id_map.is_stored() && self.ledger.id_len == self.real.format.id_len()
    }

    /// Puts an empty shadow in place of whatever is there, and tells the user where that has gone.
    pub fn create_shadow(&mut self) -> Result<()> {
        let (dir, head) = (&self.shadow.dir, self.real.refs[HEAD].clone());
        let (old, is_news) = (dir.resting_place(&self.record_dir.attic)?, dir.has("") && !dir.is_boundary());
        dir.replace_whole(&dir.skeleton(self.real.format, &head.text())?, &old)?;
        if is_news {
            tracing::warn!(
                "{}: the view's .git was damaged, or was not this repository's shadow, so there is a new one. What had not \
                 landed is in {}, and `git fetch` can take a branch from there",
                self.masking.label(),
                shown(&old)
            );
        }
        self.record_dir.forget_seen_index();
        self.ledger.refs.insert(HEAD.into(), head);
        (self.ledger.id_len, self.ledger.layout) = (self.real.format.id_len(), LAYOUT);
        (self.progress.index_stamp, self.progress.settings) = (None, 0);
        Ok(())
    }

    /// Refuses a repository in which the agent's git would write false files or false commits, and warns of what will
    /// differ from a commit of the user's.
    pub fn check_supported(&self) -> Result<()> {
        let (config, label) = (&self.real.config, self.masking.label());
        for name in config.filters().into_iter().filter(|name| *name != "lfs") {
            if self.real.tracked(&format!(",attr:filter={name}"))?.iter().any(|path| self.masking.shows(path)) {
                let message =
                    format!("it stores files through the {} filter, which cannot run in the view", shown(name));
                return Err(Error::failure(message));
            }
        }
        if config.is_on("commit.gpgsign") && !self.masking.masker.policy().git.sign {
            tracing::warn!(
                "{label}: commit.gpgsign is set, but the agent's commits will not be signed; `sign = true` under [git] in \
                 veilfs.toml signs them with your key as they land"
            );
        }
        if !self.real.prefix.is_top() && !self.users_hooks().names.is_empty() {
            tracing::warn!("{label}: your hooks will not run on the agent's commits, as the project is a subdirectory");
        }
        Ok(())
    }

    /// Brings the shadow's copies of the user's settings, ignore rules, attributes and hooks up to date. `obstacles`
    /// are ignored too.
    pub fn export_settings(&mut self, obstacles: &[TreePath]) -> Result<()> {
        let (config, is_nested) = (&*self.real.config, !self.masking.place.as_os_str().is_empty());
        let place = self.masking.place.to_string_lossy();
        let emptied = self.masking.masker.policy().paths.emptied_patterns();
        let emptied = emptied.iter().filter_map(|line| rerooted(line.as_bytes(), if is_nested { &place } else { "" }));
        let mut exclude = bstr::concat(emptied);
        exclude.extend(self.masking.withheld.read().iter().chain(obstacles).flat_map(TreePath::pattern));
        exclude.extend(self.rules(config, "core.excludesfile", ["ignore", "info/exclude", ".gitignore"]));
        let attributes = self.rules(config, "core.attributesfile", ["attributes", "info/attributes", ".gitattributes"]);
        // The patterns of a sparse checkout do not fit a project that is a subdirectory. Its index says what is absent.
        let is_sparse = config.is_on("core.sparsecheckout") && self.real.prefix.is_top();
        let own = [
            (true, REMOTE_CONFIG),
            (config.has_lfs(), LFS_CONFIG),
            (is_sparse, "[core]\n\tsparseCheckout = true\n"),
            (config.is_on("commit.gpgsign"), "[commit]\n\tgpgSign = false\n"),
            // The rules go in a file of their own, since in `info/attributes` they would override the project's.
            (!attributes.trim().is_empty(), "[core]\n\tattributesFile = .git/veilfs/attributes\n"),
        ];
        let copied = own.iter().filter(|(applies, _)| *applies).fold(copied(config), |all, (_, text)| all + text);
        let mut files =
            vec![("veilfs/exclude", exclude), (COPIED_CONFIG, copied.into_bytes()), ("veilfs/attributes", attributes)];
        let patterns = is_sparse.then(|| fs::read(self.real.git.git_dir.join("info/sparse-checkout")).ok()).flatten();
        files.extend(patterns.map(|patterns| ("info/sparse-checkout", patterns)));
        let hooks = self.users_hooks();

        // Nothing is written unless it has changed, so that a step does not get in the way of `rm -r .git`.
        let state = format!("{files:?} {hooks:?} {}", self.masking.masker.fingerprint());
        let hash = xxhash_rust::xxh3::xxh3_64(state.as_bytes());
        if hash == self.progress.settings {
            return Ok(());
        }
        files.iter_mut().for_each(|(_, text)| *text = self.masking.mask_text(text));
        // The agent and its tools add lines of their own to `info/exclude`, which stay.
        let (dir, (record, exclude)) = (&self.shadow.dir, &files[0]);
        let [before, current] = [record, "info/exclude"].map(|path| dir.read(path).ok().flatten().unwrap_or_default());
        let is_new = |line: &&[u8]| !before.lines().chain(exclude.lines()).any(|old| old == line.trim_end());
        let own_lines = bstr::concat(current.lines_with_terminator().filter(is_new));
        dir.ensure("info/exclude", &[&exclude[..], &own_lines].concat())?;
        SCRIPTS.iter().try_for_each(|(path, text)| dir.ensure(path, text.as_bytes()))?;
        files.iter().try_for_each(|(path, text)| dir.ensure(path, text))?;
        self.export_hooks(&hooks)?;
        self.progress.settings = hash;
        Ok(())
    }

    /// Collects the ignore or attribute rules that apply to the project from outside it, weakest first.
    fn rules(&self, config: &Config, key: &str, [global, info, in_tree]: [&str; 3]) -> Vec<u8> {
        let home = std::env::home_dir().unwrap_or_default();
        let config_home = std::env::var_os("XDG_CONFIG_HOME").map_or(home.join(".config"), PathBuf::from);
        let global = match config.get(key) {
            Some(path) => path.strip_prefix("~/").map_or_else(|| path.into(), |path| home.join(path)),
            None => config_home.join("git").join(global),
        };
        let (top, root) = (&self.real.git.start_in, &self.real.project_root);
        let mut files = vec![(global, top.as_path()), (self.real.common.join(info), top)];
        let above: Vec<&Path> = root.ancestors().skip(1).filter(|dir| dir.starts_with(top)).collect();
        files.extend(above.into_iter().rev().map(|dir| (dir.join(in_tree), dir)));
        // Files that the agent can write are skipped, because it could replace one with a symlink to any other file.
        let is_agents = |file: &Path| self.real.git.program.is_exposed(file);
        let mut rules = b"\n".to_vec();
        for (file, dir) in files.iter().filter(|(file, _)| file.is_absolute() && !is_agents(file) && file.is_file()) {
            let below = root.strip_prefix(dir).unwrap_or(Path::new("")).to_string_lossy();
            let text = fs::read(file).unwrap_or_default();
            for line in text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text).lines() {
                rules.extend(rerooted(line, &below).into_iter().flatten());
            }
        }
        rules
    }
}

/// Rewrites a rule so that it means the same from the subdirectory `below`. Returns `None` if it cannot apply there.
fn rerooted(line: &[u8], below: &str) -> Option<Vec<u8>> {
    let (negation, rule) = line.split_at(usize::from(line.starts_with(b"!")));
    let pattern = rule.fields().next().filter(|_| !line.starts_with(b"#"))?;
    let is_anchored = pattern[..pattern.len() - 1].contains(&b'/');
    if !is_anchored || below.is_empty() {
        return Some([line, b"\n"].concat());
    }
    let mut rest = rule.strip_prefix(b"/").unwrap_or(rule);
    for name in below.split('/') {
        let (first, after) = rest.split_once_str("/")?;
        if first == b"**" {
            break;
        }
        globset::Glob::new(first.to_str().ok()?).ok()?.compile_matcher().is_match(name).then_some(())?;
        rest = after;
    }
    Some([negation, b"/", rest, b"\n"].concat())
}

/// Returns the text of a config file that has the `COPIED_KEYS` of `config`.
fn copied(config: &Config) -> String {
    let quoted = |text: &str| format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"));
    let mut text = String::new();
    for (key, value) in &config.0 {
        let Some((section, name)) = key.rsplit_once('.') else { continue };
        let (pattern, heading) = match section.split_once('.') {
            Some((section, sub)) => (format!("{section}.*.{name}"), format!("{section} {}", quoted(sub))),
            None => (key.clone(), section.to_owned()),
        };
        if COPIED_KEYS.lines().any(|copied| copied == pattern) {
            text += &format!("[{heading}]\n\t{name} = {}\n", quoted(&without_credentials(value).0));
        }
        if pattern == "remote.*.url" {
            text += "\tvcs = veilfs\n";
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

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
