//! How a request is answered: on which thread, and what is logged if it fails.

use std::ffi::OsStr;

use fuser::Request;

use crate::fault::{Fault, Wait};
use crate::view::{Caller, NodeId, View};

/// Makes a call on the view and answers with its result.
///
/// The call is first made on the thread that received the request. If it would block, it is made again on a thread of
/// its own, with copies of the `borrowed` arguments. `op`, `node` and `name` say in the log which request has failed.
macro_rules! serve {
    (
        $adapter:ident, $req:ident, $reply:ident, $op:literal, $node:expr, $name:expr, [$($borrowed:ident),*],
        |$view:ident, $caller:ident| $call:expr, $answer:expr
    ) => {{
        let ($view, $caller) = (&*$adapter.view, &$crate::fuse::serve::caller($req));
        match $call {
            Ok(done) => $answer($reply, done),
            Err(Fault::WouldBlock) => {
                let ($view, patient) = ($adapter.view.clone(), Caller { wait: Wait::AsNeeded, ..*$caller });
                $(let $borrowed = $borrowed.to_owned();)*
                aside(move || {
                    $crate::fault::work_for(patient.pid);
                    let ($view, $caller) = (&*$view, &patient);
                    $(let $borrowed = &*$borrowed;)*
                    match $call {
                        Ok(done) => $answer($reply, done),
                        Err(fault) => $reply.error(failed($view, $op, $node, $name, &fault)),
                    }
                });
            }
            Err(fault) => $reply.error(failed($view, $op, $node, $name, &fault)),
        }
    }};
}
pub(super) use serve;

pub(super) fn caller(req: &Request) -> Caller {
    Caller {
        pid: req.pid(),
        uid: req.uid().unwrap_or(u32::MAX),
        gid: req.gid().unwrap_or(u32::MAX),
        wait: Wait::Briefly,
    }
}

/// Runs `work` on a new thread. If there can be none, dropping the reply answers `EIO`.
pub(super) fn aside(work: impl FnOnce() + Send + 'static) {
    let _ = std::thread::Builder::new().name("slow".into()).spawn(work);
}

/// Logs a failed request, and returns the errno for the kernel. This is the only place that logs one.
pub(super) fn failed(view: &View, op: &str, node: NodeId, name: Option<&OsStr>, fault: &Fault) -> fuser::Errno {
    let explained = view.explain_removed_overlay(op, fault);
    let fault = explained.as_ref().unwrap_or(fault);
    match fault {
        Fault::Broken(..) => tracing::error!("{op} {}: {fault}", view.describe(node, name)),
        _ => tracing::debug!("{op} {}: {fault}", view.describe(node, name)),
    }
    fuser::Errno::from_i32(fault.errno().raw_os_error())
}
