//! Decides what the sandbox's root directory holds. The result is a list of mounts for init to make.
//!
//! The root starts empty. The built-in list, the agent's profile and the policy each *share* paths of the host with it.
//! Whatever must stay out of reach but lies in a shared directory is then *covered* with an empty file or directory.
//! That applies to credentials, to veilfs's own files, and to any second path to the real project.

mod tools;

use std::collections::BTreeMap;
use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use super::places::{MountTable, Route};
use super::{Places, home};
use crate::agent::{Spot, note};
use crate::error::{Context, Error, Result};
use crate::policy::sandbox::{Base, Place, Profile};
use crate::project::Project;
use crate::role::Role;
use crate::sandbox::plan::{Mount, PROGRAM_DIR, What};
use crate::text::shown;
use crate::{programs, state};

pub(super) use tools::Launch;

const DEVICES: [&str; 6] = ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty"];
const LINKS: [(&str, &str); 7] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
    ("/dev/ptmx", "pts/ptmx"),
    ("/etc/mtab", "/proc/self/mounts"),
    ("/var/run", "/run"),
];
/// The sandbox has its own of these, so nothing may take their place.
const RESERVED: [&str; 3] = ["/proc", "/dev/pts", PROGRAM_DIR];

/// What goes into one sandbox.
pub(super) struct Contents<'a> {
    pub project: &'a Project,
    pub further: &'a [Project],
    pub places: &'a Places,
    pub base: &'a Base,
    pub profile: &'a Profile,
    /// All profiles, including the chosen one. The logins of the others are covered.
    pub profiles: Vec<&'a Profile>,
    pub private_home: &'a Path,
    pub files: Vec<(&'static str, String)>,
    /// A task may only read the shared directories, because what it wrote there would reach the agent unmasked.
    pub role: Role,
}

pub(super) struct Layout<'a> {
    places: &'a Places,
    mounts: BTreeMap<PathBuf, What>,
    /// Every path that leads to the real project or to veilfs's own files. Nothing below these may be shared.
    forbidden: Vec<PathBuf>,
    /// The directories that an agent can write to, where an earlier run may have left a symlink.
    untrusted: Vec<PathBuf>,
    /// The directories that an earlier sandbox could write to. Their files may be shared, but must lead nowhere else.
    once_written: Vec<PathBuf>,
    /// The paths that the policy and the profile share, each with whether it is writable.
    pub open: Vec<(PathBuf, bool)>,
}

impl<'a> Layout<'a> {
    pub fn of(contents: Contents<'a>) -> Result<Self> {
        let Contents { project, places, base, profile, .. } = contents;
        let policy = &project.policy.sandbox;
        let projects: Vec<_> = contents.further.iter().chain([project]).collect();
        let roots = || projects.iter().map(|project| &project.root);
        let own = own_paths(project, &projects)?;
        let table = MountTable::read()?;
        let forbidden = own.iter().map(|(path, _)| path).chain(roots());
        let writable = contents.profiles.iter().map(|profile| &profile.write).chain([&policy.write]);
        let mut layout = Self {
            places,
            mounts: BTreeMap::new(),
            forbidden: forbidden.flat_map(|path| table.aliases(path).into_iter().chain([path.clone()])).collect(),
            untrusted: writable.flat_map(|list| places.expand_all(list)).map(|path| state::resolved(&path)).collect(),
            once_written: programs::shared_before(),
            open: Vec::new(),
        };
        // A directory that holds the user's home would make every link suspect, and the user has given it away already.
        layout.once_written.retain(|dir| !places.real_home.starts_with(dir));
        layout.untrusted.extend(roots().cloned());
        let agents_dirs = contents.profiles.iter().flat_map(|profile| Spot::all(project, profile, places));
        let agents_files: Vec<_> = agents_dirs.flat_map(|spot| spot.real_paths()).collect();
        // Earlier releases shared the agents' directories writable.
        layout.untrusted.extend(agents_files.iter().filter(|path| path.is_dir()).map(|dir| state::resolved(dir)));

        layout.add_private(&contents)?;
        layout.add_profile(profile)?;
        layout.add_policy(&policy.read, false)?;
        layout.add_policy(&policy.write, contents.role == Role::Agent)?;
        programs::remember_shared(layout.open.iter().filter(|(_, writable)| *writable).map(|(path, _)| path))?;
        layout.add_base(base);
        layout.add_agents_own(&contents)?;
        layout.mounts.retain(|at, _| !roots().any(|root| at.starts_with(root)));
        layout.mounts.extend(roots().map(|root| (root.clone(), What::View)));

        layout.cover_own(&own, &table)?;
        roots().flat_map(|root| table.aliases(root)).for_each(|alias| layout.cover(&alias));
        // Where the user shares the home itself, no copy can take the place of a file that lies directly in it.
        let in_home =
            Spot::all(project, profile, places).into_iter().filter(Spot::is_home).flat_map(|it| it.real_paths());
        let own_login: Vec<_> = places.expand_all(&profile.sync).chain(in_home).collect();
        let logins = contents.profiles.iter().flat_map(|profile| [&profile.write, &profile.sync]);
        for path in logins.chain([&base.hide]).flat_map(|list| places.expand_all(list)).chain(agents_files) {
            if !own_login.contains(&path) {
                layout.cover_credential(&path);
            }
        }
        for place in &profile.hide {
            expand_and_create(places, place)?.iter().for_each(|path| layout.cover_credential(path));
        }
        Ok(layout)
    }

