//! Mounts a directory of the host so that the sandbox can change it, but only for itself.

use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use rustix::mount::MountAttrFlags;

use super::root::filesystem;
use crate::backing::{Tree, by_descriptor};

/// Returns an overlay on `from`, which is not yet attached anywhere. The changes are stored below `changes`. If that
/// filesystem cannot hold them, as in many containers, they are held in memory.
pub(super) fn overlay(from: &Path, changes: &Path) -> io::Result<OwnedFd> {
    on_disk(from, changes).or_else(|_| {
        let memory = filesystem("tmpfs", &[], MountAttrFlags::MOUNT_ATTR_NODEV)?;
        // The kernel takes only a directory that is attached, and it need not stay so.
        super::root::attach(&memory, Tree::at(changes)?)?;
        let mounted = mount(from, changes);
        rustix::mount::unmount(changes, rustix::mount::UnmountFlags::DETACH)?;
        mounted
    })
}

/// Two overlays must not use one directory at the same time, so each takes the first that is free.
fn on_disk(from: &Path, changes: &Path) -> io::Result<OwnedFd> {
    let mut number = 0;
    loop {
        let lock = File::create(changes.join(format!("{number}.lock")))?;
        match lock.try_lock() {
            Err(fs::TryLockError::WouldBlock) => number += 1,
            locked => {
                locked?;
                // The lock lasts as long as init does.
                std::mem::forget(lock);
                return mount(from, &changes.join(number.to_string()));
            }
        }
    }
}

fn mount(from: &Path, dir: &Path) -> io::Result<OwnedFd> {
    let (files, work) = (dir.join("files"), dir.join("work"));
    // This is there if a start was cut short.
    let _ = fs::remove_dir_all(&work);
    [&files, &work].into_iter().try_for_each(fs::create_dir_all)?;
    // The layers are named by descriptor, since a comma or a colon in a path would be read as a separator.
    let layers = [File::open(from)?, File::open(&files)?, File::open(&work)?];
    let [lower, upper, scratch] = layers.each_ref().map(|layer| by_descriptor(layer).to_string_lossy().into_owned());
    // Without `volatile`, the end of each sandbox would wait until the whole disk has been flushed.
    let options =
        [("lowerdir", &*lower), ("upperdir", &upper), ("workdir", &scratch), ("userxattr", ""), ("volatile", "")];
    let overlay = filesystem("overlay", &options, MountAttrFlags::MOUNT_ATTR_NODEV);
    // The kernel makes these with mode 0, which would keep the user from removing the state.
    let _ = fs::remove_dir_all(work.join("work/incompat"));
    let _ = fs::set_permissions(work.join("work"), fs::Permissions::from_mode(0o700));
    overlay
}
