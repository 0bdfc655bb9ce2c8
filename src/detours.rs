//! Finds what would lead a program from a mounted view back to the real project, where nothing is masked.
//!
//! Under `veilfs run` the view is at the project's own path, so none of this matters there.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use bstr::ByteSlice;

use crate::backing::read_following_links;
use crate::policy::paths::Cover;
use crate::project::Project;
use crate::text::shown;

/// The search ends after this many entries, so that a mount stays quick. Those nearest the top come first.
const MAX_ENTRIES: usize = 20_000;
const NAMED: usize = 3;

/// Warns of the links and virtualenvs that lead to the real project.
pub(crate) fn warn(project: &Project) {
    let root = &project.root;
    let (links, mut environments) = search(project);
    let active = ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(std::env::var_os).map(PathBuf::from);
    environments.extend(active.filter(|dir| !dir.starts_with(root)));
    let short = |path: &PathBuf| shown(path.strip_prefix(root).unwrap_or(path));
    let advice = "so what runs through it reads the real files, `.env` included; use `veilfs run`";
    for dir in environments.iter().filter(|dir| names_project(dir, root)).take(NAMED) {
        let dir = short(dir);
        tracing::warn!("the virtualenv {dir} leads to the real project, {advice}, or make another one in the view");
    }
    if let Some(first) = links.first() {
        let others = if links.len() > 1 { format!(" (like {} more)", links.len() - 1) } else { String::new() };
        tracing::warn!("the link {}{others} leads to the real project, {advice}, or make it relative", short(first));
    }
}

/// Returns the links that lead out of the view to the real project, and the virtualenvs.
fn search(project: &Project) -> (Vec<PathBuf>, Vec<PathBuf>) {
    let (root, mut links, mut environments) = (&project.root, Vec::new(), Vec::new());
    let (mut dirs, mut seen) = (std::collections::VecDeque::from([PathBuf::new()]), 0);
    while let Some(dir) = dirs.pop_front().filter(|_| seen < MAX_ENTRIES) {
        // Of installed packages only the top is listed, which is where `npm link` and workspaces put their links.
        let in_packages = dir.ends_with("node_modules") || dir.parent().is_some_and(|it| it.ends_with("node_modules"));
        for entry in root.join(&dir).read_dir().into_iter().flatten().flatten() {
            let (name, Ok(kind)) = (entry.file_name(), entry.file_type()) else { continue };
            let path = dir.join(&name);
            seen += 1;
            if kind.is_file() || project.policy.paths.verdict(&path, kind.is_dir()).cover != Cover::Visible {
                continue;
            } else if entry.path().join("pyvenv.cfg").exists() {
                environments.push(entry.path());
            } else if kind.is_dir() && name != ".git" && (!in_packages || name.as_bytes().starts_with(b"@")) {
                dirs.push_back(path);
            } else if entry.path().read_link().is_ok_and(|target| leaves(&dir, &target))
                && entry.path().canonicalize().is_ok_and(|end| end.starts_with(root) || root.starts_with(end))
            {
                links.push(entry.path());
            }
        }
    }
    links.sort();
    (links, environments)
}

/// Whether a link in the project's directory `dir` goes outside the project on its way to `target`.
fn leaves(dir: &Path, target: &Path) -> bool {
    let step =
        |depth: usize, name| if name == ".." { depth.checked_sub(1) } else { Some(depth + usize::from(name != ".")) };
    target.is_absolute() || target.iter().try_fold(dir.iter().count(), step).is_none()
}

/// Whether the virtualenv `dir` holds the real project's path: in an editable install, or in the script that activates it.
fn names_project(dir: &Path, root: &Path) -> bool {
    let entries = |dir: PathBuf| dir.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    let packages = entries(dir.join("lib")).flat_map(|python| entries(python.join("site-packages")));
    let is_editable = |file: &PathBuf| {
        let name = file.file_name().unwrap_or_default().as_bytes();
        name.ends_with(b".pth") || name.ends_with(b".egg-link") || name.starts_with(b"__editable__")
    };
    let root = root.as_os_str().as_bytes();
    packages.filter(is_editable).chain([dir.join("bin/activate")]).any(|file| {
        let text = read_following_links(&file, 1 << 16).unwrap_or_default();
        text.find_iter(root).any(|at| text.get(at + root.len()).is_none_or(|next| b"/'\"\r\n".contains(next)))
    })
}