    /// Returns the mounts in the order in which init must make them.
    pub fn into_mounts(self) -> Vec<Mount> {
        let mut mounts = BTreeMap::new();
        for (at, what) in &self.mounts {
            let holder = self.mount_above(at);
            match (what, holder) {
                // A directory that is shared from the host already has its own entry of this name.
                (What::Link(_) | What::Text(_), Some((_, What::Shared { .. }))) => continue,
                (What::Link(_), _) => {}
                (_, Some((top, holder))) if holder.is_writable() => {
                    let between = at.ancestors().skip(1).take_while(|dir| *dir != top);
                    mounts.extend(between.map(|dir| (dir.to_owned(), What::Unmovable)));
                }
                _ => {}
            }
            mounts.insert(at.clone(), what.clone());
        }
        mounts.into_iter().map(|(at, what)| Mount { at: at.into(), what }).collect()
    }

    /// Whether the sandbox sees the host's own `path`, read-only.
    pub fn shares(&self, path: &Path) -> bool {
        matches!(path.ancestors().find_map(|dir| self.mounts.get(dir)), Some(What::Shared { writable: false }))
    }

    pub fn put(&mut self, at: PathBuf, what: What) {
        self.mounts.insert(at, what);
    }

    /// Returns the nearest mount above `path`.
    fn mount_above(&self, path: &Path) -> Option<(&PathBuf, &What)> {
        path.ancestors().skip(1).find_map(|dir| self.mounts.get_key_value(dir))
    }

    /// Whether the host's `path` shows through a shared directory, and if so, whether that is writable.
    fn exposure(&self, path: &Path) -> Option<bool> {
        match self.mount_above(path) {
            Some((_, What::Shared { writable })) => Some(*writable),
            _ => None,
        }
    }

    fn add_private(&mut self, contents: &Contents) -> Result<()> {
        let program = std::env::current_exe().context(|| "cannot find the veilfs program")?;
        let moved = |from: &Path, writable| What::Moved { from: state::resolved(from).into(), writable };
        let mut add = |at: &str, what| self.mounts.insert(at.into(), what);
        add("/proc", What::Proc);
        add("/dev/pts", What::Terminals);
        add(&format!("{PROGRAM_DIR}/veilfs"), moved(&program, false));
        for dir in ["/tmp", "/var/tmp", "/dev/shm"] {
            add(dir, What::Scratch);
        }
        for device in DEVICES.into_iter().filter(|device| Path::new(device).exists()) {
            add(device, What::Shared { writable: false });
        }
        for (at, target) in LINKS {
            add(at, What::Link(target.into()));
        }
        for (at, text) in &contents.files {
            add(at, What::Text(text.clone()));
        }
        // The user's terminal is mounted as /dev/console, because ttyname() searches /dev for it.
        let standard = [rustix::stdio::stdin(), rustix::stdio::stdout(), rustix::stdio::stderr()];
        let terminal = standard.into_iter().find(IsTerminal::is_terminal).filter(|_| contents.role == Role::Agent);
        if let Some(name) = terminal.and_then(|terminal| nix::unistd::ttyname(terminal).ok()) {
            add("/dev/console", moved(&name, false));
        }
        self.mounts.insert(self.places.real_home.clone(), moved(contents.private_home, true));
        // HOME and the user's other paths may lead through links, such as /home -> /var/home.
        if let Some(route) = Route::of(&self.places.home) {
            self.add_links(route.links);
        }
        Ok(())
    }

