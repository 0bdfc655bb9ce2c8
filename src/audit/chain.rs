//! The hash chain that shows whether the log has been altered.
//!
//! Each line ends in a hash of the previous line's hash and of its own text. So changing or removing a line makes the
//! hashes from there on wrong.

use super::record::Record;

/// The first 128 bits of a BLAKE3 hash.
pub(crate) type Link = [u8; 16];

/// The hash that is taken to precede the very first line.
pub(super) const ORIGIN: Link = [0; 16];

const HASH_KEY: &[u8] = br#","hash":""#;
const PREV_KEY: &[u8] = br#","prev":""#;

pub(super) fn link(before: &Link, body: &[u8]) -> Link {
    let mut link = ORIGIN;
    link.copy_from_slice(&blake3::Hasher::new().update(before).update(body).finalize().as_bytes()[..ORIGIN.len()]);
    link
}

/// Appends `record` to `out` as a line, and returns its hash. `opens` says that this is the first line of a file. Such
/// a line also states the hash before it, so that the file can still be checked when older files are gone.
pub(super) fn seal(record: &Record<'_>, before: &Link, opens: bool, out: &mut Vec<u8>) -> std::io::Result<Link> {
    let start = out.len();
    serde_json::to_writer(&mut *out, record)?;
    out.pop();
    if opens && *before != ORIGIN {
        push_field(out, PREV_KEY, before);
    }
    let hash = link(before, &out[start..]);
    push_field(out, HASH_KEY, &hash);
    out.extend_from_slice(b"}\n");
    Ok(hash)
}

fn push_field(out: &mut Vec<u8>, key: &[u8], link: &Link) {
    out.extend([key, hex::encode(link).as_bytes(), b"\""].concat());
}

/// Splits a line into the text that its hash covers and that hash. Returns `None` for a torn line. A path in the line
/// cannot pose as the hash field, because JSON escapes any quotes in it.
pub(super) fn unseal(line: &[u8]) -> Option<(&[u8], Link)> {
    last_field(line.trim_ascii_end().strip_suffix(b"}")?, HASH_KEY)
}

/// The hash that a file's first line says it follows.
pub(super) fn stated_before(body: &[u8]) -> Option<Link> {
    Some(last_field(body, PREV_KEY)?.1)
}

fn last_field<'a>(text: &'a [u8], key: &[u8]) -> Option<(&'a [u8], Link)> {
    let (rest, digits) = text.strip_suffix(b"\"")?.split_last_chunk::<32>()?;
    Some((rest.strip_suffix(key)?, hex::FromHex::from_hex(digits).ok()?))
}
