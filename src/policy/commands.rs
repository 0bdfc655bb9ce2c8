//! The policy's `[commands]` section, which lists the programs that an agent may start.

use serde::Deserialize;

use super::{Origin, Pattern};
use crate::error::Result;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Layer {
    allow: Option<Vec<Pattern>>,
    supervised: Option<Vec<Pattern>>,
    env: Vec<String>,
}

#[derive(Clone, Default)]
pub(crate) struct Commands {
    set: bool,
    /// Commands whose children run freely.
    pub allow: Vec<Pattern>,
    /// Commands whose children are judged in their turn.
    pub supervised: Vec<Pattern>,
    /// Variables that the agent may set although they can load code.
    pub env: Vec<String>,
    /// The floor's list, which a command must pass too.
    pub floor: Option<Box<Commands>>,
}

impl Commands {
    /// Whether there is a list. Without one, any command runs.
    pub fn is_set(&self) -> bool {
        self.set || self.floor.is_some()
    }

    /// Whether a layer other than the floor has a list.
    pub fn has_own(&self) -> bool {
        self.set
    }

    pub(super) fn apply(&mut self, layer: Layer, origin: &mut Origin) -> Result<()> {
        // Without a list any command runs, so the first list can only tighten the policy and needs no trust. Every
        // later entry loosens it.
        let first = !self.set;
        self.set |= layer.allow.is_some() || layer.supervised.is_some();
        for (key, list, more) in [
            ("commands.allow", &mut self.allow, layer.allow.unwrap_or_default()),
            ("commands.supervised", &mut self.supervised, layer.supervised.unwrap_or_default()),
        ] {
            if !more.is_empty() && (first || origin.may_loosen(key)) {
                list.extend(more);
            }
        }
        if !layer.env.is_empty() && (first || origin.may_loosen("commands.env")) {
            self.env.extend(layer.env);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use crate::policy::Policy;

    fn layered(layers: &[(&str, bool)]) -> Policy {
        let mut policy = Policy::default();
        for (text, trusted) in layers {
            policy.apply(&format!("[commands]\n{text}"), Path::new("p.toml"), Path::new("/p"), *trusted).unwrap();
        }
        policy
    }

    #[test]
    fn an_untrusted_project_may_add_a_list_where_there_was_none() {
        assert!(!layered(&[("", false)]).commands.is_set());
        assert!(layered(&[("allow = []", false)]).commands.is_set());
        let policy = layered(&[("allow = ['^ls']", false)]);
        assert_eq!((policy.commands.allow.len(), policy.untrusted.len()), (1, 0));
    }

    #[test]
    fn only_a_trusted_project_widens_the_users_list() {
        let wider = "allow = ['^curl']\nsupervised = ['^cat']\nenv = ['LD_PRELOAD']";
        let Policy { commands, untrusted, .. } = layered(&[("allow = []", true), (wider, false)]);
        assert!(commands.allow.is_empty() && commands.supervised.is_empty() && commands.env.is_empty());
        assert_eq!(untrusted, ["commands.allow", "commands.supervised", "commands.env"]);
        assert_eq!(layered(&[("allow = ['^ls']", true), (wider, true)]).commands.allow.len(), 2);
    }
}
