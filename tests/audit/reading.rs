//! `veilfs audit`, mostly on `format-1.jsonl`: a log that 0.1.0 wrote, which every later release must read.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

use serde_json::{Value, json};

use crate::common::{Ran, Shop, isolated};
use crate::matching;

const STORED: &str = include_str!("format-1.jsonl");

fn audit(shop: &Shop, log: &str, flags: &[&str]) -> Ran {
    fs::write(shop.dir.join("log"), log).unwrap();
    shop.veilfs(&[&["audit", "--audit-log", "../log"], flags].concat())
}

/// The stored log with its lines edited.
fn edited(edit: impl FnOnce(&mut Vec<String>)) -> String {
    let mut lines: Vec<_> = STORED.lines().map(|line| format!("{line}\n")).collect();
    edit(&mut lines);
    lines.concat()
}

fn stored(line: usize, key: &str) -> String {
    let event: Value = serde_json::from_str(STORED.lines().nth(line).unwrap()).unwrap();
    event[key].as_str().map_or_else(|| event[key].to_string(), str::to_owned)
}

#[test]
fn the_table_has_a_row_for_each_event() {
    isolated(|shop| {
        let table = audit(shop, STORED, &[]).ok();
        let rows: Vec<Vec<_>> =
            table.lines().map(|row| row.split("  ").map(str::trim).filter(|cell| !cell.is_empty()).collect()).collect();
        assert_eq!(rows.len(), 1 + STORED.lines().count());
        assert_eq!(rows[0], ["TIME", "ACTION", "OP", "PATH", "RULE", "COUNT", "PID", "COMMAND"]);
        assert_eq!(rows[1][1..], ["emptied", "open", ".env", "*.env", "1", &stored(0, "pid"), "cat .env"]);
    });
}

#[test]
fn filters_choose_events_and_combine() {
    isolated(|shop| {
        let (second_run, pid, time) = (stored(4, "run"), stored(1, "pid"), stored(2, "time"));
        let cases: [(&[&str], &[usize]); 10] = [
            (&["--action", "hidden,refused"], &[2, 3]),
            (&["--path", "*.yml", "--path", "conf/"], &[1, 2]),
            (&["--process", "cat"], &[0, 2]),
            (&["--process", &pid], &[1]),
            (&["--run", &second_run[..6]], &[4, 5]),
            (&["--run", "last"], &[4, 5]),
            (&["--since", &time], &[2, 3, 4, 5]),
            (&["--until", &time], &[0, 1]),
            (&["--process", "cat", "--action", "emptied"], &[0]),
            (&["--process", "nobody"], &[]),
        ];
        for (flags, lines) in cases {
            let expected: Vec<_> = lines.iter().map(|&line| STORED.lines().nth(line).unwrap()).collect();
            let found = audit(shop, STORED, &[flags, &["--json"]].concat()).ok();
            assert_eq!(found.lines().collect::<Vec<_>>(), expected, "{flags:?}");
        }
    });
}

