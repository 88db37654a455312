//! Recording a device's allocations, frees and failures as an RMM-compatible log.
//!
//! L1. An allocation is recorded after it gets its memory, and a free before it
//!     gives it up, so no address is ever live twice in a log.
//! L2. A recording's trouble never fails an allocation or a free.
//! L3. The recorder's lock is the last: nothing else is taken under it.

mod latest;
mod row;
mod settings;

pub(crate) use row::Action;
pub use settings::Recording;

use crate::buffer::Memory;
use crate::detour::Detour;
use crate::sync::Mutex;
use crate::{Device, Error, Request, Stream};
use latest::Latest;
use row::{HEADER, Row};
use std::fs::File;
use std::io::{self, Write};
use std::iter;
use std::path::PathBuf;

/// Where a device's rows go.
pub(crate) struct Recorder(Mutex<State>);

struct State {
    sink: Sink,
    /// The first write that failed.
    trouble: Option<io::Error>,
    /// Whether to print it: who sets an environment variable has no other way to hear.
    prints_trouble: bool,
}

enum Sink {
    /// Each row is one write, so that a crash loses none.
    File(File),
    Latest(Latest, Option<PathBuf>),
    /// A log with rows missing from its middle would mislead, so a failed write ends it.
    Stopped,
}

impl State {
    fn take(&mut self, row: Row) {
        let written = match &mut self.sink {
            Sink::File(file) => {
                let written = file.write_all(row.to_string().as_bytes());
                written.inspect_err(|_| self.sink = Sink::Stopped)
            }
            Sink::Latest(latest, dump) => {
                latest.push(row);
                let dump = dump
                    .as_ref()
                    .filter(|_| matches!(row.action, Action::Failure(..)));
                dump.map_or(Ok(()), |path| latest.save(path))
            }
            Sink::Stopped => Ok(()),
        };
        if let (Err(error), None) = (written, &self.trouble) {
            if self.prints_trouble {
                let _ = writeln!(
                    io::stderr(),
                    "stowmem: the recording could not be written: {error}"
                );
            }
            self.trouble = Some(error);
        }
    }
}

impl Stream {
    #[inline(always)]
    fn is_recording(&self) -> bool {
        self.0.detours.get().contains(Detour::RECORD)
    }

    /// Records a free, on this stream, of memory that is about to be given up. If the
    /// device is not recording, this costs one load and one branch.
    #[inline(always)]
    pub(crate) fn record_free(&self, memory: &Memory) {
        if self.is_recording() {
            self.write_free(memory.block.address(), memory.len);
        }
    }

    #[cold]
    #[inline(never)]
    fn write_free(&self, address: u64, len: u64) {
        self.record(Action::Free, address, len, None);
    }

    /// Records what came of a request. One that would only have had to wait has not failed.
    pub(crate) fn record_outcome(&self, request: &Request<'_>, outcome: Result<u64, &Error>) {
        if !self.is_recording() || request.len() == 0 {
            return;
        }
        let (action, address) = match outcome {
            Ok(address) => (Action::Allocate, address),
            Err(Error::WouldBlock { .. }) => return,
            Err(&error) => (Action::Failure(error, self.capacity_by(request, error)), 0),
        };
        self.record(action, address, request.len(), request.block.tag_name());
    }

    /// The most bytes that could have been live, if `error` is for want of memory.
    fn capacity_by(&self, request: &Request<'_>, error: Error) -> Option<u64> {
        let charged = self.budget_for(request).ok().flatten();
        let mut charged = iter::successors(charged, |budget| budget.parent());
        let room = match error {
            Error::NeverFits { capacity_bytes, .. } => return Some(capacity_bytes),
            Error::OverLimit {
                budget,
                used_bytes,
                limit_bytes,
                ..
            } if charged.any(|own| own.name() == budget) => limit_bytes.saturating_sub(used_bytes),
            // The limit on held bytes refused, or that of a tier which could have made room.
            Error::OverLimit { .. } => {
                let held = &self.shared().held;
                let most = held.used_bytes().saturating_add(held.headroom_bytes());
                return Some(most.min(self.backend().capacity().unwrap_or(u64::MAX)));
            }
            Error::DeviceFull { free_bytes, .. } | Error::Fragmented { free_bytes, .. } => {
                free_bytes
            }
            _ => return None,
        };
        let handed_out = self.shared().central.lock().pool.stats().handed_out_bytes;
        Some(handed_out.current.saturating_add(room))
    }

    /// Records an event of `len` bytes at `address`, if the device is recording.
    pub(crate) fn record(&self, action: Action, address: u64, len: u64, tag: Option<&str>) {
        let shared = self.shared();
        if let Some(Recorder(state)) = &shared.recorder {
            let row = Row::now(action, self.raw(), shared.held.used_bytes()).of(address, len, tag);
            state.lock().take(row);
        }
    }
}

impl Device {
    /// Writes the events that [`Recording::latest`] has kept, as a log.
    ///
    /// # Errors
    /// `out`'s, or [`io::ErrorKind::Unsupported`] if the device keeps no events.
    pub fn write_recording(&self, out: impl Write) -> io::Result<()> {
        // Copied, so that the caller's code runs under no lock.
        let kept =
            self.shared()
                .recorder
                .as_ref()
                .and_then(|recorder| match &recorder.0.lock().sink {
                    Sink::Latest(latest, _) => Some(latest.clone()),
                    _ => None,
                });
        let why = "the device keeps no events: build it with Recording::latest";
        kept.ok_or_else(|| io::Error::new(io::ErrorKind::Unsupported, why))?
            .write(out)
    }

    /// Says whether everything recorded so far reached its file.
    ///
    /// # Errors
    /// That of the first write that failed. A log ends there; a dump is tried
    /// again at the next failure. The device itself is unaffected.
    pub fn check_recording(&self) -> io::Result<()> {
        let Some(Recorder(state)) = &self.shared().recorder else {
            return Ok(());
        };
        let state = state.lock();
        let copy = |error: &io::Error| Err(io::Error::new(error.kind(), error.to_string()));
        state.trouble.as_ref().map_or(Ok(()), copy)
    }
}
