//! Sums the log up by which program tried what, and how often.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::fmt;

use jiff::Timestamp;
use serde::Serialize;

use super::local;
use super::table::Table;
use crate::audit::record::VARIOUS;
use crate::audit::{Action, Counts, Record};
use crate::text::count;

/// Past these limits, attempts are counted under `*`.
const MAX_PROGRAMS: usize = 1000;
const MAX_PATHS: usize = 20_000;
/// Each program and action may list this many paths even when the others have used up `MAX_PATHS`.
const RESERVED_PATHS: usize = 10;
/// This many of the newest runs are kept.
const MAX_RUNS: usize = 1000;
/// The text and the page show this many paths for each program and action.
const PATHS_SHOWN: usize = 15;
const RUNS_SHOWN: usize = 10;

#[derive(Default)]
pub(crate) struct Summary {
    all: Period,
    programs: HashMap<String, [HashMap<String, Tried>; Action::ALL.len()]>,
    paths: usize,
    runs: HashMap<String, Period>,
}

#[derive(Clone, Copy, Default, Serialize)]
pub(super) struct Period {
    pub attempts: Counts,
    pub first: Option<Timestamp>,
    pub last: Option<Timestamp>,
}

struct Tried {
    rule: String,
    attempts: u64,
    last: Timestamp,
}

#[derive(Serialize)]
pub(super) struct Row<'a> {
    pub program: &'a str,
    pub action: Action,
    pub path: std::borrow::Cow<'a, str>,
    pub rule: &'a str,
    pub attempts: u64,
    pub last: Timestamp,
}

#[derive(Serialize)]
pub(super) struct Run<'a> {
    pub run: &'a str,
    #[serde(flatten)]
    pub period: Period,
}

impl Period {
    fn add(&mut self, record: &Record<'_>) {
        self.attempts.add(record.action, record.count);
        self.first = Some(self.first.map_or(record.time, |first| first.min(record.time)));
        self.last = self.last.max(Some(record.time));
    }

    /// Returns the first and the last time, formatted in the local time zone.
    pub fn ends(&self) -> [String; 2] {
        [self.first, self.last].map(|time| time.map(local).unwrap_or_default())
    }
}

impl Summary {
    pub fn add(&mut self, record: &Record<'_>) {
        self.all.add(record);
        if self.runs.len() >= 2 * MAX_RUNS {
            self.runs = self.runs(MAX_RUNS).iter().map(|run| (run.run.to_owned(), run.period)).collect();
        }
        update(&mut self.runs, &record.run, true, Period::default, |run| run.add(record));

        let room = self.programs.len() < MAX_PROGRAMS;
        update(&mut self.programs, record.program(), room, Default::default, |actions| {
            let paths = &mut actions[record.action as usize];
            let room = self.paths < MAX_PATHS || paths.len() < RESERVED_PATHS;
            let new = || {
                self.paths += 1;
                Tried { rule: record.rule.to_string(), attempts: 0, last: record.time }
            };
            update(paths, &record.path, room, new, |tried| {
                tried.attempts = tried.attempts.saturating_add(record.count);
                tried.last = tried.last.max(record.time);
                if tried.rule != record.rule {
                    VARIOUS.clone_into(&mut tried.rule);
                }
            });
        });
    }

    pub fn json(&self) -> serde_json::Value {
        let Period { attempts, first, last } = self.all;
        let (tried, runs) = (self.rows(usize::MAX), self.runs(MAX_RUNS));
        serde_json::json!({ "attempts": attempts, "first": first, "last": last, "tried": tried, "runs": runs })
    }

    pub(super) fn all(&self) -> Period {
        self.all
    }

    pub(super) fn rows_shown(&self) -> Vec<Row<'_>> {
        self.rows(PATHS_SHOWN)
    }

    pub(super) fn runs_shown(&self) -> Vec<Run<'_>> {
        self.runs(RUNS_SHOWN)
    }

    /// Returns the rows, with the busiest program first. For each program and action, the paths beyond `limit` share
    /// one row.
    fn rows(&self, limit: usize) -> Vec<Row<'_>> {
        let mut groups = Vec::new();
        for (program, actions) in &self.programs {
            let mut group = Vec::new();
            for (action, paths) in Action::ALL.into_iter().zip(actions) {
                let rows = paths.iter().map(|(path, Tried { rule, attempts, last })| Row {
                    program,
                    action,
                    path: path.into(),
                    rule,
                    attempts: *attempts,
                    last: *last,
                });
                let mut rows: Vec<_> = rows.collect();
                rows.sort_by(|a, b| b.attempts.cmp(&a.attempts).then_with(|| a.path.cmp(&b.path)));
                let rest = rows.split_off(limit.min(rows.len()));
                if let Some(last) = rest.iter().map(|row| row.last).max() {
                    let path = format!("({})", count(rest.len(), "more path")).into();
                    rows.push(Row { program, action, path, rule: VARIOUS, attempts: attempts(&rest), last });
                }
                group.append(&mut rows);
            }
            groups.push((Reverse(attempts(&group)), program, group));
        }
        groups.sort_by_key(|&(attempts, program, _)| (attempts, program));
        groups.into_iter().flat_map(|(.., group)| group).collect()
    }

    /// Returns up to `limit` runs, with the newest first.
    fn runs(&self, limit: usize) -> Vec<Run<'_>> {
        let mut runs: Vec<_> = self.runs.iter().map(|(run, &period)| Run { run, period }).collect();
        runs.sort_by_key(|run| (Reverse(run.period.last), run.run));
        runs.truncate(limit);
        runs
    }
}

fn attempts(rows: &[Row<'_>]) -> u64 {
    rows.iter().map(|row| row.attempts).fold(0, u64::saturating_add)
}

/// Changes the entry for `key`, or the one for `*` if it has none and there is no `room`.
fn update<T>(
    map: &mut HashMap<String, T>,
    key: &str,
    room: bool,
    new: impl FnOnce() -> T,
    change: impl FnOnce(&mut T),
) {
    match map.get_mut(key) {
        Some(entry) => change(entry),
        None => change(map.entry(if room { key } else { VARIOUS }.to_owned()).or_insert_with(new)),
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let total = count(self.all.attempts.total() as usize, "attempt");
        if self.all.first.is_none() {
            return writeln!(f, "{total}");
        }
        let [first, last] = self.all.ends();
        writeln!(f, "{total} from {first} to {last}: {}\n", self.all.attempts)?;

        let mut tried = Table::new(["PROGRAM", "ACTION", "PATH", "RULE", "ATTEMPTS", "LAST"], None);
        for Row { program, action, path, rule, attempts, last } in self.rows_shown() {
            tried.push([program, action.name(), &path, rule, &attempts.to_string(), &local(last)]);
        }
        let mut runs = Table::new(["RECENT RUN", "FIRST", "LAST", "ATTEMPTS"], None);
        for Run { run, period } in self.runs_shown() {
            let [first, last] = period.ends();
            runs.push([run, &first, &last, &period.attempts.to_string()]);
        }
        write!(f, "{}\n{}", tried.take(), runs.take())
    }
}
