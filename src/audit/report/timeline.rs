//! Draws the attempts over time for the HTML page. They are counted in bins, which get wider as the log covers more
//! time.

use std::collections::BTreeMap;
use std::fmt;

use jiff::Timestamp;

use super::local;
use crate::audit::{Action, Counts, Record};
use crate::text::count;

const MAX_BINS: i64 = 150;
const MIN_BINS: i64 = 30;
/// The widths of a bin, from a second to a day. Each is a multiple of the one before, so that bins merge exactly.
/// Beyond a day, the width doubles.
const BIN_SECONDS: [i64; 11] = [1, 5, 15, 30, 60, 300, 900, 1800, 3600, 21_600, 86_400];

const WIDTH: f64 = 1100.0;
const LABEL_WIDTH: f64 = 80.0;
const LANE_HEIGHT: f64 = 44.0;
const BAR_HEIGHT: f64 = 36.0;

pub(super) struct Timeline {
    bin_seconds: i64,
    bins: BTreeMap<i64, Counts>,
}

impl Default for Timeline {
    fn default() -> Self {
        Self { bin_seconds: BIN_SECONDS[0], bins: BTreeMap::new() }
    }
}

impl Timeline {
    pub fn add(&mut self, record: &Record<'_>) {
        let bin = record.time.as_second().div_euclid(self.bin_seconds);
        self.bins.entry(bin).or_default().add(record.action, record.count);
        while self.span().1 > MAX_BINS {
            let wider = BIN_SECONDS.into_iter().find(|&wider| wider > self.bin_seconds).unwrap_or(self.bin_seconds * 2);
            for (bin, counts) in std::mem::take(&mut self.bins) {
                let merged = self.bins.entry(bin.div_euclid(wider / self.bin_seconds)).or_default();
                Action::ALL.into_iter().for_each(|action| merged.add(action, counts.of(action)));
            }
            self.bin_seconds = wider;
        }
    }

    /// The first bin, and how many there are up to the last.
    fn span(&self) -> (i64, i64) {
        let ends = self.bins.first_key_value().zip(self.bins.last_key_value());
        ends.map_or((0, 0), |((first, _), (last, _))| (*first, last - first + 1))
    }

    fn start_of(&self, bin: i64) -> String {
        Timestamp::from_second(bin * self.bin_seconds).map(local).unwrap_or_default()
    }
}

/// Writes an SVG figure with one lane for each action. It holds only numbers and times, so nothing in it needs
/// escaping.
impl fmt::Display for Timeline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (first, bins) = self.span();
        let bins = bins.max(MIN_BINS);
        let step = (WIDTH - LABEL_WIDTH) / bins as f64;
        let most = self.bins.values().flat_map(|counts| Action::ALL.map(|action| counts.of(action))).max().unwrap_or(1);
        let axis = LANE_HEIGHT * Action::ALL.len() as f64 + 20.0;
        write!(f, r#"<figure><svg role="img" aria-label="Attempts over time" viewBox="0 0 {WIDTH} {}">"#, axis + 6.0)?;
        for (lane, action) in Action::ALL.into_iter().enumerate() {
            let (name, base) = (action.name(), LANE_HEIGHT * (lane + 1) as f64);
            write!(f, r#"<g class="{name}"><text y="{}">{name}</text>"#, base - 4.0)?;
            write!(f, r#"<path d="M{LABEL_WIDTH} {base}H{WIDTH}"/>"#)?;
            for (bin, counts) in self.bins.iter().filter(|(_, counts)| counts.of(action) > 0) {
                // Logarithmic, so that one attempt still shows beside a flood.
                let height = BAR_HEIGHT * (counts.of(action) as f64).ln_1p() / (most as f64).ln_1p();
                let (x, y, width) = (LABEL_WIDTH + (bin - first) as f64 * step, base - height, step - 1.0);
                write!(f, r#"<rect x="{x:.1}" y="{y:.1}" width="{width:.1}" height="{height:.1}">"#)?;
                writeln!(f, "<title>{}: {} {name}</title></rect>", self.start_of(*bin), counts.of(action))?;
            }
            f.write_str("</g>")?;
        }
        for (bin, anchor) in [(0, "start"), (bins / 2, "middle"), (bins, "end")] {
            let x = LABEL_WIDTH + bin as f64 * step;
            write!(f, r#"<text x="{x:.1}" y="{axis}" text-anchor="{anchor}">{}</text>"#, self.start_of(first + bin))?;
        }
        let units = [(86_400, "day"), (3600, "hour"), (60, "minute")];
        let (seconds, unit) = units.into_iter().find(|&(unit, _)| self.bin_seconds >= unit).unwrap_or((1, "second"));
        let (bin, most) = (count((self.bin_seconds / seconds) as usize, unit), count(most as usize, "attempt"));
        write!(
            f,
            "</svg><figcaption>A bar covers {bin}. Heights are logarithmic; the tallest is {most}.</figcaption></figure>"
        )
    }
}
