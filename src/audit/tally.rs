//! Decides which attempts get a line of their own, and which are only counted. Every attempt is counted on some line.
//!
//! A process's first attempt on a path is written at once. Its repeats are counted, and written later as one line.
//! Besides that, each *source* may write only so many lines. A source is one combination of action, rule, user and
//! program. When a source has used up its allowance, its attempts share lines, so a flood loses detail only for the
//! source that caused it.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash, RandomState};
use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};

use super::Action;
use super::record::{Record, VARIOUS};

type Line = Record<'static>;

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
const BURST_LINES: u32 = 500;
const LINE_EVERY: Duration = Duration::from_secs(5);
/// This many programs get an allowance of their own for each action, rule and user. Any more share one.
const MAX_PROGRAMS: usize = 32;
/// Bounds both the attempts and the paths that are remembered.
const MAX_REMEMBERED: usize = 8192;

#[derive(Default)]
pub(super) struct Tally {
    keys: RandomState,
    repeats: FxHashMap<u64, Throttle>,
    paths: FxHashSet<u64>,
    sources: FxHashMap<(Action, u64, u32), HashMap<String, Source>>,
}

impl Tally {
    /// Counts an attempt, and adds to `lines` what is to be written now.
    pub fn add(&mut self, attempt: Line, now: Instant, lines: &mut Vec<Line>) {
        let Record { action, op, path, rule, pid, uid, command, .. } = &attempt;
        let key = self.key((action, op, path, rule, pid, uid, command));
        if let Some(repeats) = self.repeats.get_mut(&key) {
            lines.extend(repeats.add(attempt, now).and_then(|line| self.admit(line, now)));
            return;
        }
        if self.repeats.len() >= MAX_REMEMBERED {
            for line in std::mem::take(&mut self.repeats).into_values().filter_map(|repeats| repeats.held) {
                lines.extend(self.admit(line, now));
            }
        }
        self.repeats.insert(key, Throttle::after_line(now));
        lines.extend(self.admit(attempt, now));
    }

    /// Returns lines for the counted attempts whose pause is over, or for all counted attempts if `all` is true.
    pub fn release(&mut self, now: Instant, all: bool) -> Vec<Line> {
        let due: Vec<_> = self.repeats.values_mut().filter_map(|repeats| repeats.release(now, all)).collect();
        let mut lines: Vec<_> = due.into_iter().filter_map(|line| self.admit(line, now)).collect();
        let sources = self.sources.values_mut().flat_map(HashMap::values_mut);
        lines.extend(sources.filter_map(|source| source.shared.release(now, all)));
        lines.sort_by_key(|line| line.time);
        lines
    }

    /// Whether any attempt is counted but not yet released.
    pub fn is_holding(&self) -> bool {
        let shared = self.sources.values().flat_map(HashMap::values).map(|source| &source.shared);
        self.repeats.values().chain(shared).any(|throttle| throttle.held.is_some())
    }

    /// Counts an attempt while no line can be written. It is merged with the other attempts of its source, and so loses
    /// its details.
    pub fn hold(&mut self, attempt: Line, now: Instant) {
        self.source(&attempt, now).shared.hold(attempt);
    }

    /// Returns `line` if its source's allowance has room for it. Otherwise it is counted on the source's shared line.
    fn admit(&mut self, line: Line, now: Instant) -> Option<Line> {
        if self.paths.len() >= MAX_REMEMBERED {
            self.paths.clear();
        }
        let new_path = self.paths.insert(self.key((line.action, &line.path)));
        let source = self.source(&line, now);
        let allowance = if new_path { &mut source.new_paths } else { &mut source.old_paths };
        if allowance.take(now) { Some(line) } else { source.shared.add(line, now) }
    }

    fn source(&mut self, line: &Line, now: Instant) -> &mut Source {
        let programs = self.sources.entry((line.action, self.key(&line.rule), line.uid)).or_default();
        let mut program = line.program();
        if programs.len() >= MAX_PROGRAMS && !programs.contains_key(program) {
            programs.retain(|_, source| !source.is_rested(now));
            if programs.len() >= MAX_PROGRAMS {
                program = VARIOUS;
            }
        }
        programs.entry(program.to_owned()).or_insert_with(|| Source::new(now))
    }

    /// Hashes `fields` with a random key, so that nobody can craft a path whose attempts are taken for repeats of
    /// another path's.
    fn key(&self, fields: impl Hash) -> u64 {
        self.keys.hash_one(fields)
    }
}

/// One program's attempts under one rule.
struct Source {
    /// The allowance for paths that are tried for the first time. It is separate from `old_paths`, so that a loop over
    /// one file leaves room for the first attempt on another.
    new_paths: Allowance,
    old_paths: Allowance,
    shared: Throttle,
}

impl Source {
    fn new(now: Instant) -> Self {
        let shared = Throttle { held: None, until: now, pause: Duration::ZERO };
        Self { new_paths: Allowance { full_at: now }, old_paths: Allowance { full_at: now }, shared }
    }

    fn is_rested(&self, now: Instant) -> bool {
        self.shared.held.is_none() && self.new_paths.full_at <= now && self.old_paths.full_at <= now
    }
}

/// A token bucket that holds `BURST_LINES` lines, and gains one line every `LINE_EVERY`.
struct Allowance {
    full_at: Instant,
}

impl Allowance {
    fn take(&mut self, now: Instant) -> bool {
        let full_at = self.full_at.max(now) + LINE_EVERY;
        let granted = full_at <= now + LINE_EVERY * BURST_LINES;
        if granted {
            self.full_at = full_at;
        }
        granted
    }
}

/// Lets a line through, then counts attempts for a pause that doubles while they keep coming.
struct Throttle {
    held: Option<Line>,
    until: Instant,
    pause: Duration,
}

impl Throttle {
    fn after_line(now: Instant) -> Self {
        Self { held: None, until: now + FIRST_PAUSE, pause: FIRST_PAUSE }
    }

    fn add(&mut self, attempt: Line, now: Instant) -> Option<Line> {
        if self.held.is_none() && now >= self.until + LONGEST_PAUSE {
            self.pause = Duration::ZERO;
        }
        self.hold(attempt);
        self.release(now, false)
    }

    fn hold(&mut self, attempt: Line) {
        match &mut self.held {
            Some(held) => held.absorb(&attempt),
            None => self.held = Some(attempt),
        }
    }

    fn release(&mut self, now: Instant, early: bool) -> Option<Line> {
        let line = self.held.take_if(|_| early || now >= self.until)?;
        self.pause = (self.pause * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE);
        self.until = now + self.pause;
        Some(line)
    }
}
