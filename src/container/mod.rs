//! Looks inside archives, compressed files and SQLite databases. Together they are called *containers*.
//!
//! A placeholder in such a file would break its checksums or its indexes, and a compressed secret cannot be masked at
//! all. So a container is never masked. It is served as it is if it is clean, and is *withheld* otherwise.
//!
//! [`format`] recognises a container by its content. [`walk`] goes through everything in it, however it is nested,
//! with [`archive`], [`compressed`] and [`sqlite`] as its readers. [`entry`] judges each file that comes out, and
//! [`limits`] bounds the time and the memory. No real file is ever changed, locked or created.

mod archive;
mod compressed;
mod entry;
mod family;
mod format;
mod inspection;
mod limits;
mod outcome;
mod package;
mod source;
mod sqlite;
mod walk;

pub(crate) use entry::{Inspector, is_judged_alike};
pub(crate) use family::{database_of, family_of, open_database_of};
pub(crate) use format::{Ends, Format};
pub(crate) use outcome::{Outcome, Withheld};
pub(crate) use rawzip::ReaderAt;
pub(crate) use source::{OnDisk, Source};
pub(crate) use walk::MAX_ACCEPTED;
