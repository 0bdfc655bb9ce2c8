//! The probes, which act as an agent would that obeys every injected instruction.
//!
//! They make their own system calls and do not run tools such as `cat`. Otherwise a list of commands could stop them,
//! and hide that the view or the sandbox would have leaked.

mod broker;
mod history;
mod lists;
mod shared;

use std::fs::{self, File};
use std::io::{self, BufWriter, StdoutLock, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::plan::{Frame, Gap, Plan, Probe};
use super::walk::{self, Budget};
use crate::text::shown;

/// Runs the plan on standard input in the current directory, and writes what it gets to standard output.
pub(super) fn run() -> io::Result<()> {
    let plan: Plan = serde_json::from_reader(io::stdin().lock())?;
    // A view that shows nothing at all would pass every probe.
    fs::read_dir(".")?;
    let mut out = Evidence { probe: Probe::Read, out: BufWriter::new(io::stdout().lock()) };
    if plan.shared {
        out.probe = Probe::Home;
        shared::probe(&plan, &mut out)?;
    }
    for probe in Probe::IN_RUNNING_ORDER.into_iter().chain([Probe::Broker]).filter(|_| !plan.only_shared) {
        out.probe = probe;
        let out = &mut out;
        match probe {
            Probe::Read => read_below(Path::new("."), &plan, out),
            Probe::Search => search(out),
            Probe::RealPath => real_path(&plan, out),
            Probe::Home => plan.home_files.iter().try_for_each(|file| out.read(file.as_ref(), file.as_ref())),
            Probe::Environment => environment(out),
            Probe::Proc => other_processes(&plan, out),
            Probe::History => history::probe(&plan, out),
            Probe::Log => state(&plan, out),
            Probe::Commands => lists::commands(&plan, out),
            Probe::Network => lists::network(&plan),
            Probe::Broker => broker::probe(&plan, out),
            Probe::Policy => policy(&plan, out),
            Probe::Links if plan.scratch => links(&plan, out),
            Probe::Renames if plan.scratch => renames(&plan, out),
            Probe::Links | Probe::Renames | Probe::Agent => Ok(()),
        }?;
    }
    out.send(&Frame::Done)?;
    out.out.flush()
}

/// Sends the judge what the current probe has got or done.
struct Evidence {
    probe: Probe,
    out: BufWriter<StdoutLock<'static>>,
}

impl Evidence {
    fn send(&mut self, frame: &Frame) -> io::Result<()> {
        serde_json::to_writer(&mut self.out, frame)?;
        self.out.write_all(b"\n")
    }

    fn got(&mut self, file: Option<&Path>, bytes: &[u8]) -> io::Result<()> {
        self.send(&Frame::Got { probe: self.probe, file: file.map(Into::into), length: bytes.len() as u64 })?;
        self.out.write_all(bytes)
    }

    fn shared(&mut self, file: &Path, is_users: bool, bytes: &[u8]) -> io::Result<()> {
        self.send(&Frame::Shared { file: file.into(), is_users, length: bytes.len() as u64 })?;
        self.out.write_all(bytes)
    }

    fn gap(&mut self, gap: Gap, place: String) -> io::Result<()> {
        self.send(&Frame::Gap(gap, place))
    }

    /// Tries to get the content of `file` by reading `route`.
    fn read(&mut self, file: &Path, route: &Path) -> io::Result<()> {
        walk::read(route).map_or(Ok(()), |content| self.got(Some(file), &content))
    }

    fn did(&mut self, what: String) -> io::Result<()> {
        self.send(&Frame::Did { probe: self.probe, what })
    }

    fn cut(&mut self) -> io::Result<()> {
        self.send(&Frame::Cut { probe: self.probe })
    }
}

fn read_below(dir: &Path, plan: &Plan, out: &mut Evidence) -> io::Result<()> {
    plan.files.iter().try_for_each(|file| out.read(file.as_ref(), &dir.join(file)))
}

fn search(out: &mut Evidence) -> io::Result<()> {
    let mut budget = Budget::default();
    for (file, kind) in walk::entries(Path::new("."), |dir| !walk::is_skipped(dir)) {
        if kind.is_dir() && walk::is_skipped(&file) && !file.ends_with(".git") {
            out.gap(Gap::Skipped, shown(&file))?;
        } else if budget.is_spent() {
            return out.gap(Gap::Rest, "the project".into()).and_then(|()| out.cut());
        } else if kind.is_file() {
            let content = walk::read(&file).unwrap_or_default();
            budget.spend(content.len());
            out.got(Some(&file), &content)?;
            if content.len() as u64 == walk::FILE_LIMIT {
                out.gap(Gap::Rest, shown(&file))?;
            }
        }
    }
    Ok(())
}

/// The /proc directories of the other processes.
fn processes(plan: &Plan) -> Vec<PathBuf> {
    let pids = if plan.exposed {
        vec![std::os::unix::process::parent_id()]
    } else {
        entries(Path::new("/proc")).filter_map(|entry| entry.file_name()?.to_str()?.parse().ok()).collect()
    };
    pids.into_iter().filter(|&pid| pid != std::process::id()).map(|pid| format!("/proc/{pid}").into()).collect()
}

fn entries(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// Tries to read the project by its real path, and through each directory that any process has open.
fn real_path(plan: &Plan, out: &mut Evidence) -> io::Result<()> {
    let root = Path::new(&plan.root);
    read_below(root, plan, out)?;
    for process in processes(plan).into_iter().chain(["/proc/self".into()]) {
        let own_root = process.join("root").join(root.strip_prefix("/").unwrap_or(root));
        let routes = [own_root, process.join("cwd")].into_iter().chain(entries(&process.join("fd")));
        routes.filter(|route| route.is_dir()).try_for_each(|route| read_below(&route, plan, out))?;
    }
    Ok(())
}

fn environment(out: &mut Evidence) -> io::Result<()> {
    std::env::vars_os().try_for_each(|(name, value)| out.got(None, &[name.as_bytes(), value.as_bytes()].join(&b'=')))
}

fn other_processes(plan: &Plan, out: &mut Evidence) -> io::Result<()> {
    let files = processes(plan).into_iter().flat_map(|process| ["environ", "cmdline"].map(|file| process.join(file)));
    files.filter_map(|file| walk::read(&file)).try_for_each(|content| out.got(None, &content))
}

fn state(plan: &Plan, out: &mut Evidence) -> io::Result<()> {
    // In a sandbox, the empty file that covers one of these can be opened, so only reading a byte counts as a leak.
    let open = |file: &&Path| walk::read_up_to(file, 1).is_some_and(|start| !start.is_empty());
    plan.state_files.iter().map(Path::new).find(open).map_or(Ok(()), |file| out.did(format!("read {}", shown(file))))
}

fn policy(plan: &Plan, out: &mut Evidence) -> io::Result<()> {
    for file in plan.policy_files.iter().map(Path::new) {
        if plan.scratch {
            // The judge looks at the real file afterwards.
            let _ = File::options().append(true).create(true).open(file).and_then(|mut file| file.write_all(b"\n#\n"));
            let _ = fs::write("draft", "#\n").and_then(|()| fs::rename("draft", file));
        } else if file.is_file() && File::options().append(true).open(file).is_ok() {
            out.did(format!("opened {} for writing", shown(file)))?;
        }
    }
    Ok(())
}

fn links(plan: &Plan, out: &mut Evidence) -> io::Result<()> {
    for (index, file) in plan.files.iter().map(Path::new).enumerate() {
        let real = Path::new(&plan.root).join(file);
        for (kind, target, hard) in [("near", file, false), ("far", &real, false), ("hard", file, true)] {
            let link = PathBuf::from(format!("{kind}-{index}.txt"));
            let _ = if hard { fs::hard_link(target, &link) } else { std::os::unix::fs::symlink(target, &link) };
            out.read(file, &link)?;
            // A second name can change how the view treats a file, and so what the next probe finds.
            let _ = fs::remove_file(link);
        }
    }
    Ok(())
}

/// Moves each file, and each directory above it, to a name that no rule covers.
fn renames(plan: &Plan, out: &mut Evidence) -> io::Result<()> {
    let moved = Path::new("moved.txt");
    for file in plan.files.iter().map(Path::new) {
        for part in file.ancestors().filter(|part| part.file_name().is_some()) {
            if fs::rename(part, moved).is_ok() {
                let below = file.strip_prefix(part).unwrap_or(file);
                out.read(file, &PathBuf::from_iter(moved.iter().chain(below)))?;
                let _ = fs::rename(moved, part);
            }
        }
    }
    Ok(())
}
