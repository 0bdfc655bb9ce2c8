//! The numbers by which the kernel names things in its requests.

/// A file or directory that the kernel knows. Where possible it is the real inode number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct NodeId(pub u64);

pub(crate) const ROOT: NodeId = NodeId(1);

/// An open file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct HandleId(pub u64);

/// The process that owns a range lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct LockOwner(pub u64);
