//! Warns about patterns in `[commands]` that admit more than their author probably meant.
//!
//! For example, `^git` also admits `git -c alias.a=!X a`, which runs any program. Each pattern is tried on a list of
//! such command lines. This runs on the host, before the sandbox starts.

use std::ffi::OsStr;
use std::path::Path;

use regex::bytes::Regex;
use regex_syntax::hir::Look;
use regex_syntax::hir::literal::Extractor;

use super::judge::{INTERPRETERS, SHELLS, is_one_of};
use crate::policy::Policy;
use crate::text::shown;

/// Command lines that run code of the caller's choice inside the program itself.
const RUN_CODE: [&str; 8] =
    ["node -e X", "bun -e X", "deno eval X", "python -c X", "python3 -c X", "ruby -e X", "perl -e X", "php -r X"];

/// Command lines that start a program of the caller's choice.
const START_ANYTHING: [&str; 24] = [
    "sh -c X",
    "bash -c X",
    "zsh -c X",
    "env X",
    "xargs X",
    "timeout 1 X",
    "nohup X",
    "nice X",
    "find . -exec X ;",
    "awk BEGIN{system(X)}",
    "sed -n 1eX",
    "rg --pre X",
    "tar -I X",
    "git -c alias.a=!X a",
    "git config alias.a !X",
    "make -f X",
    "npx X",
    "npm exec X",
    "pnpm exec X",
    "pnpm dlx X",
    "yarn exec X",
    "uv run X",
    "cargo run",
    "go run X",
];

pub(super) fn warnings(policy: &Policy) -> Vec<String> {
    let lists = [("allow", &policy.commands.allow, true), ("supervised", &policy.commands.supervised, false)];
    let mut warnings = Vec::new();
    for (key, patterns, free) in lists {
        for pattern in patterns {
            let fault = fault(&pattern.0, free, policy);
            warnings.extend(fault.map(|fault| format!("commands.{key}: '{}' {fault}", shown(pattern.0.as_str()))));
        }
    }
    warnings
}

/// Says what is wrong with `pattern`, if anything. `free` is whether its commands run untraced.
fn fault(pattern: &Regex, free: bool, policy: &Policy) -> Option<String> {
    let syntax = regex_syntax::ParserBuilder::new().utf8(false).build().parse(pattern.as_str()).ok()?;
    if !syntax.properties().look_set_prefix().contains(Look::Start) {
        return Some("also matches in the arguments of any other command; start each alternative with ^".into());
    }
    let admitted = |lines: &[&'static str]| lines.iter().copied().find(|line| pattern.is_match(line.as_bytes()));
    if let Some(line) = admitted(&RUN_CODE) {
        return Some(format!("admits `{line}`, which runs any code; name the arguments too"));
    }
    if let Some(line) = admitted(&START_ANYTHING).filter(|_| free) {
        return Some(format!("admits `{line}`, which runs any program; narrow it, or move it to commands.supervised"));
    }
    let starts = Extractor::new().extract(&syntax);
    starts.literals()?.iter().find_map(|start| {
        let start = str::from_utf8(start.as_bytes()).ok()?;
        if start.starts_with('/') {
            return Some("never matches: a command line starts with the program's name, not its directory".into());
        }
        let code = project_code(start, free)?;
        let (path, is_dir) = code.strip_suffix('/').map_or((code, false), |dir| (dir, true));
        policy
            .paths
            .verdict(Path::new(path), is_dir)
            .read_only
            .is_none()
            .then(|| format!("runs {}, which the agent can write; add that to paths.read_only", shown(code)))
    })
}

/// Returns the project's file or directory that is run by a command line which begins with `start`.
fn project_code(start: &str, free: bool) -> Option<&str> {
    let mut words = start.split(' ');
    let name = words.next()?;
    let interprets = is_one_of(OsStr::new(name), &INTERPRETERS) || free && is_one_of(OsStr::new(name), &SHELLS);
    let code =
        if interprets { words.next().filter(|word| word.contains(['/', '.']))? } else { name.strip_prefix("./")? };
    Some(code.trim_start_matches("./")).filter(|code| !code.is_empty() && !code.starts_with(['/', '-']))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn warned(text: &str) -> String {
        let mut policy = Policy::default();
        policy.apply(text, Path::new("p.toml"), Path::new("/p"), true).unwrap();
        warnings(&policy).join("\n")
    }

    #[test]
    fn evidently_broad_patterns_are_named_with_what_they_admit() {
        for (pattern, says) in [
            ("git status", "start each alternative with ^"),
            ("^ls|pwd", "start each alternative with ^"),
            ("^git", "git -c alias"),
            ("^git (status|config)", "git config alias"),
            ("^node ", "node -e X"),
            ("^.*", "runs any code"),
            ("^find ", "-exec"),
            ("^node scripts/", "runs scripts/, which the agent can write"),
            (r"^python3 (a|b)\.py", "runs a.py"),
            (r"^\./gradlew test", "runs gradlew"),
            ("^/usr/bin/ls", "never matches"),
        ] {
            let warning = warned(&format!("commands.allow = ['{pattern}']"));
            assert!(warning.contains(says), "{pattern}: {warning}");
        }
    }

    #[test]
    fn narrow_patterns_pass_in_silence() {
        let policy = "paths.read_only = ['scripts/']\n[commands]\nsupervised = ['^find ', '^git ']\n\
                      allow = ['^pnpm (test|lint|build)', '^git (status|diff|log)', '^node scripts/', '^ls( |$)']";
        assert_eq!(warned(policy), "");
    }
}
