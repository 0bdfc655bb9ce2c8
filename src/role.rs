//! Says whether a view and its sandbox serve an agent or a task.

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) enum Role {
    /// The agent knows no secret, so whatever it writes may be read back unmasked.
    #[default]
    Agent,
    /// A task is given real secrets. What it writes is masked like any other content, and its `.git` is read-only.
    Task,
}
