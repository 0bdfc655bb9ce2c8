//! Keeps a path meaning the same file while a request works on it.
//!
//! Rules and the store's records go by path, and a rename changes the path of everything below it. So a request claims
//! the paths that it uses, and a rename claims the two that it changes. They wait for each other only if a used path
//! lies at or below a moving one, so a long rename holds up nothing else in the view.

use std::path::PathBuf;
use std::time::Instant;

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::fault::{Answer, BRIEF, Fault, Wait};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    Use,
    Move,
}

#[derive(Default)]
pub(super) struct Claims {
    held: Mutex<Vec<(Purpose, PathBuf)>>,
    released: Condvar,
}

/// The paths stay claimed until this is dropped.
pub(super) struct Claim<'a, const N: usize> {
    claims: &'a Claims,
    purpose: Purpose,
    pub paths: [PathBuf; N],
}

impl Claims {
    /// Claims the paths that `find` gives. It is asked again after each wait, since a rename may have changed them.
    pub fn take<const N: usize>(
        &self,
        purpose: Purpose,
        wait: Wait,
        find: impl Fn() -> Answer<[PathBuf; N]>,
    ) -> Answer<Claim<'_, N>> {
        let mut deadline = None;
        let mut pause = |held: &mut MutexGuard<_>| {
            match wait {
                Wait::AsNeeded => self.released.wait(held),
                Wait::Briefly => {
                    let deadline = *deadline.get_or_insert_with(|| Instant::now() + BRIEF);
                    if self.released.wait_until(held, deadline).timed_out() {
                        return Err(Fault::WouldBlock);
                    }
                }
            }
            Ok(())
        };
        let mut held = self.held.lock();
        let paths = loop {
            let paths = find()?;
            let meets = |path: &PathBuf, moving: &PathBuf| {
                path.starts_with(moving) || (purpose == Purpose::Move && moving.starts_with(path))
            };
            let mut moving = held.iter().filter(|(other, _)| *other == Purpose::Move);
            if !moving.any(|(_, moving)| paths.iter().any(|path| meets(path, moving))) {
                break paths;
            }
            pause(&mut held)?;
        };
        // A move is entered before it waits for the users below it, so that new ones cannot keep it waiting for ever.
        held.extend(paths.iter().map(|path| (purpose, path.clone())));
        let is_below = |(other, used): &(Purpose, PathBuf)| {
            *other == Purpose::Use && paths.iter().any(|path| used.starts_with(path))
        };
        let mut waited = Ok(());
        while purpose == Purpose::Move && waited.is_ok() && held.iter().any(is_below) {
            waited = pause(&mut held);
        }
        drop(held);
        let claim = Claim { claims: self, purpose, paths };
        waited.map(|()| claim)
    }
}

impl<const N: usize> Drop for Claim<'_, N> {
    fn drop(&mut self) {
        let mut held = self.claims.held.lock();
        for path in &self.paths {
            let is_it = |(purpose, other): &(Purpose, PathBuf)| *purpose == self.purpose && other.as_os_str() == path;
            if let Some(index) = held.iter().position(is_it) {
                held.swap_remove(index);
            }
        }
        self.claims.released.notify_all();
    }
}
