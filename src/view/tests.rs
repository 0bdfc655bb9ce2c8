//! The model test and others, on the view alone with no mount.

#[path = "../../tests/view/model.rs"]
mod model;

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{FallocateFlags, OFlags, RenameFlags};

use super::ids::ROOT;
use super::resolve::{Entry, Resolved};
use super::{Caller, Changes, HandleId, Lookup, NodeId, Options, Outside, SetIds, View};
use crate::audit::Log;
use crate::fault::Wait;
use crate::mask::Masker;
use crate::policy::Policy;
use crate::project::Project;
use crate::role::Role;
use crate::state::State;

#[derive(Clone, Copy, PartialEq)]
enum Guards {
    All,
    /// Nothing remembers across a remount which spans were restored.
    NoMemory,
    /// Values are not stored before their file is unlinked.
    NoStash,
}

struct Unmounted {
    project: Project,
    view: View,
    caller: Caller,
    guards: Guards,
    _scratch: tempfile::TempDir,
}

fn open(project: &Project) -> View {
    let masker = Arc::new(Masker::open(project, true, Role::Agent).unwrap());
    masker.survey(Path::new(""), &|_, _, _| {});
    let log = Log::open(&project.audit_log, masker.known.engine()).unwrap();
    View::new(project, masker, log, Outside::unwatched(), Options::default()).unwrap()
}

impl Unmounted {
    fn new(policy: &Policy, guards: Guards) -> Self {
        // In memory, since the store syncs to disk at most steps.
        let scratch = tempfile::tempdir_in("/dev/shm").unwrap();
        let (root, state) = (scratch.path().join("project"), State::at(scratch.path().join("state")));
        fs::create_dir(&root).unwrap();
        let (audit_log, policy_file, flags) = (state.audit_log(), None, Vec::new());
        let project = Project { root, policy: policy.clone(), audit_log, state, policy_file, flags };
        let view = open(&project);
        Self {
            caller: Caller { pid: 0, uid: view.owner.0, gid: view.owner.1, wait: Wait::AsNeeded },
            view,
            project,
            guards,
            _scratch: scratch,
        }
    }

    fn node(&self, path: &Path) -> Option<NodeId> {
        path.iter().try_fold(ROOT, |parent, name| match self.view.lookup(&self.caller, parent, name).unwrap() {
            Lookup::Found(attr) => Some(attr.node),
            Lookup::Absent(_) => None,
        })
    }

    fn entry<'a>(&self, path: &'a str) -> (NodeId, &'a OsStr) {
        let path = Path::new(path);
        self.node(path);
        (self.node(path.parent().unwrap()).unwrap(), path.file_name().unwrap())
    }

    fn with_handle<T>(&self, path: &str, flags: OFlags, work: impl FnOnce(HandleId) -> T) -> T {
        let handle =
            self.view.open(&self.caller, self.node(Path::new(path)).unwrap(), flags, SetIds::Keep).unwrap().handle;
        let result = work(handle);
        self.view.release(handle);
        result
    }
}

impl model::Driver for Unmounted {
    fn real(&self) -> PathBuf {
        self.project.root.clone()
    }

    fn journal(&self) -> PathBuf {
        self.project.state.dir().join("store/journal")
    }

    fn read(&mut self, path: &str) -> Vec<u8> {
        self.with_handle(path, OFlags::RDONLY, |handle| {
            let mut buffer = Vec::new();
            let place = self.view.read(&self.caller, handle, 0..1 << 16, &mut buffer).unwrap();
            buffer[place].to_vec()
        })
    }

    fn create(&mut self, path: &str) {
        if self.node(Path::new(path)).is_some() {
            return self.with_handle(path, OFlags::WRONLY | OFlags::TRUNC, drop);
        }
        let (parent, name) = self.entry(path);
        self.view.release(self.view.create(&self.caller, parent, name, 0o644, OFlags::WRONLY).unwrap().1.handle);
    }

