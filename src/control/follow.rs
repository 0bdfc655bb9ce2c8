//! Puts a changed policy in force in a running session, and keeps notes of what it cannot.

use std::path::Path;
use std::sync::Arc;

use super::Confinement;
use super::watch::Watch;
use crate::error::Result;
use crate::messages;
use crate::policy::Policy;
use crate::policy::git::Mode;
use crate::session::Session;
use crate::text::shown;

pub(super) struct Follower<'a> {
    session: &'a Session,
    sandbox: Option<&'a dyn Confinement>,
    /// The policy as it was when the known values were last cut down to those that the files give.
    values_from: Arc<Policy>,
    notes: Vec<String>,
    /// Whether the shadows have yet to be rebuilt for the policy.
    git_is_behind: bool,
}

impl<'a> Follower<'a> {
    pub fn new(session: &'a Session, sandbox: Option<&'a dyn Confinement>) -> Self {
        // The user has been told of these at the start.
        let notes = session.views().flat_map(|view| view.project().policy.ignored.clone()).collect();
        Self { session, sandbox, values_from: session.masker().policy(), notes, git_is_behind: false }
    }

    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// Watches the files of the policy, and the directories above a subdirectory that give known values.
    pub fn watch(&self, watch: &mut Watch) {
        for view in self.session.views() {
            view.masker().policy().inputs(&view.project().state).iter().for_each(|file| watch.file(file));
            view.masker().around().iter().flat_map(|around| around.dirs()).for_each(|dir| watch.dir(&dir));
        }
    }

    /// Whether a file has changed while the session was starting.
    pub fn has_missed_a_change(&self) -> bool {
        self.session.views().any(|view| view.masker().policy().is_outdated())
    }

    /// Reads the policy again, and returns when it is in force. The user may just have `trusted` a directory.
    pub fn follow(&mut self, trusted: Option<&Path>) {
        let mut notes = Vec::new();
        let mut has_changed = false;
        for view in self.session.views() {
            let masker = view.masker();
            masker.known.learn(masker.around().map(|around| around.changed_values()).unwrap_or_default());
            let trusted = trusted.filter(|dir| view.project().root.starts_with(dir));
            let followed = self.follow_in(view, trusted, &mut has_changed);
            let (policy, is_read) = (masker.policy(), followed.is_ok());
            if let Err(error) = followed {
                notes.push(format!("{error}; the running view keeps the policy that it has"));
            }
            notes.extend(policy.ignored.iter().cloned());
            if !policy.kept.is_empty() {
                let keys = shown(Vec::from_iter(policy.kept.iter().map(String::as_str)).join(", "));
                notes.push(format!(
                    "what was removed from {keys} still applies to the running view, until `veilfs trust`"
                ));
            }
            if view.project().policy.git.mode == Mode::Hidden && policy.git.mode != Mode::Hidden {
                notes.push("the running view was started without git, so git.mode applies from the next start".into());
            }
            if let Some(sandbox) = self.sandbox.filter(|_| std::ptr::eq(view, self.session)) {
                notes.extend(sandbox.follow(&policy, trusted.is_some() && is_read));
            }
        }
        self.session.witness().follow(&self.session.masker().policy());
        self.git_is_behind |= has_changed;
        self.notes.iter().filter(|note| !notes.contains(note)).for_each(|note| messages::withdraw(note));
        notes.iter().filter(|note| !self.notes.contains(note)).for_each(|note| tracing::warn!("{note}"));
        self.notes = notes;
    }

    /// `has_changed` says whether this or an earlier view has got a new policy. The project's own view comes first.
    fn follow_in(&mut self, view: &Session, trusted: Option<&Path>, has_changed: &mut bool) -> Result<()> {
        let (old, is_own) = (view.masker().policy(), std::ptr::eq(view, self.session));
        let mut policy = view.project().next_policy(&old, trusted)?;
        if !is_own {
            policy.tighten_by(&self.session.masker().policy(), &view.project().root)?;
        }
        let is_approved = trusted.is_some() || policy.redact.baseline != old.redact.baseline;
        // Several views learn each other's values, so that none can tell which it may forget.
        let forgets = is_approved && self.session.views().count() == 1 && !policy.is_same(&self.values_from);
        if policy.is_same(&old) && !forgets && (is_own || !*has_changed) {
            return Ok(());
        }
        let policy = Arc::new(policy);
        let earlier =
            if forgets { vec![std::mem::replace(&mut self.values_from, policy.clone()), old] } else { vec![] };
        *has_changed = true;
        view.set_policy(policy, &earlier)
    }

    /// Returns whether a shadow has yet to be rebuilt for the policy. Once all have been, their old objects are revoked.
    pub fn check_git(&mut self) -> bool {
        if self.git_is_behind && self.session.views().all(Session::git_follows_policy) {
            self.session.views().for_each(Session::revoke_old_objects);
            self.git_is_behind = false;
        }
        self.git_is_behind
    }
}
