//! The sandbox's environment, built from an allow-list.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};

use super::plan::PROGRAM_DIR;
use crate::policy::sandbox::Variable;

const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

pub(super) struct Environment {
    pub variables: BTreeMap<OsString, OsString>,
    /// The names that the policy or the profile let in.
    pub passed: Vec<String>,
}

impl Environment {
    /// `named` are the variables that the policy or the profile asks for, whatever they hold. `proxy` leads to
    /// the sandbox's own gateway, if it has one.
    pub fn new(base: &[Variable], named: &[&Variable], proxy: Vec<(String, String)>, user: &str) -> Self {
        let mut variables = BTreeMap::new();
        let mut passed = Vec::new();
        for (key, value) in std::env::vars_os() {
            let Some(name) = key.to_str().filter(|name| !proxy.iter().any(|(own, _)| own == name)) else { continue };
            if named.iter().any(|variable| variable.matches(name)) {
                passed.push(name.to_owned());
            } else if !base.iter().any(|variable| variable.matches(name)) {
                continue;
            } else if has_login(name, &value) {
                tracing::warn!(
                    "not passing {name}, which holds a login; set [network] allow, or add it to [sandbox] env"
                );
                continue;
            }
            variables.insert(key, value);
        }
        passed.sort();
        let mut path = OsString::from(format!("{PROGRAM_DIR}:"));
        path.push(variables.get(OsStr::new("PATH")).map_or(OsStr::new(DEFAULT_PATH), OsString::as_os_str));
        let own: [(&str, &OsStr); 4] =
            [("PATH", &path), ("USER", user.as_ref()), ("LOGNAME", user.as_ref()), ("VEILFS", "1".as_ref())];
        variables.extend(own.map(|(name, value)| (name.into(), value.into())));
        variables.extend(proxy.into_iter().map(|(name, value)| (name.into(), value.into())));
        Self { variables, passed }
    }
}

/// A proxy's address is the one value on the built-in list that can hold a password, with or without a scheme.
fn has_login(name: &str, value: &OsStr) -> bool {
    name.to_ascii_lowercase().ends_with("_proxy") && value.as_encoded_bytes().contains(&b'@')
}
