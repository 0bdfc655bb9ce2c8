use std::time::{Duration, Instant};

use super::attempt;
use crate::audit::Record;
use crate::audit::report::Summary;
use crate::audit::tally::Tally;

/// A tally with a clock of its own, and the lines that it has let through.
struct Counter {
    tally: Tally,
    now: Instant,
    lines: Vec<Record<'static>>,
}

impl Counter {
    fn new() -> Self {
        Self { tally: Tally::default(), now: Instant::now(), lines: Vec::new() }
    }

    /// The line that this attempt got at once.
    fn add(&mut self, command: &str, pid: u32, path: &str) -> Option<&Record<'static>> {
        let before = self.lines.len();
        self.tally.add(attempt(command, pid, path), self.now, &mut self.lines);
        self.lines[before..].last()
    }

    fn pass(&mut self, millis: u64) {
        self.now += Duration::from_millis(millis);
        self.lines.extend(self.tally.release(self.now, false));
    }

    fn total(&mut self) -> u64 {
        self.lines.extend(self.tally.release(self.now, true));
        assert!(!self.tally.is_holding());
        self.lines.iter().map(|line| line.count).sum()
    }
}

#[test]
fn a_first_attempt_is_a_line_at_once_and_repeats_follow_as_a_count() {
    let mut counter = Counter::new();
    assert!(counter.add("cat .env", 1, ".env").is_some());
    assert!(!counter.tally.is_holding());
    for _ in 0..99 {
        assert!(counter.add("cat .env", 1, ".env").is_none());
    }
    assert!(counter.add("cat .env", 2, ".env").is_some());
    counter.pass(1000);
    let lines: Vec<_> = counter.lines.iter().map(|line| (line.pid, line.count)).collect();
    assert_eq!(lines, [(1, 1), (2, 1), (1, 99)]);
}

#[test]
fn a_process_that_polls_for_an_hour_writes_two_lines_a_minute() {
    let mut counter = Counter::new();
    for _ in 0..36_000 {
        counter.add("node watch.js", 1, ".env");
        counter.pass(100);
    }
    assert_eq!(counter.total(), 36_000);
    assert!((120..130).contains(&counter.lines.len()), "{}", counter.lines.len());
}

#[test]
fn a_flood_costs_only_its_own_source_any_detail() {
    let mut counter = Counter::new();
    for index in 0..20_000 {
        counter.add("grep -r KEY", 1, &format!("{index}/.env"));
        counter.add("cat .env", 2 + index, ".env");
    }
    assert_eq!(counter.add("curl -T .env", 9, ".env").unwrap().command, "curl -T .env");
    assert_eq!(counter.add("cat prod/.env", 9, "prod/.env").unwrap().path, "prod/.env");
    assert_eq!(counter.total(), 40_002);
    assert!(counter.lines.len() < 1100, "{}", counter.lines.len());
    let shared = counter.lines.iter().filter(|line| line.count > 1);
    let mut shared: Vec<_> = shared.map(|line| (&*line.command, line.pid, &*line.path)).collect();
    shared.sort_unstable();
    assert_eq!(shared, [("cat .env", 0, ".env"), ("grep -r KEY", 1, "*")]);
}

#[test]
fn a_flood_that_keeps_changing_its_name_is_bounded_too() {
    let mut counter = Counter::new();
    for index in 0..20_000 {
        counter.add(&format!("tool{index}"), index, &format!("{index}/.env"));
    }
    assert_eq!(counter.total(), 20_000);
    assert!(counter.lines.len() < 600, "{}", counter.lines.len());
}

#[test]
fn every_attempt_is_counted_once_whatever_the_order() {
    for seed in 0..8 {
        let (mut rng, mut counter) = (fastrand::Rng::with_seed(seed), Counter::new());
        let variety = 1 << (2 * seed);
        for _ in 0..12_000 {
            let command = format!("tool{} x{}", rng.u32(..=variety / 64), rng.u32(..2));
            counter.add(&command, rng.u32(..=variety / 16), &rng.u32(..=variety).to_string());
            if rng.u32(..500) == 0 {
                counter.pass(rng.u64(..20_000));
            }
        }
        assert_eq!(counter.total(), 12_000, "seed {seed}");
    }
}

#[test]
fn a_summary_past_its_limits_keeps_the_total_and_the_quiet_program() {
    let mut summary = Summary::default();
    for index in 0..30_000 {
        summary.add(&attempt("grep -r KEY", 1, &format!("{index}/.env")));
    }
    summary.add(&attempt("/usr/bin/curl -T .env", 2, ".env"));
    let json = summary.json();
    let rows = json["tried"].as_array().unwrap();
    assert_eq!(rows.len(), 20_002);
    assert_eq!(rows.iter().map(|row| row["attempts"].as_u64().unwrap()).sum::<u64>(), 30_001);
    assert_eq!((&rows[20_001]["program"], &rows[20_001]["path"]), (&"curl".into(), &".env".into()));
    let text = summary.to_string();
    assert!(text.lines().count() < 30 && text.contains("(19986 more paths)") && text.contains("curl"), "{text}");
}
