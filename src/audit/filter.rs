//! Chooses events by time, action, path, process and run.

use globset::{GlobBuilder, GlobSet, GlobSetBuilder};
use jiff::{Span, Timestamp, ZonedDateTime, civil};

use super::Action;
use super::record::{Record, VARIOUS};

/// An empty list or `None` lets every event through.
#[derive(Default)]
pub(crate) struct Filter {
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
    pub actions: Vec<Action>,
    pub paths: Vec<PathPattern>,
    /// Programs' names and process ids.
    pub processes: Vec<String>,
    /// The start of a run's id.
    pub run: Option<String>,
}

impl Filter {
    /// Whether `record` passes the filter. A line that sums up a flood of attempts matches any path or process that it
    /// may stand for, so that an attempt cannot be hidden in a flood.
    pub fn matches(&self, record: &Record<'_>) -> bool {
        let process = |wanted: &String| match wanted.parse::<u32>() {
            Ok(pid) => record.pid == pid || record.pid == 0 && record.count > 1,
            Err(_) => record.command == VARIOUS || wanted.rsplit('/').next() == Some(record.program()),
        };
        self.since.is_none_or(|since| record.time >= since)
            && self.until.is_none_or(|until| record.time < until)
            && self.run.as_ref().is_none_or(|run| record.run.starts_with(run))
            && any(&self.actions, |&action| action == record.action)
            && any(&self.paths, |pattern| record.path == VARIOUS || pattern.matches(&record.path))
            && any(&self.processes, process)
    }
}

fn any<T>(wanted: &[T], matches: impl Fn(&T) -> bool) -> bool {
    wanted.is_empty() || wanted.iter().any(matches)
}

/// A gitignore-style pattern. It also matches the path that it spells, such as `app/[id]/.env`.
#[derive(Clone)]
pub(crate) struct PathPattern {
    literal: String,
    globs: GlobSet,
}

impl PathPattern {
    pub fn parse(text: &str) -> Result<Self, globset::Error> {
        let pattern = text.trim_end_matches('/');
        let pattern = match pattern.strip_prefix("./").or_else(|| pattern.strip_prefix('/')) {
            Some(anchored) => anchored.to_owned(),
            None if pattern.contains('/') => pattern.to_owned(),
            None => format!("**/{pattern}"),
        };
        let mut globs = GlobSetBuilder::new();
        for glob in [pattern.clone(), format!("{pattern}/**")] {
            globs.add(GlobBuilder::new(&glob).literal_separator(true).build()?);
        }
        Ok(Self { literal: text.to_owned(), globs: globs.build()? })
    }

    fn matches(&self, path: &str) -> bool {
        path == self.literal || self.globs.is_match(path)
    }
}

/// Parses a moment as a user would give it: an age, a local date or time, or a time with its offset.
pub(crate) fn moment(text: &str, now: &ZonedDateTime) -> Option<Timestamp> {
    let text = text.trim();
    if let Ok(exact) = text.parse() {
        return Some(exact);
    }
    // `09:30:00` would also parse as an age, and a bare `10` as a time of day.
    let clock = text.as_bytes().iter().take(3).any(|&byte| byte == b':');
    if !clock && let Ok(age) = text.parse::<Span>() {
        return Some(now.checked_sub(age.abs()).ok()?.timestamp());
    }
    let local = match text {
        "now" => return Some(now.timestamp()),
        "today" => now.date().into(),
        "yesterday" => now.date().yesterday().ok()?.into(),
        _ if clock => now.date().to_datetime(civil::Time::strptime("%H:%M", text).or_else(|_| text.parse()).ok()?),
        _ => text.parse::<civil::DateTime>().ok()?,
    };
    now.time_zone().to_timestamp(local).ok()
}