#[test]
fn the_summary_and_the_page_count_repeats() {
    isolated(|shop| {
        let summary: Value = serde_json::from_str(&audit(shop, STORED, &["--summary", "--json"]).ok()).unwrap();
        let attempts = json!({ "hidden": 1, "emptied": 41, "redacted": 1, "refused": 1, "alert": 0, "used": 0 });
        assert_eq!(summary["attempts"], attempts);
        let busiest = ["program", "path", "attempts"].map(|key| summary["tried"][0][key].to_string());
        assert_eq!(busiest.join(" "), r#""bash" ".env" 40"#);
        assert_eq!(summary["runs"].as_array().unwrap().len(), 2);
        assert!(audit(shop, STORED, &["--summary"]).ok().starts_with("44 attempts from "));

        audit(shop, STORED, &["--html", "../page.html"]).ok();
        let page = fs::read_to_string(shop.dir.join("page.html")).unwrap();
        assert!(page.contains("<b>41</b>") && page.contains("<rect"), "{page}");
        assert!(["<script", "src=", "href=", "url("].iter().all(|fetch| !page.contains(fetch)));
        audit(shop, STORED, &["--html", "../log"]).fails_with("the log itself");
    });
}

#[test]
fn ci_can_tell_a_finding_from_a_clean_log_and_from_no_log() {
    isolated(|shop| {
        assert_eq!(audit(shop, STORED, &["--exit-code", "--action", "hidden"]).code, 1);
        assert_eq!(audit(shop, STORED, &["--exit-code", "--summary", "--action", "alert"]).code, 0);
        assert_eq!(shop.veilfs(&["audit", "--exit-code"]).fails_with("no audit log yet").code, 2);
        assert_eq!(audit(shop, STORED, &["--since", "soon"]).fails_with("10m").code, 2);
        assert_eq!(audit(shop, STORED, &["--check", "--path", ".env"]).code, 2);
    });
}

#[test]
fn the_check_names_the_line_that_was_changed_removed_moved_or_added() {
    isolated(|shop| {
        let head = stored(5, "hash");
        assert_eq!(audit(shop, STORED, &["--check"]).ok(), format!("intact: 6 events, 0 breaks, head {head}\n"));
        let unsealed = |line: &str| format!("{}}}\n", line.split(r#","hash""#).next().unwrap());
        for (log, place) in [
            (edited(|lines| lines[2] = lines[2].replace("cat", "vim")), "log:3:"),
            (edited(|lines| drop(lines.remove(0))), "log:1:"),
            (edited(|lines| drop(lines.remove(3))), "log:4:"),
            (edited(|lines| lines.swap(1, 2)), "log:2:"),
            (edited(|lines| lines.push(unsealed(&lines[0]))), "log:7:"),
        ] {
            let check = audit(shop, &log, &["--check"]);
            assert!(check.code == 1 && check.out.starts_with(place), "{place} {check}");
        }

        let cut = edited(|lines| lines.truncate(4));
        audit(shop, &cut, &["--check"]).ok();
        assert_eq!(audit(shop, &cut, &["--check", "--anchor", &head]).code, 1);
        audit(shop, STORED, &["--check", "--anchor", &stored(3, "hash")]).ok();
    });
}

#[test]
fn a_torn_last_line_is_reported_and_survived() {
    isolated(|shop| {
        let read = audit(shop, &STORED[..STORED.len() - 30], &["--json"]);
        assert!(read.err.contains("skipped 1 line") && read.err.contains("log:6"), "{read}");
        assert_eq!(read.ok().lines().count(), 5);

        shop.mount_with(&["--audit-log", "../log"]);
        shop.inside("cat .env").ok();
        let check = shop.veilfs(&["audit", "--audit-log", "../log", "--check"]).ok();
        assert!(check.contains("log:6: a torn line") && check.contains("intact: 6 events"), "{check}");
    });
}

#[test]
fn a_log_that_passed_through_an_editor_reads_the_same() {
    isolated(|shop| {
        let saved = format!("\u{feff}{}\r\n", STORED.replace('\n', "\r\n"));
        for flags in [&[][..], &["--check"]] {
            let read = audit(shop, &saved, flags);
            assert_eq!(read.err, "");
            assert_eq!(read.ok(), audit(shop, STORED, flags).ok());
        }
    });
}

#[test]
fn a_file_with_no_event_or_of_a_later_format_does_not_pass_for_clean() {
    isolated(|shop| {
        for flag in ["--exit-code", "--check"] {
            audit(shop, "{\"v\":2,\"what\":\"ever\"}\n", &[flag]).fails_with("upgrade veilfs");
            for other in ["# Shop\n", "{\"name\": \"shop\"}\n"] {
                audit(shop, other, &[flag]).fails_with("not an audit log");
            }
        }
    });
}

#[test]
fn the_log_is_found_from_a_subdirectory_or_the_view_and_despite_a_broken_policy() {
    isolated(|shop| {
        shop.mount();
        shop.inside("cat .env").ok();
        shop.write("veilfs.toml", "[[[");
        for dir in ["conf", "../safe/conf"] {
            assert_eq!(matching(shop, &["--project", dir]).len(), 1, "{dir}");
        }
    });
}

#[test]
fn follow_waits_for_the_first_mount_and_ends_with_its_reader() {
    isolated(|shop| {
        let mut follower = shop.command("veilfs").args(["audit", "--follow"]).stdout(Stdio::piped()).spawn().unwrap();
        let mut rows = BufReader::new(follower.stdout.take().unwrap()).lines().map(Result::unwrap).skip(1);
        shop.mount();
        for file in [".env", "app.yml"] {
            shop.inside(&format!("cat {file}")).ok();
            assert!(rows.next().unwrap().ends_with(&format!("cat {file}")));
        }
        drop(rows);
        shop.inside("cat .env").ok();
        assert!(follower.wait().unwrap().success());
    });
}