    fn add_links(&mut self, links: Vec<(PathBuf, PathBuf)>) {
        for (at, text) in links {
            self.mounts.entry(at).or_insert(What::Link(text.into()));
        }
    }

    fn add_profile(&mut self, profile: &Profile) -> Result<()> {
        for (list, writable) in [(&profile.read, false), (&profile.write, true)] {
            for place in list {
                for path in if writable { expand_and_create(self.places, place)? } else { self.places.expand(place) } {
                    if let Some(route) = Route::of(&path) {
                        self.add_named(&path, route, writable)?;
                    }
                }
            }
        }
        Ok(())
    }

    /// Adds the note, and the agent's own directories where the private home does not show them already.
    fn add_agents_own(&mut self, Contents { project, profile, private_home, .. }: &Contents) -> Result<()> {
        let text = note::text(project);
        self.mounts.extend(profile.files.iter().map(|(at, it)| (at.clone(), What::Text(it.replace("{note}", &text)))));
        self.mounts.insert(note::PATH.into(), What::Text(text));
        for spot in Spot::all(project, profile, self.places).into_iter().filter(|spot| !spot.is_home()) {
            let own = private_home.join(&spot.own);
            home::open_below(private_home, &spot.own).context(|| format!("cannot create {}", shown(&own)))?;
            let what = What::Moved { from: state::resolved(&own).into(), writable: true };
            if self.exposure(&spot.real).is_some() {
                let real = state::resolved(&spot.real);
                state::create_private(&real)?;
                self.mounts.entry(real).or_insert(what);
            } else if spot.is_outside_home() {
                self.mounts.entry(spot.real).or_insert(what);
            }
        }
        Ok(())
    }

    fn add_policy(&mut self, list: &[Place], writable: bool) -> Result<()> {
        for place in list {
            let paths = self.places.expand(place);
            let found: Vec<_> = paths.iter().filter_map(|path| Some((path, Route::of(path)?))).collect();
            if found.is_empty() {
                tracing::warn!("not sharing {}: it does not exist", shown(&place.0));
            }
            for (path, route) in found {
                self.add_named(path, route, writable)?;
            }
        }
        Ok(())
    }

    fn add_named(&mut self, path: &Path, route: Route, writable: bool) -> Result<()> {
        if route.end.starts_with("/proc") || is_reserved(&route.end) {
            return Err(Error::usage(format!(
                "cannot share {}: the sandbox has its own /proc, /dev and /run; name a path further down",
                shown(path)
            )));
        }
        if let Some(reason) = self.objection(&route) {
            tracing::warn!("not sharing {}: {reason}", shown(path));
            return Ok(());
        }
        self.open.retain(|(path, _)| *path != route.end);
        self.open.push((route.end.clone(), writable));
        self.add_links(route.links);
        self.mounts.insert(route.end, What::Shared { writable });
        Ok(())
    }

    /// Returns the reason why the path that `route` leads to must not be shared, if there is one.
    fn objection(&self, route: &Route) -> Option<String> {
        let within = |list: &[PathBuf], path: &Path| list.iter().any(|dir| path.starts_with(dir));
        if within(&self.forbidden, &route.end) {
            return Some("it is part of the real project or of veilfs's own files".into());
        }
        let (link, _) =
            route.links.iter().find(|(link, _)| within(&self.untrusted, link) || within(&self.once_written, link))?;
        Some(format!("an agent could have made the link {}; share its target by name", shown(link)))
    }

