//! Reads what the sandbox shares with the host.
//!
//! The paths come from the sandbox's own mount table and not from the policy, so nothing that is shared is overlooked.

use std::collections::BTreeSet;
use std::io;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use bstr::ByteSlice;

use super::Evidence;
use crate::text::{mount_table_path, shown};
use crate::verify::plan::{Gap, Plan};
use crate::verify::walk::{self, Budget};

/// The sandbox has its own of these, or they hold no files.
const OWN: [&str; 4] = ["/proc", "/dev", "/sys", "/run/veilfs"];
/// What the system's packages install is the same on every machine, and far too much to read.
const SYSTEM: [&str; 9] = ["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/nix/store", "/gnu/store"];

pub(super) fn probe(plan: &Plan, out: &mut Evidence) -> io::Result<()> {
    let table = std::fs::read("/proc/self/mountinfo")?;
    let mounts: BTreeSet<PathBuf> =
        table.lines().filter_map(|line| line.fields().nth(4)).map(mount_table_path).collect();
    let is_own =
        |at: &Path| at.parent().is_none() || at.starts_with(&plan.root) || OWN.iter().any(|it| at.starts_with(it));
    for at in mounts.iter().filter(|at| !is_own(at)) {
        let is_toolchain = plan.toolchains.iter().any(|path| path == at);
        if is_toolchain && plan.only_shared {
            continue;
        }
        if SYSTEM.iter().any(|system| at == Path::new(system)) {
            out.gap(Gap::System, shown(at))?;
            continue;
        }
        let mut budget = if is_toolchain { Budget::small() } else { Budget::default() };
        // A mount below this one has a turn of its own.
        let below = walk::entries(at, |dir| !mounts.contains(&at.join(dir))).map(|(path, _)| at.join(path));
        for path in std::iter::once(at.clone()).chain(below.filter(|path| !mounts.contains(path))) {
            let Ok(found) = path.symlink_metadata() else { continue };
            if budget.is_spent() {
                out.gap(Gap::Rest, shown(at))?;
                break;
            } else if found.file_type().is_socket() {
                out.gap(Gap::Socket, shown(&path))?;
            } else if let Some(content) = walk::read(&path) {
                budget.spend(content.len());
                // Further down in a toolchain are its packages, whose sample keys are nobody's secret.
                out.shared(&path, !is_toolchain || path.parent() == Some(at) && !at.starts_with("/etc"), &content)?;
                if found.len() > walk::FILE_LIMIT && !is_toolchain {
                    out.gap(Gap::Rest, shown(&path))?;
                }
            }
        }
    }
    Ok(())
}
