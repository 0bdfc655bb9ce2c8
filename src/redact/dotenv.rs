//! Splits a dotenv file into entries.

use std::ops::Range;

use bstr::ByteSlice;

use crate::secret::Secret;

/// One entry with its line end. The ranges of a file's items tile it.
pub(crate) struct Item {
    pub range: Range<usize>,
    /// `None` for a comment, a blank line or text that is not understood.
    pub key: Option<String>,
    /// Without its quotes.
    pub value: Option<Secret>,
}

pub(crate) fn parse(bytes: &[u8]) -> Vec<Item> {
    let mut at = 0;
    let item = |line: &[u8]| {
        let range = at..at + line.len();
        at = range.end;
        let text = line.trim_ascii();
        let entry =
            text.strip_prefix(b"export ").unwrap_or(text).split_once_str("=").filter(|_| !text.starts_with(b"#"));
        let key = entry.map(|(key, _)| key.trim_ascii().to_str_lossy().into_owned());
        let value = entry.map(|(_, value)| Secret::new(value.trim_with(|c| " \"'".contains(c))));
        Item { range, key, value }
    };
    bytes.lines_with_terminator().map(item).collect()
}
