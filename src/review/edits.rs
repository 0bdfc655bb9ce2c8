//! The agent's private copies of emptied files, as edits to accept, to discard, or to keep private for good.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use rustix::fs::{AtFlags, FileType, unlinkat};

use super::merge::{self, Merged, Sources};
use super::{Decision, Item, Subject, displayed, short_id};
use crate::backing::{self, Errno, Io, OWN_SUFFIX, Tree, present};
use crate::error::{Context, Error, Result};
use crate::mask::{Masker, is_git_path};
use crate::project::Project;
use crate::secret::Secret;
use crate::text::{shown, shown_bytes};
use crate::view::private;

/// A larger copy can only be discarded, or merged by hand.
const LIMIT: u64 = 4 << 20;

const TEMPLATE_SUFFIXES: [&str; 4] = [".example", ".sample", ".template", ".dist"];

pub(super) struct Edit {
    path: PathBuf,
    /// The copy as it was shown, unless it is too large.
    copy: Option<Secret>,
}

fn overlay(project: &Project) -> Result<Tree> {
    let dir = project.state.overlay()?;
    Tree::at(&dir).context(|| format!("cannot open {}", shown(&dir)))
}

/// The overlay's note that the user keeps the copy at `path` private. It stays when the agent removes the copy.
fn kept_note(path: &Path) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(".kept");
    private::base_of(Path::new(&name))
}

fn copies(overlay: &Tree) -> Vec<PathBuf> {
    let found = Mutex::new(Vec::new());
    overlay.walk(Path::new(""), 1, |dir, opened| {
        let entries = opened.and_then(backing::list).unwrap_or_default().into_iter();
        let ours = entries.filter(|entry| {
            !is_git_path(Path::new(&entry.name)) && !entry.name.as_bytes().ends_with(OWN_SUFFIX.as_bytes())
        });
        let (files, others): (Vec<_>, Vec<_>) = ours.partition(|entry| entry.kind == FileType::RegularFile);
        found.lock().extend(files.into_iter().map(|entry| dir.join(entry.name)));
        others.into_iter().filter(|entry| entry.kind == FileType::Directory).map(|entry| dir.join(entry.name)).collect()
    });
    let mut found = found.into_inner();
    found.sort();
    found
}

/// The copies that differ from what they started as: either those that the user has `kept` private, or the others.
pub(super) fn changed(project: &Project, masker: &Masker, kept: bool) -> Result<Vec<Item>> {
    let overlay = overlay(project)?;
    let mut items = Vec::new();
    for path in copies(&overlay).into_iter().filter(|path| overlay.stat(&kept_note(path)).is_ok() == kept) {
        let copy = match overlay.read(&path, LIMIT) {
            Ok(copy) => Some(Secret::new(copy)),
            Err(Errno::FBIG) => None,
            Err(Errno::NOENT) => continue,
            Err(errno) => return Err(errno).context(|| format!("cannot read the private copy of {}", shown(&path))),
        };
        let content = copy.as_ref().map_or(&[][..], Secret::expose);
        let untouched = overlay.read(&private::base_of(&path), LIMIT).unwrap_or_default() == content;
        if copy.is_some() && untouched && masker.tree().stat(&path).is_ok() {
            continue;
        }
        let id = short_id(masker.store.hash(&[path.as_os_str().as_bytes(), content]));
        let edit = Edit { path, copy };
        let (summary, details) = match edit.merged(project, masker, &overlay) {
            Ok((merged, _)) => {
                let line = |(sign, text, note): &(char, Vec<u8>, &str)| {
                    let line = displayed(masker, text);
                    let is_masked = *sign != '=' && line != shown_bytes(text.trim_ascii_end());
                    format!(
                        "{sign} {line}{note}{}",
                        if is_masked { " (the agent's own value, masked here)" } else { "" }
                    )
                };
                ("edited by the agent".into(), merged.changes.iter().map(line).collect())
            }
            Err(error) => (format!("edited by the agent; {error}"), Vec::new()),
        };
        let decisions = [Decision::Accept, Decision::Discard];
        items.push(Item {
            id,
            kind: "edit",
            path: shown(&edit.path),
            summary,
            details,
            decisions,
            subject: Subject::Edit(edit),
        });
    }
    Ok(items)
}

/// Where a real file is written: in the project, or wherever the user's own link leads.
struct Destination {
    tree: Tree,
    path: PathBuf,
    mode: u32,
}

