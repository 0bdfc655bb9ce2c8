//! Git in the view, through real mounts.

#[path = "../common/mod.rs"]
mod common;

mod held;
mod hostile;
mod kinds;
mod landing;
mod leaks;
mod random;
mod sessions;
mod story;
mod user;
