//! Finds the keys of `.env` that the broker could send with no more than their names in the policy.

use std::collections::BTreeMap;

use crate::broker::Bound;
use crate::detect::dotenv;
use crate::policy::broker::Binding;
use crate::policy::sandbox::is_variable_name;
use crate::project::Project;
use crate::secret::Secret;

pub(super) fn find(content: &Secret, project: &Project) -> Vec<Bound> {
    let entries = dotenv::expanded(content.expose(), &|_| None).into_iter();
    // The last entry of a name counts.
    let entries: BTreeMap<_, _> = entries.filter_map(|item| item.key.zip(item.value)).collect();
    let entries = entries.into_iter().filter(|(name, _)| is_variable_name(name));
    let bound =
        entries.filter_map(|(name, value)| Bound::new(&name, value, Binding::default(), "", &project.root).ok());
    bound.filter(|secret| secret.hosts.iter().any(|host| project.policy.floor.admits(host))).collect()
}
