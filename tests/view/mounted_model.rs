//! A shorter run of the model test, through the kernel and its caches.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use rustix::fs::FallocateFlags;

use crate::common::{Shop, isolated};
use crate::model::{self, Driver};

struct Mounted<'a>(&'a Shop);

impl Mounted<'_> {
    fn open(&self, path: &str) -> File {
        // Both ways of writing: past the page cache, and through it.
        File::options().read(path.len().is_multiple_of(2)).write(true).open(self.0.view.join(path)).unwrap()
    }
}

impl Driver for Mounted<'_> {
    fn real(&self) -> PathBuf {
        self.0.real.clone()
    }

    fn journal(&self) -> PathBuf {
        self.0.state().join("store/journal")
    }

    fn read(&mut self, path: &str) -> Vec<u8> {
        fs::read(self.0.view.join(path)).unwrap()
    }

    fn create(&mut self, path: &str) {
        File::create(self.0.view.join(path)).unwrap();
    }

    fn write(&mut self, path: &str, mut offset: usize, pieces: &mut dyn Iterator<Item = &[u8]>) {
        let file = self.open(path);
        for piece in pieces {
            file.write_all_at(piece, offset as u64).unwrap();
            offset += piece.len();
        }
    }

    fn resize(&mut self, path: &str, size: usize) {
        self.open(path).set_len(size as u64).unwrap();
    }

    fn punch(&mut self, path: &str, offset: usize, length: usize) {
        rustix::fs::fallocate(
            self.open(path),
            FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
            offset as u64,
            length as u64,
        )
        .unwrap();
    }

    fn unlink(&mut self, path: &str) {
        fs::remove_file(self.0.view.join(path)).unwrap();
    }

    fn rename(&mut self, from: &str, to: &str) {
        fs::rename(self.0.view.join(from), self.0.view.join(to)).unwrap();
    }

    fn append(&mut self, path: &str, data: &[u8]) {
        File::options().append(true).open(self.0.view.join(path)).unwrap().write_all(data).unwrap();
    }

    fn restart(&mut self, crash: bool) {
        if crash {
            crate::crash(self.0)
        } else {
            self.0.unmount()
        }
        self.0.mount();
    }
}

#[test]
fn random_edits_through_a_mount_leak_nothing_and_lose_nothing() {
    isolated(|shop| {
        for seed in 1000..1008 {
            shop.shell(&shop.dir, "rm -rf shop home/.local; mkdir shop").ok();
            shop.mount();
            model::run(&mut Mounted(shop), seed, 40).unwrap_or_else(|fault| panic!("{fault}"));
            shop.unmount();
        }
    });
}
