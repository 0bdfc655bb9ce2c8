//! What happens around a view: its daemon is killed, its project moves, or its state is damaged.

#[path = "../common/mod.rs"]
mod common;
#[path = "../run/harness.rs"]
mod harness;

mod damage;
mod killing;
