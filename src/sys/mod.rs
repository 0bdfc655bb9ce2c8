//! System calls that have no safe wrapper. All of the crate's `unsafe` is here.

pub(crate) mod process;
pub(crate) mod trace;
