//! Shares one more path of the host with a sandbox that is running.
//!
//! The root is laid out again as if the policy had the path, so the same things in it are covered as at a start. The
//! mounts at and below the path then go to a helper, which attaches them all in one step.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use super::layout::{Contents, Layout};
use super::{Places, Sandbox};
use crate::channel::Channel;
use crate::error::{Context, Error, Result};
use crate::policy::Policy;
use crate::policy::sandbox::{Base, Place};
use crate::programs::{self, TrustedPath};
use crate::role::Role;
use crate::sandbox::inside::Addition;
use crate::sandbox::plan::What;
use crate::text::shown;

impl Sandbox {
    /// Shares the absolute `path`, and returns where it leads. `earlier` are those that were shared in this way before.
    pub(super) fn share(
        &self,
        path: &str,
        writable: bool,
        now: &Policy,
        earlier: &[(PathBuf, bool)],
    ) -> Result<PathBuf> {
        let (key, flag) = if writable { ("sandbox.write", "--write") } else { ("sandbox.read", "--read") };
        now.floor.check(key, &format!("sharing {}", shown(path)))?;
        let refused = |why: &str| Error::usage(format!("cannot share {}: {why}", shown(path)));
        let at = Path::new(path).canonicalize().map_err(|cause| refused(&cause.to_string()))?;
        if self.session.views().any(|view| at.starts_with(&view.project().root)) {
            return Err(refused("it is in the project, where [paths] in the policy says what the agent sees"));
        }
        let added = earlier.iter().map(|(at, writable)| (at.clone(), What::Shared { writable: *writable }));
        let present = Vec::from_iter(self.openings.mounts.iter().cloned().chain(added));
        let later = |why: String| refused(&format!("{why}; start the agent again with `veilfs run {flag}`"));

        // A mount on top would take these away, and would show what they stand in for.
        let is_own =
            |what: &What| !matches!(what, What::Shared { .. } | What::Cover { .. } | What::Unmovable | What::Link(_));
        if let Some((own, _)) = present.iter().find(|(own, what)| own.starts_with(&at) && is_own(what)) {
            return Err(later(format!("the sandbox has its own {}, so name a path beside that", shown(own))));
        }
        let holders = || present.iter().filter(|(dir, _)| at.starts_with(dir));
        let nearest = holders().filter(|(_, what)| *what != What::Unmovable).max_by_key(|(dir, _)| dir.iter().count());
        if nearest.is_some_and(|(_, what)| matches!(what, What::Shared { writable: its } if *its || !writable)) {
            return Ok(at);
        }
        if writable {
            // Landlock's rules cannot grow, so a new mount can be written only below one that they already admit.
            let is_admitted = self.openings.mounts.iter().any(|(dir, what)| at.starts_with(dir) && what.is_writable());
            if !is_admitted && !self.openings.kernel.rights().is_empty() {
                return Err(later("a running sandbox can be given a path to write only in your home or /tmp".into()));
            }
            // This session has chosen its programs already, and goes on running them outside.
            let search = TrustedPath::of(self.session.project());
            let dirs = Vec::from_iter(std::env::split_paths(&search.variable()).chain(search.find("git")));
            if dirs.iter().any(|dir| at.starts_with(dir) || programs::leads_through(dir, std::slice::from_ref(&at))) {
                return Err(later("veilfs runs programs from there, outside the sandbox".into()));
            }
        }

        let mut project = self.session.project().clone();
        let place = |path: &Path| Place(path.to_string_lossy().into());
        let all = earlier.iter().map(|(at, writable)| (place(at), *writable)).chain([(Place(path.into()), writable)]);
        for (place, writable) in all {
            let sandbox = &mut project.policy.sandbox;
            if writable { &mut sandbox.write } else { &mut sandbox.read }.push(place);
        }
        let further = Vec::from_iter(self.session.views().skip(1).map(|view| view.project().clone()));
        let (places, profiles) = (Places::new(&project.root)?, project.policy.sandbox.profiles(false)?);
        let base = Base::load()?;
        let layout = Layout::of(Contents {
            project: &project,
            further: &further,
            places: &places,
            base: &base,
            profile: &self.live.profile,
            profiles: profiles.values().collect(),
            private_home: &self.private_home,
            files: Vec::new(),
            role: Role::Agent,
        })?;
        let is_open = layout.open.contains(&(at.clone(), writable));
        let mut mounts = layout.into_mounts();
        mounts.retain(|mount| Path::new(&mount.at).starts_with(&at));
        if !is_open || mounts.first().is_none_or(|top| top.what != What::Shared { writable }) {
            return Err(refused(
                "it is part of the real project or of veilfs's own files, or an agent could have made a link on the way",
            ));
        }
        if let Some(own) = mounts.iter().find(|mount| is_own(&mount.what)) {
            return Err(later(format!("it holds {}, so name a path beside that", shown(&own.at))));
        }
        attach(&Addition { pid: self.pid(), at: at.clone().into(), mounts })
            .map_err(|error| later(error.to_string()))?;
        Ok(at)
    }
}

fn attach(addition: &Addition) -> Result<()> {
    let failed = || "cannot start a helper";
    let (helper, mut command) = Channel::to_stage(&["share-stage"]).context(failed)?;
    let mut child =
        command.env_clear().current_dir("/").process_group(0).stderr(Stdio::null()).spawn().context(failed)?;
    // The command still holds the helper's end of the channel, which would hide the helper's exit.
    drop(command);
    let answer = helper.send(addition, &[]).and_then(|()| helper.receive::<Result<(), String>>());
    let _ = child.wait();
    answer.context(failed)?.0.map_err(Error::failure)
}
