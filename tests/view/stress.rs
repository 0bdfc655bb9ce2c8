//! Two mounts and the user all work on the same files at once, while the daemons are killed again and again.
//!
//! `VEILFS_STRESS=100000,200` sets the operations for each side and the number of kills.
//!
//! Every version of a file is the same entries in some order, so whatever wins a race, each line that is read or stored
//! can be checked. Files that are saved by a rename must always be whole. Those that are saved in place can be caught
//! in part, as they can natively, but must never show a value or hold one under another's name.

use std::fs;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::RwLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use fastrand::Rng;

use crate::common::{Shop, eventually, isolated, noise};
use crate::model::Stop;

const FILES: [&str; 4] = ["renamed-a.yml", "conf/renamed-b.yml", "in-place-a.yml", "conf/in-place-b.yml"];
const ENTRIES: usize = 4;

/// Entries have one length, and the file fits a page, so writes that overlap in time still leave whole entries.
const WIDTH: usize = 64;

fn is_saved_by_rename(file: usize) -> bool {
    FILES[file].contains("renamed")
}

fn secret(file: usize, entry: usize) -> String {
    match entry {
        0 => format!("{}_{}", "ghp", noise(100 + file as u64, 36)),
        _ => format!("tulip{file}{entry}rose"),
    }
}

fn entry(file: usize, entry: usize) -> String {
    let key = if entry == 0 { "token" } else { "password" };
    format!("{:1$}\n", format!("db{entry}:\n  {key}: {}\n#", secret(file, entry)), WIDTH - 1)
}

fn entries(text: &str) -> Vec<&str> {
    (0..text.len()).step_by(WIDTH).map(|at| &text[at..text.len().min(at + WIDTH)]).collect()
}

#[derive(Default)]
struct Daemon {
    killed: AtomicBool,
    /// Held for writing while the view is mounted again, so that nothing is written to the bare mount point.
    in_use: RwLock<()>,
}

/// One side's access to the files.
struct Side<'a> {
    dir: PathBuf,
    daemon: &'a Daemon,
    is_user: bool,
    rng: Rng,
    /// For each file, the entries as this side knows them.
    known: Vec<Vec<String>>,
}

impl Side<'_> {
    fn check(&self, file: usize, text: &str) {
        let mut found = entries(text);
        assert!(
            found.iter().all(|it| self.known[file].iter().any(|known| known == it)),
            "{text:?} is not made of {:?}",
            self.known[file]
        );
        found.sort_unstable();
        found.dedup();
        assert!(!is_saved_by_rename(file) || found.len() == ENTRIES, "{}: {text:?}", FILES[file]);
    }

    fn operate(&mut self) -> io::Result<()> {
        let file = self.rng.usize(..FILES.len());
        let path = self.dir.join(FILES[file]);
        let mut entries = self.known[file].clone();
        self.rng.shuffle(&mut entries);
        match self.rng.u8(..8) {
            0..=3 => {
                // One call, since a second could continue with another version.
                let read = || -> io::Result<String> {
                    let mut page = [0; 4096];
                    let count = fs::File::open(&path)?.read(&mut page)?;
                    Ok(String::from_utf8_lossy(&page[..count]).into())
                };
                let mut text = read()?;
                // On ext4, a read during a write can mix two versions at any byte. Only what is stored is read twice alike.
                while self.is_user
                    && !is_saved_by_rename(file)
                    && let again = read()?
                    && again != text
                {
                    text = again;
                }
                self.check(file, &text);
            }
            4 => assert!(fs::metadata(&path)?.is_file()),
            _ if is_saved_by_rename(file) => {
                let draft = path.with_extension(format!("{}.tmp", self.dir.file_name().unwrap().display()));
                fs::write(&draft, entries.concat())?;
                fs::rename(draft, path)?;
            }
            5 => fs::write(path, entries.concat())?,
            _ => fs::File::options().write(true).open(path)?.write_all(entries.concat().as_bytes())?,
        }
        Ok(())
    }

    fn run(&mut self, operations: usize, done: &AtomicUsize) {
        let daemon = self.daemon;
        for _ in 0..operations {
            while let (_in_use, Err(error)) = (daemon.in_use.read().unwrap(), self.operate()) {
                // Only a kill excuses an error.
                assert!(daemon.killed.load(SeqCst), "{}: {error}", self.dir.display());
            }
            done.fetch_add(1, SeqCst);
        }
    }
}

