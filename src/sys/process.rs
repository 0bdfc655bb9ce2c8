//! Calls that create and shape the processes of a sandbox.
