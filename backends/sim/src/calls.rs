//! Counting calls, and failing chosen ones.

use alloc::vec::Vec;
use stowmem_core::{BackendError, BackendErrorKind, Error};

macro_rules! calls {
    ($($variant:ident $name:literal,)*) => {
        /// A method of the backend traits that can fail.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Call {
            $(#[doc = concat!("`", $name, "`.")] $variant,)*
        }

        impl Call {
            const NAMES: &[&str] = &[$($name),*];
        }
    };
}

calls! {
    Acquire "acquire",
    Release "release",
    Reserve "reserve",
    Unreserve "unreserve",
    Create "create",
    Destroy "destroy",
    Map "map",
    Unmap "unmap",
    CreateStream "create_stream",
    DestroyStream "destroy_stream",
    StreamStatus "stream_status",
    QueryStream "query_stream",
    SyncStream "sync_stream",
    SyncDevice "sync_device",
    CreateEvent "create_event",
    DestroyEvent "destroy_event",
    RecordEvent "record_event",
    QueryEvent "query_event",
    SyncEvent "sync_event",
    WaitEvent "wait_event",
    Elapsed "elapsed",
    Enqueue "enqueue",
    Fill "fill",
    Upload "upload",
    Download "download",
    Copy "copy",
    BeginCapture "begin_capture",
    EndCapture "end_capture",
    Launch "launch",
    DestroyGraph "destroy_graph",
    HostAcquire "host_memory.acquire",
    HostRelease "host_memory.release",
}

impl Call {
    /// The method's name.
    pub const fn name(self) -> &'static str {
        Self::NAMES[self as usize]
    }
}

/// A failure to inject with [`Sim::inject`](crate::Sim::inject).
///
/// ```
/// use stowmem_sim::{Call, Fault};
/// let third_map_and_all_later = Fault::nth(2).of(Call::Map).from_then_on();
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Fault {
    skip: u64,
    only: Option<Call>,
    lasting: bool,
    ruins: bool,
    error: Option<Error>,
}

impl Fault {
    /// Lets `n` calls through and fails the next, once: 0 is the very next call.
    pub const fn nth(n: u64) -> Self {
        Self {
            skip: n,
            only: None,
            lasting: false,
            ruins: false,
            error: None,
        }
    }

    /// Counts and fails only this kind of call.
    pub const fn of(mut self, call: Call) -> Self {
        self.only = Some(call);
        self
    }

    /// Fails the later calls too.
    pub const fn from_then_on(mut self) -> Self {
        self.lasting = true;
        self
    }

    /// Fails with `error`, in place of an [`Error::Backend`]. One that reports ruin ruins the device.
    pub const fn with_error(mut self, error: Error) -> Self {
        self.error = Some(error);
        self
    }

    /// Ruins the device at that call, as [`Sim::ruin`](crate::Sim::ruin) does.
    pub const fn ruin(mut self) -> Self {
        self.ruins = true;
        self
    }
}

/// What every call passes first.
#[derive(Default)]
pub(crate) struct Gate {
    pub(crate) counts: [u64; Call::NAMES.len()],
    pub(crate) faults: Vec<Fault>,
    pub(crate) fired: bool,
    pub(crate) ruined: bool,
}

impl Gate {
    pub(crate) fn pass(&mut self, call: Call) -> Result<(), Error> {
        self.counts[call as usize] += 1;
        let mut struck = None;
        self.faults.retain_mut(|fault| {
            if fault.only.is_some_and(|only| only != call) {
                return true;
            }
            if fault.skip > 0 {
                fault.skip -= 1;
                return true;
            }
            // A caller who hears of ruin frees what queued work points to, so that work must never run.
            self.ruined |= fault.ruins || fault.error.is_some_and(|error| error.is_ruin());
            struck = Some(*fault);
            fault.lasting
        });
        self.fired |= struck.is_some();
        let injected = |kind| BackendError::new(kind, call.name(), 0, "an injected fault").into();
        match struck {
            _ if self.ruined => Err(injected(BackendErrorKind::Ruined)),
            Some(fault) => Err(fault.error.unwrap_or(injected(BackendErrorKind::Failed))),
            None => Ok(()),
        }
    }
}
