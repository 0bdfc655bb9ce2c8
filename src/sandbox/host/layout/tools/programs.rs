//! Shares the command, and the usual tools, from wherever they are installed.
//!
//! A program needs the files that were installed with it, and a script needs its interpreter and whatever it hands over
//! to. What lies beside a program may also be another project or a login, so only the places that hold code are shared.

use std::io::Read;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::Layout;
use crate::policy::paths::{Cover, Paths};
use crate::policy::sandbox::Place;
use crate::programs::is_program;

/// How many scripts may hand over to one another.
const MAX_DEPTH: usize = 4;
/// A script that only starts another program is no longer than this.
const WRAPPER_LENGTH: u64 = 16 << 10;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Programs {
    tools: Vec<PathBuf>,
    parts: Vec<PathBuf>,
    marks: Vec<PathBuf>,
    areas: Vec<Place>,
    versions: Vec<PathBuf>,
}

impl Layout<'_> {
    /// `search` holds the directories on `PATH`, and `directory` is where the command starts. Returns what has
    /// been shared.
    pub(super) fn add_programs(
        &mut self,
        data: &Programs,
        command: &Path,
        directory: &Path,
        search: &[PathBuf],
        rules: &Paths,
    ) -> Vec<PathBuf> {
        let named = if command.iter().count() > 1 { Some(directory.join(command)) } else { find(command, search) };
        // WSL puts the directories of Windows on PATH. They are slow to search, and their tools are not for Linux.
        let search: Vec<_> = search.iter().filter(|dir| !dir.starts_with("/mnt/c")).cloned().collect();
        let tools = data.tools.iter().filter_map(|tool| find(tool, &search));
        let mut pending: Vec<_> = tools.chain(named).map(|program| (program, 0)).collect();
        let (mut seen, mut installed) = (Vec::new(), Vec::new());
        while let Some((path, depth)) = pending.pop() {
            let Some(file) = self.trusted(&path).filter(|file| file.is_file() && !seen.contains(&path)) else {
                continue;
            };
            // A virtual environment's Python is a link, and finds its packages beside that link.
            let environment = path.ancestors().nth(2).filter(|top| top.join("pyvenv.cfg").is_file());
            let mut needed =
                environment.map_or_else(Vec::new, |top| data.parts.iter().map(|it| top.join(it)).collect());
            if !self.shows(&file) {
                needed.extend(self.installed_with(&file, data));
            }
            for part in needed.iter().chain([&path]) {
                if let Some(shared) = self.add_system(part) {
                    self.cover_protected(&shared, rules);
                    installed.push(shared);
                }
            }
            if depth < MAX_DEPTH && !self.once_written.iter().any(|dir| file.starts_with(dir)) {
                pending.extend(started_by(&file, &search, &self.places.home).into_iter().map(|next| (next, depth + 1)));
            }
            seen.push(path);
        }
        let above = self.places.project.ancestors().skip(1).chain([&*self.places.real_home]);
        for file in above.flat_map(|dir| data.versions.iter().map(|name| dir.join(name))).filter(|it| it.is_file()) {
            self.add_system(&file);
        }
        installed
    }

    /// Returns the paths that hold the rest of the program `file`.
    fn installed_with(&self, file: &Path, data: &Programs) -> Vec<PathBuf> {
        if let Some(packages) = file.ancestors().filter(|dir| dir.ends_with("node_modules")).last() {
            return vec![packages.into()];
        }
        let (Some(dir), home) = (file.parent(), &self.places.real_home) else { return Vec::new() };
        let is_in_area = |dir: &Path| {
            let mut areas = self.places.expand_all(&data.areas);
            areas.any(|area| dir.parent().is_some_and(|parent| parent.starts_with(&area)))
        };
        match dir.parent().filter(|_| dir.ends_with("bin") || dir.ends_with("sbin")) {
            Some(top) if home.join(".local").starts_with(top) => Vec::new(),
            Some(top) if top.starts_with("/opt") && is_in_area(top) => vec![top.into()],
            Some(top) if data.marks.iter().any(|mark| top.join(mark).exists()) => vec![top.into()],
            Some(top) => data.parts.iter().map(|part| top.join(part)).collect(),
            None if is_in_area(dir) => vec![dir.into()],
            None => Vec::new(),
        }
    }

    /// Covers the entries of `dir` that would be hidden or emptied in a project, such as `.env`, and its git history.
    fn cover_protected(&mut self, dir: &Path, rules: &Paths) {
        for entry in dir.read_dir().into_iter().flatten().flatten() {
            let (name, Ok(kind)) = (entry.file_name(), entry.file_type()) else { continue };
            if !kind.is_symlink()
                && (name == ".git" || rules.verdict(name.as_ref(), kind.is_dir()).cover != Cover::Visible)
            {
                self.cover(&entry.path());
            }
        }
    }
}

fn find(name: &Path, search: &[PathBuf]) -> Option<PathBuf> {
    search.iter().map(|dir| dir.join(name)).find(|path| is_program(path))
}

/// If `file` is a script, returns its interpreter, and the programs that it names in an `exec` command.
fn started_by(file: &Path, search: &[PathBuf], home: &Path) -> Vec<PathBuf> {
    let mut start = Vec::new();
    let _ = std::fs::File::open(file).and_then(|file| file.take(WRAPPER_LENGTH).read_to_end(&mut start));
    let Some(script) = start.strip_prefix(b"#!").map(String::from_utf8_lossy) else { return Vec::new() };
    let first_line = script.lines().next().unwrap_or_default().split_whitespace();
    let mut words = first_line.filter(|word| !word.starts_with('-') && !word.contains('=') && !word.ends_with("/env"));
    let mut started = Vec::from_iter(words.next().and_then(|interpreter| find(interpreter.as_ref(), search)));
    // pnpm's scripts call their own directory $basedir.
    let starts = [("~/", home), ("$HOME/", home), ("${HOME}/", home), ("$basedir/", file.parent().unwrap_or(file))];
    let commands = script.lines().filter_map(|line| shlex::split(line.trim_start().strip_prefix("exec ")?));
    for (index, word) in commands.flat_map(|words| words.into_iter().enumerate()) {
        let below = starts.iter().find_map(|(start, dir)| Some(dir.join(word.strip_prefix(start)?)));
        let path = below.unwrap_or_else(|| word.into());
        let is_code =
            path.extension().is_some_and(|it| ["js", "mjs", "cjs", "py", "jar"].iter().any(|code| it == *code));
        if index == 0 {
            started.extend(find(&path, search));
        } else if path.is_absolute() && (is_code || is_program(&path)) {
            started.push(path);
        }
    }
    started
}
