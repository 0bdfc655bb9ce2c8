//! Keeps an agent's login files the same on both sides of the sandbox.
//!
//! A file cannot be mounted, since the agent replaces it by rename and a mount point refuses that. So the private home
//! holds a copy, and each side's changes are carried to the other at once. A token that one side has refreshed is then
//! never used again by the other. Where a file also holds settings, only the keys of the login are carried.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::AtFlags;
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

use super::Places;
use super::home;
use crate::agent::Spot;
use crate::agent::keys::LoginKeys;
use crate::backing;
use crate::error::{Context, Error, Result};
use crate::policy::sandbox::Place;
use crate::state::{self, State};
use crate::text::shown;

const MAX_SIZE: u64 = 256 << 20;

pub(super) struct Logins(Arc<Vec<Login>>);

struct Login {
    /// The user's file, with symlinks resolved so that a link into a dotfiles repository survives.
    real: PathBuf,
    copy: PathBuf,
    private_home: PathBuf,
    /// The part of the file that is carried. With `None`, all of it is.
    keys: Option<LoginKeys>,
    /// A file that holds the hash of the content which both sides last had. Locking it keeps other runs out.
    record: PathBuf,
}

impl Logins {
    /// Brings the files up to date, and keeps them so from a thread. `files` are those of the profile's `sync`.
    pub fn start(files: &[Place], spots: &[Spot], places: &Places, state: &State, private_home: &Path) -> Result<Self> {
        let mut named = Vec::new();
        for path in places.expand_all(files) {
            let below = path.strip_prefix(&places.real_home).ok().filter(|_| !path.starts_with(&places.project));
            let Some(below) = below.filter(|below| below.parent().is_some()) else {
                return Err(Error::usage(format!("cannot sync {}: it is not in the home directory", shown(&path))));
            };
            named.push((private_home.join(below), path, None));
        }
        for (spot, file) in spots.iter().flat_map(|spot| spot.rules.logins.keys().map(move |file| (spot, file))) {
            let (copy, path) = (private_home.join(&spot.own).join(file), spot.real.join(file));
            if named.iter().all(|(_, other, _)| *other != path) {
                // The directory must exist, so that a login which is made outside during the run is noticed.
                path.parent().filter(|dir| !dir.is_symlink()).map_or(Ok(()), state::create_private)?;
                named.push((copy, path, LoginKeys::of(&spot.rules, file)?));
            }
        }
        let mut logins = Vec::new();
        for (copy, path, keys) in named {
            let record =
                state.subdir("synced")?.join(&blake3::hash(copy.as_os_str().as_encoded_bytes()).to_hex()[..16]);
            let login = Login { real: state::resolved(&path), copy, private_home: private_home.into(), keys, record };
            login.reconcile().context(|| login.failure())?;
            logins.push(login);
        }
        let logins = Self(Arc::new(logins));
        if !logins.0.is_empty()
            && let Err(cause) = logins.follow()
        {
            tracing::warn!("cannot watch the login files ({cause}); their changes are carried over at exit");
        }
        Ok(logins)
    }

    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.0.iter().map(|login| login.real.as_path())
    }

    fn follow(&self) -> io::Result<()> {
        let events = inotify::init(CreateFlags::CLOEXEC)?;
        for dir in self.0.iter().flat_map(|login| [&login.real, &login.copy]).filter_map(|file| file.parent()) {
            inotify::add_watch(&events, dir, WatchFlags::CLOSE_WRITE | WatchFlags::MOVED_TO)?;
        }
        let logins = self.0.clone();
        std::thread::Builder::new().name("logins".into()).spawn(move || {
            let mut buffer = [std::mem::MaybeUninit::uninit(); 4096];
            let mut reader = inotify::Reader::new(&events, &mut buffer);
            while let Ok(event) = reader.next() {
                let name = event.file_name().map(|name| name.to_bytes());
                let named = |file: &Path| file.file_name().map(|own| own.as_encoded_bytes()) == name;
                for login in logins.iter().filter(|login| name.is_none() || named(&login.real) || named(&login.copy)) {
                    // A warning now would garble the agent's screen. If the failure lasts, it is reported at exit.
                    let _ = login.reconcile();
                }
            }
        })?;
        Ok(())
    }

    pub fn finish(&self) {
        for login in self.0.iter() {
            if let Err(cause) = login.reconcile() {
                tracing::warn!("{}: {cause}", login.failure());
            }
        }
    }
}

