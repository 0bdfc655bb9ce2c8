//! Calls that the command allow-list needs to trace a process.
