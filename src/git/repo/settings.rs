//! Reads the real repository's configuration, and checks that it runs no program which an agent can write.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use bstr::ByteSlice;

use super::RealRepo;
use crate::error::{Error, Result};
use crate::git::format::{Config, is_include};
use crate::text::shown;

/// The last names of the keys whose values are commands that a fetch, a push or a signature may run.
const COMMAND_KEYS: [&str; 10] = [
    "sshcommand",
    "askpass",
    "gitproxy",
    "helper",
    "program",
    "uploadpack",
    "receivepack",
    "defaultkeycommand",
    "alternaterefscommand",
    "path",
];
/// The user's variables that start with `GIT_` are dropped, since most choose a repository. These are the exceptions.
const PASSED_PREFIXES: [&str; 5] = ["GIT_SSH", "GIT_ASKPASS", "GIT_SSL", "GIT_PROXY", "GIT_HTTP"];

/// Returns the path that git makes of `text`, where a relative one starts at `dir`.
fn expanded(text: &str, dir: &Path) -> PathBuf {
    let in_home = ["~/", "$HOME/", "${HOME}/"].iter().find_map(|start| text.strip_prefix(start));
    in_home.map_or_else(|| dir.join(text), |rest| std::env::home_dir().unwrap_or_default().join(rest))
}

impl RealRepo {
    pub fn read_config(&mut self) -> Result<()> {
        let listing = self.git.run(["config", "-z", "--list"])?;
        let items = listing.split_str("\0").filter_map(|item| item.to_str().ok()).filter(|item| !item.is_empty());
        let pairs = items.map(|item| item.split_once('\n').unwrap_or((item, "true")));
        let mut settings: Vec<_> = pairs.map(|(key, value)| (key.into(), value.into())).collect();
        // The last ones are veilfs's own, from the command line.
        settings.truncate(settings.len().saturating_sub(super::command::INERT.len()));
        self.config = Arc::new(Config(settings));
        Ok(())
    }

    /// Returns the path that the setting `key` names, where a relative one starts at the top of the work tree.
    pub fn config_path(&self, key: &str) -> Option<PathBuf> {
        self.config.get(key).map(|text| super::command::without_dots(&expanded(text, &self.git.start_in)))
    }

    /// Refuses if git reads a config file that an agent can write, or would read one if the agent made it.
    pub(super) fn check_config_files(&self) -> Result<()> {
        let listing = self.git.run(["config", "-z", "--list", "--show-origin"])?;
        let fields: Vec<_> = listing.split_str("\0").map(|field| field.to_str_lossy()).collect();
        let mut files = BTreeSet::new();
        for [origin, item] in fields.as_chunks().0 {
            let Some(file) = origin.strip_prefix("file:").map(|file| self.git.start_in.join(file)) else { continue };
            let included = item.split_once('\n').filter(|(key, _)| is_include(key));
            files.extend(included.map(|(_, path)| expanded(path, file.parent().unwrap_or(&file))));
            files.insert(file);
        }
        files.iter().find(|file| self.git.program.is_exposed(file)).map_or(Ok(()), |file| {
            let file = shown(super::command::without_dots(file));
            Err(Error::failure(format!(
                "git reads settings from {file}, which the agent can write; the user can add it to paths.read_only"
            )))
        })
    }

    /// Whether a command line or a list of directories names a file that an agent can write.
    fn names_exposed(&self, text: &str) -> bool {
        let mut words = text.split(|c: char| c.is_whitespace() || "=:;&|<>()'\"!".contains(c));
        words.any(|word| {
            let path = expanded(word, Path::new(""));
            path.is_absolute() && self.git.program.is_exposed(&path)
        })
    }

    /// Returns a git command that may use the user's credentials and keys, and so runs the user's helper programs. It
    /// starts in the git directory, where a relative path leads to nothing of the agent's.
    pub fn as_user(&self, args: &[&str]) -> Result<Command> {
        if self.git.program.owner.is_some() {
            return Err(Error::failure("veilfs runs as root here, and does not run another user's git settings"));
        }
        self.check_config_files()?;
        let is_command =
            |key: &str| !key.starts_with("submodule.") && COMMAND_KEYS.contains(&key.rsplit('.').next().unwrap_or(key));
        let climbs = |value: &str| value.split([' ', '!', '\'', '"']).any(|word| word.starts_with("../"));
        let commands = self.config.0.iter().filter(|(key, _)| is_command(key) && !is_include(key));
        if let Some((key, _)) = commands.into_iter().find(|(_, value)| self.names_exposed(value) || climbs(value)) {
            let key = shown(key.rsplit('.').next().unwrap_or(key));
            return Err(Error::failure(format!(
                "git's `{key}` setting names a file that the agent can write; the user can move that file, or add it to \
                 paths.read_only"
            )));
        }
        let mut command = self.git.command(args);
        // With no terminal to ask on, a missing password must be an error and not a wait.
        command.envs([("GIT_TERMINAL_PROMPT", "0"), ("SSH_ASKPASS", "false"), ("SSH_ASKPASS_REQUIRE", "force")]);
        for (name, value) in std::env::vars_os() {
            let (text, is_kept) =
                (name.to_string_lossy(), ["PATH", "LC_ALL", "SSH_ASKPASS_REQUIRE"].map(Into::into).contains(&name));
            let is_passed = !text.starts_with("GIT_") || PASSED_PREFIXES.iter().any(|start| text.starts_with(start));
            // A variable such as `PYTHONPATH` can make a helper load code from the project.
            if !is_kept && is_passed && (text == "SSH_AUTH_SOCK" || !self.names_exposed(&value.to_string_lossy())) {
                command.env(&name, value);
            }
        }
        command.env_remove("GIT_ALLOW_PROTOCOL").current_dir(&self.git.git_dir);
        Ok(command)
    }
}
