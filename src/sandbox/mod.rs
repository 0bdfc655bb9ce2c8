//! The sandbox of `veilfs run` and of tasks.

mod channel;
mod inside;

pub(crate) use channel::Channel;
pub(crate) use inside::{ask_explain, is_inside};
