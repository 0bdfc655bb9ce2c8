//! Git in the view, through real mounts.

#[path = "../common/mod.rs"]
mod common;

mod damage;
mod held;
mod hooks;
mod hostile;
mod kinds;
mod landing;
mod leaks;
mod leftovers;
mod nested;
mod random;
mod remotes;
mod sessions;
mod story;
mod tools;
mod user;
