//! `veilfs audit` lists, sums up or checks the events in a project's audit log.

use std::io::{BufWriter, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use jiff::{Timestamp, ZonedDateTime};

use super::shared::{LogFlag, ProjectFlag, check_written, outside_only, print};
use crate::audit::report::{Listing, Page, Summary};
use crate::audit::{self, Action, Check, Filter, Line, Link, PathPattern, Reader, Record};
use crate::error::{Context, Error, Result};
use crate::fuse::mountpoint::view_around;
use crate::project::Project;
use crate::state::{self, State};
use crate::text::{count, shown};

#[derive(clap::Args)]
#[group(skip)]
#[command(group = clap::ArgGroup::new("mode").args(["follow", "summary", "html", "check"]))]
pub(super) struct Args {
    #[command(flatten)]
    project: ProjectFlag,
    #[command(flatten)]
    log: LogFlag,
    /// Keep printing events as they come
    #[arg(long, short, conflicts_with = "exit_code")]
    follow: bool,
    /// Show which program tried what, and how often
    #[arg(long)]
    summary: bool,
    /// Write one self-contained page with a timeline, to FILE or to standard output
    #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = "-", conflicts_with = "json")]
    html: Option<PathBuf>,
    /// Check the hash chain, and exit with 1 if it is broken
    #[arg(long, conflicts_with = "Filters")]
    check: bool,
    /// With --check: a head hash noted earlier, which must still be in the log
    #[arg(long, value_name = "HASH", requires = "check", value_parser = |text: &str| <Link as hex::FromHex>::from_hex(text))]
    anchor: Option<Link>,
    /// Print JSON: a line for each event, or one object for --summary and --check
    #[arg(long)]
    json: bool,
    /// Exit with 1 if any event matches, for CI
    #[arg(long)]
    exit_code: bool,
    #[command(flatten, next_help_heading = "Filters")]
    filters: Filters,
}

#[derive(clap::Args)]
struct Filters {
    /// From this time on: 10m, 2h, 3d, today, 09:30, 2026-01-31 or "2026-01-31 09:30"
    #[arg(long, value_name = "TIME", value_parser = moment)]
    since: Option<Timestamp>,
    /// Before this time
    #[arg(long, value_name = "TIME", value_parser = moment)]
    until: Option<Timestamp>,
    /// Only these actions, separated by commas
    #[arg(long, value_delimiter = ',', ignore_case = true)]
    action: Vec<Action>,
    /// Only paths that match this gitignore-style pattern; may be repeated
    #[arg(long, value_name = "PATTERN", value_parser = PathPattern::parse)]
    path: Vec<PathPattern>,
    /// Only this program or process id; may be repeated
    #[arg(long, value_name = "NAME|PID")]
    process: Vec<String>,
    /// Only this run, as --summary lists it; "last" is the run that wrote the last event
    #[arg(long, value_name = "ID")]
    run: Option<String>,
}

fn moment(text: &str) -> Result<Timestamp, &'static str> {
    audit::moment(text, &ZonedDateTime::now())
        .ok_or("give an age such as 10m or 3d, a time such as 09:30, or a date such as 2026-01-31")
}

pub(super) fn main(args: Args) -> Result<ExitCode> {
    let (log, log_name) = locate(&args)?;
    if args.follow {
        log.parent().map(state::create_private).transpose()?;
    } else if !Reader::exists(&log) {
        // An error, so that a CI job that names the wrong place does not pass for a clean one.
        return Err(Error::usage(match args.log.audit_log {
            Some(_) => format!("the audit log {} does not exist", shown(&log)),
            None => format!(
                "{log_name} has no audit log yet; `veilfs mount` or `veilfs run` starts one, and --project names another project"
            ),
        }));
    }
    let mut reader = Reader::open(&log, args.follow)?;
    if args.check {
        return check(&Check::of(&mut reader, args.anchor)?, args.json);
    }

    let Filters { since, until, action, path, process, run } = args.filters;
    let run = if run.as_deref() == Some("last") { last_run(&log)? } else { run };
    let filter = Filter { since, until, actions: action, paths: path, processes: process, run };
    let mut events = Events { reader, filter, matched: false, read_some: false, skipped_some: false };
    if let Some(file) = &args.html {
        let mut page = Page::new(log_name);
        events.gather(|record| page.add(record))?;
        save(&page, file, &log)?;
    } else if args.summary {
        let mut summary = Summary::default();
        events.gather(|record| summary.add(record))?;
        print(if args.json { summary.json().to_string() } else { summary.to_string() }.trim_end())?;
    } else {
        list(&mut events, args.json)?;
    }
    if args.exit_code && events.skipped_some && !events.read_some {
        return Err(Error::usage(format!("{} is not an audit log: no line holds an event", shown(&log))));
    }
    Ok(ExitCode::from(u8::from(args.exit_code && events.matched)))
}

