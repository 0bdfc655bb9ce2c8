//! Finds the commands that test, start or migrate a project, for `veilfs init` to propose as tasks.
//!
//! Only commands with a usual name count, so that nothing which deploys or publishes is proposed. The files are looked
//! for beside each env file, and one level below it.

use std::path::{Path, PathBuf};

use rustix::fs::FileType;
use toml::Value;
use yaml_rust2::{Yaml, YamlLoader};

use crate::backing::{self, Tree};
use crate::text::shown;

/// The names of the scripts and targets that become tasks.
const NAMES: [&str; 10] =
    ["test", "test:integration", "test:e2e", "check", "dev", "start", "run", "serve", "migrate", "db:migrate"];
/// The env files that a task is given, in the order in which later ones win. None of them is for production.
const ENV_FILES: [&str; 3] = [".env", ".dev.vars", ".env.local"];
const MAX_TASKS: usize = 12;
const MAX_SIZE: u64 = 1 << 20;

pub(super) struct Task {
    pub name: String,
    pub command: Vec<String>,
    /// The file that it comes from.
    pub source: PathBuf,
    pub env_files: Vec<PathBuf>,
    dir: PathBuf,
}

/// A directory of the project.
struct Place<'a> {
    tree: &'a Tree,
    dir: &'a Path,
}

/// A command's name, and its words.
type Command = (String, Vec<String>);
/// Reads one kind of file. It is `None` if the file is not valid.
type Reader = fn(&Place, &str) -> Option<Vec<Command>>;

const READERS: [(&[&str], Reader); 5] = [
    (&["package.json"], package_json),
    (&["pyproject.toml"], pyproject),
    (&["Cargo.toml"], cargo),
    (&["GNUmakefile", "Makefile", "makefile"], makefile),
    (&["compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml"], compose),
];

impl Place<'_> {
    fn has(&self, name: &str) -> bool {
        self.tree.stat(&self.dir.join(name)).is_ok()
    }

    /// The way to `name` in this directory or in one above it, as a workspace has its lock file at its top.
    fn nearest(&self, name: &str) -> Option<String> {
        let up = self.dir.ancestors().position(|dir| self.tree.stat(&dir.join(name)).is_ok())?;
        Some(format!("{}{name}", "../".repeat(up)))
    }
}

fn command(name: &str, words: &str) -> Command {
    (name.into(), words.split_whitespace().map(Into::into).collect())
}

fn package_json(place: &Place, text: &str) -> Option<Vec<Command>> {
    let package: serde_json::Value = serde_json::from_str(text).ok()?;
    let locks = [("pnpm-lock.yaml", "pnpm"), ("yarn.lock", "yarn"), ("bun.lock", "bun"), ("bun.lockb", "bun")];
    let manager = locks.iter().find(|(lock, _)| place.nearest(lock).is_some()).map_or("npm", |(_, manager)| manager);
    let is_script =
        |name: &&&str| package["scripts"][**name].as_str().is_some_and(|it| !it.contains("no test specified"));
    Some(NAMES.iter().filter(is_script).map(|name| command(name, &format!("{manager} run {name}"))).collect())
}

fn pyproject(place: &Place, text: &str) -> Option<Vec<Command>> {
    let project: toml::Table = text.parse().ok()?;
    let locks = [("uv.lock", "uv run "), ("poetry.lock", "poetry run "), ("pdm.lock", "pdm run ")];
    let by_lock = || locks.iter().find(|(lock, _)| place.nearest(lock).is_some()).map(|(_, start)| start.to_string());
    let start = place.nearest(".venv").map(|venv| format!("{venv}/bin/")).or_else(by_lock).unwrap_or_default();
    let python = if start.is_empty() { "python3".into() } else { format!("{start}python") };
    let mut commands = Vec::new();
    commands.extend(text.contains("pytest").then(|| command("test", &format!("{python} -m pytest"))));
    commands.extend(place.has("alembic.ini").then(|| command("migrate", &format!("{python} -m alembic upgrade head"))));
    for (name, action) in [("test", "test"), ("dev", "runserver"), ("migrate", "migrate")] {
        commands.extend(place.has("manage.py").then(|| command(name, &format!("{python} manage.py {action}"))));
    }
    let is_script = |name: &&&str| project.get("project").and_then(|it| it.get("scripts")?.get(**name)).is_some();
    commands.extend(NAMES.iter().filter(is_script).map(|name| command(name, &format!("{start}{name}"))));
    Some(commands)
}

fn cargo(place: &Place, text: &str) -> Option<Vec<Command>> {
    text.parse::<toml::Table>().ok()?;
    // sqlx checks queries against the database while it compiles.
    let actions = [("test", true), ("check", text.contains("sqlx")), ("run", place.has("src/main.rs"))];
    Some(actions.iter().filter(|(_, has)| *has).map(|(name, _)| command(name, &format!("cargo {name}"))).collect())
}

