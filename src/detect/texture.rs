//! Tells random text from words, and estimates how hard a value is to guess.
//!
//! It also holds the small functions on bytes that all detectors use.

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use bstr::ByteSlice;

/// The byte order mark in UTF-8.
pub(super) const BOM: &[u8] = b"\xef\xbb\xbf";

/// For each letter, the letters that commonly follow it. These pairs make up 97% of the pairs in program text, but only
/// 40% of all possible pairs.
const FOLLOWERS: [u32; 26] = letter_sets([
    "bcdfgiklmnprstuvwxy",
    "aceijlorsuy",
    "acehiklorstuy",
    "adeilorsu",
    "abcdefgilmnopqrstvwxy",
    "aefilorstu",
    "aehilnorsu",
    "aeiortu",
    "abcdefglmnoprstvxz",
    "eos",
    "eis",
    "adeilostuy",
    "abeimopsu",
    "acdefgiklnostuvy",
    "abcdfgiklmnoprstuvw",
    "aehiloprstuy",
    "u",
    "acdefgiklmnorstuvy",
    "acehiklmnopstuwy",
    "acefhiloprstuy",
    "abcdefgilmnprst",
    "aeio",
    "aehinors",
    "ceipt",
    "inpst",
    "e",
]);

const fn letter_sets(letters: [&str; 26]) -> [u32; 26] {
    let mut sets = [0; 26];
    let mut row = 0;
    while row < 26 {
        let mut column = 0;
        while column < letters[row].len() {
            sets[row] |= 1 << (letters[row].as_bytes()[column] - b'a');
            column += 1;
        }
        row += 1;
    }
    sets
}

/// The length of the run of bytes at the start of `text` that are `wanted`.
pub(super) fn run(text: &[u8], wanted: impl Fn(u8) -> bool) -> usize {
    text.iter().position(|&byte| !wanted(byte)).unwrap_or(text.len())
}

/// The length of the run of bytes at the end of `text` that are `wanted`.
pub(super) fn run_back(text: &[u8], wanted: impl Fn(u8) -> bool) -> usize {
    text.iter().rev().position(|&byte| !wanted(byte)).unwrap_or(text.len())
}

/// At most the first `limit` bytes.
pub(super) fn head(text: &[u8], limit: usize) -> &[u8] {
    &text[..text.len().min(limit)]
}

/// At most the last `limit` bytes.
pub(super) fn tail(text: &[u8], limit: usize) -> &[u8] {
    &text[text.len().saturating_sub(limit)..]
}

/// The last line of `text`, or its last `limit` bytes.
pub(super) fn last_line(text: &[u8], limit: usize) -> &[u8] {
    let text = tail(text, limit);
    &text[memchr::memrchr2(b'\n', b'\r', text).map_or(0, |at| at + 1)..]
}

pub(super) fn is_base64(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'+' | b'/' | b'=')
}

pub(super) fn is_quote(byte: u8) -> bool {
    matches!(byte, b'"' | b'\'' | b'`')
}

pub(super) fn is_blank(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t')
}

/// Splits `getHTTPUrl2_x` into `get`, `HTTP`, `Url`, `2`, `_` and `x`.
pub(super) fn pieces(mut text: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let len = match *text.first()? {
            b'0'..=b'9' => run(text, |byte| byte.is_ascii_digit()),
            b'a'..=b'z' => run(text, |byte| byte.is_ascii_lowercase()),
            b'A'..=b'Z' => {
                let upper = run(text, |byte| byte.is_ascii_uppercase());
                match run(&text[upper..], |byte| byte.is_ascii_lowercase()) {
                    lower if upper == 1 || lower == 0 => upper + lower,
                    _ => upper - 1,
                }
            }
            _ => 1,
        };
        text.split_off(..len)
    })
}

pub(super) fn rare_pairs(letters: &[u8]) -> usize {
    let index = |letter: u8| usize::from(letter.to_ascii_lowercase() - b'a');
    letters.windows(2).filter(|pair| FOLLOWERS[index(pair[0])] >> index(pair[1]) & 1 == 0).count()
}

fn is_word(piece: &[u8]) -> bool {
    piece.len() >= 3 && piece[0].is_ascii_alphabetic() && rare_pairs(piece) <= piece.len() / 5
}

/// Whether `text` is made of words. For text in a single letter case this is stricter than `is_wordy`, because one such
/// random token in a thousand reads as words by chance.
pub(super) fn is_phrase(text: &[u8]) -> bool {
    let unbroken = text.iter().all(|byte| byte.is_ascii_uppercase() || byte.is_ascii_digit())
        || text.iter().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit());
    let oddities = |piece: &[u8]| if piece[0].is_ascii_digit() { piece.len() } else { rare_pairs(piece) };
    let letters = &text[..text.len() - run_back(text, |byte| byte.is_ascii_digit())];
    is_wordy(text) && (!unbroken || pieces(text).map(oddities).sum::<usize>() <= text.len() / 12)
        || !unbroken && letters.len() >= 18 && is_wordy(letters)
}

fn letters_in_words(text: &[u8]) -> usize {
    pieces(text).filter(|piece| is_word(piece)).map(<[u8]>::len).sum()
}

fn alphanumerics(text: &[u8]) -> usize {
    text.iter().filter(|byte| byte.is_ascii_alphanumeric()).count()
}

/// Whether three quarters of the letters and digits belong to words.
pub(super) fn is_wordy(text: &[u8]) -> bool {
    letters_in_words(text) * 4 >= alphanumerics(text) * 3
}

