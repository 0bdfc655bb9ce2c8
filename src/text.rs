//! Users' bytes as text that is safe on a terminal.

use std::ffi::{OsStr, OsString};
use std::fmt::Write;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;

/// A path or name on one line, with nothing in it that a terminal would act on.
pub(crate) fn shown(name: impl AsRef<OsStr>) -> String {
    shown_bytes(name.as_ref().as_bytes())
}

/// Escapes control characters, direction overrides and bytes that are not UTF-8.
pub(crate) fn shown_bytes(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        for c in chunk.valid().chars() {
            if c.is_control()
                || matches!(c, '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
            {
                text.extend(c.escape_default());
            } else {
                text.push(c);
            }
        }
        for byte in chunk.invalid() {
            let _ = write!(text, "\\x{byte:02x}");
        }
    }
    text
}

/// The mount table writes white space and backslashes as three octal digits.
pub(crate) fn mount_table_path(field: &[u8]) -> PathBuf {
    let mut parts = field.split(|&byte| byte == b'\\');
    let mut bytes = parts.next().unwrap_or_default().to_vec();
    for (digits, rest) in parts.filter_map(|part| part.split_at_checked(3)) {
        bytes.push(digits.iter().fold(0u8, |code, digit| code.wrapping_mul(8).wrapping_add(digit & 7)));
        bytes.extend(rest);
    }
    OsString::from_vec(bytes).into()
}

/// "1 file", "2 files".
pub(crate) fn count(n: usize, noun: &str) -> String {
    format!("{n} {noun}{}", if n == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hostile_names_stay_on_one_inert_line() {
        assert_eq!(shown_bytes(b"a\n\x1b[2J\xff"), "a\\n\\u{1b}[2J\\xff");
        assert_eq!(shown("naïve \u{202e}txt"), "naïve \\u{202e}txt");
    }
}
