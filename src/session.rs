//! One run of a view: start-up order, wiring and shutdown.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit, setrlimit};

use crate::audit::{Counts, Log, Witness};
use crate::backing::Stat;
use crate::error::{Context, Error, ErrorKind, Result};
use crate::fault::Wait;
use crate::fuse::{self, Connection};
use crate::git::Shadows;
use crate::mask::Masker;
use crate::policy::Policy;
use crate::policy::git::Mode;
use crate::policy::paths::Cover;
use crate::progress::Progress;
use crate::project::Project;
use crate::role::Role;
use crate::secret::Secret;
use crate::sys::sentry::Sentry;
use crate::text::{count, shown};
use crate::view::{self, Git, Outside, Repositories, View};
use crate::{explain, policy, review, summary};

#[derive(Clone, Default)]
pub(crate) struct Options {
    pub read_only: bool,
    pub no_redact: bool,
    pub allow_other: bool,
    /// Show every file as the daemon's own, for a user namespace that maps no other id.
    pub own_ids: bool,
    /// Serve the files while git's first shadow is still being made. Whoever uses a `.git` waits for it.
    pub starts_early: bool,
    pub role: Role,
    /// For a task, the name under which it keeps its own private directories.
    pub task: Option<String>,
    /// Values to mask in addition to those that the project's files give.
    pub known: Vec<Secret>,
}

/// What happened while a view was served.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Outcome {
    /// The attempts that went to the audit log.
    pub counts: Counts,
    /// How many items await `veilfs review`.
    pub pending: usize,
}

pub(crate) struct Session {
    project: Project,
    options: Options,
    masker: Arc<Masker>,
    log: Log,
    witness: Arc<Witness>,
    /// The line of the closing summary on what awaits review, once the session has finished.
    awaiting: OnceLock<String>,
    view: Arc<View>,
    shadows: Arc<Shadows>,
    hidden: usize,
    emptied: usize,
    further: Vec<Session>,
}

/// A directory that has been searched for protected files, and is not yet served.
struct Surveyed {
    project: Project,
    masker: Arc<Masker>,
    outside: Outside,
    repositories: Vec<PathBuf>,
    hidden: usize,
    emptied: usize,
}

impl Surveyed {
    fn of(project: &Project, options: &Options) -> Result<Self> {
        let (mut project, outside) = (project.clone(), Outside::new());
        let (masker, found, repositories) = loop {
            let masker = Arc::new(Masker::open(&project, !options.no_redact, options.role)?);
            masker.known.learn(options.known.clone());
            let repositories = Mutex::new(Vec::new());
            // Each directory is watched before it is listed, so that no protected file slips in between.
            let found = masker.survey(Path::new(""), &|path, dir, stat| {
                outside.add_listed(path, dir, stat);
                if Stat::at(dir, ".git".as_ref()).is_ok() && masker.protected.verdict(path, true).cover != Cover::Hidden
                {
                    repositories.lock().push(path.to_owned());
                }
            });
            let mut repositories = repositories.into_inner();
            repositories.sort();
            // A nested repository can name more files to protect, and then the walk starts again.
            if !project.policy.protect_encrypted(&project.root, repositories.iter().map(|it| project.root.join(it)))? {
                break (masker, found, repositories);
            }
        };
        let covered = |cover| found.paths.iter().filter(|(_, verdict)| verdict.cover == cover).count();
        let (hidden, emptied) = (covered(Cover::Hidden), covered(Cover::Emptied));
        Ok(Self { project, masker, outside, repositories, hidden, emptied })
    }
}

impl Session {
    pub fn start(project: &Project, options: Options) -> Result<Self> {
        Self::start_with(project, &[], options)
    }

    /// Starts a session that also has a view of each `further` directory.
    pub fn start_with(project: &Project, further: &[Project], options: Options) -> Result<Self> {
        raise_descriptor_limit()?;
        let _progress = Progress::of("looking for protected files, and reading git's history");
        let own = Surveyed::of(project, &options)?;
        let further = further.iter().map(|project| Surveyed::of(project, &options)).collect::<Result<Vec<_>>>()?;
        // The views learn each other's known values before any of them copies git's history.
        let maskers: Vec<_> = further.iter().chain([&own]).map(|it| it.masker.clone()).collect();
        for masker in maskers.iter().filter(|_| !further.is_empty()) {
            masker.known.catch_up()?;
            maskers.iter().for_each(|other| masker.known.share_with(&other.known));
        }
        let log = Log::open(&project.audit_log, own.masker.known.engine())?;
        let witness = Arc::new(Witness::new(project));
        // A task's runner passes its events on to whoever has started it.
        if options.role == Role::Agent {
            log.tell(witness.clone(), &project.root);
            let _ = policy::trust::upgrade(&project.policy, &project.state);
        }
        // What a task wrote in a further directory would not be masked when that directory is a project itself.
        let read_only = options.read_only || options.role == Role::Task;
        let further = further.into_iter().map(|it| {
            let log = log.below(&it.project.root);
            Self::wire(it, Options { read_only, ..options.clone() }, (log, witness.clone()), &maskers)
        });
        let further = further.collect::<Result<_>>()?;
        Ok(Self { further, ..Self::wire(own, options, (log, witness), &maskers)? })
    }

