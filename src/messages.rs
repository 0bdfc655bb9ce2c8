//! Keeps veilfs's own messages off a terminal that an agent is drawing on, until the agent has ended.

use std::io::{self, Write};

use parking_lot::Mutex;

/// This many different messages are kept. Any more are only counted.
const MAX_KEPT: usize = 200;

struct Kept {
    lines: Vec<String>,
    left_out: usize,
    are_held: bool,
}

static KEPT: Mutex<Option<Kept>> = Mutex::new(None);

/// Standard error, unless messages are held back. Each write must be one whole message.
pub(crate) struct Stderr;

impl Write for Stderr {
    fn write(&mut self, message: &[u8]) -> io::Result<usize> {
        let are_held = KEPT.lock().as_mut().is_some_and(|kept| {
            let line = String::from_utf8_lossy(message).trim_end().to_owned();
            match kept.lines.len() {
                _ if kept.lines.contains(&line) => {}
                ..MAX_KEPT => kept.lines.push(line),
                _ => kept.left_out += 1,
            }
            kept.are_held
        });
        if !are_held {
            crate::progress::aside(|| io::stderr().write_all(message))?;
        }
        Ok(message.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// While this lasts, messages are kept for `veilfs status`. Dropping it prints those that were held back.
pub(crate) struct Keeping(());

/// Starts to keep messages. With `hold`, they are not printed meanwhile.
pub(crate) fn keep(hold: bool) -> Keeping {
    *KEPT.lock() = Some(Kept { lines: Vec::new(), left_out: 0, are_held: hold });
    Keeping(())
}

impl Drop for Keeping {
    fn drop(&mut self) {
        let Some(kept) = KEPT.lock().take().filter(|kept| kept.are_held) else { return };
        let more = (kept.left_out > 0).then(|| format!("veilfs: and {} more", kept.left_out));
        kept.lines.into_iter().chain(more).for_each(|line| drop(writeln!(io::stderr(), "{line}")));
    }
}

/// The messages so far, without the program's name.
pub(crate) fn so_far() -> Vec<String> {
    let kept = KEPT.lock();
    kept.iter().flat_map(|kept| &kept.lines).map(|line| line.trim_start_matches("veilfs: ").into()).collect()
}

/// Forgets the message that ends in `text`, which is no longer true.
pub(crate) fn withdraw(text: &str) {
    KEPT.lock().iter_mut().for_each(|kept| kept.lines.retain(|line| !line.ends_with(text)));
}
