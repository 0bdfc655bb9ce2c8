//! Presents the log to people, as a table, a summary or an HTML page.
//!
//! Each form takes the events one at a time, and uses a bounded amount of memory however long the log is.

mod page;
mod summary;
mod table;
mod timeline;

use std::sync::LazyLock;

use jiff::Timestamp;
use jiff::tz::TimeZone;

pub(crate) use page::Page;
pub(crate) use summary::Summary;
pub(crate) use table::Listing;

static ZONE: LazyLock<TimeZone> = LazyLock::new(TimeZone::system);

/// Formats `time` in the local time zone, in a form that `--since` accepts.
pub(crate) fn local(time: Timestamp) -> String {
    ZONE.to_datetime(time).strftime("%F %T").to_string()
}