impl Login {
    fn failure(&self) -> String {
        format!("cannot keep {} and {} the same", shown(&self.real), shown(&self.copy))
    }

    /// The login in the content of one side's file.
    fn take(&self, file: &[u8]) -> Option<Vec<u8>> {
        self.keys.as_ref().map_or_else(|| Some(file.to_vec()), |keys| keys.take(file))
    }

    /// The content of one side's file with `login` in it.
    fn put(&self, file: Option<Vec<u8>>, login: &[u8]) -> Option<Vec<u8>> {
        self.keys.as_ref().map_or_else(|| Some(login.to_vec()), |keys| keys.put(&file.unwrap_or_default(), login))
    }

    /// Copies the side that has changed over the other. If both have changed, the newer one wins.
    fn reconcile(&self) -> io::Result<()> {
        let record = File::options().read(true).write(true).create(true).truncate(false).open(&self.record)?;
        record.lock()?;
        let agreed = backing::read_range(&record, 0..record.metadata()?.len().min(1 << 10))?;
        let stamp = |content: &[u8]| format!("v1 {}\n", blake3::hash(content)).into_bytes();
        if !agreed.is_empty() && (agreed.len() != stamp(b"").len() || !agreed.starts_with(b"v1 ")) {
            let (record_name, real) = (shown(&self.record), shown(&self.real));
            tracing::warn!(
                "{record_name} is damaged, so the newer of {real} and the agent's copy is kept; log in again if that is \
                 the wrong one"
            );
            record.set_len(0)?;
        }
        let name = Path::new(self.copy.file_name().unwrap_or_default());
        let dir = self.copy.parent().and_then(|dir| dir.strip_prefix(&self.private_home).ok());
        let copy_dir = home::open_below(&self.private_home, dir.unwrap_or(Path::new("")))?;
        let real_file = match std::fs::read(&self.real) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => None,
            read => Some(read?),
        };
        // A link or a pipe that the agent put there counts as no file.
        let copy_file = copy_dir.read(name, MAX_SIZE).ok();
        let not_json = || io::Error::other("one of them is not valid JSON; mend or remove it");
        let real = real_file.as_ref().map(|file| self.take(file).ok_or_else(not_json)).transpose()?;
        // A file that is empty is about to be written, and must not pass for a logout.
        let copy = copy_file.as_ref().filter(|file| !file.is_empty()).and_then(|file| self.take(file));
        let changed = |side: &Option<Vec<u8>>| side.as_ref().is_some_and(|content| stamp(content) != agreed);
        let modified = |file: &Path| file.symlink_metadata().and_then(|found| found.modified()).ok();
        let copy_wins = changed(&copy) && (!changed(&real) || modified(&self.copy) > modified(&self.real));
        let content = match (real, copy) {
            (Some(real), Some(copy)) if real == copy => real,
            (_, Some(copy)) if copy_wins => {
                backing::replace(&self.real, &self.put(real_file, &copy).ok_or_else(not_json)?, 0o600)?;
                copy
            }
            (Some(real), _) => {
                let content = self.put(copy_file, &real).unwrap_or_else(|| real.clone());
                home::update(&copy_dir, name, &content)?;
                real
            }
            // The user has removed the real file, so the copy goes too.
            (None, _) => {
                let _ = rustix::fs::unlinkat(&copy_dir, name, AtFlags::empty());
                return record.set_len(0);
            }
        };
        record.write_all_at(&stamp(&content), 0)
    }
}
