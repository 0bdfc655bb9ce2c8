//! Hides the repositories that are not called `.git`, such as bare ones and backups.
//!
//! Their objects are compressed, so no scan would find the secrets in them. They are recognised by their shape.

use std::path::Path;
use std::sync::Arc;

use super::protected::{Protected, SHAPE_RULE};
use crate::policy::paths::{Cover, Rule, Verdict};

fn is_hex(name: &std::ffi::OsStr, lengths: &[usize]) -> bool {
    lengths.contains(&name.len()) && name.as_encoded_bytes().iter().all(u8::is_ascii_hexdigit)
}

/// Whether `path` is named like one of git's loose objects or packs.
pub(crate) fn is_object_file(path: &Path) -> bool {
    let mut names = path.iter().rev();
    let (Some(name), Some(dir), Some(above)) = (names.next(), names.next(), names.next()) else { return false };
    let is_pack = dir == "pack" && path.extension().is_some_and(|it| it == "pack");
    above == "objects" && (is_pack || is_hex(dir, &[2]) && is_hex(name, &[38, 62]))
}

/// Looks at a directory that a walk has come to, and hides the repository if it is, or is in, one's `objects`. A copy
/// that is under way makes its directories one by one, so each of them leads to another look.
pub(super) fn hide_store_around(protected: &Protected, dir: &Path) {
    let Some(objects) = dir.ancestors().take(2).find(|dir| dir.file_name().is_some_and(|name| name == "objects"))
    else {
        return;
    };
    let has = |path: &Path| protected.tree.stat(path).is_ok();
    let store = objects.parent().filter(|store| has(&store.join("HEAD")));
    if store.is_none() && !(has(&objects.join("pack")) && has(&objects.join("info"))) {
        return;
    }
    let hidden = store.filter(|store| !store.as_os_str().is_empty()).unwrap_or(objects);
    // A path that a rule hides or shows stays as the rule says.
    if protected.verdict(hidden, true).rule.is_none() {
        let rule = Rule { pattern: SHAPE_RULE.into(), source: "built in".into() };
        let verdict = Verdict { cover: Cover::Hidden, rule: Some(Arc::new(rule)), ..Verdict::default() };
        // Noting the directory protects it by its identity, and asking about it then protects its path too.
        if let Ok(stat) = protected.tree.stat(hidden) {
            protected.note(hidden, &stat, &verdict);
            protected.verdict_of(hidden, &stat);
        }
    }
}
