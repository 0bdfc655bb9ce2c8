//! Finds environment variables that would make a permitted program run other code.
//!
//! `LD_PRELOAD=./x.so ls` runs the agent's code although only `ls` is on the list. So the guard compares each program's
//! environment with the one that the agent started with, and refuses changes to such variables.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use bstr::ByteSlice;

use super::immutable::{self, Found};

/// How much a variable can do, and so which programs it is refused for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Reach {
    /// Loads code into any program.
    Loader,
    /// Loads code into an interpreter.
    Interpreter,
    /// Names another program to start. That matters only for allowed commands, whose children are not judged.
    Children,
}

/// The names of the variables of each reach. Letter case is ignored, because npm ignores it. A `*` at either end stands
/// for any text.
const VARIABLES: [(Reach, &str); 3] = [
    (Reach::Loader, "LD_* GCONV_PATH GLIBC_TUNABLES LOCPATH OPENSSL_CONF OPENSSL_ENGINES OPENSSL_MODULES"),
    (
        Reach::Interpreter,
        "NODE_OPTIONS NODE_PATH BUN_OPTIONS BUN_BE_BUN ELECTRON_RUN_AS_NODE \
         PYTHONPATH PYTHONHOME PYTHONSTARTUP PYTHONINSPECT PYTHONUSERBASE PYTHONWARNINGS PYTHONBREAKPOINT \
         PYTHONPYCACHEPREFIX PYTHONPLATLIBDIR PYTEST_ADDOPTS PYTEST_PLUGINS PERL5OPT PERL5LIB PERL5DB PERLLIB \
         RUBYOPT RUBYLIB GEM_HOME GEM_PATH BUNDLE_GEMFILE LUA_INIT* LUA_PATH* LUA_CPATH* PHPRC PHP_INI_SCAN_DIR \
         JAVA_TOOL_OPTIONS *JAVA_OPTIONS JAVA_OPTS MAVEN_OPTS GRADLE_OPTS CLASSPATH DOTNET_STARTUP_HOOKS",
    ),
    (
        Reach::Children,
        "PATH SHELL ENV BASH_ENV BASH_FUNC_* SHELLOPTS PS4 ZDOTDIR *PAGER *EDITOR VISUAL BROWSER *ASKPASS \
         LESS LESSOPEN LESSCLOSE GIT_CONFIG* GIT_EXEC_PATH GIT_EXTERNAL_DIFF GIT_SSH* GIT_PROXY_COMMAND \
         GIT_TEMPLATE_DIR GIT_ALLOW_PROTOCOL RIPGREP_CONFIG_PATH TAR_OPTIONS NPM_CONFIG_* PNPM_CONFIG_* YARN_* \
         COREPACK_HOME MAKEFLAGS GNUMAKEFLAGS MAKEFILES CC CXX JAVA_HOME GOFLAGS GOROOT RUSTC RUSTDOC RUSTFLAGS \
         *_RUSTFLAGS *_RUSTC *_WRAPPER *_RUNNER *_LINKER RUSTUP_HOME RUSTUP_TOOLCHAIN CARGO_HOME CARGO_ALIAS_*",
    ),
];

/// Names that match the lists above but run nothing. A `GIT_CONFIG_KEY_n` is judged together with its
/// `GIT_CONFIG_VALUE_n`.
const INERT: &str = "GIT_CONFIG_COUNT GIT_CONFIG_NOSYSTEM GIT_CONFIG_KEY_* NPM_CONFIG_USER_AGENT NPM_CONFIG_LOGLEVEL \
                     NPM_CONFIG_COLOR NPM_CONFIG_FUND NPM_CONFIG_UPDATE_NOTIFIER";

/// The values that agents give a pager or an editor, so that it does not wait for a person.
const SILENCERS: [&str; 3] = ["cat", "true", ":"];

/// The environment that the agent was started with, which it did not choose.
#[derive(Default)]
pub(super) struct Baseline {
    entries: Vec<OsString>,
    pub path: Vec<PathBuf>,
    home: Option<PathBuf>,
}

impl Baseline {
    pub fn new(entries: &[OsString]) -> Self {
        let value =
            |start: &[u8]| entries.iter().find_map(|entry| entry.as_bytes().strip_prefix(start)).map(OsStr::from_bytes);
        let path = std::env::split_paths(value(b"PATH=").unwrap_or_default()).collect();
        Self { entries: entries.to_vec(), path, home: value(b"HOME=").map(PathBuf::from) }
    }

    /// Returns the entry `PATH=…` without the helpers' directories that the agent has added, if it has any. Claude Code,
    /// Codex and pi each put one, below a dot directory of the home, before every command.
    pub fn without_helpers(&self, entry: &OsStr, permitted: &[String]) -> Option<OsString> {
        let value = entry.as_bytes().strip_prefix(b"PATH=")?;
        let is_helper = |dir: &PathBuf| {
            let below = self.home.as_ref().and_then(|home| dir.strip_prefix(home).ok());
            below.is_some_and(|below| below.as_os_str().as_bytes().starts_with(b"."))
                && !self.path.contains(dir)
                && immutable::find(dir) == Found::Changeable
        };
        let (helpers, rest): (Vec<_>, Vec<_>) = std::env::split_paths(OsStr::from_bytes(value)).partition(is_helper);
        let applies = !helpers.is_empty() && !permitted.iter().any(|pattern| matches(pattern, b"PATH"));
        Some(OsString::from_iter([OsStr::new("PATH="), &std::env::join_paths(rest).ok().filter(|_| applies)?]))
    }

