//! Encodes objects as loose files and as packs.
//!
//! veilfs does this itself because a twin must also be written under the id of the real object, which git's own tools
//! refuse to do.

use std::io::Write;

use flate2::write::ZlibEncoder;
use flate2::{Compression, Crc};

use super::object::{Format, Id, Object};

const LARGE_OFFSET: u64 = 1 << 31;

pub struct Pack {
    pub checksum: Id,
    pub data: Vec<u8>,
    pub index: Vec<u8>,
}

/// Returns the content of the file that holds `object` as a loose object.
pub fn loose(object: &Object) -> Vec<u8> {
    deflated(Vec::new(), &[object.kind.header(object.data.len()).as_bytes(), &object.data])
}

/// Builds a version 2 pack with no deltas, and its index. Each object is listed under the id that comes with it, even
/// if that is not the hash of its content.
pub fn pack<'a>(format: Format, objects: impl IntoIterator<Item = (&'a Id, &'a Object)>) -> Pack {
    let mut objects: Vec<_> = objects.into_iter().collect();
    objects.sort_by_key(|(id, _)| *id);
    let mut data = [&b"PACK"[..], &2u32.to_be_bytes(), &(objects.len() as u32).to_be_bytes()].concat();
    let (mut sums, mut offsets, mut large) = (Vec::new(), Vec::new(), Vec::new());
    for (_, object) in &objects {
        let start = data.len();
        let mut byte = (object.kind as u8) << 4 | (object.data.len() & 0xf) as u8;
        let mut size = object.data.len() >> 4;
        while size > 0 {
            data.push(byte | 0x80);
            (byte, size) = ((size & 0x7f) as u8, size >> 7);
        }
        data.push(byte);
        data = deflated(data, &[&object.data]);
        let mut crc = Crc::new();
        crc.update(&data[start..]);
        sums.extend(crc.sum().to_be_bytes());
        let mut offset = start as u64;
        if offset >= LARGE_OFFSET {
            large.extend(offset.to_be_bytes());
            offset = LARGE_OFFSET | (large.len() as u64 / 8 - 1);
        }
        offsets.extend((offset as u32).to_be_bytes());
    }
    let checksum = format.digest(&[&data]);
    data.extend(checksum.bytes());

    let mut index = b"\xfftOc\0\0\0\x02".to_vec();
    for first in 0..=u8::MAX {
        index.extend((objects.partition_point(|(id, _)| id.bytes()[0] <= first) as u32).to_be_bytes());
    }
    index.extend(objects.iter().flat_map(|(id, _)| id.bytes()));
    index.extend([&sums[..], &offsets, &large, checksum.bytes()].concat());
    index.extend(format.digest(&[&index]).bytes());
    Pack { checksum, data, index }
}

/// Returns where a loose object's file belongs, relative to the git directory.
pub fn loose_path(id: Id) -> String {
    let hex = id.to_string();
    format!("objects/{}/{}", &hex[..2], &hex[2..])
}

fn deflated(output: Vec<u8>, parts: &[&[u8]]) -> Vec<u8> {
    let mut encoder = ZlibEncoder::new(output, Compression::fast());
    parts.iter().try_for_each(|part| encoder.write_all(part)).and_then(|()| encoder.finish()).expect("writes to memory")
}