    fn write(&mut self, path: &str, mut offset: usize, pieces: &mut dyn Iterator<Item = &[u8]>) {
        self.with_handle(path, OFlags::WRONLY, |handle| {
            pieces.for_each(|piece| {
                offset += self
                    .view
                    .write(&self.caller, handle, (offset as u64, piece), OFlags::empty(), SetIds::Keep)
                    .unwrap()
            });
        });
    }

    fn resize(&mut self, path: &str, size: usize) {
        let changes = Changes { size: Some(size as u64), ..Changes::default() };
        self.view.set_attributes(&self.caller, self.node(Path::new(path)).unwrap(), &changes).unwrap();
    }

    fn punch(&mut self, path: &str, offset: usize, length: usize) {
        let (flags, range) =
            (FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, offset as u64..(offset + length) as u64);
        self.with_handle(path, OFlags::WRONLY, |handle| {
            self.view.allocate(&self.caller, handle, flags, range).unwrap()
        });
    }

    fn unlink(&mut self, path: &str) {
        let (parent, name) = self.entry(path);
        match self.guards {
            Guards::NoStash => fs::remove_file(self.project.root.join(path)).unwrap(),
            _ => self.view.unlink(&self.caller, parent, name).unwrap(),
        }
    }

    fn rename(&mut self, from: &str, to: &str) {
        self.view.rename(&self.caller, self.entry(from), self.entry(to), RenameFlags::empty()).unwrap();
    }

    fn append(&mut self, path: &str, data: &[u8]) {
        self.with_handle(path, OFlags::WRONLY, |handle| {
            self.view.write(&self.caller, handle, (0, data), OFlags::APPEND, SetIds::Keep).unwrap();
        });
    }

    fn restart(&mut self, crash: bool) {
        if !crash {
            self.view.close();
        }
        if self.guards == Guards::NoMemory {
            let journal = fs::read_to_string(self.journal()).unwrap();
            fs::write(
                self.journal(),
                journal.split_inclusive('\n').filter(|line| !line.contains("{\"file\":")).collect::<String>(),
            )
            .unwrap();
        }
        self.view = open(&self.project);
    }
}

fn faults(guards: Guards, seeds: u64) -> impl Iterator<Item = String> {
    let policy = Policy::defaults().unwrap();
    (0..seeds).filter_map(move |seed| model::run(&mut Unmounted::new(&policy, guards), seed, 40).err())
}

#[test]
fn random_edits_leak_nothing_and_lose_nothing() {
    let seeds = std::env::var("VEILFS_MODEL_SEEDS").map_or(150, |seeds| seeds.parse().unwrap());
    if let Some(fault) = faults(Guards::All, seeds).next() {
        panic!("{fault}");
    }
}

#[test]
fn the_model_finds_a_leak_once_restored_spans_are_forgotten() {
    assert!(faults(Guards::NoMemory, 150).any(|fault| fault.contains(": leak: ")));
}

#[test]
fn the_model_finds_a_loss_once_unlinking_stores_nothing() {
    assert!(faults(Guards::NoStash, 150).any(|fault| fault.contains(": lost: ")));
}

