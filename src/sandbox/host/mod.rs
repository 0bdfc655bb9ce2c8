//! The part of a sandbox that runs outside it, with the user's full access.
//!
//! [`launch`] starts and ends one sandbox, for an agent or for a task. It gets the list of mounts from [`layout`], the
//! variables from [`environment`] and the private home from [`home`]. [`run`] adds what only an agent needs: its
//! profile, the summaries at the start and the end, and through [`agent`] its login and its settings. While the command
//! runs, [`control`] answers the requests that come from inside.

mod agent;
mod control;
mod environment;
mod further;
mod home;
mod hooks;
mod launch;
mod layout;
mod live;
mod login;
mod network;
mod places;
mod relay;
mod run;
mod share;

pub(crate) use crate::policy::places::Places;
pub(crate) use launch::{Sandbox, Spec};
pub(crate) use run::{Run, run};
