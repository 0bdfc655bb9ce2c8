//! The files that the agent has left with a literal placeholder in them, as items to review.

use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use super::{Decision, Item, Subject, displayed, short_id};
use crate::builds::literals;
use crate::error::Result;
use crate::mask::Masker;
use crate::project::Project;
use crate::text::count;

pub(super) struct Literal {
    path: PathBuf,
    stamp: u64,
}

pub(super) fn pending(project: &Project, masker: &Masker) -> Result<Vec<Item>> {
    let item = |(path, stamp): (PathBuf, u64)| Item {
        id: short_id(masker.store.hash(&[path.as_os_str().as_bytes(), &stamp.to_le_bytes()])),
        kind: "placeholder",
        path: displayed(masker, path.as_os_str().as_bytes()),
        summary: "holds a placeholder in place of a real value, so it may not work for you; rebuild, edit or remove it"
            .into(),
        details: Vec::new(),
        decisions: [Decision::Keep, Decision::Accept],
        subject: Subject::Literal(Literal { path, stamp }),
    };
    Ok(literals::found(project)?.into_iter().map(item).collect())
}

/// The line of a session's closing summary that names these files among `items`, if there are any.
pub(crate) fn summary(items: &[Item]) -> Option<String> {
    const NAMED: usize = 20;
    let is_literal = |item: &&Item| matches!(item.subject, Subject::Literal(_));
    let paths: Vec<&str> = items.iter().filter(is_literal).map(|item| &*item.path).collect();
    let more = if paths.len() > NAMED { format!(" and {} more", paths.len() - NAMED) } else { String::new() };
    let named = paths[..paths.len().min(NAMED)].join(", ");
    (!paths.is_empty())
        .then(|| format!("the agent left a placeholder in {}: {named}{more}", count(paths.len(), "file")))
}

impl Literal {
    /// `name` is the path as the item shows it.
    pub fn keep(&self, project: &Project, name: &str) -> Result<String> {
        literals::accept(project, &self.path, self.stamp)?;
        Ok(format!("{name} keeps its placeholder, and is not listed again until it changes"))
    }
}