    /// Returns the name of the first variable that the agent has changed in an unsafe way. Variables with a reach above
    /// `reach`, and those that `permitted` names, are not considered.
    pub fn unsafe_change<'a>(
        &self,
        environment: &'a [OsString],
        reach: Reach,
        permitted: &[String],
    ) -> Option<&'a [u8]> {
        let changed = environment.iter().filter(|entry| !self.entries.contains(entry));
        changed
            .filter_map(|entry| entry.as_bytes().split_once_str("="))
            .filter(|(name, _)| !permitted.iter().any(|pattern| matches(pattern, name)))
            .find(|(name, value)| {
                reach_of(name).is_some_and(|its| its <= reach) && !self.is_harmless(name, value, environment)
            })
            .map(|(name, _)| name)
    }

    fn is_harmless(&self, name: &[u8], value: &[u8], environment: &[OsString]) -> bool {
        let silences = SILENCERS.iter().any(|silencer| silencer.as_bytes() == value);
        if let Some(number) = name.strip_prefix(b"GIT_CONFIG_VALUE_").filter(|_| silences) {
            let start = [b"GIT_CONFIG_KEY_", number, b"="].concat();
            let mut keys = environment.iter().filter_map(|entry| entry.as_bytes().strip_prefix(&start[..]));
            return keys.all(|key| matches("*.pager", key) || matches("*.editor", key));
        }
        match name {
            b"PATH" => std::env::split_paths(OsStr::from_bytes(value))
                .all(|dir| self.path.contains(&dir) || immutable::find(&dir) != Found::Changeable),
            _ if value.is_empty() || is_any(INERT, name) => true,
            // Shells set SHELL themselves.
            b"SHELL" => immutable::find(OsStr::from_bytes(value).as_ref()) != Found::Changeable,
            b"GIT_CONFIG_SYSTEM" | b"GIT_CONFIG_GLOBAL" => value == b"/dev/null",
            _ => silences && is_any("*PAGER *EDITOR *ASKPASS", name),
        }
    }
}

fn reach_of(name: &[u8]) -> Option<Reach> {
    VARIABLES.into_iter().find(|(_, patterns)| is_any(patterns, name)).map(|(reach, _)| reach)
}

fn is_any(patterns: &str, name: &[u8]) -> bool {
    patterns.split(' ').any(|pattern| matches(pattern, name))
}

fn matches(pattern: &str, name: &[u8]) -> bool {
    let (text, part) = match (pattern.strip_prefix('*'), pattern.strip_suffix('*')) {
        (Some(end), _) => (end, name.get(name.len().saturating_sub(end.len())..)),
        (_, Some(start)) => (start, name.get(..start.len())),
        _ => (pattern, Some(name)),
    };
    part.is_some_and(|part| part.eq_ignore_ascii_case(text.as_bytes()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn unsafe_change(entry: &str, reach: Reach) -> Option<String> {
        let baseline = Baseline::new(&["LD_LIBRARY_PATH=/opt/lib".into(), "PATH=/a:/b".into()]);
        let environment: Vec<_> = entry.split(';').map(Into::into).collect();
        baseline.unsafe_change(&environment, reach, &["RUST*".into()]).map(|name| name.to_str_lossy().into_owned())
    }

    #[test]
    fn variables_that_load_code_are_found_by_their_reach() {
        assert_eq!(unsafe_change("LD_PRELOAD=x.so", Reach::Loader).unwrap(), "LD_PRELOAD");
        assert_eq!(unsafe_change("LD_LIBRARY_PATH=/opt/lib:.", Reach::Loader).unwrap(), "LD_LIBRARY_PATH");
        assert_eq!(unsafe_change("NODE_OPTIONS=-r ./x", Reach::Loader), None);
        assert_eq!(unsafe_change("NODE_OPTIONS=-r ./x", Reach::Interpreter).unwrap(), "NODE_OPTIONS");
        assert_eq!(unsafe_change("GIT_PAGER=./x", Reach::Interpreter), None);
        for entry in ["GIT_PAGER=./x", "npm_config_script_shell=./x", "PATH=.:/a", "PATH=", "BASH_ENV=cat"] {
            assert!(unsafe_change(entry, Reach::Children).is_some(), "{entry}");
        }
    }

    #[test]
    fn an_agent_may_switch_git_settings_off_and_not_on() {
        let off = "GIT_CONFIG_SYSTEM=/dev/null;GIT_CONFIG_NOSYSTEM=1;GIT_CONFIG_COUNT=2;npm_config_user_agent=x;\
                   GIT_CONFIG_KEY_0=core.fsmonitor;GIT_CONFIG_VALUE_0=;GIT_CONFIG_KEY_1=core.pager;GIT_CONFIG_VALUE_1=cat";
        assert_eq!(unsafe_change(off, Reach::Children), None);
        for on in [
            "GIT_CONFIG_GLOBAL=./x",
            "GIT_CONFIG_PARAMETERS='core.pager=./x'",
            "GIT_CONFIG_KEY_0=core.pager;GIT_CONFIG_VALUE_0=./x",
            "GIT_CONFIG_KEY_0=core.hooksPath;GIT_CONFIG_KEY_0=core.pager;GIT_CONFIG_VALUE_0=cat",
        ] {
            assert!(unsafe_change(on, Reach::Children).is_some(), "{on}");
        }
    }

    #[test]
    fn the_users_own_values_and_everyday_ones_pass() {
        for entry in ["LD_LIBRARY_PATH=/opt/lib", "PATH=/b:/a", "GIT_PAGER=cat", "PAGER=", "CI=1", "RUSTFLAGS=-g"] {
            assert_eq!(unsafe_change(entry, Reach::Children), None, "{entry}");
        }
    }
}
