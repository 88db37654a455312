//! One event, and its line in a log: RMM's six columns, then four of our own.

use crate::{Error, RawStream};
use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;
use stowmem_core::Name;

pub(super) const HEADER: &str = "Thread,Time,Action,Pointer,Size,Stream,Tag,Held,Capacity,Error\n";

/// What happened.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Action {
    Allocate,
    Free,
    /// With the most bytes that could have been live, if it was for want of memory.
    Failure(Error, Option<u64>),
    /// Marks that a buffer left the device. Its block's free is a row of its own.
    Spill,
    /// Marks that a buffer came back. Its block's allocation is a row of its own.
    Restore,
}

#[derive(Clone, Copy)]
pub(crate) struct Row {
    pub action: Action,
    pub address: u64,
    len: u64,
    tag: Option<Name>,
    thread: u64,
    unix_us: u64,
    stream: RawStream,
    held_bytes: u64,
}

impl Row {
    /// A tag that is too long is left out: its request failed, and the error says why.
    pub fn now(
        action: Action,
        span: (u64, u64),
        tag: Option<&str>,
        stream: RawStream,
        held_bytes: u64,
    ) -> Self {
        let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Self {
            action,
            address: span.0,
            len: span.1,
            tag: tag.and_then(|tag| Name::new(tag).ok()),
            thread: thread_number(),
            unix_us: since_epoch.as_micros() as u64,
            stream,
            held_bytes,
        }
    }
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (thread, address, len) = (self.thread, self.address, self.len);
        let (seconds, micros) = (self.unix_us / 1_000_000, self.unix_us % 1_000_000);
        let (hour, minute, second) = (seconds / 3600 % 24, seconds / 60 % 60, seconds % 60);
        let action = match self.action {
            Action::Allocate => "allocate",
            Action::Free => "free",
            Action::Failure(..) => "allocate failure",
            Action::Spill => "spill",
            Action::Restore => "restore",
        };
        let (stream, held_bytes) = (self.stream.0, self.held_bytes);
        let tag = Field(self.tag.as_ref().map_or("", Name::as_str));
        write!(f, "{thread},{hour:02}:{minute:02}:{second:02}.{micros:06},")?;
        write!(
            f,
            "{action},{address:#x},{len},{stream:#x},{tag},{held_bytes},"
        )?;
        let Action::Failure(error, capacity) = self.action else {
            return f.write_str(",\n");
        };
        if let Some(capacity) = capacity {
            write!(f, "{capacity}")?;
        }
        writeln!(f, ",{}", Field(&error.to_string()))
    }
}

/// Text that stays one field, and that no spreadsheet takes for a formula.
struct Field<'a>(&'a str);

impl fmt::Display for Field<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = self.0;
        let guarded = text.trim_start().starts_with(['=', '+', '-', '@', '\'']);
        let guard = if guarded { "'" } else { "" };
        if text.contains([',', ';', '\t', '"', '\r', '\n']) {
            write!(f, "\"{guard}{}\"", text.replace('"', "\"\""))
        } else {
            write!(f, "{guard}{text}")
        }
    }
}

/// Numbers threads from 1, in the order in which they first record.
fn thread_number() -> u64 {
    // Only uniqueness matters, so this orders nothing and loom need not see it.
    static NEXT: AtomicU64 = AtomicU64::new(1);
    std::thread_local! {
        static NUMBER: u64 = NEXT.fetch_add(1, Ordering::Relaxed);
    }
    NUMBER.with(|&number| number)
}
