//! Decides whether a program may run, and whether it stays traced.
//!
//! The judge first works out what the program really is, since whoever started it can choose its name. It then matches
//! the command line against the policy's patterns, and checks that no environment variable makes the program run other
//! code. Shells may always run, but they stay traced.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use bstr::ByteSlice;
use regex::bytes::Regex;

use super::Rules;
use super::immutable::{self, Found, Inode};
use super::program::{self, Program};
use super::variables::{Baseline, Reach};
use crate::error::{Context, Result};
use crate::text::shown_bytes;

pub(super) const SHELLS: [&str; 8] = ["sh", "bash", "dash", "zsh", "ash", "ksh", "mksh", "fish"];
/// The names of interpreters, without their version numbers.
pub(super) const INTERPRETERS: [&str; 11] =
    ["node", "nodejs", "bun", "deno", "python", "pypy", "ruby", "perl", "php", "java", "lua"];
/// The commands of veilfs that are meant for the agent.
const OWN_COMMANDS: [&str; 3] = ["task", "explain", "filter"];
/// A pattern must start like this to admit a program that lies in the project.
pub(super) const PROJECT_PREFIX: &str = r"^\./";

pub(super) enum Verdict {
    /// The program runs and is no longer traced, so it can start anything.
    Free,
    /// The program runs and stays traced, so each program that it starts is judged too.
    Supervised,
    Refused(Refusal),
}

pub(super) struct Refusal {
    pub line: Vec<u8>,
    pub reason: String,
}

/// One way to spell what a program is about to do: `pnpm test` is also `node /usr/bin/pnpm test`.
struct Spelling<'a> {
    name: OsString,
    arguments: &'a [OsString],
}

impl Spelling<'_> {
    fn line(&self) -> Vec<u8> {
        program::line(&self.name, self.arguments)
    }

    fn is_project_file(&self) -> bool {
        self.name.as_bytes().starts_with(b"./")
    }

    /// Returns the arguments that start before the offset `end` in [`Self::line`].
    fn arguments_before(&self, end: usize) -> impl Iterator<Item = &OsString> {
        let mut start = program::quoted(self.name.as_bytes()).len() + 1;
        self.arguments.iter().take_while(move |argument| {
            let inside = start < end;
            start += program::quoted(argument.as_bytes()).len() + 1;
            inside
        })
    }
}

pub(super) struct Judge {
    allow: Vec<Regex>,
    supervised: Vec<Regex>,
    permitted_variables: Vec<String>,
    root: PathBuf,
    veilfs: Inode,
    user_namespace: Inode,
    baseline: Baseline,
    /// The agent's own program, which it may start again. This is `None` if that program could run any code, as a shell
    /// or an interpreter can.
    agent: Option<Inode>,
    /// The judge of the floor's list, if that is not the only one.
    floor: Option<Box<Judge>>,
}

impl Judge {
    pub fn new(rules: Rules) -> Result<Self> {
        let compiled = |sources: &[String]| -> Result<Vec<Regex>> {
            sources.iter().map(|source| Regex::new(source).context(|| "bad pattern in [commands]")).collect()
        };
        let own = |name: &str| Inode::of(Path::new("/proc/self").join(name)).context(|| "cannot read /proc/self");
        Ok(Self {
            allow: compiled(&rules.allow)?,
            supervised: compiled(&[rules.supervised, rules.profile].concat())?,
            permitted_variables: rules.env,
            root: rules.root.into(),
            veilfs: own("exe")?,
            user_namespace: own("ns/user")?,
            baseline: Baseline::default(),
            agent: None,
            floor: rules.floor.map(|floor| Self::new(*floor)).transpose()?.map(Box::new),
        })
    }

    /// Takes note of the command that the user gave, which always runs. Returns true if it is only a launcher, such as
    /// `env` or a wrapper script, so that the next program which it executes is the real agent.
    pub fn admit_agent(&mut self, program: &Program) -> bool {
        self.floor.as_mut().map(|floor| floor.admit_agent(program));
        self.baseline = Baseline::new(&program.environment);
        let name = self.installed_name(program).unwrap_or(program.file_name());
        let shell = is_one_of(name, &SHELLS);
        let own_purpose = !shell && name != "env" && !is_one_of(name, &INTERPRETERS) && program.id != self.veilfs;
        self.agent = (own_purpose && program.is_at(&program.path)).then_some(program.id);
        name == "env" || shell && installed_script(program).is_some()
    }

