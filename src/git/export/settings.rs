//! Makes an empty shadow, and keeps its config, ignore rules and attributes up to date.
//!
//! The agent's git needs these to judge the work tree as the user's git does.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use bstr::ByteSlice;

use super::{Exporter, learn::without_credentials};
use crate::error::{Context, Result};
use crate::git::format::{Format, HEAD};
use crate::git::repo::Config;

/// The file with the copied settings. The shadow's `config`, which the agent may edit, includes it. Its presence also
/// marks a directory as a shadow.
const COPIED_CONFIG: &str = "veilfs/config";

/// The keys that are copied, where `*` stands for any subsection. None of them names a command or holds a credential.
const COPIED_KEYS: &str = include_str!("template/copied-keys");

/// The shadow's own settings. They turn off repacking, which would fail on a twin because it does not match its real
/// id, and pruning, which would remove objects that the id map relies on.
const OWN_CONFIG: &str = include_str!("template/config");

/// This hook refuses a push from a shadow with twins, which would publish commits without their protected files.
const PRE_PUSH: &str = include_str!("template/pre-push.sh");

/// Makes a repository with no commit at `dir`.
fn skeleton(dir: &Path, format: Format, head: &str) -> Result<()> {
    let subdirs = ["hooks", "info", "objects/info", "objects/pack", "refs/heads", "refs/tags", "veilfs"];
    let config = format.config() + OWN_CONFIG;
    let files = [("HEAD", head), ("config", &config), (COPIED_CONFIG, ""), ("hooks/pre-push", PRE_PUSH)];
    (subdirs.iter().try_for_each(|sub| fs::create_dir_all(dir.join(sub))))
        .and_then(|()| files.iter().try_for_each(|(name, text)| fs::write(dir.join(name), text)))
        .and_then(|()| fs::set_permissions(dir.join("hooks/pre-push"), fs::Permissions::from_mode(0o755)))
        .context(|| "cannot create the shadow")
}

impl Exporter<'_> {
    /// Whether the shadow exists, was made for this repository's hash function, and can still be read.
    pub fn shadow_is_sound(&self) -> bool {
        let dir = &self.shadow.dir;
        let is_readable = dir.has(COPIED_CONFIG) && dir.branches().is_ok() && dir.list("objects/pack").is_ok();
        is_readable && self.ledger.id_len == self.real.format.id_len()
    }

    /// Puts an empty shadow in place of whatever is there.
    pub fn create_shadow(&mut self) -> Result<()> {
        self.shadow.dir.set_aside(&self.record_dir.attic)?;
        self.record_dir.forget_seen_index();
        let (new, head) = (self.shadow.dir.scratch_path()?, self.real.refs[HEAD].clone());
        skeleton(&new, self.real.format, &head.text())?;
        self.shadow.dir.place(&new, "")?;
        self.ledger.refs.insert(HEAD.into(), head);
        (self.ledger.id_len, self.progress.index_stamp) = (self.real.format.id_len(), None);
        Ok(())
    }

    /// Brings the shadow's copies of the user's settings, ignore rules and attributes up to date.
    pub fn export_settings(&self, config: &Config) -> Result<()> {
        let mut exclude = self.masking.policy.paths.emptied_patterns().join("\n").into_bytes();
        exclude.extend(self.rules(config, "core.excludesfile", ["ignore", "info/exclude", ".gitignore"]));
        let attributes = self.rules(config, "core.attributesfile", ["attributes", "info/attributes", ".gitattributes"]);
        // The rules go in a file of their own, since in `info/attributes` they would override the project's.
        let attributes_file = "[core]\n\tattributesFile = .git/veilfs/attributes\n";
        let copied = copied(config) + if attributes.trim().is_empty() { "" } else { attributes_file };
        let files =
            [(COPIED_CONFIG, copied.into_bytes()), ("veilfs/exclude", exclude), ("veilfs/attributes", attributes)];
        let [config, exclude, attributes] = files.map(|(path, text)| (path, self.masking.mask_text(&text)));

        // The agent and its tools add lines of their own to `info/exclude`, which stay.
        let before = self.shadow.dir.read(exclude.0).ok().flatten().unwrap_or_default();
        let mut merged = exclude.1.clone();
        let current = self.shadow.dir.read("info/exclude").ok().flatten().unwrap_or_default();
        let is_new = |line: &&[u8]| !before.lines().chain(exclude.1.lines()).any(|old| old == line.trim_end());
        merged.extend(current.lines_with_terminator().filter(is_new).flatten());
        self.shadow.dir.ensure("info/exclude", &merged)?;
        [config, exclude, attributes].iter().try_for_each(|(path, text)| self.shadow.dir.ensure(path, text))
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
        // Files in the project are skipped, because the agent could replace one with a symlink to any other file.
        let is_agents = |file: &Path| file.strip_prefix(root).is_ok_and(|inside| !inside.starts_with(".git"));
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
