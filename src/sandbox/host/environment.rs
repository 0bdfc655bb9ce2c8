//! Chooses the environment variables of a sandbox. Only those on an allow-list are passed in from the host.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};

use crate::policy::sandbox::Variable;
use crate::sandbox::plan::PROGRAM_DIR;

type Variables = BTreeMap<OsString, OsString>;

const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

/// Returns the sandbox's variables, and the names of those that came in because `named` asks for them.
///
/// `base` is the built-in allow-list. `named` is what the policy and the profile add; these variables are passed
/// whatever they hold. `proxy` holds the variables that point at the sandbox's own proxy, if it has one.
pub(super) fn build(
    base: &[Variable],
    named: &[&Variable],
    proxy: Vec<(String, String)>,
    user: &str,
) -> (Variables, Vec<String>) {
    let mut variables = BTreeMap::new();
    let mut passed = Vec::new();
    for (key, value) in std::env::vars_os() {
        let Some(name) = key.to_str().filter(|name| !proxy.iter().any(|(own, _)| own == name)) else { continue };
        if named.iter().any(|variable| variable.matches(name)) {
            passed.push(name.to_owned());
        } else if !base.iter().any(|variable| variable.matches(name)) {
            continue;
        } else if has_login(name, &value) {
            tracing::warn!("not passing {name}, which holds a login; set [network] allow, or add it to [sandbox] env");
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
    (variables, passed)
}

/// Whether this is a proxy's address with a user name or password in it. No other variable on the built-in list can
/// hold a password.
fn has_login(name: &str, value: &OsStr) -> bool {
    name.to_ascii_lowercase().ends_with("_proxy") && value.as_encoded_bytes().contains(&b'@')
}
