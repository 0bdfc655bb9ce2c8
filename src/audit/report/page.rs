//! Writes the log as one self-contained HTML page. The page has no script, and its content security policy lets it load
//! nothing.

use std::collections::VecDeque;
use std::fmt;

use super::summary::{Row, Run, Summary};
use super::timeline::Timeline;
use super::{ZONE, local};
use crate::audit::{Action, Record};
use crate::text::{count, shown};

/// This many events are kept for each action, so that a flood of one action leaves the others visible.
const RECENT_EVENTS: usize = 200;

pub(crate) struct Page {
    log_name: String,
    summary: Summary,
    timeline: Timeline,
    recent: [VecDeque<Record<'static>>; Action::ALL.len()],
}

impl Page {
    /// `log_name` says whose log this is.
    pub fn new(log_name: String) -> Self {
        Self { log_name, summary: Summary::default(), timeline: Timeline::default(), recent: Default::default() }
    }

    pub fn add(&mut self, record: &Record<'_>) {
        self.summary.add(record);
        self.timeline.add(record);
        let recent = &mut self.recent[record.action as usize];
        if recent.len() == RECENT_EVENTS {
            recent.pop_front();
        }
        recent.push_back(record.to_static());
    }

    fn body(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let all = self.summary.all();
        let ([first, last], total) = (all.ends(), count(all.attempts.total() as usize, "attempt"));
        let zone = all.last.map(|last| ZONE.to_offset_info(last).abbreviation().to_owned()).unwrap_or_default();
        writeln!(f, "<p>{total} from {first} to {last} {}. Untick an action to hide it.</p><nav>", Text(&zone))?;
        for action in Action::ALL {
            let (name, attempts) = (action.name(), all.attempts.of(action));
            writeln!(f, r#"<label id="{name}"><b>{attempts}</b><input type="checkbox" checked> {name}</label>"#)?;
        }
        writeln!(f, "</nav><h2>Timeline</h2>{}", self.timeline)?;

        heading(f, "Who tried what", ["Program", "Action", "Path", "Rule", "Attempts", "Last"])?;
        for Row { program, action, path, rule, attempts, last } in self.summary.rows_shown() {
            row(f, action.name(), [program, action.name(), &path, rule, &attempts.to_string(), &local(last)])?;
        }
        f.write_str("</table></div>")?;

        heading(f, "Recent runs", ["Run", "First", "Last", "Attempts"])?;
        for Run { run, period } in self.summary.runs_shown() {
            let [first, last] = period.ends();
            row(f, "run", [run, &first, &last, &period.attempts.to_string()])?;
        }
        f.write_str("</table></div>")?;

        let title = format!("Latest events <small>up to {RECENT_EVENTS} of each action</small>");
        heading(f, &title, ["Time", "Action", "Path", "Op", "Count", "PID", "Command"])?;
        let mut recent: Vec<_> = self.recent.iter().flatten().collect();
        recent.sort_by_key(|record| record.time);
        for Record { time, action, path, op, count, pid, command, .. } in recent.into_iter().rev() {
            let name = action.name();
            row(f, name, [&local(*time), name, path, op, &count.to_string(), &pid.to_string(), command])?;
        }
        f.write_str("</table></div>")
    }
}

impl fmt::Display for Page {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>veilfs audit: {log_name}</title>
<style>{style}</style>
<h1>veilfs audit <small>{log_name}</small></h1>
"#,
            log_name = Text(&self.log_name),
            style = include_str!("page.css"),
        )?;
        match self.summary.all().first {
            Some(_) => self.body(f)?,
            None => f.write_str("<p>No events.</p>")?,
        }
        f.write_str("\n</html>\n")
    }
}

fn heading<const N: usize>(f: &mut fmt::Formatter<'_>, title: &str, columns: [&str; N]) -> fmt::Result {
    writeln!(f, "<h2>{title}</h2><div><table><tr><th>{}</tr>", columns.join("<th>"))
}

fn row<const N: usize>(f: &mut fmt::Formatter<'_>, class: &str, cells: [&str; N]) -> fmt::Result {
    write!(f, r#"<tr class="{class}">"#)?;
    cells.into_iter().try_for_each(|cell| write!(f, "<td>{}", Text(cell)))?;
    f.write_str("</tr>\n")
}

/// Prints text from the log with HTML escapes, so that it is safe between tags.
struct Text<'a>(&'a str);

impl fmt::Display for Text<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&shown(self.0).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;"))
    }
}