    /// Joins the parts of one view. `maskers` are those of all the session's views.
    fn wire(
        surveyed: Surveyed,
        options: Options,
        (log, witness): (Log, Arc<Witness>),
        maskers: &[Arc<Masker>],
    ) -> Result<Self> {
        let Surveyed { ref project, masker, outside, repositories, hidden, emptied } = surveyed;
        let others = maskers.iter().filter(|other| !Arc::ptr_eq(other, &masker));
        let others: Vec<_> = others.map(Arc::downgrade).collect();
        // The shadow is brought up to date first. Until the view exists, it has no cache that must hear of that.
        let later_view: Arc<OnceLock<Weak<View>>> = Arc::default();
        let view_to_tell = later_view.clone();
        let changed = move |path: &Path| {
            view_to_tell.get().and_then(Weak::upgrade).inspect(|view| view.shadow_changed(path));
        };
        let git = match (project.policy.git.mode, options.role) {
            (Mode::Hidden, _) => Git::None,
            (_, Role::Task) => Git::ReadOnly,
            _ => Git::All,
        };
        let shadows = Arc::new(Shadows::new(project, repositories)?);
        if git == Git::All {
            shadows.start(masker.clone(), log.clone(), Arc::new(changed), options.starts_early)?;
        }
        let view_options =
            view::Options { read_only: options.read_only, own_ids: options.own_ids, git, task: options.task.clone() };
        let view = Arc::new(View::new(project, masker.clone(), log.clone(), outside, view_options)?);
        let _ = later_view.set(Arc::downgrade(&view));
        view.set_repositories(shadows.clone());
        let weak_shadows = Arc::downgrade(&shadows);
        let (weak_masker, weak_view, own_log) = (Arc::downgrade(&masker), Arc::downgrade(&view), log.clone());
        masker.known.on_change(move || {
            if let (Some(masker), Some(view)) = (weak_masker.upgrade(), weak_view.upgrade()) {
                others.iter().filter_map(Weak::upgrade).for_each(|other| masker.known.share_with(&other.known));
                own_log.set_engine(masker.known.engine());
                view.rules_changed();
                weak_shadows.upgrade().inspect(|shadows| shadows.poke());
            }
        });
        log.set_engine(masker.known.engine());

        let (project, awaiting, further) = (project.clone(), OnceLock::new(), Vec::new());
        Ok(Self { project, options, masker, log, witness, awaiting, view, shadows, hidden, emptied, further })
    }

    /// This session, and then those of the further directories.
    pub fn views(&self) -> impl Iterator<Item = &Self> {
        std::iter::once(self).chain(&self.further)
    }

    /// Waits until the shadows are fit to be served, which the view of a task cannot tell for itself.
    pub fn wait_for_git(&self) {
        self.views().for_each(|it| drop(it.view.wait_for_shadows(Wait::AsNeeded)));
    }

    pub fn project(&self) -> &Project {
        &self.project
    }

    /// Serves a descriptor of /dev/fuse that is mounted already. `reach` is this process's path to the view's root.
    pub fn serve(&self, device: OwnedFd, reach: PathBuf) -> Result<()> {
        self.shadows.adapt_work_trees(&self.project.root)?;
        self.serve_on(Connection::Mounted(device, reach), || {})
    }

    /// The private directories that a sandbox may mount over the view. Call it before the view is served.
    pub fn native_dirs(&self) -> Vec<view::NativeDir> {
        self.view.native_dirs(&self.project.root)
    }

    /// Mounts the view at `at`, and calls `ended` once it has been unmounted.
    pub fn mount(&self, at: &Path, sentry: Sentry, ended: impl FnOnce() + Send + 'static) -> Result<()> {
        self.shadows.adapt_work_trees(at)?;
        self.serve_on(
            Connection::Mount { at, source: &self.project.root, allow_other: self.options.allow_other, sentry },
            ended,
        )
    }

    fn serve_on(&self, connection: Connection, ended: impl FnOnce() + Send + 'static) -> Result<()> {
        fuse::serve(self.view.clone(), connection, ended)?;
        for (name, work) in [
            ("watch", View::keep_watching as fn(&View)),
            ("own-secrets", View::keep_recording),
            ("placeholders", View::keep_searching),
            ("scan-ahead", View::scan_ahead),
        ] {
            let view = self.view.clone();
            std::thread::Builder::new()
                .name(name.into())
                .spawn(move || work(&view))
                .context(|| "cannot start a thread")?;
        }
        Ok(())
    }

    pub fn log(&self) -> &Log {
        &self.log
    }

    pub fn masker(&self) -> &Arc<Masker> {
        &self.masker
    }

    pub fn witness(&self) -> &Witness {
        &self.witness
    }

