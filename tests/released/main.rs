//! What users of a released veilfs rely on: the state that it stored, and its flags, outputs, policy keys and library.
//!
//! Each archive in `releases/` holds what one release really wrote. `pin.sh` makes such an archive, and its steps
//! are the story that the tests here continue. A failure means that an upgrade would break something for a user, so
//! mend the program and leave the fixtures as they are.

#[path = "../common/mod.rs"]
mod common;
#[path = "../run/harness.rs"]
mod harness;

mod commands;
mod json;
mod library;
mod policy;
mod shadow;
mod state;
mod upgrade;
