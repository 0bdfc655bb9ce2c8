use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use super::attempt;
use crate::audit::append::Appender;
use crate::audit::{Check, Reader};

struct Scratch {
    dir: tempfile::TempDir,
    log: PathBuf,
}

impl Scratch {
    fn new() -> Self {
        let dir = tempfile::tempdir().unwrap();
        Self { log: dir.path().join("audit.jsonl"), dir }
    }

    /// A writer that rotates every few lines.
    fn writer(&self) -> Appender {
        let mut writer = Appender::open(&self.log).unwrap();
        writer.rotate_at = 1000;
        writer
    }

    fn rotated(&self, number: u64) -> PathBuf {
        self.dir.path().join(format!("audit.jsonl.{number:06}"))
    }

    fn check(&self) -> Check {
        Check::of(&mut Reader::open(&self.log, false).unwrap(), None).unwrap()
    }

    fn pids(&self) -> Vec<u32> {
        pids(&mut Reader::open(&self.log, false).unwrap())
    }
}

fn write(writer: &mut Appender, pids: std::ops::Range<u32>) {
    for pid in pids {
        writer.append(&[attempt("cat .env", pid, ".env")], Duration::from_secs(60)).unwrap();
    }
}

fn pids(reader: &mut Reader) -> Vec<u32> {
    let mut pids = Vec::new();
    while let Some(line) = reader.next().unwrap() {
        pids.extend(line.record().unwrap().map(|record| record.pid));
    }
    pids
}

#[test]
fn four_writers_and_a_follower_lose_nothing_across_rotations() {
    let scratch = Scratch::new();
    let mut follower = Reader::open(&scratch.log, true).unwrap();
    let mut followed = Vec::new();
    std::thread::scope(|scope| {
        let writers = [0, 1, 2, 3].map(|index| {
            let mut writer = scratch.writer();
            scope.spawn(move || write(&mut writer, index * 300..(index + 1) * 300))
        });
        while !writers.iter().all(|writer| writer.is_finished()) {
            followed.extend(pids(&mut follower));
        }
    });
    followed.extend(pids(&mut follower));
    let check = scratch.check();
    assert!(check.intact && !check.older_events_gone && scratch.rotated(100).exists());
    assert_eq!(followed, scratch.pids());
    followed.sort_unstable();
    assert_eq!(followed, Vec::from_iter(0..1200));
}

#[test]
fn a_writer_killed_at_any_byte_leaves_a_log_that_goes_on() {
    let whole = Scratch::new();
    write(&mut whole.writer(), 0..2);
    let text = fs::read(&whole.log).unwrap();
    for length in 0..=text.len() {
        let scratch = Scratch::new();
        fs::write(&scratch.log, &text[..length]).unwrap();
        let mut expected = scratch.pids();
        assert_eq!(expected.len(), text[..length].iter().filter(|&&byte| byte == b'}').count());
        write(&mut scratch.writer(), 7..9);
        expected.extend([7, 8]);
        assert_eq!(scratch.pids(), expected, "cut at {length}");
        assert!(scratch.check().intact, "cut at {length}");
    }
}

#[test]
fn a_writer_killed_in_mid_rotation_leaves_a_log_that_goes_on() {
    let scratch = Scratch::new();
    write(&mut scratch.writer(), 0..3);
    File::options().append(true).open(&scratch.log).unwrap().write_all(br#"{"v":1,"ti"#).unwrap();
    fs::rename(&scratch.log, scratch.rotated(1)).unwrap();
    assert!(Reader::exists(&scratch.log));
    assert_eq!(scratch.pids(), [0, 1, 2]);
    write(&mut scratch.writer(), 3..5);
    let check = scratch.check();
    assert!(check.intact);
    assert_eq!((check.events, check.torn.first), (5, vec!["audit.jsonl.000001:4".to_owned()]));
}

#[test]
fn only_age_removes_a_rotated_file() {
    let scratch = Scratch::new();
    let mut writer = scratch.writer();
    write(&mut writer, 0..100);
    assert_eq!(scratch.pids().len(), 100);
    for number in [1, 2] {
        let long_ago = SystemTime::now() - Duration::from_secs(31 * 24 * 3600);
        File::open(scratch.rotated(number)).unwrap().set_modified(long_ago).unwrap();
    }
    write(&mut writer, 100..110);
    assert_eq!([1, 2, 3].map(|number| scratch.rotated(number).exists()), [false, false, true]);
    let check = scratch.check();
    assert!(check.intact && check.older_events_gone);

    fs::remove_file(scratch.rotated(5)).unwrap();
    assert_eq!(scratch.check().breaks.first, ["audit.jsonl.000006:1"]);
}

#[test]
fn no_byte_can_change_unnoticed() {
    let scratch = Scratch::new();
    write(&mut scratch.writer(), 0..3);
    let text = fs::read(&scratch.log).unwrap();
    for index in 0..text.len() {
        let mut changed = text.clone();
        changed[index] ^= 1;
        fs::write(&scratch.log, changed).unwrap();
        let check = Check::of(&mut Reader::open(&scratch.log, false).unwrap(), None);
        // Damage to the end of the log cannot be told from a crash, and is reported as one.
        assert!(
            check.ok().is_none_or(|check| !check.intact || check.torn.count == 1 && check.events < 3),
            "byte {index}"
        );
    }
}

#[test]
fn lines_cut_off_under_a_running_writer_break_the_chain() {
    let scratch = Scratch::new();
    let mut writer = scratch.writer();
    write(&mut writer, 0..1);
    let size = fs::metadata(&scratch.log).unwrap().len();
    write(&mut writer, 1..3);
    File::options().write(true).open(&scratch.log).unwrap().set_len(size).unwrap();
    write(&mut writer, 3..4);
    assert_eq!(scratch.check().breaks.first, ["audit.jsonl:2"]);
}

#[test]
fn a_line_with_no_end_is_passed_over_in_bounded_memory() {
    let scratch = Scratch::new();
    let mut writer = Appender::open(&scratch.log).unwrap();
    write(&mut writer, 0..1);
    File::options().append(true).open(&scratch.log).unwrap().write_all(&vec![b'x'; 3 << 20]).unwrap();
    write(&mut writer, 1..2);
    assert_eq!((scratch.pids(), scratch.check().torn.count), (vec![0, 1], 1));
}
