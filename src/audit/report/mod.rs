//! The log as people read it: a table, a summary and a page. Each takes events one at a time, in bounded memory.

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

/// The date and time here, in a form that `--since` takes.
fn local(time: Timestamp) -> String {
    ZONE.to_datetime(time).strftime("%F %T").to_string()
}
