//! The commands module.
