//! The task module.