/// Whether `text` is filler such as `xxxxxxxx` or `0000-0000`.
pub(super) fn is_filler(text: &[u8]) -> bool {
    let mut counts = [0_usize; 128];
    for byte in text.iter().filter(|byte| byte.is_ascii_alphanumeric()) {
        counts[usize::from(byte.to_ascii_lowercase())] += 1;
    }
    let (all, most) = (alphanumerics(text), counts.into_iter().max().unwrap_or(0));
    all >= 8 && (most * 3 > all * 2 || all >= 16 && counts.iter().filter(|&&count| count > 0).count() <= 4)
}

/// Whether most of `text` is a sequence such as `abcdefgh` or `0123456789`.
pub(super) fn is_sequence(text: &[u8]) -> bool {
    text.windows(2).filter(|pair| pair[0].wrapping_add(1) == pair[1]).count() * 2 > text.len()
}

pub(super) fn is_uuid(text: &[u8]) -> bool {
    let fits = |(at, byte): (usize, &u8)| match at {
        8 | 13 | 18 | 23 => *byte == b'-',
        _ => byte.is_ascii_hexdigit(),
    };
    text.len() == 36 && text.iter().enumerate().all(fits)
}

fn is_noise(segment: &[u8]) -> bool {
    let digits = segment.iter().filter(|byte| byte.is_ascii_digit()).count();
    if digits == segment.len() {
        return digits >= 24;
    }
    if digits > 0 && segment.len() >= 8 && segment.iter().all(u8::is_ascii_hexdigit) {
        return true;
    }
    let count = pieces(segment).count();
    // Words that turn up by chance in random text are short, so its pieces are too.
    let choppy = count >= 6 && count * 3 > segment.len() && !is_wordy(segment);
    segment.len() >= 4
        && (count >= 3 || segment.len() >= 12)
        && (choppy || letters_in_words(segment) * 2 < alphanumerics(segment))
}

/// Whether `text` is, or holds, a machine's random string, as opposed to words, numbers and versions.
pub(super) fn is_random(text: &[u8]) -> bool {
    let text = head(text, 512);
    let noise: usize = text
        .split(|byte| b"-_./:+= ,".contains(byte) || !byte.is_ascii_graphic())
        .filter(|segment| is_noise(segment))
        .map(alphanumerics)
        .sum();
    let grouped_hex = text.len() >= 28
        && text.iter().all(|&byte| byte.is_ascii_hexdigit() || byte == b'-')
        && text.iter().any(u8::is_ascii_alphabetic);
    (noise >= 20 || noise >= 8 && noise * 5 >= alphanumerics(text) * 3 || grouped_hex) && !is_filler(text)
}

/// Whether `text` is random with hardly a word in it. Words that are glued together often pass `is_random`, but not this.
pub(super) fn is_dense(text: &[u8]) -> bool {
    let text = head(text, 512);
    let is_choppy = text.iter().any(u8::is_ascii_digit) || pieces(text).count() * 4 > text.len();
    is_random(text) && is_choppy && letters_in_words(text) * 5 < alphanumerics(text) * 3
}

/// Whether `text` is drawn at random from all printable characters, as WordPress's keys and salts are.
pub(super) fn is_scrambled(text: &[u8]) -> bool {
    let text = head(text, 64);
    let count = |class: fn(&u8) -> bool| text.iter().filter(|byte| class(byte)).count();
    let kinds = |class: fn(&u8) -> bool| {
        text.iter().filter(|byte| class(byte)).fold(0_u128, |seen, byte| seen | 1 << byte).count_ones() as usize
    };
    text.len() >= 32
        && count(|byte| !(b' '..=b'~').contains(byte) || b"\\\"'".contains(byte)) == 0
        && kinds(u8::is_ascii_punctuation) >= 3 + text.len() / 16
        && kinds(u8::is_ascii_graphic) * 20 >= text.len() * 11
        && count(u8::is_ascii_uppercase).min(count(u8::is_ascii_lowercase)) >= 4
        && pieces(text).count() * 2 > text.len()
        && letters_in_words(text) * 2 < alphanumerics(text)
        && !is_sequence(text)
        && !["a-z", "A-Z", "0-9"].iter().any(|class| text.contains_str(class))
}

/// What `text` encodes, if it is the base64 of printable text.
pub(super) fn base64_text(text: &[u8]) -> Option<Vec<u8>> {
    let decoded = BASE64_STANDARD_NO_PAD.decode(&text[..text.len() - run_back(text, |byte| byte == b'=')]).ok()?;
    decoded.iter().all(|byte| byte.is_ascii_graphic() || byte.is_ascii_whitespace()).then_some(decoded)
}

/// A low estimate of the bits that a guesser must find.
pub(super) fn bits(text: &[u8]) -> usize {
    let text = head(text, 256);
    let text = &base64_text(text).unwrap_or_else(|| text.to_vec());
    let mut seen: Vec<&[u8]> = Vec::new();
    let mut total = 0;
    for piece in pieces(text) {
        let fresh = 1 + piece.windows(2).filter(|pair| pair[0].abs_diff(pair[1]) > 1).count();
        // The guesser must also find where the piece ends, which counts as one bit.
        total += 1 + match piece[0] {
            _ if piece.len() > 2 && seen.contains(&piece) => 1,
            _ if is_word(piece) => (2 * piece.len()).min(4 + piece.len()),
            b'0'..=b'9' => 3 * fresh,
            b'a'..=b'z' | b'A'..=b'Z' => 4 * fresh + 1,
            b'-' | b'_' | b'.' | b' ' => 1,
            _ => 3,
        };
        seen.push(piece);
    }
    if is_filler(text) { 0 } else { total }
}

/// Whether the value is too random to guess, so that a keyed hash of it is safe to show. An agent can write guesses
/// into a file and compare their placeholders with the real one.
pub(super) fn is_strong(value: &[u8]) -> bool {
    value.len() >= 16 && is_random(value) && bits(value) >= 64
}
