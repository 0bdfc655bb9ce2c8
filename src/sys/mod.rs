//! System calls that have no safe wrapper. All of the crate's `unsafe` is here.

pub(crate) mod fanotify;
pub(crate) mod process;
pub(crate) mod simd;
pub(crate) mod thread;
pub(crate) mod trace;