    fn add_base(&mut self, base: &Base) {
        // /opt also holds deployed applications, so only the packages that are on PATH come in.
        let search = std::env::var_os("PATH").unwrap_or_default();
        let packages = std::env::split_paths(&search).filter(|dir| dir.starts_with("/opt"));
        let packages =
            packages.map(|dir| dir.iter().take(3).collect::<PathBuf>()).filter(|dir| dir != Path::new("/opt"));
        for path in self.places.expand_all(&base.read).chain(packages) {
            self.add_system(&path);
        }
    }

    /// Shares `path` read-only if that is safe. Returns where it leads, if the sandbox did not have that yet.
    fn add_system(&mut self, path: &Path) -> Option<PathBuf> {
        let route = Route::of(path)?;
        // The built-in list takes paths from variables such as JAVA_HOME, and those can name any directory.
        let too_wide = self.places.real_home.starts_with(&route.end) || is_reserved(&route.end);
        if too_wide || route.end.starts_with("/proc") || self.objection(&route).is_some() {
            return None;
        }
        self.add_links(route.links);
        (self.exposure(&route.end).is_none() && !self.mounts.contains_key(&route.end)).then(|| {
            self.mounts.insert(route.end.clone(), What::Shared { writable: false });
            route.end
        })
    }

    fn cover_own(&mut self, own: &[(PathBuf, Own)], table: &MountTable) -> Result<()> {
        for (path, kind) in own {
            // Rotation renames the log and starts a new file, which a mount on the old one would not cover.
            let whole = if *kind == Own::Log { path.parent().unwrap_or(path) } else { path };
            if *kind == Own::Directory && self.exposure(path).is_some() {
                // The directory is created so that it can be covered. Otherwise the agent could create it, or could
                // read it once veilfs has.
                state::create_private(path)?;
            }
            for name in table.aliases(whole).into_iter().chain([whole.to_owned()]) {
                if *kind == Own::Log && matches!(self.mounts.get(&name), Some(What::Shared { .. })) {
                    return Err(Error::usage(format!(
                        "the audit log {} is in a directory that the sandbox shares; give it a directory of its own",
                        shown(path)
                    )));
                }
                if *kind == Own::Log && self.exposure(&name).is_some() {
                    state::create_private(&name)?;
                }
                self.cover(&name);
            }
        }
        Ok(())
    }

    fn cover_credential(&mut self, path: &Path) {
        if let Ok(path) = path.canonicalize() {
            self.cover(&path);
        }
    }

    fn cover(&mut self, path: &Path) {
        if self.exposure(path).is_some()
            && let Ok(found) = path.symlink_metadata()
        {
            self.mounts.entry(path.to_owned()).or_insert(What::Cover { is_dir: found.is_dir() });
        }
    }
}

/// Expands `place`, and creates it if it ends in a slash. A directory must exist when the sandbox starts, or no mount
/// could share or cover what is put there later.
fn expand_and_create(places: &Places, place: &Place) -> Result<Vec<PathBuf>> {
    let paths = places.expand(place);
    for path in paths.iter().filter(|path| place.0.ends_with('/') && !path.is_symlink()) {
        state::create_private(path)?;
    }
    Ok(paths)
}

/// Whether a mount at `path` would take the place of something that the sandbox has its own copy of.
pub(super) fn is_reserved(path: &Path) -> bool {
    RESERVED.iter().any(|own| Path::new(own).starts_with(path))
}

#[derive(PartialEq)]
enum Own {
    Directory,
    File,
    Log,
}

/// Returns the directories and files in which veilfs has its state and its settings, with parents before children.
/// `served` are the project and the further directories.
fn own_paths(project: &Project, served: &[&Project]) -> Result<Vec<(PathBuf, Own)>> {
    let config = state::user_config()?;
    let directories = [state::home()?, config.parent().unwrap_or(&config).to_owned()];
    let mut own: Vec<_> = directories.iter().map(|dir| (state::resolved(dir), Own::Directory)).collect();
    own.push((project.audit_log.clone(), Own::Log));
    let files = served.iter().flat_map(|it| it.policy.files.iter().cloned().chain(it.policy.redact.files()));
    own.extend(files.map(|file| (state::resolved(&file), Own::File)));
    // Those that lie in a served directory need no cover, because the view protects them.
    own.retain(|(path, _)| !served.iter().any(|it| path.starts_with(&it.root)));
    Ok(own)
}
