//! The sandbox in which `veilfs run` starts an agent and `veilfs task` starts a task.
//!
//! The processes start in this order:
//!
//! 1. The *host* is `veilfs run` itself, or a task's runner. It stays outside the sandbox, decides what the sandbox
//!    holds, and serves the view. Its code is in [`host`].
//! 2. The host runs veilfs again as the *namespace process*, because only a process with a single thread can create a
//!    user namespace. This process creates the namespaces, mounts the view and hands /dev/fuse to the host. It then
//!    waits, and ends the sandbox when the host is done or has died. Its code is in [`inside`].
//! 3. The namespace process forks *init*, which is process 1 of the new PID namespace. Init builds the sandbox's root
//!    directory, waits until the host tells it to go on, and gives up its privileges. Its code is in [`inside`] too.
//! 4. If the policy lists hosts, the host now starts the socket helper that [`crate::net`] describes.
//! 5. Init starts the *command*, passes signals on to it, and tells the host how it ended. If the policy lists
//!    commands, init also traces the agent and checks each program that it starts. That code is in [`guard`].
//!
//! The files beside this one are used on both sides. [`plan`] holds the messages that the processes exchange.
//! [`kernel`] finds out which layers this machine has, and the [`supervisor`] answers some calls in the kernel's place.

pub(crate) mod apparmor;
mod entries;
mod guard;
mod host;
mod inside;
pub(crate) mod job;
mod kernel;
mod plan;
mod seccomp;
mod supervisor;

pub(crate) use host::{Places, Run, Sandbox, Spec, run};
pub(crate) use inside::{ask_explain, ask_for_task, ask_scan, is_inside, share_stage, stage};
pub(crate) use kernel::{Kernel, Sockets};