fn makefile(_: &Place, text: &str) -> Option<Vec<Command>> {
    let rules =
        text.split(['\n', '\r']).filter(|line| !line.starts_with(['\t', '#'])).filter_map(|line| line.split_once(':'));
    let rules =
        rules.filter(|(targets, rest)| !targets.contains('=') && !rest.trim_start_matches(':').starts_with('='));
    let targets: Vec<&str> = rules.flat_map(|(targets, _)| targets.split_whitespace()).collect();
    Some(
        NAMES.iter().filter(|name| targets.contains(name)).map(|name| command(name, &format!("make {name}"))).collect(),
    )
}

/// A task cannot start a container, since whoever reaches Docker can read any file. So it runs the command of each
/// service that is built from this very directory.
fn compose(_: &Place, text: &str) -> Option<Vec<Command>> {
    let file = YamlLoader::load_from_str(text).ok()?.into_iter().next().unwrap_or(Yaml::Null);
    let of_service = |(name, service): (&Yaml, &Yaml)| {
        let context = service["build"].as_str().or_else(|| service["build"]["context"].as_str());
        context.filter(|context| matches!(*context, "." | "./"))?;
        let words = match &service["command"] {
            Yaml::String(line) => shlex::split(line)?,
            list => list
                .as_vec()?
                .iter()
                .map(|it| it.as_str().map(Into::into).or_else(|| Some(it.as_i64()?.to_string())))
                .collect::<Option<_>>()?,
        };
        // A path of the container, or a variable that compose fills in, means nothing outside it.
        let is_portable = words.iter().all(|word: &String| !word.starts_with('/') && !word.contains('$'));
        (is_portable && !words.first()?.starts_with('-')).then_some((name.as_str()?.into(), words))
    };
    Some(file["services"].as_hash().into_iter().flatten().filter_map(of_service).collect())
}

fn commands(place: &Place) -> Vec<(PathBuf, Command)> {
    let mut all = Vec::new();
    for (names, reader) in READERS {
        let Some(source) = names.iter().find(|name| place.has(name)).map(|name| place.dir.join(name)) else { continue };
        let text = place.tree.read(&source, MAX_SIZE).ok().and_then(|bytes| String::from_utf8(bytes).ok());
        let text = text.filter(|text| !text.contains('\0'));
        match text.and_then(|text| reader(place, text.trim_start_matches('\u{feff}'))) {
            Some(commands) => all.extend(commands.into_iter().map(|command| (source.clone(), command))),
            None => tracing::warn!(
                "{} gives no task, because it is not valid, not UTF-8 or larger than 1 MiB",
                shown(&source)
            ),
        }
    }
    all
}

/// Turns a path or a script's name into a name that the policy takes.
fn as_name(text: &str, between: &str) -> String {
    Vec::from_iter(text.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty())).join(between)
}

/// The tasks for a project whose secrets are in `env_files`.
pub(super) fn find(tree: &Tree, env_files: &[&Path]) -> Vec<Task> {
    let files_in = |dir: &Path| {
        Vec::from_iter(
            ENV_FILES
                .iter()
                .map(|name| dir.join(name))
                .filter(|file| env_files.contains(&&**file) && file.to_str().is_some()),
        )
    };
    let mut dirs: Vec<PathBuf> = Vec::new();
    for dir in env_files.iter().filter_map(|file| file.parent()).filter(|dir| !files_in(dir).is_empty()) {
        let entries = tree.open_dir(dir).and_then(backing::list).unwrap_or_default().into_iter();
        let is_own =
            |name: &str| !name.starts_with('.') && !["node_modules", "vendor", "docs", "examples"].contains(&name);
        let below =
            entries.filter(|entry| entry.kind == FileType::Directory && entry.name.to_str().is_some_and(is_own));
        dirs.extend(below.map(|entry| dir.join(entry.name)).chain([dir.to_owned()]));
    }
    dirs.sort();
    dirs.dedup();
    let mut tasks: Vec<Task> = Vec::new();
    for dir in dirs {
        let env_files = dir.ancestors().map(files_in).find(|files| !files.is_empty()).unwrap_or_default();
        for (source, (name, command)) in commands(&Place { tree, dir: &dir }) {
            let name = as_name(&format!("{} {name}", dir.file_name().unwrap_or_default().display()), "-");
            if !name.is_empty() && tasks.iter().all(|task| task.name != name) {
                tasks.push(Task { name, command, source, env_files: env_files.clone(), dir: dir.clone() });
            }
        }
    }
    tasks.truncate(MAX_TASKS);
    tasks
}

impl Task {
    /// The policy's entries for its secrets and for itself, each with its section.
    pub fn entries(&self) -> Vec<(&'static str, String)> {
        let text = |path: &Path| Value::from(path.to_string_lossy().into_owned());
        let name_of = |file: &PathBuf| format!("FROM_{}", as_name(&file.to_string_lossy(), "_").to_uppercase());
        let secret = |file| ("secrets", format!("{} = {{ dotenv = {} }}", name_of(file), text(file)));
        let names = Value::from(Vec::from_iter(self.env_files.iter().map(name_of)));
        let start = ["env", "-C", &self.dir.to_string_lossy()].map(String::from);
        let start = if self.dir == Path::new("") { &[][..] } else { &start };
        let keys = format!("command = {}, secrets = {names}", Value::from([start, &self.command].concat()));
        self.env_files.iter().map(secret).chain([("tasks", format!("{} = {{ {keys} }}", self.name))]).collect()
    }
}
