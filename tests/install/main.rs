//! What gets veilfs onto a machine: `doctor`, completions, the manual and the Debian package.
//! `containers.sh` and `from-source.sh`, beside this file, cover what needs podman or a release build.

#[path = "../common/mod.rs"]
mod common;

mod doctor;
mod helper;
mod packaging;
