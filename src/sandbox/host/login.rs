//! Keeps an agent's login files the same on both sides of the sandbox.
//!
//! A file cannot be mounted, since the agent replaces it by rename and a mount point refuses that. So the private home
//! holds a copy, and each side's changes are carried to the other at once. A token that one side has refreshed is then
//! never used again by the other. Where a file also holds settings, only the keys of the login are carried.
//!
//! A refreshed token may be the only valid one, so a file is never replaced while it is being written, and neither a
//! broken file nor a logout inside goes out.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bstr::ByteSlice;
use rustix::fs::AtFlags;
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

use super::Places;
use super::home;
use crate::agent::Spot;
use crate::agent::keys::{self, LoginKeys};
use crate::backing::{self, Io, Tree};
use crate::error::{Context, Error, Result};
use crate::policy::sandbox::Place;
use crate::state::{self, State};
use crate::text::shown;

const MAX_SIZE: u64 = 256 << 20;
/// How often carrying a login is tried while other programs keep writing its files.
const ATTEMPTS: usize = 20;

pub(super) struct Logins(Arc<Vec<Login>>);

struct Login {
    /// The user's file, with symlinks resolved so that a link into a dotfiles repository survives.
    real: PathBuf,
    copy: PathBuf,
    private_home: PathBuf,
    /// The part of the file that is carried. With `None`, all of it is.
    keys: Option<LoginKeys>,
    /// This is false for a file of `sync`, which can hold anything.
    is_login: bool,
    /// A file that holds the hash of the login which both sides last had, and then its outline if it has keys. Locking
    /// it keeps other runs out.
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
        let synced = named.len();
        for (spot, file) in spots.iter().flat_map(|spot| spot.rules.logins.keys().map(move |file| (spot, file))) {
            let (copy, path) = (private_home.join(&spot.own).join(file), spot.real.join(file));
            if named.iter().all(|(_, other, _)| *other != path) {
                // The directory must exist, so that a login which is made outside during the run is noticed.
                path.parent().filter(|dir| !dir.is_symlink()).map_or(Ok(()), state::create_private)?;
                named.push((copy, path, LoginKeys::of(&spot.rules, file)?));
            }
        }
        let mut logins = Vec::new();
        for (index, (copy, path, keys)) in named.into_iter().enumerate() {
            let record =
                state.subdir("synced")?.join(&blake3::hash(copy.as_os_str().as_encoded_bytes()).to_hex()[..16]);
            let (real, is_login) = (state::resolved(&path), index >= synced);
            logins.push(Login { real, copy, private_home: private_home.into(), keys, is_login, record });
        }
        let logins = Self(Arc::new(logins));
        // The files are watched first, so that no change is missed.
        if !logins.0.is_empty()
            && let Err(cause) = logins.follow()
        {
            tracing::warn!("cannot watch the login files ({cause}); their changes are carried over at exit");
        }
        logins.0.iter().try_for_each(|login| login.reconcile(Moment::StartOrEnd).context(|| login.failure()))?;
        Ok(logins)
    }

    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.0.iter().map(|login| login.real.as_path())
    }

    fn follow(&self) -> io::Result<()> {
        let events = inotify::init(CreateFlags::CLOEXEC)?;
        self.0.iter().try_for_each(|login| login.watch(&events))?;
        let logins = self.0.clone();
        std::thread::Builder::new().name("logins".into()).spawn(move || {
            let mut buffer = [std::mem::MaybeUninit::uninit(); 4096];
            let mut reader = inotify::Reader::new(&events, &mut buffer);
            while let Ok(event) = reader.next() {
                let name = event.file_name().map(|name| name.to_bytes());
                let named = |file: &Path| file.file_name().map(|own| own.as_encoded_bytes()) == name;
                for login in logins.iter().filter(|login| name.is_none() || named(&login.real) || named(&login.copy)) {
                    // An event with no name means that a directory has been removed or moved, or that events were lost.
                    if name.is_none() {
                        let _ = login.watch(&events);
                    }
                    // A warning now would garble the agent's screen. If the failure lasts, it is reported at exit.
                    let _ = login.reconcile(Moment::Running);
                }
            }
        })?;
        Ok(())
    }

    pub fn finish(&self) {
        for login in self.0.iter() {
            if let Err(cause) = login.reconcile(Moment::StartOrEnd) {
                tracing::warn!("{}: {cause}", login.failure());
            }
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Moment {
    StartOrEnd,
    /// A file that is not whole is then taken to be still in the making.
    Running,
}

fn stamp(login: &[u8]) -> Vec<u8> {
    format!("v1 {}\n", blake3::hash(login)).into_bytes()
}

impl Login {
    fn copy_dir(&self) -> Io<Tree> {
        let dir = self.copy.parent().and_then(|dir| dir.strip_prefix(&self.private_home).ok());
        home::open_below(&self.private_home, dir.unwrap_or(Path::new("")))
    }

    fn watch(&self, events: &OwnedFd) -> io::Result<()> {
        let flags = WatchFlags::CLOSE_WRITE | WatchFlags::MOVED_TO | WatchFlags::MOVE_SELF;
        inotify::add_watch(events, backing::by_descriptor(&self.copy_dir()?), flags)?;
        inotify::add_watch(events, self.real.parent().unwrap_or(&self.real), flags)?;
        Ok(())
    }

    fn read_real(&self) -> io::Result<Option<Vec<u8>>> {
        match std::fs::read(&self.real) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
            read => read.map(Some),
        }
    }

    fn failure(&self) -> String {
        format!("cannot keep {} and {} the same", shown(&self.real), shown(&self.copy))
    }

    /// The login in the content of one side's file.
    fn take(&self, file: &[u8]) -> Option<Vec<u8>> {
        self.keys.as_ref().map_or_else(|| Some(file.to_vec()), |keys| keys.take(file))
    }

    /// The content of one side's file with `login` in it.
    fn put(&self, file: Option<&[u8]>, login: &[u8]) -> io::Result<Vec<u8>> {
        let put = self.keys.as_ref().map_or_else(|| Some(login.to_vec()), |it| it.put(file.unwrap_or_default(), login));
        put.ok_or_else(|| io::Error::other("yours is not valid JSON; mend or remove it"))
    }

    /// Whether one side's `file` is empty, or should be JSON and is not.
    fn is_broken(&self, file: Option<&[u8]>, other: Option<&[u8]>) -> bool {
        let must_be_json = || self.keys.is_some() || other.is_some_and(keys::is_json);
        file.is_some_and(|file| file.is_empty() || !keys::is_json(file) && must_be_json())
    }

    fn reconcile(&self, moment: Moment) -> io::Result<()> {
        let record = File::options().read(true).write(true).create(true).truncate(false).open(&self.record)?;
        record.lock()?;
        let mut agreed = backing::read_whole(&record, MAX_SIZE)?;
        if !agreed.is_empty() && (agreed.find_byte(b'\n') != Some(stamp(b"").len() - 1) || !agreed.starts_with(b"v1 "))
        {
            let (record_name, real) = (shown(&self.record), shown(&self.real));
            tracing::warn!(
                "{record_name} is damaged, so the newer of {real} and the agent's copy is kept; log in again if that is \
                 the wrong one"
            );
            record.set_len(0)?;
            agreed.clear();
        }
        for _ in 0..ATTEMPTS {
            match self.carry(&agreed, moment) {
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {}
                Ok(now) if now == agreed => return Ok(()),
                now => {
                    let now = now?;
                    record.write_all_at(&now, 0)?;
                    return record.set_len(now.len() as u64);
                }
            }
        }
        Err(io::Error::other("they keep changing"))
    }

    /// Gives both sides the same login. `agreed` is what the record holds, and the result is what it is to hold.
    fn carry(&self, agreed: &[u8], moment: Moment) -> io::Result<Vec<u8>> {
        let (copy_dir, name) = (self.copy_dir()?, Path::new(self.copy.file_name().unwrap_or_default()));
        // A link or a pipe that the agent put there counts as no file.
        let read_copy = || copy_dir.read(name, MAX_SIZE).ok();
        let files = (self.read_real()?, read_copy());
        let (real_file, copy_file) = (files.0.as_deref(), files.1.as_deref());
        let (real_is_broken, copy_is_broken) =
            (self.is_broken(real_file, copy_file), self.is_broken(copy_file, real_file));
        if moment == Moment::Running && (real_is_broken || copy_is_broken) {
            return Ok(agreed.to_vec());
        }
        let copy_file = copy_file.filter(|_| !copy_is_broken);
        let [real, copy] = [real_file, copy_file].map(|file| self.take(file?));
        let is_changed = |login: &[u8]| !agreed.starts_with(&stamp(login));
        let is_logout = |copy: &[u8]| keys::adds_nothing(copy, real.as_deref().unwrap_or_default());
        let is_new = |copy: &&Vec<u8>| is_changed(copy) && !(self.is_login && is_logout(copy));
        let login = match (&real, copy.as_ref().filter(is_new)) {
            (Some(real), Some(copy)) if is_changed(real) && !real_is_broken => self.settle(agreed, real, copy),
            (_, Some(login)) | (Some(login), None) => login.clone(),
            // The user has removed the real file, so the copy goes too.
            (None, None) if real_file.is_none() && !agreed.is_empty() => {
                let _ = rustix::fs::unlinkat(&copy_dir, name, AtFlags::empty());
                return Ok(Vec::new());
            }
            (None, None) => return Ok(agreed.to_vec()),
        };
        if copy.as_ref() != Some(&login) {
            copy_dir.replace_if(name, &self.put(copy_file, &login)?, 0o600, || read_copy() == files.1)?;
        }
        if real.as_ref() != Some(&login) {
            let is_as_read = || self.read_real().is_ok_and(|now| now == files.0);
            backing::replace_if(&self.real, &self.put(real_file, &login)?, 0o600, is_as_read)?;
        }
        Ok([stamp(&login), self.keys.as_ref().map(|_| keys::outline(&login)).unwrap_or_default()].concat())
    }

    /// Returns the login for when both sides have changed it. Changes to different keys, such as the tokens of two
    /// providers, are both kept. Otherwise the newer file wins.
    fn settle(&self, agreed: &[u8], real: &[u8], copy: &[u8]) -> Vec<u8> {
        let outline = agreed.split_once_str("\n").map(|(_, outline)| outline).filter(|outline| keys::is_json(outline));
        let modified = |file: &Path| file.symlink_metadata().and_then(|found| found.modified()).ok();
        let newer = || if modified(&self.copy) > modified(&self.real) { copy } else { real }.to_vec();
        outline.and_then(|outline| keys::join(outline, real, copy)).unwrap_or_else(newer)
    }
}
