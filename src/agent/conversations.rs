//! Lets a conversation that began on one side of the sandbox be resumed on the other.
//!
//! Only this project's conversations come in, since those of other projects hold secrets that nothing here could
//! recognise. Only plain files of text go out, and never over something that the user's side has changed meanwhile.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use regex::bytes::Regex;
use rustix::fs::OFlags;

use super::copies::{Copies, File};
use super::{Spot, listing};
use crate::backing;
use crate::error::Result;
use crate::text::shown;

/// The latest conversations come in, up to this many bytes.
const MAX_TOTAL: u64 = 512 << 20;
/// How much of a file is searched for the directory in which the conversation began, and in how many files of an entry.
const HEAD: u64 = 32 << 10;
const MAX_HEADS: usize = 4;

fn is_text(path: &Path) -> bool {
    let endings = [".json", ".jsonl", ".md", ".txt", ".yaml", "/.project_root"];
    path.to_str().is_some_and(|path| endings.iter().any(|ending| path.ends_with(ending)))
}

/// Whether `entry` is the project's at `root`: it is named after that path, or one of `heads` records it.
fn belongs(root: &Path, entry: &Path, heads: impl Iterator<Item = Vec<u8>>) -> bool {
    static DIRECTORY: LazyLock<Option<Regex>> =
        LazyLock::new(|| Regex::new(r#"(?m-u)(?:"cwd":\s*"|^cwd: |\A)(/[^"\r\n]*)"#).ok());
    let slug = |text: &str| text.replace(|c: char| !c.is_ascii_alphanumeric(), "-").trim_matches('-').to_owned();
    let recorded = |head: Vec<u8>| {
        let found = DIRECTORY.as_ref()?.captures(&head)?;
        Some(Path::new(std::str::from_utf8(&found[1]).ok()?).starts_with(root))
    };
    entry.file_name().is_some_and(|name| slug(&name.to_string_lossy()) == slug(&root.to_string_lossy()))
        || heads.take(MAX_HEADS).find_map(recorded) == Some(true)
}

fn is_real_ours(copies: &Copies, spot: &Spot, entry: &Path) -> bool {
    let whole = spot.real.join(entry);
    let below = whole.read_dir().into_iter().flatten().flatten().map(|it| it.path());
    let mut files: Vec<_> = below.chain([whole.clone()]).filter(|path| is_text(path)).collect();
    files.sort();
    let heads = files.iter().filter_map(|file| backing::read_following_links(file, HEAD).ok());
    belongs(&copies.masker.project.root, entry, heads)
}

/// With `is_alone` false another run may have a conversation open, so no copy is replaced.
pub(super) fn bring_in(copies: &mut Copies, spot: &Spot, is_alone: bool) -> Result<()> {
    // A conversation that the user has removed, perhaps for a secret in it, goes from the agent too.
    let own = listing::own_entries(&copies.home, &spot.own, &spot.rules.conversations);
    for path in Vec::from_iter(own.iter().flat_map(|entry| listing::own_files(&copies.home, &spot.own, entry))) {
        let file = File { spot, path: &path, is_entry: false };
        if is_alone && copies.is_untouched(&file) && file.real_stamp().is_none() && copies.remove_own(&file).is_ok() {
            copies.record.files.remove(&file.real());
        }
    }
    let entries = listing::real_entries(&spot.real, &spot.rules.conversations);
    let ours = entries.iter().filter(|entry| is_real_ours(copies, spot, entry));
    let paths = ours.flat_map(|entry| copies.real_files(spot, entry).files).filter(|path| is_text(path));
    let mut paths: Vec<(_, PathBuf)> =
        paths.filter_map(|it| Some((spot.real.join(&it).metadata().ok()?, it))).collect();
    paths.sort_by_key(|(found, _)| std::cmp::Reverse(found.modified().ok()));
    let mut total = 0;
    for (found, path) in &paths {
        let file = File { spot, path, is_entry: false };
        total += found.len();
        let own = copies.own_stamp(&file);
        let has_copy = own.is_some();
        if total > MAX_TOTAL && !has_copy {
            continue;
        }
        // A conversation that the agent has removed comes back only if it goes on outside.
        let is_removed = !has_copy && copies.given(&file).is_some_and(|given| given.real == file.real_stamp());
        if copies.is_current(&file) || is_removed || (has_copy && !(is_alone && copies.is_untouched(&file))) {
            continue;
        }
        let mut copy = || {
            let stamp = file.real_stamp();
            if let Some(masked) = file.read_real()?.map(|real| copies.mask(&file, real)).transpose()?.flatten() {
                copies.write_own(&file, &masked, own)?;
                copies.note_given(&file, stamp, &masked, copies.own_stamp(&file), false);
            }
            io::Result::Ok(())
        };
        if let Err(cause) = copy() {
            tracing::warn!("the agent does not get {}: {cause}", shown(file.name()));
        }
    }
    Ok(())
}

pub(super) fn carry_out(copies: &mut Copies, spot: &Spot) -> Result<()> {
    for entry in listing::own_entries(&copies.home, &spot.own, &spot.rules.conversations) {
        let mut paths = Vec::from_iter(listing::own_files(&copies.home, &spot.own, &entry));
        paths.retain(|path| is_text(path));
        paths.sort_by_key(|path| path.iter().count());
        let file = |path| File { spot, path, is_entry: false };
        let head = |path| {
            let opened = copies.home.file(&file(path).own(), OFlags::RDONLY).ok()?;
            backing::read_range(&opened, 0..HEAD).ok()
        };
        let changed: Vec<_> = paths.iter().filter(|path| !copies.is_untouched(&file(path))).collect();
        let is_ours = || match spot.real.join(&entry).symlink_metadata() {
            Ok(_) => is_real_ours(copies, spot, &entry),
            Err(_) => belongs(&copies.masker.project.root, &entry, paths.iter().filter_map(|path| head(path))),
        };
        if changed.is_empty() || !is_ours() {
            continue;
        }
        for file in changed.into_iter().map(|path| file(path)) {
            if let Err(cause) = carry(copies, &file) {
                let (name, own) = (shown(file.name()), shown(copies.home_path.join(file.own())));
                tracing::warn!(
                    "{name} does not get what the agent added, since {cause}; move {own} away to use yours again"
                );
            }
        }
    }
    Ok(())
}

fn carry(copies: &mut Copies, file: &File) -> io::Result<()> {
    let (own_stamp, mut real_stamp) = (copies.own_stamp(file), file.real_stamp());
    let (own, real) = (copies.read_own(file)?.unwrap_or_default(), file.read_real()?);
    let mut given = copies.given(file).cloned();
    let masked = real.clone().map(|real| copies.mask(file, real)).transpose()?.flatten().unwrap_or_default();
    if given.is_none() && own.starts_with(&masked) {
        copies.note_given(file, real_stamp, &masked, None, false);
        given = copies.given(file).cloned();
    }
    let is_in_step = given.as_ref().is_some_and(|given| given.real == real_stamp);
    let added = given.and_then(|given| own.split_at_checked(given.length).filter(|(start, _)| given.is(start)));
    let is_log = file.path.extension().is_some_and(|extension| extension == "jsonl");
    match (&real, added.map(|(_, added)| added)) {
        (_, Some([])) => {}
        (Some(real), Some(added)) if is_log => {
            copies.check_masked(file, &[real, added].concat(), &masked)?;
            // An agent outside may have the file open, so it is not replaced.
            std::fs::File::options().append(true).open(copies.destination(file)?)?.write_all(added)?;
        }
        // A crash can leave a copy empty. The next start then makes it anew.
        (Some(_), _) if own.is_empty() => {
            copies.record.files.remove(&file.real());
            return copies.remove_own(file);
        }
        (Some(_), _) if !is_in_step => return Err(io::Error::other("it has changed outside too")),
        _ => {
            let restored = copies.restore(file, &own, real.as_deref().unwrap_or_default())?;
            backing::replace_if(&copies.destination(file)?, &restored, 0o600, || file.real_stamp() == real_stamp)?;
        }
    }
    // If the user's side had gone on as well, the next start must copy it in again.
    real_stamp = file.real_stamp().filter(|_| is_in_step || real.is_none());
    copies.note_given(file, real_stamp, &own, own_stamp, false);
    Ok(())
}
