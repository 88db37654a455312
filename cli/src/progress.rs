//! Shows on standard error how long work is going. Short work shows nothing.

use std::{
    io::{self, IsTerminal, Read, Write},
    time::{Duration, Instant},
};

/// The progress line.
pub struct Progress {
    task: String,
    /// When to show next.
    due: Instant,
    in_place: bool,
    showing: bool,
}

impl Progress {
    /// One line that is rewritten, on a terminal; elsewhere a line every few seconds.
    pub fn on_stderr() -> Self {
        let in_place = io::stderr().is_terminal();
        Self {
            task: String::new(),
            due: Self::next_time(in_place),
            in_place,
            showing: false,
        }
    }

    fn next_time(in_place: bool) -> Instant {
        Instant::now() + Duration::from_millis(if in_place { 200 } else { 2000 })
    }

    /// Names the work that later updates are about.
    pub fn begin(&mut self, task: String) {
        self.task = task;
    }

    /// Says how much is done; a `total` of 0 is unknown.
    pub fn update(&mut self, done: u64, total: u64) {
        self.show(|| match done.saturating_mul(100).checked_div(total) {
            Some(percent) => format!("{percent}%"),
            None => crate::text::bytes(done),
        });
    }

    /// Says how it is going, in words that are made only if it is time to show them.
    pub fn show(&mut self, amount: impl FnOnce() -> String) {
        if Instant::now() < self.due {
            return;
        }
        self.due = Self::next_time(self.in_place);
        let amount = amount();
        self.clear();
        self.showing = self.in_place;
        let end = if self.in_place { "" } else { "\n" };
        // Progress that can't be shown is no reason to stop the work.
        let _ = write!(io::stderr(), "{}: {amount}{end}", self.task);
    }

    /// Makes way for other output.
    pub fn clear(&mut self) {
        if std::mem::take(&mut self.showing) {
            let _ = write!(io::stderr(), "\r\x1b[K");
        }
    }

    /// A reader that reports its way through `total` bytes.
    pub fn reading(&mut self, reader: impl Read, total: u64) -> impl Read {
        Reading {
            reader,
            progress: self,
            done: 0,
            total,
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.clear();
    }
}

struct Reading<'a, R> {
    reader: R,
    progress: &'a mut Progress,
    done: u64,
    total: u64,
}

impl<R: Read> Read for Reading<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.reader.read(buffer)?;
        self.done += len as u64;
        self.progress.update(self.done, self.total);
        Ok(len)
    }
}