    /// Takes the agent's helpers off the program's `PATH`. Returns each entry that has changed, padded with zeros to its
    /// old length, and its offset in the environment's bytes.
    pub fn take_helpers_off(&self, program: &mut Program) -> Vec<(usize, Vec<u8>)> {
        let (mut offset, mut changes) = (0, Vec::new());
        for entry in &mut program.environment {
            let length = entry.len();
            if let Some(shorter) = self.baseline.without_helpers(entry, &self.permitted_variables) {
                changes.push((offset, [shorter.as_bytes(), &vec![0; length - shorter.len()]].concat()));
                *entry = shorter;
            }
            offset += length + 1;
        }
        changes
    }

    pub fn judge(&self, program: &Program) -> Verdict {
        let stricter = |own| match (own, self.floor.as_ref().map(|floor| floor.decide(program)).transpose()?) {
            (Verdict::Free, Some(of_floor)) => Ok(of_floor),
            (own, _) => Ok(own),
        };
        self.decide(program).and_then(stricter).unwrap_or_else(|reason| {
            let spelling = installed_script(program)
                .unwrap_or_else(|| Spelling { name: program.called().into(), arguments: &program.argv[1..] });
            Verdict::Refused(Refusal { line: spelling.line(), reason })
        })
    }

    /// Returns the verdict for a program that may run, or else the reason why it may not.
    fn decide(&self, program: &Program) -> Result<Verdict, String> {
        if program.user_namespace != self.user_namespace {
            return Err("it is in a user namespace of its own, where a path can lead to any file".into());
        }
        let arguments = &program.argv[1..];
        let ours = program.id == self.veilfs && arguments.first().is_some_and(|verb| is_one_of(verb, &OWN_COMMANDS));
        if ours || Some(program.id) == self.agent {
            return self.unless_tampered(program, Reach::Interpreter, Verdict::Supervised);
        }
        if !program.is_at(&program.path) {
            let name = self.project_name(&program.path, program).filter(|_| {
                // /proc still shows a path for a program that has been deleted or replaced, so the file there must be
                // checked.
                Inode::of(&program.path).is_ok_and(|id| id == program.id)
            });
            let spellings = Vec::from_iter(name.map(|name| Spelling { name, arguments }));
            return self.listed(program, &spellings)?.ok_or_else(|| {
                "the program is not an installed one: the agent could have written or changed it".into()
            });
        }
        if is_loader(program.file_name()) {
            return Err("the dynamic loader can run any file".into());
        }
        let Some(name) = self.installed_name(program) else {
            return Err(format!("the program is {} under another name", shown_bytes(program.file_name().as_bytes())));
        };
        let itself = Spelling { name: name.into(), arguments };
        let spellings = Vec::from_iter([installed_script(program), self.project_script(program), Some(itself)]);
        let launcher =
            is_one_of(name, &SHELLS) || name == "env" && arguments.iter().any(|word| starts_something(word.as_bytes()));
        match self.listed(program, &Vec::from_iter(spellings.into_iter().flatten()))? {
            Some(verdict) => Ok(verdict),
            None if launcher => self.unless_tampered(program, Reach::Loader, Verdict::Supervised),
            None => Err("it is not on the policy's list of commands".into()),
        }
    }

    /// Returns the verdict of the first list that has a pattern for one of the spellings, or `None` if no list has.
    fn listed(&self, program: &Program, spellings: &[Spelling]) -> Result<Option<Verdict>, String> {
        let mut objection = None;
        for (patterns, reach, verdict) in
            [(&self.allow, Reach::Children, Verdict::Free), (&self.supervised, Reach::Interpreter, Verdict::Supervised)]
        {
            for spelling in spellings {
                let line = spelling.line();
                // Only a pattern that is meant for project files may admit one. Otherwise the agent could give its own
                // file a name that some broad pattern matches.
                let applies = |pattern: &&Regex| !spelling.is_project_file() || is_for_project(pattern);
                for pattern in patterns.iter().filter(applies) {
                    let Some(found) = pattern.find(&line) else { continue };
                    match self.path_objection(pattern, spelling.arguments_before(found.end()), program) {
                        Some(reason) => objection = Some(reason.to_owned()),
                        None => return self.unless_tampered(program, reach, verdict).map(Some),
                    }
                }
            }
        }
        objection.map_or(Ok(None), Err)
    }