impl Edit {
    fn destination(&self, project: &Project) -> Io<Destination> {
        let tree = Tree::at(&project.root)?;
        let (tree, path) = match present(tree.stat(&self.path))? {
            Some(stat) if stat.kind() == FileType::Symlink => {
                let target = project.root.join(&self.path).canonicalize().map_err(backing::errno)?;
                (Tree::at(Path::new("/"))?, target.strip_prefix("/").map_err(|_| Errno::INVAL)?.to_owned())
            }
            _ => (tree, self.path.clone()),
        };
        let mode = present(tree.stat(&path))?.map_or(0o600, |stat| stat.permissions());
        Ok(Destination { tree, path, mode })
    }

    fn merged(&self, project: &Project, masker: &Masker, overlay: &Tree) -> Result<(Merged, Destination)> {
        let by_hand = |why: &str| {
            Error::failure(format!(
                "{why}; merge {} by hand, then discard it",
                shown(project.state.dir().join("overlay").join(&self.path))
            ))
        };
        let copy = self.copy.as_ref().ok_or_else(|| by_hand("the copy is larger than 4 MiB"))?;
        let fail = || format!("cannot read the real {}", shown(&self.path));
        let to = self.destination(project).context(fail)?;
        let real = present(to.tree.read(&to.path, LIMIT)).context(fail)?.map(Secret::new);
        if real.as_ref().is_some_and(|real| [real, copy].iter().any(|text| text.expose().contains(&0))) {
            return Err(by_hand("it is binary or UTF-16"));
        }
        let base = overlay.read(&private::base_of(&self.path), LIMIT).unwrap_or_default();
        let names = [self.path.clone(), self.path.with_file_name(".env")];
        let template = |(name, suffix): (&PathBuf, &str)| {
            let path = [name.as_os_str(), suffix.as_ref()].join("".as_ref());
            masker.tree().read(Path::new(&path), LIMIT).ok()
        };
        let templates: Vec<Vec<u8>> =
            names.iter().flat_map(|name| TEMPLATE_SUFFIXES.map(|suffix| (name, suffix))).filter_map(template).collect();
        let scan = |text: &[u8]| {
            let mut scanner = masker.known.engine().env_scanner(&self.path);
            scanner.feed(text);
            scanner.finish()
        };
        let sources =
            Sources { real: real.as_ref().map(Secret::expose), scan: &scan, base: &base, templates: &templates };
        Ok((merge::merge(copy.expose(), &sources, crate::detect::is_env_file(&self.path)), to))
    }

    pub fn accept(&self, project: &Project, masker: &Masker) -> Result<String> {
        let overlay = overlay(project)?;
        let (merged, to) = self.merged(project, masker, &overlay)?;
        to.tree
            .replace(&to.path, merged.content.expose(), to.mode)
            .context(|| format!("cannot write {}", shown(&self.path)))?;
        self.remove(masker, &overlay)?;
        Ok(format!("merged the agent's edits into {}", shown(&self.path)))
    }

    pub fn discard(&self, project: &Project, masker: &Masker) -> Result<String> {
        self.remove(masker, &overlay(project)?)?;
        Ok(format!("discarded the agent's copy of {}", shown(&self.path)))
    }

    pub fn keep(&self, project: &Project) -> Result<String> {
        let path = shown(&self.path);
        overlay(project)?.replace(&kept_note(&self.path), b"", 0o600).context(|| format!("cannot keep {path}"))?;
        Ok(format!(
            "the agent keeps its own {path}, and you are not asked again; --accept or --discard with its path ends that"
        ))
    }

    fn remove(&self, masker: &Masker, overlay: &Tree) -> Result<()> {
        if overlay.read(&self.path, LIMIT).ok().map(Secret::new) != self.copy {
            return Err(Error::failure(format!(
                "the agent has just edited {} again, so its copy stays; review it once more",
                shown(&self.path)
            )));
        }
        let (dir, name) =
            overlay.parent(&self.path).context(|| format!("cannot open the copy of {}", shown(&self.path)))?;
        present(unlinkat(dir, kept_note(Path::new(name)), AtFlags::empty()))
            .and_then(|_| private::remove(masker.tree(), overlay, &self.path))
            .context(|| format!("cannot remove the copy of {}", shown(&self.path)))
    }
}
