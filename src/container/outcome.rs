//! What an inspection has found.

use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use super::family::database_of;
use crate::text::shown_bytes;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Outcome {
    /// Everything in it has been looked at, and nothing is secret.
    Clean,
    /// Nothing secret was seen, but it is or holds something in this format, which veilfs does not look into.
    Unopened(&'static str),
    Withheld(Withheld),
}

/// Why a file is not served. Neither part holds a secret value, and both are safe on a terminal.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Withheld {
    /// The detection rule, the path pattern, or one of the `container-` rules.
    pub rule: Arc<str>,
    /// A clause such as "its entry `app.yml` holds a secret".
    pub cause: String,
    /// Whether the file is a SQLite database or one of its companions, which must then be left exactly as they are.
    pub is_database: bool,
}

impl Withheld {
    pub fn new(rule: impl Into<Arc<str>>, cause: impl Into<String>) -> Self {
        Self { rule: rule.into(), cause: cause.into(), is_database: false }
    }

    /// The reason for a file that belongs with the SQLite file at `path`, which is withheld for this reason.
    pub fn of_companion(&self, path: &Path) -> Self {
        let which = path.as_os_str().as_bytes().get(database_of(path).unwrap_or(path).as_os_str().len()..);
        let which = which.filter(|suffix| !suffix.is_empty()).map_or("database".into(), shown_bytes);
        Self {
            cause: format!("it belongs with a {which} file that is withheld, because {}", self.cause),
            ..self.clone()
        }
    }
}

impl fmt::Display for Withheld {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({}); to serve it as it is, list it under `paths.unscanned`", self.cause, self.rule)
    }
}

/// The result of looking at a part of a container.
pub(super) type Checked = Result<(), Withheld>;
