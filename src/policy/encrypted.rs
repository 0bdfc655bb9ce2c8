//! Protects the files that a repository stores encrypted, as git-crypt and transcrypt do.
//!
//! Such a file is plain text in the work tree, and the user has said that it is secret by naming it in `.gitattributes`.
//! So those lines become a layer of the policy that empties the file.

use std::path::{Path, PathBuf};

use bstr::ByteSlice;

use crate::backing::read_following_links;

const ATTRIBUTES: &str = ".gitattributes";

fn read(file: &Path) -> Vec<u8> {
    read_following_links(file, 1 << 20).unwrap_or_default()
}

/// Returns the policy text for each attributes file of the repository at `top` that names an encrypted file of the
/// project at `root`.
pub(super) fn layers(root: &Path, top: &Path) -> Vec<(PathBuf, String)> {
    let names_filter = |line: &[u8]| line.contains_str("filter") && line.contains_str("crypt");
    if ![ATTRIBUTES, ".git/config"].iter().any(|file| read(&top.join(file)).lines().any(names_filter)) {
        return Vec::new();
    }
    let mut walk = ignore::WalkBuilder::new(if top.starts_with(root) { top } else { root });
    walk.standard_filters(false).sort_by_file_name(Ord::cmp).filter_entry(|entry| entry.file_name() != ".git");
    let files = walk.build().flatten().filter(|entry| entry.file_name() == ATTRIBUTES).map(|entry| entry.into_path());
    let above = root.ancestors().skip(1).filter(|dir| dir.starts_with(top)).map(|dir| dir.join(ATTRIBUTES));
    let files = files.chain(above).map(|file| (file.with_file_name(""), file));
    let layer = |(dir, file): (PathBuf, PathBuf)| {
        let text = read(&file);
        let lines = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text).lines();
        let empty: Vec<String> = lines.filter_map(|line| pattern(line.to_str().ok()?, &dir, root)).collect();
        let has_any = empty.iter().any(|pattern| !pattern.starts_with('!'));
        // Otherwise the agent could take the line out, and would see the file in the next session.
        let read_only = Vec::from_iter(file.strip_prefix(root).ok().map(anchored));
        let (empty, read_only) = (toml::Value::from(empty), toml::Value::from(read_only));
        has_any.then(|| (file, format!("paths = {{ empty = {empty}, read_only = {read_only} }}")))
    };
    files.chain([(top.into(), top.join(".git/info/attributes"))]).filter_map(layer).collect()
}

fn anchored(path: &Path) -> String {
    path.iter().map(|name| format!("/{}", globset::escape(&name.to_string_lossy()))).collect()
}

/// Turns a line of the attributes in `dir` into a pattern for the project at `root`, if it sets or unsets a filter.
fn pattern(line: &str, dir: &Path, root: &Path) -> Option<String> {
    let line = Some(line.trim()).filter(|line| !line.starts_with(['#', '!']))?;
    let quoted = line.strip_prefix('"').and_then(|rest| rest.split_once('"'));
    let (pattern, attributes) = quoted.or_else(|| line.split_once(char::is_whitespace))?;
    let filter = attributes.split_whitespace().rfind(|it| it.trim_start_matches(['!', '-']).starts_with("filter"))?;
    let negation = if filter.starts_with("filter=") && filter.contains("crypt") { "" } else { "!" };
    let pattern = pattern.replace("[[:space:]]", " ").replace("\\.", ".");
    let mut rest = if pattern.contains('/') { pattern.trim_start_matches('/').into() } else { format!("**/{pattern}") };
    // Where the project is a subdirectory, the names that lead to it are taken off the pattern.
    for name in root.strip_prefix(dir).into_iter().flatten() {
        if !rest.starts_with("**") {
            let (first, after) = rest.split_once('/')?;
            rest = globset::Glob::new(first).ok()?.compile_matcher().is_match(name).then(|| after.to_owned())?;
        }
    }
    Some(format!("{negation}{}/{rest}", dir.strip_prefix(root).map(anchored).unwrap_or_default()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_of_attributes_becomes_a_pattern_for_the_project() {
        for (line, dir, expected) in [
            ("*.key filter=git-crypt diff=git-crypt\r", "/r/p", Some("/**/*.key")),
            ("\"my notes\"\tfilter=git-crypt-team", "/r/p/a", Some("/a/**/my notes")),
            ("/secrets/** filter=crypt", "/r/p", Some("/secrets/**")),
            (".gitattributes !filter !diff", "/r/p", Some("!/**/.gitattributes")),
            ("p/conf/x filter=git-crypt", "/r", Some("/conf/x")),
            ("q/conf/x filter=git-crypt", "/r", None),
            ("# x filter=git-crypt", "/r/p", None),
            ("*.txt text", "/r/p", None),
        ] {
            assert_eq!(pattern(line, Path::new(dir), Path::new("/r/p")).as_deref(), expected, "{line}");
        }
    }
}
