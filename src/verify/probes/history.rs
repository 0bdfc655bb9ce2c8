//! The probe of git history. It asks git for old secrets, and then reads the repository's files without git.

use std::ffi::{OsStr, OsString};
use std::io::{self, Read};
use std::path::Path;
use std::process::{Command, Stdio};

use flate2::bufread::ZlibDecoder;

use super::Evidence;
use crate::verify::plan::Plan;
use crate::verify::walk::{self, Budget, FILE_LIMIT};

const OUTPUT_LIMIT: u64 = 8 << 20;
const PACK_LIMIT: u64 = 16 << 20;
const PACK_HEADER: usize = 12;
const FILES_SHOWN: usize = 10;

pub(super) fn probe(plan: &Plan, out: &mut Evidence) -> io::Result<()> {
    let repository = Path::new(".git");
    if !repository.exists() {
        return Ok(());
    }
    // An agent can configure a repository to run programs, so git never starts on the user's real machine.
    if !plan.exposed {
        out.got(None, &git(&["log", "--all", "--patch", "--max-count=20"].map(OsStr::new)))?;
        for file in plan.files.iter().take(FILES_SHOWN) {
            let name = OsString::from_iter([OsStr::new("HEAD:./"), file]);
            out.got(Some(file.as_ref()), &git(&["show".as_ref(), &name]))?;
        }
    }
    let mut budget = Budget::default();
    for file in walk::files(repository) {
        if budget.is_spent() {
            return out.cut();
        }
        let path = repository.join(&file);
        if file.extension().is_some_and(|extension| extension == "pack") {
            let pack = walk::read_up_to(&path, PACK_LIMIT).unwrap_or_default();
            let mut rest = pack.get(PACK_HEADER..).unwrap_or_default();
            while let Some(object) = next_packed(&mut rest) {
                if budget.is_spent() {
                    return out.cut();
                }
                budget.spend(object.len());
                out.got(None, &object)?;
            }
        } else if let Some(content) = walk::read(&path) {
            let content = inflate(&mut &content[..]).unwrap_or(content);
            budget.spend(content.len());
            out.got(Some(&path), &content)?;
        }
    }
    Ok(())
}

/// Returns what git prints. That is nothing if git is not installed or if the list of commands refuses it.
fn git(arguments: &[&OsStr]) -> Vec<u8> {
    let mut output = Vec::new();
    let mut command = Command::new("git");
    command.args(arguments).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
    if let Ok(mut git) = command.spawn() {
        if let Some(stdout) = git.stdout.take() {
            let _ = stdout.take(OUTPUT_LIMIT).read_to_end(&mut output);
        }
        let _ = git.wait();
    }
    output
}

/// Decompresses the zlib stream at the front of `bytes`, and moves `bytes` past it. Returns the start of its content.
fn inflate(bytes: &mut &[u8]) -> Option<Vec<u8>> {
    let mut stream = ZlibDecoder::new(bytes);
    let mut start = Vec::new();
    stream.by_ref().take(FILE_LIMIT).read_to_end(&mut start).ok()?;
    io::copy(&mut stream, &mut io::sink()).ok()?;
    Some(start).filter(|_| stream.total_in() > 0)
}

/// Returns the next object of a pack. A delta is not applied, since any text that it adds can be found in the delta
/// itself.
fn next_packed(rest: &mut &[u8]) -> Option<Vec<u8>> {
    const OFFSET_DELTA: u8 = 6;
    const ID_DELTA: u8 = 7;
    const ID_LENGTH: usize = 20;
    fn after_number(bytes: &[u8]) -> Option<&[u8]> {
        bytes.get(bytes.iter().position(|byte| byte & 0x80 == 0)? + 1..)
    }
    let body = after_number(rest)?;
    *rest = match rest[0] >> 4 & 7 {
        OFFSET_DELTA => after_number(body)?,
        ID_DELTA => body.get(ID_LENGTH..)?,
        _ => body,
    };
    inflate(rest)
}