/// Returns the log's path, and a name for it in messages. Anywhere in a project or in its view, this finds that
/// project's log. The policy is not read, so that a broken policy cannot keep anyone from the log.
fn locate(args: &Args) -> Result<(PathBuf, String)> {
    if let Some(log) = &args.log.audit_log {
        return Ok((state::resolved(log), shown(log)));
    }
    outside_only("audit")?;
    let start = Project::root(&args.project.project)?;
    let start = view_around(&start)?.map_or(start, |(_, project)| project);
    let default_log = |root: &Path| Ok(state::resolved(&State::of(root)?.audit_log()));
    for root in start.ancestors() {
        let log = default_log(root)?;
        if Reader::exists(&log) {
            if root != start {
                tracing::info!("reading the log of {}", shown(root));
            }
            return Ok((log, shown(root)));
        }
    }
    Ok((default_log(&start)?, shown(&start)))
}

struct Events {
    reader: Reader,
    filter: Filter,
    matched: bool,
    /// Whether any line held an event, and whether any did not.
    read_some: bool,
    skipped_some: bool,
}

impl Events {
    fn gather(&mut self, mut add: impl FnMut(&Record<'_>)) -> Result<()> {
        self.each(|_, record| {
            add(record);
            Ok(true)
        })
    }

    /// Visits the matching events that have been written so far, until `visit` returns false.
    fn each(&mut self, mut visit: impl FnMut(&Line<'_>, &Record<'_>) -> Result<bool>) -> Result<()> {
        let (mut skipped, mut first) = (0, None);
        while let Some(line) = self.reader.next()? {
            let record = line.record()?;
            self.read_some |= record.is_some();
            self.skipped_some |= record.is_none();
            match record {
                Some(record) if self.filter.matches(&record) => {
                    self.matched = true;
                    if !visit(&line, &record)? {
                        break;
                    }
                }
                Some(_) => {}
                None => {
                    skipped += 1;
                    first.get_or_insert_with(|| line.place());
                }
            }
        }
        if let Some(first) = first {
            tracing::warn!("skipped {} with no whole event, the first at {first}", count(skipped, "line"));
        }
        Ok(())
    }
}

fn last_run(log: &Path) -> Result<Option<String>> {
    let (mut reader, mut run) = (Reader::open(log, false)?, None);
    while let Some(line) = reader.next()? {
        run = line.record()?.map(|record| record.run.into_owned()).or(run);
    }
    Ok(run)
}

fn list(events: &mut Events, json: bool) -> Result<()> {
    let screen = rustix::termios::tcgetwinsize(std::io::stdout()).ok().map(|size| usize::from(size.ws_col));
    let mut listing = Listing::new(screen.filter(|&columns| columns > 0));
    let (mut out, mut has_reader) = (BufWriter::new(std::io::stdout().lock()), true);
    loop {
        events.each(|line, record| {
            has_reader &= check_written(match json {
                true => out.write_all(line.text).and_then(|()| out.write_all(b"\n")),
                false => out.write_all(listing.add(record).unwrap_or_default().as_bytes()),
            })?;
            Ok(has_reader)
        })?;
        has_reader &= check_written(out.write_all(listing.take().as_bytes()).and_then(|()| out.flush()))?;
        if !has_reader || !events.reader.wait()? {
            break;
        }
    }
    if !events.matched {
        tracing::info!("no matching events");
    }
    Ok(())
}

fn save(page: &Page, file: &Path, log: &Path) -> Result<()> {
    if file == Path::new("-") {
        return print(page);
    }
    if state::resolved(file) == log {
        return Err(Error::usage("--html names the log itself; give the page another name"));
    }
    let out = std::fs::File::options().write(true).create(true).truncate(true).mode(0o600).open(file);
    out.and_then(|mut out| out.write_all(page.to_string().as_bytes()))
        .context(|| format!("cannot write {}", shown(file)))
}

fn check(check: &Check, json: bool) -> Result<ExitCode> {
    if check.events == 0 && check.breaks.count == 0 && check.torn.count > 0 {
        return Err(Error::usage("this is not an audit log: no line holds an event"));
    }
    let code = ExitCode::from(u8::from(!check.intact));
    if json {
        return print(serde_json::json!(check)).map(|()| code);
    }
    for place in &check.torn.first {
        print(format_args!("{place}: a torn line, which the chain passes over"))?;
    }
    for place in &check.breaks.first {
        print(format_args!("{place}: this event was changed or added, or events before it were removed"))?;
    }
    if check.older_events_gone {
        print("the log starts in mid-chain: older events were rotated away or removed")?;
    }
    if check.anchor_found == Some(false) {
        print("the anchor is not in the log: the log was cut short or rewritten, or that event was rotated away")?;
    }
    let verdict = if check.intact { "intact" } else { "BROKEN" };
    let (events, breaks) = (count(check.events, "event"), count(check.breaks.count, "break"));
    print(format_args!("{verdict}: {events}, {breaks}, head {}", check.head.as_deref().unwrap_or("none")))?;
    Ok(code)
}
