//! Words the commits of a held change for `veilfs review`: their subjects, their paths and their diffs.
//!
//! The diffs are of the agent's own blobs, so they show placeholders where the real commits will have values.

use std::fmt::Write;
use std::time::Duration;

use bstr::ByteSlice;

use super::Lander;
use crate::error::Result;
use crate::git::format::{Change, Id, Kind, Node, TreePath};
use crate::text::{count, shown_bytes};

/// A description lists at most this many commits, and this many paths for each.
const LISTED: usize = 50;
/// How many lines of diff it shows for one file and in all, and how many bytes of each line.
const LINES_OF_FILE: usize = 400;
const LINES: usize = 4000;
const LINE_LENGTH: usize = 500;

impl Lander<'_> {
    /// Describes the commits up to `tip` that have not landed.
    pub(super) fn describe(&mut self, tip: Id) -> Result<String> {
        let commits = self.shadow.objects.new_commits(tip, |id| Ok(self.id_map.has_landed(id)))?;
        let masking = self.masking;
        let is_plain = |path: &TreePath| masking.is_ordinary(path) && masking.verdict(path, false).read_only.is_none();
        let mut text = if commits.is_empty() { format!("a move to {}", tip.short()) } else { String::new() };
        let mut room = LINES;
        for (id, commit) in commits.iter().take(LISTED) {
            let _ = writeln!(text, "{} {}", id.short(), cut(commit.subject()));
            let parent = self.shadow.tree_of(commit.parents.first().copied(), self.id_map)?;
            let mut changes: Vec<_> = self.shadow.objects.diff(parent, commit.tree)?.into_iter().collect();
            // Protected paths come first, so that a long list cannot bury them.
            changes.sort_by_cached_key(|(path, _)| is_plain(path));
            for (path, change) in changes.iter().take(LISTED) {
                let verb = change.new.map_or("deletes", |_| if change.old.is_none() { "adds" } else { "changes" });
                let _ = writeln!(text, "  {verb} {path}{}", if is_plain(path) { "" } else { " (protected)" });
                let lines = self.diff(path, *change).unwrap_or_else(|error| vec![format!("({error})")]);
                let shown = lines.len().min(LINES_OF_FILE).min(room);
                room -= shown;
                lines[..shown].iter().for_each(|line| _ = writeln!(text, "    {line}"));
                if shown < lines.len() {
                    let _ = writeln!(
                        text,
                        "    and {}, which `git show` in the view has",
                        count(lines.len() - shown, "more line")
                    );
                }
            }
            if changes.len() > LISTED {
                let _ = writeln!(text, "  and {}", count(changes.len() - LISTED, "more path"));
            }
        }
        if commits.len() > LISTED {
            let _ = writeln!(text, "and {}", count(commits.len() - LISTED, "more commit"));
        }
        Ok(text)
    }

    fn diff(&mut self, path: &TreePath, Change { old, new }: Change) -> Result<Vec<String>> {
        let modes = old.zip(new).filter(|(old, new)| old.mode != new.mode);
        let mut lines = Vec::from_iter(modes.map(|(old, new)| format!("mode {:o} becomes {:o}", old.mode, new.mode)));
        let mut content = |node: Option<Node>| match node {
            Some(node) if node.is_blob() => {
                self.shadow.objects.read(node.id, Kind::Blob).map(|blob| self.masking.remask(path, blob))
            }
            other => Ok(other.map_or_else(Vec::new, |node| format!("submodule at {}\n", node.id).into())),
        };
        let (old, new) = (content(old)?, content(new)?);
        if old.contains(&0) || new.contains(&0) {
            lines.push(format!("(binary, {})", count(new.len(), "byte")));
            return Ok(lines);
        }
        let diff = similar::TextDiff::configure().timeout(Duration::from_millis(200)).diff_lines(&old[..], &new[..]);
        for hunk in diff.unified_diff().iter_hunks() {
            lines.push(hunk.header().to_string());
            lines.extend(hunk.iter_changes().map(|line| format!("{}{}", line.tag(), cut(line.value().trim_end()))));
        }
        Ok(lines)
    }
}

fn cut(line: &[u8]) -> String {
    shown_bytes(&line[..line.len().min(LINE_LENGTH)]) + if line.len() > LINE_LENGTH { " (and more)" } else { "" }
}
