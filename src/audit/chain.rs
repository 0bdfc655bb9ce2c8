//! The hash chain. Each line ends in a hash of the hash before it and of its own text.

use super::record::Record;

/// The first 128 bits of a BLAKE3 hash.
pub(crate) type Link = [u8; 16];

/// What the first line of all follows.
pub(super) const ORIGIN: Link = [0; 16];

const HASH_KEY: &[u8] = br#","hash":""#;
const PREV_KEY: &[u8] = br#","prev":""#;

pub(super) fn link(before: &Link, body: &[u8]) -> Link {
    let mut link = ORIGIN;
    link.copy_from_slice(&blake3::Hasher::new().update(before).update(body).finalize().as_bytes()[..ORIGIN.len()]);
    link
}

/// Appends `record` to `out` as a line, and returns its hash. The line that `opens` a file also names the hash before
/// it, so that the file can be checked once older ones are gone.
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

/// The text that a line's hash covers, and that hash; `None` for a torn line. No name can pose as the hash, since
/// JSON escapes the quotes in it.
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