    /// Checks the paths that a pattern such as `^node scripts/` has matched. Returns an objection if they could lead
    /// somewhere else than the pattern means.
    fn path_objection<'a>(
        &self,
        pattern: &Regex,
        matched: impl Iterator<Item = &'a OsString>,
        program: &Program,
    ) -> Option<&'static str> {
        let names_paths = pattern.as_str().split_once(' ').is_some_and(|(_, arguments)| arguments.contains('/'));
        let paths = matched.map(|word| word.as_bytes()).filter(|word| names_paths && word.contains(&b'/'));
        for path in paths {
            if path.split_str("/").any(|step| step == b"..") {
                return Some("a path in it leaves the directory that the policy names");
            }
            if !path.starts_with(b"/") && !path.contains_str("://") && !self.in_root(program) {
                return Some("the policy names a relative path, so run it from the project's top directory");
            }
        }
        None
    }

    /// Returns `verdict`, unless the agent has set a variable that could make the program run other code.
    fn unless_tampered(&self, program: &Program, reach: Reach, verdict: Verdict) -> Result<Verdict, String> {
        match self.baseline.unsafe_change(&program.environment, reach, &self.permitted_variables) {
            Some(name) => Err(format!("{} was changed, which could make it run other code", shown_bytes(name))),
            None => Ok(verdict),
        }
    }

    /// Returns the name that the program was called by, if it is really installed under that name. The file's own name
    /// would not do: programs such as git and busybox act on the name that they are called by, and `sh` and `python3`
    /// are usually links to a file with another name.
    fn installed_name<'a>(&self, program: &'a Program) -> Option<&'a OsStr> {
        let called = program.called();
        let dirs = program.path.parent().into_iter().chain(self.baseline.path.iter().map(PathBuf::as_path));
        let installed = called == program.file_name()
            || program.is_at(program.argv[0].as_ref())
            || dirs.into_iter().any(|dir| program.is_at(&dir.join(called)));
        installed.then_some(called).or(Some(program.file_name()).filter(|name| is_one_of(name, &SHELLS)))
    }

    /// Returns the spelling with the script's name, if the program is about to interpret a script in the project.
    fn project_script<'a>(&self, program: &'a Program) -> Option<Spelling<'a>> {
        if !self.allow.iter().chain(&self.supervised).any(is_for_project) {
            return None;
        }
        program.script_positions().find_map(|position| {
            let name = self.project_name(program.argv[position].as_ref(), program)?;
            let arguments = &program.argv[position + 1..];
            program.interprets(&self.root.join(&name), position).then_some(Spelling { name, arguments })
        })
    }

    /// Spells `path` as `./` followed by its path in the project. Returns `None` if it leads elsewhere or holds `..`.
    fn project_name(&self, path: &Path, program: &Program) -> Option<OsString> {
        let below = match path.strip_prefix(&self.root) {
            Ok(below) => below,
            Err(_) => Some(path.strip_prefix(".").unwrap_or(path)).filter(|_| self.in_root(program))?,
        };
        let plain = below.components().all(|step| matches!(step, Component::Normal(_)));
        plain.then(|| Path::new(".").join(PathBuf::from_iter(below)).into())
    }

    fn in_root(&self, program: &Program) -> bool {
        Inode::of(&self.root).is_ok_and(|root| root == program.directory)
    }
}

/// Returns the spelling with the script's name, if the program is about to interpret a script at an immutable path.
fn installed_script(program: &Program) -> Option<Spelling<'_>> {
    program.script_positions().find_map(|position| {
        let script = Path::new(&program.argv[position]);
        let installed = matches!(immutable::find(script), Found::Immutable(_)) && program.interprets(script, position);
        let name = script.file_name().filter(|_| installed)?.into();
        Some(Spelling { name, arguments: &program.argv[position + 1..] })
    })
}

fn is_for_project(pattern: &Regex) -> bool {
    pattern.as_str().starts_with(PROJECT_PREFIX)
}

/// Whether `name`, without any version number at its end, is in `names`.
pub(super) fn is_one_of(name: &OsStr, names: &[&str]) -> bool {
    name.to_str().is_some_and(|name| names.contains(&name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.')))
}

fn is_loader(name: &OsStr) -> bool {
    let name = name.as_bytes();
    ["ld-", "ld.", "ld64.", "libc."].iter().any(|start| name.starts_with(start.as_bytes())) && name.contains_str(".so")
}

/// Whether an argument gives `env` a command to start. Without one, `env` only prints the environment.
fn starts_something(word: &[u8]) -> bool {
    program::is_command(word) || word.starts_with(b"-S")
}
