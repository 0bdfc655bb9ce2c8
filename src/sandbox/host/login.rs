//! Keeps a login file that lies directly in the home directory the same on both sides.
//!
//! Login directories are mounted. A file cannot be, since the agent replaces it by rename and a mount point refuses
//! that. So the private home holds a copy, and each side's changes are carried to the other at once.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::AtFlags;
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

use super::Places;
use super::home;
use crate::backing::{self, Tree};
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
    copy_dir: Tree,
    /// A file that holds the hash of the content which both sides last had. Locking it keeps other runs out.
    record: PathBuf,
}

impl Logins {
    /// Brings the files up to date, and keeps them so from a thread.
    pub fn start(files: &[Place], places: &Places, state: &State, private_home: &Path) -> Result<Self> {
        let mut logins = Vec::new();
        for path in places.expand_all(files) {
            let below = path.strip_prefix(&places.real_home).ok().filter(|_| !path.starts_with(&places.project));
            let Some((below, dir)) = below.and_then(|below| Some((below, below.parent()?))) else {
                return Err(Error::usage(format!("cannot sync {}: it is not in the home directory", shown(&path))));
            };
            let copy = private_home.join(below);
            let record =
                state.subdir("synced")?.join(&blake3::hash(copy.as_os_str().as_encoded_bytes()).to_hex()[..16]);
            let copy_dir = home::open_below(private_home, dir).context(|| format!("cannot create {}", shown(&copy)))?;
            let login = Login { real: state::resolved(&path), copy, copy_dir, record };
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
        let real = match std::fs::read(&self.real) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => None,
            read => Some(read?),
        };
        // A link or a pipe that the agent put there counts as no file.
        let copy = self.copy_dir.read(name, MAX_SIZE).ok();
        let changed = |side: &Option<Vec<u8>>| side.as_ref().is_some_and(|content| stamp(content) != agreed);
        let modified = |file: &Path| file.symlink_metadata().and_then(|found| found.modified()).ok();
        let copy_wins = changed(&copy) && (!changed(&real) || modified(&self.copy) > modified(&self.real));
        let content = match (real, copy) {
            (Some(real), Some(copy)) if real == copy => real,
            (_, Some(copy)) if copy_wins => {
                backing::replace(&self.real, &copy, 0o600)?;
                copy
            }
            (Some(real), _) => {
                home::update(&self.copy_dir, name, &real)?;
                real
            }
            // The user has removed the real file, so the copy goes too.
            (None, _) => {
                let _ = rustix::fs::unlinkat(&self.copy_dir, name, AtFlags::empty());
                return record.set_len(0);
            }
        };
        record.write_all_at(&stamp(&content), 0)
    }
}