fn mount(shop: &Shop, at: &Path) {
    shop.outside(&format!("veilfs mount --background . {}", at.display())).ok();
}

#[test]
fn two_mounts_and_the_user_work_through_kills_with_no_leak_wrong_byte_or_stray_error() {
    let size = std::env::var("VEILFS_STRESS").unwrap_or("600,6".into());
    let (operations, kills) =
        size.split_once(',').map(|(a, b)| (a.parse().unwrap(), b.parse::<usize>().unwrap())).unwrap();
    isolated(|shop| {
        let real: Vec<Vec<String>> =
            (0..FILES.len()).map(|file| (0..ENTRIES).map(|n| entry(file, n)).collect()).collect();
        FILES.iter().zip(&real).for_each(|(name, entries)| shop.write(name, entries.concat()));
        let mounts = ["safe", "second"].map(|name| shop.dir.join(name));
        fs::create_dir(&mounts[1]).unwrap();
        mounts.iter().for_each(|at| mount(shop, at));
        let read = |name: &&str| entries(&shop.read_view(name)).into_iter().map(String::from).collect::<Vec<_>>();
        let masked: Vec<Vec<String>> = FILES.iter().map(read).collect();
        assert!(masked.iter().flatten().all(|entry| entry.contains("XX") || entry.contains("REDACTED")));
        // A daemon that is killed forgets what it has only shown, so each file is edited once before the user can empty it.
        shop.inside(&format!("sed -i '' {}", FILES.join(" "))).ok();

        let (daemons, done, over) = (<[Daemon; 3]>::default(), AtomicUsize::new(0), AtomicBool::new(false));
        let side = |seed, dir: &Path, daemon, known: &[Vec<String>]| Side {
            dir: dir.into(),
            daemon,
            is_user: dir == shop.real,
            rng: Rng::with_seed(seed),
            known: known.into(),
        };
        let mut user = side(0, &shop.real, &daemons[2], &real);
        let agents = [0, 1].map(|n| side(1 + n as u64, &mounts[n], &daemons[n], &masked));
        std::thread::scope(|scope| {
            let _stop = Stop(&over);
            let agents = agents.map(|mut agent| {
                let done = &done;
                scope.spawn(move || agent.run(operations, done))
            });
            // The user is much faster, and so works until the agents are done.
            let user = scope.spawn(|| {
                let count = AtomicUsize::new(0);
                while !over.load(SeqCst) || count.load(SeqCst) < operations {
                    user.run(1, &count);
                    std::thread::sleep(std::time::Duration::from_micros(200));
                }
            });
            for kill in 0..kills {
                let is_due = || done.load(SeqCst) >= 2 * operations * (kill + 1) / (kills + 1);
                eventually("the agents go on", || {
                    is_due() || user.is_finished() || agents.iter().all(|it| it.is_finished())
                });
                let (at, daemon) = (&mounts[kill % 2], &daemons[kill % 2]);
                daemon.killed.store(true, SeqCst);
                shop.outside(&format!("kill -9 {}", crate::daemon_of(shop, at))).ok();
                eventually("the mount is stale", || rustix::fs::statfs(at).is_err());
                let _idle = daemon.in_use.write().unwrap();
                mount(shop, at);
                daemon.killed.store(false, SeqCst);
            }
            agents.into_iter().for_each(|agent| agent.join().unwrap());
        });

        // No value is lost either: what was first read still saves as the first content.
        for ((name, masked), real) in FILES.iter().zip(&masked).zip(&real) {
            fs::write(shop.view.join(name), masked.concat()).unwrap();
            assert_eq!(shop.read_real(name), real.concat());
        }
    });
}
