//! The note that tells an agent about veilfs and about the tasks that it can run.
//!
//! A profile names a file of instructions that its agent reads in every project, such as `~/.codex/AGENTS.md`. The note
//! goes at the end of the agent's copy of that file, so neither the project nor the user's own file is changed.

use bstr::ByteSlice;

use crate::project::Project;

/// Every sandbox has the note at this path.
pub(crate) const PATH: &str = "/run/veilfs/NOTE.md";

const START: &str = "\n<!-- veilfs: this note is written anew at each start -->\n";
const END: &str = "<!-- veilfs: end of the note -->\n";

pub(crate) fn text(project: &Project) -> String {
    let tasks = project.policy.tasks.tasks.iter().map(|(name, task)| match &task.secrets[..] {
        [] => format!("- `veilfs task {}`\n", name.0),
        secrets => format!("- `veilfs task {}` (has {})\n", name.0, secrets.join(", ")),
    });
    let tasks = match tasks.collect::<String>() {
        _ if project.policy.untrusted.contains(&"tasks") && project.policy.tasks.tasks.is_empty() => {
            "The project's tasks wait for the user to run `veilfs trust`. `veilfs task` then lists them.\n".into()
        }
        none if none.is_empty() => "There is no task yet. If you need one, ask the user to run `veilfs init`.\n".into(),
        all => format!("These tasks exist, and `veilfs task` prints their commands:\n\n{all}"),
    };
    format!("{}\n{tasks}", include_str!("../../config/note.md"))
}

/// Splits the content of a file into the note and the rest.
pub(super) fn split(content: &[u8]) -> (&[u8], Vec<u8>) {
    let parts = content.rsplit_once_str(START).and_then(|(before, rest)| Some((before, rest.split_once_str(END)?)));
    parts.map_or_else(|| (&b""[..], content.to_vec()), |(before, (note, after))| (note, [before, after].concat()))
}

pub(super) fn join(note: &[u8], rest: &[u8]) -> Vec<u8> {
    if note.is_empty() { rest.to_vec() } else { [rest, START.as_bytes(), note, END.as_bytes()].concat() }
}
