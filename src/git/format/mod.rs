//! Git's data formats: objects, trees, packs, the index, refs, paths, settings and LFS pointers.
//!
//! This folder only turns bytes into values and values into bytes. It keeps no state and opens no file.

mod config;
pub mod index;
mod lfs;
mod object;
pub mod pack;
mod path;
pub mod refs;
mod tree;

pub use config::{Config, is_include};
pub use index::{Index, IndexEntry};
pub use lfs::Pointer;
pub use object::{Commit, Format, Id, Kind, MAX_OBJECT, Object, ShadowId, id_line};
pub use path::TreePath;
pub use refs::{BRANCHES, HEAD, OPERATIONS, REPLACEMENTS, Refs, TAGS, Target};
pub use tree::{Change, Changes, DIRECTORY, Edits, Node, Placed, SUBMODULE, SYMLINK, Tree, parse_tree, tree_bytes};