/// A block hash that a change left wrong would have the file scanned anew, and the agent's own token masked.
#[test]
fn own_tokens_read_back_after_any_change_across_blocks() {
    use model::Driver;
    let policy = Policy::defaults().unwrap();
    for seed in 0..20 {
        let (mut random, mut driver) = (fastrand::Rng::with_seed(seed), Unmounted::new(&policy, Guards::All));
        let mut expected = Vec::new();
        driver.create("notes");
        for step in 0..40 {
            let mut place = || (random.usize(..3) * (16 << 10) + random.usize(..60)).saturating_sub(30);
            let (one, other) = (place(), place());
            let range = one.min(other)..one.max(other) + 1;
            match random.u8(..4) {
                0 => {
                    driver.resize("notes", one);
                    expected.resize(one, 0);
                }
                1 => {
                    driver.punch("notes", range.start, range.len());
                    expected.iter_mut().take(range.end).skip(range.start).for_each(|byte| *byte = 0);
                }
                _ => {
                    let token: String = std::iter::repeat_with(|| random.alphanumeric()).take(36).collect();
                    let data = format!("{} {}_{token}\n", "-".repeat(range.len()), "ghp").into_bytes();
                    driver.write("notes", range.start, &mut [&data[..]].into_iter());
                    expected.resize(expected.len().max(range.start + data.len()), 0);
                    expected[range.start..][..data.len()].copy_from_slice(&data);
                }
            }
            assert!(driver.read("notes") == expected, "seed {seed}, step {step}");
        }
    }
}

#[track_caller]
fn find(view: &View, path: &Path) -> Entry {
    let Ok(Resolved::Entry(entry)) = view.resolve(path) else { panic!("{path:?} is missing") };
    entry
}

/// A lookup or an event finds a file, the user deletes it, and the agent's new file gets its inode number.
#[test]
fn attributes_that_come_late_do_not_rename_an_open_file() {
    let Unmounted { view, caller, project, .. } = &Unmounted::new(&Policy::defaults().unwrap(), Guards::All);
    fs::write(project.root.join("app.yml"), "").unwrap();
    let (draft, _open) = view.create(caller, ROOT, "draft".as_ref(), 0o644, OFlags::WRONLY).unwrap();
    let late = find(view, Path::new("draft"));
    let found = view.enter(ROOT, "app.yml".as_ref(), Path::new("app.yml"), &late).unwrap();
    assert_eq!(view.nodes.lock().path(draft.node).ok(), Some("draft".into()));
    assert_ne!(found.node, draft.node);

    // A real move is still followed.
    fs::rename(project.root.join("draft"), project.root.join("app.yml")).unwrap();
    assert_eq!(view.enter(ROOT, "app.yml".as_ref(), Path::new("app.yml"), &late).unwrap().node, draft.node);
}

/// Two files that are made within one step of the kernel's clock can have one inode number and one birth time.
#[test]
fn attributes_that_come_late_do_not_make_a_newborn_pass_for_a_later_file() {
    let Unmounted { view, project, .. } = &Unmounted::new(&Policy::defaults().unwrap(), Guards::All);
    let (first, second) = (Path::new("first"), Path::new("second"));
    let born = || {
        fs::write(project.root.join("draft"), "").unwrap();
        fs::rename(project.root.join("draft"), project.root.join(first)).unwrap();
        find(view, first)
    };
    let early = std::iter::repeat_with(born).take(1000).find(|entry| entry.stat.is_newborn).expect("no birth times");
    while find(view, first).stat.is_newborn {}
    let node = view.enter(ROOT, first.as_os_str(), first, &early).unwrap().node;

    // A move looks just like such a second file.
    fs::rename(project.root.join(first), project.root.join(second)).unwrap();
    assert_ne!(view.enter(ROOT, second.as_os_str(), second, &find(view, second)).unwrap().node, node);
}

/// A node that holds a file counts as keeping its inode number, so a later file with that number would pass for it.
#[test]
fn a_node_never_holds_the_file_that_has_replaced_its_own() {
    let driver = Unmounted::new(&Policy::defaults().unwrap(), Guards::All);
    let (view, root, path) = (&driver.view, &driver.project.root, Path::new("app.yml"));
    ["app.yml", "draft"].iter().for_each(|name| fs::write(root.join(name), name).unwrap());
    let id = driver.node(path).unwrap();
    let late = find(view, path);
    fs::rename(root.join("draft"), root.join(path)).unwrap();
    view.keep_remains(ROOT, path.as_os_str(), path, &late, false);
    assert!(view.nodes.lock().remains(id).is_none());
}
