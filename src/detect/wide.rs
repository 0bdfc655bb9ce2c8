//! Lets the detectors read UTF-16 and UTF-32 files.
//!
//! The text is narrowed to one byte for each code unit and then searched. The spans that are found are widened again to
//! fit the file.

use super::Span;

/// An encoding that a byte order mark announces.
#[derive(Clone, Copy)]
pub(super) struct Wide {
    pub width: usize,
    little_endian: bool,
}

/// Turns a code unit into one byte. ASCII stays as it is, and any other unit becomes some byte that is not ASCII.
pub(super) fn narrow(unit: u32) -> u8 {
    if unit < 0x80 { unit as u8 } else { 0x80 | (unit % 127) as u8 }
}

impl Wide {
    /// Returns the encoding that the byte order mark at `start` announces. `start` must hold four bytes if the file has
    /// that many.
    pub fn of(start: &[u8]) -> Option<Self> {
        let (width, little_endian) = match start {
            [0xff, 0xfe, 0, 0, ..] => (4, true),
            [0, 0, 0xfe, 0xff, ..] => (4, false),
            [0xff, 0xfe, ..] => (2, true),
            [0xfe, 0xff, ..] => (2, false),
            _ => return None,
        };
        Some(Self { width, little_endian })
    }

    fn units(self, bytes: &[u8]) -> impl Iterator<Item = u32> {
        let push = |unit: u32, &byte: &u8| unit << 8 | u32::from(byte);
        bytes.chunks_exact(self.width).map(move |bytes| match self.little_endian {
            true => bytes.iter().rev().fold(0, push),
            false => bytes.iter().fold(0, push),
        })
    }

    /// One byte for each whole unit. The mark becomes a space, so that the first line reads like the others.
    pub fn narrowed(self, bytes: &[u8]) -> Vec<u8> {
        self.units(bytes).map(|unit| if unit == 0xfeff { b' ' } else { narrow(unit) }).collect()
    }

    /// The text of a whole file in UTF-8, without its mark.
    pub fn decoded(self, bytes: &[u8]) -> Vec<u8> {
        let units = self.units(bytes).skip(1);
        match self.width {
            2 => String::from_utf16_lossy(&units.map(|unit| unit as u16).collect::<Vec<_>>()).into(),
            _ => units.filter_map(char::from_u32).collect::<String>().into(),
        }
    }

    /// A span of the narrowed text as a span of the file.
    pub fn widened(self, span: Span) -> Span {
        let low = if self.little_endian { 0 } else { self.width - 1 };
        let unit = |&byte: &u8| (0..self.width).map(move |at| if at == low { byte } else { 0 });
        let placeholder = span.placeholder.iter().flat_map(unit).collect();
        Span { start: span.start * self.width as u64, placeholder, ..span }
    }
}