    /// Puts `policy` in force in this view, and returns when only git's shadow may still follow the old one. The values
    /// that only the `earlier` policies made known are forgotten.
    pub fn set_policy(&self, policy: Arc<Policy>, earlier: &[Arc<Policy>]) -> Result<()> {
        self.masker.set_policy(policy)?;
        let forgotten =
            if earlier.is_empty() { Ok(()) } else { self.masker.forget_values_of(earlier, &self.options.known) };
        self.view.policy_changed();
        self.shadows.poke();
        forgotten
    }

    pub fn git_follows_policy(&self) -> bool {
        !self.shadows.are_starting() && self.shadows.are_masked_with(self.masker.policy_fingerprint())
    }

    pub fn revoke_old_objects(&self) {
        self.view.revoke_old_objects();
    }

    /// What is protected, in one line.
    pub fn summary(&self) -> String {
        let masking = if self.masker.masks() { "secrets masked if any are found" } else { "secrets NOT masked" };
        let git = if self.shadows.has_any() { ", git shadowed" } else { "" };
        let read_only = if self.options.read_only { ", read-only" } else { "" };
        format!(
            "{} hidden, {} emptied, {masking}{git}{read_only}",
            count(self.hidden, "path"),
            count(self.emptied, "file")
        )
    }

    /// Why `path`, relative to the project, looks as it does. It never tells whether a hidden path exists.
    pub fn explain(&self, path: &Path) -> explain::Explanation {
        explain::explain(&self.masker, &self.masker.policy(), self.private_dirs(), path, explain::Reader::Agent)
    }

    /// The private directories, as the view has judged them.
    pub fn private_dirs(&self) -> &crate::builds::PrivateDirs {
        self.view.private_dirs()
    }

    /// The same for the user, as text and as JSON.
    pub fn explain_to_user(&self, path: &Path) -> (String, serde_json::Value) {
        let (policy, private) = (self.masker.policy(), self.view.private_dirs());
        let explanation = explain::explain(&self.masker, &policy, private, path, explain::Reader::User);
        (explanation.to_string(), serde_json::json!(explanation))
    }

    /// Prints the closing summary of a session that has finished. If `quiet`, that is only what awaits the user.
    pub fn print_summary(&self, quiet: bool) {
        let attempts = if quiet { Vec::new() } else { self.witness.attempts() };
        let lines = summary::of_attempts(&attempts, &self.masker.policy(), self.log.run());
        let awaiting = self.views().filter_map(|view| view.awaiting.get());
        lines.iter().chain(awaiting).for_each(|line| tracing::info!("{line}"));
    }

    /// Lands the last commits and writes out what is pending. The view may still be mounted.
    pub fn finish(&self) -> Outcome {
        let _progress = Progress::of("finishing the work on git and on the files that were written");
        for further in &self.further {
            further.finish_view(&format!("veilfs review --project {}", shown(&further.project.root)));
        }
        self.finish_view("veilfs review")
    }

    /// `review` is the command that settles what this view leaves pending.
    fn finish_view(&self, review: &str) -> Outcome {
        self.view.close();
        let sources_are_past = self.view.finish_outputs();
        if self.shadows.finish() {
            match crate::git::leftovers(&self.project, &self.masker) {
                Ok(all) => all.iter().for_each(|left| tracing::warn!("{}: {}", shown(&left.path), left.text)),
                Err(error) => tracing::warn!("{error}"),
            }
        }
        self.log.flush();
        let items = review::pending(&self.project, &self.masker)
            .inspect_err(|error| tracing::warn!("{error}"))
            .unwrap_or_default();
        if let Some(summary) = review::placeholder_summary(&items).filter(|_| self.options.role == Role::Agent) {
            tracing::warn!("{summary}");
        }
        summary::awaiting(&items, review).into_iter().for_each(|line| drop(self.awaiting.set(line)));
        // A build that starts right after this must not find a file from the future. The wait is a second at most.
        std::thread::sleep(sources_are_past.saturating_duration_since(std::time::Instant::now()));
        Outcome { counts: self.log.counts(), pending: items.len() }
    }
}

/// The daemon holds a descriptor for each file that any process has open in the view, so it takes all that it may.
fn raise_descriptor_limit() -> Result<()> {
    const FEWEST: u64 = 64;
    let mut limit = getrlimit(Resource::Nofile);
    if let Some(most) = limit.maximum.filter(|&most| most < FEWEST) {
        let message = format!(
            "this process may open only {most} files, and a view needs at least {FEWEST}; raise the limit \
             (`ulimit -n` in a new shell, or LimitNOFILE for a service)"
        );
        return Err(Error::new(ErrorKind::Machine, message));
    }
    limit.current = limit.maximum;
    let _ = setrlimit(Resource::Nofile, limit);
    Ok(())
}

impl Repositories for Shadows {
    fn changed(&self) {
        self.poke();
    }

    fn serves(&self, dir: &Path, has_real: bool) -> bool {
        self.serves(dir, has_real)
    }

    fn are_starting(&self) -> bool {
        self.are_starting()
    }

    fn withheld(&self, path: &Path) {
        self.ignore(path);
    }

    fn has_any_in(&self, dir: &Path) -> bool {
        self.has_any_in(dir)
    }
}
