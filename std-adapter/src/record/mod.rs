//! Recording a device's allocations, frees and failures as an RMM-compatible log.
//!
//! L1. An allocation is recorded after it gets its memory, and a free before it
//!     gives it up, so no address is ever live twice in a log.
//! L2. A recording's trouble never fails an allocation or a free.
//! L3. The recorder's lock is the last: nothing else is taken under it.
//! L4. Only the process that began a recording writes its file. A forked child's would corrupt it.

mod latest;
mod row;
mod settings;

use crate::sys::Mutex;
use latest::Latest;
use row::HEADER;
pub(crate) use row::{Action, Row};
pub use settings::Recording;
pub(crate) use settings::first_process;
use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;

/// Where a device's rows go.
pub(crate) struct Recorder(Mutex<State>);

struct State {
    sink: Sink,
    process: u32,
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
        let require_own_file = || match std::process::id() == self.process {
            true => Ok(()),
            false => Err(io::Error::other(
                "it was begun before a fork, and is the parent's",
            )),
        };
        let written = match &mut self.sink {
            Sink::File(file) => {
                let written =
                    require_own_file().and_then(|()| file.write_all(row.to_string().as_bytes()));
                written.inspect_err(|_| self.sink = Sink::Stopped)
            }
            Sink::Latest(latest, dump) => {
                latest.push(row);
                let dump = dump
                    .as_ref()
                    .filter(|_| matches!(row.action, Action::Failure(..)));
                dump.map_or(Ok(()), |path| {
                    require_own_file().and_then(|()| latest.save(path))
                })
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

impl Recorder {
    pub fn take(&self, row: Row) {
        self.0.lock().take(row);
    }

    /// Copied, so that the caller's code runs under no lock.
    pub fn latest(&self) -> Option<Latest> {
        match &self.0.lock().sink {
            Sink::Latest(latest, _) => Some(latest.clone()),
            _ => None,
        }
    }

    pub fn check(&self) -> io::Result<()> {
        let copy = |error: &io::Error| Err(io::Error::new(error.kind(), error.to_string()));
        self.0.lock().trouble.as_ref().map_or(Ok(()), copy)
    }
}
