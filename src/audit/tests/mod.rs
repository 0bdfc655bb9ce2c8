//! The log's parts, with no mount. `tests/audit` has the same promises through a real one.

mod counting;
mod files;
mod filters;

use super::{Action, Record};

fn attempt(command: &str, pid: u32, path: &str) -> Record<'static> {
    Record {
        v: 1,
        time: jiff::Timestamp::now(),
        run: "0000aaaa".into(),
        action: Action::Emptied,
        op: "open".into(),
        path: path.to_owned().into(),
        rule: ".env".into(),
        pid,
        uid: 1000,
        command: command.to_owned().into(),
        count: 1,
    }
}
