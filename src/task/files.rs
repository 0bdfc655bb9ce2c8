//! Gives a task the real content of the files in its `files`.
//!
//! The task has a view of its own, so its copy of the policy is changed to show those files unmasked and read-only. No
//! other view changes.

use std::collections::BTreeSet;
use std::path::Path;

use super::secrets::{self, Variable};
use crate::backing::Tree;
use crate::error::{Error, Result};
use crate::mask::given::Given;
use crate::policy::floor::Floor;
use crate::policy::tasks::Task;
use crate::project::Project;
use crate::secret::Secret;
use crate::text::shown;

/// A file is searched for the secrets to mask in the output, which is done up to this size.
const MAX_SIZE: u64 = 4 << 20;

/// Returns the project as the task sees it, and the secrets in its files.
pub(super) fn give(project: &Project, task: &Task) -> Result<(Project, Vec<Variable>)> {
    let (mut seen, mut secrets) = (project.clone(), Vec::new());
    let files: BTreeSet<_> = task.files.iter().map(|file| file.inside()).collect();
    for file in &files {
        if project.policy.paths.is_covered_by_floor(file, false) {
            return Err(Floor::refusal(&format!("a task to read {}", shown(file))));
        }
        let content = read(&project.root, file).map_err(|cause| {
            Error::failure(format!("cannot give the task {}: {cause}; `files` takes regular files", shown(file)))
        })?;
        let mut values = secrets::rules(project)?.secrets_of(file, content.expose());
        // A file of one word is a key or a password, whatever that looks like.
        let word = Some(content.expose().trim_ascii()).filter(|it| !it.iter().any(|byte| b" \n=".contains(byte)));
        values.extend(word.filter(|word| word.len() >= 4).map(Secret::new));
        let given = values.into_iter().map(|value| Given { name: "FILE".into(), value, named: true });
        secrets.extend(given.map(|given| Variable { given, harmless: false }));
    }
    seen.policy.paths.unmask(&files)?;
    Ok((seen, secrets))
}

/// No symlink is followed, since the agent could have made one.
fn read(root: &Path, file: &Path) -> std::io::Result<Secret> {
    let tree = Tree::at(root)?;
    if !tree.stat(file).map(|stat| stat.is_file() && stat.size <= MAX_SIZE)? {
        return Err(std::io::Error::other("it is a directory or a link, or is larger than 4 MiB"));
    }
    Ok(Secret::new(tree.read(file, MAX_SIZE)?))
}
